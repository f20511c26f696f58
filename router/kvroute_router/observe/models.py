"""Each model's workers and traffic. A LoRA adapter's traffic counts for its base model."""

from collections import Counter, defaultdict
from typing import Literal

import msgspec

from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus, Side, side_of
from kvroute_router.observe.activity import Activity
from kvroute_router.observe.departures import Departures
from kvroute_router.observe.history import Totals
from kvroute_router.observe.traffic import Traffic


class ModelStatus(msgspec.Struct, kw_only=True):
    """One model's row in the overview."""

    name: str
    # "retired" is stopped in good order long ago, and no longer asked for.
    state: Literal["ready", "unavailable", "retired"] = "ready"
    # Why it is unavailable, as the end of a sentence.
    problem: str | None = None
    worker_states: dict[str, int]
    # The same by role. An ordinary worker counts as one that decodes.
    role_states: dict[Side, dict[str, int]]
    workers_needed: Needed = Needed()
    # Workers that keep no prompt's blocks for another request.
    caching_off: int
    # What its admitted conversations need, and what its workers' pools and host tiers hold, if they all say.
    working_tokens: int
    cache_tokens: int | None
    running: int = 0
    # In the router; and those in its workers' own queues, from any router.
    waiting: int = 0
    waiting_in_workers: int
    # Open requests that should have had an answer long ago.
    unanswered: int = 0
    # The last minute's calls by outcome, and all its other totals.
    calls: dict[str, int]
    last_minute: Traffic


def describe_models(
    fleet: FleetStatus,
    states: dict[Member, str],
    activities: list[Activity],
    totals: Totals,
    departures: Departures,
) -> list[ModelStatus]:
    """Return each model's status, sorted by name so that rows stay in place between refreshes."""
    members: dict[str, dict[Member, str]] = defaultdict(dict)
    for member, state in states.items():
        members[member.card.model.name][member] = state
    base_names = {group.name: group.card.name for group in fleet.catalog.all_groups()}
    traffic, nothing = totals.by_model(base_names), totals.nothing()
    models = {
        name: _describe(fleet, name, members[name], traffic.get(name, nothing))
        for name in sorted({*base_names.values()})
    }
    by_name = {name: models[base_name] for name, base_name in base_names.items()}
    for activity in activities:
        for name, model in by_name.items():
            model.running += activity.running[name]
        for group in activity.waiting:
            if group.model in by_name:
                by_name[group.model].waiting += group.count * group.is_in_router
                by_name[group.model].unanswered += group.unanswered
        for name, model in models.items():
            model.workers_needed = _highest(activity.needed.get(name, Needed()), model.workers_needed)
    for name, model in models.items():
        served = fleet.catalog.find(name)
        if served is None or not served.ready or _runs_nothing(fleet, served):
            is_asked_for = bool(model.last_minute.requests or model.waiting)
            is_retired = not members[name] and not is_asked_for and departures.is_retired(name)
            model.state = "retired" if is_retired else "unavailable"
            model.problem = _why_unavailable(served, model)
    return list(models.values())


def _describe(fleet: FleetStatus, name: str, states: dict[Member, str], minute: Traffic) -> ModelStatus:
    """Return one model's workers by state, its working set, and its last minute of traffic."""
    table, rows = fleet.placer.table, [member.worker.row for member in states]
    is_known = all(member.card.known_num_blocks for member in states)
    by_role: dict[Side, dict[str, int]] = {"decode": {}}
    for (role, state), count in Counter((side_of(each.card), states[each]) for each in states).items():
        by_role.setdefault(role, {})[state] = count
    return ModelStatus(
        name=name,
        worker_states=Counter(states.values()),
        role_states=by_role,
        caching_off=sum(not member.card.prefix_caching for member in states),
        working_tokens=int(table.working_blocks[rows] @ table.block_size[rows]),
        cache_tokens=int(table.cache_blocks[rows] @ table.block_size[rows]) if is_known else None,
        waiting_in_workers=sum(member.heartbeat.load.waiting for member in states),
        calls={
            "success": minute.served,
            "rejected": minute.rejected,
            "error": minute.errors,
            "cancelled": minute.cancelled,
        },
        last_minute=minute,
    )


def _runs_nothing(fleet: FleetStatus, served: ServedModel) -> bool:
    """Return whether a ready model's requests go to paused or stalled engines, for want of any other."""
    best = fleet.placer.table[served.eligible.rows(spares=True).item(0)]
    return served.members[best.id].state in ("paused", "stalled")


def _highest(one: Needed, other: Needed) -> Needed:
    """Each process sees only its own queue, so the highest answer for each role holds."""
    prefill = [each.prefill_workers for each in (one, other) if each.prefill_workers is not None]
    highest = max(one, other, key=lambda each: each.workers)
    return msgspec.structs.replace(highest, prefill_workers=max(prefill, default=None))


def _why_unavailable(served: ServedModel | None, model: ModelStatus) -> str:
    """Return why a model cannot be served, as the end of a sentence."""
    decoding = model.role_states["decode"]
    if served is None or not model.worker_states:
        return "it has no workers"
    if not served.ready and not served.outside and len(served.eligible.decode_rows):
        error = served.tokenizer.error if served.tokenizer else None
        return f"its tokenizer cannot be loaded ({error})" if error else "its tokenizer is still loading"
    if "serving" in decoding:
        return "its workers cannot prefill, and no prefill worker is serving"
    if "serving" in model.worker_states:
        return "only its prefill workers are serving"
    return f"its workers are all {' or '.join(sorted(model.worker_states)).replace('_', ' ')}"
