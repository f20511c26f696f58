"""Tracks the load on each worker: a request is booked, gets its tokens, and is released."""

import heapq
import itertools
import math
from collections import deque

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.messages import Load
from kvroute_router.core.index.prompt_trie import PromptTrie
from kvroute_router.core.index.unconfirmed import UnconfirmedPrefixes
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.load.deadlines import TokenDeadlines
from kvroute_router.core.load.handovers import Handovers
from kvroute_router.core.load.sessions import Sessions
from kvroute_router.core.load.slots import SlotEstimate
from kvroute_router.core.load.speeds import Speeds
from kvroute_router.core.load.workers import UNREPORTED_LIMIT, Worker, WorkerTable
from kvroute_router.settings.placement import PlacementSettings

LATEST_PROMPTS = 64
_STEPS_PER_SAMPLE = 16
_STEP_TOKENS = 8192
# An unseen prefill is taken to end early rather than late: the engine reports a queue, but not idleness.
_UNSEEN_STEPS = 0.25
# A step that prefills has a fixed cost, so a full worker is best refilled with several requests at once. A
# free slot waits for others for this share of a reply's time, and at most this long.
_GATHER_SHARE, _GATHER_S = 1 / 5, 0.12
# A sidecar's reading of an engine's counts is at most about this old.
_READING_AGE_S = 2.0


