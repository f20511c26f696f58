"""A client's body, read just far enough to place it on an outside engine. The engine judges the rest."""

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json, decode_request
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.apis.schema import Nvext
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.messages import Sampling
from kvroute_router.errors import RequestError, too_long
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.forward.media import confine_media
from kvroute_router.pipeline.forward.stored_responses import StoredResponses, new_response_id
from kvroute_router.pipeline.forward.tenancy import Confinement
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.token_request import NO_PROMPT, TokenRequest
from kvroute_router.settings.router import RouterSettings

_PLACEMENT_FIELDS = ("backend_instance_id", "decode_worker_id", "prefill_worker_id", "agent_hints")
# A reply of this length ends well within a handle's lease.
_SHORT_REPLY_TOKENS = 256


class ForwardedRequest(msgspec.Struct, kw_only=True):
    """A request that is ready to be placed on an outside engine."""

    request: TokenRequest
    prompt: PromptTokens
    caller: Caller
    api: Api
    body: Body
    # After one engine's 404 another may have what it names: a stored response, or an adapter.
    may_be_elsewhere: bool = False
    # The engine may store its reply.
    is_stored: bool = False
    # The turns of the stored response that it continues, or None if they are not known.
    earlier: tuple[Turn, ...] | None = ()
    # It is one streamed choice, whose times show how fast the engine is.
    is_timed: bool = False


class RequestReader:
    """Takes out of a body what is meant for the router or not allowed, and finds its prompt's tokens."""

    def __init__(self, settings: RouterSettings, responses: StoredResponses, tokens: EngineTokens) -> None:
        self._responses, self._tokens = responses, tokens
        self._context_length, self._enforces_splits = settings.context_length, settings.enforce_disagg
        self._media_domains = frozenset(map(str.lower, settings.engines.allowed_media_domains))
        self._confinement = Confinement()

    async def read(self, model: ServedModel, api: Api, body: Body, caller: Caller) -> ForwardedRequest:
        """Return the request, or raise RequestError for a rule of ours. Nothing is booked."""
        placement = caller.placement(_take_nvext(body), body.get("service_tier", str))
        if api.admin_only and not caller.may_name_workers:
            message = f"{api.path} needs an admin key, since the engine cannot keep tenants apart on it."
            raise RequestError(403, message, code="admin_only")
        # No route that takes a form has a salt.
        salt, is_stored = "" if api.takes_form else _put_salt(body, caller), api.is_stored(body)
        if is_stored and caller.tenant and body.is_set("request_id"):
            # The engine would store the response under it, in place of another tenant's.
            raise RequestError(400, "With API keys, `request_id` cannot be chosen here.", param="request_id")
        self._confinement.apply(body, caller)
        confine_media(body, caller, self._media_domains)
        if caller.has_key:
            body.drop_repeated_fields()

        card = model.first_member.card
        abilities = ENGINES[card.engine].abilities(api, card)
        if is_stored and (caller.tenant or (caller.is_streamed and abilities.takes_reply_id)):
            # A stream may have to open, and so to name its response, before any engine has the request.
            caller.reply_id = body.get("request_id", str) or new_response_id(caller.tenant)
            body.set("request_id", caller.reply_id)
        if not abilities.takes_adapter and model.name in card.engine_model_names:
            message = "The engine would answer with the base model here. Ask this adapter in a chat."
            raise RequestError(400, message, param="model", code="unsupported_parameter")
        previous = api.previous_id(body)
        if holder := self._responses.holder_of(previous, caller.tenant) if previous else None:
            placement["worker_id"] = holder.id
        earlier = self._responses.turns_of(previous, caller.tenant) if previous else ()

        self._tokens.adapt(model, api, body)
        if api.runs_model:
            prompt = await self._tokens.of(model, api, body, earlier, caller, salt)
        else:
            prompt = PromptTokens(tokens=NO_PROMPT, source="estimate")
        if self._context_length is not None and prompt.is_single:
            _keep_within(self._context_length, api, body, prompt)
        body.forget_values()
        # On such a route the engine chooses the rank itself.
        loses_rank = not abilities.takes_rank and any(
            m.card.data_parallel_rank for m in model.members.values()
        )
        limit, options = api.limit_in(body), api.options_in(body)
        request = TokenRequest(
            request_id=caller.request_id,
            prompt=prompt.tokens,
            sampling=Sampling(max_tokens=limit[1] if limit else None),
            salt=salt,
            runs_model=api.runs_model,
            opaque=prompt.source == "estimate",
            tokens=prompt.source,
            tokens_note=prompt.note,
            bypasses_cache=loses_rank or caller.is_model_unlisted or options.is_set("prompt_logprobs"),
            split_obstacle=self._split_obstacle(model, api, body, prompt),
            **placement,
        )
        is_adapter = caller.is_model_unlisted or model.name != card.model.name
        return ForwardedRequest(
            request=request,
            prompt=prompt,
            caller=caller,
            api=api,
            body=body,
            may_be_elsewhere=holder is None and (bool(previous) or is_adapter),
            is_stored=is_stored,
            earlier=earlier,
            is_timed=caller.is_streamed and prompt.is_single and (options.get("n", int) or 1) == 1,
        )

    def _split_obstacle(self, model: ServedModel, api: Api, body: Body, prompt: PromptTokens) -> str:
        """Return a sentence on why the request is not to be split, or nothing if it may be."""
        if not (model.eligible.has_roles or self._enforces_splits):
            return "It arrived before any prefill engine had joined."
        if (handshake := ENGINES[model.first_member.card.engine].handshake) is None:
            return "Its engines have no handshake."
        if obstacle := handshake.obstacle(api, body):
            return obstacle
        limit = api.limit_in(body)
        is_seen_soon = body.get("stream") is True or (limit is not None and limit[1] <= _SHORT_REPLY_TOKENS)
        if is_seen_soon or handshake.is_simultaneous or self._enforces_splits:
            return ""
        decoders = (each for each in model.members.values() if each.card.role != "prefill")
        if prompt.source == "estimate" or all(each.worker.approximate for each in decoders):
            return (
                "It may be long and is not streamed, and no events would show that its blocks came in time."
            )
        return ""


