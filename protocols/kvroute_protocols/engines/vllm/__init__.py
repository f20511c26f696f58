"""What is particular to vLLM."""

from contextlib import suppress

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.messages.converter import MessagesConverter
from kvroute_protocols.apis.prompt_format import PromptFormat, template_variables
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.apis.responses.converter import ResponsesConverter, description_with_grammar
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.apis.token_route import TOKEN_ROUTE
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.base import NO_ABILITIES, Abilities, Engine, Get, Query
from kvroute_protocols.engines.token_ids import ASK_FOR_IDS
from kvroute_protocols.engines.vllm.events import VllmEvents
from kvroute_protocols.engines.vllm.handshake import NixlHandshake
from kvroute_protocols.engines.vllm.images import VllmImages
from kvroute_protocols.engines.vllm.probe import VllmProbe
from kvroute_protocols.engines.vllm.prompts import VllmFormat, VllmMessages, VllmResponses
from kvroute_protocols.errors import RequestError

# No release is ruled out, since the ids that it echoes show whether it has taken a reply that was sent back.
_WITH_IDS = Abilities(takes_seed=True, takes_rank=True, streams_ids=True, resumes=True)
_ABILITIES: dict[Api, Abilities] = {
    CHAT: _WITH_IDS,
    COMPLETIONS: _WITH_IDS,
    TOKEN_ROUTE: Abilities(takes_rank=True),
    MESSAGES: Abilities(takes_rank=True),
    RESPONSES: Abilities(takes_seed=True, takes_rank=True, takes_reply_id=True, hides_aborts=True),
}
_REPORT_MODE = "kv_cache_report_mode"


class Vllm(Engine):
    """vLLM's OpenAI-compatible server."""

    name = "vllm"
    title = "vLLM"
    probe = VllmProbe
    events = VllmEvents()
    handshake = NixlHandshake()
    checks_model_name = True
    tenant_removed_fields = frozenset({"priority", "request_id", "session_id"})
    # These name another machine, another request's blocks or media, or code. Releases add more of each.
    admin_fields = r".*_transfer_params|kv_hints|logits_processors|features"
    prompt_format = VllmFormat()
    image_format = VllmImages()
    converters = {MessagesConverter: VllmMessages, ResponsesConverter: VllmResponses}
    can_tokenize = True
    may_hide_chats = True

    def abilities(self, api: Api, card: WorkerCard) -> Abilities:
        return _ABILITIES.get(api, NO_ABILITIES)

    def report_hits_edits(self, api: Api, body: Body, card: WorkerCard) -> Json | None:
        """Return the edits that make vLLM report a request's hits as events, or None if it must not."""
        if card.is_hybrid:
            # The mode would falsify the events of window and state layers, for every subscriber.
            return None
        if api is TOKEN_ROUTE:
            options = body.get("sampling_params", Json) or {}
            extra = _extra_args(options) | {_REPORT_MODE: "full"}
            return {"sampling_params": options | {"extra_args": extra}}
        extra = body.get("vllm_xargs", Json) or {}
        return {"vllm_xargs": extra | {_REPORT_MODE: "full"}} if api in _ABILITIES else {}

    def sanitize(self, body: Body) -> None:
        """Remove a client's own request for hits to be reported as events."""
        # It makes vLLM announce hits as new copies, which the index would go on crediting after eviction.
        if "vllm_xargs" in body.fields and _REPORT_MODE in (extra := body.get("vllm_xargs", Json) or {}):
            del extra[_REPORT_MODE]
            body.set("vllm_xargs", extra)
        if "sampling_params" in body.fields:
            options = body.get("sampling_params", Json) or {}
            if _extra_args(options).pop(_REPORT_MODE, None) is not None:
                body.set("sampling_params", options)

    def adapt(self, api: Api, body: Body, prompt_format: PromptFormat) -> None:
        # It refuses a custom tool that has a grammar, as Codex's do. The model is told the grammar instead.
        if api is RESPONSES and b'"grammar"' in bytes(body.fields.get("tools", b"")):
            with suppress(RequestError, *MISSHAPEN):
                body.set("tools", list(map(_without_grammar, body.require("tools", list[Json]))))

    async def has_aborted(self, get: Get) -> bool:
        # It aborts when it is stopped without a --shutdown-timeout, and by default when it is paused.
        return (await get("/health"))[0] != 200 or b"true" in (await get("/is_paused"))[1]

    def ids_edits(self, api: Api, prompt_ids: list[int]) -> Json | None:
        if api is COMPLETIONS:
            return {"prompt": prompt_ids, **ASK_FOR_IDS}
        return {"kv_transfer_params": {"prompt_token_ids": prompt_ids}, **ASK_FOR_IDS}

    def text_edits(self, api: Api, messages: list[Json], text: str) -> Json | None:
        edits = {"continue_final_message": True, "add_generation_prompt": False, **ASK_FOR_IDS}
        return {"messages": [*messages, {"role": "assistant", "content": text}], **edits}

    def chat_query(self, chat: Json) -> Query:
        """Return the call that asks for a chat's tokens, as the chat route would make them."""
        # The chat route translates the effort and `reasoning_content`, and /tokenize does not.
        messages = [
            {**each, "reasoning": each["reasoning_content"]}
            if each.get("reasoning") is None and "reasoning_content" in each
            else each
            for each in chat["messages"]
        ]
        return super().chat_query(
            chat | {"messages": messages, "chat_template_kwargs": template_variables(chat)}
        )

    def render_query(self, api: Api, request: Json) -> Query | None:
        return f"{api.path}/render", request | {"max_tokens": 1} if api is MESSAGES else request


def _without_grammar(tool: Json) -> Json:
    if tool["type"] != "custom" or (tool.get("format") or {}).get("type") != "grammar":
        return tool
    return tool | {"description": description_with_grammar(tool), "format": {"type": "text"}}


def _extra_args(options: Json) -> Json:
    """Return what the token route has in place of `vllm_xargs`."""
    return extra if isinstance(extra := options.get("extra_args"), dict) else {}
