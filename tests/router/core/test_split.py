"""Whether a request is split, what both legs book, and when it waits for a prefill worker."""

import asyncio
import random

import numpy as np
import pytest
from msgspec.structs import replace

from kvroute_protocols.blocks import Run
from kvroute_router.core.admission.line import Placed, Waiter
from kvroute_router.core.admission.queue import Queue
from kvroute_router.core.load.booking import SplitOptions
from kvroute_router.core.load.demand import Demand
from kvroute_router.core.load.handovers import BELIEVED_S
from kvroute_router.core.load.speeds import DEFAULT_PREFILL_TOKEN_S
from kvroute_router.core.placer import POLICIES, Placer
from kvroute_router.core.policy.decision import Refusal
from kvroute_router.settings.placement import BusyThresholds, PlacementSettings
from tests.router.core.test_latency import BLOCK, CARD, prompt_of
from tests.support.fleet import Fleet, read_all, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

PREFILL, DECODE = replace(CARD, role="prefill"), replace(CARD, role="decode")
SGLANG = replace(CARD, engine="sglang", engine_url="http://engine", kv_layout="mooncake")
SGLANG_PREFILL = replace(SGLANG, role="prefill")
DECODE_ONLY = replace(SGLANG, role="decode", cannot_prefill=True, prefix_caching=False)
ORDINARY = replace(SGLANG, kv_layout="")


def tokens_for(seconds):
    return round(seconds / DEFAULT_PREFILL_TOKEN_S)


class Rig:
    """Workers are known by their positions among the cards."""

    def __init__(self, *cards, **settings):
        self.placer = Placer(PlacementSettings(**settings), random.Random(0))
        self.ledger, self.table, self.queue = self.placer.ledger, self.placer.table, Queue(self.placer)
        self.workers = [self.ledger.add_worker(*each) for each in enumerate(cards or (PREFILL, DECODE))]
        is_prefill = np.array([each.card.role == "prefill" for each in self.workers])
        self.prefill_rows, self.rows = is_prefill.nonzero()[0], (~is_prefill).nonzero()[0]
        self.now = 0.0

    def prompt(self, tokens, seed=0, priority="normal", **options):
        split = SplitOptions(prefill_rows=lambda: self.prefill_rows, **{"min_tokens": 512} | options)
        return replace(prompt_of(tokens, seed), split=split, priority=priority)

    def choose(self, tokens, seed=0, **options):
        return self.placer.choose(self.prompt(tokens, seed, **options), self.rows, self.now)

    def verdict(self, tokens, seed=0, **options):
        """Return the reason, the worker that prefills, and the one that decodes."""
        decision = self.choose(tokens, seed, **options)
        return decision.split.reason, (decision.split.prefill or decision).worker.id, decision.worker.id

    def place(self, tokens, seed=0, **options):
        return self.placer.book(self.choose(tokens, seed, **options), self.now)

    def submit(self, tokens, seed=0, **options):
        """Return a list that will get the request's answer."""
        answers, prompt = [], self.prompt(tokens, seed, **options)
        waiter = Waiter(prompt=prompt, rows=lambda: self.rows, deliver=answers.append, arrived_at_s=self.now)
        self.queue.submit(waiter, self.now)
        return answers

    def cache(self, worker, tokens):
        run = Run(b"", prompt_of(tokens).chains["m", BLOCK, ""])
        self.placer.index.store(self.workers[worker].sync.slot, run)

    def load(self, worker, tokens, seed=99):
        return self.ledger.book(self.workers[worker], prompt_of(tokens, seed), 0, self.now)

    def backlog(self, worker):
        return [self.load(worker, tokens_for(1), seed) for seed in (97, 98, 99)]

    def end_all(self, bookings):
        for booking in bookings:
            self.end(booking)
        self.queue.release_waiters(self.now)

    def start_replies(self, worker, count):
        for seed in range(count):
            self.ledger.on_tokens(self.load(worker, 10, 100 + seed), 1, self.now)

    def end(self, booking, after_s=None):
        """Give a booking its only token, by default at the speed that the router assumes."""
        self.now += booking.prefill_tokens * DEFAULT_PREFILL_TOKEN_S + 0.015 if after_s is None else after_s
        self.ledger.on_tokens(booking, 1, self.now)
        self.ledger.release(booking, self.now)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("targets", [{}, {"target_ttft_ms": None, "target_tpot_ms": None}])
