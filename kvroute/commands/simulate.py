"""`kvroute simulate` runs a workload on a simulated fleet, and compares policies."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec.structs import replace

from kvroute_harness.measures import Slo
from kvroute_harness.settings import WORKLOAD_HELP, AgentSettings, ReportSettings, TraceBlockSize
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_protocols.errors import UserError
from kvroute_protocols.options import Text, option
from kvroute_router.settings.placement import PlacementSettings, PolicyName

if TYPE_CHECKING:
    from kvroute_worker.engines.timing import MockTiming

# Here --policy takes a list, and its names cover the router's modes.
_Placement: Any = msgspec.defstruct(
    "PlacementSettings",
    [
        (field.name, field.type, field.default)
        for field in msgspec.structs.fields(PlacementSettings)
        if field.name not in ("policy", "router_mode")
    ],
    frozen=True,
)


class _Given(msgspec.Struct, frozen=True, kw_only=True):
    """The fleet's flags again, to tell which were left out: a recording fills those in."""

    workers: int | None = None
    pool_tokens: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute simulate`."""

    trace: Annotated[str, option(WORKLOAD_HELP, flag="TRACE", min_length=1)]
    trace_block_size: TraceBlockSize | None = None
    policy: Annotated[tuple[PolicyName, ...], option("The policies to compare, as A,B.", min_length=1)] = (
        PlacementSettings().policy,
    )
    speedup: Annotated[
        float, option("Replay this many times faster. --find-capacity starts here.", ge=1e-3, le=1e6)
    ] = 1.0
    find_capacity: Annotated[bool, option("Search for the highest speed-up that meets the goal.")] = False
    find_workers: Annotated[bool, option("Search for the fewest workers that meet the goal.")] = False
    goal: Annotated[float, option("The share of requests in SLO that a search aims for.", gt=0, le=1)] = 0.9
    calibrate: Annotated[
        bool, option("TRACE is from `kvroute router --record`: take the fleet's speeds and sizes from it.")
    ] = False
    calibrate_from: Annotated[Text | None, option("Take them from this recording instead.")] = None
    save_timing: Annotated[Text | None, option("Write the calibrated speeds to this file, for --timing.")] = (
        None
    )
    timing: Annotated[
        str, option("How long engine steps take. One of mock, h200-llama-8b or a file.", min_length=1)
    ] = "mock"
    agents: AgentSettings
    fleet: FleetSpec
    given: _Given
    slo: Slo
    report: ReportSettings
    placement: _Placement

    def __post_init__(self) -> None:
        if self.find_capacity and self.find_workers:
            raise ValueError("--find-capacity and --find-workers are separate searches. Give one.")
        if self.agents.agents and self.find_capacity:
            raise ValueError("--agents sets its own pace, so --find-capacity has no speed-up to search for.")
        if not self.agents.agents and self.agents != AgentSettings():
            raise ValueError("--warm-up and --duration are for a closed loop. Give --agents N as well.")
        if self.timing != "mock" and (self.calibrate or self.calibrate_from):
            raise ValueError("--timing and a calibration each give the speeds. Give one.")
        if self.save_timing and not (self.calibrate or self.calibrate_from):
            raise ValueError(
                "--save-timing saves a calibration. Give --calibrate or --calibrate-from as well."
            )
        if self.calibrate and self.calibrate_from:
            raise ValueError("--calibrate and --calibrate-from each name a recording. Give one.")


def run(settings: Settings) -> int:
    """Simulate each policy on the workload, report on the runs, and return the exit status."""
    from kvroute_harness.report.reporter import Reporter
    from kvroute_harness.report.terminal import progress_bar
    from kvroute_harness.simulator.experiment import Experiment
    from kvroute_harness.sources import load_workload

    try:
        shared = msgspec.structs.asdict(settings.placement)
        placements = [PlacementSettings(policy=policy, **shared) for policy in dict.fromkeys(settings.policy)]
    except ValueError as error:
        raise UserError(str(error)) from error
    reporter = Reporter(settings.report, settings.slo)
    workload = load_workload(settings.trace, settings.trace_block_size)
    fleet, timing, doubts = _fleet_and_timing(settings)
    runs = []
    for placement in placements:
        with progress_bar(
            placement.policy, None if settings.agents.duration else len(workload.requests)
        ) as show:
            experiment = Experiment(
                workload=workload,
                fleet=fleet,
                placement=placement,
                timing=timing,
                agents=settings.agents,
                slo=settings.slo,
                speedup=settings.speedup,
                goal=settings.goal,
                on_progress=show,
            )
            if settings.find_capacity:
                runs.append(experiment.find_capacity())
            else:
                runs.append(experiment.find_workers() if settings.find_workers else experiment.run())
        summary = runs[-1].summary
        summary.pace, summary.setup = _pace(settings), _setup(settings, fleet, summary.workers)
        if settings.agents.agents:
            continue
        # As the hit rate is over complete replies, so is its ceiling.
        outcomes = zip(workload.requests, runs[-1].results, strict=True)
        if served := [request for request, result in outcomes if not result.error]:
            summary.hit_rate_ceiling = replace(workload, requests=served).hit_rate_ceiling()
    reporter.publish(workload.name, runs, [*workload.warnings, *doubts])
    return 0


def _pace(settings: Settings) -> str:
    agents, goal = settings.agents, f"{settings.goal:.0%} in SLO"
    if settings.find_capacity:
        return f"at the highest speed-up with {goal}"
    pace = f"at a speed-up of {settings.speedup:g}"
    if agents.agents:
        pace = f"from {agents.agents} agents" + (f" for {agents.duration:,g} s" if agents.duration else "")
    return f"{pace}, with the fewest workers for {goal}" if settings.find_workers else pace


def _setup(settings: Settings, fleet: FleetSpec, workers: int | None) -> str:
    recording = settings.trace if settings.calibrate else settings.calibrate_from
    timing = f"calibrated on {Path(recording).name}" if recording else Path(settings.timing).name
    return f"on {workers} workers of {fleet.pool_tokens:,} tokens (timing: {timing})"


def _fleet_and_timing(settings: Settings) -> tuple[FleetSpec, "MockTiming", list[str]]:
    """Return the fleet to simulate, its timing, and the warnings of a calibration."""
    from kvroute_harness.calibration.calibrate import calibrate
    from kvroute_harness.report.reporter import check_target, write_target
    from kvroute_worker.engines.timing import FILE_OPENING, encode_timing, load_timing

    recording = settings.trace if settings.calibrate else settings.calibrate_from
    if recording is None:
        return settings.fleet, load_timing(settings.timing), []
    if settings.save_timing:
        check_target(settings.save_timing, "--save-timing", FILE_OPENING)
    calibration, given = calibrate(recording), settings.given
    print(calibration.describe(), file=sys.stderr)
    recorded = {
        "workers": given.workers or calibration.workers + settings.fleet.prefill_workers,
        "pool_tokens": given.pool_tokens or calibration.limits.pool_tokens,
        "max_num_batched_tokens": given.max_num_batched_tokens or calibration.limits.step_tokens,
        "max_num_seqs": given.max_num_seqs or calibration.limits.step_requests,
    }
    try:
        fleet = msgspec.convert(msgspec.structs.asdict(settings.fleet) | recorded, FleetSpec)
    except msgspec.ValidationError as error:
        raise UserError(
            f"The fleet of {recording} cannot be simulated: {error}. Set that by its flag."
        ) from None
    timing = calibration.timing(fleet.pool_tokens)
    if settings.save_timing:
        write_target(settings.save_timing, "wb", encode_timing(timing))
        print(f"Wrote {settings.save_timing}", file=sys.stderr)
    return fleet, timing, calibration.warnings()
