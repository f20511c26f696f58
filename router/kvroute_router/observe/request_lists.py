"""Chooses and orders the kept records that a reader asks for: the latest, slowest, failed or uncached."""

import heapq
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Literal

import msgspec

from kvroute_router.observe.explanation import Summary

Listing = Literal["recent", "slowest", "longest", "failed", "uncached"]


class RequestQuery(msgspec.Struct, frozen=True, kw_only=True):
    """Which ended requests a reader wants. An empty tenant or model stands for all."""

    show: Listing = "recent"
    tenant: str = ""
    model: str = ""
    limit: int


def select_requests(summaries: Iterable[Summary], query: RequestQuery) -> list[Summary]:
    """Return the first requests of a list, given the latest first."""
    belongs, rank = _LISTINGS[query.show]
    chosen = (
        each
        for each in summaries
        if query.tenant in ("", each.tenant) and query.model in ("", each.model) and belongs(each)
    )
    return heapq.nlargest(query.limit, chosen, key=rank) if rank else list(islice(chosen, query.limit))


def _first_output_ms(summary: Summary) -> float:
    """Return the time to its first token or, if none was seen, to its end."""
    return (summary.duration_ms or 0.0) if summary.ttft_ms is None else summary.ttft_ms


def _avoidable_misses(summary: Summary) -> int:
    return summary.misses.total - summary.misses.tail if summary.misses else 0


def _is_urgent(summary: Summary) -> bool:
    # Batch work is meant to wait, and would fill these lists.
    return summary.priority != "batch"


# Which requests each list has, and what puts one higher in it, other than being later.
_LISTINGS: dict[Listing, tuple[Callable[[Summary], bool], Callable[[Summary], float] | None]] = {
    "recent": (lambda each: True, None),
    "slowest": (_is_urgent, _first_output_ms),
    "longest": (_is_urgent, lambda each: each.duration_ms or 0.0),
    "failed": (lambda each: each.outcome == "error" or each.shortfall == "gave_up", None),
    "uncached": (lambda each: _avoidable_misses(each) > 0, _avoidable_misses),
}
