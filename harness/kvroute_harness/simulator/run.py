"""One replay of a workload. It carries requests as the router's pipeline does, and decides nothing itself."""

import heapq
import itertools
import math
import random
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np

from kvroute_harness.agents import PAUSE_AFTER_ERROR_S, start_agents
from kvroute_harness.measures import RequestResult
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.block_ids import block_ids
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.worker import MODEL, SimulatedWorker
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Sampling
from kvroute_router.core.admission.line import Placed, Waiter
from kvroute_router.core.admission.queue import Queue
from kvroute_router.core.load.booking import Booking, Prompt, SplitOptions
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision, Refusal
from kvroute_router.core.policy.weights import FITTED, Weights
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import MockTiming
from kvroute_worker.scheduling.sequence import Sequence, TraceSequence

_TICK_S = 0.1
# The shortest wait of an event loop's timer.
_TIMER_S = 0.001
_OPEN_LOOP = AgentSettings()
DEFAULT_TIMING = MockTiming()
TOO_LONG = "context_length_exceeded"
GAVE_UP = "timeout"


class _Leg(msgspec.Struct, eq=False):
    """A request on one worker. The two legs of a split request name each other."""

    sequence: Sequence
    booking: Booking
    result: RequestResult
    decode: "_Leg | None" = None
    prefill: "_Leg | None" = None
    # What a prefill worker keeps for the decoder to read.
    held_blocks: list[int] = []


