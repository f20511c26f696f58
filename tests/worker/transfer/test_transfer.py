import asyncio
import random
import zlib

import pytest

from kvroute_protocols.messages import Cancel, Grant, Pull
from kvroute_worker.engines.mock import MockEngine, MockTiming
from kvroute_worker.transfer import messages
from kvroute_worker.transfer.network import TcpNetwork
from kvroute_worker.transfer.pull import SPEED_MEMORY_S
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import on_virtual_time
from tests.worker.rig import BLOCK, ids_of, prompt_of, reference, running_rig, until

PROMPT = prompt_of(10 * BLOCK + 1)
EXPECTED = reference(PROMPT, 4)
TICKET = b"t" * 16


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(messages, "MAX_PIECE_BLOCKS", 4)


async def warm_pair(rig, network, source_options=None, **options):
    source = await rig.add_worker(network=network, **(source_options or {}))
    destination = await rig.add_worker(network=network, **options)
    await rig.generate(source, PROMPT, 1)
    return source, destination


def grant(rig, source, ticket=TICKET, prompt=PROMPT, ttl_s=30):
    rig.send(source, Grant(ticket=ticket, ids=ids_of(prompt), ttl_s=ttl_s))


def pull(rig, source, destination, *, required=False, ticket=TICKET, prompt=PROMPT):
    where = Pull(address=source.card.transfer_address, ticket=ticket, required=required)
    return rig.generate(destination, prompt, pull=where)


async def test_blocks_cross_a_real_socket():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, TcpNetwork())
        assert source.card.transfer_address.startswith("127.0.0.1:")
        grant(rig, source)
        reply = await pull(rig, source, destination, required=True)
        assert (reply.cached_tokens, reply.tokens) == (40, EXPECTED)
        assert source.counters.sent_blocks == destination.counters.received_blocks == 10


@on_virtual_time
async def test_only_missing_blocks_move_and_either_side_may_keep_them_on_its_host():
    async with running_rig() as rig:
        small = {"num_blocks": 12, "num_host_blocks": 30}
        source, destination = await warm_pair(rig, MemoryNetwork(), small, **small)
        await rig.generate(destination, PROMPT[:13], 1)
        await rig.generate(destination, prompt_of(47, 100), 1)
        await rig.generate(source, prompt_of(27, 100), 1)
        grant(rig, source)
        reply = await pull(rig, source, destination, required=True)
        assert (reply.cached_tokens, reply.tokens) == (40, EXPECTED)
        assert (source.counters.sent_blocks, destination.counters.restored_blocks) == (7, 3)


@on_virtual_time
async def test_a_grant_holds_its_blocks_and_covers_no_others():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork(), {"num_blocks": 16})
        grant(rig, source, prompt=PROMPT[:20])
        for start in (100, 150):
            await rig.generate(source, prompt_of(39, start), 1)
        await rig.generate(source, prompt_of(9, 200), 1)
        reply = await pull(rig, source, destination, required=True)
        assert (reply.cached_tokens, reply.tokens) == (20, EXPECTED)


@on_virtual_time
async def test_a_late_grant_is_waited_for_and_works_once():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork())
        reply = pull(rig, source, destination, required=True)
        await asyncio.sleep(0.5)
        grant(rig, source)
        assert (await reply).cached_tokens == 40
        destination.clear_cache()
        grant(rig, source)
        assert (await pull(rig, source, destination, required=True)).end == "transfer"


def spoil_data(change):
    """Changes the bytes of the second piece."""
    pieces = iter([False, True])
    return lambda data: change(data) if len(data) == 16 and next(pieces, False) else data


FAULTS = {
    "no grant": (0, "ticket"),
    "expired": (0, "ticket"),
    "revoked": (0, "ticket"),
    "other prompt": (0, "other blocks"),
    "other layout": (0, "layout"),
    "evicted": (0, "no longer holds"),
    "source gone": (0, "nothing listens"),
    "engine error": (0, "closed early"),
    "flipped bit": (16, "checksum"),
    "cut": (16, "closed early"),
    "silent": (0, "too long"),
}


