"""Judges a request by what its client got, against the router's latency targets. Batch work has none."""

import math
from typing import Literal

from kvroute_router.observe.explanation import Shortfall, Summary
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.placement import PlacementSettings

# A client that leaves sooner has probably changed its mind, as an editor does at each key.
PATIENCE_MS = 1000.0
# An open request is overdue when it is this far behind the targets.
OVERDUE_MS = 8000.0


def shortfall_of(summary: Summary, targets: PlacementSettings) -> Shortfall | None:
    """Return how an ended request let its client down, other than by an error."""
    if summary.priority == "batch":
        return None
    if summary.outcome == "ok":
        return "slow" if _is_slow(summary, summary.output_tokens - 1, targets) else None
    if summary.outcome != "cancelled":
        return None
    has_output = summary.streamed and summary.output_tokens > 0
    if (summary.duration_ms or 0.0) < PATIENCE_MS:
        return None if has_output else "left_early"
    # It was also waiting for the token that it did not get.
    return "gave_up" if not has_output or _is_slow(summary, summary.output_tokens, targets) else None


def allowed_ms(later_tokens: int, targets: PlacementSettings) -> float:
    """Return the time that the targets allow for a first token and this many more."""
    return (targets.target_ttft_ms or math.inf) + _pace_ms(later_tokens, targets)


def overdue_for(
    trace: RequestTrace, age_ms: float, targets: PlacementSettings
) -> Literal["answer", "tokens"] | None:
    """Return what an open request should have had long ago: any answer, or more tokens."""
    request, later_tokens = trace.request, trace.output_tokens
    if request.priority_class == "batch":
        return None
    if not request.is_streamed and trace.decision and trace.decision.worker.card.engine_url:
        # An outside engine shows nothing of such a reply until it ends, so all of it is allowed for.
        if request.sampling.max_tokens is None:
            return None
        later_tokens = request.sampling.max_tokens
    if age_ms <= OVERDUE_MS + (targets.target_ttft_ms or 0.0) + _pace_ms(later_tokens, targets):
        return None
    return "tokens" if trace.output_tokens else "answer"


def _is_slow(summary: Summary, later_tokens: int, targets: PlacementSettings) -> bool:
    duration_ms, ttft_ms = summary.duration_ms or 0.0, summary.ttft_ms
    if ttft_ms is None or not summary.streamed:
        return duration_ms > allowed_ms(later_tokens, targets)
    is_late = ttft_ms > allowed_ms(0, targets)
    return is_late or (later_tokens > 0 and duration_ms - ttft_ms > _pace_ms(later_tokens, targets))


def _pace_ms(tokens: int, targets: PlacementSettings) -> float:
    return tokens * (targets.target_tpot_ms or math.inf) if tokens > 0 else 0.0
