"""A KV transfer between two workers, over a link that damages what either side writes."""

import asyncio
import struct

import msgspec

from kvroute_protocols.messages import Grant, Pull
from kvroute_worker.transfer.messages import TRANSFER_TIMEOUT_S
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import run_virtual
from tests.worker.rig import BLOCK, ids_of, prompt_of, reference, running_rig

_PREFIX = struct.Struct("<BI")
_PROMPT = prompt_of(6 * BLOCK + 1)
_TICKET = b"t" * 16


def run(mutator):
    run_virtual(_transfer(mutator))


async def _transfer(mutator):
    async with running_rig() as rig:
        options = {"network": (network := MemoryNetwork()), "num_blocks": 16, "heartbeat_interval_s": 60}
        source, destination = [await rig.add_worker(**options) for _ in range(2)]
        rig.generate(source, _PROMPT, 1)
        await asyncio.sleep(1)
        network.faults = lambda data: _damage(data, mutator)
        rig.send(source, Grant(ticket=_TICKET, ids=ids_of(_PROMPT), ttl_s=1))
        pull = Pull(address=source.card.transfer_address, ticket=_TICKET)
        reply = rig.generate(destination, _PROMPT, 2, pull=pull)
        await asyncio.sleep(TRANSFER_TIMEOUT_S - 2)
        # A wrong block would change the text. The rig checks that nothing is still held.
        assert reply.tokens == reference(_PROMPT, 2)


def _damage(data, mutator):
    is_message = len(data) > _PREFIX.size and _PREFIX.unpack_from(data) == (1, len(data) - _PREFIX.size)
    if not is_message or mutator.rng.random() < 0.3:
        return mutator.sometimes(0.4, data)
    # With the fields that have their defaults, so that these are damaged too.
    fields = {"streams": 1, "stream": 0, "error": ""} | msgspec.msgpack.decode(data[_PREFIX.size :])
    payload = mutator.sometimes(0.5, msgspec.msgpack.encode(fields), msgspec.msgpack)
    return _PREFIX.pack(1, len(payload)) + payload
