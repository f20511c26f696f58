"""A client's body, read just far enough to place it on an outside engine. The engine judges the rest."""

from typing import Any

import msgspec
from msgspec import Raw

from kvroute_protocols.messages import Sampling
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.engine_tokens import EngineTokens
from kvroute_router.pipeline.forward.prompts.trust import PromptTokens
from kvroute_router.pipeline.forward.stored_responses import OpenTurn, StoredResponses, new_response_id
from kvroute_router.pipeline.forward.tenancy import confine
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.openai_schema import (
    Limit,
    Nvext,
    decode_request,
    decoder_for,
    invalid_field,
)
from kvroute_router.pipeline.request.token_request import NO_PROMPT, TokenRequest

_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_PLACEMENT_FIELDS = ("backend_instance_id", "decode_worker_id", "agent_hints")
_WITHOUT_PROMPT = (paths.COUNT_TOKENS, paths.TOKENIZE, paths.DETOKENIZE)
# On the other routes an engine chooses the rank itself.
_WITH_RANK = (paths.CHAT, paths.COMPLETIONS, paths.MESSAGES, paths.RESPONSES, paths.GENERATE)
_UNSET = (Raw(b"null"), Raw(b"false"))

Fields = dict[str, Raw]
_Salts = str | list[str] | None


class ForwardedRequest(msgspec.Struct, kw_only=True):
    request: TokenRequest
    prompt: PromptTokens
    caller: Caller
    # The served name.
    model: str
    # What the engine gets, by way of `body_for`.
    path: str
    body: bytes
    # It continues a stored response whose engine we do not know; and the engine may store this one.
    may_be_elsewhere: bool = False
    is_stored: bool = False
    turn: OpenTurn | None = None
    # One streamed choice, whose times show how fast the engine is.
    is_timed: bool = False

    def body_for(self, member: Member, body: bytes) -> bytes:
        """With what this worker's engine must be told in the body: an adapter's own name, or the rank."""
        card = member.card
        changes: dict[str, Any] = {}
        if name := card.engine_model_names.get(self.model):
            changes["model"] = name
        if self.path == paths.GENERATE and card.engine == "sglang":
            if card.data_parallel_rank is not None:
                changes["routed_dp_rank"] = card.data_parallel_rank
            if name:
                changes["lora_path"] = self.model
        return msgspec.json.encode(msgspec.json.decode(body, type=Fields) | changes) if changes else body


async def read_request(
    model: ServedModel,
    path: str,
    body: bytes,
    caller: Caller,
    responses: StoredResponses,
    tokens: EngineTokens,
) -> ForwardedRequest:
    """Books nothing. A RequestError is about our own fields; the prompt never causes one."""
    given = decode_request(body, Fields)
    fields = given.copy()
    placement = caller.placement(_read_nvext(fields.pop("nvext", None)), _read(fields, "service_tier", str))
    salt = _put_salt(fields, caller)
    is_response = path == paths.RESPONSES
    if is_response:
        _check_response(model, fields, caller)
    confine(fields, caller)
    is_stored = is_response and _read(fields, "store", bool) is not False
    if is_stored and caller.tenant:
        fields["request_id"] = Raw(msgspec.json.encode(new_response_id(caller.tenant)))

    previous = _require(fields, "previous_response_id", str | None) if is_response else None
    if holder := responses.holder_of(previous, caller.tenant) if previous else None:
        placement["worker_id"] = holder.id
    earlier = responses.turns_of(previous) if previous else ()

    if path in _WITHOUT_PROMPT:
        prompt = PromptTokens(tokens=NO_PROMPT, source="estimate")
    else:
        prompt = await tokens.of(model, path, fields, earlier, caller, salt)
    has_many_prompts = (
        path == paths.COMPLETIONS and len(_read(fields, "prompt", list[str | list[Raw]]) or ()) > 1
    )
    loses_rank = path not in _WITH_RANK and any(m.card.data_parallel_rank for m in model.members.values())
    limits = (_read(fields, name, Limit) for name in _LIMIT_FIELDS)
    request = TokenRequest(
        request_id=caller.request_id,
        prompt=prompt.tokens,
        sampling=Sampling(max_tokens=next(filter(None, limits), None)),
        salt=salt,
        opaque=prompt.source == "estimate",
        tokens=prompt.source,
        tokens_note=prompt.note,
        bypasses_cache=loses_rank or fields.get("prompt_logprobs", _UNSET[0]) not in _UNSET,
        message_ends=prompt.message_ends,
        **placement,
    )
    keeps_turn = is_stored and earlier is not None and "input" in fields
    return ForwardedRequest(
        request=request,
        prompt=prompt,
        caller=caller,
        model=model.name,
        path=path,
        # Written anew for a tenant, so that no repeated key can carry another value past us.
        body=body if fields == given and not (salt or caller.has_key) else msgspec.json.encode(fields),
        may_be_elsewhere=bool(previous) and holder is None,
        is_stored=is_stored,
        turn=OpenTurn(earlier or (), bytes(fields["input"])) if keeps_turn else None,
        is_timed=(_read(fields, "n", int) or 1) == 1
        and not has_many_prompts
        and bool(_read(fields, "stream", bool)),
    )


def _check_response(model: ServedModel, fields: Fields, caller: Caller) -> None:
    if caller.tenant and fields.get("request_id", _UNSET[0]) not in _UNSET:
        # The engine would store the response under it, in place of another tenant's.
        raise RequestError(400, "With API keys, `request_id` cannot be chosen here.", param="request_id")
    if any(model.name in each.card.engine_model_names for each in model.members.values()):
        message = "SGLang would answer with the base model here. Ask this adapter on /v1/chat/completions."
        raise RequestError(400, message, param="model", code="unsupported_parameter")


def _read(fields: Fields, name: str, kind: Any) -> Any:
    """None if it is missing or odd."""
    try:
        return decoder_for(kind).decode(fields[name]) if name in fields else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _require(fields: Fields, name: str, kind: Any) -> Any:
    """None if it is missing."""
    try:
        return decoder_for(kind).decode(fields[name]) if name in fields else None
    except msgspec.ValidationError as error:
        raise invalid_field(error, name) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise RequestError(400, f"`{name}` is not valid JSON.", param=name) from None


def _read_nvext(raw: Raw | None) -> Nvext | None:
    if raw is None or not (given := _require({"nvext": raw}, "nvext", Fields | None)):
        return None
    if b"query_instance_id" in bytes(given.get("annotations", b"")):
        message = "A model on vLLM or SGLang has no dry run here. Post the body to /admin/route."
        raise RequestError(400, message, param="nvext.annotations", code="unsupported_parameter")
    nvext: Nvext = _require({"nvext": Raw(_subset(given, _PLACEMENT_FIELDS))}, "nvext", Nvext)
    return nvext


def _put_salt(fields: Fields, caller: Caller) -> str:
    """Replace the client's salt with ours. SGLang takes a list, with one for each prompt."""
    given = _require(fields, "cache_salt", _Salts)
    salts = [caller.salt(each) for each in given] if given and isinstance(given, list) else None
    salt = salts[0] if salts else caller.salt(given or None)
    if salts or salt:
        fields["cache_salt"] = Raw(msgspec.json.encode(salts or salt))
    return salt


def _subset(fields: Fields, names: tuple[str, ...]) -> bytes:
    return msgspec.json.encode({name: fields[name] for name in names if name in fields})
