"""Costs, ties, thresholds, bookings and unconfirmed prefixes, with no bus and no workers."""

import random
from collections import Counter

import numpy as np
import pytest

from kvroute_protocols.blocks import ID_BYTES, Run, Tier, hash_blocks, pack_tokens
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.messages import Load
from kvroute_router.core.admission.line import Placed, Waiter
from kvroute_router.core.admission.queue import Queue
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Refusal
from kvroute_router.settings.placement import BusyThresholds, PlacementSettings
from tests.support.fleet import tokens

BLOCK = 16
CARD = WorkerCard(
    model=ModelCard(name="m", context_length=10**6),
    engine="mock",
    namespace="test",
    block_size=BLOCK,
    num_blocks=100,
    max_num_batched_tokens=200,
)


def prompt_of(count, seed=0, **fields):
    ids = hash_blocks(b"root", pack_tokens(tokens(count, seed)), BLOCK)
    return Prompt(model="m", num_tokens=count, chains={("m", BLOCK, ""): ids}, **fields)


class Rig:
    def __init__(self, workers=2, policy="dynamo", **settings):
        self.placer = Placer(PlacementSettings(policy=policy, **settings), random.Random(0))
        self.workers = [self.placer.ledger.add_worker(number, CARD) for number in range(workers)]
        self.rows = np.arange(workers)

    def cache(self, worker, prompt, blocks, tier=Tier.DEVICE):
        run = Run(b"", prompt.chains["m", BLOCK, ""][: blocks * ID_BYTES], tier)
        self.placer.index.store(self.workers[worker].sync.slot, run)

    def load(self, worker, prompt, *, decoding=False, now=0.0):
        booking = self.placer.ledger.book(self.workers[worker], prompt, 0, now)
        if decoding:
            self.placer.ledger.on_tokens(booking, 1, now)
        return booking

    def choose(self, prompt, now=0.0, **thresholds):
        return self.placer.choose(prompt, self.rows, now, BusyThresholds(**thresholds))

    def active_blocks(self):
        return self.placer.table.active_blocks(self.rows).tolist()

    def cached(self, prompt, now=0.0):
        return (self.choose(prompt, now).candidates.cached_tokens // BLOCK).tolist()


def worked_example(**settings):
    rig, prompt = Rig(**settings), prompt_of(100)
    rig.cache(0, prompt, 4)
    rig.load(0, prompt_of(160, seed=1), decoding=True)
    rig.load(1, prompt_of(32, seed=2))
    return rig, prompt


@pytest.mark.parametrize(("weight", "costs", "winner"), [(1, [18.25, 16.25], 1), (2, [20.5, 24.5], 0)])
def test_dynamos_cost_comes_out_as_worked_by_hand(weight, costs, winner):
    rig, prompt = worked_example(overlap_score_weight=weight)
    decision = rig.choose(prompt)
    assert (decision.costs.tolist(), decision.worker.id) == (costs, winner)


def test_two_unequal_workers_split_73_to_27_at_temperature_one():
    rig, prompt = worked_example(router_temperature=1.0)
    wins = Counter(rig.choose(prompt).worker.id for _ in range(4000))
    assert wins[1] / 4000 == pytest.approx(0.731, abs=0.02)


def test_a_host_hit_costs_between_a_device_hit_and_a_miss():
    rig, prompt = Rig(3), prompt_of(100)
    rig.cache(0, prompt, 4)
    rig.cache(1, prompt, 4, Tier.HOST)
    assert rig.choose(prompt).costs.tolist() == [8.25, 9.25, 12.25]
    assert rig.cached(prompt) == [4, 4, 0]


def test_ties_go_to_the_emptiest_cache_and_then_at_random():
    rig = Rig(3)
    rig.cache(0, prompt_of(100, seed=1), 3)
    assert {rig.choose(prompt_of(100)).worker.id for _ in range(50)} == {1, 2}


@pytest.mark.parametrize(
    ("name", "exactly", "below"),
    [
        ("active_decode_blocks_threshold", 0.1, 0.09),
        ("active_prefill_tokens_threshold", 160, 159),
        ("active_prefill_tokens_threshold_frac", 0.8, 0.79),
    ],
)
def test_a_worker_strictly_over_a_threshold_is_left_out_however_cheap(name, exactly, below):
    rig, prompt = Rig(), prompt_of(1000)
    rig.cache(0, prompt, 62)
    rig.load(0, prompt_of(160, seed=1))
    assert rig.choose(prompt, **{name: exactly}).worker.id == 0
    assert rig.choose(prompt, **{name: below}).worker.id == 1
    rig.load(1, prompt_of(160, seed=2))
    assert rig.choose(prompt, **{name: below}) == Refusal("busy")


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [({}, 10), ({"router_assume_kv_reuse": False}, 20), ({"router_track_active_blocks": False}, 0)],
)
def test_how_blocks_that_running_requests_share_are_counted(settings, blocks):
    rig = Rig(1, **settings)
    bookings = [rig.load(0, prompt_of(160)) for _ in range(2)]
    assert rig.active_blocks() == [blocks]
    assert rig.placer.table.prefill_tokens.tolist() == [320]
    assert rig.cached(prompt_of(161)) == [10]
    for booking in bookings * 2:
        rig.placer.ledger.release(booking, 0.0)
    assert rig.active_blocks() == rig.placer.table.prefill_tokens.tolist() == [0]


