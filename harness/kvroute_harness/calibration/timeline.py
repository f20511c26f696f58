"""One worker's work over time, rebuilt from its requests, as equations in the terms of a step's time.

A recording has no steps in it. But first tokens mark the steps that prefilled, and a reply of n tokens spans
n - 1 steps. So a wait for a first token, and the rest of a reply, each give an equation: its duration is the
work that the worker did meanwhile, times the unknown coefficients. An unstreamed reply gives the sum of the
two. Its first token, which the equations of others need, is estimated from the fit so far.
"""

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# How many of a step's tokens may be free, which is not linear and so is tried.
FREE_TOKENS = (64, 128, 192, 256)
# An equation's columns. `curve` is u - u^2 / 2 for the share u of the pool that is read. With no negative
# coefficient, more work never takes less time.
PREFILL_TERMS = ("prefill_base_ms", "prefill_linear_ms", "prefill_quadratic_ms", "prefill_attention_ms")
DECODE_TERMS = ("step_base_ms", "decode_base_ms", "decode_request_ms", "decode_context_ms", "curve")
TOKEN_TERMS = tuple(f"tokens beyond {free}" for free in FREE_TOKENS)
COLUMNS = (*PREFILL_TERMS, *DECODE_TERMS, *TOKEN_TERMS, "request_ms")
_STEPS, _STEP_BASE, _DECODE_BASE, _CURVE, _REQUEST = map(
    COLUMNS.index, ("prefill_base_ms", "step_base_ms", "decode_base_ms", "curve", "request_ms")
)
# Tokens of one step reach the router together, and its clock may count whole milliseconds.
_SAME_STEP_MS = 1.0
_PERIOD_REQUESTS = 12
# Of an unstreamed reply's time: its first token comes here before there is a fit, and never later than this.
_FIRST_GUESS_SHARE, _LATEST_SHARE = 0.1, 0.99