@pytest.mark.parametrize("required", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
@on_virtual_time
async def test_a_failed_transfer_falls_back_to_prefill_unless_required(fault, required):
    async with running_rig() as rig:
        network, engine = MemoryNetwork(), MockEngine(block_size=BLOCK, num_blocks=64, vocab_size=261)
        source, destination = await warm_pair(rig, network, {"engine": engine})
        if fault == "other prompt":
            await rig.generate(source, prompt_of(41, 100), 1)
            grant(rig, source, prompt=prompt_of(41, 100))
        elif fault != "no grant":
            grant(rig, source, ttl_s=0.05 if fault == "expired" else 30)
        await asyncio.sleep(0.1)
        match fault:
            case "revoked":
                grant(rig, source, prompt=[])
            case "other layout":
                engine.kv_layout = "int8"
            case "evicted":
                source.clear_cache()
            case "source gone":
                await source.close()
            case "engine error":
                engine.export_blocks = None
            case "flipped bit":
                network.faults = spoil_data(lambda data: bytes([data[0] ^ 1]) + data[1:])
            case "cut":
                network.faults = spoil_data(lambda data: None)
            case "silent":
                network.faults = lambda data: data if TICKET in data else b""
                engine.export_blocks = lambda *_: asyncio.sleep(5.5, b"")
        reply = await pull(rig, source, destination, required=required)
        cached_tokens, reason = FAULTS[fault]
        if required:
            assert (reply.end, reply.tokens) == ("transfer", [])
            assert reason in reply.outputs[0].failure.message
        else:
            assert (reply.cached_tokens, reply.tokens) == (cached_tokens, EXPECTED)
        assert destination.counters.failed_transfers == 1
        await until(lambda: not source.leaks(), 15)


@on_virtual_time
async def test_a_cancel_during_a_transfer_frees_both_sides():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork(), transfer_block_delay_s=0.1)
        grant(rig, source)
        reply = pull(rig, source, destination)
        await until(lambda: destination.counters.received_blocks)
        assert asyncio.get_running_loop().time() > 0.4
        rig.send(destination, Cancel(router=1, attempt=reply.request.attempt))
        await until(lambda: not destination.leaks(), 0.01)
        assert (reply.outputs, destination.counters.received_blocks) == ([], 4)


@on_virtual_time
async def test_a_draining_worker_waits_for_its_grants():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork())
        grant(rig, source)
        drain = asyncio.create_task(source.drain(20))
        await asyncio.sleep(2)
        assert (await pull(rig, source, destination, required=True)).cached_tokens == 40
        await asyncio.wait_for(drain, 0.1)


@on_virtual_time
async def test_a_required_transfer_waits_for_room():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork(), num_blocks=16)
        hog = rig.generate(destination, prompt_of(50, 100), 14)
        grant(rig, source)
        reply = await pull(rig, source, destination, required=True)
        assert (reply.cached_tokens, reply.tokens) == (40, EXPECTED)
        assert hog.tokens == reference(prompt_of(50, 100), 14)


@pytest.mark.parametrize("seed", range(10))
@on_virtual_time
async def test_crossing_transfers_under_memory_pressure_never_change_the_text(seed):
    rng = random.Random(seed)
    async with running_rig() as rig:
        network, replies = MemoryNetwork(), []
        workers = [
            await rig.add_worker(
                network=network, num_blocks=20, num_host_blocks=host, transfer_block_delay_s=0.002
            )
            for host in (0, 6, 40)
        ]
        for number in range(60):
            source, destination = rng.sample(workers, 2)
            prompt, ticket = prompt_of(rng.randrange(1, 50), rng.randrange(4)), b"%d" % number
            grant(rig, source, ticket, prompt, ttl_s=0.5)
            reply = pull(rig, source, destination, ticket=ticket, prompt=prompt)
            await asyncio.sleep(rng.expovariate(30))
            if rng.random() < 0.2:
                rig.send(destination, Cancel(router=1, attempt=reply.request.attempt))
            else:
                replies.append((reply, prompt))
        for reply, prompt in replies:
            assert (await reply).tokens == reference(prompt, 4)
        assert sum(worker.counters.received_blocks for worker in workers) > 10


class CountingNetwork(MemoryNetwork):
    """Refuses any connection beyond `most`."""

    def __init__(self, most=100):
        super().__init__()
        self.most, self.connections = most, 0

    async def connect(self, address):
        self.connections += 1
        if self.connections > self.most:
            raise ConnectionRefusedError("no more")
        return await super().connect(address)


