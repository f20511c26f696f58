"""One request's prompt, which the router can tokenize or put to the engine."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import msgspec

from kvroute_protocols.blocks import pack_tokens
from kvroute_router.pipeline.forward.prompts.asking import UnansweredError
from kvroute_router.pipeline.forward.prompts.dialect import (
    CHAT_OPTIONS,
    SKIPPED,
    Json,
    shape_of,
    template_input,
    tokenize_body,
)
from kvroute_router.pipeline.forward.prompts.engines import ModelEngines
from kvroute_router.pipeline.forward.prompts.messages import MESSAGES_FIELDS, chat_of_messages
from kvroute_router.pipeline.forward.prompts.probes import RENDER
from kvroute_router.pipeline.forward.prompts.responses import RESPONSES_FIELDS, Turn, chat_of_response
from kvroute_router.pipeline.forward.prompts.trust import DIFFERS, PromptTokens
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.text.model import TextModel
from kvroute_router.text.template import Chat

Fields = dict[str, msgspec.Raw]

_CHAT_FIELDS = ("messages", "tools", *CHAT_OPTIONS)
_FIELDS = {paths.CHAT: _CHAT_FIELDS, paths.MESSAGES: MESSAGES_FIELDS, paths.RESPONSES: RESPONSES_FIELDS}
_TEXT_FIELDS = {paths.COMPLETIONS: "prompt", paths.GENERATE: "text"}
_ID_FIELDS = {paths.COMPLETIONS: "prompt", paths.GENERATE: "input_ids"}


def ready_ids(path: str, fields: Fields) -> bytes | None:
    """The prompt, if it is given as one list of ids."""
    if (name := _ID_FIELDS.get(path)) in fields:
        with suppress(msgspec.ValidationError):
            ids: list[Any] = msgspec.json.decode(fields[name], type=list[int | list[int]])
            return pack_tokens(_only(ids) if ids and isinstance(ids[0], list) else ids)
    return None


class Question:
    def __init__(
        self,
        engines: ModelEngines,
        path: str,
        fields: Fields,
        earlier: Sequence[Turn],
        caller: Caller,
        salt: str,
        executor: Executor | None,
    ) -> None:
        """Raises anything at all for a request that has no prompt of text."""
        self._engines, self._caller, self._salt, self._executor = engines, caller, salt, executor
        self._findings = engines.findings
        self.has_asked = False
        self.path = paths.COMPLETIONS if path in _TEXT_FIELDS else path
        if path in _TEXT_FIELDS:
            prompt = msgspec.json.decode(fields[_TEXT_FIELDS[path]], type=str | list[str])
            options = _decoded(fields, () if self._findings.dialect.is_sglang else ("add_special_tokens",))
            self._body: Json = {"prompt": prompt if isinstance(prompt, str) else _only(prompt), **options}
            self.shape = hash((path, *options.values()))
            return
        if path == paths.CHAT and "input_ids" in fields:
            raise ValueError("SGLang would take these ids, and vLLM the messages.")
        self._body = self._given = _decoded(fields, _FIELDS[path])
        if path == paths.MESSAGES:
            self._body = chat_of_messages(self._given, self._findings.dialect)
        elif path == paths.RESPONSES:
            self._body = chat_of_response(self._given, earlier, self._findings.dialect)
        self._is_stateless = not earlier
        self.shape = hash((path, self._is_stateless, shape_of(self._body)))

    async def theirs(self) -> bytes | None:
        """None if the engine refuses the request. May raise UnansweredError."""
        if self.path == paths.COMPLETIONS:
            return await self._ask(paths.TOKENIZE, self._body)
        if not self._engines.renders:
            return await self._ask(paths.TOKENIZE, tokenize_body(self._body, self._findings.dialect))
        if self._is_stateless:
            limit = {"max_tokens": 1} if self.path == paths.MESSAGES else {}
            return await self._ask(self.path + RENDER, self._given | limit)
        chat = {name: value for name, value in self._body.items() if name != SKIPPED}
        return await self._ask(paths.CHAT + RENDER, chat)

    async def ours(self) -> PromptTokens | None:
        """By our template, and a tokenizer that agrees: ours, or the engine's for messages that are new."""
        if self._findings.text is not None:
            return await self._encode(self._findings.text)
        text, segments = self._engines.model.text, self._findings.segments
        if text is None or segments is None or self.path == paths.COMPLETIONS:
            return None
        try:
            pieces = segments.split(await text.render(self._chat_for(text), self._executor))
            tokens = b"".join(await segments.encode_elsewhere(pieces, self._salt, self._tokenize_there))
        except UnansweredError:
            raise
        except Exception:
            return None
        return PromptTokens(tokens=tokens, source="engine", note=DIFFERS) if tokens else None

    async def unchecked(self) -> PromptTokens | None:
        """Without a word to the engine."""
        text = self._findings.text or self._engines.model.text
        return await self._encode(text) if text else None

    async def _encode(self, text: TextModel) -> PromptTokens | None:
        limit, ends = self._engines.model.card.context_length, None
        try:
            if self.path == paths.COMPLETIONS:
                prompt, adds = self._body["prompt"], self._body.get("add_special_tokens") is not False
                tokens = await text.encode_text(prompt, self._executor, add_special_tokens=adds, limit=limit)
            else:
                made = await text.encode_chat(
                    self._chat_for(text), self._executor, salt=self._salt, limit=limit
                )
                tokens, ends = made.tokens, made.message_ends if self.path == paths.CHAT else None
        # A template is a program, and the messages have not been checked.
        except Exception:
            return None
        return PromptTokens(tokens=tokens, source="router", message_ends=ends) if tokens else None

    def _chat_for(self, text: TextModel) -> Chat:
        return template_input(
            self._body, self._findings.dialect, knows_developer=text.templates.knows_developer
        )

    async def _tokenize_there(self, text: str) -> bytes:
        return await self._ask(paths.TOKENIZE, {"prompt": text, "add_special_tokens": False}) or b""

    async def _ask(self, route: str, body: Json) -> bytes | None:
        self.has_asked = True
        return await self._engines.asker.tokens(route, body, self._caller, self._salt)


def _decoded(fields: Fields, names: Iterable[str]) -> Json:
    values = ((name, msgspec.json.decode(fields[name])) for name in names if name in fields)
    return {name: value for name, value in values if value is not None}


def _only(items: Sequence[Any]) -> Any:
    (item,) = items
    return item
