"""Judges whether anything is wrong, for the top line of the dashboard and of `kvroute status`."""

from collections.abc import Iterator

from kvroute_protocols.cards import engine_name
from kvroute_router.observe.client_problems import client_problems
from kvroute_router.observe.history import INTERVAL_S, NUM_INTERVALS
from kvroute_router.observe.overview import Health, Level, Overview, Problem
from kvroute_router.observe.wording import be, counted, duration, quoted
from kvroute_router.settings.placement import PlacementSettings

# The hit rate is poor when it is this far below the possible one.
HIT_RATE_GAP = 0.2
# Fewer requests than this say little about hits.
MIN_REQUESTS = 20
# Waste is a problem from this share of all prefill on, and until it has not been seen for this long.
WASTE_SHARE, WASTE_QUIET_S = 0.1, 60.0

_VERDICTS: dict[Level, str] = {"ok": "All is well", "warning": "Needs attention", "failure": "Failing"}
_UNHEALTHY_STATES = {
    "stalled": "stalled, with work but no progress",
    "sidelined": "sidelined after failures",
    "kept_apart": "kept apart for having another tokenizer, template or engine",
}
_MISS_CAUSES = {
    "stale": "workers did not have what the router expected",
    "elsewhere": "requests went past the workers that had their prompts",
    "unusable": "a hybrid model had not kept its windows or states where prompts parted",
    "disabled": "prefix caching is off",
    "evicted": "prompts were evicted before they came back",
}


def assess_health(overview: Overview, targets: PlacementSettings) -> Health:
    """Return the problems that an overview shows, the worst first, and a verdict."""
    found = [
        *_router(overview),
        *_models(overview),
        *client_problems(overview, targets),
        *_workers(overview),
        *_capacity(overview),
        *_waste(overview),
        *_hits(overview),
    ]
    problems = sorted(found, key=lambda each: each.level != "failure")
    level: Level = problems[0].level if problems else "ok"
    summary = problems[0].text if problems else _all_well(overview)
    if len(problems) > 1:
        summary += f" And {counted(len(problems) - 1, 'more problem')}."
    notices = list(_notices(overview))
    return Health(level=level, verdict=_VERDICTS[level], summary=summary, problems=problems, notices=notices)


def _all_well(overview: Overview) -> str:
    states, minute = overview.worker_states, overview.last_minute
    resting = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()) if state != "serving")
    workers = f"{counted(states.get('serving', 0), 'worker')} serving" + (f" ({resting})" if resting else "")
    if not minute.requests:
        return f"{workers}, and no request ended in the last minute."
    served = f"{minute.served:,} of {counted(minute.requests, 'request')} served"
    return f"{workers}, and {served} in the last minute."


def _notices(overview: Overview) -> Iterator[str]:
    """Yield what a reader must know to trust the figures, though nothing need be wrong."""
    if overview.age_s < INTERVAL_S * NUM_INTERVALS:
        yield (
            f"This router started or restarted {duration(1000 * overview.age_s)} ago. "
            "It knows nothing of requests, workers or models from before then."
        )
    for model in overview.models:
        if model.caching_off:
            yield f"Prefix caching is off on {counted(model.caching_off, 'worker')} of {quoted(model.name)}."


def _router(overview: Overview) -> Iterator[Problem]:
    """Yield the problems of the router itself: its bus, its drain and its processes."""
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


def _workers(overview: Overview) -> Iterator[Problem]:
    """Yield the problems of workers that are down or unwell, of splits, and of discovery."""
    if down := overview.down:
        first = f"{engine_name(down[0].url, down[0].pod)} is down: {down[0].reason}."
        text = f"The engine {first}" if len(down) == 1 else f"{len(down):,} engines are down. {first}"
        yield Problem("warning", "workers", text)
    if lost := overview.lost:
        who = f"Worker {lost[0].id}" if len(lost) == 1 else counted(len(lost), "worker")
        replaced = f"{'has' if len(lost) == 1 else 'have'} not been replaced"
        yield Problem("warning", "workers", f"{who} went silent in the last five minutes, and {replaced}.")
    for state, words in _UNHEALTHY_STATES.items():
        if count := overview.worker_states.get(state):
            yield Problem("warning", "workers", f"{counted(count, 'worker')} {be(count)} {words}.")
    if failed := overview.last_minute.failed_splits:
        text = f"{counted(failed, 'attempt')} at a split failed in the last minute."
        yield Problem("warning", "splits", f"{text} `kvroute doctor` tries each pair of engines.")
    for source in overview.failing_sources:
        yield Problem(
            "warning", "discovery", f"Engine discovery from {source.source} fails: {source.reason}."
        )


def _capacity(overview: Overview) -> Iterator[Problem]:
    """Yield a problem for each model and role that has too few workers."""
    for model in overview.models:
        needed, name = model.workers_needed, quoted(model.name)
        purpose = "hold its conversations" if needed.for_cache > needed.for_compute else "keep up"
        decoders = "workers" if needed.prefill_workers is None else "decode workers"
        for count, states, what in (
            (needed.workers, model.role_states["decode"], f"{decoders} to {purpose}"),
            (needed.prefill_workers or 0, model.role_states.get("prefill", {}), "prefill workers to keep up"),
        ):
            if model.state == "ready" and count > (serving := states.get("serving", 0)):
                text = f"The model {name} needs {count:,g} {what}, and has {serving:,} serving."
                yield Problem("warning", "capacity", text)


def _waste(overview: Overview) -> Iterator[Problem]:
    for each in overview.waste.findings:
        if each.share >= WASTE_SHARE and each.last_seen_s < WASTE_QUIET_S:
            who = f"The tenant {quoted(each.tenant)}" if each.tenant else "A client"
            amount = f"{each.share:.0%} of all prefill ({counted(each.tokens, 'token')})"
            text = f"{who} wastes {amount}, at {each.place} of its prompts for {quoted(each.model)}."
            yield Problem("warning", "waste", text)


def _hits(overview: Overview) -> Iterator[Problem]:
    minute = overview.last_minute
    achieved, possible = minute.hit_rate or 0.0, minute.possible_hit_rate or 0.0
    if minute.served >= MIN_REQUESTS and possible - achieved > HIT_RATE_GAP:
        cause = _MISS_CAUSES[max(_MISS_CAUSES, key=minute.misses.__getitem__)]
        rate = f"{'an estimated ' if minute.estimated_share else ''}{achieved:.0%}"
        text = f"The cache hit rate is {rate} where {possible:.0%} was possible, mostly because {cause}."
        yield Problem("warning", "hit_rate", text)
