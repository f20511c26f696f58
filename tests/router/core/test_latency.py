"""The cost in seconds, its rivals, and what is learned, with no bus and no workers."""

import random

import msgspec
import numpy as np
import pytest

from kvroute_protocols.blocks import ID_BYTES, Run, Tier
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.messages import Load
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.load.deadlines import MEDIAN_REMAINING_TOKENS, WATCHED_REQUESTS
from kvroute_router.core.load.speeds import DEFAULT_IDLE_STEP_S, DEFAULT_PREFILL_TOKEN_S
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.latency import SHORTLIST
from kvroute_router.settings.placement import PlacementSettings

BLOCK = 500
CARD = WorkerCard(
    model=ModelCard(name="m", context_length=10**6),
    engine="mock",
    namespace="test",
    block_size=BLOCK,
    num_blocks=2000,
    transfer_address="somewhere:1",
)


def prompt_of(count, seed=0):
    ids = random.Random(seed).randbytes(count // BLOCK * ID_BYTES)
    return Prompt(model="m", num_tokens=count, chains={("m", BLOCK, ""): ids})


class Rig:
    def __init__(self, workers=2, **settings):
        self.placer = Placer(PlacementSettings(**settings), random.Random(0))
        self.table = self.placer.table
        self.workers = [self.placer.ledger.add_worker(number, CARD) for number in range(workers)]
        self.now = 0.0

    def cache(self, worker, tokens, tier=Tier.DEVICE):
        run = Run(b"", prompt_of(tokens).chains["m", BLOCK, ""], tier)
        self.placer.index.store(self.workers[worker].sync.slot, run)

    def book(self, worker, tokens, seed=1, **options):
        return self.placer.ledger.book(self.workers[worker], prompt_of(tokens, seed), 0, self.now, **options)

    def choose(self, tokens=12_000):
        return self.placer.choose(prompt_of(tokens), np.arange(len(self.workers)), self.now)

    def serve(self, worker, token_s, step_s, booking=None):
        booking = booking or self.book(worker, 20_000)
        self.now += 20_000 * token_s
        for _ in range(50):
            self.placer.ledger.on_tokens(booking, 1, self.now)
            self.now += step_s
        self.placer.ledger.release(booking, self.now)


def worked_example(**settings):
    rig = Rig(**settings)
    rig.cache(0, 8000)
    rig.book(0, 40_000)
    return rig


def rounded(terms):
    return {name: term.round(2).tolist() for name, term in terms.items()}


def test_the_cost_comes_out_as_worked_by_hand():
    decision = worked_example().choose()
    assert rounded(decision.terms) == {
        "wait": [1.0, 0.0],
        "prefill": [0.1, 0.3],
        "eviction": [0.06, 0.0],
        "second copy": [0.0, 12.0],
        "decode": [12.04, 10.41],
        "late first token": [0.0, 0.0],
        "others' pace": [0.47, 0.0],
    }
    assert (decision.costs.round(2).tolist(), decision.worker.id) == ([13.66, 22.71], 0)
    assert decision.predicted_ttft_s == pytest.approx(1.117, abs=0.001)


@pytest.mark.parametrize(
    ("policy", "costs"),
    [("affinity", [2 / 3 + 0.04 + 0.25, 2]), ("lmetric", [88_000, 12_000]), ("least-loaded", [1, 0])],
)
def test_the_rivals_costs_come_out_as_worked_by_hand(policy, costs):
    assert worked_example(policy=policy).choose().costs.tolist() == pytest.approx(costs)


def test_a_target_can_outweigh_a_hit_and_can_be_turned_off():
    rig = worked_example(target_ttft_ms=100, target_tpot_ms=None)
    assert rounded(rig.choose().terms)["late first token"] == [8.0, 1.6]
    rig.book(0, 40_000, seed=2)
    assert rig.choose().worker.id == 1
    terms = worked_example(target_ttft_ms=None, target_tpot_ms=None).choose().terms
    assert list(terms) == ["wait", "prefill", "eviction", "second copy", "decode"]


def test_a_prompt_that_would_overfill_a_pool_waits_for_room():
    rig = Rig()
    rig.placer.ledger.on_tokens(rig.book(0, 900_000, own=False), 0, 0.0)
    assert rounded(rig.choose(100_000).terms)["wait"] == [0, 0]
    assert rounded(rig.choose(200_000).terms)["wait"] == [4.6, 0]


def test_the_overlap_weight_scales_what_the_cache_is_worth():
    plain, doubled = (worked_example(overlap_score_weight=weight).choose().terms for weight in (1, 2))
    assert doubled["second copy"].tolist() == (2 * plain["second copy"]).tolist()
    assert doubled["decode"].tolist() == plain["decode"].tolist()
    assert worked_example(overlap_score_weight=0).choose().worker.id == 1


def test_a_host_hit_costs_between_a_device_hit_and_a_miss():
    rig = Rig(3)
    rig.cache(0, 8000)
    rig.cache(1, 8000, Tier.HOST)
    assert rounded(rig.choose().terms)["prefill"] == [0.1, 0.15, 0.3]


@pytest.mark.parametrize("load", [Load(running=3), Load(waiting=1), Load(running=1, active_blocks=500), None])
def test_outside_load_and_replicas_bookings_count(load):
    rig = Rig()
    if load is None:
        rig.book(0, 1000, own=False)
    else:
        rig.placer.ledger.on_outside_load(rig.workers[0], load, rig.now)
    first, second = rig.choose().costs
    assert first > second


def test_a_worker_whose_seats_are_taken_makes_a_request_wait_for_one():
    rig = Rig()
    rig.table.set_card(rig.workers[0], msgspec.structs.replace(CARD, max_num_seqs=2))
    waits = []
    for seed in range(3):
        rig.placer.ledger.on_tokens(rig.book(0, 1, seed), 1, 0.0)
        waits.append(rig.choose().terms["wait"].tolist())
    reply_s = 330 * DEFAULT_IDLE_STEP_S
    assert np.array(waits) == pytest.approx(np.array([[0, 0], [reply_s / 2, 0], [reply_s, 0]]), rel=0.02)


def test_new_prompts_on_an_idle_fleet_fill_the_pools_evenly():
    rig = Rig(3)
    for seed in range(30):
        worker = rig.placer.choose(prompt_of(200_000, seed), np.arange(3), 0.0).worker
        rig.placer.ledger.release(rig.book(worker.row, 200_000, seed), rig.now)
    assert rig.table.last_booking.min() == 28
    assert rig.table.turnover.mean() == pytest.approx(1 - np.exp(-2), rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_the_risk_to_running_requests_agrees_with_asking_each_of_them(seed):
    rng, rig, live = random.Random(seed), Rig(3), []
    booked = [[], [], []]
    for number in range(400):
        rig.now += rng.random() / 50
        row = rng.randrange(3)
        live.append(rig.book(row, 500, number))
        booked[row].append(live[-1])
        for booking in (live[-1], rng.choice(live)):
            rig.placer.ledger.on_tokens(booking, rng.randrange(1, 30), rig.now)
        if rng.random() < 0.4:
            rig.placer.ledger.release(live.pop(rng.randrange(len(live))), rig.now)

    def misses(row, resume_at_s, step_s):
        watched = [each for each in booked[row][-WATCHED_REQUESTS:] if not each.released]
        late_s = [resume_at_s - each.first_token_at_s - 0.05 * (each.output_tokens - 1) for each in watched]
        catch_up = [late / (0.05 - step_s) for late in late_s if late > 0]
        return sum(tokens / (tokens + MEDIAN_REMAINING_TOKENS) for tokens in catch_up)

    resume_at_s, step_s = np.array([[rig.now] * 3, [rig.now + 1] * 3]), np.array([[0.02] * 3, [0.03] * 3])
    expected = [misses(row, rig.now + 1, 0.03) - misses(row, rig.now, 0.02) for row in range(3)]
    assert rig.placer.ledger.deadlines.added_misses(np.arange(3), resume_at_s, step_s) == pytest.approx(
        expected
    )


def test_in_a_large_fleet_a_worker_whose_risk_was_not_worked_out_cannot_win():
    rig = Rig(2 * SHORTLIST)
    for row in range(2 * SHORTLIST):
        rig.placer.ledger.on_tokens(rig.book(row, 500 * (200 - row), row + 1), 1, 0.0)
    decision = rig.choose()
    assert decision.worker.id == 2 * SHORTLIST - 1
    assert decision.terms["others' pace"].min() > 0


def test_equal_workers_stay_equal_despite_noise_and_a_half_speed_one_is_found():
    rng, rig = random.Random(0), Rig(4)
    for _ in range(20):
        for row, slowness in enumerate((1, 1, 1, 2)):
            rig.serve(row, 2e-5 * slowness * rng.uniform(0.8, 1.2), 0.002 * slowness * rng.uniform(0.8, 1.2))
    for column, true_s in ((rig.table.prefill_token_s, 2e-5), (rig.table.idle_step_s, 0.002 / 1.084)):
        assert column[:3].max() == column[:3].min() == pytest.approx(true_s, rel=0.15)
        assert column[3] == pytest.approx(2 * true_s, rel=0.15)


def test_a_newcomer_starts_at_its_own_models_speed_and_a_slow_worker_is_tried_again():
    rig = Rig()
    for row in (0, 1) * 5:
        rig.serve(row, 1e-4 * (1 + 9 * row), 0.01)
    other = msgspec.structs.replace(CARD, model=ModelCard(name="other", context_length=1))
    rig.placer.ledger.add_worker(2, CARD), rig.placer.ledger.add_worker(3, other)
    fast, slow, newcomer, stranger = rig.table.prefill_token_s
    assert (
        newcomer in (fast, slow)
        and DEFAULT_PREFILL_TOKEN_S < fast < slow / 5
        and stranger == DEFAULT_PREFILL_TOKEN_S
    )
    for _ in range(200):
        rig.serve(0, 1e-4, 0.01)
    assert rig.table.prefill_token_s[1] == rig.table.prefill_token_s[0]


def test_a_tiny_prompt_does_not_make_a_worker_look_slow():
    rig = Rig()
    for _ in range(20):
        probe = rig.book(0, 8)
        rig.now += 0.2
        rig.placer.ledger.on_tokens(probe, 1, rig.now)
        rig.placer.ledger.release(probe, rig.now)
        rig.serve(1, 2e-5, 0.001)
    assert rig.table.prefill_token_s.tolist() == pytest.approx([2e-5] * 2, rel=0.1)


@pytest.mark.parametrize("ticks_first", [False, True])
def test_a_stall_of_the_router_does_not_make_a_worker_look_slow(ticks_first):
    rig = Rig(1)
    ledger = rig.placer.ledger

    def prefill(stall_s):
        booking = rig.book(0, 20_000)
        for _ in range(4):
            ledger.speeds.on_tick(rig.now)
            rig.now += 0.1
        rig.now += stall_s
        if ticks_first:
            ledger.speeds.on_tick(rig.now)
        ledger.on_tokens(booking, 1, rig.now)
        ledger.release(booking, rig.now)

    for stall_s in (7, 7, 0, 0, 0):
        prefill(stall_s)
    assert rig.table.prefill_token_s[0] == pytest.approx(2e-5, rel=0.1)


@pytest.mark.parametrize("phase", range(8))
def test_a_worker_that_prefills_in_most_steps_is_timed_in_the_others(phase):
    rig = Rig(1)
    ledger, reply = rig.placer.ledger, rig.book(0, 64)
    ledger.on_tokens(reply, 1, rig.now)
    for step in range(40):
        prefill = rig.book(0, 64, step + 1) if step % 8 != phase else None
        rig.now += 0.1 if prefill is None else 0.4
        ledger.on_tokens(reply, 1, rig.now)
        if prefill is not None:
            ledger.release(prefill, rig.now)
    assert rig.table.idle_step_s[0] == pytest.approx(0.1, rel=0.05)


def test_one_long_wait_does_not_make_a_worker_look_slow():
    rig = Rig(1)
    for token_s in [2e-5] * 30 + [1e-3] + [2e-5] * 2:
        rig.serve(0, token_s, 0.001)
    assert rig.table.prefill_token_s[0] < 2.5e-5


@pytest.mark.parametrize("whose", ["replica", "not streamed"])
def test_nothing_is_learned_from_tokens_that_were_not_seen_being_made(whose):
    rig = Rig(1)
    booking = rig.book(0, 20_000, own=whose != "replica")
    if whose == "not streamed":
        rig.placer.ledger.expect_no_tokens(booking, rig.now)
    rig.serve(0, 1.0, 1.0, booking)
    assert (rig.table.prefill_token_s[0], rig.table.idle_step_s[0]) == (
        DEFAULT_PREFILL_TOKEN_S,
        DEFAULT_IDLE_STEP_S,
    )


def test_both_speeds_are_learned_from_replies_that_come_all_at_once():
    rng, rig = random.Random(0), Rig(2)
    ledger = rig.placer.ledger
    for number in range(600):
        row, tokens, output = number % 2, rng.choice((2000, 20_000)), rng.choice((5, 300))
        ledger.expect_no_tokens(booking := rig.book(row, tokens), rig.now)
        rig.now += (1 + 2 * row) * (tokens // 2 * 2e-4 + output * 0.02)
        ledger.on_finished(booking, tokens // 2, output, rig.now)
        ledger.release(booking, rig.now)
    assert rig.table.prefill_token_s.tolist() == pytest.approx([2e-4, 6e-4], rel=0.15)
    assert rig.table.idle_step_s.tolist() == pytest.approx([0.02, 0.06], rel=0.15)


def test_the_prefill_of_a_reply_that_is_not_streamed_ends_when_predicted():
    rig = Rig(1)
    rig.placer.ledger.expect_no_tokens(booking := rig.book(0, 40_000), rig.now)
    for rig.now, wait_s in ((0.75, 0.25), (60.0, 0.0)):
        decision = rig.choose()
        assert (decision.terms["wait"][0], decision.candidates.requests[0]) == (pytest.approx(wait_s), 1)
    rig.placer.ledger.release(booking, rig.now)
    assert rig.table.prefill_tokens[0] == rig.table.prefilling_requests[0] == 0


@pytest.mark.parametrize(
    ("held", "changes", "cached"), [(8000, {}, 8000), (8000, {"kv_layout": "other"}, 0), (500, {}, 0)]
)
def test_a_peers_prefix_is_fetched_if_it_fits_and_saves_enough(held, changes, cached):
    rig = Rig(router_peer_pull=True)
    rig.cache(0, held)
    rig.book(0, 400_000)
    rig.table.set_card(rig.workers[1], msgspec.structs.replace(CARD, **changes))
    decision = rig.choose()
    assert (decision.worker.id, decision.cached_tokens) == (1, cached)
    assert decision.pull_from is (rig.workers[0] if cached else None)
    assert decision.terms["prefill"][1] == pytest.approx(0.15 if cached else 0.3)
