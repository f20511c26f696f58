"""The numbers behind a worker's metrics."""

from collections import Counter

import msgspec


class Counters(msgspec.Struct, kw_only=True):
    """What a worker has done since it started, and how many blocks it caches and pins now."""

    # Attempts by how they ended: "stop", "length", "cancelled", or the kind of their failure.
    outcomes: Counter[str] = msgspec.field(default_factory=Counter)
    output_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    cached_blocks: int = 0
    pinned_blocks: int = 0
    evicted_blocks: int = 0
    offloaded_blocks: int = 0
    restored_blocks: int = 0
    sent_blocks: int = 0
    received_blocks: int = 0
    failed_transfers: int = 0
    refused_messages: int = 0
