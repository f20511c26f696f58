"""`kvroute simulate` runs a workload on a simulated fleet, and compares policies."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec.structs import replace

from kvroute_harness.measures import Run, Slo, describe_work
from kvroute_harness.settings import WORKLOAD_HELP, AgentSettings, ReportSettings, TraceBlockSize
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_protocols.errors import UserError
from kvroute_protocols.options import Text, option
from kvroute_router.settings.placement import PlacementSettings, PolicyName

if TYPE_CHECKING:
    from kvroute_harness.simulator.experiment import Experiment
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
    speedup: Annotated[float, option("Replay this many times faster.", ge=1e-3, le=1e6)] = 1.0
    find_capacity: Annotated[bool, option("Search for the highest speed-up that meets the goal.")] = False
    find_workers: Annotated[bool, option("Search for the fewest workers that meet the goal.")] = False
    find_split: Annotated[
        bool, option("Search for the number of prefill workers, 0 included, with the highest capacity.")
    ] = False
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
        if len(searches := self._searches()) > 1:
            raise ValueError(f"{' and '.join(searches)} are separate searches. Give one.")
        if self.agents.agents and self.finds_speedup:
            raise ValueError(f"--agents sets its own pace, so {self.search} has no speed-up to search for.")
        if self.find_split and self.fleet.prefill_workers:
            raise ValueError("--find-split searches for the number of --prefill-workers. Give one of them.")
        if self.find_split and self.fleet.hybrid_tokens:
            raise ValueError(
                "A transfer carries no windows or states. Remove --hybrid-tokens or --find-split."
            )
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

    @property
    def search(self) -> str:
        """The flag of the search that was asked for, or ""."""
        return "".join(self._searches())

    @property
    def finds_speedup(self) -> bool:
        return self.find_capacity or self.find_split

    def _searches(self) -> list[str]:
        flags = {"capacity": self.find_capacity, "workers": self.find_workers, "split": self.find_split}
        return [f"--find-{name}" for name, is_given in flags.items() if is_given]


class _Speeds(msgspec.Struct, frozen=True):
    """How fast the simulated workers are, with sentences on where that comes from, and doubts about it."""

    timing: "MockTiming"
    assumptions: list[str]
    warnings: list[str] = []


def run(settings: Settings) -> int:
    """Simulate each policy on the workload, report on the runs, and return the exit status."""
    from kvroute_harness.report.reporter import Reporter
    from kvroute_harness.report.terminal import progress_bar
    from kvroute_harness.simulator.experiment import Experiment
    from kvroute_harness.sizing.capacity import find_capacity, find_split
    from kvroute_harness.sizing.workers import find_workers
    from kvroute_harness.sources import load_workload

    try:
        shared = msgspec.structs.asdict(settings.placement)
        placements = [PlacementSettings(policy=policy, **shared) for policy in dict.fromkeys(settings.policy)]
    except ValueError as error:
        raise UserError(str(error)) from error
    reporter = Reporter(settings.report, settings.slo)
    workload = load_workload(settings.trace, settings.trace_block_size)
    fleet, speeds = _fleet_and_speeds(settings)
    if settings.find_split and fleet.workers < 2:
        raise UserError("--find-split needs a fleet to divide. Give --workers 2 or more.")
    searches = {"--find-capacity": find_capacity, "--find-workers": find_workers, "--find-split": find_split}
    total = None if settings.agents.duration or settings.search else len(workload.requests)
    runs, work = [], _work(settings, workload.digest())
    for placement in placements:
        with progress_bar(placement.policy, total) as show:
            experiment = Experiment(
                workload=workload,
                fleet=fleet,
                placement=placement,
                timing=speeds.timing,
                agents=settings.agents,
                slo=settings.slo,
                speedup=settings.speedup,
                goal=settings.goal,
                on_progress=show,
            )
            runs.append(searches.get(settings.search, Experiment.run)(experiment))
        runs[-1].summary.work = work
        _describe(runs[-1], settings, experiment, speeds)
    reporter.publish(workload.name, runs, [*workload.warnings, *speeds.warnings])
    return 0


def _work(settings: Settings, digest: str) -> dict[str, str]:
    flags = msgspec.structs.asdict(settings.agents)
    work = describe_work(digest, speedup=None if settings.finds_speedup else settings.speedup, **flags)
    return work | ({"the search": f"{settings.search} --goal {settings.goal:g}"} if settings.search else {})


def _describe(run: Run, settings: Settings, experiment: "Experiment", speeds: _Speeds) -> None:
    """Add to a run how it was made, and what it assumes."""
    from kvroute_harness.report.assumptions import describe_fleet
    from kvroute_harness.report.figures import format_number
    from kvroute_router.observe.wording import counted

    summary, agents, workload = run.summary, settings.agents, experiment.workload
    summary.pace = f"at a speed-up of {format_number(summary.speedup)}"
    if agents.agents:
        summary.pace = f"from {counted(agents.agents, 'agent')}"
        summary.pace += f" for {agents.duration:,g} s" if agents.duration and not settings.search else ""
    recording = settings.trace if settings.calibrate else settings.calibrate_from
    timing = f"calibrated on {Path(recording).name}" if recording else Path(settings.timing).name
    workers = counted(summary.workers or 0, "worker")
    summary.setup = f"on {workers} of {experiment.fleet.pool_tokens:,} tokens (timing: {timing})"
    is_split = settings.find_split or bool(summary.prefill_workers)
    summary.assumptions += [
        *speeds.assumptions,
        *describe_fleet(experiment.fleet, experiment.placement, is_split),
    ]
    if not agents.agents and summary.offered_per_s is None:
        # It was one pass. As the hit rate is over complete replies, so is its ceiling.
        outcomes = zip(workload.requests, run.results, strict=True)
        if served := [request for request, result in outcomes if not result.error]:
            summary.hit_rate_ceiling = replace(workload, requests=served).hit_rate_ceiling()


def _fleet_and_speeds(settings: Settings) -> tuple[FleetSpec, _Speeds]:
    """Return the fleet to simulate and its speeds, from the flags or from a calibration."""
    from kvroute_harness.calibration.calibrate import calibrate
    from kvroute_harness.report.reporter import check_target, write_target
    from kvroute_worker.engines.timing import FILE_OPENING, encode_timing, load_timing

    recording = settings.trace if settings.calibrate else settings.calibrate_from
    if recording is None:
        source = f"Speeds are those of --timing {Path(settings.timing).name}."
        if settings.timing == "mock":
            source = (
                "Speeds are the mock engine's, and not your GPUs'. Give --calibrate or --timing for those."
            )
        return settings.fleet, _Speeds(load_timing(settings.timing), [source])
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
    source = " ".join([f"Speeds are calibrated on {Path(recording).name}.", *calibration.findings])
    return fleet, _Speeds(timing, [source], calibration.warnings())
