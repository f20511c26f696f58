"""Telling conversations from their prefixes, the working set, and what is learned about pauses."""

import random
from hashlib import blake2b

import pytest
from msgspec.structs import replace

from kvroute_protocols.blocks import ID_BYTES, split_ids
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_router.core.load import sessions
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.load.pauses import Pauses
from kvroute_router.core.placer import Placer
from kvroute_router.settings.placement import PlacementSettings
from tests.support.fleet import check_working_set

BLOCK = 100_000
SYSTEM = "s" * 20


def prompt_of(text):
    """A letter is a block."""
    ids = b"".join(
        blake2b(text[: end + 1].encode(), digest_size=ID_BYTES).digest() for end in range(len(text))
    )
    return Prompt(model="m", num_tokens=len(text) * BLOCK + 1, chains={("m", BLOCK, ""): ids})


def ledger_of(workers=1, num_blocks=1000):
    ledger = Placer(PlacementSettings(), random.Random(0)).ledger
    model = ModelCard(name="m", context_length=10**9)
    card = WorkerCard(model=model, engine="mock", namespace="test", block_size=BLOCK, num_blocks=num_blocks)
    return ledger, [ledger.add_worker(number, card) for number in range(workers)]


@pytest.mark.parametrize(
    ("earlier", "later", "continues"),
    [
        (["abc"], "abcd", 0),
        (["abc"], "abc", 0),
        (["abc"], "ab", None),
        (["abc"], "xbcd", None),
        # A chat template may rewrite the end of the last turn.
        (["abcdef"], "abcdxyz", 0),
        (["abcdef"], "abxyzuvw", None),
        ([SYSTEM + "ab"], SYSTEM + "xy", None),
        ([SYSTEM + "ab", SYSTEM + "xy"], SYSTEM + "uvw", None),
        ([SYSTEM + "ab", SYSTEM + "xy"], SYSTEM + "xyz", 1),
        # A fork leaves the conversation that it came from in place.
        (["abcdef", "abc"], "abcx", 1),
        (["abcdef", "abc"], "abcdefg", 0),
    ],
)
def test_a_prompt_continues_the_conversation_that_it_starts_with(earlier, later, continues):
    ledger, [worker] = ledger_of()
    known = [ledger.book(worker, prompt_of(text), 0, 0.0).session for text in earlier]
    assert len(set(known)) == len(earlier)
    assert ledger.sessions.open(prompt_of(later), 1.0) is (None if continues is None else known[continues])


@pytest.mark.parametrize("seed", range(10))
def test_the_working_set_agrees_with_counting_distinct_blocks_and_memory_stays_bounded(seed, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_REMEMBERED", 5)
    rng, (ledger, workers), texts, running = random.Random(seed), ledger_of(2, 60), [""], []
    for step in range(300):
        base = rng.choice([*texts[-6:], "", SYSTEM])
        texts.append(
            base[: len(base) - rng.choice((0, 0, 2))][:40] + "".join(rng.choices("ab", k=rng.randint(1, 4)))
        )
        running.append(ledger.book(rng.choice(workers), prompt_of(texts[-1]), 0, step))
        ledger.on_tokens(running[-1], rng.randrange(3), step)
        while len(running) > rng.randrange(4):
            ledger.release(running.pop(rng.randrange(len(running))), step)
        if rng.random() < 0.02:
            ledger.remove_worker(gone := workers.pop(0))
            workers.append(ledger.add_worker(gone.id, gone.card))
        check_working_set(ledger)
        admitted = sum(map(len, ledger.sessions.admitted.values()))
        assert len(ledger.sessions._by_path) <= admitted + len(running) + 5
    for booking in running:
        ledger.release(booking, 300)
    ledger.sessions.expire(10**6)
    assert not ledger.table.working_blocks.any() and not ledger.sessions.working_set.num_entries


@pytest.mark.parametrize(
    ("pause_s", "returning", "hold_s"),
    [
        (lambda rng: rng.uniform(1, 5), 0.9, 5.5),
        (lambda rng: 5, 0.05, 0),
        (lambda rng: 70, 1, 0),
        # It would gain a little, but so few return.
        (lambda rng: 0.1, 0.02, 0),
        # A few long pauses are not worth waiting for.
        (lambda rng: 2 if rng.random() < 0.97 else rng.uniform(2, 59), 0.8, 2.2),
    ],
)
def test_room_is_held_for_as_long_as_that_beats_computing_again(pause_s, returning, hold_s):
    rng, pauses, due = random.Random(0), Pauses(), []
    for now in range(600):
        if rng.random() < returning:
            due.append((pauses.begin(now, refill_s=60), pause_s(rng)))
        else:
            pauses.begin(now, refill_s=60)
        for pause, length_s in due:
            if pause.since_s + length_s <= now:
                pause.length_s = length_s
    assert pauses.hold_s == pytest.approx(hold_s, rel=0.3)


@pytest.mark.parametrize("seed", range(10))
def test_workers_with_different_block_sizes_share_the_conversations(seed):
    rng, (ledger, [fine]) = random.Random(seed), ledger_of()
    coarse = ledger.add_worker(1, replace(fine.card, block_size=2 * BLOCK))
    for step in range(100):
        text = "ssss" + "".join(rng.choices("ab", k=rng.randint(1, 4)))
        prompt = prompt_of(text)
        pairs = prompt_of(text.upper()).chains["m", BLOCK, ""]
        prompt.chains["m", 2 * BLOCK, ""] = b"".join(split_ids(pairs)[1::2])
        ledger.release(ledger.book(rng.choice((fine, coarse)), prompt, 0, step), step)
        check_working_set(ledger)
    assert not ledger.table.requests.any()
