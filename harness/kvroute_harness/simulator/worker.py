"""A simulated worker: the real scheduler, with a timing model in place of the engine."""

from msgspec.structs import replace

from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.receiving import ReceivingScheduler
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.messages import Load
from kvroute_router.core.placer import Placer
from kvroute_worker.engines.timing import MockTiming
from kvroute_worker.scheduling.scheduler import ScheduledStep, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled

MODEL = "simulated"
_TOKEN = Sampled(0)
_WATERMARK = 0.01
_REPORT_S = 1.0
_WHOLE_BATCH_BLOCKS = 2**62


class SimulatedWorker:
    """Steps through its requests on the virtual clock. Its block events reach the index at once."""

    def __init__(
        self, number: int, fleet: FleetSpec, block_size: int, timing: MockTiming, placer: Placer
    ) -> None:
        card = _card(fleet, block_size, number)
        stated = replace(card, max_num_seqs=None) if card.engine_url else card
        self.record = placer.ledger.add_worker(number, stated)
        self.scheduler = ReceivingScheduler(SchedulerConfig.from_card(card, _WATERMARK, chunked_prefill=True))
        # From the moment that it has work until it has none.
        self.awake = False
        # The ends of the steps that it is coasting through, and a count that outdates its pending event.
        self.coasting_s: list[float] = []
        self.plan = 0
        # When its link will have sent, and received, the transfers that it has been given.
        self.sends_until_s = self.receives_until_s = 0.0
        self._token_copy_s = fleet.token_copy_s
        self._report_at_s = 0.0
        # As in vLLM, the count of waiting requests leaves out those that came during the step.
        self._left_waiting = 0
        self._placer = placer
        self._timing = _timing(fleet, timing, block_size, number)
        self._block_size = card.block_size
        self._pool_tokens = card.num_blocks * card.block_size
        self._step: ScheduledStep | None = None

    def begin_step(self) -> float:
        """Schedule a step, and return the seconds until `end_step`."""
        self._step = step = self.scheduler.schedule()
        self._left_waiting = len(self.scheduler.waiting)
        self._publish_events()
        return self._timing.step_s(step, self._pool_tokens)

    def end_step(self) -> list[Sequence]:
        """Finish the step, and return the sequences that got a token."""
        step, self._step = self._step, None
        if step is None:
            return []
        self.scheduler.complete(step, [_TOKEN] * len(step.sampling))
        return step.sampling

    def coast(self, now: float) -> list[float]:
        """Return when the coming steps would end, as far as they leave the scheduler nothing to decide.

        In those, every request decodes one token, and none of them ends, fills a block or needs a new one.
        Nor is any of them a step that the router would time.
        """
        running, size = self.scheduler.running, self._block_size
        if self.scheduler.waiting:
            return []
        most, context_tokens = (self.record.tokens_until_sample - 1) // len(running), 0
        for sequence in running:
            length = sequence.num_tokens
            if length - sequence.num_computed_tokens > 1 or length == sequence.num_prompt_tokens:
                return []
            most = min(most, sequence.max_total_tokens - length - 1, -length % size, (1 - length) % size)
            context_tokens += length
        ends_s = []
        for _ in range(most):
            now += self._timing.compute_s(0, context_tokens / self._pool_tokens, len(running), context_tokens)
            ends_s.append(now)
            context_tokens += len(running)
        return ends_s

    def report_load(self, now: float) -> None:
        """Report the counts of running and waiting requests, as an outside engine's sidecar does."""
        if now >= self._report_at_s:
            self._report_at_s = now + _REPORT_S
            load = Load(
                running=len(self.scheduler.running),
                waiting=min(self._left_waiting, len(self.scheduler.waiting)),
            )
            self._placer.ledger.on_outside_load(self.record, load, now)
            if self.record.card.engine_url:
                self._placer.ledger.learn_slots(self.record, load, is_new=True, now=now)

    def receive(self, source: "SimulatedWorker", ids: list[bytes], tokens: int, now: float) -> float:
        """Return when what it lacks of a prefilled prompt will have come. Transfers take turns."""
        missing_tokens = max(0, tokens - self.scheduler.cache.match(ids) * self._block_size)
        start_s = max(now, source.sends_until_s, self.receives_until_s)
        source.sends_until_s = self.receives_until_s = start_s + missing_tokens * self._token_copy_s
        return self.receives_until_s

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
            if self.scheduler.hybrid:
                self._placer.table.set_usable_blocks(self.record, self.scheduler.hybrid.usable_blocks)


def _card(fleet: FleetSpec, block_size: int, number: int) -> WorkerCard:
    """Return the card with which the fleet's worker of this number would join a router."""
    return WorkerCard(
        model=ModelCard(name=MODEL, context_length=fleet.pool_tokens),
        engine="mock",
        namespace=MODEL,
        block_size=block_size,
        num_blocks=fleet.pool_tokens // block_size,
        num_host_blocks=fleet.host_tokens // block_size,
        is_hybrid=bool(fleet.hybrid_tokens),
        hybrid_blocks=-(-fleet.hybrid_tokens // block_size),
        max_num_seqs=fleet.max_num_seqs,
        max_num_batched_tokens=fleet.max_num_batched_tokens,
        role="prefill" if number < fleet.prefill_workers else "decode" if fleet.prefill_workers else "agg",
        engine_url=f"{MODEL}:{number}" if fleet.outside_engines else "",
        transfer_address=f"{MODEL}:{number}",
    )


def _timing(fleet: FleetSpec, timing: MockTiming, block_size: int, number: int) -> MockTiming:
    speed = timing.speedup_ratio * fleet.worker_speeds[number % len(fleet.worker_speeds)]
    return replace(timing, speedup_ratio=speed, block_copy_s=block_size * fleet.token_copy_s)
