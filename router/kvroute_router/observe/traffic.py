"""The totals of the requests that ended in some span of time, as the overview gives them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from kvroute_router.observe.explanation import CAUSES
from kvroute_router.observe.intervals import Counts, Samples


class Traffic(msgspec.Struct, kw_only=True):
    """The totals of the calls and requests that ended in some span of time."""

    seconds: float
    # Calls: all of them, then those served, refused with 4xx, failed with 5xx, and left by their clients.
    requests: int
    served: int
    rejected: int
    errors: int
    cancelled: int
    # Those served that missed the latency targets; those left after too long a wait, or at once with nothing.
    slow: int
    gave_up: int
    left_early: int
    # Each time that a request had to leave a worker, whatever became of it.
    migrations: int
    # Requests that left a worker and were finished by another.
    moved: int
    # Each time that a reply which had begun went on elsewhere; replies that had to, but could not.
    continued: int
    unmovable: int
    # For models with prefill workers: the requests that were split, and the others, by the reason.
    split: int
    unsplit: dict[str, int]
    # Attempts at a split that failed, whatever became of the request.
    failed_splits: int
    output_tokens: int
    cached_tokens: int
    misses: dict[str, int]
    # Shares of the prompt tokens: those that were cached, and those that had been cached before.
    hit_rate: float | None
    possible_hit_rate: float | None
    # The share for which no worker gave a count, so that `hit_rate` follows the prediction.
    estimated_share: float
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    duration_p50_ms: float | None
    duration_p99_ms: float | None


class Unserved(msgspec.Struct, kw_only=True):
    """One tenant's calls that were refused, or failed, for one reason."""

    model: str
    tenant: str
    status: int
    code: str
    meaning: str
    count: int
    # The id of a recent one. Empty if they were refused before they had any.
    example: str
    # Some of the names that they asked for, where `model` is empty for that reason.
    unknown_models: list[str]


def traffic_of(parts: Sequence[Counts], samples: Sequence[Samples], seconds: float) -> Traffic:
    """Add up some counts, and take the percentiles of some samples."""
    # A call's last label is its outcome, a miss's is its cause, and so on.
    totals: Counter[str] = Counter()
    kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for counts in parts:
        for (name, _, labels), count in counts.items():
            totals[name] += count
            if labels:
                kinds[name][labels[-1]] += count
    calls, shortfalls = kinds["calls"], kinds["shortfalls"]
    misses = {cause: kinds["misses"][cause] for cause in CAUSES}
    prompt_tokens = totals["hits"] + totals["misses"]
    possible_tokens = prompt_tokens - misses["new"] - misses["tail"]
    ttft_ms = sorted(sample for each in samples for sample in each.ttft_ms)
    duration_ms = sorted(sample for each in samples for sample in each.duration_ms)
    # Shortfalls are counted for each choice of a call, so there can be more of them than of calls.
    gave_up = min(shortfalls["gave_up"], calls["cancelled"])
    return Traffic(
        seconds=round(seconds, 3),
        requests=totals["calls"],
        served=calls["success"],
        rejected=calls["rejected"],
        errors=calls["error"],
        cancelled=calls["cancelled"],
        slow=min(shortfalls["slow"], calls["success"]),
        gave_up=gave_up,
        left_early=min(shortfalls["left_early"], calls["cancelled"] - gave_up),
        migrations=totals["migrations"],
        moved=totals["moved"],
        continued=totals["continued"],
        unmovable=totals["unmovable"],
        split=totals["split"],
        unsplit=dict(kinds["unsplit"].most_common()),
        failed_splits=totals["failed_splits"],
        output_tokens=totals["output_tokens"],
        cached_tokens=totals["hits"],
        misses=misses,
        hit_rate=totals["hits"] / prompt_tokens if prompt_tokens else None,
        possible_hit_rate=possible_tokens / prompt_tokens if prompt_tokens else None,
        estimated_share=totals["estimated"] / max(1, prompt_tokens),
        ttft_p50_ms=_percentile(ttft_ms, 0.5),
        ttft_p99_ms=_percentile(ttft_ms, 0.99),
        tpot_p50_ms=_percentile(sorted(sample for each in samples for sample in each.tpot_ms), 0.5),
        duration_p50_ms=_percentile(duration_ms, 0.5),
        duration_p99_ms=_percentile(duration_ms, 0.99),
    )


def _percentile(ordered: list[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
