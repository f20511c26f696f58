"""Has an engine render each image once, and puts what it made into the tokens of any conversation.

An image is rendered alone, between two short texts. What lies between their tokens is the image's run. In a
conversation each image is written as a placeholder, a text that is one special token, and the runs then take
the places of those tokens. A probe with a sample image shows whether a model's prompts can be made that way.
"""

import asyncio
import base64
import struct
import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from kvroute_protocols.apis.body import Json
from kvroute_protocols.blocks import TOKEN_BYTES, pack_tokens, unpack_tokens
from kvroute_protocols.engines.base import Engine, Query
from kvroute_protocols.engines.images import MEDIA_TOKENS, Image, ImageFormat
from kvroute_protocols.media import mark_media
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.prompts.asking import (
    IMAGES_DEADLINE_S,
    ProbeClient,
    Rendered,
    TokenizeClient,
    UnansweredError,
)
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.text.tokenizer import Tokenizer

# A run is mostly one token repeated, so this holds about 100,000 images of any size.
MEMORY_BYTES = 48 * 2**20
_ENTRY_OVERHEAD_BYTES = 384
# An image that is named by an address is rendered anew at least this often, since it may have changed.
FETCHED_LIFE_S = 300.0
# Of one request's new images. Those that are not rendered by the deadline wait for its next turn.
RENDERS_AT_ONCE = 4
_TEXT = {"type": "text", "text": "x"}


class Run(msgspec.Struct, frozen=True, gc=False):
    """The tokens that an image adds to a prompt, compressed, and where the engine's item starts in them."""

    identifier: str
    offset: int
    compressed: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.identifier) + len(self.compressed) + _ENTRY_OVERHEAD_BYTES


