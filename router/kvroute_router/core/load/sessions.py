"""Conversations, told from their prefixes, and the working set: the blocks that the admitted ones need.

It follows from the bookings alone, so routers that share their bookings agree on it.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.index.prompt_trie import Path, PromptTrie
from kvroute_router.core.load.booking import Booking, Prompt, Session
from kvroute_router.core.load.pauses import Pauses
from kvroute_router.core.load.workers import WorkerTable

# A working set that grows past this share of the cache loses its longest idle conversation.
FULL_SHARE = 0.97
# Conversations without room are remembered only within these limits.
MAX_REMEMBERED = 8192
MAX_REMEMBERED_BLOCKS = 2**21


class Sessions:
    """Keeps the conversations, and which of them have room in a worker's cache."""

    def __init__(self, table: WorkerTable, *, is_batch: bool = False) -> None:
        """Batch conversations are kept apart, and get only the room that the others leave."""
        self._table, self._is_batch = table, is_batch
        # Each session's latest prompt, all on row 0.
        self._known = PromptTrie()
        self._by_path: dict[Path, Session] = {}
        # Those of the admitted sessions, on their workers' rows.
        self.working_set = PromptTrie()
        # By row, and longest idle first. Dictionaries as ordered sets.
        self.admitted: defaultdict[int, dict[Session, None]] = defaultdict(dict)
        self._remembered: dict[Session, None] = {}
        self._remembered_blocks = 0
        self._holds: list[tuple[float, int, Session]] = []
        self._serial = itertools.count()
        # By model, and by whether the prompt continued another: most first prompts may never return.
        self.pauses: defaultdict[tuple[str, bool], Pauses] = defaultdict(Pauses)

    def open(self, prompt: Prompt, now: float) -> Session | None:
        """Return the session that the prompt continues. It is neither idle nor forgotten until `close`."""
        return self._open(prompt.chains.values(), now)

    def _open(self, chains: Iterable[bytes], now: float) -> Session | None:
        """Return the session that one of these chains continues, with one more request open."""
        self.expire(now)
        for ids in chains:
            if session := self._find(ids):
                if not session.open_requests and session.pause is not None:
                    session.pause.length_s = min(session.pause.length_s, now - session.pause.since_s)
                self._stop_remembering(session)
                session.open_requests += 1
                return session
        return None

    def close(self, session: Session | None) -> None:
        """Note that a request of the session has ended. After the last, its hold begins to run out."""
        if session is None:
            return
        session.open_requests -= 1
        if not session.open_requests:
            if session.held is None:
                self._remember(session)
            else:
                heapq.heappush(self._holds, (session.held_until_s, next(self._serial), session))

    def on_booked(self, booking: Booking, now: float) -> None:
        """Find or begin the session of a booked request, and put its prompt in the working set."""
        ids, worker = booking.ids, booking.worker
        if not ids or worker.card.role == "prefill":
            return
        # The worker's own chain goes first: the session is filed under it, and no two may share one path.
        if session := self._open([ids, *booking.prompt.chains.values()], now):
            self._forget(session)
            session.has_returned = True
        else:
            session = Session(open_requests=1)
        if session.held is None:
            session.admitted_at_s, session.reused_blocks = now, 0
        else:
            session.reused_blocks += booking.cached_tokens // worker.card.block_size
        session.running_requests += 1
        self._give_up_room(session, stays=session.row == worker.row)
        session.row, session.num_blocks, booking.session = worker.row, len(ids) // ID_BYTES, session
        session.known = self._known.add(0, ids)[0]
        self._by_path[session.known] = session
        session.held, session.own_blocks = self.working_set.add(worker.row, ids)
        self.admitted[worker.row][session] = None
        self._working_blocks[worker.row] += session.own_blocks
        self.trim(worker.row)

    def on_released(self, booking: Booking, now: float) -> None:
        """Begin a session's pause, during which its prompt and its reply keep their room."""
        if (session := booking.session) is None:
            return
        table, row = self._table, session.row
        session.running_requests -= 1
        if session.held is not None:
            session.passed_blocks = table.passed_blocks.item(row)
            pauses = self.pauses[booking.prompt.model, session.has_returned]
            refill_s = (
                table.cache_blocks.item(row) * table.block_size.item(row) * table.prefill_token_s.item(row)
            )
            session.pause = pauses.begin(now, refill_s)
            session.held_until_s = now + pauses.hold_s
            # The reply is cached too, and the next turn will most likely start with it.
            reply_blocks = -(-booking.output_tokens // table.block_size.item(row))
            self._working_blocks[row] += reply_blocks - session.reply_blocks
            session.reply_blocks = reply_blocks
            self.admitted[row][session] = self.admitted[row].pop(session)
        self.close(session)
        self.trim(row)

    def expire(self, now: float) -> None:
        while self._holds and self._holds[0][0] <= now:
            session = heapq.heappop(self._holds)[2]
            if session.held is not None and not session.open_requests and session.held_until_s <= now:
                self._evict(session)

    def remove_worker(self, row: int) -> None:
        for session in list(self.admitted[row]):
            self._evict(session)

    def idle(self, row: int) -> Iterator[Session]:
        """Yield a worker's sessions that have nothing running, in the order in which it would evict them."""
        return (session for session in self.admitted[row] if not session.running_requests)

    def passed_blocks(self, row: int) -> int:
        """Return the blocks that nobody needs, but that the worker would keep longer than an idle session."""
        oldest = next(self.idle(row), None)
        return self._table.passed_blocks.item(row) - oldest.passed_blocks if oldest else 0

    def _find(self, ids: bytes) -> Session | None:
        """Return the session whose latest prompt this one continues.

        A prompt continues one that it starts with. It may have rewritten the other's end, if it is the
        longer, and keeps most of what the other shares with no one: a common system prompt is not enough.
        """
        node, blocks = self._known.descend(ids)
        if node.counts.get(0) == 1:
            last = node
            while last.children:
                (last,) = last.children.values()
            session, own_blocks = self._by_path[last], self._known.unshared_blocks(0, last)
            lost_blocks = session.num_blocks - blocks
            if not lost_blocks or (
                2 * lost_blocks <= own_blocks and len(ids) > session.num_blocks * ID_BYTES
            ):
                return session
        while node.parent is not None:
            if (whole := self._by_path.get(node)) and whole.num_blocks <= blocks:
                return whole
            node = node.parent
        return None

    @property
    def _working_blocks(self) -> Ints:
        return self._table.batch_working_blocks if self._is_batch else self._table.working_blocks

    def trim(self, row: int) -> None:
        """Take the room of the longest idle conversations, until the rest fit."""
        table = self._table
        room = FULL_SHARE * table.cache_blocks.item(row) - self._is_batch * table.working_blocks.item(row)
        while self._working_blocks.item(row) > room:
            if (session := next(self.idle(row), None)) is None:
                return
            self._evict(session)

    def _evict(self, session: Session) -> None:
        self._give_up_room(session)
        if not session.open_requests:
            self._remember(session)

    def _give_up_room(self, session: Session, *, stays: bool = False) -> None:
        """Take a session's blocks out of the working set, if it has any there."""
        if session.held is not None:
            freed = self.working_set.remove(session.row, session.held) + session.reply_blocks
            self._working_blocks[session.row] -= freed
            admitted = self.admitted[session.row]
            if not stays and (self._is_batch or next(iter(admitted)) is not session):
                self._table.passed_blocks[session.row] += freed
            del admitted[session]
            session.held, session.reply_blocks = None, 0

    def _remember(self, session: Session) -> None:
        self._remembered[session] = None
        self._remembered_blocks += session.num_blocks
        while len(self._remembered) > MAX_REMEMBERED or self._remembered_blocks > MAX_REMEMBERED_BLOCKS:
            oldest = next(iter(self._remembered))
            self._stop_remembering(oldest)
            self._forget(oldest)

    def _stop_remembering(self, session: Session) -> None:
        if session in self._remembered:
            del self._remembered[session]
            self._remembered_blocks -= session.num_blocks

    def _forget(self, session: Session) -> None:
        assert session.known is not None
        del self._by_path[session.known]
        self._known.remove(0, session.known)
        session.known = None