@pytest.mark.parametrize(
    ("tracked", "expected_tokens", "blocks"), [(False, None, 10), (True, None, 13), (True, 66, 7)]
)
def test_output_blocks_add_load_and_fade_near_the_expected_end(tracked, expected_tokens, blocks):
    rig = Rig(1, router_track_output_blocks=tracked)
    booking = rig.load(0, prompt_of(160, expected_output_tokens=expected_tokens))
    for _ in range(33):
        rig.placer.ledger.on_tokens(booking, 1, 0.0)
    assert rig.active_blocks() == [blocks]
    rig.placer.ledger.release(booking, 0.0)
    assert rig.active_blocks() == [0]


def test_without_events_a_placement_is_believed_until_its_ttl_and_renewed_by_another():
    rig, prompt = Rig(1, use_kv_events=False, router_ttl_secs=10), prompt_of(161)
    rig.placer.ledger.release(rig.load(0, prompt), 0.0)
    rig.placer.ledger.release(rig.load(0, prompt_of(81), now=5), 0.0)
    assert [rig.cached(prompt, now) for now in (9.9, 10, 14.9, 15)] == [[10], [5], [5], [0]]
    assert rig.placer.unconfirmed.trie.num_entries == 0


@pytest.mark.parametrize(
    ("limit", "ratio", "left"), [(30, 0.8, [10, 10, 10]), (29, 0.8, [3, 10, 10]), (29, 0.5, [0, 4, 10])]
)
def test_pruning_takes_the_earliest_expiry_and_the_deepest_block_first(limit, ratio, left):
    rig = Rig(1, use_kv_events=False, router_max_tree_size=limit, router_prune_target_ratio=ratio)
    for seed in range(3):
        rig.placer.ledger.release(rig.load(0, prompt_of(161, seed), now=seed), 0.0)
    assert [rig.cached(prompt_of(161, seed), 3)[0] for seed in range(3)] == left


def test_a_workers_row_is_clean_for_its_successor():
    rig = Rig(1, use_kv_events=False)
    booking = rig.load(0, prompt_of(161))
    rig.placer.ledger.remove_worker(rig.workers[0])
    rig.placer.ledger.add_worker(9, CARD)
    rig.placer.ledger.on_tokens(booking, 1, 0.0)
    rig.placer.ledger.release(booking, 0.0)
    assert rig.cached(prompt_of(161)) == rig.active_blocks() == rig.placer.table.requests.tolist() == [0]


def test_only_load_beyond_our_bookings_counts_as_outside_load():
    rig = Rig(1)
    rig.placer.ledger.release(rig.load(0, prompt_of(16)), 0.0)
    rig.placer.ledger.on_outside_load(rig.workers[0], Load(running=4, active_blocks=40), 0.0)
    assert (rig.placer.table.outside_requests.tolist(), rig.active_blocks()) == ([3], [30])


class QueueRig(Rig):
    """Each 201-token prompt saturates a worker until its first token."""

    def __init__(self, workers=1, **settings):
        super().__init__(workers, router_queue_threshold=1.0, **settings)
        self.queue, self.answers = Queue(self.placer), {}

    def submit(self, name, now=0.0, **fields):
        def deliver(answer):
            assert name not in self.answers
            self.answers[name] = answer

        waiter = Waiter(
            prompt=prompt_of(201, name), rows=lambda: self.rows, deliver=deliver, arrived_at_s=now, **fields
        )
        self.queue.submit(waiter, now)
        return waiter

    def finish_all(self):
        while bookings := [booking for row in self.placer.ledger.bookings.values() for booking in row]:
            self.placer.ledger.release(bookings[0], 0.0)
            self.queue.release_waiters(0.0)
        return [name for name, answer in self.answers.items() if isinstance(answer, Placed)]


def test_waiters_leave_one_at_a_time_by_arrival_less_their_head_start():
    rig = QueueRig()
    for name, now, head_start_s in [("a", 0, 0), ("b", 1, 0), ("c", 2, -5), ("d", 3, 2.5), ("e", 4, 0)]:
        rig.submit(name, now, head_start_s=head_start_s)
    assert list(rig.answers) == ["a"]
    assert rig.finish_all() == ["a", "d", "b", "c", "e"]


def test_the_queue_is_bounded_in_length_and_in_time():
    rig = QueueRig(router_queue_size=2, router_queue_timeout_secs=10)
    waiters = {name: rig.submit(name, now) for now, name in enumerate("abcd")}
    assert (len(rig.queue), rig.answers["d"]) == (2, Refusal("queue_full"))
    rig.queue.withdraw(waiters["c"], 4)
    rig.submit("e", 5)
    rig.queue.on_tick(11)
    assert rig.answers["b"] == Refusal("queue_timeout")
    assert rig.finish_all() == ["a", "e"]


def test_a_waiter_is_placed_by_the_overlap_at_its_release():
    rig = QueueRig(2)
    rig.submit("a"), rig.submit("b"), rig.submit("c")
    rig.cache(1, prompt_of(201, "c"), 12)
    for name in "ab":
        rig.placer.ledger.release(rig.answers[name].booking, 0.0)
    rig.queue.release_waiters(0.0)
    assert (rig.answers["c"].decision.worker.id, rig.answers["c"].decision.cached_tokens) == (1, 192)


def test_a_flooding_tenant_neither_delays_nor_displaces_another():
    rig = QueueRig(router_queue_size=6)
    for number in range(20):
        rig.submit(f"flood {number}", number, tenant="flood")
    for number in range(2):
        rig.submit(f"calm {number}", 20 + number, tenant="calm")
    order = [name.split()[0] for name in rig.finish_all()]
    assert len(order) == 7
    assert order[:5].count("calm") == 2
