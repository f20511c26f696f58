"""The last five minutes in short intervals, so that the dashboard has something to show when it opens."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from operator import add

import msgspec
from msgspec.structs import astuple

from kvroute_router.observe.explanation import CAUSES, Summary

INTERVAL_S = 2
NUM_INTERVALS = 150
# Percentiles come from the first this many requests of each interval.
MAX_SAMPLES = 64


class Traffic(msgspec.Struct, kw_only=True):
    """The requests that ended in some span of time."""

    seconds: float
    requests: int
    errors: int
    migrations: int
    output_tokens: int
    cached_tokens: int
    misses: dict[str, int]
    # Shares of the prompt tokens: those that were cached, and those that had been cached before.
    hit_rate: float | None
    possible_hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None


class _Interval(msgspec.Struct, gc=False):
    number: int
    requests: int = 0
    errors: int = 0
    migrations: int = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    misses: tuple[int, ...] = (0,) * len(CAUSES)
    ttft_ms: list[float] = []
    tpot_ms: list[float] = []


class History:
    def __init__(self, now: float) -> None:
        self._started_at_s = now
        self._intervals: deque[_Interval] = deque(maxlen=NUM_INTERVALS + 1)

    def add(self, summary: Summary, now: float) -> None:
        number = self._number(now)
        if not self._intervals or self._intervals[-1].number != number:
            self._intervals.append(_Interval(number))
        interval = self._intervals[-1]
        interval.requests += 1
        interval.errors += summary.outcome == "error"
        interval.migrations += len(summary.migrations)
        interval.output_tokens += summary.output_tokens
        if summary.misses is None:
            return
        interval.prompt_tokens += summary.prompt_tokens
        interval.misses = tuple(map(add, interval.misses, astuple(summary.misses)))
        if summary.ttft_ms is not None and len(interval.ttft_ms) < MAX_SAMPLES:
            interval.ttft_ms.append(summary.ttft_ms)
            if summary.output_tokens > 1 and summary.duration_ms is not None:
                interval.tpot_ms.append((summary.duration_ms - summary.ttft_ms) / (summary.output_tokens - 1))

    def joined(self, histories: "Iterable[History]") -> "History":
        """For reading. They must all have started at this one's moment."""
        whole = History(self._started_at_s)
        whole._intervals = deque(interval for each in histories for interval in each._intervals)
        return whole

    def last_minute(self, now: float) -> Traffic:
        first = max(0, self._number(now - 60) + 1)
        seconds = now - self._started_at_s - first * INTERVAL_S
        return _total([each for each in self._intervals if each.number >= first], seconds)

    def series(self, now: float) -> list[Traffic]:
        """Every whole interval, oldest first."""
        current, by_number = self._number(now), defaultdict(list)
        for each in self._intervals:
            by_number[each.number].append(each)
        numbers = range(max(0, current - NUM_INTERVALS), current)
        return [_total(by_number[number], INTERVAL_S) for number in numbers]

    def _number(self, now: float) -> int:
        return int((now - self._started_at_s) // INTERVAL_S)


def _total(intervals: list[_Interval], seconds: float) -> Traffic:
    misses = {cause: sum([each.misses[at] for each in intervals]) for at, cause in enumerate(CAUSES)}
    prompt_tokens = sum([each.prompt_tokens for each in intervals])
    cached_tokens = prompt_tokens - sum(misses.values())
    possible_tokens = prompt_tokens - misses["new"] - misses["tail"]
    ttft_ms = _merge(each.ttft_ms for each in intervals)
    return Traffic(
        seconds=round(seconds, 3),
        requests=sum([each.requests for each in intervals]),
        errors=sum([each.errors for each in intervals]),
        migrations=sum([each.migrations for each in intervals]),
        output_tokens=sum([each.output_tokens for each in intervals]),
        cached_tokens=cached_tokens,
        misses=misses,
        hit_rate=cached_tokens / prompt_tokens if prompt_tokens else None,
        possible_hit_rate=possible_tokens / prompt_tokens if prompt_tokens else None,
        ttft_p50_ms=_percentile(ttft_ms, 0.5),
        ttft_p99_ms=_percentile(ttft_ms, 0.99),
        tpot_p50_ms=_percentile(_merge(each.tpot_ms for each in intervals), 0.5),
    )


def _merge(samples: Iterable[list[float]]) -> list[float]:
    return sorted([value for each in samples for value in each])


def _percentile(ordered: list[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
