"""A sidecar with more events, or more engines, than it can take."""

import asyncio
import contextlib
import errno
import resource
from functools import partial

import pytest
import zmq

from kvroute_worker.sidecar import feed
from kvroute_worker.sidecar.intake import Intake
from tests.support.fleet import tokens
from tests.support.waiting import eventually


@pytest.fixture
def crowd(monkeypatch):
    """An event that stands for other feeds: a turn waits until it is set, and the next is `wait_s` late.

    `live` is the socket of the live events.
    """
    crowd, wait_for_turn, open_socket = asyncio.Event(), Intake.wait_for_turn, Intake.open
    crowd.wait_s = 0.0

    async def after_the_crowd(intake):
        intake.clock_s += crowd.wait_s
        crowd.wait_s = 0.0
        await crowd.wait()
        return await wait_for_turn(intake)

    def note_live(intake, kind, *options):
        opened = open_socket(intake, kind, *options)
        if kind == zmq.SUB:
            crowd.live = opened
        return opened

    monkeypatch.setattr(Intake, "open", note_live)
    monkeypatch.setattr(Intake, "wait_for_turn", after_the_crowd)
    monkeypatch.setattr("kvroute_worker.sidecar.intake.TURN_S", 0)
    monkeypatch.setattr(feed, "MIN_SKIPPED_BYTES", 1000)
    monkeypatch.setattr(feed, "STAYS_BEHIND_S", 0.05)
    crowd.set()
    return crowd


def only_worker(site):
    (worker,) = site.router.status.workers()
    return worker


@pytest.mark.parametrize(("wait_s", "length", "blocks"), [(2, 1025, 68), (21, 65, 8), (21, 1025, 64)])
async def test_a_sidecar_that_is_behind_says_so_and_skips_an_old_and_large_backlog(
    site, crowd, wait_s, length, blocks
):
    (engine,) = await site.serve(replay=False)
    await engine.publishers[0].subscribed()
    engine.caches[0].serve(tokens(65, 0))
    await site.settled()
    crowd.clear()
    crowd.wait_s = wait_s
    engine.caches[0].serve(tokens(length, 1))
    await eventually(lambda: "is behind" in str(only_worker(site).index_reason))
    assert (only_worker(site).index, only_worker(site).indexed_blocks) == ("approximate", 4)
    assert "more sidecars" in only_worker(site).index_remedy and site.groups[0].event_lag_s > wait_s - 1
    crowd.set()
    await site.settled()
    assert only_worker(site).indexed_blocks == blocks
    if blocks == 64:
        await eventually(lambda: only_worker(site).index_reason == feed.SKIPPED)
        engine.caches[0].reset()
    await site.sees("exact")


@pytest.mark.parametrize(("length", "blocks", "reason"), [(65, 8, None), (1025, 64, feed.SKIPPED)])
async def test_a_long_replay_is_named_and_given_up_only_if_live_events_pile_up(
    site, crowd, monkeypatch, length, blocks, reason
):
    monkeypatch.setattr(feed, "REPLAY_TIMEOUT_S", 30)
    engine = await site.add_engine()
    engine.caches[0].serve(tokens(65, 0))
    crowd.clear()
    crowd.wait_s = 21
    await site.attach(engine)
    await eventually(
        lambda: "earlier events" in str([each.index_reason for each in site.router.status.workers()])
    )
    await engine.publishers[0].subscribed()
    await eventually(lambda: not crowd.wait_s)
    engine.caches[0].serve(tokens(length, 1))
    await eventually(lambda: crowd.live.get(zmq.EVENTS))
    crowd.set()
    await eventually(lambda: only_worker(site).index_reason == reason)
    await site.settled()
    assert only_worker(site).indexed_blocks == blocks


async def test_a_feed_that_gets_no_socket_says_why_and_tries_again(site, monkeypatch):
    def no_socket(*_):
        raise zmq.ZMQError(errno.EMFILE)

    monkeypatch.setattr(feed, "RETRY_S", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(Intake, "open", no_socket)
        await site.serve(state="approximate")
        await eventually(lambda: "Too many open files" in only_worker(site).index_reason)
    await site.sees("exact")


def test_a_process_can_have_more_sockets_than_zeromq_allows_by_default():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        intake = stack.enter_context(contextlib.closing(Intake()))
        assert len({stack.enter_context(intake.open(zmq.SUB)) for _ in range(1100)}) == 1100


async def test_among_many_engines_one_that_goes_on_publishing_is_still_found_unwell(site, monkeypatch):
    monkeypatch.setattr("kvroute_worker.sidecar.common.MAX_POLLS_PER_S", 10)
    (engine,) = await site.serve()
    [sidecar] = site.groups[0].sidecars

    def publishes_until(is_unwell):
        engine.caches[0].reset()
        return bool(sidecar.problem) == is_unwell

    for is_unwell in (True, False):
        engine.healthy = not is_unwell
        await eventually(partial(publishes_until, is_unwell))
