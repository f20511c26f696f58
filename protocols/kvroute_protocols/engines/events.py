"""KV cache events in the format that vLLM defined, as maps or as the arrays of earlier releases."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES, Tier, pack_tokens
from kvroute_protocols.codec import UNREADABLE
from kvroute_protocols.media import media_token

E = TypeVar("E")
# Signed, unsigned or a raw digest, by release and setting. Only ever compared.
EngineHash = int | bytes

# Disk and remote tiers are left out: they are often shared, and a hit there is not much cheaper.
_TIERS = {"": Tier.DEVICE, "GPU": Tier.DEVICE, "CPU": Tier.HOST, "CPU_PINNED": Tier.HOST}
# In place of a number of tokens, for layers that need all of them.
WHOLE_PREFIX = 2**60
FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")
# The order of fields in the releases that send events as arrays.
_POSITIONS = {
    "BlockStored": (
        *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id"),
        *(
            "medium",
            "lora_name",
            "extra_keys",
            "group_idx",
            "kv_cache_spec_kind",
            "kv_cache_spec_sliding_window",
        ),
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": ("type",),
}


class Content(msgspec.Struct, gc=False):
    """What sets a store's blocks apart from all others with the same parent."""

    # Packed, and with the first token of each image or other medium replaced by one that stands for it.
    tokens: bytes
    salt: str
    # By a block's index, whatever else the engine tells it apart by, such as embeddings.
    marks: dict[int, bytes]


class _BlockEvent(msgspec.Struct, kw_only=True, tag=True, gc=False):
    """The fields that a store and a removal share."""

    block_hashes: list[EngineHash]
    medium: str | None = None
    group_idx: int | None = None
    # Either of these can say that the blocks are in someone else's memory.
    locality: str | None = None
    ownership: str | None = None

    @property
    def tier(self) -> Tier | None:
        """The memory that the blocks are in, or None if it is one that kvroute does not follow."""
        is_elsewhere = self.ownership or self.locality == "REMOTE"
        return None if is_elsewhere else _TIERS.get((self.medium or "").upper())

    @property
    def is_ever_removed(self) -> bool:
        """Whether removals are reported. In-process LMCache, known by lower case, reports none."""
        return self.medium != "cpu"


class BlockStored(_BlockEvent, kw_only=True):
    """The engine has cached these blocks, which follow the parent."""

    parent_block_hash: EngineHash | None = None
    # With EAGLE, each token may come together with the next.
    token_ids: list[int | tuple[int, int]] = []
    block_size: int = 0
    lora_id: int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    kv_cache_spec_kind: str | None = None
    # Any, since later releases of the arrays may have something else in this place.
    kv_cache_spec_sliding_window: Any = None

    @property
    def needed_tokens(self) -> int | None:
        """How many tokens before a hit's end this group of layers must hold. None for an unknown kind."""
        kind, window = self.kv_cache_spec_kind, self.kv_cache_spec_sliding_window
        if kind in ("sliding_window", "sliding_window_mla") and isinstance(window, int):
            return min(max(1, window - 1), WHOLE_PREFIX - 1)
        return WHOLE_PREFIX if kind in FULL_ATTENTION else 1 if kind == "mamba" else None

    def content(self) -> Content:
        """Return what the blocks' ids depend on.

        `extra_keys` lists for each block, unlabelled: the adapter's name, its media as pairs of an identifier
        and an offset, the salt (in a prompt's first block), and digests of embeddings.
        """
        tokens, salt = _pack(self.token_ids), self.cache_salt or ""
        marks: dict[int, bytes] = {}
        if not (self.extra_keys and any(self.extra_keys)):
            return Content(tokens, salt, marks)
        edited = bytearray(tokens)
        for index, keys in enumerate(self.extra_keys[: len(self.block_hashes)]):
            rest = []
            for key in keys[1:] if keys and keys[0] == self.lora_name else keys or ():
                match key:
                    case [str(identifier), int(offset)]:
                        # An item that began in an earlier block is already in the chain of ids.
                        at = (index * self.block_size + offset) * TOKEN_BYTES
                        if 0 <= offset < self.block_size and at < len(edited):
                            edited[at : at + TOKEN_BYTES] = media_token(identifier)
                    case _:
                        rest.append(key)
            is_first = index == 0 and self.parent_block_hash is None
            if is_first and (texts := [key for key in rest if isinstance(key, str)]):
                rest.remove(salt := texts[-1])
            if rest:
                marks[index] = msgspec.msgpack.encode(rest)
        return Content(bytes(edited), salt, marks)


