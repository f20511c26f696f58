"""What is remembered of recent prompts: the digests and sizes of their chunks, and no text."""

from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Annotated
from zlib import crc32

import msgspec
import numpy as np

from kvroute_protocols.apis.outline import Outline
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.messages import Message
from kvroute_router.observe.places import is_estimated_from_text
from kvroute_router.observe.waste.chunks import cut
from kvroute_router.pipeline.request.token_request import TokenRequest

MAX_SKETCH_BYTES = 16 * 2**20
# Of one prompt, no more than this is cut into chunks, and no more chunks than this are compared.
MAX_CUT_BYTES, MAX_CHUNKS = 2**19, 2**15
_SKETCH_OVERHEAD_BYTES = 400
_SLOTS = 2**20
_MAX_CANDIDATES = 4
# System prompts and first messages come again and again, and are cut only once.
_MAX_KEPT_CUTS, _MAX_KEPT_CHUNKS = 256, 2048
# A plain prompt has no messages, so its last chunks stand for its last message.
_PLAIN_ENDING_CHUNKS = 4

_Packed = Annotated[bytes, msgspec.Meta(max_length=4 * MAX_CHUNKS)]


class Sketch(Message, tag="Sketch", kw_only=True):
    """One prompt. Routers tell each other, since a conversation's turns may go to any of them."""

    router: int
    # A digest of the tenant, the salt and the model. Prompts are compared only within one scope.
    scope: int
    # Packed 32-bit numbers, one for each chunk.
    digests: _Packed
    sizes: _Packed
    # The first chunk of its last message.
    ending: int
    # Digests of its tools: as a set, and as they were written.
    tool_set: int = 0
    tool_spelling: int = 0
    # The worker has cached the reply too.
    output_tokens: int = 0

    def __post_init__(self) -> None:
        if len(self.digests) != len(self.sizes) or len(self.digests) % 4:
            raise ValueError("a sketch has four bytes of digest and four of size for each chunk")


class Chunks(msgspec.Struct):
    """A prompt in hand. Each tool is one chunk, and so is each message from the model's first reply on."""

    sketch: Sketch
    digests: "array[int]"
    sizes: "array[int]"
    # For each part, its first chunk and its digest as a whole. A plain prompt is one part.
    starts: list[int]
    wholes: list[int]

    def part_of(self, chunk: int) -> int:
        return bisect_right(self.starts, chunk) - 1

    def of_part(self, part: int) -> range:
        return range(self.starts[part], (*self.starts[part + 1 : part + 2], len(self.digests))[0])


