"""`kvroute loadtest` sends a workload to a server, and reports how it was served."""

import asyncio
import gc
import signal
import sys
from contextlib import suppress
from typing import Annotated

import msgspec

from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.measures import Run, Slo
from kvroute_harness.settings import WORKLOAD_HELP, ReportSettings, TraceBlockSize
from kvroute_harness.workload import Workload
from kvroute_protocols.options import Text, option


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute loadtest`."""

    endpoint: EndpointSettings
    workload: Annotated[str, option(WORKLOAD_HELP, flag="--workload --trace")] = "chat:requests=200,pause=2"
    trace_block_size: TraceBlockSize | None = None
    name: Annotated[Text | None, option("What reports call this run. The URL by default.")] = None
    load: LoadSettings
    slo: Slo
    report: ReportSettings


def run(settings: Settings) -> int:
    """Send the workload, report on it, and return the exit status."""
    import uvloop

    from kvroute.process import allow_more_open_files
    from kvroute_harness.report.reporter import Reporter
    from kvroute_harness.sources import load_workload

    reporter = Reporter(settings.report, settings.slo)
    workload = load_workload(settings.workload, settings.trace_block_size)
    allow_more_open_files()
    outcome = uvloop.run(_drive(settings, workload))
    reporter.publish(workload.name, [outcome], workload.warnings)
    if outcome.summary.is_interrupted:
        raise KeyboardInterrupt
    return 0 if any(not result.error for result in outcome.results) else 1


async def _drive(settings: Settings, workload: Workload) -> Run:
    """Return the run. If a signal ends it early, it has what was measured until then."""
    from kvroute_harness.loadtest.driver import LoadTest
    from kvroute_harness.loadtest.endpoint import open_endpoint
    from kvroute_harness.report.terminal import progress_bar

    load = settings.load
    async with open_endpoint(settings.endpoint) as endpoint:
        count, pace = _plan(workload, load)
        amount = "prompts" if count is None else f"up to {count:,} prompts"
        target = f"{endpoint.model!r} at {endpoint.url}"
        print(f"Sending {amount} as {endpoint.dialect.form}, {pace}, to {target}.", file=sys.stderr)
        name = settings.name or endpoint.url.partition("://")[2].removesuffix("/v1")
        # A full collection over a large workload would be measured as latency.
        gc.freeze()
        with progress_bar(name, count) as show_progress:
            test = LoadTest(endpoint, workload, load, show_progress)
            task = asyncio.create_task(test.run())
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            with suppress(asyncio.CancelledError):
                await task
    outcome = test.outcome(name, settings.slo)
    outcome.summary.pace, outcome.summary.setup = pace, f"on {target}, as {endpoint.dialect.form}"
    outcome.summary.is_interrupted = task.cancelled()
    return outcome


def _plan(workload: Workload, load: LoadSettings) -> tuple[int | None, str]:
    """Return the most requests that will be sent, if that is known, and their pace in words."""
    from kvroute_harness.loadtest.driver import schedule_s
    from kvroute_router.observe.wording import counted

    count = len(workload.requests[: load.max_requests])
    if load.agents and load.duration:
        return load.max_requests, f"from {counted(load.agents, 'agent')} for {load.duration:,g} s"
    if load.agents:
        return count, f"from {counted(load.agents, 'agent')}"
    if load.concurrency:
        return count, f"{load.concurrency} at a time"
    if not load.rate:
        workload.require_timestamps()
    times_s = schedule_s(workload.requests, load)
    return len(times_s), f"over {times_s[-1]:,.0f} s"
