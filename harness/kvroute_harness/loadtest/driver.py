"""Sends a workload at its pace, and judges whether the figures can be trusted."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from kvroute_harness.agents import PAUSE_AFTER_ERROR_S, start_agents
from kvroute_harness.loadtest.endpoint import Endpoint
from kvroute_harness.loadtest.settings import LoadSettings
from kvroute_harness.loadtest.stream import ReplyError
from kvroute_harness.measures import (
    RequestResult,
    Run,
    Slo,
    Summary,
    describe_work,
    measure_window,
    summarize,
)
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_router.observe.wording import counted

MAX_ERROR_KINDS = 16
_WATCH_INTERVAL_S = 0.02
# The client is a bottleneck when its delays, at p99, pass both of these. The second is of the mean TTFT.
_TOLERATED_DELAY_MS = 20.0
_TOLERATED_DELAY_SHARE = 0.1
_TOLERATED_LENGTH_SHARE = 0.1


class LoadTest:
    """One run against one server. Await `run`, then call `outcome`, even if the run was cancelled."""

    def __init__(
        self,
        endpoint: Endpoint,
        workload: Workload,
        settings: LoadSettings,
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        if not (settings.rate or settings.concurrency or settings.agents):
            workload.require_timestamps()
        self._endpoint = endpoint
        self._settings = settings
        self._on_progress = on_progress
        self._workload = workload
        # In the order of sending. A result has an end only once its request has ended.
        self._results: list[RequestResult] = []
        self._requests: list[TraceRequest] = []
        self._error_examples: dict[str, str] = {}
        self._send_delays_s: list[float] = []
        self._loop_delays_s: list[float] = []
        self._in_flight = self._ended = 0
        self._started_at_s = self._lasted_s = 0.0

    async def run(self) -> None:
        """Send the requests as agents, in a closed loop, or each at its own time."""
        settings, requests = self._settings, self._workload.requests[: self._settings.max_requests]
        self._started_at_s = time.perf_counter()
        watcher = asyncio.create_task(self._measure_loop_lag())
        try:
            if settings.agents:
                await self._run_agents()
                return
            async with asyncio.TaskGroup() as tasks:
                if settings.concurrency is not None:
                    unsent = iter(requests)
                    for _ in range(settings.concurrency):
                        tasks.create_task(self._run_closed_loop(unsent))
                    return
                for request, due_s in zip(requests, schedule_s(requests, settings), strict=False):
                    await self._sleep_until(due_s)
                    tasks.create_task(self._send(request, due_s))
        finally:
            self._lasted_s = self._now_s()
            watcher.cancel()

    def outcome(self, name: str, slo: Slo) -> Run:
        """Return what has been measured so far, with warnings where the figures may mislead."""
        settings, results = self._settings, self._results
        if any(result.cached_tokens for result in results):
            # vLLM and SGLang leave the count out when it is 0.
            results = [replace(result, cached_tokens=result.cached_tokens or 0) for result in results]
        ended = [result for result in results if result.ended_at_s is not None]
        served = [
            request
            for request, result in zip(self._requests, results, strict=True)
            if result.ended_at_s is not None and not result.error
        ]
        if settings.agents:
            end_s = min(self._lasted_s, settings.duration or math.inf)
            run = measure_window(name, results, slo, settings.warm_up, end_s)
        else:
            run = Run(summary=summarize(name, ended, slo), results=ended)
            if served:
                # As the hit rate is over complete replies, so is its ceiling.
                run.summary.hit_rate_ceiling = replace(self._workload, requests=served).hit_rate_ceiling()
        summary = run.summary
        summary.speedup = settings.speedup
        lengths = _length_ratios(served, ended)
        summary.work = self._work() | {
            f"the error in the length of {name}": f"{round(ratio - 1, 1):+.0%}"
            for name, ratio in lengths.items()
        }
        summary.warnings = [*self._client_warnings(summary), *self._server_warnings(summary, lengths)]
        return run

    def _work(self) -> dict[str, str]:
        """Return what this run was asked to do, so that reports compare only runs that did the same."""
        load = self._settings
        is_endless = load.agents and load.duration
        is_cut = is_endless or (load.max_requests or math.inf) < len(self._workload.requests)
        return describe_work(
            self._workload.digest(),
            speedup=None if load.rate or load.concurrency else load.speedup or 1,
            rate=load.rate,
            concurrency=load.concurrency,
            agents=load.agents,
            warm_up=load.warm_up,
            duration=load.duration,
            max_requests=load.max_requests if is_cut else None,
        )

    def _now_s(self) -> float:
        # uvloop's own clock counts whole milliseconds.
        return time.perf_counter() - self._started_at_s

    async def _sleep_until(self, due_s: float) -> None:
        await asyncio.sleep(due_s - self._now_s())
        # A timer may fire early, which would flatter the latency.
        while (wait_s := due_s - self._now_s()) > 0:
            await asyncio.sleep(wait_s)

    async def _run_agents(self) -> None:
        """Run the agents. Turns still open at the end are cut off, since the load would fall meanwhile."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.duration), asyncio.TaskGroup() as tasks:
                for start_s, turns in start_agents(self._workload, self._settings):
                    tasks.create_task(self._run_agent(start_s, turns))

    async def _run_agent(self, start_s: float, turns: Iterator[TraceRequest]) -> None:
        """Send one agent's turns, each after the reply to the last and the turn's own pause."""
        await self._sleep_until(start_s)
        min_pause_s = 0.0
        for turn in turns:
            due_s = self._now_s() + max(min_pause_s, turn.delay_ms / 1000 / (self._settings.speedup or 1.0))
            await self._sleep_until(due_s)
            if len(self._results) == self._settings.max_requests:
                return
            result = await self._send(turn, due_s)
            min_pause_s = PAUSE_AFTER_ERROR_S if result.error else 0.0

    async def _run_closed_loop(self, unsent: Iterator[TraceRequest]) -> None:
        duration_s = self._settings.duration or math.inf
        while (now_s := self._now_s()) < duration_s and (request := next(unsent, None)) is not None:
            await self._send(request, now_s)

    async def _send(self, request: TraceRequest, due_s: float) -> RequestResult:
        """Send one request, and record its times or its error."""
        number, result = (
            len(self._results),
            RequestResult(arrived_at_s=due_s, input_tokens=request.input_length),
        )
        self._requests.append(request)
        self._results.append(result)
        self._send_delays_s.append(self._now_s() - due_s)
        self._in_flight += 1
        try:
            if self._in_flight > self._settings.max_in_flight:
                raise ReplyError("max_in_flight", "The client did not send it. Raise --max-in-flight.")
            await self._endpoint.send(request, self._workload.block_size, number, result, self._now_s)
        except ReplyError as error:
            known = error.label in self._error_examples or len(self._error_examples) < MAX_ERROR_KINDS
            result.error, result.ended_at_s = error.label if known else "other", self._now_s()
            self._error_examples.setdefault(result.error, str(error))
        finally:
            self._in_flight -= 1
        self._ended += 1
        self._on_progress(self._ended)
        return result

    async def _measure_loop_lag(self) -> None:
        """Sample how late our own event loop runs, since a late loop also reads tokens late."""
        while True:
            due_s = self._now_s() + _WATCH_INTERVAL_S
            await asyncio.sleep(_WATCH_INTERVAL_S)
            self._loop_delays_s.append(self._now_s() - due_s)

    def _client_warnings(self, summary: Summary) -> Iterator[str]:
        """Yield warnings about the client: it ran late, counted nothing, or was interrupted."""
        delays_s = (self._send_delays_s, self._loop_delays_s)
        delay_ms = 1000 * max(float(np.percentile(delays or [0], 99)) for delays in delays_s)
        if delay_ms > max(_TOLERATED_DELAY_MS, _TOLERATED_DELAY_SHARE * (summary.ttft_mean_ms or 0)):
            yield (
                f"The client was a bottleneck: it ran {delay_ms:.0f} ms late at p99, which the latencies "
                "include. Give it a core of its own, or lower the load."
            )
        if self._settings.agents:
            if not summary.requests:
                yield "No request ended between the warm-up and the end. Change --warm-up or --duration."
        elif abandoned := len(self._results) - self._ended:
            yield f"The run was interrupted, and {abandoned} open requests are left out."

    def _server_warnings(self, summary: Summary, lengths: dict[str, float]) -> Iterator[str]:
        """Yield warnings about the server: errors, unexpected lengths, or no count of cached tokens."""
        for label, count in summary.errors.items():
            yield f"{counted(count, 'request')} failed with {label}. The first: {self._error_examples[label]}"
        if prompts := lengths.get("prompts"):
            yield f"The server's prompts were {prompts:.2f} times as long as the workload's, in its tokens."
        if replies := lengths.get("replies"):
            yield f"Replies were {replies:.2f} times as long as asked: the server may lack ignore_eos."
        if summary.hit_rate is None and summary.requests > sum(summary.errors.values()):
            yield (
                "No reply counted its cached tokens, so there is no hit rate. vLLM needs "
                "--enable-prompt-tokens-details, and SGLang --enable-cache-report."
            )


def _length_ratios(served: list[TraceRequest], results: list[RequestResult]) -> dict[str, float]:
    """Return how long the prompts and the replies were, over their intended length, where that is far off."""
    if not served:
        return {}
    complete = [result for result in results if not result.error]
    ratios = {
        "prompts": sum(r.input_tokens for r in complete) / sum(r.input_length for r in served),
        "replies": sum(r.output_tokens for r in complete) / sum(r.output_length for r in served),
    }
    return {name: ratio for name, ratio in ratios.items() if abs(ratio - 1) > _TOLERATED_LENGTH_SHARE}


def schedule_s(requests: list[TraceRequest], settings: LoadSettings) -> list[float]:
    """Return the time at which an open loop sends each request that is within its limits."""
    if settings.rate is None:
        times_s = [request.timestamp_ms / 1000 / (settings.speedup or 1.0) for request in requests]
    else:
        rng = random.Random(0)
        times_s = [0.0, *itertools.accumulate(rng.expovariate(settings.rate) for _ in requests[1:])]
    return [at_s for at_s in times_s if at_s < (settings.duration or math.inf)][: settings.max_requests]
