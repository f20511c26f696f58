"""Host memory that is kept in chunks of many blocks under hashes of its own, as LMCache keeps it. No I/O."""

from collections import OrderedDict

import msgspec

from kvroute_protocols.blocks import ID_BYTES, TOKEN_BYTES, Run, Tier, hash_blocks
from kvroute_protocols.engines.events import EngineHash
from kvroute_worker.sidecar.held_blocks import HeldBlocks

# How long a chunk is believed in a store that never reports a removal.
UNREPORTED_LIFE_S = 600.0


class _Chunk(msgspec.Struct, gc=False):
    """The blocks that one chunk holds."""

    run: Run
    # It ends where a block does, so another can follow it.
    is_whole: bool


class Chunks:
    """Cuts each chunk into blocks, and counts those in `held` until the chunk is removed or expires."""

    def __init__(self, held: HeldBlocks, block_size: int) -> None:
        self._held = held
        self._block_size = block_size
        self._chunks: dict[EngineHash, _Chunk] = {}
        self._expiry_s: OrderedDict[EngineHash, float] = OrderedDict()
        self._now_s = 0.0

    def __len__(self) -> int:
        return len(self._chunks)

    def last_block_of(self, engine_hash: EngineHash) -> bytes | None:
        chunk = self._chunks.get(engine_hash)
        return chunk.run.ids[-ID_BYTES:] if chunk is not None and chunk.is_whole else None

    def store(self, name: EngineHash, tokens: bytes, anchor: bytes, parent: bytes, *, expires: bool) -> None:
        """Add a chunk. `anchor` is the id of the block before it, or the root."""
        if name not in self._chunks:
            is_whole = len(tokens) % (self._block_size * TOKEN_BYTES) == 0
            run = Run(parent, hash_blocks(anchor, tokens, self._block_size), Tier.HOST)
            self._chunks[name] = _Chunk(run, is_whole)
            self._held.add(run)
        if expires:
            self._expiry_s[name] = self._now_s + UNREPORTED_LIFE_S
            self._expiry_s.move_to_end(name)

    def remove(self, name: EngineHash) -> bool:
        """Drop a chunk, and return whether there was one of this name."""
        self._expiry_s.pop(name, None)
        if (chunk := self._chunks.pop(name, None)) is not None:
            self._held.remove(chunk.run)
        return chunk is not None

    def expire(self, now_s: float) -> None:
        self._now_s = now_s
        while self._expiry_s and next(iter(self._expiry_s.values())) <= now_s:
            self.remove(next(iter(self._expiry_s)))

    def clear(self) -> None:
        self._chunks.clear()
        self._expiry_s.clear()
