"""Makes the processes of `--processes` one router to its users. To the workers, each is a router."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec

from kvroute_router.access.shared_counts import SharedCounts
from kvroute_router.api.shared_port import SharedPort
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.observe.activity import build_activity
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.health import assess_health
from kvroute_router.observe.joined_metrics import render
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.overview import Overview, build_overview
from kvroute_router.observe.recorder import Recording
from kvroute_router.observe.records import merge_by_end
from kvroute_router.observe.request_lists import RequestQuery, select_requests
from kvroute_router.observe.usage_metrics import usage_log_metrics
from kvroute_router.observe.worker_page import WorkerQuery
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.settings.placement import BusyThresholds
from kvroute_router.usage.log import UsageLog

Topic = Literal["metrics", "activity", "requests", "ready", "state", "thresholds"]

# A process that takes longer is left out. A probe's own limit is often a second.
ANSWER_TIMEOUT_S, PROBE_TIMEOUT_S = 2.0, 0.25
CATCH_UP_TIMEOUT_S = 10.0
_CATCH_UP_POLL_S = 0.02


class Siblings(msgspec.Struct, frozen=True, kw_only=True):
    """What the supervisor hands to a process. The defaults are those of a router that is one process."""

    processes: int = 1
    port: SharedPort | None = None
    key_counts: SharedCounts | None = None
    recording: Recording | None = None
    # How long the router has run, so that all its processes count time from the same moment.
    age_s: Callable[[], float] = lambda: 0.0
    # Given a topic, an argument and a timeout, this returns each serving process's answer, oldest first.
    ask: Callable[[Topic, Any, float], Awaitable[list[Any]]] | None = None


class _SharedState(msgspec.Struct):
    """What a new process compares with, or copies from, the oldest one."""

    ready_models: set[str]
    workers: int
    policy: str
    thresholds: dict[str, BusyThresholds]


class ProcessGroup:
    """Answers for the router as a whole, by asking each of its processes through the supervisor."""

    def __init__(
        self,
        fleet: FleetStatus,
        monitor: Monitor,
        tokens: EngineTokens,
        usage_log: UsageLog | None,
        siblings: Siblings,
    ) -> None:
        self._fleet, self._monitor, self._tokens, self._ask = fleet, monitor, tokens, siblings.ask
        self._processes, self._usage_log = siblings.processes, usage_log

    async def metrics(self) -> bytes:
        """Return the metrics page. The numbers are read on the event loop, and formatted in a thread."""
        return await asyncio.to_thread(render, await self._gather("metrics"))

    async def overview(self, query: WorkerQuery) -> Overview:
        activities = await self._gather("activity")
        overview = build_overview(self._fleet, self._monitor, activities, self._processes, query)
        overview.health = assess_health(overview, self._fleet.placer.settings)
        return overview

    async def requests(self, query: RequestQuery) -> list[Summary]:
        return select_requests(merge_by_end(await self._gather("requests", query)), query)

    async def is_ready(self) -> bool:
        return self._fleet.ready and all(await self._gather("ready", None, PROBE_TIMEOUT_S))

    async def set_thresholds(self, model: str, thresholds: BusyThresholds) -> None:
        await self._gather("thresholds", {model: thresholds})

    async def catch_up(self) -> None:
        """Wait to know the fleet as the oldest process does, and adopt its policy and thresholds."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + CATCH_UP_TIMEOUT_S
        while True:
            oldest, own = (await self._gather("state"))[0], self._state()
            knows_enough = own.ready_models >= oldest.ready_models and own.workers >= oldest.workers
            if knows_enough or loop.time() >= deadline_s:
                break
            await asyncio.sleep(_CATCH_UP_POLL_S)
        if oldest.policy != own.policy:
            self._fleet.placer.set_policy(oldest.policy)
        self.answer("thresholds", oldest.thresholds)

    def answer(self, topic: Topic, argument: Any) -> Any:
        """Answer one of the group's questions for this process alone."""
        match topic:
            case "metrics":
                of_log = usage_log_metrics(self._usage_log) if self._usage_log else []
                return [*self._monitor.collect_metrics(), *of_log]
            case "activity":
                return build_activity(self._fleet, self._monitor, self._tokens)
            case "requests":
                self._monitor.catch_up()
                return select_requests(self._monitor.records.latest_first(), argument)
            case "ready":
                # If only this one drains, the others carry on.
                return self._fleet.ready or self._fleet.draining
            case "state":
                return self._state()
            case "thresholds":
                for model in self._fleet.catalog.all_groups():
                    model.thresholds = argument.get(model.name, model.thresholds)
                return True

    async def _gather(
        self, topic: Topic, argument: Any = None, timeout_s: float = ANSWER_TIMEOUT_S
    ) -> list[Any]:
        answers = await self._ask(topic, argument, timeout_s) if self._ask else []
        return answers or [self.answer(topic, argument)]

    def _state(self) -> _SharedState:
        fleet, models = self._fleet, list(self._fleet.catalog.served())
        return _SharedState(
            {model.name for model in models if model.ready},
            len(fleet.membership.members),
            fleet.placer.policy_name,
            {model.name: model.thresholds for model in models},
        )
