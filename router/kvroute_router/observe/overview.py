"""The fleet at a glance, for the dashboard and `kvroute status`."""

import asyncio
from collections import Counter
from typing import Literal, get_args

import msgspec

from kvroute_protocols.messages import DownEngine, FailingSource
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.core.load.demand import Needed
from kvroute_router.fleet.missing import LostWorker
from kvroute_router.fleet.status import FleetStatus, WorkerStatus
from kvroute_router.observe.activity import MAX_REQUESTS_SHOWN, Activity, Waiting, group_waiting
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.history import Totals
from kvroute_router.observe.models import ModelStatus, describe_models
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.records import merge_by_end
from kvroute_router.observe.tenants import MAX_TENANTS_SHOWN, TenantStatus, describe_tenants
from kvroute_router.observe.traffic import Traffic, Unserved
from kvroute_router.observe.waste.report import WasteReport, build_report
from kvroute_router.observe.worker_page import PAGE_SIZE, WorkerQuery, select_page
from kvroute_router.settings.placement import PolicyName

# Of the reasons for which calls were not served, and of the groups that wait.
MAX_GROUPS_SHOWN = 64

Level = Literal["ok", "warning", "failure"]


class Problem(msgspec.Struct, frozen=True):
    """One thing that is wrong, in a sentence."""

    level: Level
    # What it is about, such as "hit_rate" or "model".
    topic: str
    text: str
    # The model that lets its clients down, where that is the problem.
    model: str | None = None


class Health(msgspec.Struct, kw_only=True):
    """The verdict on the fleet, and the problems behind it."""

    level: Level
    # The top line: a few words, and a sentence.
    verdict: str
    summary: str
    # The worst first.
    problems: list[Problem]
    # Sentences that bear on the figures, though nothing need be wrong.
    notices: list[str]


class Overview(msgspec.Struct, kw_only=True):
    """The reply of `GET /admin/overview`. `health` is filled in last, from the other fields."""

    health: Health | None = None
    router: int
    # How long it has run.
    age_s: float
    namespace: str
    ready: bool
    draining: bool
    bus_connected: bool
    # With --processes: how many there should be, and those that gave no answer or can serve nothing.
    processes: int
    silent_processes: int
    unready_processes: int
    # Models whose tokenizer is still on its way from a worker, or being compared with their engines'.
    loading_models: int
    # None in direct mode, where each request names its worker.
    policy: str | None
    policies: tuple[str, ...]
    running_requests: int
    queued_requests: int
    # Those by what they wait for: cache or compute.
    queued_for: dict[WaitReason, int]
    # Those that have lost their worker; those in the workers' own queues, from any router.
    between_workers: int
    waiting_in_workers: int
    waiting: list[Waiting]
    last_minute: Traffic
    unserved: list[Unserved]
    series: list[Traffic]
    models: list[ModelStatus]
    num_tenants: int
    tenants: list[TenantStatus]
    waste: WasteReport
    num_workers: int
    # By model.
    workers_needed: dict[str, Needed]
    worker_states: dict[str, int]
    index_states: dict[str, int]
    # One page of those that match the query. By default, those in trouble come first.
    workers: list[WorkerStatus]
    num_matching: int
    offset: int
    page_size: int
    kept_workers: list[WorkerStatus]
    down: list[DownEngine]
    lost: list[LostWorker]
    failing_sources: list[FailingSource]
    requests: list[Summary]


def build_overview(
    fleet: FleetStatus, monitor: Monitor, activities: list[Activity], processes: int, query: WorkerQuery
) -> Overview:
    """Build the overview, apart from its health, from the fleet and each process's activity."""
    age_s = monitor.history.age_s(now := asyncio.get_running_loop().time())
    totals, states = Totals([each.history for each in activities], age_s), fleet.states()
    models = describe_models(fleet, states, activities, totals, monitor.departures)
    page = select_page(fleet, states, query)
    waiting = group_waiting(group for each in activities for group in each.waiting)
    queued_for = {
        reason: sum(each.count for each in waiting if each.reason == reason)
        for reason in get_args(WaitReason)
    }
    tenants = describe_tenants(totals, activities, waiting)
    return Overview(
        router=fleet.router_id,
        age_s=round(age_s, 3),
        namespace=fleet.namespace,
        ready=fleet.ready,
        draining=fleet.draining,
        bus_connected=fleet.bus.connected,
        processes=processes,
        silent_processes=max(0, processes - len(activities)),
        unready_processes=sum(not each.ready for each in activities),
        loading_models=len({name for each in activities for name in each.loading_models}),
        policy=None if fleet.placer.settings.router_mode == "direct" else fleet.placer.policy_name,
        policies=get_args(PolicyName),
        running_requests=sum(each.running.total() for each in activities),
        queued_requests=sum(queued_for.values()),
        queued_for=queued_for,
        between_workers=sum(each.count for each in waiting if each.reason == "worker"),
        waiting_in_workers=sum(model.waiting_in_workers for model in models),
        waiting=waiting[:MAX_GROUPS_SHOWN],
        last_minute=totals.last_minute(),
        unserved=totals.unserved()[:MAX_GROUPS_SHOWN],
        series=totals.series(),
        models=models,
        num_tenants=len(tenants),
        tenants=tenants[:MAX_TENANTS_SHOWN],
        waste=build_report([each.waste for each in activities], now),
        num_workers=len(states),
        workers_needed={model.name: model.workers_needed for model in models},
        worker_states=Counter(states.values()),
        index_states=Counter(member.index_state for member in states),
        workers=page.workers,
        num_matching=page.num_matching,
        offset=page.offset,
        page_size=PAGE_SIZE,
        kept_workers=page.kept,
        down=fleet.missing.down(),
        lost=fleet.missing.lost(),
        failing_sources=fleet.missing.failing_sources(),
        requests=list(merge_by_end(each.recent for each in activities))[:MAX_REQUESTS_SHOWN],
    )
