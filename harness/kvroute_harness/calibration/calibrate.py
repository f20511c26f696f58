"""A recording's fleet and timing, and whether they can be trusted."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import asdict, astuple, replace

from kvroute_harness.calibration.fit import as_timing, fit_terms
from kvroute_harness.calibration.timeline import Equations, Floats, Limits, Served, Timeline
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.traces.entry import Entry, Milliseconds
from kvroute_harness.traces.json_lines import decode_entries
from kvroute_harness.traces.reader import trace_lines
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_protocols.errors import UserError
from kvroute_router.observe.wording import counted
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import TERMS, MockTiming

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**53)]

MIN_REQUESTS = 10
# Each pass rebuilds the workers' timelines with the fit so far.
_PASSES = 6
# A fit is poor if it prefills this many tokens in the time of one, which no engine does.
_PROMPT_TOKENS = 2048
_MAX_REPLAYED = 1000
# A fit is poor beyond any of these shares.
_TOLERATED_REPLAY_ERROR, _TOLERATED_MEDIAN_ERROR, _TOLERATED_LEFT_OUT = 0.2, 0.3, 0.2
# Near saturation a small error in speed is a large one in latency. A replay may be off by this much speed.
_SPEED_MARGIN = 0.1


class _Recorded(Entry, kw_only=True, gc=False):
    """A line of a router's recording, with the fields that only calibration reads."""

    timestamp: Milliseconds
    block_size: _Size
    model: str = ""
    worker: int | None = None
    prefill_worker: int | None = None
    migrations: int = 0
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    predicted_cached_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    placed_ms: Milliseconds | None = None
    first_token_ms: Milliseconds | None = None
    ended_ms: Milliseconds | None = None
    pool_tokens: _Size | None = None
    step_tokens: _Size | None = None
    step_requests: _Size | None = None


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """The engine timing that was fitted to a recording, and how well it fits."""

    # The recorded fleet, with the median worker's limits.
    workers: int
    limits: Limits
    fitted: MockTiming
    requests: int
    left_out: int
    # How well it fits, and every reason not to trust it, in sentences.
    findings: list[str]
    problems: list[str]

    def timing(self, pool_tokens: int) -> MockTiming:
        """Return the timing for a pool of another size, keeping the cost of each token of context."""
        scale, fitted = pool_tokens / self.limits.pool_tokens, self.fitted
        linear_ms = fitted.decode_linear_ms * scale
        # In a larger pool the curve would bend over, and a fuller step would seem quicker.
        quadratic_ms = max(fitted.decode_quadratic_ms * scale**2, -linear_ms / 2)
        return replace(fitted, decode_linear_ms=linear_ms, decode_quadratic_ms=quadratic_ms)

    def describe(self) -> str:
        """Return the fitted terms, what they were fitted on, and the findings, for a terminal."""
        terms = ", ".join(
            f"{name} {ms:.3g}" for name, ms in asdict(self.fitted).items() if name in TERMS and ms
        )
        opening = (
            f"Calibrated on {self.requests:,} requests ({self.left_out:,} left out), "
            f"from {counted(self.workers, 'worker')} of {self.limits.pool_tokens:,} tokens."
        )
        return "\n  ".join([opening, f"Terms: {terms}.", *self.findings])

    def warnings(self) -> list[str]:
        if not self.problems:
            return []
        return [
            f"The calibration is a poor fit, so do not rely on these figures: {'; '.join(self.problems)}. "
            "Workers that share a device or differ in speed cause that, as do traffic that bypassed this "
            "recording and a recording of too few or too similar requests."
        ]


