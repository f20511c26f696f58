"""A client's body, read just far enough to place it on an outside engine. The engine judges the rest."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.messages import Sampling
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.forward.stand_in import stand_in_tokens
from kvroute_router.pipeline.forward.stored_responses import StoredResponses
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.encoder import PromptEncoder, chat_of, prompts_of
from kvroute_router.pipeline.request.openai_schema import (
    ChatRequest,
    CompletionRequest,
    Limit,
    Nvext,
    decode_request,
    invalid_field,
)
from kvroute_router.pipeline.request.token_request import NO_PROMPT, TokenRequest

_CHAT_FIELDS = ("messages", "tools", "add_generation_prompt", "chat_template_kwargs", "reasoning_effort")
# Each changes the engine's prompt in a way that we do not follow.
_PROMPT_CHANGERS = (
    *("chat_template", "continue_final_message", "documents"),
    *("truncate_prompt_tokens", "prompt_embeds", "lora_path"),
)
_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_PLACEMENT_FIELDS = ("backend_instance_id", "decode_worker_id", "agent_hints")
_UNSET = (Raw(b"null"), Raw(b"false"))
_INLINE_BODY_BYTES = 256 * 1024

Fields = dict[str, Raw]


class ForwardedRequest(msgspec.Struct, kw_only=True):
    request: TokenRequest
    caller: Caller
    # What the engine gets.
    path: str
    body: bytes
    # It continues a stored response whose engine we do not know; and the engine may store this one.
    may_be_elsewhere: bool = False
    is_stored: bool = False
    # One streamed choice, whose times show how fast the engine is.
    is_timed: bool = False


async def read_request(
    model: ServedModel,
    path: str,
    body: bytes,
    caller: Caller,
    responses: StoredResponses,
    executor: Executor | None,
) -> ForwardedRequest:
    """Sends and books nothing. A RequestError is about our own fields; the prompt never causes one."""
    given = decode_request(body, Fields)
    fields = given.copy()
    placement = caller.placement(_read_nvext(fields.pop("nvext", None)))
    salt = _put_salt(fields, caller)
    _drop_full_report(fields)
    is_response = path == paths.RESPONSES
    if is_response and caller.tenant and fields.get("request_id", _UNSET[0]) not in _UNSET:
        # The engine would store the response under it, in place of another tenant's.
        raise RequestError(400, "With API keys, `request_id` cannot be chosen here.", param="request_id")

    previous = _require(fields, "previous_response_id", str | None) if is_response else None
    if holder := responses.holder_of(previous, caller.tenant) if previous else None:
        placement["worker_id"] = holder.id

    prompt, is_exact, message_ends = await _prompt_of(executor, model, path, fields, salt, len(body))
    is_single = (_read(fields, "n", int) or 1) == 1 and (is_exact or path != paths.COMPLETIONS)
    limits = (_read(fields, name, Limit) for name in _LIMIT_FIELDS)
    request = TokenRequest(
        request_id=caller.request_id,
        prompt=prompt,
        sampling=Sampling(max_tokens=next(filter(None, limits), None)),
        salt=salt,
        opaque=not is_exact,
        message_ends=message_ends,
        **placement,
    )
    return ForwardedRequest(
        request=request,
        caller=caller,
        path=path,
        # Written anew whenever there is a salt, so that no repeated key can carry another past us.
        body=body if fields == given and not salt else msgspec.json.encode(fields),
        may_be_elsewhere=bool(previous) and holder is None,
        is_stored=is_response and _read(fields, "store", bool) is not False,
        is_timed=is_single and bool(_read(fields, "stream", bool)),
    )


def _read(fields: Fields, name: str, kind: Any) -> Any:
    """None if it is missing or odd."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(fields[name], type=kind) if name in fields else None
    return None


def _require(fields: Fields, name: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(fields.get(name, b"null"), type=kind)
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
    given = _require(fields, "cache_salt", str | list[str] | None)
    salts = [caller.salt(each) for each in given] if given and isinstance(given, list) else None
    salt = salts[0] if salts else caller.salt(given or None)
    if salts or salt:
        fields["cache_salt"] = Raw(msgspec.json.encode(salts or salt))
    return salt


def _drop_full_report(fields: Fields) -> None:
    """It makes vLLM announce hits as new copies, which the index would go on crediting after eviction."""
    extra = _read(fields, "vllm_xargs", Fields)
    if extra and extra.pop("kv_cache_report_mode", None) is not None:
        fields["vllm_xargs"] = Raw(msgspec.json.encode(extra))


def _subset(fields: Fields, names: tuple[str, ...]) -> bytes:
    return msgspec.json.encode({name: fields[name] for name in names if name in fields})


async def _prompt_of(
    executor: Executor | None, model: ServedModel, path: str, fields: Fields, salt: str, body_bytes: int
) -> tuple[bytes, bool, Callable[[], list[int]] | None]:
    """The tokens, whether they are the engine's own, and where a chat's messages end."""
    if path in (paths.COUNT_TOKENS, paths.TOKENIZE, paths.DETOKENIZE):
        return NO_PROMPT, False, None
    if all(fields.get(name, _UNSET[0]) in _UNSET for name in _PROMPT_CHANGERS):
        # Images, a template that fails, a tokenizer that does: whatever it is, the engine may yet manage.
        with suppress(Exception):
            if path == paths.CHAT and not _read(fields, "add_special_tokens", bool):
                chat = chat_of(msgspec.json.decode(_subset(fields, _CHAT_FIELDS), type=ChatRequest))
                if chat.tools and next(iter(model.members.values())).card.engine == "vllm":
                    chat.tools = list(map(_as_vllm_renders, chat.tools))
                rendered = await PromptEncoder(model, executor).chat(chat, salt)
                if rendered.tokens:
                    return rendered.tokens, True, rendered.message_ends
            elif path == paths.COMPLETIONS:
                prompts = await _completion_prompts(executor, model, fields)
                if tokens := b"".join(prompts):
                    # Of several prompts, all count as load but only the first can match.
                    return tokens, len(prompts) == 1, None
    # Far more than this would be refused, and meanwhile count as an absurd load.
    max_tokens = 2 * model.card.context_length
    if body_bytes <= _INLINE_BODY_BYTES:
        return stand_in_tokens(fields, max_tokens), False, None
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(executor, stand_in_tokens, fields, max_tokens), False, None


async def _completion_prompts(executor: Executor | None, model: ServedModel, fields: Fields) -> list[bytes]:
    prompts = prompts_of(msgspec.json.decode(_subset(fields, ("prompt",)), type=CompletionRequest))
    add_special_tokens = _read(fields, "add_special_tokens", bool) is not False
    encoded = []
    for prompt in prompts:
        if isinstance(prompt, str):
            encoder = PromptEncoder(model, executor)
            encoded.append(await encoder.plain(prompt, add_special_tokens=add_special_tokens))
        else:
            encoded.append(pack_tokens(prompt))
        if len(prompts) > 1:
            await asyncio.sleep(0)
    return encoded


def _as_vllm_renders(tool: dict[str, Any]) -> dict[str, Any]:
    """vLLM hands the template its own record of a tool: these keys, in this order, with nulls."""
    given = tool["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}
