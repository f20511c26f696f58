"""Requests for a model on our own workers, where the router does all that has to do with text."""

import random
import secrets
from concurrent.futures import Executor
from functools import partial

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.schema import ChatRequest, DetokenizeRequest, TokenizeRequest
from kvroute_protocols.blocks import TOKEN_BYTES, unpack_tokens
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.dispatch import Dispatch
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.tokens.carrier import TokenCarrier
from kvroute_router.pipeline.tokens.encoder import PromptEncoder, chat_of
from kvroute_router.pipeline.tokens.own_responses import OwnResponses
from kvroute_router.pipeline.tokens.prepare import NO_NVEXT, Plan, prepare
from kvroute_router.settings.router import RouterSettings

# Counting is how a client learns that a text is too long, so it reads past the context.
_TOKENIZE_LIMIT = 2**20


class OwnWorkers(msgspec.Struct):
    """The parts that all requests to our own workers share."""

    settings: RouterSettings
    new_lifecycle: NewLifecycle
    dispatch: Dispatch
    responses: OwnResponses
    rng: random.Random
    executor: Executor | None

    async def plan(self, model: ServedModel, api: Api, body: Body, caller: Caller) -> Plan:
        """Check and tokenize a request. All that is the client's fault is raised here, as a RequestError."""
        if api.writer is None:
            raise _unsupported(model, api)
        previous_id, is_stored = api.previous_id(body), api.is_stored(body)
        earlier = self.responses.turns_of(previous_id, caller.tenant) if previous_id else ()
        request, ignored = api.generation(body, earlier)
        body.forget_values()
        encoder = PromptEncoder(model, self.executor, caller.turns)
        # A client can choose its request's id, but must not choose the id that a reply is stored under.
        reply_id = secrets.token_hex(24) if is_stored else caller.request_id
        writer = api.writer(body, reply_id, model.name, encoder.text.pieces)
        caller.reply_id = writer.reply_id
        return Plan(
            model=model,
            choices=await prepare(encoder, request, caller, self.rng),
            nvext=request.nvext or NO_NVEXT,
            ignored=ignored,
            writer=writer,
            store=partial(self.responses.add, body, previous_id, earlier, caller.tenant)
            if is_stored
            else None,
        )

    async def generate(self, model: ServedModel, request: TokenRequest) -> TokenCarrier:
        """Place the request and send it. Cancelling this leaves nothing behind."""
        carrier = TokenCarrier(model, request, self.new_lifecycle, self.dispatch, self.settings, self.rng)
        await carrier.lifecycle.start()
        return carrier

    async def answer_from_tokenizer(self, model: ServedModel, api: Api, body: Body, caller: Caller) -> Json:
        """Answer a request that needs no worker: for a prompt's tokens, their count, or the text of ids."""
        encoder, salt = PromptEncoder(model, self.executor, caller.turns, _TOKENIZE_LIMIT), caller.salt(None)
        if api.converter is not None:
            chat, _ = api.generation(body, ())
            assert isinstance(chat, ChatRequest)
            return api.count_reply(len((await encoder.chat(chat_of(chat), salt)).tokens) // TOKEN_BYTES)
        if api.schema not in (TokenizeRequest, DetokenizeRequest):
            raise _unsupported(model, api)
        request: TokenizeRequest | DetokenizeRequest = body.decode(api.schema)
        if isinstance(request, DetokenizeRequest):
            PromptEncoder(model, self.executor, caller.turns).ids(request.tokens, "tokens")
            return {"prompt": encoder.text.tokenizer.decode(request.tokens)}
        if (request.prompt is None) == (request.messages is None):
            raise RequestError(400, "Give either `prompt` or `messages`.", param="prompt")
        if request.prompt is not None:
            ids = await encoder.plain(
                request.prompt, salt, add_special_tokens=request.add_special_tokens is not False
            )
        elif request.add_special_tokens:
            raise RequestError(
                400, "A chat's special tokens come from its template.", param="add_special_tokens"
            )
        else:
            ids = (await encoder.chat(chat_of(request), salt)).tokens
        tokens = unpack_tokens(ids)
        return {"count": len(tokens), "max_model_len": encoder.card.context_length, "tokens": tokens}


def _unsupported(model: ServedModel, api: Api) -> RequestError:
    message = f"{api.path} is not supported for {model.name!r}. It needs a model on an outside engine."
    return RequestError(400, message, code="unsupported_route")