class Served(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The times and token counts of a request that one worker served from start to end."""

    placed_ms: float
    # NaN if the reply was not streamed.
    first_ms: float
    ended_ms: float
    prompt_tokens: int
    prefill_tokens: int
    output_tokens: int


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's KV cache size, and the most tokens and requests in one of its steps."""

    pool_tokens: int
    step_tokens: int
    step_requests: int


class Equations(msgspec.Struct, frozen=True):
    """Linear equations: each row of `work`, times the unknown coefficients, gives a duration."""

    # A row for each equation, with the amount of each of COLUMNS.
    work: Floats
    duration_ms: Floats
    # The request came to a full worker, so it may have waited for steps that are not in its row.
    is_doubtful: NDArray[np.bool_]
    # Equal for the equations of requests that one worker got at about the same time.
    period: NDArray[np.int64]


class Timeline:
    """Rebuilds what one worker was computing at each moment, from the requests that it served."""

    def __init__(self, served: list[Served], limits: Limits, first_period: int) -> None:
        rows = np.array(sorted(map(msgspec.structs.astuple, served), key=lambda row: row[0]), float)
        self._placed, self._seen_first, self._ended, self._prompt, self._prefill, self._output = rows.T
        self._limits = limits
        self._period = first_period + np.arange(len(rows)) // _PERIOD_REQUESTS
        self._is_streamed = ~np.isnan(self._seen_first)
        self._pairs = self._prefill * (self._prompt - self._prefill / 2)
        self._context = self._prompt + self._output / 2
        times, present = _running_totals(self._placed, self._ended, self._context)
        requests, tokens = present[np.searchsorted(times, self._placed, "right") - 1].T
        self._found_worker_full = (requests > limits.step_requests) | (tokens > limits.pool_tokens)

    def equations(self, fit: Floats | None) -> tuple[Equations, Equations]:
        """Return the equations that end at a first token, and those that end at a reply's last."""
        first, ended, streamed = self._first_tokens(fit), self._ended, self._is_streamed
        transit_ms = np.minimum(0 if fit is None else fit[_REQUEST], _LATEST_SHARE * (first - self._placed))
        reached = self._placed + transit_ms
        start, prefill_times, prefill_sums = self._prefills(reached, first)
        decode_times, decoding = _running_totals(first, ended, self._context)
        areas = self._decode_work(*decoding[:-1].T) * np.diff(decode_times)[:, None]
        decode_sums = np.vstack([np.zeros(len(COLUMNS)), np.cumsum(areas, axis=0)])

        def work(from_ms: Floats, to_ms: Floats) -> tuple[Floats, Floats]:
            """Return the prefill work between two times, and the other work of a mean step then."""
            step = _between(decode_times, decode_sums, from_ms, to_ms)
            step /= np.maximum(to_ms - from_ms, 1e-9)[:, None]
            step[:, _STEP_BASE] = 1
            return _between(prefill_times, prefill_sums, from_ms, to_ms), step

        from_ms = np.minimum(reached, start)
        prefill, step = work(from_ms, first)
        # A request that did not queue behind a prefill met a decoding step half done, on average.
        is_unqueued = start <= reached
        steps = prefill[:, _STEPS] + 0.5 * is_unqueued * step[:, _DECODE_BASE]
        opening = prefill + step * steps[:, None]
        opening[:, _REQUEST], from_ms = is_unqueued, from_ms - transit_ms * is_unqueued
        # Its last step reads its own prompt too.
        opening[:, _CURVE] += np.minimum(0.5, self._prompt / self._limits.pool_tokens)
        opening[:, _DECODE_BASE] = np.maximum(opening[:, _DECODE_BASE], 1)
        prefill, step = work(first, ended)
        rest = prefill + step * (self._output - 1)[:, None]

        lasts = ~streamed | ((ended > first) & (self._output > 1))
        return (
            Equations(
                opening[streamed],
                (first - from_ms)[streamed],
                self._found_worker_full[streamed],
                self._period[streamed],
            ),
            Equations(
                (rest + opening * ~streamed[:, None])[lasts],
                (ended - np.where(streamed, first, from_ms))[lasts],
                (self._found_worker_full & ~streamed)[lasts],
                self._period[lasts],
            ),
        )

    def _first_tokens(self, fit: Floats | None) -> Floats:
        """Return each first token's time, estimated from `fit` if the reply was not streamed.

        Prefills take turns in the order of placement, and those that wait together share a step.
        """
        placed, whole_ms = self._placed, self._ended - self._placed
        first: Floats = np.where(self._is_streamed, self._seen_first, placed + _FIRST_GUESS_SHARE * whole_ms)
        if fit is None or self._is_streamed.all():
            return first
        times, decoding = _running_totals(first, self._ended, self._context)
        others = np.vstack([np.zeros(2), decoding])[np.searchsorted(times, placed)]
        work, step_ms = self._prefill_work(self._prefill, self._pairs), self._decode_work(*others.T) @ fit
        step_ms += fit[_STEP_BASE]
        takes_ms = work @ fit + step_ms * work[:, _STEPS]
        # A request that came later, and was seen, was not prefilled sooner.
        next_seen = np.minimum.accumulate(np.where(self._is_streamed, first, np.inf)[::-1])[::-1]
        latest = np.minimum(placed + _LATEST_SHARE * whole_ms, next_seen)
        began_ms = free_ms = -np.inf
        room = 0.0
        for at, placed_ms in enumerate(placed + fit[_REQUEST]):
            room -= self._prefill[at]
            joins = placed_ms < began_ms and room >= 0
            if not joins:
                began_ms = max(free_ms, placed_ms + (step_ms[at] / 2 if others[at, 0] else 0))
                room = self._limits.step_tokens - self._prefill[at]
            if not self._is_streamed[at]:
                first[at] = min(latest[at], max(free_ms, placed_ms) if joins else began_ms + takes_ms[at])
            free_ms = max(free_ms, first[at])
        return first

    def _prefills(self, reached: Floats, first: Floats) -> tuple[Floats, Floats, Floats]:
        """Return when each prefill could start, a list of times, and the prefill work done by each."""
        order = np.argsort(first, kind="stable")
        opens_group = np.diff(first[order], prepend=-np.inf) > _SAME_STEP_MS
        groups = np.flatnonzero(opens_group)
        end = first[order][groups]
        waiting_since = np.minimum.reduceat(reached[order], groups)
        start = np.maximum(waiting_since, np.append(-np.inf, end[:-1]))
        tokens, pairs = (np.add.reduceat(each[order], groups) for each in (self._prefill, self._pairs))
        work = self._prefill_work(tokens, pairs)
        # A prompt that was waiting began in the room that the step before had left.
        is_packed = waiting_since < start
        work[is_packed, _STEPS] = np.maximum(1, tokens[is_packed] / self._limits.step_tokens)
        sums = np.cumsum(work, axis=0)
        starts = np.empty(len(first))
        starts[order] = start[np.cumsum(opens_group) - 1]
        return (
            starts,
            np.column_stack([start, end]).ravel(),
            np.stack([sums - work, sums], 1).reshape(-1, len(COLUMNS)),
        )

    def _prefill_work(self, tokens: Floats, pairs: Floats) -> Floats:
        size = self._limits.step_tokens
        full_steps, rest = np.divmod(tokens, size)
        terms = [full_steps + (rest > 0), tokens, full_steps * size**2 + rest**2, pairs]
        beyond = [full_steps * max(0, size - free) + np.maximum(0, rest - free) for free in FREE_TOKENS]
        return np.column_stack([*terms, np.zeros((len(tokens), len(DECODE_TERMS))), *beyond, 0 * tokens])

    def _decode_work(self, requests: Floats, context_tokens: Floats) -> Floats:
        """Return the work of one decoding step, less the base that every step has."""
        used = np.clip(context_tokens / self._limits.pool_tokens, 0, 1)
        terms = [np.zeros(len(used)), requests > 0, requests, context_tokens, used - used**2 / 2]
        beyond = [np.maximum(0, requests - free) for free in FREE_TOKENS]
        return np.column_stack([np.zeros((len(used), len(PREFILL_TERMS))), *terms, *beyond, 0 * used])


def _running_totals(from_ms: Floats, to_ms: Floats, tokens: Floats) -> tuple[Floats, Floats]:
    """Return the times at which spans start or end, and the open spans' count and tokens after each."""
    times, amounts = np.concatenate([from_ms, to_ms]), np.column_stack([np.ones(len(tokens)), tokens])
    order = np.argsort(times, kind="stable")
    return times[order], np.cumsum(np.vstack([amounts, -amounts])[order], axis=0)


def _between(times: Floats, sums: Floats, from_ms: Floats, to_ms: Floats) -> Floats:
    return np.column_stack([np.interp(to_ms, times, s) - np.interp(from_ms, times, s) for s in sums.T])