def calibrate(path: str) -> Calibration:
    """Fit a mock engine's timing to a recording, and check the fit by replaying the recording."""
    lines = _read_recording(path)
    by_worker: dict[int | None, list[tuple[_Recorded, Served]]] = defaultdict(list)
    for line in lines:
        if served := _as_served(line):
            by_worker[line.worker].append((line, served))
    used = [served for pairs in by_worker.values() for _, served in pairs]
    if (decoded := sum(served.output_tokens > 1 for served in used)) < MIN_REQUESTS:
        raise UserError(
            f"Calibration needs {MIN_REQUESTS} replies that one worker both prefilled and decoded, "
            f"but {path} has {decoded}. Record more traffic with `kvroute router --record`."
        )
    default = FleetSpec()
    limits = Limits(
        pool_tokens=_median((line.pool_tokens for line in lines), default.pool_tokens),
        step_tokens=_median((line.step_tokens for line in lines), default.max_num_batched_tokens),
        step_requests=_median((line.step_requests for line in lines), default.max_num_seqs),
    )
    starts = itertools.accumulate(map(len, by_worker.values()), initial=0)
    timelines = [
        Timeline([served for _, served in pairs], limits, start)
        for pairs, start in zip(by_worker.values(), starts, strict=False)
    ]
    fit, equations = _fit(timelines)
    timing, left_out = as_timing(fit), sum(line.placed_ms is not None for line in lines) - len(used)

    findings, problems = [], []
    for kind, each in zip(("a first token", "a reply's end"), equations, strict=True):
        if len(each.work):
            error = float(np.median(abs(each.work @ fit / each.duration_ms - 1)))
            findings.append(f"The median error in the time to {kind} is {error:.0%}.")
            problems += [f"it misses the time to {kind} by {error:.0%}"] * (error > _TOLERATED_MEDIAN_ERROR)
    for measure, (recorded_ms, replayed_ms) in _replay(by_worker.values(), limits, timing).items():
        outcome = (
            f"a replay gives a mean {measure} of {replayed_ms:,.0f} ms for the recorded {recorded_ms:,.0f}"
        )
        findings.append(f"On the workers that served them, {outcome}.")
        if abs(replayed_ms / recorded_ms - 1) > _TOLERATED_REPLAY_ERROR:
            is_slow = replayed_ms > recorded_ms
            adjusted = replace(timing, speedup_ratio=1 + (_SPEED_MARGIN if is_slow else -_SPEED_MARGIN))
            if (_replay(by_worker.values(), limits, adjusted)[measure][1] > recorded_ms) == is_slow:
                problems.append(outcome)
            else:
                findings[-1] += (
                    f" They were so busy that under {_SPEED_MARGIN:.0%} of speed makes that difference."
                )
    if len(equations[0].work) < MIN_REQUESTS:
        findings.append("Hardly a reply was streamed, so the split between prefill and decoding is unsure.")
    chunk = min(_PROMPT_TOKENS, limits.step_tokens)
    token_s, chunk_s = (timing.compute_s(tokens, 1e-9, 1, 1, tokens**2 / 2) for tokens in (1, chunk))
    if chunk_s * _PROMPT_TOKENS / chunk < 1.1 * token_s:
        problems.append("it found next to no cost for a prefilled token")
    if left_out > _TOLERATED_LEFT_OUT * (len(used) + left_out):
        problems.append(f"{left_out:,} requests that loaded the workers could not be used")
    for name, flag in (("pool_tokens", "--pool-tokens"), ("step_tokens", "--max-num-batched-tokens")):
        if not any(getattr(line, name) for line in lines):
            findings.append(
                f"The engines did not state their {flag}, so {getattr(limits, name):,} is assumed."
            )
    return Calibration(
        workers=len({line.worker for line in lines} - {None}),
        limits=limits,
        fitted=timing,
        requests=len(used),
        left_out=len(lines) - len(used),
        findings=findings,
        problems=problems,
    )


def _read_recording(path: str) -> list[_Recorded]:
    """Return a recording's lines. It must have timings, and be of one model."""
    texts = trace_lines(path)
    head = list(itertools.islice(texts, 1))
    if not any('"kvroute_trace"' in text for _, text in head):
        raise UserError(f"{path} has no timings. Calibrate on a file from `kvroute router --record`.")
    lines = [line for _, line in decode_entries(path, itertools.chain(head, texts), _Recorded)]
    if len(models := {line.model for line in lines}) > 1:
        raise UserError(
            f"{path} mixes {len(models)} models, which run at different speeds. "
            f'Keep the lines of one, as in: grep \'"model":"NAME"\' {path}'
        )
    return lines


