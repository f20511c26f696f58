"""Each model's workers and traffic. A LoRA adapter's traffic counts for its base model."""

from collections import Counter, defaultdict

import msgspec

from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.observe.activity import Activity
from kvroute_router.observe.calls import CALL_OUTCOMES
from kvroute_router.observe.departures import Departures


class ModelStatus(msgspec.Struct, kw_only=True):
    """One model's row in the overview."""

    name: str
    # ready, unavailable, or retired: stopped in good order long ago, and no longer asked for.
    state: str = "ready"
    # Why it is unavailable, as the end of a sentence.
    problem: str | None = None
    worker_states: dict[str, int]
    workers_needed: Needed = Needed()
    # What its admitted conversations need, and what its workers' pools and host tiers hold, if they all say.
    working_tokens: int
    cache_tokens: int | None
    running: int = 0
    waiting: int = 0
    # In the last minute.
    calls: dict[str, int]


def describe_models(
    fleet: FleetStatus,
    states: dict[Member, str],
    activities: list[Activity],
    calls: Counter[tuple[str, str]],
    departures: Departures,
) -> list[ModelStatus]:
    """Return each model's status, sorted by name so that rows stay in place between refreshes."""
    members = defaultdict(list)
    for member in states:
        members[member.card.model.name].append(member)
    base_names = {group.name: group.card.name for group in fleet.catalog.all_groups()}
    models = {name: _describe(fleet, name, members[name], states) for name in sorted({*base_names.values()})}
    by_name = {name: models[base_name] for name, base_name in base_names.items()}
    for (name, outcome), count in calls.items():
        if name in by_name:
            by_name[name].calls[outcome] += count
    for activity in activities:
        for name, model in by_name.items():
            model.running += activity.running[name]
        for group in activity.waiting:
            if group.model in by_name:
                by_name[group.model].waiting += group.count
        for name, model in models.items():
            # Each process sees only its own queue, so the highest answer holds.
            needed = activity.needed.get(name, model.workers_needed)
            model.workers_needed = max(needed, model.workers_needed, key=lambda each: each.workers)
    for name, model in models.items():
        if (served := fleet.catalog.find(name)) is None or not served.ready:
            is_asked_for = any(model.calls.values()) or bool(model.waiting)
            is_retired = not members[name] and not is_asked_for and departures.is_retired(name)
            model.state = "retired" if is_retired else "unavailable"
            model.problem = _why_unavailable(served, model.worker_states)
    return list(models.values())


def _describe(fleet: FleetStatus, name: str, members: list[Member], states: dict[Member, str]) -> ModelStatus:
    table, rows = fleet.placer.table, [member.worker.row for member in members]
    is_known = all(member.card.known_num_blocks for member in members)
    return ModelStatus(
        name=name,
        worker_states=Counter(states[member] for member in members),
        working_tokens=int(table.working_blocks[rows] @ table.block_size[rows]),
        cache_tokens=int(table.cache_blocks[rows] @ table.block_size[rows]) if is_known else None,
        calls=dict.fromkeys(CALL_OUTCOMES, 0),
    )


def _why_unavailable(model: ServedModel | None, worker_states: dict[str, int]) -> str:
    if model is None or not worker_states:
        return "it has no workers"
    if len(model.eligible.decode_rows):
        error = model.tokenizer.error if model.tokenizer else None
        return f"its tokenizer cannot be loaded ({error})" if error else "its tokenizer is still loading"
    if "serving" in worker_states:
        return "only its prefill workers are serving"
    return f"its workers are all {' or '.join(sorted(worker_states)).replace('_', ' ')}"