class Ledger:
    """Keeps the worker table's columns of load in step with the bookings."""

    def __init__(
        self, settings: PlacementSettings, table: WorkerTable, unconfirmed: UnconfirmedPrefixes
    ) -> None:
        self.settings = settings
        self.table = table
        self.unconfirmed = unconfirmed
        self.speeds = Speeds(table)
        self.deadlines = TokenDeadlines((settings.target_tpot_ms or 0.0) / 1000)
        self.handovers = Handovers(table, self.speeds)
        self.in_flight = PromptTrie()
        # Those of them that another worker prefills, so that their blocks are not there yet.
        self.awaited = PromptTrie()
        self.sessions, self.batch_sessions = Sessions(table), Sessions(table, is_batch=True)
        self.tracks_sessions = False
        # By row. Dictionaries as ordered sets, so that a seeded run repeats.
        self.bookings: dict[int, dict[Booking, None]] = {}
        self.latest_ids: deque[bytes] = deque(maxlen=LATEST_PROMPTS)
        self._slots: dict[int, SlotEstimate] = {}
        self._untimed: list[tuple[float, int, Booking]] = []
        self._serial = itertools.count(1)

    def add_worker(self, worker_id: int, card: WorkerCard) -> Worker:
        """Give a worker a row, and begin to track its bookings and its speeds."""
        worker = self.table.add(worker_id, card)
        worker.approximate = not self.settings.follows_events
        self.bookings[worker.row] = {}
        if card.engine_url:
            self._slots[worker.row] = SlotEstimate()
            self._publish_slots(worker, -math.inf)
        self.speeds.add_worker(worker)
        self.deadlines.add_row(worker.row)
        return worker

    def remove_worker(self, worker: Worker) -> None:
        """Remove a worker and release its bookings. Releasing them again does nothing."""
        for booking in list(self.bookings[worker.row]):
            self.release(booking, booking.booked_at_s)
        self.sessions.remove_worker(worker.row)
        self.batch_sessions.remove_worker(worker.row)
        self._slots.pop(worker.row, None)
        del self.bookings[worker.row]
        self.unconfirmed.forget(worker.row)
        self.speeds.remove_worker(worker)
        self.handovers.remove_worker(worker)
        self.table.remove(worker)

    def sessions_of(self, prompt: Prompt) -> Sessions:
        return self.batch_sessions if prompt.priority == "batch" else self.sessions

    def expire_sessions(self, now: float) -> None:
        self.sessions.expire(now)
        self.batch_sessions.expire(now)

    def book(
        self,
        worker: Worker,
        prompt: Prompt,
        cached_tokens: int,
        now: float,
        own: bool = True,
        *,
        is_split: bool = False,
        prefill_leg: Booking | None = None,
    ) -> Booking:
        """Add a request to a worker's load. With `is_split` it takes room and a slot, but no prefill."""
        table, row, ids = self.table, worker.row, prompt.ids_for(worker)
        path, distinct_blocks = self.in_flight.add(row, ids)
        booking = Booking(
            worker=worker,
            prompt=prompt,
            ids=ids,
            path=path,
            booked_at_s=now,
            cached_tokens=cached_tokens,
            prefill_tokens=0 if is_split else prompt.num_tokens - cached_tokens,
            prefilled_before=worker.prefilled_tokens,
            requests_before=len(self.bookings[row]),
            own=own,
            is_split=is_split,
            prefill_leg=prefill_leg,
            awaited=self.awaited.add(row, ids)[0] if is_split else None,
        )
        self.bookings[row][booking] = None
        # A prefill leg is no prompt of its own, and has no reply that could fall behind.
        if decodes := worker.card.role != "prefill":
            self.latest_ids.append(ids)
        if prompt.priority == "batch":
            table.batch_requests[row] += 1
        elif decodes:
            ttft_s = self.speeds.predict_ttft_s(row, booking.prefill_tokens, now)
            self.deadlines.watch(booking, now + max(ttft_s, self.handovers.left_s(booking, now)))
        if not (table.prefill_tokens[row] or is_split):
            table.prefill_since_s[row] = now
        table.add_turnover(worker, prompt.num_tokens - cached_tokens)
        table.requests[row] += 1
        if not own:
            table.replica_requests[row] += 1
        table.prefilling_requests[row] += 1
        if booking.is_long_prefill:
            table.long_prefills[row] += 1
        table.prefill_tokens[row] += booking.prefill_tokens
        table.prompt_blocks[row] += self._counted_blocks(ids, distinct_blocks)
        table.last_booking[row] = next(self._serial)
        worker.peak_requests = max(worker.peak_requests, len(self.bookings[row]))
        if worker.approximate:
            self.unconfirmed.remember(row, ids, now + self.settings.router_ttl_secs)
        if self.tracks_sessions:
            self.sessions_of(prompt).on_booked(booking, now)
            if self.batch_sessions.admitted[row]:
                self.batch_sessions.trim(row)
        return booking

    def expect_no_tokens(self, booking: Booking, now: float) -> None:
        """Note that a reply will come all at once. Its prefill counts as done at the predicted time."""
        if booking.timed and not booking.released:
            booking.timed = False
            row = booking.worker.row
            left_s = max(self.speeds.prefill_left_s(row, now), self.handovers.left_s(booking, now))
            due_s = now + left_s + _UNSEEN_STEPS * self.table.idle_step_s.item(row)
            heapq.heappush(self._untimed, (due_s, next(self._serial), booking))

    def end_unseen_prefills(self, now: float) -> None:
        while self._untimed and self._untimed[0][0] <= now:
            due_s, _, booking = heapq.heappop(self._untimed)
            self.on_tokens(booking, 0, max(due_s, self.table.prefill_since_s.item(booking.worker.row)))

    def on_tokens(self, booking: Booking, count: int, now: float) -> None:
        """Count a request's new tokens, and now and then learn the worker's speed from their timing."""
        if booking.released:
            return
        worker, seen = booking.worker, booking.own and booking.timed
        if booking.first_token_at_s is None:
            booking.first_token_at_s = now
            self._on_first_token(booking, seen, now)
        elif seen:
            worker.tokens_until_sample -= count
            if worker.tokens_until_sample <= 0:
                self._sample_gap(booking, count, now)
        booking.output_tokens += count
        booking.last_token_at_s = now
        self.deadlines.on_tokens(booking, booking.first_token_at_s)
        if self.settings.router_track_output_blocks and booking.own:
            self._book_output_blocks(booking, count)

    def on_finished(
        self, booking: Booking, cached_tokens: int | None, output_tokens: int, now: float
    ) -> None:
        """Note that a reply is whole. If it came all at once, learn the speeds from its total time."""
        booking.is_finished = True
        if booking.timed or booking.released or not output_tokens:
            return
        self.on_tokens(booking, output_tokens, now)
        worker = booking.worker
        self._count_prefill(booking)
        # It waited for every prefill there since it was booked, or was stalled by it.
        tokens = worker.prefilled_tokens - booking.prefilled_before
        if cached_tokens is not None and not booking.is_split:
            tokens += booking.cached_tokens - cached_tokens
        if self._found_a_slot(booking):
            elapsed_s = now - booking.sent_at_s
            self.speeds.on_whole_reply(worker.row, max(1, tokens), output_tokens, elapsed_s, now)

    def release(self, booking: Booking, now: float, seq: int = 0) -> None:
        """End a booking. Its prompt counts as cached until the index has the event batch `seq`."""
        if booking.released:
            return
        booking.released, booking.released_at_s = True, now
        if booking.prefill_leg is not None:
            self.release(booking.prefill_leg, now)
        table, worker, row, ids = self.table, booking.worker, booking.worker.row, booking.ids
        if booking.first_token_at_s is None:
            self._end_prefill(booking)
        del self.bookings[row][booking]
        self.deadlines.forget(booking)
        self.sessions_of(booking.prompt).on_released(booking, now)
        limits = table.max_requests_for_batch if table.batch_requests.item(row) else table.max_requests
        if table.requests.item(row) >= limits.item(row) and table.max_num_seqs.item(row) < UNREPORTED_LIMIT:
            table.gathers_until_s[row] = now + min(_GATHER_SHARE * (now - booking.booked_at_s), _GATHER_S)
        table.requests[row] -= 1
        if not booking.own:
            table.replica_requests[row] -= 1
        if booking.prompt.priority == "batch":
            table.batch_requests[row] -= 1
        if (slots := self._slots.get(row)) and (booking.is_finished or not booking.own):
            slots.has_finished_a_request = True
        table.prompt_blocks[row] -= self._counted_blocks(ids, self.in_flight.remove(row, booking.path))
        table.output_milliblocks[row] -= booking.output_milliblocks
        if seq > worker.sync.seq and self.settings.follows_events:
            self.unconfirmed.await_events(row, ids, seq)
        if booking.prompt.opaque and not (worker.approximate or worker.gone):
            # Only now do its blocks join the worker's order of eviction. Until now it was in flight.
            self.unconfirmed.remember(row, ids, now + self.settings.router_ttl_secs)

    def on_outside_load(self, worker: Worker, load: Load, now: float) -> None:
        """Take in an engine's own counts. What exceeds our bookings reached it by another way."""
        table, row = self.table, worker.row
        reported = load.running + load.waiting
        # Against the peak, since the report may predate requests of ours that have just ended.
        outside = max(0, reported - worker.peak_requests)
        share = outside / reported if outside else 0.0
        table.outside_requests[row] = outside
        table.outside_waiting[row] = round(load.waiting * share)
        table.outside_blocks[row] = round(load.active_blocks * share)
        worker.peak_requests = int(table.requests[row])
        self._correct_unseen_prefills(worker, load, now)

    def learn_slots(self, worker: Worker, load: Load, *, is_new: bool, now: float) -> None:
        """Learn how many requests an outside engine runs at once. A report may repeat an earlier reading."""
        slots, bookings = self._slots[worker.row], self.bookings[worker.row]
        if is_new:
            slots.on_report(load, bookings, now)
        if not load.waiting:
            # The reading of an engine that gives no counts cannot show the requests, however old they are.
            old = itertools.takewhile(lambda each: now - each.booked_at_s > _READING_AGE_S, bookings)
            slots.on_none_waiting(load.running or len(list(old)))
        self._publish_slots(worker, now)

    def _publish_slots(self, worker: Worker, now: float) -> None:
        slots, stated = self._slots[worker.row], worker.card.max_num_seqs or math.inf
        if slots.limit < stated:
            for_batch = None if slots.is_confirmed(now) else UNREPORTED_LIMIT
        else:
            for_batch = None if slots.batch_slots >= stated else slots.batch_slots
        self.table.set_slots(worker, slots.limit, for_batch)

    def _correct_unseen_prefills(self, worker: Worker, load: Load, now: float) -> None:
        """Correct the predicted prefills of unstreamed requests by the engine's count of waiting ones."""
        table, row, overdue_tokens = self.table, worker.row, 0
        waiting = load.waiting - table.outside_waiting.item(row)
        for place, booking in enumerate(reversed(self.bookings[row]) if load.running else ()):
            if booking.timed:
                continue
            if place < waiting:
                overdue_tokens += booking.prefill_tokens * (booking.first_token_at_s is not None)
                continue
            if len(self.bookings[row]) - place > load.running:
                # It was sent after the reading.
                continue
            self._count_prefill(booking)
            if booking.first_token_at_s is None and booking.prefill_tokens <= _STEP_TOKENS:
                self.on_tokens(booking, 0, now)
        table.unseen_until_s[row] = now + overdue_tokens * table.prefill_token_s.item(row)

    def _on_first_token(self, booking: Booking, seen: bool, now: float) -> None:
        """End a request's prefill in the books, and learn from its time if this router saw it."""
        table, row = self.table, booking.worker.row
        if not seen:
            self.deadlines.forget(booking)
        elif booking.prefill_tokens and self._found_a_slot(booking):
            elapsed_s = now - max(booking.booked_at_s, table.prefill_since_s.item(row))
            self.speeds.on_prefill(row, booking.prefill_tokens, elapsed_s, now)
        elif booking.prefill_leg is not None and self._found_a_slot(booking):
            self.handovers.on_first_token(booking, now)
        if booking.timed:
            self._count_prefill(booking)
        if seen:
            prefill_s = booking.prefill_tokens * table.prefill_token_s.item(row)
            table.last_wait_s[row] = now - booking.sent_at_s - prefill_s
        if booking.prefill_tokens:
            table.prefill_since_s[row] = now
        self._end_prefill(booking)

    def _found_a_slot(self, booking: Booking) -> bool:
        """Return whether a request could start at once, so that its times tell the worker's speeds."""
        table, row = self.table, booking.worker.row
        return bool(
            booking.requests_before < table.max_num_seqs.item(row) and not table.outside_waiting.item(row)
        )

    def _sample_gap(self, booking: Booking, count: int, now: float) -> None:
        """Learn a worker's decode speed from the gap between tokens, unless a prefill fell in it."""
        table, worker = self.table, booking.worker
        stalled = (
            table.prefill_tokens[worker.row] or table.prefill_since_s[worker.row] > booking.last_token_at_s
        )
        decoding = table.requests.item(worker.row) - table.prefilling_requests.item(worker.row)
        # A busy worker has few steps without a prefill, so the next one is tried.
        worker.tokens_until_sample = (1 if stalled else _STEPS_PER_SAMPLE) * decoding
        if count and not stalled:
            self.speeds.on_decode(worker.row, count, now - booking.last_token_at_s, now)

    def _count_prefill(self, booking: Booking) -> None:
        """Count a prefill that is known to be done. Speeds learned from predictions would go in circles."""
        if not booking.is_prefill_counted:
            booking.is_prefill_counted = True
            booking.worker.prefilled_tokens += booking.prefill_tokens
            if booking.prompt.priority != "batch":
                booking.worker.interactive_prefilled_tokens += booking.prefill_tokens
                booking.worker.overflow_tokens += booking.prefill_tokens * booking.is_overflow

    def _end_prefill(self, booking: Booking) -> None:
        """Take a request's prefill out of its worker's load."""
        self.table.prefilling_requests[booking.worker.row] -= 1
        if booking.awaited is not None:
            self.awaited.remove(booking.worker.row, booking.awaited)
        if booking.is_long_prefill:
            self.table.long_prefills[booking.worker.row] -= 1
        self.table.prefill_tokens[booking.worker.row] -= booking.prefill_tokens
        if not self.table.prefilling_requests[booking.worker.row]:
            self.table.last_wait_s[booking.worker.row] = 0.0

    def _counted_blocks(self, ids: bytes, distinct_blocks: int) -> int:
        if not self.settings.router_track_active_blocks:
            return 0
        return distinct_blocks if self.settings.router_assume_kv_reuse else len(ids) // ID_BYTES

    def _book_output_blocks(self, booking: Booking, new_tokens: int) -> None:
        """Book the blocks that a reply has grown into, whenever it begins a new one."""
        prompt, worker = booking.prompt, booking.worker
        size, total = worker.card.block_size, prompt.num_tokens + booking.output_tokens
        blocks = -(-total // size)
        if blocks == -(-(total - new_tokens) // size):
            return
        output_blocks = blocks + prompt.num_tokens // -size
        # Blocks that only this request holds will soon be free, so they fade as its end nears.
        expected = prompt.expected_output_tokens
        faded = min(1.0, booking.output_tokens / expected) if expected else 0.0
        unshared = self.in_flight.unshared_blocks(worker.row, booking.path)
        private = output_blocks + self._counted_blocks(booking.ids, unshared)
        milliblocks = round(1000 * (output_blocks - faded * private))
        self.table.output_milliblocks[worker.row] += milliblocks - booking.output_milliblocks
        booking.output_milliblocks = milliblocks
