"""Gives a trace's requests the chained block ids that real prompts would have."""

from hashlib import blake2b

from kvroute_harness.workload import TraceRequest
from kvroute_protocols.blocks import ID_BYTES


def block_ids(request: TraceRequest, block_size: int, number: int) -> bytes:
    """Return the ids of the full blocks. Those that the trace does not name are this request's own."""
    num_blocks = request.input_length // block_size
    names = [b"%d" % hash_id for hash_id in request.hash_ids[:num_blocks]]
    names += [b"request %d" % number] * (num_blocks - len(names))
    ids, parent = [], bytes(ID_BYTES)
    for name in names:
        parent = blake2b(parent + name, digest_size=ID_BYTES).digest()
        ids.append(parent)
    return b"".join(ids)