def _keep_within(context_length: int, api: Api, body: Body, prompt: PromptTokens) -> None:
    """Enforce --context-length, of which the engine knows nothing."""
    limit, room = api.limit_in(body), context_length - prompt.num_tokens
    options = api.options_in(body)
    # A limit of 0 asks only for the prompt's scores.
    only_scores = any(options.get(name, int) == 0 for name in api.limit_fields)
    is_open_ended = bool(api.limit_fields) and not (limit or only_scores)
    if (limit[1] if limit else is_open_ended) > room:
        reply = f" and the reply needs {limit[1] if limit else 'at least 1'}" * bool(limit or is_open_ended)
        raise too_long(context_length, f"the prompt has {prompt.num_tokens}{reply}")
    if is_open_ended:
        api.set_limit(body, min(room, api.default_limit or room))


def _take_nvext(body: Body) -> Nvext | None:
    """Remove Dynamo's extensions from the body, and return those that apply to an outside engine."""
    if "nvext" not in body.fields:
        return None
    given = body.require("nvext", Json | None) or {}
    body.remove(["nvext"])
    if "query_instance_id" in str(given.get("annotations")):
        message = "A model on outside engines has no dry run here. Post the body to /admin/route."
        raise RequestError(400, message, param="nvext.annotations", code="unsupported_parameter")
    known = {name: given[name] for name in _PLACEMENT_FIELDS if name in given}
    return decode_request(msgspec.json.encode(known), Nvext, within="nvext")


def _put_salt(body: Body, caller: Caller) -> str:
    """Replace the client's salt with ours, and return it. SGLang takes a list, with one for each prompt."""
    given = body.require("cache_salt", str | list[str] | None)
    salts = [caller.salt(each) for each in given] if given and isinstance(given, list) else None
    salt = salts[0] if salts else caller.salt(given or None)
    if salts or salt:
        body.set("cache_salt", salts or salt)
    return salt
