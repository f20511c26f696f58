"""The life of each attempt on a worker, from its Generate to its last frame."""

import asyncio
import logging
from collections import defaultdict

from kvroute_protocols.blocks import TOKEN_BYTES, reusable_blocks
from kvroute_protocols.bus import Bus
from kvroute_protocols.codec import encode
from kvroute_protocols.messages import Cancel, Failure, Frame, Generate, Output, Pull, RouterHeartbeat
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.runner import Runner
from kvroute_worker.reporting.announcer import Announcer
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.scheduling.scheduler import Scheduler
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import InvalidRequestError, Sampled
from kvroute_worker.service.attempts import Attempt
from kvroute_worker.service.intake import Intake
from kvroute_worker.transfer.messages import TransferError
from kvroute_worker.transfer.pull import Puller

_SHUTTING_DOWN = Failure("draining", "The worker is shutting down.")
# For an engine to take a request, which may mean compiling its grammar.
ADMIT_TIMEOUT_S = 30.0
logger = logging.getLogger(__name__)


class Streams:
    """Starts and cancels attempts as routers ask, and sends each router its tokens after every step."""

    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler,
        announcer: Announcer,
        bus: Bus,
        counters: Counters,
        intake: Intake,
    ) -> None:
        self.runner = Runner(engine, scheduler, self)
        self.attempts = intake.attempts
        # Attempts that the engine is admitting, or whose blocks are being pulled.
        self.preparing: dict[Attempt, asyncio.Task[None]] = {}
        self.puller: Puller | None = None
        self._scheduler = scheduler
        self._announcer = announcer
        self._bus = bus
        self._counters = counters
        self._intake = intake
        self._outbox: defaultdict[int, list[Output]] = defaultdict(list)

    def handle(self, message: Generate | Cancel | RouterHeartbeat) -> None:
        """Start, cancel or check attempts as a router's message says, and send what results."""
        match message:
            case Generate():
                self._on_generate(message)
            case RouterHeartbeat():
                self._on_router_heartbeat(message)
            case Cancel():
                if attempt := self.attempts.get(message.router, message.attempt):
                    self._end(attempt, "cancelled")
                self.attempts.claim(message.router, message.attempt, asyncio.get_running_loop().time())
        self._send_frames()

    def cancel_orphans(self) -> None:
        for attempt in self.attempts.orphans(asyncio.get_running_loop().time()):
            self._end(attempt, "cancelled")

    def cancel_all(self) -> None:
        for attempt in list(self.attempts.live.values()):
            self._end(attempt, "cancelled")

    def hand_back_all(self) -> None:
        """End every attempt with a failure that tells its router to move it to another worker."""
        for attempt in list(self.attempts.live.values()):
            self._fail(attempt, _SHUTTING_DOWN)
        self._send_frames()

    def on_blocks_changed(self) -> None:
        self._announcer.publish_events()

    def on_tokens(self, sequences: list[Sequence], results: list[Sampled]) -> None:
        """Send each sequence's new token to its router, and end the attempts that are over."""
        live = self.attempts.live
        for sequence, result in zip(sequences, results, strict=True):
            if (attempt := live.get(sequence)) is None:
                continue
            if result.failure is not None:
                self._fail(attempt, result.failure)
                continue
            output = Output(attempt.number, attempt.offset, [result.token], sequence.finish)
            if attempt.offset == attempt.first_offset:
                output.cached_tokens, output.prompt_logprobs = sequence.cached_tokens, result.prompt_logprobs
                self._unpin(attempt)
            if result.logprobs is not None:
                output.logprobs = [result.logprobs]
            attempt.offset += 1
            self._counters.output_tokens += 1
            self._outbox[attempt.router].append(output)
            if sequence.finish:
                self._end(attempt, sequence.finish)
        self._send_frames()

    def on_engine_error(self, sequences: list[Sequence], error: Exception) -> None:
        for attempt in filter(None, map(self.attempts.live.get, sequences)):
            self._fail(attempt, _engine_failure(error))
        self._send_frames()

    def _on_generate(self, request: Generate) -> None:
        """Begin an attempt or refuse it. One that has been seen before is ignored."""
        now = asyncio.get_running_loop().time()
        if not self.attempts.claim(request.router, request.attempt, now):
            return
        outcome = self._refusal(request) or self._intake.read(request, self.preparing)
        if isinstance(outcome, Failure):
            offset = len(request.output) // TOKEN_BYTES
            self._counters.outcomes[outcome.kind] += 1
            self._outbox[request.router].append(Output(request.attempt, offset, [], failure=outcome))
            return
        self.attempts.add(outcome, now)
        self.preparing[outcome] = asyncio.create_task(self._prepare(outcome, request.pull))

    def _on_router_heartbeat(self, heartbeat: RouterHeartbeat) -> None:
        """End the attempts that a router no longer wants, and tell it of those that we lack."""
        now = asyncio.get_running_loop().time()
        abandoned, missing = self.attempts.compare(heartbeat, now)
        for attempt in abandoned:
            self._end(attempt, "cancelled")
        for number in missing:
            self.attempts.claim(heartbeat.router, number, now)
            failure = Failure("lost", "The worker does not have this request.")
            self._outbox[heartbeat.router].append(Output(number, 0, [], failure=failure))

    def _refusal(self, request: Generate) -> Failure | None:
        if request.epoch != self._announcer.epoch:
            return Failure("lost", "The worker has restarted.")
        if self._announcer.state != "serving":
            return _SHUTTING_DOWN
        return None

    async def _prepare(self, attempt: Attempt, pull: Pull | None) -> None:
        """Admit an attempt, pull its blocks and queue it. Meanwhile nothing else may retire it."""
        sequence, failure, admitted = attempt.sequence, None, False
        try:
            async with asyncio.timeout(ADMIT_TIMEOUT_S):
                await self.runner.engine.admit(sequence)
            admitted = True
            if pull and sequence in self.attempts.live:
                attempt.pulling = True
                failure = await self._pull(attempt, pull)
        except InvalidRequestError as error:
            failure = Failure("invalid", str(error))
        except Exception as error:
            logger.exception("The engine failed to take a request.")
            failure = _engine_failure(error)
        finally:
            attempt.pulling = False
            if failure and sequence in self.attempts.live:
                self._fail(attempt, failure)
            del self.preparing[attempt]
            if admitted and sequence not in self.attempts.live:
                self.runner.retire(sequence)
        if sequence in self.attempts.live:
            self.runner.submit(sequence)
            if sequence.finish:
                last = Output(attempt.number, attempt.offset, [], sequence.finish, 0)
                self._outbox[attempt.router].append(last)
                self._end(attempt, sequence.finish)
        self._send_frames()

    async def _pull(self, attempt: Attempt, pull: Pull) -> Failure | None:
        """Fetch a prompt's blocks from a peer. Return a failure only if the transfer was required."""
        sequence, block_size = attempt.sequence, self._announcer.card.block_size
        try:
            if not self.puller:
                raise TransferError("this worker takes no part in transfers")
            wanted = reusable_blocks(sequence.num_tokens, block_size)
            attempt.pinned = sequence.hash_full_blocks(block_size)[:wanted]
            self._scheduler.cache.pin(attempt.pinned)
            await self.puller.pull(pull, attempt.pinned)
        except TransferError as error:
            self._counters.failed_transfers += 1
            message = f"The KV transfer from {pull.address!r} failed: {error}."
            if self._counters.failed_transfers.bit_count() == 1:
                logger.warning("%s (%d so far)", message, self._counters.failed_transfers)
            if pull.required:
                return Failure("transfer", message)
        return None

    def _fail(self, attempt: Attempt, failure: Failure) -> None:
        self._outbox[attempt.router].append(Output(attempt.number, attempt.offset, [], failure=failure))
        self._end(attempt, failure.kind)

    def _end(self, attempt: Attempt, outcome: str) -> None:
        """Release all that an attempt holds. Every attempt ends here."""
        self._counters.outcomes[outcome] += 1
        self.attempts.remove(attempt)
        self._unpin(attempt)
        if attempt not in self.preparing:
            self.runner.retire(attempt.sequence)
        elif attempt.pulling:
            self.preparing[attempt].cancel()

    def _unpin(self, attempt: Attempt) -> None:
        if attempt.pinned:
            self._scheduler.cache.unpin(attempt.pinned)
            attempt.pinned = []

    def _send_frames(self) -> None:
        for router, outputs in self._outbox.items():
            frame = Frame(worker=self._announcer.worker_id, seq=self._announcer.seq, outputs=outputs)
            self._bus.publish(self._announcer.subjects.router(router), encode(frame))
        self._outbox.clear()


def _engine_failure(error: Exception) -> Failure:
    # The error's own text stays in the worker's log, since this one may reach a client.
    return Failure("engine", f"The engine failed with {type(error).__name__}; see the worker's log.")
