"""One page of the workers, filtered and sorted here, so that a reply's size does not grow with the fleet."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus, WorkerStatus

PAGE_SIZE = 64

# "state" puts those in trouble first.
Order = Literal["state", "id", "model", "pool", "working_set", "running", "waiting", "prefill", "hit_rate"]
_WORST_FIRST = ("stalled", "sidelined", "kept_apart", "paused", "cordoned", "draining", "serving")
_RANKS = {state: rank for rank, state in enumerate(_WORST_FIRST)}


class WorkerQuery(msgspec.Struct, frozen=True, kw_only=True):
    """Which workers a reader wants to see, and in what order."""

    model: str = ""
    # Each of its words must be in the worker's id, model, state, index state, engine, role, URL or Pod.
    search: str = ""
    sort: Order = "state"
    descending: bool = False
    offset: int = 0
    # Workers to describe even if they are not on the page: the rows that a reader is holding still.
    keep: tuple[int, ...] = ()


class WorkerPage(msgspec.Struct):
    """A page of workers, and in `kept` those of the query's `keep` that are not on the page."""

    workers: list[WorkerStatus]
    kept: list[WorkerStatus]
    num_matching: int
    offset: int


def select_page(fleet: FleetStatus, states: dict[Member, str], query: WorkerQuery) -> WorkerPage:
    """Return the page of workers that a query asks for."""
    matching = [each for each in states if not query.model or each.card.model.name == query.model]
    if words := query.search.lower().split():
        texts = {each: _searched_text(each, states[each]) for each in matching}
        matching = [each for each in matching if all(word in texts[each] for word in words)]
    matching.sort(key=lambda member: member.id)
    matching.sort(key=_sort_key(fleet, states, query.sort), reverse=query.descending)
    # A page that has been emptied gives way to the last one.
    offset = (
        query.offset if query.offset < len(matching) else max(0, len(matching) - 1) // PAGE_SIZE * PAGE_SIZE
    )
    shown, members = matching[offset : offset + PAGE_SIZE], fleet.membership.members
    kept = {members[each] for each in query.keep if each in members}.difference(shown)
    return WorkerPage(
        list(map(fleet.describe, shown)), list(map(fleet.describe, kept)), len(matching), offset
    )


def _searched_text(member: Member, state: str) -> str:
    card = member.card
    parts = (card.model.name, state, member.index_state, card.engine, card.role, card.engine_url, card.pod)
    return f"{member.id} {' '.join(parts)}".lower()


def _sort_key(fleet: FleetStatus, states: dict[Member, str], order: Order) -> Callable[[Member], Any]:
    """Return the function by which workers are sorted in this order."""
    table = fleet.placer.table
    keys: dict[Order, Callable[[Member], Any]] = {
        "state": lambda m: (_RANKS.get(states[m], 0), m.index_state == "exact", m.card.model.name),
        "id": lambda m: m.id,
        "model": lambda m: m.card.model.name,
        "pool": lambda m: m.heartbeat.load.active_blocks / m.card.num_blocks,
        "working_set": lambda m: (
            table.working_blocks.item(m.worker.row) / table.cache_blocks.item(m.worker.row)
        ),
        "running": lambda m: m.heartbeat.load.running,
        "waiting": lambda m: m.heartbeat.load.waiting,
        "prefill": lambda m: table.prefill_tokens.item(m.worker.row),
        "hit_rate": lambda m: fleet.hit_rates.of(m) or 0.0,
    }
    return keys[order]
