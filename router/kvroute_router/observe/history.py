"""The last five minutes in short intervals, so that the dashboard has something to show when it opens."""

import math
from collections import Counter

import msgspec

from kvroute_router.observe.calls import Call, meaning_of
from kvroute_router.observe.counts import Increment
from kvroute_router.observe.explanation import CAUSES, Summary

INTERVAL_S = 2
NUM_INTERVALS = 150
# Percentiles come from the first this many requests of each interval.
MAX_SAMPLES = 64


class Traffic(msgspec.Struct, kw_only=True):
    """The totals of the calls and requests that ended in some span of time."""

    seconds: float
    # Calls: all of them, then those served, refused with 4xx, failed with 5xx, and left by their clients.
    requests: int
    served: int
    rejected: int
    errors: int
    cancelled: int
    # Each time that a request had to leave a worker, whatever became of it.
    migrations: int
    # Requests that left a worker and were finished by another.
    moved: int
    # Each time that a reply which had begun went on elsewhere; replies that had to, but could not.
    continued: int
    unmovable: int
    output_tokens: int
    cached_tokens: int
    misses: dict[str, int]
    # Shares of the prompt tokens: those that were cached, and those that had been cached before.
    hit_rate: float | None
    possible_hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None


class Unserved(msgspec.Struct):
    """Calls that were refused, or failed, for one reason."""

    model: str
    status: int
    code: str
    meaning: str
    count: int
    # The id of a recent one. Empty if they were refused before they had any.
    example: str


class _Interval(msgspec.Struct, gc=False):
    """The counts and latency samples of one interval."""

    # By counter's name, model and other labels.
    counts: dict[tuple[str, str, tuple[str, ...]], int] = {}
    # The id of the latest call that went unserved, by model and error code.
    examples: dict[tuple[str, str], str] = {}
    ttft_ms: list[float] = []
    tpot_ms: list[float] = []


class History:
    """One process's counts and latency samples, in intervals of `INTERVAL_S` seconds."""

    def __init__(self, now: float) -> None:
        self._started_at_s = now
        self.intervals: dict[int, _Interval] = {}

    def add_call(self, call: Call, increments: list[Increment], now: float) -> None:
        interval = self._add(increments, now)
        if code := call.reason:
            interval.examples[call.model, code] = call.request_id

    def add_request(self, summary: Summary, increments: list[Increment], now: float) -> None:
        interval = self._add(increments, now)
        if (
            summary.ttft_ms is not None
            and summary.priority != "batch"
            and len(interval.ttft_ms) < MAX_SAMPLES
        ):
            interval.ttft_ms.append(summary.ttft_ms)
            if (tpot_ms := summary.tpot_ms) is not None:
                interval.tpot_ms.append(tpot_ms)

    def age_s(self, now: float) -> float:
        return now - self._started_at_s

    def _add(self, increments: list[Increment], now: float) -> _Interval:
        """Add to the interval that contains `now`, and return it."""
        number = int(self.age_s(now) // INTERVAL_S)
        if number not in self.intervals:
            self.intervals = {n: each for n, each in self.intervals.items() if n >= number - NUM_INTERVALS}
            self.intervals[number] = _Interval()
        interval = self.intervals[number]
        for name, model, labels, amount in increments:
            interval.counts[name, model, labels] = interval.counts.get((name, model, labels), 0) + amount
        return interval


class Totals:
    """Adds up the histories of a router's processes, which all began `age_s` seconds ago."""

    def __init__(self, histories: list[History], age_s: float) -> None:
        self._histories = histories
        self._current = int(age_s // INTERVAL_S)
        first = max(0, int((age_s - 60) // INTERVAL_S) + 1)
        self._minute_s = age_s - first * INTERVAL_S
        self._minute = [each for number in range(first, self._current + 1) for each in self._at(number)]

    def last_minute(self) -> Traffic:
        return _total(self._minute, self._minute_s)

    def series(self) -> list[Traffic]:
        """Return the totals of every finished interval, oldest first."""
        numbers = range(max(0, self._current - NUM_INTERVALS), self._current)
        return [_total(self._at(number), INTERVAL_S) for number in numbers]

    def calls_by_model(self) -> Counter[tuple[str, str]]:
        """Count the last minute's calls by model and outcome."""
        calls: Counter[tuple[str, str]] = Counter()
        for (model, *_, outcome), count in self._in_last_minute("calls").items():
            calls[model, outcome] += count
        return calls

    def unserved(self) -> list[Unserved]:
        """Return why calls went unserved in the last minute: failures first, then the commonest first."""
        examples = {key: request_id for each in self._minute for key, request_id in each.examples.items()}
        found = [
            Unserved(model, int(status), code, meaning_of(code), count, examples[model, code])
            for (model, status, code), count in self._in_last_minute("unserved").most_common()
        ]
        return sorted(found, key=lambda each: each.status < 500)

    def _in_last_minute(self, counter: str) -> Counter[tuple[str, ...]]:
        counts: Counter[tuple[str, ...]] = Counter()
        for each in self._minute:
            for (name, model, labels), count in each.counts.items():
                if name == counter:
                    counts[model, *labels] += count
        return counts

    def _at(self, number: int) -> list[_Interval]:
        return [each.intervals[number] for each in self._histories if number in each.intervals]


def _total(intervals: list[_Interval], seconds: float) -> Traffic:
    # A call's last label is its outcome, and a miss's is its cause.
    totals: Counter[str] = Counter()
    by_last_label: Counter[tuple[str, ...]] = Counter()
    for each in intervals:
        for (name, _, labels), count in each.counts.items():
            totals[name] += count
            by_last_label[name, *labels[-1:]] += count
    misses = {cause: by_last_label["misses", cause] for cause in CAUSES}
    prompt_tokens = totals["hits"] + totals["misses"]
    possible_tokens = prompt_tokens - misses["new"] - misses["tail"]
    ttft_ms = sorted(sample for each in intervals for sample in each.ttft_ms)
    tpot_ms = sorted(sample for each in intervals for sample in each.tpot_ms)
    return Traffic(
        seconds=round(seconds, 3),
        requests=totals["calls"],
        served=by_last_label["calls", "success"],
        rejected=by_last_label["calls", "rejected"],
        errors=by_last_label["calls", "error"],
        cancelled=by_last_label["calls", "cancelled"],
        migrations=totals["migrations"],
        moved=totals["moved"],
        continued=totals["continued"],
        unmovable=totals["unmovable"],
        output_tokens=totals["output_tokens"],
        cached_tokens=totals["hits"],
        misses=misses,
        hit_rate=totals["hits"] / prompt_tokens if prompt_tokens else None,
        possible_hit_rate=possible_tokens / prompt_tokens if prompt_tokens else None,
        ttft_p50_ms=_percentile(ttft_ms, 0.5),
        ttft_p99_ms=_percentile(ttft_ms, 0.99),
        tpot_p50_ms=_percentile(tpot_ms, 0.5),
    )


def _percentile(ordered: list[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