def test_an_idle_fleet_splits_a_new_prompt_and_not_its_short_follow_up(policy, targets):
    rig = Rig(policy=policy, **targets)
    assert rig.verdict(3000) == ("worth_it", 0, 1)
    rig.cache(0, 3000)
    rig.cache(1, 3000)
    assert rig.verdict(3200) == ("short", 1, 1)


@pytest.mark.parametrize("token_s", [1e-6, 1e-4, 6e-4, 7e-4, 1e-2])
def test_an_idle_fleet_of_any_speed_splits_a_new_prompt(token_s):
    rig = Rig(PREFILL, DECODE, DECODE)
    rig.table.prefill_token_s[:], rig.table.copy_token_s[:] = token_s, token_s / 20
    assert rig.verdict(3000)[:2] == ("worth_it", 0)


@pytest.mark.parametrize(("queue_s", "reason"), [(0.2, "worth_it"), (1.5, "prefill_queue")])
def test_a_short_queue_at_the_prefill_worker_is_accepted_and_a_long_one_is_not(queue_s, reason):
    rig = Rig()
    rig.load(0, tokens_for(queue_s))
    split = rig.choose(3000).split
    assert split.reason == reason and split.split_s > split.in_place_s


def test_a_prompt_waits_longer_for_a_prefill_worker_if_it_would_stall_replies():
    rig = Rig()
    rig.load(0, tokens_for(0.8))
    assert rig.verdict(20_000)[0] == "prefill_queue"
    rig.start_replies(1, 20)
    assert rig.verdict(20_000)[0] == "worth_it"


def test_a_turn_stays_where_its_history_is_unless_the_prefill_worker_has_it_too():
    rig = Rig()
    rig.cache(1, 60_000)
    assert rig.verdict(62_000) == ("cached_in_place", 1, 1)
    rig.cache(0, 60_000)
    assert rig.verdict(62_000) == ("worth_it", 0, 1)


def test_a_slow_link_or_a_slow_prefill_worker_is_named():
    rig = Rig()
    rig.table.copy_token_s[1] = 1e-3
    assert rig.verdict(3000)[0] == "slow_transfer"
    assert rig.verdict(3000, min_tokens=0)[0] == "required"
    rig.table.copy_token_s[1], rig.table.prefill_token_s[0] = 0, 1e-3
    assert rig.verdict(3000)[0] == "slow_prefill"


def test_slow_transfers_are_learned_from_first_tokens_and_tried_again_later():
    def transfer(seed, seconds):
        booking = rig.place(4000, seed)
        rig.end(booking.prefill_leg)
        rig.end(booking, seconds)

    rig = Rig()
    # A pair's first transfer includes its handshake.
    for seed, seconds in enumerate((5.0, 0.02, 3.0, 3.0, 3.0, 3.0, 3.0)):
        assert rig.verdict(4000, seed=50)[0] == "worth_it"
        transfer(seed, seconds)
    assert rig.verdict(4000, seed=50)[0] == "slow_transfer"
    rig.now += BELIEVED_S
    assert rig.verdict(4000, seed=50)[0] == "worth_it"


def test_a_wait_behind_the_decoders_own_prefill_is_not_taken_for_a_slow_transfer():
    rig = Rig()
    for seed in range(5):
        booking = rig.place(4000, seed)
        rig.end(booking.prefill_leg)
        rig.end(rig.load(1, tokens_for(3), seed + 10))
        rig.end(booking, 0.01)
    assert rig.ledger.handovers.token_s(1, rig.now) == 0


def test_a_sibling_follows_a_prefill_that_is_still_under_way():
    rig = Rig(PREFILL, DECODE, DECODE)
    first = rig.place(20_000)
    assert rig.verdict(20_100) == ("worth_it", 0, first.worker.id)
    rig.end(first.prefill_leg)
    rig.ledger.on_tokens(first, 1, rig.now)
    assert rig.verdict(20_100) == ("short", first.worker.id, first.worker.id)


def test_the_options_override_the_costs():
    rig = Rig()
    assert rig.verdict(3000, is_retry=True) == ("retry", 1, 1)
    unsplit = rig.choose(3000, obstacle="It has two prompts.", is_required=True).split
    assert (unsplit.prefill, unsplit.message) == (None, "It cannot be split. It has two prompts.")
    rig.load(0, tokens_for(20))
    assert rig.verdict(10, is_required=True, is_retry=True) == ("required", 0, 1)


