"""A simulated worker: the real scheduler, with a timing model in place of the engine."""

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.placer import Placer
from kvroute_worker.engines.mock import MockTiming
from kvroute_worker.scheduling.scheduler import ScheduledStep, Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled

_TOKEN = Sampled(0)
_WATERMARK = 0.01
_WHOLE_BATCH_BLOCKS = 2**62


class SimulatedWorker:
    """Its block events reach the router's index at once."""

    def __init__(self, number: int, card: WorkerCard, timing: MockTiming, placer: Placer) -> None:
        self.record = placer.ledger.add_worker(number, card)
        self.scheduler = Scheduler(SchedulerConfig.from_card(card, _WATERMARK, chunked_prefill=True))
        # From the moment that it has work until it has none.
        self.awake = False
        self._placer = placer
        self._timing = timing
        self._block_size = card.block_size
        self._pool_tokens = card.num_blocks * card.block_size
        self._step: ScheduledStep | None = None

    def begin_step(self) -> float:
        """Returns the seconds until `end_step`."""
        self._step = step = self.scheduler.schedule()
        self._publish_events()
        return self._timing.step_s(step, self._pool_tokens)

    def end_step(self) -> list[Sequence]:
        """The sequences that got a token."""
        step, self._step = self._step, None
        if step is None:
            return []
        self.scheduler.complete(step, [_TOKEN] * len(step.sampling))
        return step.sampling

    def coast(self, now: float, until_s: float) -> tuple[int, float]:
        """Skip the steps that leave the scheduler nothing to decide. Returns their number and their end.

        In those, every request decodes one token, and none of them ends, fills a block or needs a new one.
        Nor is any of them a step that the router would time.
        """
        running, size = self.scheduler.running, self._block_size
        if self.scheduler.waiting:
            return 0, now
        most, context_tokens = (self.record.tokens_until_sample - 1) // len(running), 0
        for sequence in running:
            length = sequence.num_tokens
            if length - sequence.num_computed_tokens > 1 or length == sequence.num_prompt_tokens:
                return 0, now
            most = min(most, sequence.max_total_tokens - length - 1, -length % size, (1 - length) % size)
            context_tokens += length
        steps, compute_s = 0, self._timing.compute_s
        while steps < most and (end_s := now + compute_s(0, context_tokens / self._pool_tokens)) < until_s:
            steps, now = steps + 1, end_s
            context_tokens += len(running)
        for sequence in running:
            sequence.num_tokens += steps
            sequence.num_computed_tokens += steps
        return steps, now

    def import_blocks(self, ids: list[bytes]) -> None:
        """Cache a prompt's leading blocks as fetched from a peer, if there is room. Only between steps."""
        cache = self.scheduler.cache
        held = cache.match(ids)
        if held == len(ids) or not self.scheduler.has_room(ids[:held], len(ids) - held):
            return
        table = cache.acquire(ids[:held]) + cache.allocate(len(ids) - held)
        for index in range(held, len(ids)):
            if (holder := cache.register(table[index], ids, index)) != table[index]:
                cache.release([table[index]])
                table[index] = holder
        cache.commit()
        cache.release(table)

    def _publish_events(self) -> None:
        if (events := self.scheduler.cache.take_events()) and self._placer.settings.follows_events:
            sync = self.record.sync
            sync.on_batch(sync.seq + 1, events)
            self._placer.advance_index(self.record, _WHOLE_BATCH_BLOCKS)
