"""A snapshot of one router process's requests. The overview joins those of all the processes."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.fleet.tokenizers import Tokenizer
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.history import History
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.shortfall import overdue_for
from kvroute_router.observe.waste.report import WasteTally
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.placement import PlacementSettings

MAX_REQUESTS_SHOWN = 30


class Waiting(msgspec.Struct, kw_only=True):
    """One tenant's requests that wait for the same thing."""

    model: str
    tenant: str
    priority: PriorityClass
    # Beside the queue's reasons: a worker in place of a lost one; an overdue answer, or overdue tokens.
    reason: WaitReason | Literal["worker", "answer", "tokens"]
    count: int
    # Those that should have had an answer long ago, and have had nothing.
    unanswered: int
    longest_s: float
    # The id of the one that has waited longest.
    example: str

    @property
    def is_in_router(self) -> bool:
        """Whether no worker has these requests."""
        return self.reason not in ("answer", "tokens")


class Activity(msgspec.Struct, kw_only=True):
    """What one process is serving and queueing, and what it has served lately."""

    ready: bool
    loading_models: set[str]
    # By model.
    running: Counter[str]
    running_by_tenant: Counter[str]
    waiting: list[Waiting]
    history: History
    recent: list[Summary]
    needed: dict[str, Needed]
    waste: WasteTally


def build_activity(fleet: FleetStatus, monitor: Monitor, tokens: EngineTokens) -> Activity:
    """Return what this process's requests are doing now."""
    monitor.catch_up()
    running = [trace for trace in monitor.running if not trace.is_between_workers]
    loading = (model for model in fleet.catalog.served() if _is_loading(model.tokenizer))
    return Activity(
        ready=fleet.ready or fleet.draining,
        loading_models={model.name for model in (*loading, *tokens.probing())},
        running=Counter(trace.model for trace in running),
        running_by_tenant=Counter(trace.request.tenant for trace in running),
        waiting=group_waiting(_waiting([*monitor.waiting, *monitor.running], fleet.placer.settings)),
        history=monitor.history,
        recent=monitor.recent(MAX_REQUESTS_SHOWN),
        needed=fleet.demand.needed(),
        waste=monitor.waste.tally,
    )


def group_waiting(waiting: Iterable[Waiting]) -> list[Waiting]:
    """Merge the entries that share a model, a tenant, a priority and a reason. Batch work comes last."""
    groups: dict[tuple[str, ...], Waiting] = {}
    for each in sorted(waiting, key=lambda each: (each.priority == "batch", -each.longest_s)):
        key = each.model, each.tenant, each.priority, each.reason
        if key not in groups:
            groups[key] = msgspec.structs.replace(each, count=0, unanswered=0)
        groups[key].count += each.count
        groups[key].unanswered += each.unanswered
    return list(groups.values())


def _waiting(traces: list[RequestTrace], targets: PlacementSettings) -> Iterator[Waiting]:
    """Yield an entry for each open request that no worker has, or that is overdue."""
    now = asyncio.get_running_loop().time()
    for trace in traces:
        age_s = now - trace.received_at_s
        overdue = overdue_for(trace, 1000 * age_s, targets)
        queued_for = trace.waiter.reason if trace.waiter and trace.decision is None else None
        if reason := queued_for or ("worker" if trace.is_between_workers else overdue):
            yield Waiting(
                model=trace.model,
                tenant=trace.request.tenant,
                priority=trace.request.priority_class,
                reason=reason,
                count=1,
                unanswered=int(overdue == "answer"),
                longest_s=age_s,
                example=trace.request.request_id,
            )


def _is_loading(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and (tokenizer.wanted or tokenizer.loading)
