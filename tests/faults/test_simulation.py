from collections import Counter

import pytest

from kvroute_router.core.index.sync import IndexSync
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.fleet.dispatch import Dispatch
from kvroute_router.pipeline.forward.doubts import Doubts
from kvroute_router.pipeline.forward.legs import Legs
from kvroute_router.pipeline.resume.restart import Restart
from tests.faults import engines, splits
from tests.faults.simulation import simulate


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_every_reply_is_right_or_an_explicit_error_and_the_fleet_converges(first_seed):
    totals = Counter()
    for seed in range(first_seed, first_seed + 50):
        try:
            totals += simulate(seed)
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.faults.simulation {seed}")
            raise
    assert totals["served"] > 5 * totals["explicit error"]
    assert totals["migrations"] and totals["retries"] and totals["disconnected"]


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(8)] == [simulate(seed) for seed in range(8)]


def release_only_what_began(placer, booking, now, seq=0, release=Ledger.release):
    if booking.first_token_at_s is not None:
        release(placer, booking, now, seq)


def ignore_differences(sync, resync=IndexSync.resync):
    if not sync.batches_applied:
        resync(sync)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (IndexSync, "resync", ignore_differences),
        (Ledger, "release", release_only_what_began),
        (Dispatch, "_fail_all", lambda dispatch, member, why: None),
    ],
)
def test_breaking_the_repair_or_the_release_is_noticed(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises((AssertionError, TimeoutError)):
        for seed in range(50):
            simulate(seed)


def test_every_reply_of_an_outside_engine_is_whole():
    totals = sum(map(engines.simulate, range(40)), Counter())
    assert totals["served"] > 5 * totals["explicit error"]
    assert totals["ids"] and totals["restart"] and totals["text"] and totals["disconnected"]


def test_a_splice_that_repeats_text_is_caught(monkeypatch):
    monkeypatch.setattr(Restart, "_keep_what_is_new", lambda splice, part: splice._repeated.clear() or True)
    with pytest.raises(AssertionError):
        list(map(engines.simulate, range(40)))


def test_no_split_request_has_wrong_text():
    # In the last, requests that have ended are still among those that an engine reports as running.
    totals = sum(map(splits.simulate, [*range(20), 1012]), Counter())
    assert totals["split"] > 2 * totals["fell back"] > 0 and totals["moved"] and totals["late reads"]


@pytest.mark.parametrize(("owner", "name"), [(Legs, "_check_deadline"), (Doubts, "salt_for")])
def test_a_read_after_the_end_of_a_lease_is_caught(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(AssertionError, match="The text is wrong"):
        list(map(splits.simulate, range(100)))
