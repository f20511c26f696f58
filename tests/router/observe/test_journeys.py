"""What an explanation says of a request that is split, or that has lost its worker."""

from tests.router.observe.test_explanations import explained, in_virtual_fleet, record_of
from tests.support.fleet import read_all, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.waiting import eventually


@in_virtual_fleet
async def test_it_says_why_a_request_was_or_was_not_split(fleet):
    await fleet.add_router(min_remote_prefill_tokens=2048)
    await fleet.add_mock_workers(1, model="ordinary")
    network = MemoryNetwork()
    (prefill,) = await fleet.add_mock_workers(1, role="prefill", network=network)
    await fleet.add_mock_workers(1, role="decode", network=network)

    long = await explained(fleet, tokens(3000))
    assert (long["split"]["prefill_worker"], long["split"]["reason"]) == (prefill.id, "worth_it")
    assert long["split"]["in_place_ms"] > 0 < long["split"]["split_ms"]
    (note,) = [each for each in long["notes"] if each.startswith("It was split")]
    assert f"went to worker {prefill.id}" in note and "in place" in note

    short = await explained(fleet, tokens(3000) + tokens(100, seed=1))
    assert (short["split"]["prefill_worker"], short["split"]["reason"]) == (None, "short")
    assert any("not split" in each and "--min-remote-prefill-tokens" in each for each in short["notes"])

    ordinary = await explained(fleet, tokens(3000), model="ordinary")
    assert ordinary["split"] is None and "split" not in " ".join(ordinary["notes"])


@in_virtual_fleet
async def test_a_stream_whose_only_worker_has_died_is_waiting_and_not_running(fleet):
    router = await fleet.add_router()
    (worker,) = await fleet.add_mock_workers(1)
    generation = await fleet.start(tokens(100), max_tokens=2000)
    await generation.wait(0)
    await fleet.kill(worker)
    await eventually(lambda: not router.membership.members)
    record = await record_of(router, generation)
    assert (record["outcome"], record["worker"]) == ("waiting", None)
    assert record["why"].startswith(f"It had to leave worker {worker.id}") and "is waiting" in record["why"]

    (other,) = await fleet.add_mock_workers(1)
    await generation.wait(len(generation.tokens))
    record = await record_of(router, generation)
    assert (record["outcome"], record["worker"]) == ("running", other.id)
    await read_all(generation)