class BlockRemoved(_BlockEvent):
    """The engine has evicted one copy of each of these blocks."""


class AllBlocksCleared(msgspec.Struct, tag=True):
    """The engine's cache is empty."""


EngineEvent = BlockStored | BlockRemoved | AllBlocksCleared


class _Batch(msgspec.Struct, Generic[E], array_like=True):
    """The events that an engine publishes in one message."""

    time: Any
    events: list[E]


_TYPED_BATCH = msgspec.msgpack.Decoder(_Batch[EngineEvent | None])
_ANY_BATCH = msgspec.msgpack.Decoder(_Batch[Any])
_TYPES: dict[str, type[EngineEvent]] = {
    kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)
}


class EventFormat:
    """How one kind of engine publishes its cache events. The defaults read the format as vLLM has it."""

    # What to start the engine with, so that it publishes events and can repeat them.
    flags: str
    # What makes it name every block that it copies to host memory.
    host_chunks_remedy = "Have it publish an event for every block."
    # Whether its events describe every group of a hybrid model's layers.
    names_groups = False
    # What makes a hybrid model keep its windows and states at more points of a prompt.
    hybrid_remedy = ""

    def decode(self, payload: bytes) -> list[EngineEvent | None]:
        """Return a batch's events of known types in order, with None for one that cannot be read.

        Removals that follow each other come as one event, since vLLM sends one for each block.
        """
        try:
            events = _TYPED_BATCH.decode(payload).events
        except UNREADABLE:
            events = self._decode_each(payload)
        return _join_removals(events)

    def hash_pages(self, tokens: bytes, salt: str, page_size: int) -> Iterator[int]:
        """Yield the hashes by which events would name a packed prompt's pages, if they can be worked out."""
        return iter(())

    def _decode_each(self, payload: bytes) -> list[EngineEvent | None]:
        """Read a batch that has arrays, or events that are unknown or broken, which takes longer."""
        try:
            raw_events = _ANY_BATCH.decode(payload).events
        except UNREADABLE:
            return [None]
        events: list[EngineEvent | None] = []
        for raw in raw_events:
            match raw:
                case {"type": str(name)} | [str(name), *_]:
                    if name in _TYPES:
                        events.append(self._convert(name, raw))
                case _:
                    events.append(None)
        return events

    def _name_fields(self, name: str, values: list[Any]) -> dict[str, Any]:
        return dict(zip(_POSITIONS[name], values, strict=False))

    def _convert(self, name: str, raw: Any) -> EngineEvent | None:
        fields = raw if isinstance(raw, dict) else self._name_fields(name, raw)
        try:
            event: EngineEvent = msgspec.convert(fields, _TYPES[name], builtin_types=(bytes,))
        except msgspec.ValidationError:
            return None
        return event


def _join_removals(events: list[EngineEvent | None]) -> list[EngineEvent | None]:
    """Merge each run of removals from the same cache into its first event."""
    joined: list[EngineEvent | None] = []
    first: BlockRemoved | None = None
    for event in events:
        if type(event) is not BlockRemoved:
            first = None
        elif (
            first is not None
            and event.medium == first.medium
            and event.group_idx == first.group_idx
            and event.locality == first.locality
            and event.ownership == first.ownership
        ):
            first.block_hashes += event.block_hashes
            continue
        else:
            first = event
        joined.append(event)
    return joined


def _pack(token_ids: list[int | tuple[int, int]]) -> bytes:
    try:
        return pack_tokens(token_ids)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        # Pairs, or SGLang's stand-ins for media, which lie outside any vocabulary.
        return pack_tokens((each if isinstance(each, int) else each[0]) % 2**32 for each in token_ids)
