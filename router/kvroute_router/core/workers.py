"""Workers as the core sees them: a record each, and their numbers as columns with a row each."""

import math

import numpy as np

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.chains import Floats, Ints
from kvroute_router.core.follower import Follower
from kvroute_router.core.index import PrefixIndex

UNREPORTED_TOKEN_BUDGET = 10_000_000


class Worker:
    def __init__(self, worker_id: int, card: WorkerCard, row: int, follower: Follower) -> None:
        self.id = worker_id
        self.card = card
        self.row = row
        self.follower = follower
        # Events do not tell the whole story, so placements here are remembered.
        self.approximate = False
        self.gone = False
        # The most requests booked at once since the worker last reported its load.
        self.peak_requests = 0
        self.gaps_until_sample = 0


class WorkerTable:
    """Every annotated attribute is a column."""

    index_slot: Ints
    # Equal for the workers of one model.
    model_key: Ints
    block_size: Ints
    num_blocks: Ints
    token_budget: Ints
    # The longest prompt plus reply that fits both the context and the pool.
    max_tokens: Ints
    caches_prefixes: Ints
    # What is booked, by this router and its replicas.
    requests: Ints
    prefilling_requests: Ints
    prefill_tokens: Ints
    prompt_blocks: Ints
    # In thousandths, since output blocks fade as a reply nears its expected end.
    output_milliblocks: Ints
    last_booking: Ints
    # How much of its pool a worker was given to fill, lately. Its model's workers average 1 once warm.
    turnover: Floats
    # When the prefill at the head of the line began.
    prefill_since_s: Floats
    # Learned: the time to prefill one token, and that of a decode step with next to no load.
    prefill_token_s: Floats
    idle_step_s: Floats
    # Load that reached the worker without passing a router.
    outside_requests: Ints
    outside_waiting: Ints
    outside_blocks: Ints

    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self.by_row: list[Worker | None] = []
        for name, kind in WorkerTable.__annotations__.items():
            setattr(self, name, np.zeros(0, np.float64 if kind is Floats else np.int64))

    def __getitem__(self, row: int) -> Worker:
        worker = self.by_row[row]
        assert worker is not None
        return worker

    def add(self, worker_id: int, card: WorkerCard) -> Worker:
        if None not in self.by_row:
            self.by_row.append(None)
            for name in WorkerTable.__annotations__:
                setattr(self, name, np.append(getattr(self, name), 0))
        row = self.by_row.index(None)

        def on_new_slot(slot: int) -> None:
            self.index_slot[row] = slot

        worker = self.by_row[row] = Worker(worker_id, card, row, Follower(self._index, on_new_slot))
        self.set_card(worker, card)
        return worker

    def set_card(self, worker: Worker, card: WorkerCard) -> None:
        worker.card, row = card, worker.row
        self.model_key[row] = hash(card.model.name)
        self.block_size[row] = card.block_size
        self.num_blocks[row] = card.num_blocks
        self.token_budget[row] = card.max_num_batched_tokens or UNREPORTED_TOKEN_BUDGET
        self.max_tokens[row] = min(card.model.context_length, card.num_blocks * card.block_size)
        self.caches_prefixes[row] = card.prefix_caching

    def remove(self, worker: Worker) -> None:
        worker.gone = True
        worker.follower.close()
        self.by_row[worker.row] = None
        for name in WorkerTable.__annotations__:
            getattr(self, name)[worker.row] = 0

    def add_turnover(self, row: int, new_tokens: int) -> None:
        """The past fades as pools are filled, not with time: a cache is no emptier after a quiet night."""
        blocks, peers = new_tokens / self.block_size.item(row), self.model_key == self.model_key[row]
        self.turnover[peers] *= math.exp(-blocks / self.num_blocks.dot(peers))
        self.turnover[row] += blocks / self.num_blocks.item(row)

    def active_blocks(self, rows: Ints) -> Ints:
        blocks = self.prompt_blocks + self.outside_blocks + (self.output_milliblocks + 500) // 1000
        return blocks[rows]
