"""Judges whether anything is wrong, for the top line of the dashboard and of `kvroute status`."""

from collections.abc import Iterator

from kvroute_protocols.cards import engine_name
from kvroute_router.observe.history import Unserved
from kvroute_router.observe.overview import Health, Level, Overview, Problem
from kvroute_router.observe.why import WAITS_FOR
from kvroute_router.observe.wording import counted, duration, quoted
from kvroute_router.settings.placement import PlacementSettings

# Shares of the last minute's calls. Any failure is a warning, and so is any refusal for a key's limit.
FAILING_SHARE = 0.01
REFUSED_SHARE = 0.05
LONG_WAIT_S = 2.0
# The hit rate is poor when it is this far below the possible one.
HIT_RATE_GAP = 0.2
# Fewer requests than this say little about speed or hits.
MIN_REQUESTS = 20

_VERDICTS: dict[Level, str] = {"ok": "All is well", "warning": "Needs attention", "failure": "Failing"}
_UNHEALTHY_STATES = {
    "stalled": "stalled, with work but no progress",
    "sidelined": "sidelined after failures",
    "kept_apart": "kept apart for having another tokenizer, template or engine",
}
_MISS_CAUSES = {
    "stale": "workers no longer had what the router expected",
    "elsewhere": "requests went past the workers that had their prompts",
    "unusable": "a hybrid model had not kept its windows or states where prompts parted",
    "evicted": "prompts were evicted before they came back",
}


def assess_health(overview: Overview, targets: PlacementSettings) -> Health:
    """Return the problems that an overview shows, the worst first, and a verdict."""
    found = [
        *_router(overview),
        *_models(overview),
        *_calls(overview),
        *_workers(overview),
        *_capacity(overview),
        *_quality(overview, targets),
    ]
    problems = sorted(found, key=lambda each: each.level != "failure")
    level: Level = problems[0].level if problems else "ok"
    summary = problems[0].text if problems else _all_well(overview)
    if len(problems) > 1:
        summary += f" And {counted(len(problems) - 1, 'more problem')}."
    return Health(level=level, verdict=_VERDICTS[level], summary=summary, problems=problems)


def _all_well(overview: Overview) -> str:
    states, minute = overview.worker_states, overview.last_minute
    resting = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()) if state != "serving")
    workers = f"{counted(states.get('serving', 0), 'worker')} serving" + (f" ({resting})" if resting else "")
    if not minute.requests:
        return f"{workers}, and no request ended in the last minute."
    served = f"{minute.served:,} of {counted(minute.requests, 'request')} served"
    return f"{workers}, and {served} in the last minute."


def _router(overview: Overview) -> Iterator[Problem]:
    if not overview.bus_connected:
        yield Problem("failure", "router", "The router cannot reach NATS, so it hears nothing from workers.")
    if overview.draining:
        yield Problem("warning", "router", "This router is shutting down.")
    if silent := overview.silent_processes:
        text = (
            f"{silent} of {overview.processes} router processes did not answer, so these counts are too low."
        )
        yield Problem("warning", "router", text)
    if overview.ready and (unready := overview.unready_processes):
        yield Problem(
            "failure", "router", f"{unready} of {overview.processes} router processes cannot serve."
        )


def _models(overview: Overview) -> Iterator[Problem]:
    if all(model.state == "retired" for model in overview.models):
        yield Problem("failure", "model", "No workers have joined. `kvroute doctor` looks for the cause.")
    for model in overview.models:
        if model.state == "unavailable":
            yield Problem("failure", "model", f"The model {quoted(model.name)} is down: {model.problem}.")