class Simulation:
    """Runs a workload against simulated workers, from a heap of timed events."""

    def __init__(
        self,
        workload: Workload,
        fleet: FleetSpec,
        placement: PlacementSettings,
        *,
        speedup: float = 1.0,
        timing: MockTiming = DEFAULT_TIMING,
        weights: Weights = FITTED,
    ) -> None:
        size = workload.block_size
        if fleet.pool_tokens < size:
            raise UserError(f"--pool-tokens must be at least the workload's block size, {size}.")
        self.placer = Placer(placement, random.Random(0), weights)
        self.results: list[RequestResult] = []
        self._workload = workload
        self._fleet = fleet
        self._timing = timing
        self.workers: list[SimulatedWorker] = []
        for _ in range(fleet.workers):
            self.add_worker()
        self._reports_load = fleet.outside_engines or not all(each.streamed for each in workload.requests)
        self._speedup = speedup
        self._request_s = timing.sped_up(timing.request_ms / 1000)
        self._prefill_rows, self._decode_rows = np.split(np.arange(fleet.workers), [fleet.prefill_workers])
        self._split = None
        if fleet.prefill_workers:
            self._split = SplitOptions(
                prefill_rows=lambda: self._prefill_rows, min_tokens=fleet.min_remote_prefill_tokens
            )
        self._queue = Queue(self.placer)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._now = 0.0
        self._tick_at_s = math.inf
        self._legs: dict[Sequence, _Leg] = {}
        self._fetched: defaultdict[SimulatedWorker, list[tuple[_Leg, list[bytes]]]] = defaultdict(list)
        self._cancelled: defaultdict[SimulatedWorker, list[Sequence]] = defaultdict(list)
        self._ended: deque[RequestResult] = deque()
        # By the identity of an open request's result: its agent's later turns.
        self._turns_after: dict[int, Iterator[TraceRequest]] = {}

    def add_worker(self) -> SimulatedWorker:
        size, number = self._workload.block_size, len(self.workers)
        self.workers.append(SimulatedWorker(number, self._fleet, size, self._timing, self.placer))
        return self.workers[-1]

    def run(self, agents: AgentSettings = _OPEN_LOOP) -> Iterator[RequestResult]:
        """Yield each request as it ends. `results` has them in order of arrival."""
        if agents.agents:
            for start_s, each in start_agents(self._workload, agents):
                self._at(start_s, partial(self._take_turn, each))
        else:
            self._workload.require_timestamps()
            requests = self._workload.requests
            for request in requests:
                at_s = (request.timestamp_ms - requests[0].timestamp_ms) / 1000 / self._speedup
                self._at(at_s, partial(self._arrive, request))
        events, end_s = self._events, agents.duration or math.inf
        while events and events[0][0] <= end_s:
            self._now, _, act = heapq.heappop(events)
            act()
            while self._ended:
                result = self._ended.popleft()
                if turns := self._turns_after.pop(id(result), None):
                    self._take_turn(turns, PAUSE_AFTER_ERROR_S if result.error else 0.0)
                yield result

    def _take_turn(self, turns: Iterator[TraceRequest], least_pause_s: float = 0.0) -> None:
        """Schedule an agent's next turn, if it has one, after the turn's pause."""

        def send(turn: TraceRequest) -> None:
            self._arrive(turn)
            self._turns_after[id(self.results[-1])] = turns

        if turn := next(turns, None):
            self._at(
                self._now + max(least_pause_s, turn.delay_ms / 1000 / self._speedup), partial(send, turn)
            )

    def _at(self, time_s: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._serial), act))

    def _arrive(self, request: TraceRequest) -> None:
        """Put a request that has just arrived in the queue, or refuse it if no pool can hold it."""
        number, size = len(self.results), self._workload.block_size
        result = RequestResult(
            arrived_at_s=self._now, input_tokens=request.input_length, tenant=request.tenant
        )
        self.results.append(result)
        if request.input_length + request.output_length > self._fleet.pool_tokens // size * size:
            self._refuse(result, TOO_LONG)
            return
        # The router is not told how long the reply will be.
        ids = block_ids(request, size, number)
        prompt = Prompt(
            model=MODEL,
            num_tokens=request.input_length,
            chains={(MODEL, size, ""): ids},
            priority=request.priority,
            split=self._split,
        )
        sequence = TraceSequence(
            number, ids, request.input_length, Sampling(max_tokens=request.output_length)
        )

        def deliver(answer: Placed | Refusal) -> None:
            if isinstance(answer, Refusal):
                self._refuse(result, answer.reason)
                return
            self._launch(_Leg(sequence, answer.booking, result), answer.decision)
            if not request.streamed:
                self.placer.ledger.expect_no_tokens(answer.booking, self._now)

        waiter = Waiter(
            prompt=prompt,
            rows=lambda: self._decode_rows,
            deliver=deliver,
            arrived_at_s=self._now,
            tenant=request.tenant,
            thresholds=self.placer.settings.busy,
        )
        self._report_coasting(*self.workers)
        self._queue.submit(waiter, self._now)
        self._plan_tick()
        if request.patience_s is not None:
            self._at(self._now + request.patience_s, partial(self._give_up, waiter, sequence, result))

    def _plan_tick(self) -> None:
        due_s = min(self._now + _TICK_S, max(self._now + _TIMER_S, self._queue.rule.ready_at_s))
        if self._queue and due_s < self._tick_at_s:
            self._tick_at_s = due_s
            self._at(due_s, self._tick)

    def _tick(self) -> None:
        if self._now == self._tick_at_s:
            self._tick_at_s = math.inf
            self._report_coasting(*self.workers)
            self._queue.on_tick(self._now)
            self._plan_tick()

    def _give_up(self, waiter: Waiter, sequence: Sequence, result: RequestResult) -> None:
        """End a request whose client has run out of patience, wherever it is by then."""
        if result.ended_at_s is None:
            self._refuse(result, GAVE_UP)
            self._queue.withdraw(waiter, self._now)
            if leg := self._legs.get(sequence):
                leg.booking.is_cancelled = True
                self.placer.ledger.release(leg.booking, self._now)
                self._free_held_blocks(leg.prefill)
                for each in filter(None, (leg, leg.prefill)):
                    self._cancelled[worker := self._worker_of(each)].append(each.sequence)
                    self._wake(worker)

    def _refuse(self, result: RequestResult, reason: str) -> None:
        result.error, result.ended_at_s = reason, self._now
        self._ended.append(result)

    def _launch(self, leg: _Leg, decision: Decision) -> None:
        """Start a placed request: on its prefill worker, with a pull from a peer, or directly."""
        booking = leg.booking
        leg.result.worker = str(decision.worker.id)
        self._legs[leg.sequence] = leg
        if booking.prefill_leg is not None:
            sequence = TraceSequence(0, booking.ids, booking.prompt.num_tokens, Sampling(max_tokens=1))
            leg.prefill = self._legs[sequence] = _Leg(sequence, booking.prefill_leg, leg.result, decode=leg)
            self._send(leg.prefill)
        elif decision.pull_from is not None:
            self._pull(leg, self.workers[decision.pull_from.id], decision.cached_tokens)
        else:
            self._send(leg)

    def _send(self, leg: _Leg) -> None:
        if self._request_s:
            self._at(self._now + self._request_s, partial(self._start, leg))
        else:
            self._start(leg)

    def _pull(self, leg: _Leg, source: SimulatedWorker, tokens: int) -> None:
        """Give a worker a peer's blocks for this request, after the time that copying them takes."""
        worker, size = self._worker_of(leg), self._workload.block_size
        ids = leg.sequence.block_ids[: tokens // size]
        ids = ids[: source.scheduler.cache.match(ids)]

        def on_fetched() -> None:
            self._fetched[worker].append((leg, ids))
            self._wake(worker)

        missing_tokens = (len(ids) - worker.scheduler.cache.match(ids)) * size
        self._at(self._now + missing_tokens * self._fleet.token_copy_s, on_fetched)

    def _hand_over(self, prefill: _Leg, decode: _Leg) -> None:
        """Move a prefilled prompt to its decoder. The prefill worker keeps the blocks until that has them."""
        source, ids = self._worker_of(prefill), prefill.sequence.block_ids
        ids = ids[: decode.sequence.num_prompt_tokens // self._workload.block_size]
        prefill.held_blocks = source.scheduler.cache.acquire(ids[: source.scheduler.cache.match(ids)])
        tokens, sent_s = decode.sequence.num_prompt_tokens, self._now + self._request_s
        self._at(self._worker_of(decode).receive(source, ids, tokens, sent_s), partial(self._start, decode))

    def _free_held_blocks(self, prefill: _Leg | None) -> None:
        if prefill is not None and prefill.held_blocks:
            worker = self._worker_of(prefill)
            worker.scheduler.cache.release(prefill.held_blocks)
            prefill.held_blocks = []
            if worker.scheduler.waiting:
                self._wake(worker)

    def _start(self, leg: _Leg) -> None:
        if not leg.result.error:
            worker = self._worker_of(leg)
            worker.scheduler.add(leg.sequence)
            if leg.prefill is not None:
                worker.scheduler.received.add(leg.sequence)
            self._wake(worker)

    def _worker_of(self, leg: _Leg) -> SimulatedWorker:
        return self.workers[leg.booking.worker.id]

    def _wake(self, worker: SimulatedWorker) -> None:
        """Make a worker look at its work: now if it is idle, or else after its present step."""
        if not worker.awake:
            worker.awake = True
            self._plan(worker, self._now)
        elif worker.coasting_s:
            # It sees the new work when its present step ends.
            self._report_coasting(worker)
            del worker.coasting_s[1:]
            self._plan(worker, worker.coasting_s[0])

    def _plan(self, worker: SimulatedWorker, time_s: float) -> None:
        worker.plan += 1
        self._at(time_s, partial(self._between_steps, worker, worker.plan))

    def _between_steps(self, worker: SimulatedWorker, plan: int) -> None:
        """End a worker's step and plan its next. Do nothing if a newer plan has replaced `plan`."""
        if plan != worker.plan:
            return
        now, scheduler, freed = self._now, worker.scheduler, False
        self._pass_steps(worker, len(worker.coasting_s))
        for sequence in worker.end_step():
            leg = self._legs[sequence]
            if leg.result.error:
                continue
            if sequence.num_output_tokens == 1 or sequence.finish:
                self._on_first_or_last_token(leg)
                freed = True
            else:
                self._on_tokens(leg.booking, 1, now)
        if self._reports_load:
            worker.report_load(now)
        if freed and self._queue:
            self._report_coasting(*self.workers)
            self._queue.release_waiters(now)
            self._plan_tick()
        for sequence in self._cancelled.pop(worker, ()):
            scheduler.remove(sequence)
            self._legs.pop(sequence, None)
        for leg, ids in self._fetched.pop(worker, ()):
            worker.import_blocks(ids)
            self._start(leg)
        if scheduler.running or scheduler.waiting:
            worker.coasting_s = worker.coast(now)
            end_s = worker.coasting_s[-1] if worker.coasting_s else now + worker.begin_step()
            # Otherwise it has no room until a decoder has read what it holds.
            if scheduler.running:
                self._plan(worker, end_s)
                return
        worker.awake = False

    def _report_coasting(self, *workers: SimulatedWorker) -> None:
        """Tell the router of the tokens of skipped steps. Call this before it decides anything."""
        for worker in workers:
            self._pass_steps(worker, bisect_left(worker.coasting_s, self._now))

    def _pass_steps(self, worker: SimulatedWorker, steps: int) -> None:
        if steps:
            for sequence in worker.scheduler.running:
                sequence.num_tokens += steps
                sequence.num_computed_tokens += steps
                self._on_tokens(self._legs[sequence].booking, steps, worker.coasting_s[steps - 1])
            del worker.coasting_s[:steps]

    def _on_tokens(self, booking: Booking, count: int, now: float) -> None:
        if booking.timed:
            self.placer.ledger.on_tokens(booking, count, now)

    def _on_first_or_last_token(self, leg: _Leg) -> None:
        """Record a leg's first token or its end. A prefill leg that ends hands over to the decoder."""
        sequence, result = leg.sequence, leg.result
        self._on_tokens(leg.booking, 1, self._now)
        if result.cached_tokens is None:
            result.cached_tokens = sequence.cached_tokens
        if leg.decode is None and result.first_token_at_s is None:
            result.first_token_at_s = self._now
            self._free_held_blocks(leg.prefill)
        if not sequence.finish:
            return
        del self._legs[sequence]
        self.placer.ledger.on_finished(
            leg.booking, sequence.cached_tokens, sequence.num_output_tokens, self._now
        )
        self.placer.ledger.release(leg.booking, self._now)
        if leg.decode is not None:
            self._hand_over(leg, leg.decode)
        else:
            result.ended_at_s, result.output_tokens = self._now, sequence.num_output_tokens
            self._ended.append(result)
