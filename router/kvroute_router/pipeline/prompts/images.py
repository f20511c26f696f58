"""The tokens of a conversation that has images.

Where the engine renders, they are its text's tokens with each image's remembered run. That is held to what
the engine serves, and a kind of request for which it comes out wrong is rendered whole instead. Elsewhere
they are an estimate, which is still the engine's tokens up to the first image.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.engines.images import Image
from kvroute_router.pipeline.prompts.agreement import TokenizerAgreement
from kvroute_router.pipeline.prompts.asking import UnansweredError
from kvroute_router.pipeline.prompts.engines import ModelEngines
from kvroute_router.pipeline.prompts.image_renderer import ImageRenderer, Layout
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.request.caller import Caller

# Returns the tokens of a body without media that follows these turns, or why they cannot be known.
TokenizeText = Callable[[Body, Sequence[Turn]], Awaitable[PromptTokens | str]]

NO_RENDERING = (
    "The request has images, and the engine does not say which tokens it makes of them. If it is vLLM, start "
    "it with --enable-scale-out."
)
NOT_RENDERED = "The engine did not render the request's images in time, or refused one."
RENDERED_WHOLE = (
    "The router cannot place this model's images in such a request, so the engine renders them all."
)
# A request with more is estimated from its bytes.
MAX_IMAGES = 1024
# The fields that hold a conversation.
_LISTS = ("messages", "input")


class ImagePrompt:
    """Makes the tokens of one request that may have images."""

    def __init__(
        self, engines: ModelEngines, api: Api, body: Body, earlier: Sequence[Turn], caller: Caller, salt: str
    ) -> None:
        """Take the images out of a request. A malformed one may raise anything at all."""
        self._engines, self._api, self._body, self._caller, self._salt = engines, api, body, caller, salt
        self._renderer, self._engine = engines.image_renderer, engines.detected.engine
        # Far more than this would be refused, and meanwhile count as an absurd load.
        self._max_tokens = 2 * engines.model.card.context_length
        layout = self._renderer and self._renderer.layout
        self._format = layout.image_format if layout else self._engine.image_format
        self._images: list[Image] = []
        self._earlier = [self._turn_without_images(turn) for turn in earlier]
        self._lists = {
            name: items
            for name in _LISTS
            if (items := self._gather(body.map_items(name, self._format.without_images)))
        }

    @property
    def has_images(self) -> bool:
        return 0 < len(self._images) <= MAX_IMAGES

    async def tokens(self, tokenize: TokenizeText) -> PromptTokens | str:
        """Return the tokens, or the reason why not even those of the text can be known."""
        if (renderer := self._renderer) is None:
            return _as_estimate(await self._text(tokenize), NO_RENDERING)
        places = frozenset((*each.place, each.is_inline) for each in self._images)
        agreement = self._engines.agreement_on(hash((self._api, bool(self._earlier), places)))
        if (layout := renderer.layout) is None:
            found = await self._whole(renderer) or _as_estimate(await self._text(tokenize), NOT_RENDERED)
        else:
            found = await self._assembled_or_whole(renderer, layout, agreement, tokenize)
        if isinstance(found, str):
            return found
        found.tokens = found.tokens[: self._max_tokens * TOKEN_BYTES]
        if found.source != "estimate":
            found.agreement, found.matching_engines = agreement, renderer.engines
        return found

    async def _assembled_or_whole(
        self, renderer: ImageRenderer, layout: Layout, agreement: TokenizerAgreement, tokenize: TokenizeText
    ) -> PromptTokens | str:
        """Comparing renders every image, so it is done only once the engine has served something else."""
        now = asyncio.get_running_loop().time()
        is_trusted = agreement.is_local or not agreement.has_differed
        compares = (agreement.is_doubted or not is_trusted) and agreement.wants_comparison(now)
        if not (is_trusted or compares) and (whole := await self._whole(renderer)):
            return whole
        ours = await self._assembled(renderer, layout, tokenize)
        if (compares or isinstance(ours, str)) and (whole := await self._whole(renderer)):
            if isinstance(ours, PromptTokens) and ours.source != "estimate":
                agreement.on_compared(agrees := ours.tokens == whole.tokens, now)
                # A difference explains what was served.
                agreement.is_doubted &= agrees
            return whole
        return ours

    async def _assembled(
        self, renderer: ImageRenderer, layout: Layout, tokenize: TokenizeText
    ) -> PromptTokens | str:
        """Return the text's tokens with each image's in its place, or the reason why there are none."""
        if isinstance(text := await self._text(tokenize), str):
            return text
        options = self._body.values(self._format.option_fields)
        runs, num_rendered = await renderer.runs_of(self._images, options, self._caller, self._salt)
        if (tokens := layout.assemble(text.tokens, runs, self._max_tokens)) is None:
            return NOT_RENDERED
        source = "engine" if num_rendered and text.source == "router" else text.source
        found = PromptTokens(tokens=tokens, source=source, note=text.note, has_media=True)
        return _as_estimate(found, NOT_RENDERED) if num_rendered is None else found

    async def _whole(self, renderer: ImageRenderer) -> PromptTokens | None:
        """Have the request rendered as it is. The engine that is asked may lack any stored turns."""
        assert self._api.converter is not None
        request = self._body.values((*self._api.converter.prompt_fields, *self._format.option_fields))
        query = self._engine.render_query(self._api, request | self._format.render_fields)
        with suppress(UnansweredError):
            if query and not self._earlier and (made := await renderer.client.rendered(query, self._caller)):
                return PromptTokens(
                    tokens=made.marked(), source="engine", note=RENDERED_WHOLE, has_media=True
                )
        return None

    async def _text(self, tokenize: TokenizeText) -> PromptTokens | str:
        text = Body(self._body.encode(self._lists))
        text.parse_list = self._body.parse_list
        return await tokenize(text, self._earlier)

    def _turn_without_images(self, turn: Turn) -> Turn:
        if b"image" not in turn.input or isinstance(items := msgspec.json.decode(turn.input), str):
            return turn
        return Turn(msgspec.json.encode(self._gather(map(self._format.without_images, items))), turn.output)

    def _gather(self, taken: Iterable[tuple[list[Json], list[Image]]]) -> list[Json]:
        """Note the images of some items, and return the items that are left."""
        left: list[Json] = []
        for items, images in taken:
            left += items
            self._images += images
        return left


def _as_estimate(found: PromptTokens | str, note: str) -> PromptTokens | str:
    if isinstance(found, str):
        return note
    return PromptTokens(tokens=found.tokens, source="estimate", note=note, has_media=True)