class Sketcher:
    """Makes the chunks of prompts."""

    def __init__(self, router_id: int) -> None:
        self._router_id = router_id
        self._cuts: OrderedDict[tuple[int, int, int], tuple[array[int], array[int]]] = OrderedDict()
        # How many bytes it has cut, which is most of its cost.
        self.cut_bytes = 0

    def chunks_of(self, request: TokenRequest, outline: Outline, model: str, output_tokens: int) -> Chunks:
        """Return a prompt's chunks, which compare only with those of its tenant, salt and model."""
        named = msgspec.json.encode([request.tenant, request.salt, model])
        scope = int.from_bytes(blake2b(named, digest_size=8).digest())
        sketch = Sketch(
            router=self._router_id, scope=scope, digests=b"", sizes=b"", ending=0, output_tokens=output_tokens
        )
        chunks = Chunks(sketch, array("I"), array("I"), [], [])
        if outline.is_plain:
            self._add_plain(chunks, request)
        else:
            self._add_parts(chunks, outline)
        del chunks.digests[MAX_CHUNKS:], chunks.sizes[MAX_CHUNKS:]
        sketch.digests, sketch.sizes = chunks.digests.tobytes(), chunks.sizes.tobytes()
        return chunks

    def _add_plain(self, chunks: Chunks, request: TokenRequest) -> None:
        data, step = request.prompt[:MAX_CUT_BYTES], 1 if is_estimated_from_text(request) else TOKEN_BYTES
        self.cut_bytes += len(data)
        chunks.digests, chunks.sizes = cut(data, _seed(chunks), step)
        chunks.starts, chunks.wholes = [0], [0]
        chunks.sketch.ending = max(0, len(chunks.digests) - _PLAIN_ENDING_CHUNKS)

    def _add_parts(self, chunks: Chunks, outline: Outline) -> None:
        """Add a chat's chunks. Text before the first reply is cut, and each other part is one chunk."""
        parts, sketch, seed, left_bytes = outline.parts, chunks.sketch, _seed(chunks), MAX_CUT_BYTES
        chunks.wholes = [part.digest ^ seed for part in parts]
        for index, part in enumerate(parts[: outline.first_reply]):
            chunks.starts.append(len(chunks.digests))
            digests: Sequence[int] = [chunks.wholes[index]]
            sizes: Sequence[int] = [part.size_bytes]
            if index not in outline.tools and 0 < part.text_bytes <= left_bytes:
                left_bytes -= part.text_bytes
                digests, sizes = self._cut_part(chunks, outline, index)
            chunks.digests.extend(digests)
            chunks.sizes.extend(sizes)
        later = parts[outline.first_reply :]
        chunks.starts += range(len(chunks.digests), len(chunks.digests) + len(later))
        chunks.digests.extend(chunks.wholes[outline.first_reply :])
        chunks.sizes.extend(part.size_bytes for part in later)
        sketch.ending = chunks.starts[-1]
        if tools := parts[outline.tools.start : outline.tools.stop]:
            sketch.tool_set = crc32(array("I", sorted(tool.digest for tool in tools)), seed)
            sketch.tool_spelling = crc32(array("I", [tool.spelling for tool in tools]), seed)

    def _cut_part(self, chunks: Chunks, outline: Outline, index: int) -> tuple[Sequence[int], Sequence[int]]:
        """Return the digests and sizes of a part's chunks, from memory if it was cut lately."""
        part = outline.parts[index]
        if kept := self._cuts.get(key := (chunks.sketch.scope, part.digest, part.text_bytes)):
            self._cuts.move_to_end(key)
            return kept
        self.cut_bytes += part.text_bytes
        digests, sizes = cut(outline.text(index), _seed(chunks))
        if part.other_bytes:
            # Otherwise two messages with different images and the same words would pass for the same.
            digests.insert(0, chunks.wholes[index])
            sizes.insert(0, part.other_bytes)
        if len(digests) <= _MAX_KEPT_CHUNKS:
            self._cuts[key] = digests, sizes
            if len(self._cuts) > _MAX_KEPT_CUTS:
                self._cuts.popitem(last=False)
        return digests, sizes


def _seed(chunks: Chunks) -> int:
    return chunks.sketch.scope % 2**32


class RecentSketches:
    """Keeps the latest sketches, up to MAX_SKETCH_BYTES, and finds those that are like a given one."""

    def __init__(self) -> None:
        self._sketches: OrderedDict[int, Sketch] = OrderedDict()
        # A chunk's digest picks a slot, which has the number of the last sketch that had such a chunk.
        self._slots = np.zeros(_SLOTS, np.uint32)
        self._number = self.size_bytes = 0

    def add(self, sketch: Sketch) -> None:
        self._number = self._number % (2**32 - 1) + 1
        self._sketches[self._number] = sketch
        self._slots[_slots_of(sketch)] = self._number
        self.size_bytes += _size_bytes(sketch)
        while self.size_bytes > MAX_SKETCH_BYTES:
            self.size_bytes -= _size_bytes(self._sketches.popitem(last=False)[1])

    def like(self, chunks: Chunks) -> list[Sketch]:
        """Return the few sketches of the same scope that were the last to have most of a prompt's bytes."""
        votes: Counter[int] = Counter()
        for number, size in zip(self._slots[_slots_of(chunks.sketch)].tolist(), chunks.sizes, strict=True):
            votes[number] += size
        found = (self._sketches.get(number) for number, _ in votes.most_common())
        return [each for each in found if each and each.scope == chunks.sketch.scope][:_MAX_CANDIDATES]


def _slots_of(sketch: Sketch) -> np.ndarray[tuple[int, ...], np.dtype[np.uint32]]:
    return np.frombuffer(sketch.digests, np.uint32) % _SLOTS


def _size_bytes(sketch: Sketch) -> int:
    return _SKETCH_OVERHEAD_BYTES + 2 * len(sketch.digests)
