"""What each call and each request adds to the counters. The metrics and the dashboard both sum these."""

from msgspec.structs import astuple

from kvroute_router.observe.calls import Call
from kvroute_router.observe.explanation import CAUSES, Summary

# A counter's name, a model, the values of the counter's other labels, and the amount to add.
Increment = tuple[str, str, tuple[str, ...], int]

# A request that moves before its first token, and one that moves after it, in Dynamo's words.
MIGRATION_TYPES = ("new_request", "ongoing_request")


def count_call(call: Call) -> list[Increment]:
    """Return the increments for a call that has been answered or refused."""
    model, endpoint = call.model, call.path.removeprefix("/v1").strip("/").replace("/", "_")
    increments: list[Increment] = [
        ("calls", model, (endpoint, "stream" if call.streamed else "unary", call.outcome), 1)
    ]
    if reason := call.reason:
        increments.append(("unserved", model, (str(call.status), reason), 1))
    return increments


def count_request(summary: Summary) -> list[Increment]:
    """Return the increments for a request that has ended. A call with `n` choices makes `n` requests."""
    model = summary.model
    increments: list[Increment] = []
    for migration in summary.migrations:
        increments.append(("migrations", model, (MIGRATION_TYPES[migration.output_tokens > 0],), 1))
    for method in summary.continuations:
        increments.append(("continued", model, (method,), 1))
    if summary.has_moved:
        increments.append(("moved", model, (), 1))
    if summary.outcome == "error" and (reason := summary.unmovable or _why_cut_short(summary)):
        increments.append(("unmovable", model, (reason,), 1))
    if summary.shortfall is not None:
        increments.append(("shortfalls", model, (summary.shortfall,), 1))
    if summary.failed_splits:
        increments.append(("failed_splits", model, (), summary.failed_splits))
    if (split := summary.split) is not None:
        is_split = split.prefill_worker is not None
        increments.append(("split", model, (), 1) if is_split else ("unsplit", model, (split.reason,), 1))
    if summary.misses is not None:
        missed = astuple(summary.misses)
        increments.append(("output_tokens", model, (), summary.output_tokens))
        increments.append(("hits", model, (), summary.prompt_tokens - sum(missed)))
        if summary.estimated:
            increments.append(("estimated", model, (), summary.prompt_tokens))
        for cause, tokens in zip(CAUSES, missed, strict=True):
            if tokens:
                increments.append(("misses", model, (cause,), tokens))
    return increments


def _why_cut_short(summary: Summary) -> str | None:
    """Return why a failed reply that had begun, and could have gone on elsewhere, did not."""
    if not summary.output_tokens or summary.error is None:
        return None
    if summary.error == "no_workers":
        return "no_worker"
    return "move_limit" if summary.error.startswith("worker_") else None
