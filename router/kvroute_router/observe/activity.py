"""A snapshot of one router process's requests. The overview joins those of all the processes."""

import asyncio
from collections import Counter
from collections.abc import Iterable

import msgspec

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.fleet.tokenizers import Tokenizer
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.history import History
from kvroute_router.observe.monitor import Monitor
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens

MAX_REQUESTS_SHOWN = 30


class Waiting(msgspec.Struct, kw_only=True):
    """One tenant's requests that wait in the router for the same thing."""

    model: str
    tenant: str
    priority: PriorityClass
    reason: WaitReason
    count: int
    longest_s: float
    # The id of the one that has waited longest.
    example: str


class Activity(msgspec.Struct, kw_only=True):
    """What one process is serving and queueing, and what it has served lately."""

    ready: bool
    loading_models: set[str]
    # By model.
    running: Counter[str]
    waiting: list[Waiting]
    history: History
    recent: list[Summary]
    needed: dict[str, Needed]


def build_activity(fleet: FleetStatus, monitor: Monitor, tokens: EngineTokens) -> Activity:
    """Return what this process's requests are doing now."""
    monitor.catch_up()
    now = asyncio.get_running_loop().time()
    waiting = (
        Waiting(
            model=trace.model,
            tenant=trace.request.tenant,
            priority=trace.request.priority_class,
            reason=trace.waiter.reason,
            count=1,
            longest_s=now - trace.received_at_s,
            example=trace.request.request_id,
        )
        for trace in monitor.waiting
        if trace.waiter and trace.waiter.reason
    )
    loading = (model for model in fleet.catalog.served() if _is_loading(model.tokenizer))
    return Activity(
        ready=fleet.ready or fleet.draining,
        loading_models={model.name for model in (*loading, *tokens.probing())},
        running=Counter(trace.model for trace in monitor.running),
        waiting=group_waiting(waiting),
        history=monitor.history,
        recent=monitor.recent(MAX_REQUESTS_SHOWN),
        needed=fleet.demand.needed(),
    )


def group_waiting(waiting: Iterable[Waiting]) -> list[Waiting]:
    """Merge the entries that share a model, a tenant, a priority and a reason. Batch work comes last."""
    groups: dict[tuple[str, ...], Waiting] = {}
    for each in sorted(waiting, key=lambda each: (each.priority == "batch", -each.longest_s)):
        key = each.model, each.tenant, each.priority, each.reason
        if key not in groups:
            groups[key] = msgspec.structs.replace(each, count=0)
        groups[key].count += each.count
    return list(groups.values())


def _is_loading(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and (tokenizer.wanted or tokenizer.loading)
