"""What is particular to vLLM's cache events."""

import pickle
from collections.abc import Iterator
from hashlib import sha256

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.engines.events import EventFormat


class VllmEvents(EventFormat):
    """vLLM defined the format, so the base class reads its events as they are."""

    # vLLM dials a concrete address. With port 0 it listens on the node's own address alone, and says where.
    flags = (
        "--enable-prefix-caching --kv-events-config "
        '\'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:0",'
        '"replay_endpoint":"tcp://*:0"}\' and its private address in VLLM_HOST_IP'
    )
    host_chunks_remedy = (
        'Restart vLLM with "self_describing_kv_events":true in its kv_connector_extra_config.'
    )
    names_groups = True
    hybrid_remedy = (
        "A --prefix-cache-retention-interval above 0 makes vLLM keep them more often, in more memory."
    )

    def hash_pages(self, tokens: bytes, salt: str, page_size: int) -> Iterator[int]:
        # vLLM's default. Another --prefix-caching-hash-algo, or a PYTHONHASHSEED, gives other hashes.
        digest, ids = _sha256("vllm-none-hash"), unpack_tokens(tokens)
        for start in range(0, len(ids) - page_size + 1, page_size):
            extra_keys = (("cache_salt", salt),) if salt and not start else None
            digest = _sha256((digest, tuple(ids[start : start + page_size]), extra_keys))
            yield int.from_bytes(digest[-8:])


def _sha256(value: object) -> bytes:
    return sha256(pickle.dumps(value, protocol=5)).digest()
