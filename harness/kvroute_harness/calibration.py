"""Fitting the mock's timing model to a recording.

A recording has no steps in it, but they can be rebuilt. First tokens mark the steps that prefilled, and a
reply of n tokens spans n - 1 steps. So each reply, and each unbroken spell of prefilling, gives one equation:
its duration is the work that its worker did meanwhile, times the unknown coefficients.
"""

import itertools
import math
import statistics
from collections import defaultdict
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvroute_harness.traces import TraceLine, read_trace_lines
from kvroute_protocols.errors import UserError
from kvroute_worker.engines.timing import MockTiming

Floats = NDArray[np.float64]
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**53)]

MIN_REQUESTS = 10
_DEFAULT_STEP_TOKENS = 8192
# Tokens of one step reach the router together, and its clock may count whole milliseconds.
_SAME_STEP_MS = 1.0
# An equation that is off by more than this share counts for less: it was preempted, or waited for memory.
_OUTLIER_SHARE = 0.15
_REWEIGHTINGS = 8
# A term must cut the error by this share, since one that fits only noise extrapolates wildly.
_WORTHWHILE_GAIN = 0.05
# The terms: prefill steps, tokens and tokens squared; decode steps, pool use u, and u - u^2 / 2. With no
# negative coefficient, more work never takes less time.
_NUM_TERMS = 6


class _Recorded(TraceLine, kw_only=True, gc=False):
    model: str = ""
    opaque: bool = False
    worker: int | None = None
    prefill_worker: int | None = None
    migrations: int = 0
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    predicted_cached_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    placed_ms: _Milliseconds | None = None
    first_token_ms: _Milliseconds | None = None
    ended_ms: _Milliseconds | None = None
    pool_tokens: _Size | None = None
    step_tokens: _Size | None = None


