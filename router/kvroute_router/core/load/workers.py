"""Workers as the core sees them: a record each, and their numbers as columns with a row each."""

import math

import numpy as np

from kvroute_protocols.cards import WorkerCard, split_group
from kvroute_router.core.index.chains import Floats, Ints
from kvroute_router.core.index.sync import IndexSync
from kvroute_router.core.index.tree import PrefixIndex

UNREPORTED_LIMIT = 10_000_000
# This share of a worker's slots may wait inside it, so that it stays full. Batch work leaves as many free.
SPARE_SHARE = 1 / 8


class Worker:
    """A worker's card, its row in the table, and its part of the index."""

    def __init__(self, worker_id: int, card: WorkerCard, row: int, sync: IndexSync) -> None:
        self.id = worker_id
        self.card = card
        self.row = row
        self.sync = sync
        # Events do not tell the whole story, so placements here are remembered.
        self.approximate = False
        self.gone = False
        # The most requests booked at once since the worker last reported its load.
        self.peak_requests = 0
        self.tokens_until_sample = 0
        # Running totals: of all requests, and of those that are not batch work.
        self.prefilled_tokens = self.interactive_prefilled_tokens = 0
        # The part of the latter that it did because the prefill workers were too busy.
        self.overflow_tokens = 0


class WorkerTable:
    """Holds the workers' numbers as NumPy columns, one for each annotated attribute."""

    index_slot: Ints
    block_size: Ints
    num_blocks: Ints
    # With the host tier.
    cache_blocks: Ints
    token_budget: Ints
    # How many requests run at once, as stated or learned. Others wait.
    max_num_seqs: Ints
    # How many requests it is given before others are held back: any request, and a batch request.
    max_requests: Ints
    max_requests_for_batch: Ints
    # The longest prompt plus reply that fits both the context and the pool.
    max_tokens: Ints
    caches_prefixes: Ints
    short_prompts_pass: Ints
    is_hybrid: Ints
    dropped_blocks: Ints
    cannot_prefill: Ints
    # A prefill worker can hand over to the workers that have the same number here, unless that is 0.
    split_group: Ints
    # What is booked, by this router and its replicas.
    requests: Ints
    replica_requests: Ints
    batch_requests: Ints
    prefilling_requests: Ints
    # Those of them that have over LONG_PROMPT_TOKENS.
    long_prefills: Ints
    prefill_tokens: Ints
    prompt_blocks: Ints
    # In thousandths, since output blocks fade as a reply nears its expected end.
    output_milliblocks: Ints
    last_booking: Ints
    # What the admitted conversations need, running or idle.
    working_blocks: Ints
    batch_working_blocks: Ints
    # A running total of the blocks that left the working sets while older ones stayed. They push those out.
    passed_blocks: Ints
    # How much of its pool a worker was given to fill, lately. Its model's workers average 1 once warm.
    turnover: Floats
    # When the prefill at the head of the line began.
    prefill_since_s: Floats
    # How long the latest prefill waited to begin, while others still wait.
    last_wait_s: Floats
    # When it will have done the prefills that were predicted to be done, but that it reports as waiting.
    unseen_until_s: Floats
    # Until when the slots that come free there are gathered, to be filled together.
    gathers_until_s: Floats
    # Learned: the time to prefill one token, and that of a decode step with next to no load.
    prefill_token_s: Floats
    idle_step_s: Floats
    # What fetching one token's KV from a peer has taken there lately; 0 if unknown.
    copy_token_s: Floats
    # The same as this router has timed it, for workers that do not say, and until when that is believed.
    handover_token_s: Floats
    handover_until_s: Floats
    # Load that reached the worker without passing a router.
    outside_requests: Ints
    outside_waiting: Ints
    outside_blocks: Ints

    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        # This one, and those that share their bookings with it.
        self.num_routers = 1
        self.by_row: list[Worker | None] = []
        # Some worker may be unable to use all of a prefix that it holds.
        self.has_shortened_hits = False
        # By model: its workers' rows, and their blocks in all. Filled in on first use.
        self._pools: dict[str, tuple[Ints, int]] = {}
        for name, kind in WorkerTable.__annotations__.items():
            setattr(self, name, np.zeros(0, np.float64 if kind is Floats else np.int64))

    def __getitem__(self, row: int) -> Worker:
        worker = self.by_row[row]
        assert worker is not None
        return worker

    def add(self, worker_id: int, card: WorkerCard) -> Worker:
        """Put a worker in a free row, and add a row to each column if there is none."""
        if None not in self.by_row:
            self.by_row.append(None)
            for name in WorkerTable.__annotations__:
                setattr(self, name, np.append(getattr(self, name), 0))
        row = self.by_row.index(None)

        def on_new_slot(slot: int) -> None:
            self.index_slot[row] = slot

        worker = self.by_row[row] = Worker(worker_id, card, row, IndexSync(self._index, on_new_slot))
        self.set_card(worker, card)
        return worker

    def set_card(self, worker: Worker, card: WorkerCard) -> None:
        """Copy a worker's stated sizes and abilities into its row."""
        worker.card, row = card, worker.row
        self._pools.clear()
        self.block_size[row] = card.block_size
        self.num_blocks[row] = card.num_blocks
        self.cache_blocks[row] = card.num_blocks + card.num_host_blocks
        self.token_budget[row] = card.max_num_batched_tokens or UNREPORTED_LIMIT
        self.set_slots(worker)
        self.max_tokens[row] = min(card.model.context_length, card.num_blocks * card.block_size)
        self.caches_prefixes[row] = card.prefix_caching
        self.short_prompts_pass[row] = card.short_prompts_pass
        self.is_hybrid[row], self.dropped_blocks[row] = card.is_hybrid, card.dropped_blocks
        self.has_shortened_hits = bool(self.is_hybrid.any() or self.dropped_blocks.any())
        self.cannot_prefill[row] = card.cannot_prefill
        self.split_group[row] = 0 if (group := split_group(card)) is None else hash(group) or 1

    def set_slots(self, worker: Worker, learned: float = math.inf, for_batch: int | None = None) -> None:
        """Set how many requests a worker runs at once. `for_batch` is for a limit that is not certain."""
        row, slots = worker.row, int(min(learned, worker.card.max_num_seqs or UNREPORTED_LIMIT))
        spare = max(1, int(SPARE_SHARE * slots))
        self.max_num_seqs[row], self.max_requests[row] = slots, slots + spare
        self.max_requests_for_batch[row] = (
            min(for_batch, slots + spare) if for_batch else max(1, slots - spare)
        )

    def set_usable_blocks(self, worker: Worker, blocks: int) -> None:
        """Take a hybrid model's own measure of what its cache can keep, unless it has none yet."""
        if blocks:
            self.cache_blocks[worker.row] = blocks

    def remove(self, worker: Worker) -> None:
        worker.gone = True
        worker.sync.close()
        self.by_row[worker.row] = None
        self._pools.clear()
        for name in WorkerTable.__annotations__:
            getattr(self, name)[worker.row] = 0

    def add_turnover(self, worker: Worker, new_tokens: int) -> None:
        """Count new tokens against a pool. The past fades as pools are filled, and not with time."""
        card, name = worker.card, worker.card.model.name
        if name not in self._pools:
            rows = np.array([each.row for each in self.by_row if each and each.card.model.name == name])
            self._pools[name] = rows, int(self.num_blocks[rows].sum())
        (rows, all_blocks), blocks = self._pools[name], new_tokens / card.block_size
        self.turnover[rows] *= math.exp(-blocks / all_blocks)
        self.turnover[worker.row] += blocks / card.num_blocks

    def active_blocks(self, rows: Ints) -> Ints:
        blocks = self.prompt_blocks + self.outside_blocks
        if np.count_nonzero(self.output_milliblocks):
            blocks += (self.output_milliblocks + 500) // 1000
        return blocks[rows]
