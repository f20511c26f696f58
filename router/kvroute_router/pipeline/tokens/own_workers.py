"""Requests for a model on our own workers, where the router does all that has to do with text."""

import random
from concurrent.futures import Executor
from typing import Any

import msgspec

from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.dispatch import Dispatch
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.encoder import PromptEncoder, chat_of
from kvroute_router.pipeline.request.openai_schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
    decode_request,
)
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.tokens.carrier import TokenCarrier
from kvroute_router.pipeline.tokens.prepare import Plan, prepare
from kvroute_router.settings.router import RouterSettings

# /tokenize is how a client learns that a text is too long, so it reads past the context.
_TOKENIZE_LIMIT = 2**20


class OwnWorkers(msgspec.Struct):
    settings: RouterSettings
    new_lifecycle: NewLifecycle
    dispatch: Dispatch
    rng: random.Random
    executor: Executor | None

    async def plan(self, model: ServedModel, path: str, body: bytes, caller: Caller) -> Plan:
        if path not in (paths.CHAT, paths.COMPLETIONS):
            message = f"{path} is not supported for {model.name!r}. It needs a model on vLLM or SGLang."
            raise RequestError(400, message, code="unsupported_route")
        is_chat = path == paths.CHAT
        request = decode_request(body, ChatRequest) if is_chat else decode_request(body, CompletionRequest)
        return await prepare(model, request, caller, self.executor, self.rng)

    async def generate(self, model: ServedModel, request: TokenRequest) -> TokenCarrier:
        """Place the request and send it. Cancelling this leaves nothing behind."""
        carrier = TokenCarrier(model, request, self.new_lifecycle, self.dispatch, self.settings, self.rng)
        await carrier.lifecycle.start()
        return carrier

    async def tokenize(self, model: ServedModel, body: bytes, caller: Caller) -> dict[str, Any]:
        request = decode_request(body, TokenizeRequest)
        encoder = PromptEncoder(model, self.executor, _TOKENIZE_LIMIT)
        if (request.prompt is None) == (request.messages is None):
            raise RequestError(400, "Give either `prompt` or `messages`.", param="prompt")
        if request.prompt is not None:
            ids = await encoder.plain(
                request.prompt, add_special_tokens=request.add_special_tokens is not False
            )
        elif request.add_special_tokens:
            raise RequestError(
                400, "A chat's special tokens come from its template.", param="add_special_tokens"
            )
        else:
            ids = (await encoder.chat(chat_of(request), caller.salt(None))).tokens
        tokens = unpack_tokens(ids)
        return {"count": len(tokens), "max_model_len": encoder.card.context_length, "tokens": tokens}

    def detokenize(self, model: ServedModel, body: bytes) -> dict[str, Any]:
        request, encoder = decode_request(body, DetokenizeRequest), PromptEncoder(model, self.executor)
        encoder.ids(request.tokens, "tokens")
        return {"prompt": encoder.text.tokenizer.decode(request.tokens)}