@pytest.mark.parametrize(("most", "cached_tokens"), [(4, 40), (2, 0)])
@on_virtual_time
async def test_a_large_transfer_is_shared_among_streams_that_end_with_it(monkeypatch, most, cached_tokens):
    monkeypatch.setattr(messages, "LARGE_TRANSFER_BYTES", 40)
    # The last piece, of two blocks, is too small to share out.
    monkeypatch.setattr(messages, "BULK_BYTES", 3)
    monkeypatch.setattr(messages, "checksum", lambda data: asyncio.sleep(0, zlib.crc32(data)))
    async with running_rig() as rig:
        network, sizes = CountingNetwork(most), []
        network.faults = lambda data: sizes.append(len(data)) or data
        source, destination = await warm_pair(rig, network)
        grant(rig, source)
        reply = await pull(rig, source, destination)
        assert (reply.cached_tokens, reply.tokens) == (cached_tokens, EXPECTED)
        assert [size for size in sizes if size <= 8][:9] == ([4] * 8 + [8] if cached_tokens else [])
        await until(lambda: not source.leaks(), 6)


@on_virtual_time
async def test_between_busy_workers_many_pieces_pass_in_one_gap_between_steps(monkeypatch):
    monkeypatch.setattr(messages, "MAX_PIECE_BLOCKS", 1)
    async with running_rig() as rig:
        network, prompt = MemoryNetwork(), prompt_of(32 * BLOCK + 1)
        engines = [
            MockEngine(block_size=BLOCK, num_blocks=64, vocab_size=261, timing=MockTiming()) for _ in "12"
        ]
        source, destination = [await rig.add_worker(engine, network=network) for engine in engines]
        await rig.generate(source, prompt, 1)
        busy = [rig.generate(worker, [200], 60) for worker in (source, destination)]
        grant(rig, source, prompt=prompt)
        assert (await pull(rig, source, destination, prompt=prompt)).cached_tokens == 32 * BLOCK
        assert destination.counters.steps < 16
        await asyncio.gather(*busy)


@on_virtual_time
async def test_a_worker_reports_how_fast_it_fetched_for_a_while():
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork(), transfer_block_delay_s=0.01)
        reply = pull(rig, source, destination)
        # The wait for a late grant says nothing of the link.
        await asyncio.sleep(0.5)
        assert destination.load.copy_token_s == 0
        grant(rig, source)
        await reply
        assert destination.load.copy_token_s == pytest.approx(0.01 / BLOCK, rel=0.05)
        await asyncio.sleep(SPEED_MEMORY_S)
        assert destination.load.copy_token_s == 0


async def test_closing_a_connection_frees_the_thread_that_waits_on_it():
    network, accepted = TcpNetwork(), asyncio.Queue()
    address, stop = await network.listen(accepted.put_nowait)
    ours, theirs = await network.connect(address), await accepted.get()
    data, buffer = random.randbytes(3 << 20), memoryview(bytearray(3 << 20))
    await asyncio.gather(ours.send(data), theirs.receive_into(buffer))
    assert buffer == data
    waiting = asyncio.create_task(theirs.receive_into(buffer))
    await ours.send(b"too little")
    await until(lambda: buffer[:3] == b"too")
    theirs.close()
    with pytest.raises(EOFError):
        await asyncio.wait_for(waiting, 10)
    ours.close()
    stop()


@on_virtual_time
async def test_transfers_beyond_the_limit_wait_and_find_their_blocks_already_there(monkeypatch):
    monkeypatch.setattr(messages, "MAX_TRANSFERS", 2)
    async with running_rig() as rig:
        source, destination = await warm_pair(rig, MemoryNetwork(), transfer_block_delay_s=0.1)
        tickets = [bytes([number]) for number in range(6)]
        for ticket in tickets:
            grant(rig, source, ticket, ttl_s=1.5)
        replies = [pull(rig, source, destination, ticket=ticket, required=True) for ticket in tickets]
        assert [(await reply).tokens for reply in replies] == [EXPECTED] * 6
        assert source.counters.sent_blocks == 2 * 10
