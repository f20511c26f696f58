"""What happened to each request of a live or simulated run, and the figures made from that."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from kvroute_protocols.options import option

# Two capacities that differ by a smaller share than this are level.
CAPACITY_MARGIN = 0.03
WORKLOAD_KEY = "workload"


class Slo(msgspec.Struct, frozen=True, kw_only=True):
    """The service level objective: the latency within which a request counts as well served."""

    slo_ttft_ms: Annotated[float, option("In SLO needs a first token within this time.", gt=0)] = 2000.0
    slo_tpot_ms: Annotated[float, option("In SLO needs at most this mean time per token.", gt=0)] = 50.0


class RequestResult(msgspec.Struct, kw_only=True, gc=False):
    """What happened to one request. Times are seconds into the run, and it arrives when it is due."""

    arrived_at_s: float
    input_tokens: int
    first_token_at_s: float | None = None
    ended_at_s: float | None = None
    output_tokens: int = 0
    # The worker's own count; None if it gave none.
    cached_tokens: int | None = None
    worker: str = ""
    tenant: str = ""
    # A short label such as "503" or "queue_full"; empty for a complete reply.
    error: str = ""

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token_at_s is None else 1000 * (self.first_token_at_s - self.arrived_at_s)

    @property
    def tpot_ms(self) -> float | None:
        """The mean gap between tokens, if there were at least two."""
        if self.first_token_at_s is None or self.ended_at_s is None or self.output_tokens < 2:
            return None
        return 1000 * (self.ended_at_s - self.first_token_at_s) / (self.output_tokens - 1)

    def meets(self, slo: Slo) -> bool:
        if self.error or (ttft_ms := self.ttft_ms) is None:
            return False
        return ttft_ms <= slo.slo_ttft_ms and (self.tpot_ms or 0.0) <= slo.slo_tpot_ms


class Search(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a search looked for, and how sure its answer is. The answer itself is in the `Summary`."""

    question: Literal["workers", "capacity", "split"]
    goal: float
    # How far the run's share in SLO may be off by chance.
    noise: float = 0.0
    # The run with one worker fewer than needed, and whether its latency was still rising at its end.
    fewer_in_slo: float | None = None
    fewer_noise: float = 0.0
    fewer_is_rising: bool = False
    # No speed-up missed the goal, so the capacity is only a lower bound.
    is_at_limit: bool = False
    # The capacity without prefill workers, and the best that was found with some.
    unsplit_capacity: float | None = None
    split_capacity: float | None = None
    split_prefill_workers: int | None = None


class Summary(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One line of `--json`. Latencies are over complete replies, and None when there were none."""

    # For a live run, the name that the user gave it.
    policy: str
    requests: int
    # Of all requests: one that failed or was refused is not in SLO.
    in_slo: float
    # Cached over all prompt tokens, for the replies that reported a count.
    hit_rate: float | None
    ttft_mean_ms: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_mean_ms: float | None
    tpot_p99_ms: float | None
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    errors: dict[str, int]
    requests_by_worker: dict[str, int]
    # It also counts the requests that were still waiting at the end.
    ttft_max_ms: float | None = None
    # Set by whoever made the run, where they apply.
    hit_rate_ceiling: float | None = None
    speedup: float | None = None
    workers: int | None = None
    capacity: float | None = None
    workers_needed: int | None = None
    prefill_workers: int | None = None
    # Requests a second that an open loop sent, served or not.
    offered_per_s: float | None = None
    search: Search | None = None
    # What decides which requests are sent, and when. Only runs that agree in all of it can be ranked.
    work: dict[str, str] = {}
    is_interrupted: bool = False
    warnings: list[str] = []
    # In words, for a report's opening: how the load was sent, and to what.
    pace: str = ""
    setup: str = ""
    # What a simulation's figures rest on, in sentences.
    assumptions: list[str] = []


class Run(msgspec.Struct, kw_only=True):
    """A run's figures, and the result of each of its requests."""

    summary: Summary
    results: list[RequestResult]


def describe_work(digest: str, **flags: float | None) -> dict[str, str]:
    """Return a run's `work`, from its workload's digest and the flags that set its pace and its length."""
    given = {f"--{name.replace('_', '-')}": f"{value:.10g}" for name, value in flags.items() if value}
    return {WORKLOAD_KEY: digest} | given


def measure_window(
    policy: str, results: Sequence[RequestResult], slo: Slo, from_s: float, to_s: float
) -> Run:
    """Summarize the requests that ended between two times, in a run that was cut off at `to_s`."""
    ended = [r for r in results if r.ended_at_s is not None and from_s <= r.ended_at_s <= to_s]
    summary = summarize(policy, ended, slo, duration_s=max(0.0, to_s - from_s))
    waits_ms = [
        1000 * (min(to_s, r.first_token_at_s or to_s) - r.arrived_at_s)
        for r in results
        if (r.ended_at_s is None or r.ended_at_s > to_s) and (r.first_token_at_s or to_s) >= from_s
    ]
    summary.ttft_max_ms = max(filter(None, [summary.ttft_max_ms, *waits_ms]), default=None)
    return Run(summary=summary, results=ended)


def summarize(
    policy: str, results: Sequence[RequestResult], slo: Slo, duration_s: float | None = None
) -> Summary:
    """Compute a run's figures. By default it lasts from the first arrival to the last end."""
    complete = [result for result in results if not result.error]
    ttfts = [ms for result in complete if (ms := result.ttft_ms) is not None]
    tpots = [ms for result in complete if (ms := result.tpot_ms) is not None]
    counted = [result for result in complete if result.cached_tokens is not None]
    prompt_tokens = sum(result.input_tokens for result in counted)
    start_s = min((result.arrived_at_s for result in results), default=0.0)
    if duration_s is None:
        duration_s = max((result.ended_at_s or start_s for result in results), default=0.0) - start_s
    per_s = 1 / duration_s if duration_s > 0 else 0.0
    return Summary(
        policy=policy,
        requests=len(results),
        in_slo=sum(result.meets(slo) for result in results) / max(1, len(results)),
        hit_rate=sum(r.cached_tokens or 0 for r in counted) / prompt_tokens if prompt_tokens else None,
        ttft_mean_ms=_mean(ttfts),
        ttft_p50_ms=_percentile(ttfts, 50),
        ttft_p99_ms=_percentile(ttfts, 99),
        ttft_max_ms=max(ttfts, default=None),
        tpot_mean_ms=_mean(tpots),
        tpot_p99_ms=_percentile(tpots, 99),
        duration_s=duration_s,
        requests_per_s=len(complete) * per_s,
        output_tokens_per_s=sum(result.output_tokens for result in complete) * per_s,
        errors=dict(sorted(Counter(result.error for result in results if result.error).items())),
        requests_by_worker=dict(sorted(Counter(r.worker for r in results if r.worker).items())),
    )


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _percentile(values: list[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None