class _Served(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    placed_ms: float
    first_ms: float
    ended_ms: float
    prompt_tokens: int
    prefill_tokens: int
    output_tokens: int


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    # The recorded fleet, with the median worker's sizes.
    workers: int
    pool_tokens: int
    step_tokens: int
    fitted: MockTiming
    # Those left out still loaded the workers, so the fit is slow if they are many.
    requests: int
    left_out: int
    # The median share by which the fit misses a recorded duration.
    prefill_error: float
    decode_error: float

    def timing(self, pool_tokens: int) -> MockTiming:
        """For a pool of any size, in which a token of context costs what it did in the recorded one."""
        scale, fitted = pool_tokens / self.pool_tokens, self.fitted
        linear_ms = fitted.decode_linear_ms * scale
        # In a larger pool the curve would bend over, and a fuller step would seem quicker.
        quadratic_ms = max(fitted.decode_quadratic_ms * scale**2, -linear_ms / 2)
        return msgspec.structs.replace(fitted, decode_linear_ms=linear_ms, decode_quadratic_ms=quadratic_ms)

    def describe(self) -> str:
        t = self.fitted
        return (
            f"Calibrated on {self.requests:,} requests ({self.left_out:,} left out), "
            f"from {self.workers} workers of {self.pool_tokens:,} tokens.\n"
            f"  Prefilling n tokens: {t.prefill_base_ms:.3g} + {t.prefill_linear_ms:.3g} n "
            f"+ {t.prefill_quadratic_ms:.3g} n^2 ms, median error {self.prefill_error:.0%}\n"
            f"  Decoding a share u of the pool: {t.decode_base_ms:.3g} + {t.decode_linear_ms:.3g} u "
            f"- {abs(t.decode_quadratic_ms):.3g} u^2 ms, median error {self.decode_error:.0%}"
        )


def calibrate(path: str) -> Calibration:
    lines = _read_recording(path)
    by_worker: dict[int | None, list[_Served]] = defaultdict(list)
    for line in lines:
        if served := _as_served(line):
            by_worker[line.worker].append(served)
    requests = sum(map(len, by_worker.values()))
    streamed = sum(r.ended_ms > r.first_ms and r.output_tokens > 1 for rs in by_worker.values() for r in rs)
    pools = [line.pool_tokens for line in lines if line.pool_tokens]
    if streamed < MIN_REQUESTS or not pools:
        raise UserError(
            f"Calibration needs {MIN_REQUESTS} streamed replies that one worker both prefilled and decoded, "
            f"but {path} has {streamed}. Record more traffic with `kvroute router --record`."
        )
    pool_tokens = statistics.median_low(pools)
    step_tokens = statistics.median_low(
        [line.step_tokens or _DEFAULT_STEP_TOKENS for line in lines if line.pool_tokens]
    )
    timelines = [_Timeline(served, pool_tokens, step_tokens) for served in by_worker.values()]
    prefills = np.array([row for timeline in timelines for row in timeline.prefill_equations])
    decodes = np.concatenate([timeline.decode_equations() for timeline in timelines])
    prefills, decodes = (rows[rows[:, -1] > 0] for rows in (prefills, decodes))
    # Divided by its duration, each equation says that the work adds up to 1.
    shares = [rows[:, :-1] / rows[:, -1:] for rows in (prefills, decodes)]
    fit = _fit(np.concatenate(shares)).tolist()
    prefill_error, decode_error = (float(np.median(abs(rows @ fit - 1))) for rows in shares)
    return Calibration(
        workers=len({line.worker for line in lines} - {None}),
        pool_tokens=pool_tokens,
        step_tokens=step_tokens,
        fitted=MockTiming(
            prefill_base_ms=fit[0],
            prefill_linear_ms=fit[1],
            prefill_quadratic_ms=fit[2],
            decode_base_ms=fit[3],
            decode_linear_ms=fit[4] + fit[5],
            decode_quadratic_ms=-fit[5] / 2,
        ),
        requests=requests,
        left_out=len(lines) - requests,
        prefill_error=prefill_error,
        decode_error=decode_error,
    )


def _read_recording(path: str) -> list[_Recorded]:
    # Looked at as a plain trace first, since another trace may use a recording's names for anything.
    if not any(line.kvroute_trace for _, line in itertools.islice(read_trace_lines(path, TraceLine), 1)):
        raise UserError(f"{path} has no timings. Calibrate on a file from `kvroute router --record`.")
    lines = [line for _, line in read_trace_lines(path, _Recorded)]
    if len(models := {line.model for line in lines}) > 1:
        raise UserError(
            f"{path} mixes {len(models)} models, which run at different speeds. "
            f'Keep the lines of one, as in: grep \'"model":"NAME"\' {path}'
        )
    return lines


def _as_served(line: _Recorded) -> _Served | None:
    if line.placed_ms is None or line.first_token_ms is None or line.ended_ms is None:
        return None
    if line.opaque or line.migrations or line.prefill_worker not in (None, line.worker):
        return None
    if not line.placed_ms < line.first_token_ms <= line.ended_ms:
        return None
    cached_tokens = line.predicted_cached_tokens if line.cached_tokens is None else line.cached_tokens
    return _Served(
        placed_ms=line.timestamp + line.placed_ms,
        first_ms=line.timestamp + line.first_token_ms,
        ended_ms=line.timestamp + line.ended_ms,
        prompt_tokens=line.input_length,
        prefill_tokens=max(1, line.input_length - cached_tokens),
        output_tokens=line.output_length,
    )


class _Timeline:
    """One worker's work over time. An equation is the amount of each term, then the milliseconds taken."""

    def __init__(self, served: list[_Served], pool_tokens: int, step_tokens: int) -> None:
        self._served = sorted(served, key=lambda request: request.first_ms)
        self._pool_tokens = pool_tokens
        # Between two of these times the same requests are decoding, each taken at its mean length.
        changes = np.array(
            sorted(
                (at_ms, sign * (request.prompt_tokens + request.output_tokens // 2))
                for request in served
                for at_ms, sign in ((request.first_ms, 1), (request.ended_ms, -1))
            )
        )
        self._change_ms, self._context_tokens = changes[:, 0], np.cumsum(changes[:, 1])
        self.prefill_equations: list[Floats] = []
        # The prefill terms, summed from the start up to each time.
        self._prefill_ms, self._prefill_sums = [-1.0], [np.zeros(3)]
        for group in self._first_token_groups():
            self._add_prefill(group, step_tokens)

    def decode_equations(self) -> Floats:
        spans = np.array([(r.first_ms, r.ended_ms, r.output_tokens - 1) for r in self._served], float)
        start_ms, end_ms, steps = spans[(spans[:, 1] > spans[:, 0]) & (spans[:, 2] > 0)].T

        def during(times_ms: Floats, sums: Floats) -> Floats:
            between = [np.interp(end_ms, times_ms, s) - np.interp(start_ms, times_ms, s) for s in sums.T]
            return np.column_stack(between)

        areas = self._decode_terms(self._context_tokens[:-1]) * np.diff(self._change_ms)[:, None]
        decode = during(self._change_ms, np.vstack([np.zeros(3), np.cumsum(areas, axis=0)]))
        prefill = during(np.array(self._prefill_ms), np.array(self._prefill_sums))
        return np.column_stack([prefill, decode * (steps / (end_ms - start_ms))[:, None], end_ms - start_ms])

    def _first_token_groups(self) -> list[list[_Served]]:
        groups: list[list[_Served]] = []
        for request in self._served:
            if not groups or request.first_ms - groups[-1][0].first_ms > _SAME_STEP_MS:
                groups.append([])
            groups[-1].append(request)
        return groups

    def _add_prefill(self, group: list[_Served], step_tokens: int) -> None:
        placed_ms, end_ms = min(request.placed_ms for request in group), group[-1].first_ms
        start_ms = max(placed_ms, self._prefill_ms[-1])
        queued = placed_ms < self._prefill_ms[-1]
        tokens = sum(request.prefill_tokens for request in group)
        steps = math.ceil(tokens / step_tokens)
        full_steps, rest = divmod(tokens, step_tokens)
        prefill = np.array([steps, tokens, full_steps * step_tokens**2 + rest**2], float)
        self._prefill_ms += [start_ms, end_ms]
        self._prefill_sums += [self._prefill_sums[-1], self._prefill_sums[-1] + prefill]

        change = np.searchsorted(self._change_ms, (start_ms + end_ms) / 2) - 1
        others = self._context_tokens[change] if change >= 0 else 0
        before, last = self._decode_terms(np.array([others, others + sum(r.prompt_tokens for r in group)]))
        # A request that was not queued behind another prefill met a step half done, on average.
        decode = last + before * (steps - (1 if queued else 0.5))
        equation = np.concatenate([prefill, decode, [end_ms - start_ms]])
        if queued:
            self.prefill_equations[-1] += equation
        else:
            self.prefill_equations.append(equation)

    def _decode_terms(self, context_tokens: Floats) -> Floats:
        used = np.clip(context_tokens / self._pool_tokens, 0, 1)
        return np.column_stack([used > 0, used, used - used**2 / 2])


def _fit(shares: Floats) -> Floats:
    """Robust least squares with no negative coefficient. With so few terms, every subset can be tried."""
    best_loss, best = math.inf, np.zeros(_NUM_TERMS)
    scales = np.maximum(shares.max(axis=0), 1e-300)
    for size in range(1, _NUM_TERMS + 1):
        for terms in map(list, itertools.combinations(range(_NUM_TERMS), size)):
            columns, weights = shares[:, terms] / scales[terms], np.ones(len(shares))
            for _ in range(_REWEIGHTINGS):
                weighted = columns.T * weights
                solution = np.linalg.lstsq(weighted @ columns, weighted.sum(axis=1))[0]
                misses = (columns @ solution - 1) / _OUTLIER_SHARE
                weights = 1 / (1 + misses**2)
            loss = np.log1p(misses**2).mean() / (1 - _WORTHWHILE_GAIN) ** size
            if solution.min() >= 0 and loss < best_loss:
                best_loss, best = loss, np.zeros(_NUM_TERMS)
                best[terms] = solution / scales[terms]
    return best