class Layout(msgspec.Struct, frozen=True):
    """What the probe has shown of a model whose prompts can be made from runs."""

    image_format: ImageFormat
    # The placeholder's packed id, and the packed ids before and after an image that is rendered alone.
    placeholder: bytes
    before: bytes
    after: bytes
    tokenizer: Tokenizer

    def run_in(self, rendered: Rendered) -> Run | None:
        """Return the run of an image that was rendered alone, or None if it changed the text around it."""
        tokens, start = rendered.tokens, len(self.before)
        run = tokens[start : len(tokens) - len(self.after)]
        offset = rendered.items[0].offset - start // TOKEN_BYTES
        if len(rendered.items) > 1 or tokens != self.before + run + self.after:
            return None
        is_inside = 0 <= offset * TOKEN_BYTES < len(run)
        return Run(rendered.items[0].identifier, offset, zlib.compress(run, 1)) if is_inside else None

    def assemble(self, text_tokens: bytes, runs: Sequence[Run], max_tokens: int) -> bytes | None:
        """Return the tokens for block ids, or None if the text has not one placeholder for each run.

        No image is added once there are `max_tokens`, since a short request can repeat a long run many times.
        """
        first, *texts = _split(text_tokens, self.placeholder)
        if len(texts) != len(runs):
            return None
        tokens, starts = bytearray(first), []
        for run, text in zip(runs, texts, strict=True):
            if len(tokens) >= max_tokens * TOKEN_BYTES:
                break
            self._append(tokens, ids := zlib.decompress(run.compressed))
            starts.append((len(tokens) - len(ids)) // TOKEN_BYTES + run.offset)
            self._append(tokens, text)
        for run, start in zip(runs, starts, strict=False):
            mark_media(tokens, start, run.identifier)
        return bytes(tokens)

    def _append(self, tokens: bytearray, more: bytes) -> None:
        """Gemma's runs begin and end with newlines, which make one token with the newlines next to them."""
        if tokens and more:
            text = self.tokenizer.decode(unpack_tokens(bytes(tokens[-TOKEN_BYTES:]) + more[:TOKEN_BYTES]))
            if not text.strip("\n") and len(joined := self.tokenizer.encode(text)) == TOKEN_BYTES:
                tokens[-TOKEN_BYTES:], more = joined, more[TOKEN_BYTES:]
        tokens += more


class ImageRenderer:
    """Renders on engines that all make the same of an image. Without a `layout`, only whole requests."""

    def __init__(self, engine: Engine, client: EngineClient, layout: Layout | None) -> None:
        self.client, self.layout = TokenizeClient(client), layout
        self.engines: frozenset[Member] = frozenset()
        self._engine = engine
        self._runs: OrderedDict[bytes, Run] = OrderedDict()
        self._size_bytes = 0

    def render_on(self, members: list[Member]) -> None:
        self.engines, self.client.members = frozenset(members), members

    async def runs_of(
        self, images: Sequence[Image], options: Json, caller: Caller, salt: str
    ) -> tuple[list[Run], int | None]:
        """Return each image's run, and how many were rendered now; None if some runs are only guesses.

        Memory goes by the salt, so that no tenant can time or name another's images.
        """
        period = int(asyncio.get_running_loop().time() // FETCHED_LIFE_S)
        scope = blake2b(msgspec.json.encode([salt, options])).digest()
        keys = [
            blake2b(
                b"%b%b%d" % (scope, each.digest, -1 if each.is_inline else period), digest_size=16
            ).digest()
            for each in images
        ]
        found = {key: self._runs[key] for key in keys if key in self._runs}
        for key in found:
            self._runs.move_to_end(key)
        new = {key: image for key, image in zip(keys, images, strict=True) if key not in found}
        if new:
            found |= await self._render(list(new.items()), options, caller)
        runs = [found.get(key) or _guess(image) for key, image in zip(keys, images, strict=True)]
        return runs, len(new) if new.keys() <= found.keys() else None

    async def _render(
        self, new: list[tuple[bytes, Image]], options: Json, caller: Caller
    ) -> dict[bytes, Run]:
        """Return the images' runs of tokens by key, without those that were not rendered in time."""
        layout = self.layout
        assert layout is not None
        made: dict[bytes, Run] = {}
        left, until_s = iter(new), asyncio.get_running_loop().time() + IMAGES_DEADLINE_S

        async def render_in_turn() -> None:
            """Render one image after another, until the engine stops answering or time runs out."""
            for key, image in left:
                query = alone_query(self._engine, image.as_chat_part(), options)
                try:
                    rendered = query and await self.client.rendered(query, caller)
                except UnansweredError:
                    return
                if rendered and (run := layout.run_in(rendered)):
                    self._keep(key, made.setdefault(key, run))
                if asyncio.get_running_loop().time() > until_s:
                    return

        await asyncio.gather(*(render_in_turn() for _ in new[:RENDERS_AT_ONCE]))
        return made

    def _keep(self, key: bytes, run: Run) -> None:
        if key not in self._runs:
            self._runs[key] = run
            self._size_bytes += run.size_bytes
        while self._size_bytes > MEMORY_BYTES:
            self._size_bytes -= self._runs.popitem(last=False)[1].size_bytes


def alone_query(engine: Engine, part: Json, options: Json) -> Query | None:
    """Return how to have one image rendered."""
    request = {"messages": [_around(part)], **options, **engine.image_format.render_fields}
    return engine.render_query(engine.image_format.render_api, request)


async def render_sample(client: ProbeClient, engine: Engine) -> Rendered | None:
    """Return what an engine makes of the sample image, or None if it takes no images."""
    query = alone_query(engine, _sample_part(), {})
    return await client.rendered(query) if query else None


async def detect_layout(
    client: ProbeClient, engine: Engine, sample: Rendered, tokenizer: Tokenizer
) -> Layout | None:
    """Find a way of writing a placeholder for which the engine's text differs from `sample` only there."""
    item = sample.items[0]
    # The token that takes the image's features is a special one, and so is never merged with its neighbours.
    ((token, _),) = Counter(
        unpack_tokens(sample.tokens)[item.offset : item.offset + item.length]
    ).most_common(1)
    placeholder = pack_tokens([token])
    for are_first in (False, True):
        tried = replace(engine.image_format, placeholder=tokenizer.spelling(token), are_first=are_first)
        messages, _ = tried.without_images(_around(_sample_part()))
        query = engine.render_query(tried.render_api, {"messages": messages})
        texts = _split((query and await client.tokens(query)) or b"", placeholder)
        if len(texts) == 2 and (layout := Layout(tried, placeholder, texts[0], texts[1], tokenizer)).run_in(
            sample
        ):
            return layout
    return None


def _around(part: Json) -> Json:
    return {"role": "user", "content": [_TEXT, part, _TEXT]}


def _guess(image: Image) -> Run:
    return Run(image.digest.hex(), 0, zlib.compress(bytes(MEDIA_TOKENS * TOKEN_BYTES), 1))


def _split(tokens: bytes, token: bytes) -> list[bytes]:
    """Split packed tokens at one token. `bytes.split` would also match across two of them."""
    pieces, start, at = [], 0, -1
    while (at := tokens.find(token, at + 1)) >= 0:
        if at % TOKEN_BYTES == 0:
            pieces.append(tokens[start:at])
            start = at + TOKEN_BYTES
    return [*pieces, tokens[start:]]


def _sample_part(side: int = 64) -> Json:
    """Return a black PNG, large enough for processors that refuse an image smaller than a patch."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0), bytes(side * (1 + 3 * side))
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }
