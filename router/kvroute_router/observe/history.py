"""The last five minutes in short intervals, so that the dashboard has something to show when it opens."""

import math
from collections import Counter
from collections.abc import Iterable
from operator import add

import msgspec
from msgspec.structs import astuple

from kvroute_router.observe.calls import CALL_OUTCOMES, Call, CallOutcome, meaning_of
from kvroute_router.observe.explanation import CAUSES, Summary

INTERVAL_S = 2
NUM_INTERVALS = 150
# Percentiles come from the first this many requests of each interval.
MAX_SAMPLES = 64

# A model, a status and an error code.
_Reason = tuple[str, int, str]


class Traffic(msgspec.Struct, kw_only=True):
    """What ended in some span of time."""

    seconds: float
    # Calls: all of them, then those served, refused with 4xx, failed with 5xx, and left by their clients.
    requests: int
    served: int = 0
    rejected: int = 0
    errors: int
    cancelled: int = 0
    # Each time that a request had to leave a worker, whatever became of it.
    migrations: int
    # Requests that left a worker and were finished by another.
    moved: int = 0
    # Each time that a reply which had begun went on elsewhere; replies that had to, but could not.
    continued: int = 0
    unmovable: int = 0
    output_tokens: int
    cached_tokens: int
    misses: dict[str, int]
    # Shares of the prompt tokens: those that were cached, and those that had been cached before.
    hit_rate: float | None
    possible_hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None


class Unserved(msgspec.Struct, kw_only=True):
    """Calls that were refused, or failed, for one reason."""

    model: str
    status: int
    code: str
    meaning: str
    count: int
    # The id of a recent one. Empty if they were refused before they had any.
    example: str


class _Interval(msgspec.Struct, gc=False):
    calls: dict[tuple[str, CallOutcome], int] = {}
    unserved: dict[_Reason, tuple[int, str]] = {}
    migrations: int = 0
    moved: int = 0
    continued: int = 0
    unmovable: int = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    misses: tuple[int, ...] = (0,) * len(CAUSES)
    ttft_ms: list[float] = []
    tpot_ms: list[float] = []


class History:
    """Of one process."""

    def __init__(self, now: float) -> None:
        self._started_at_s = now
        self.intervals: dict[int, _Interval] = {}

    def count(self, call: Call, now: float) -> None:
        interval, key = self._at(now), (call.model, call.outcome)
        interval.calls[key] = interval.calls.get(key, 0) + 1
        if code := call.reason:
            count, _ = interval.unserved.get(reason := (call.model, call.status, code), (0, ""))
            interval.unserved[reason] = count + 1, call.request_id

    def add(self, summary: Summary, now: float) -> None:
        interval = self._at(now)
        interval.migrations += len(summary.migrations)
        interval.moved += summary.has_moved
        interval.continued += len(summary.continuations)
        interval.unmovable += summary.unmovable is not None
        interval.output_tokens += summary.output_tokens
        if summary.misses is None:
            return
        interval.prompt_tokens += summary.prompt_tokens
        interval.misses = tuple(map(add, interval.misses, astuple(summary.misses)))
        if summary.ttft_ms is not None and len(interval.ttft_ms) < MAX_SAMPLES:
            interval.ttft_ms.append(summary.ttft_ms)
            if summary.tpot_ms is not None:
                interval.tpot_ms.append(summary.tpot_ms)

    def age_s(self, now: float) -> float:
        return now - self._started_at_s

    def _at(self, now: float) -> _Interval:
        number = int(self.age_s(now) // INTERVAL_S)
        if number not in self.intervals:
            self.intervals = {n: each for n, each in self.intervals.items() if n >= number - NUM_INTERVALS}
            self.intervals[number] = _Interval()
        return self.intervals[number]


class Totals:
    """Reads the histories of a router's processes as one. They all began `age_s` ago."""

    def __init__(self, histories: list[History], age_s: float) -> None:
        self._histories = histories
        self._current = int(age_s // INTERVAL_S)
        first = max(0, int((age_s - 60) // INTERVAL_S) + 1)
        self._minute_s = age_s - first * INTERVAL_S
        self._minute = [each for number in range(first, self._current + 1) for each in self._at(number)]

    def last_minute(self) -> Traffic:
        return _total(self._minute, self._minute_s)

    def series(self) -> list[Traffic]:
        """Every whole interval, oldest first."""
        numbers = range(max(0, self._current - NUM_INTERVALS), self._current)
        return [_total(self._at(number), INTERVAL_S) for number in numbers]

    def calls_by_model(self) -> Counter[tuple[str, CallOutcome]]:
        """In the last minute."""
        calls: Counter[tuple[str, CallOutcome]] = Counter()
        for each in self._minute:
            calls.update(each.calls)
        return calls

    def unserved(self) -> list[Unserved]:
        """In the last minute: failures before refusals, and the commonest first."""
        counts: Counter[_Reason] = Counter()
        examples = {}
        for each in self._minute:
            for reason, (count, examples[reason]) in each.unserved.items():
                counts[reason] += count
        found = []
        for (model, status, code), count in counts.most_common():
            meaning, example = meaning_of(code), examples[model, status, code]
            found.append(
                Unserved(model=model, status=status, code=code, meaning=meaning, count=count, example=example)
            )
        return sorted(found, key=lambda each: each.status < 500)

    def _at(self, number: int) -> list[_Interval]:
        return [each.intervals[number] for each in self._histories if number in each.intervals]


def _total(intervals: list[_Interval], seconds: float) -> Traffic:
    calls, whole = dict.fromkeys(CALL_OUTCOMES, 0), _Interval()
    for each in intervals:
        for (_, outcome), count in each.calls.items():
            calls[outcome] += count
        whole.migrations += each.migrations
        whole.moved += each.moved
        whole.continued += each.continued
        whole.unmovable += each.unmovable
        whole.output_tokens += each.output_tokens
        whole.prompt_tokens += each.prompt_tokens
        whole.misses = tuple(map(add, whole.misses, each.misses))
        whole.ttft_ms += each.ttft_ms
        whole.tpot_ms += each.tpot_ms
    misses, prompt_tokens = dict(zip(CAUSES, whole.misses, strict=True)), whole.prompt_tokens
    cached_tokens = prompt_tokens - sum(whole.misses)
    possible_tokens = prompt_tokens - misses["new"] - misses["tail"]
    ttft_p50_ms, ttft_p99_ms = _percentiles(whole.ttft_ms, 0.5, 0.99)
    return Traffic(
        seconds=round(seconds, 3),
        requests=sum(calls.values()),
        served=calls["success"],
        rejected=calls["rejected"],
        errors=calls["error"],
        cancelled=calls["cancelled"],
        migrations=whole.migrations,
        moved=whole.moved,
        continued=whole.continued,
        unmovable=whole.unmovable,
        output_tokens=whole.output_tokens,
        cached_tokens=cached_tokens,
        misses=misses,
        hit_rate=cached_tokens / prompt_tokens if prompt_tokens else None,
        possible_hit_rate=possible_tokens / prompt_tokens if prompt_tokens else None,
        ttft_p50_ms=ttft_p50_ms,
        ttft_p99_ms=ttft_p99_ms,
        tpot_p50_ms=_percentiles(whole.tpot_ms, 0.5)[0],
    )


def _percentiles(values: Iterable[float], *shares: float) -> list[float | None]:
    ordered = sorted(values)
    return [ordered[math.ceil(share * len(ordered)) - 1] if ordered else None for share in shares]