def _calls(overview: Overview) -> Iterator[Problem]:
    """Yield a problem if calls failed in the last minute, and one if many were refused."""
    minute = overview.last_minute

    def sentence(count: int, verb: str, reasons: list[Unserved]) -> str:
        text = f"{count:,} of {counted(minute.requests, 'request')} {verb} in the last minute"
        if not reasons:
            return f"{text}."
        share = "" if reasons[0].count == count else f", {reasons[0].count:,} of them"
        return f"{text}{share} because {reasons[0].meaning} ({reasons[0].status})."

    if minute.errors:
        level: Level = "failure" if minute.errors >= FAILING_SHARE * minute.requests else "warning"
        yield Problem(level, "errors", sentence(minute.errors, "failed", overview.unserved))
    refusals = [each for each in overview.unserved if each.status < 500]
    if minute.rejected > REFUSED_SHARE * minute.requests or any(each.status == 429 for each in refusals):
        verb = "was refused" if minute.rejected == 1 else "were refused"
        yield Problem("warning", "rejected", sentence(minute.rejected, verb, refusals))


def _workers(overview: Overview) -> Iterator[Problem]:
    if down := overview.down:
        first = f"{engine_name(down[0].url, down[0].pod)} is down: {down[0].reason}."
        text = f"The engine {first}" if len(down) == 1 else f"{len(down):,} engines are down. {first}"
        yield Problem("warning", "workers", text)
    if lost := overview.lost:
        who = f"Worker {lost[0].id}" if len(lost) == 1 else counted(len(lost), "worker")
        yield Problem("warning", "workers", f"{who} went silent in the last five minutes.")
    for state, words in _UNHEALTHY_STATES.items():
        if count := overview.worker_states.get(state):
            yield Problem("warning", "workers", f"{counted(count, 'worker')} {_be(count)} {words}.")
    for source in overview.failing_sources:
        yield Problem(
            "warning", "discovery", f"Engine discovery from {source.source} fails: {source.reason}."
        )


def _capacity(overview: Overview) -> Iterator[Problem]:
    """Yield a problem if requests wait long, and one for each model that has too few workers."""
    # Batch work is meant to wait.
    longest = next((each for each in overview.waiting if each.priority != "batch"), None)
    if longest is not None and longest.longest_s > LONG_WAIT_S:
        count, need = overview.queued_requests, WAITS_FOR[longest.reason]
        oldest = f"The oldest has waited {duration(1000 * longest.longest_s)} for {need}."
        yield Problem(
            "warning", "waiting", f"{counted(count, 'request')} {_be(count)} in the queue. {oldest}"
        )
    for model in overview.models:
        needed, serving = model.workers_needed, model.worker_states.get("serving", 0)
        if model.state == "ready" and needed.workers > serving:
            purpose = "hold its conversations" if needed.for_cache > needed.for_compute else "keep up"
            text = f"The model {quoted(model.name)} needs {needed.workers:,g} workers to {purpose}"
            yield Problem("warning", "capacity", f"{text}, and has {serving:,} serving.")


def _quality(overview: Overview, targets: PlacementSettings) -> Iterator[Problem]:
    """Yield a problem for each latency target that is missed, and one for a poor hit rate."""
    minute = overview.last_minute
    if minute.served < MIN_REQUESTS:
        return
    for topic, what, median_ms, target_ms in (
        ("ttft", "time to the first token", minute.ttft_p50_ms, targets.target_ttft_ms),
        ("tpot", "time per token", minute.tpot_p50_ms, targets.target_tpot_ms),
    ):
        if median_ms and target_ms and median_ms > target_ms:
            text = f"The median {what} is {duration(median_ms)}, and its target is {duration(target_ms)}."
            yield Problem("warning", topic, text)
    achieved, possible = minute.hit_rate or 0.0, minute.possible_hit_rate or 0.0
    if possible - achieved > HIT_RATE_GAP:
        cause = _MISS_CAUSES[max(_MISS_CAUSES, key=minute.misses.__getitem__)]
        text = (
            f"The cache hit rate is {achieved:.0%} where {possible:.0%} was possible, mostly because {cause}."
        )
        yield Problem("warning", "hit_rate", text)


def _be(count: int) -> str:
    return "is" if count == 1 else "are"
