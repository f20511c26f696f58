"""One request's prompt, which the router can tokenize or put to the engine."""

from collections.abc import Sequence
from concurrent.futures import Executor
from copy import copy
from functools import cache, partial

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.apis.schema import ChatRequest
from kvroute_protocols.engines.base import Query
from kvroute_router.pipeline.prompts.agreement import DIFFERS
from kvroute_router.pipeline.prompts.asking import UnansweredError
from kvroute_router.pipeline.prompts.engines import ModelEngines
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.prompts.shape import shape_of
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.text.model import TextModel


class PromptTokenizer:
    """Makes or fetches the tokens of one request, which is a conversation or a plain text."""

    def __init__(
        self,
        engines: ModelEngines,
        api: Api,
        body: Body,
        prompt: str | Sequence[Turn],
        caller: Caller,
        salt: str,
        executor: Executor | None,
    ) -> None:
        """Read a request whose `prompt` is this plain text, or whose conversation follows these stored turns.

        A request that has media or is malformed may raise anything at all.
        """
        self._engines, self._caller, self._salt, self._executor = engines, caller, salt, executor
        self._api, self._detected = api, engines.detected
        self.has_asked = False
        # What the request has that we cannot convert or do not know, and that the engine may yet heed.
        self.unknown: frozenset[str] = frozenset()
        self.is_chat = not isinstance(prompt, str)
        engine = self._detected.engine
        if isinstance(prompt, str):
            options = body.values(engine.text_prompt_options)
            self._request: Json = {"prompt": prompt, **options}
            self.shape = hash((api, *options.values()))
            return
        assert api.converter is not None
        self.new_converter = partial(engine.converter, api.converter, self._detected.prompt_format)
        converter = self.new_converter()
        self._request, self._is_stateless = body.values(converter.prompt_fields), not prompt
        self._chat = converter.prompt(self._request, prompt)
        self._fields = body.fields
        self.unknown = frozenset(body.fields.keys() - _known_fields(api)) | converter.left_out
        self.shape = hash((api, self._is_stateless, shape_of(self._chat), self.unknown))

    async def true_count(self) -> int | None:
        """Return the engine's own count of the request as it came, if its API has a route for that."""
        if self._api.counted_by is None or self._engines.renders:
            return None
        query = (
            self._api.counted_by.path,
            {name: each for name, each in self._fields.items() if name != "stream"},
        )
        return await self._engines.tokenize_client.count(query, self._caller)

    async def from_engine(self) -> bytes | None:
        """Return the engine's tokens, or None if it refuses the request. May raise UnansweredError."""
        engine, api = self._detected.engine, self._api
        if not self.is_chat:
            return await self._ask(engine.text_query(self._request))
        query = None
        if self._engines.renders and self._is_stateless:
            query = engine.render_query(api, self._request)
        elif self._engines.renders and api.resumes_through is not None:
            # The engine that is asked may not be the one that has the stored turns.
            query = engine.render_query(api.resumes_through, self._chat)
        if query is not None:
            return await self._ask(query)
        tokens = await self._ask(engine.chat_query(self._chat))
        as_read = copy(self)
        as_read._chat = self._detected.prompt_format.as_tokenized(self._chat)
        if tokens is None or as_read._chat is self._chat:
            return tokens
        # It has answered for another chat. If we make the same of that one, we know what it makes of this.
        agrees = (check := await as_read.from_router()) is not None and check.tokens == tokens
        return ours.tokens if agrees and (ours := await self.from_router()) else tokens

    async def from_router(self) -> PromptTokens | None:
        """Apply our template, and a tokenizer that agrees: ours, or the engine's for new messages."""
        if self._detected.text is not None:
            return await self._encode(self._detected.text)
        text, segments = self._engines.model.text, self._detected.segments
        if text is None or segments is None or not self.is_chat:
            return None
        try:
            pieces = segments.split(await text.render(self._template_input(text), self._executor))
            tokens = b"".join(await segments.encode_elsewhere(pieces, self._salt, self._tokenize_there))
        except UnansweredError:
            raise
        except Exception:
            return None
        return PromptTokens(tokens=tokens, source="engine", note=DIFFERS) if tokens else None

    async def unchecked(self) -> PromptTokens | None:
        """Return the router's own tokens, whether or not its tokenizer is known to agree."""
        text = self._detected.text or self._engines.model.text
        return await self._encode(text) if text else None

    async def _encode(self, text: TextModel) -> PromptTokens | None:
        """Return the router's own tokens for the prompt, or None if it cannot make them."""
        limit = self._engines.model.card.context_length
        try:
            if self.is_chat:
                made = await text.encode_chat(
                    self._template_input(text),
                    self._executor,
                    salt=self._salt,
                    limit=limit,
                    turns=self._caller.turns,
                )
                tokens = made.tokens
            else:
                prompt, adds = self._request["prompt"], self._request.get("add_special_tokens") is not False
                tokens = await text.encode_text(
                    prompt,
                    self._executor,
                    add_special_tokens=adds,
                    salt=self._salt,
                    limit=limit,
                    turns=self._caller.turns,
                )
        # A template is a program, and the messages have not been checked.
        except Exception:
            return None
        return PromptTokens(tokens=tokens, source="router") if tokens else None

    def _template_input(self, text: TextModel) -> Chat:
        return self._detected.prompt_format.template_input(
            self._chat, knows_developer=text.templates.knows_developer
        )

    async def _tokenize_there(self, text: str) -> bytes:
        query = self._detected.engine.text_query({"prompt": text, "add_special_tokens": False})
        return await self._ask(query) or b""

    async def _ask(self, query: Query) -> bytes | None:
        self.has_asked = True
        return await self._engines.tokenize_client.tokens(query, self._caller, self._salt)


@cache
def _known_fields(api: Api) -> frozenset[str]:
    """Return the top-level fields of this API whose effect on the prompt is known."""
    assert api.converter is not None
    converted = (*api.converter.prompt_fields, *api.converter.option_fields)
    return frozenset(
        (
            *getattr(api.schema, "__struct_fields__", ()),
            *ChatRequest.__struct_fields__,
            *converted,
            "request_id",
        )
    )