def _as_served(line: _Recorded) -> Served | None:
    """Return a request's times, or None unless one worker served all of it and the times make sense."""
    if line.placed_ms is None or line.ended_ms is None or not line.output_length:
        return None
    if line.migrations or line.prefill_worker not in (None, line.worker):
        return None
    if line.first_token_ms is None and line.outcome != "ok":
        return None
    first_ms = math.nan if line.first_token_ms is None else line.first_token_ms
    if line.ended_ms <= line.placed_ms or first_ms <= line.placed_ms or first_ms > line.ended_ms:
        return None
    cached_tokens = line.predicted_cached_tokens if line.cached_tokens is None else line.cached_tokens
    return Served(
        placed_ms=line.timestamp + line.placed_ms,
        first_ms=line.timestamp + first_ms,
        ended_ms=line.timestamp + line.ended_ms,
        prompt_tokens=line.input_length,
        prefill_tokens=max(1, line.input_length - cached_tokens),
        output_tokens=line.output_length,
    )


def _median(values: Iterable[int | None], default: int) -> int:
    return statistics.median_low([value for value in values if value] or [default])


def _join(parts: Iterable[Equations]) -> Equations:
    return Equations(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))


def _usable(equations: Equations) -> Equations:
    """Drop the equations that have no duration, and the doubtful ones if enough others are left."""
    is_sure = ~equations.is_doubtful
    is_kept = (equations.duration_ms > 0) & (is_sure | (is_sure.sum() < MIN_REQUESTS))
    return Equations(*(column[is_kept] for column in astuple(equations)))


def _fit(timelines: list[Timeline]) -> tuple[Floats, list[Equations]]:
    """Return the coefficients, and the equations that they fit: of first tokens, and of replies' ends."""
    estimate: Floats | None = None
    for _ in range(_PASSES):
        kinds = zip(*(timeline.equations(estimate) for timeline in timelines), strict=True)
        equations = [_usable(_join(kind)) for kind in kinds]
        both = _join(equations)
        fit = fit_terms(both.work, both.duration_ms, both.period)
        # Following each fit all the way swings to and fro where few replies were streamed.
        estimate = fit if estimate is None else (estimate + fit) / 2
    return fit, equations


def _replay(
    workers: Iterable[list[tuple[_Recorded, Served]]], limits: Limits, timing: MockTiming
) -> dict[str, tuple[float, float]]:
    """Return recorded and simulated mean latencies, replaying the busiest workers one at a time.

    Each equation was given what the other requests really did. Only a replay shows errors that add up.
    """
    fleet = FleetSpec(
        workers=1,
        pool_tokens=min(limits.pool_tokens, 2**24),
        max_num_batched_tokens=limits.step_tokens,
        max_num_seqs=limits.step_requests,
    )
    rows: list[tuple[float, float, float, float]] = []
    left = _MAX_REPLAYED
    for pairs in sorted(workers, key=len, reverse=True):
        if not (pairs := sorted(pairs, key=lambda pair: pair[1].placed_ms)[:left]):
            break
        left -= len(pairs)
        requests = [
            TraceRequest(
                timestamp_ms=served.placed_ms,
                input_length=served.prompt_tokens,
                output_length=served.output_tokens,
                hash_ids=tuple(map(hash, line.hash_ids or ())),
            )
            for line, served in pairs
        ]
        workload = Workload(name="", requests=requests, block_size=pairs[0][0].block_size)
        placement = PlacementSettings(policy="round-robin")
        run = Experiment(workload=workload, fleet=fleet, placement=placement, timing=timing).run()
        for (_, served), result in zip(pairs, run.results, strict=True):
            if result.ttft_ms is not None and result.ended_at_s is not None:
                recorded = (served.first_ms - served.placed_ms, served.ended_ms - served.placed_ms)
                rows.append((*recorded, result.ttft_ms, 1000 * (result.ended_at_s - result.arrived_at_s)))
    times_ms, means = np.array(rows).reshape(-1, 4), {}
    for column, measure in enumerate(("TTFT", "time to the last token")):
        if len(seen := times_ms[~np.isnan(times_ms[:, column])]):
            means[measure] = float(seen[:, column].mean()), float(seen[:, column + 2].mean())
    return means
