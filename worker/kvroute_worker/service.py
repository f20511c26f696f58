"""A worker on the bus: takes routers' requests to its engine, and the tokens back."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

import msgspec

from kvroute_protocols.blocks import ID_BYTES, TOKEN_BYTES, reusable_blocks, root_id, unpack_tokens
from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.cards import TextFiles, WorkerCard
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.messages import (
    Cancel,
    Failure,
    Frame,
    Generate,
    Grant,
    Heartbeat,
    Load,
    Output,
    Pin,
    Pull,
    Roll,
    ToWorker,
)
from kvroute_worker.announcer import Announcer
from kvroute_worker.attempts import Attempt, Attempts
from kvroute_worker.counters import Counters
from kvroute_worker.engines.base import Engine, InvalidRequestError, Sampled
from kvroute_worker.pins import Pins
from kvroute_worker.runner import Runner
from kvroute_worker.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.sequence import Sequence
from kvroute_worker.transfer.network import Network
from kvroute_worker.transfer.pull import Puller
from kvroute_worker.transfer.source import TransferSource
from kvroute_worker.transfer.wire import TransferError

_DRAIN_POLL_S = 0.02
_SHUTTING_DOWN = Failure("draining", "The worker is shutting down.")
logger = logging.getLogger(__name__)


class Worker:
    """Await `start`, and in the end `drain` or `close`. Without a `network` it takes no part in transfers.

    The card gives the pool's shape and the scheduler's limits. Only the loop's time is used, so with a
    `worker_id` and an `epoch` a run on a virtual clock repeats exactly.
    """

    def __init__(
        self,
        engine: Engine,
        card: WorkerCard,
        files: TextFiles,
        bus: Bus,
        *,
        worker_id: int | None = None,
        epoch: int | None = None,
        heartbeat_interval_s: float = 0.5,
        max_waiting: int = 1024,
        watermark: float = 0.01,
        chunked_prefill: bool = True,
        max_pinned_share: float = 0.25,
        network: Network | None = None,
        transfer_block_delay_s: float = 0.0,
    ) -> None:
        self.scheduler = Scheduler(SchedulerConfig.from_card(card, watermark, chunked_prefill))
        self.cache = self.scheduler.cache
        self._announcer = Announcer(
            bus,
            card,
            files,
            self.cache,
            self._report,
            worker_id=worker_id,
            epoch=epoch,
            interval_s=heartbeat_interval_s,
        )
        self.id, self.epoch = self._announcer.worker_id, self._announcer.epoch
        self._engine = engine
        self._bus = bus
        self._network = network if card.prefix_caching else None
        self._max_waiting = max_waiting
        self._counters = Counters()
        self._attempts = Attempts()
        self._runner = Runner(engine, self.scheduler, self)
        self._pins = Pins(self.cache, max_pinned_share)
        self._source = TransferSource(self._runner, self._counters)
        self._puller = self._network and Puller(
            self._network, self._runner, self._counters, transfer_block_delay_s
        )
        self._reader: Reader[ToWorker] = Reader(ToWorker, self._on_message)
        self._preparing: dict[Attempt, asyncio.Task[None]] = {}
        self._outbox: defaultdict[int, list[Output]] = defaultdict(list)
        self._loop_task: asyncio.Task[None] | None = None
        self._unsubscribe: Unsubscribe | None = None
        self._stop_listening: Callable[[], None] | None = None

    @property
    def card(self) -> WorkerCard:
        return self._announcer.card

    @property
    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            active_blocks=self.cache.num_active,
            queried_tokens=scheduler.queried_tokens,
            hit_tokens=scheduler.hit_tokens,
        )

    @property
    def counters(self) -> Counters:
        return msgspec.structs.replace(
            self._counters,
            outcomes=self._counters.outcomes.copy(),
            steps=self._runner.steps,
            preemptions=self.scheduler.preemptions,
            cached_blocks=self.cache.num_cached,
            pinned_blocks=self._pins.num_blocks,
            evicted_blocks=self.cache.evicted_blocks,
            offloaded_blocks=self.cache.offloaded_blocks,
            restored_blocks=self.cache.restored_blocks,
            refused_messages=self._reader.refused,
        )

    def leaks(self) -> dict[str, int]:
        """Whatever is still held for requests and transfers, by name. Empty on an idle worker."""
        held = self.cache.leaks() | {
            "attempts": len(self._attempts.live),
            "tasks": len(self._preparing),
            "sequences": len(self.scheduler.running) + len(self.scheduler.waiting),
            "transfers": self._source.num_pending,
            "blocks held for transfers": self.cache.num_pinned - self._pins.num_blocks,
        }
        return {name: count for name, count in held.items() if count}

    def clear_cache(self) -> None:
        """Forget every pin, and every block that no request is using."""
        self._pins.clear()
        self.cache.clear()
        self._announcer.publish_events()

    async def start(self) -> None:
        if self._network:
            address, self._stop_listening = await self._network.listen(self._source.accept)
            self._announcer.card = msgspec.structs.replace(
                self.card, transfer_address=address, kv_layout=self._engine.kv_layout
            )
        self._unsubscribe = await self._bus.subscribe(self._announcer.subjects.worker(self.id), self._reader)
        self._loop_task = asyncio.create_task(self._runner.run())
        self._loop_task.add_done_callback(self._on_loop_ended)
        self._announcer.announce("serving")

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, give the rest `timeout_s` to finish, and close."""
        if self._announcer.state == "serving":
            self._announcer.announce("draining")
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while (self._attempts.live or self._source.num_pending) and loop.time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
        await self.close()

    async def close(self) -> None:
        """Hand unfinished requests back to their routers, and leave."""
        self._leave()
        await self.kill()

    async def kill(self) -> None:
        """Stop without a word, as a crashed process would."""
        self._announcer.silence()
        self._announcer.state = "gone"
        for attempt in list(self._attempts.live.values()):
            self._end(attempt, "cancelled")
        self._pins.clear()
        if self._stop_listening:
            self._stop_listening()
        tasks = [*self._source.close(), *self._preparing.values(), *filter(None, [self._loop_task])]
        for task in tasks:
            task.cancel()
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        await asyncio.gather(*tasks, return_exceptions=True)
        if unsubscribe:
            self._engine.close()
            await unsubscribe()

    def on_blocks_changed(self) -> None:
        self._announcer.publish_events()

    def on_tokens(self, sequences: list[Sequence], results: list[Sampled]) -> None:
        live = self._attempts.live
        for sequence, result in zip(sequences, results, strict=True):
            if (attempt := live.get(sequence)) is None:
                continue
            if result.error is not None:
                self._fail(attempt, Failure("engine", result.error))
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
        for attempt in filter(None, map(self._attempts.live.get, sequences)):
            self._fail(attempt, _engine_failure(error))
        self._send_frames()

    def _on_message(self, message: ToWorker) -> None:
        if self._announcer.state == "gone":
            return
        match message:
            case Generate():
                self._on_generate(message)
            case Cancel():
                if attempt := self._attempts.get(message.router, message.attempt):
                    self._end(attempt, "cancelled")
                self._attempts.claim(message.router, message.attempt)
            case Roll():
                self._on_roll(message)
            case Pin() | Grant() if len(message.ids) % ID_BYTES:
                self._reader.refused += 1
            case Pin():
                self._pins.add(message.ids, message.ttl_s)
            case Grant():
                self._source.grant(message)
            case _:
                self._announcer.answer(message)
        self._send_frames()

    def _on_generate(self, request: Generate) -> None:
        if not self._attempts.claim(request.router, request.attempt):
            return
        offset = len(request.output) // TOKEN_BYTES
        outcome = self._refusal(request) or self._read(request)
        if isinstance(outcome, Failure):
            self._counters.outcomes[outcome.kind] += 1
            self._outbox[request.router].append(Output(request.attempt, offset, [], failure=outcome))
            return
        attempt = Attempt(request.router, request.attempt, outcome, offset, offset)
        self._attempts.add(attempt, asyncio.get_running_loop().time())
        self._preparing[attempt] = asyncio.create_task(self._prepare(attempt, request.pull))

    def _refusal(self, request: Generate) -> Failure | None:
        if request.epoch != self.epoch:
            return Failure("lost", "The worker has restarted.")
        if self._announcer.state != "serving":
            return _SHUTTING_DOWN
        # Requests that the next step will take in are not in line.
        free_seats = max(0, self.scheduler.config.max_num_seqs - len(self.scheduler.running))
        in_line = len(self.scheduler.waiting) + len(self._preparing)
        if in_line >= self._max_waiting + free_seats:
            return Failure("busy", f"The worker already has {in_line} requests waiting.")
        return None

    def _read(self, request: Generate) -> Sequence | Failure:
        model = self.card.model
        if len(request.prompt) % TOKEN_BYTES or len(request.output) % TOKEN_BYTES:
            return Failure("invalid", f"Token ids take {TOKEN_BYTES} bytes each.")
        num_prompt_tokens = len(request.prompt) // TOKEN_BYTES
        try:
            self.scheduler.max_total_tokens(num_prompt_tokens, request.sampling.max_tokens)
        except InvalidRequestError as error:
            return Failure("invalid", str(error))
        tokens = unpack_tokens(request.prompt + request.output)
        if model.vocab_size and max(tokens) >= model.vocab_size:
            return Failure(
                "invalid", f"Token id {max(tokens)} is outside the vocabulary of {model.vocab_size}."
            )
        root = root_id(model.name, self.card.block_size, request.salt)
        return Sequence(tokens, num_prompt_tokens, root, request.sampling, request.priority)

    async def _prepare(self, attempt: Attempt, pull: Pull | None) -> None:
        """While this runs it alone may retire the sequence, since the engine may be working on it."""
        sequence, failure, admitted = attempt.sequence, None, False
        try:
            await self._engine.admit(sequence)
            admitted = True
            if pull and sequence in self._attempts.live:
                attempt.pulling = True
                failure = await self._pull(attempt, pull)
        except InvalidRequestError as error:
            failure = Failure("invalid", str(error))
        except Exception as error:
            logger.exception("The engine failed to take a request.")
            failure = _engine_failure(error)
        finally:
            attempt.pulling = False
            if failure and sequence in self._attempts.live:
                self._fail(attempt, failure)
            del self._preparing[attempt]
            if admitted and sequence not in self._attempts.live:
                self._runner.retire(sequence)
        if sequence in self._attempts.live:
            self._runner.submit(sequence)
            if sequence.finish:
                self._outbox[attempt.router].append(
                    Output(attempt.number, attempt.offset, [], sequence.finish, 0)
                )
                self._end(attempt, sequence.finish)
        self._send_frames()

    async def _pull(self, attempt: Attempt, pull: Pull) -> Failure | None:
        sequence, block_size = attempt.sequence, self.card.block_size
        try:
            if not self._puller:
                raise TransferError("this worker takes no part in transfers")
            attempt.pinned = sequence.name_full_blocks(block_size)[
                : reusable_blocks(sequence.num_tokens, block_size)
            ]
            self.cache.pin(attempt.pinned)
            await self._puller.pull(pull, attempt.pinned)
        except TransferError as error:
            self._counters.failed_transfers += 1
            message = f"The KV transfer from {pull.address!r} failed: {error}."
            if self._counters.failed_transfers.bit_count() == 1:
                logger.warning("%s (%d so far)", message, self._counters.failed_transfers)
            if pull.required:
                return Failure("transfer", message)
        return None

    def _on_roll(self, roll: Roll) -> None:
        abandoned, missing = self._attempts.compare(roll, asyncio.get_running_loop().time())
        for attempt in abandoned:
            self._end(attempt, "cancelled")
        for number in missing:
            self._attempts.claim(roll.router, number)
            failure = Failure("lost", "The worker does not have this request.")
            self._outbox[roll.router].append(Output(number, 0, [], failure=failure))

    def _fail(self, attempt: Attempt, failure: Failure) -> None:
        self._outbox[attempt.router].append(Output(attempt.number, attempt.offset, [], failure=failure))
        self._end(attempt, failure.kind)

    def _end(self, attempt: Attempt, outcome: str) -> None:
        """The one way out for an attempt."""
        self._counters.outcomes[outcome] += 1
        self._attempts.remove(attempt)
        self._unpin(attempt)
        if attempt not in self._preparing:
            self._runner.retire(attempt.sequence)
        elif attempt.pulling:
            self._preparing[attempt].cancel()

    def _unpin(self, attempt: Attempt) -> None:
        if attempt.pinned:
            self.cache.unpin(attempt.pinned)
            attempt.pinned = []

    def _send_frames(self) -> None:
        for router, outputs in self._outbox.items():
            frame = Frame(worker=self.id, seq=self._announcer.seq, outputs=outputs)
            self._bus.publish(self._announcer.subjects.router(router), encode(frame))
        self._outbox.clear()

    def _report(self, heartbeat: Heartbeat) -> None:
        for attempt in self._attempts.orphans(asyncio.get_running_loop().time()):
            self._end(attempt, "cancelled")
        heartbeat.load, heartbeat.progress = self.load, self._runner.steps
        heartbeat.routers = self._attempts.routers

    def _leave(self) -> None:
        if self._announcer.state != "gone":
            for attempt in list(self._attempts.live.values()):
                self._fail(attempt, _SHUTTING_DOWN)
            self._send_frames()
            self._announcer.announce("gone")

    def _on_loop_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.critical(
                "Worker %d broke down and is leaving the fleet.", self.id, exc_info=task.exception()
            )
            self._leave()


def _engine_failure(error: Exception) -> Failure:
    # The error's own text stays in the worker's log, since this one may reach a client.
    return Failure("engine", f"The engine failed with {type(error).__name__}; see the worker's log.")