@pytest.mark.parametrize(
    "card",
    [
        replace(PREFILL, kv_layout="other"),
        replace(PREFILL, transfer_address=""),
        replace(PREFILL, num_blocks=2),
    ],
)
def test_a_prefill_worker_that_cannot_hand_the_prompt_over_is_as_none(card):
    rig = Rig(card, DECODE)
    assert rig.verdict(3000) == rig.verdict(3000, min_tokens=0) == ("no_prefill_worker", 1, 1)
    assert rig.choose(3000, is_required=True) == Refusal("no_prefill_workers")


def test_each_prefill_worker_is_paired_with_a_decoder_of_its_own_kind():
    rig = Rig(PREFILL, replace(PREFILL, kv_layout="new"), replace(DECODE, kv_layout="new"), DECODE)
    bookings = [rig.place(3000, seed) for seed in range(4)]
    assert {(each.prefill_leg.worker.id, each.worker.id) for each in bookings} == {(0, 3), (1, 2)}


def test_a_worker_that_cannot_prefill_gets_only_splits():
    rig = Rig(SGLANG_PREFILL, DECODE_ONLY)
    rig.load(0, tokens_for(20))
    assert rig.verdict(10) == rig.verdict(3000, is_retry=True) == ("decode_only", 0, 1)
    assert rig.choose(3000, obstacle="It has two prompts.") == Refusal("no_prefill_workers")
    assert Rig(DECODE_ONLY).choose(10) == Refusal("no_prefill_workers")


def test_beside_ordinary_engines_the_choice_is_between_the_two_kinds():
    rig = Rig(SGLANG_PREFILL, DECODE_ONLY, ORDINARY)
    assert (rig.verdict(3000), rig.verdict(100)) == (("worth_it", 0, 1), ("short", 2, 2))
    assert rig.verdict(3000, obstacle="It has two prompts.") == ("unsplittable", 2, 2)
    queued = rig.load(0, tokens_for(3))
    assert rig.verdict(3000) == ("prefill_queue", 2, 2)
    rig.end(queued)
    rig.load(2, tokens_for(3))
    assert rig.verdict(100) == ("decode_only", 0, 1)


def test_an_idle_worker_that_cannot_take_the_request_does_not_hide_that_the_others_are_busy():
    rig = Rig(SGLANG_PREFILL, DECODE_ONLY, ORDINARY)
    queued = rig.backlog(2)
    prompt, thresholds = rig.prompt(3000, obstacle="No."), BusyThresholds(active_prefill_tokens_threshold=1)
    assert rig.placer.choose(prompt, rig.rows, 0.0, thresholds) == Refusal("busy")
    answers = rig.submit(3000, obstacle="No.")
    assert not answers
    rig.end_all(queued)
    assert answers[0].booking.worker.id == 2


def test_the_prefill_is_booked_on_one_worker_and_the_room_on_both():
    rig = Rig()
    booking, table = rig.place(70_000), rig.table
    assert (table.prefill_tokens.tolist(), table.long_prefills.tolist()) == ([70_000, 0], [1, 0])
    assert (table.requests.tolist(), table.prompt_blocks.tolist()) == ([1, 1], [140, 140])
    rig.ledger.release(booking, 1.0)
    for column in (table.requests, table.prefill_tokens, table.prefilling_requests, table.long_prefills):
        assert not column.any()
    assert not rig.ledger.awaited.match(booking.ids)


def test_an_unstreamed_split_is_not_taken_for_started_before_its_prefill_can_be_done():
    rig = Rig()
    booking = rig.place(tokens_for(1))
    rig.ledger.expect_no_tokens(booking, 0.0)
    rig.ledger.end_unseen_prefills(0.9)
    assert booking.first_token_at_s is None
    rig.ledger.end_unseen_prefills(1.1)
    assert booking.first_token_at_s is not None


@pytest.mark.parametrize(
    ("cards", "options"),
    [
        ((SGLANG_PREFILL, DECODE_ONLY), {}),
        ((PREFILL, DECODE), {"is_required": True}),
        ((PREFILL, DECODE), {"priority": "batch"}),
    ],
)
def test_the_line_for_a_backlogged_prefill_worker_is_in_the_router(cards, options):
    rig = Rig(*cards)
    queued = rig.backlog(0)
    answers = [rig.submit(8000, seed, **options) for seed in range(3)]
    assert answers == [[], [], []]
    rig.end_all(queued)
    assert [len(each) for each in answers] == [1, 0, 0]
    assert answers[0][0].booking.prefill_leg.worker.id == 0


