"""The fleet at a glance, for the dashboard and `kvroute status`."""

import asyncio
import heapq
from collections import Counter
from typing import get_args

import msgspec

from kvroute_protocols.messages import DownEngine, FailingSource
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus, WorkerStatus
from kvroute_router.fleet.tokenizers import Tokenizer
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.history import History, Traffic
from kvroute_router.observe.monitor import Monitor
from kvroute_router.settings.placement import PolicyName

MAX_WORKERS_SHOWN = 64
MAX_REQUESTS_SHOWN = 30


class Overview(msgspec.Struct, kw_only=True):
    router: int
    namespace: str
    ready: bool
    bus_connected: bool
    # Models whose tokenizer is still on its way from a worker.
    loading_models: int
    # None in direct mode, where each request names its worker.
    policy: str | None
    policies: tuple[str, ...]
    running_requests: int
    queued_requests: int
    # Those by what they wait for: cache or compute.
    queued_for: dict[WaitReason, int] = {}
    last_minute: Traffic
    series: list[Traffic]
    num_workers: int
    # By model.
    workers_needed: dict[str, Needed] = {}
    worker_states: dict[str, int]
    index_states: dict[str, int]
    # Those in trouble come first.
    workers: list[WorkerStatus]
    down: list[DownEngine] = []
    failing_sources: list[FailingSource] = []
    requests: list[Summary]


class Activity(msgspec.Struct):
    """The requests of one process."""

    running: int
    queued_for: dict[WaitReason, int]
    history: History
    recent: list[Summary]
    needed: dict[str, Needed]


def take_activity(fleet: FleetStatus, monitor: Monitor) -> Activity:
    monitor.catch_up()
    queues = [model.queue for model in fleet.catalog.all_groups()]
    queued = {reason: sum(len(queue.lines[reason]) for queue in queues) for reason in get_args(WaitReason)}
    recent = monitor.recent(MAX_REQUESTS_SHOWN)
    return Activity(len(monitor.running), queued, monitor.history, recent, fleet.demand.needed())


def newest(lists: list[list[Summary]], count: int) -> list[Summary]:
    """From lists that each have the latest to end first."""
    merged = heapq.merge(*lists, key=lambda each: each.time + (each.duration_ms or 0) / 1000, reverse=True)
    return list(merged)[:count]


def take_overview(fleet: FleetStatus, monitor: Monitor, activities: list[Activity]) -> Overview:
    now, catalog = asyncio.get_running_loop().time(), fleet.catalog
    history = monitor.history.joined(each.history for each in activities)
    queued_for = {
        reason: sum(each.queued_for[reason] for each in activities) for reason in get_args(WaitReason)
    }
    # Each process sees only its own queue, so the highest answer holds.
    needed = sorted((pair for each in activities for pair in each.needed.items()), key=lambda p: p[1].workers)
    states = {member: fleet.state_of(member) for member in fleet.membership.members.values()}

    def rank(member: Member) -> tuple[bool, bool, int]:
        return states[member] == "serving", member.index_state == "exact", member.id

    shown = heapq.nsmallest(MAX_WORKERS_SHOWN, states, key=rank)
    return Overview(
        router=fleet.router_id,
        namespace=fleet.namespace,
        ready=fleet.ready,
        bus_connected=fleet.bus.connected,
        loading_models=sum(_is_loading(model.tokenizer) for model in catalog.served()),
        policy=None if fleet.placer.settings.router_mode == "direct" else fleet.placer.policy_name,
        policies=get_args(PolicyName),
        running_requests=sum(each.running for each in activities),
        queued_requests=sum(queued_for.values()),
        last_minute=history.last_minute(now),
        series=history.series(now),
        queued_for=queued_for,
        num_workers=len(states),
        workers_needed=dict(needed),
        worker_states=Counter(states.values()),
        index_states=Counter(member.index_state for member in states),
        workers=list(map(fleet.describe, shown)),
        requests=newest([each.recent for each in activities], MAX_REQUESTS_SHOWN),
        down=fleet.missing.down(),
        failing_sources=fleet.missing.failing_sources(),
    )


def _is_loading(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and (tokenizer.wanted or tokenizer.loading)
