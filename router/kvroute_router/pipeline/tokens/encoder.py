"""A request's text as token ids, with every fault in it a RequestError."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import Any, TypeVar

import msgspec

from kvroute_protocols.apis.prompt_format import Chat, ContentError, PromptFormat, with_one_system
from kvroute_protocols.apis.schema import MAX_CHOICES, ChatRequest, CompletionRequest, TokenizeRequest
from kvroute_protocols.blocks import TOKEN_BYTES, pack_tokens
from kvroute_router.errors import RequestError, too_long
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.text.chat_prompt import ChatPrompt
from kvroute_router.text.model import TextModel
from kvroute_router.text.template import TemplateError
from kvroute_router.text.turn_cache import TurnCache
from kvroute_router.text.windows import PromptTooLongError

_FORMAT = PromptFormat()
T = TypeVar("T")


def chat_of(request: ChatRequest | TokenizeRequest) -> Chat:
    """Return what the chat template is given for a request, or raise RequestError."""
    messages: list[Any] = request.messages or []
    for number, message in enumerate(messages):
        if message.get("content") is None and message["role"] != "assistant":
            param = f"messages[{number}].content"
            raise RequestError(400, f"`{param}` is required.", param=param, code="missing_required_parameter")
    variables = request.chat_template_kwargs or {}
    if reserved := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        message = f"Give `{reserved.pop()}` at the top of the request, and not in `chat_template_kwargs`."
        raise RequestError(400, message, param="chat_template_kwargs")
    try:
        return _FORMAT.template_input(msgspec.structs.asdict(request))
    except ContentError as error:
        raise RequestError(400, str(error), param="messages", code="unsupported_content") from None


class PromptEncoder:
    """Tokenizes prompts for one model."""

    def __init__(
        self, model: ServedModel, executor: Executor | None, turns: TurnCache | None, limit: int | None = None
    ) -> None:
        """Reading stops once a text is past `limit` tokens, which is by default the model's context."""
        if model.text is None:
            raise RequestError(400, f"The router has no tokenizer for {model.name!r}.", code="no_tokenizer")
        self.text: TextModel = model.text
        self.card = model.card
        self._executor, self._turns = executor, turns
        self._limit = limit or self.card.context_length

    async def chat(self, chat: Chat, salt: str) -> ChatPrompt:
        """Return a chat's prompt. If the template refuses it, try again with one system message."""
        try:
            return await self._checked(
                self.text.encode_chat(chat, self._executor, salt=salt, limit=self._limit, turns=self._turns)
            )
        except RequestError as error:
            if error.code != "chat_template" or (merged := with_one_system(chat.messages)) == chat.messages:
                raise
        # Many templates allow only one system message, at the start, and agents send more.
        return await self.chat(msgspec.structs.replace(chat, messages=merged), salt)

    async def plain(self, prompt: str, salt: str, *, add_special_tokens: bool = True) -> bytes:
        """Return the tokens of a prompt that needs no template."""
        return await self._checked(
            self.text.encode_text(
                prompt,
                self._executor,
                add_special_tokens=add_special_tokens,
                salt=salt,
                limit=self._limit,
                turns=self._turns,
            )
        )

    def ids(self, tokens: list[int], param: str) -> bytes:
        """Pack token ids, after checking that they are the model's and no more than it can read."""
        if len(tokens) > self._limit:
            raise too_long(self._limit, f"`{param}` has {len(tokens)}")
        vocab_size = self.card.vocab_size or self.text.tokenizer.vocab_size
        if (highest := max(tokens, default=0)) >= vocab_size or min(tokens, default=0) < 0:
            token = highest if highest >= vocab_size else min(tokens)
            message = f"`{param}` has the token id {token}, but the model's go from 0 to {vocab_size - 1}."
            raise RequestError(400, message, param=param, code="invalid_value")
        return pack_tokens(tokens)

    async def each(self, prompts: list[str] | list[list[int]], salt: str) -> list[bytes]:
        """Return the packed ids of each of a completion's prompts."""
        encoded: list[bytes] = []
        for prompt in prompts:
            if encoded:
                # Each may be short enough to do on the loop, but not all of them in one go.
                await asyncio.sleep(0)
                if (tokens := len(encoded[-1]) // TOKEN_BYTES) > self._limit:
                    raise too_long(self._limit, f"a prompt has {tokens}")
            encoded.append(
                await self.plain(prompt, salt) if isinstance(prompt, str) else self.ids(prompt, "prompt")
            )
        return encoded

    async def _checked(self, encoding: Awaitable[T]) -> T:
        try:
            return await encoding
        except PromptTooLongError as error:
            raise too_long(self._limit, str(error)) from None
        except TemplateError as error:
            raise RequestError(400, str(error), param="messages", code="chat_template") from None


def prompts_of(request: CompletionRequest) -> list[str] | list[list[int]]:
    """Return a completion's prompts as a list, in whichever form they came."""
    if isinstance(request.prompt, str):
        return [request.prompt]
    items: list[Any] = request.prompt
    kinds = set(map(type, items))
    if len(kinds) > 1:
        raise RequestError(400, "`prompt` must be strings, ids or lists of ids, not a mix.", param="prompt")
    prompts = [items] if kinds == {int} else items
    if len(prompts) * (request.n or 1) > MAX_CHOICES:
        raise RequestError(400, f"Prompts times `n` may be at most {MAX_CHOICES}.", param="prompt")
    return prompts