def test_a_request_that_can_be_served_in_place_does_not_wait_for_a_prefill_worker():
    rig = Rig()
    rig.load(0, tokens_for(3))
    [placed] = rig.submit(8000)
    assert isinstance(placed, Placed) and placed.booking.prefill_tokens == 8000


@pytest.mark.parametrize("seed", range(40))
def test_in_any_mix_of_workers_a_request_is_served_in_a_possible_way_if_there_is_one(seed):
    rng = random.Random(seed)
    kinds = [SGLANG_PREFILL, DECODE_ONLY, ORDINARY, replace(SGLANG, role="decode")]
    kinds += [replace(card, engine_version="next") for card in kinds]
    rig = Rig(*rng.choices(kinds, k=rng.randrange(1, 6)), ORDINARY if seed % 2 else DECODE_ONLY)
    prefillers, decoders = ([rig.workers[row] for row in rows] for rows in (rig.prefill_rows, rig.rows))
    pairs = {
        (prefill, decode)
        for prefill in prefillers
        for decode in decoders
        if decode.card.kv_layout and decode.card.engine_version == prefill.card.engine_version
    }
    alone = {(worker, worker) for worker in decoders if not worker.card.cannot_prefill}
    waiting, running = [], []
    for number in range(200):
        if number < 30:
            options = rng.choice([{}, {"is_required": True}, {"is_retry": True}, {"obstacle": "No."}])
            ways = alone if "obstacle" in options else pairs if "is_required" in options else alone | pairs
            size, priority = rng.choice([100, 4000, 60_000]), rng.choice(["normal", "normal", "batch"])
            waiting.append((rig.submit(size, rng.randrange(9), priority=priority, **options), ways))
        if running and (number >= 30 or rng.random() < 0.3):
            booking = running.pop(0)
            rig.end_all(filter(None, (booking.prefill_leg, booking)))
        rig.now += 0.1
        rig.queue.on_tick(rig.now)
        for [answer], ways in [each for each in waiting if each[0]]:
            if ways:
                running.append(booking := answer.booking)
                assert ((booking.prefill_leg or booking).worker, booking.worker) in ways
            else:
                assert answer == Refusal("no_prefill_workers")
        waiting = [each for each in waiting if not each[0]]
    assert not (waiting or rig.table.requests.any() or rig.table.prefill_tokens.any())


def needed_after(cards, prompts_per_s):
    """Return the need after 90 s of prompts that take 0.25 s each."""
    rig, seeds = Rig(*cards), iter(range(10**6))
    demand = Demand(rig.table, 50.0)
    for second in range(90):
        rig.now = float(second)
        demand.sample(rig.workers, [], rig.now)
        for booking in [rig.place(tokens_for(0.25), next(seeds)) for _ in range(prompts_per_s)]:
            for leg in filter(None, (booking.prefill_leg, booking)):
                leg.own = False
                rig.end(leg, 0.0)
    return demand.needed


def test_the_need_for_prefill_workers_follows_the_traffic_even_where_they_are_too_few():
    enough, too_few = (needed_after([PREFILL] * count + [DECODE] * 4, 8) for count in (4, 1))
    assert [enough.prefill_workers, too_few.prefill_workers] == pytest.approx([8 * 0.25 / 0.85] * 2, rel=0.07)
    assert needed_after([DECODE], 1).prefill_workers is None


@on_virtual_time
async def test_another_router_books_a_splits_prefill_only_on_the_prefill_worker():
    async with Fleet() as fleet:
        first, second = [await fleet.add_router() for _ in range(2)]
        network = MemoryNetwork()
        roles = [await fleet.add_mock_workers(role=role, network=network) for role in ("prefill", "decode")]
        await asyncio.sleep(1)
        stream = await fleet.start(tokens(8000), 5, router=first)
        await eventually(lambda: sum(each.active_requests for each in second.status.workers()) == 2)
        booked = {each.id: each.active_prefill_tokens for each in second.status.workers()}
        assert [booked[worker.id] for [worker] in roles] == [8000, 0]
        await read_all(stream)
