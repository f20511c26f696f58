"""What is particular to SGLang."""

from msgspec.structs import replace

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.generate import GENERATE
from kvroute_protocols.apis.messages import COUNT_TOKENS, MESSAGES
from kvroute_protocols.apis.messages.converter import MessagesConverter
from kvroute_protocols.apis.prompt_format import PromptFormat
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.apis.responses.converter import ResponsesConverter
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.base import NO_ABILITIES, Abilities, Engine, Get, Query
from kvroute_protocols.engines.sglang.events import SglangEvents
from kvroute_protocols.engines.sglang.handshake import BootstrapHandshake
from kvroute_protocols.engines.sglang.probe import SglangProbe
from kvroute_protocols.engines.sglang.prompts import SglangFormat, SglangMessages, SglangResponses
from kvroute_protocols.engines.token_ids import ASK_FOR_IDS

_ABILITIES: dict[Api, Abilities] = {
    CHAT: Abilities(takes_seed=True, takes_rank=True, resumes=True),
    COMPLETIONS: Abilities(takes_seed=True, takes_rank=True, streams_ids=True, resumes=True),
    MESSAGES: Abilities(takes_rank=True, hides_aborts=True),
    # There it would answer for an adapter with the base model.
    RESPONSES: Abilities(takes_rank=True, takes_adapter=False, takes_reply_id=True),
    GENERATE: Abilities(takes_rank=True),
}


class Sglang(Engine):
    """SGLang's HTTP server."""

    name = "sglang"
    title = "SGLang"
    probe = SglangProbe
    events = SglangEvents()
    handshake = BootstrapHandshake()
    output_only_options = (*Engine.output_only_options, "repetition_penalty")
    # It aborts every request whose id starts with that of one that hangs up. The rank is ours to choose.
    removed_fields = frozenset({"rid", "routed_dp_rank", "data_parallel_rank"})
    tenant_removed_fields = frozenset(
        {
            *("priority", "request_id", "session_id", "conversation_id", "routing_key", "custom_labels"),
            *("received_time", "external_trace_header", "log_metrics", "no_logs"),
        }
    )
    # These name another machine, another's blocks, session or adapter, or code. Releases add more of each.
    admin_fields = (
        r"bootstrap_.*|disagg_.*|decode_tp_size|encoder_(urls|handoff)|http_worker_ipc|supernode_peer"
        r"|mm_.*(hashes|labels)|need_wait_for_mm_inputs|num_items_assigned|.*embed_override.*"
        r"|session_params|lora(_path|_id)?|custom_logit_processor"
    )
    prompt_format = SglangFormat(part_separator=" ", old_thinking="dropped", thinking_switch="nothing")
    converters = {MessagesConverter: SglangMessages, ResponsesConverter: SglangResponses}
    can_tokenize = True
    text_prompt_options = ()

    def abilities(self, api: Api, card: WorkerCard) -> Abilities:
        abilities = _ABILITIES.get(api, NO_ABILITIES)
        return replace(abilities, takes_seed=False) if card.ignores_seeds else abilities

    def address_edits(self, api: Api, card: WorkerCard, model: str) -> Json:
        edits = super().address_edits(api, card, model)
        if api is GENERATE and edits:
            edits["lora_path"] = model
        if api is GENERATE and card.data_parallel_rank is not None:
            edits["routed_dp_rank"] = card.data_parallel_rank
        return edits

    def adapt(self, api: Api, body: Body, prompt_format: PromptFormat) -> None:
        # Claude Code always sends this, and it is refused for a model that has no switch for its thinking.
        is_refused = not prompt_format.takes_adaptive_thinking and api in (MESSAGES, COUNT_TOKENS)
        if is_refused and (body.get("thinking", Json) or {}).get("type") == "adaptive":
            body.remove(["thinking"])

    async def has_aborted(self, get: Get) -> bool:
        # It aborts when paused, which fails /ready but not /ping. When stopped, it fails both and drains.
        status = (await get("/ready"))[0]
        return not status or (status == 503 and (await get("/ping"))[0] == 200)

    def ids_edits(self, api: Api, prompt_ids: list[int]) -> Json | None:
        return {"prompt": prompt_ids, **ASK_FOR_IDS} if api is COMPLETIONS else None

    def text_edits(self, api: Api, messages: list[Json], text: str) -> Json | None:
        # It adds the text's tokens to the ordinary prompt, and gives the new ids in an event at the end.
        edits = {"continue_final_message": True, "return_output_ids_in_sglext": True}
        return {"messages": [*messages, {"role": "assistant", "content": text}], **edits}

    def output_ids_in(self, event: Json) -> list[int]:
        all_choices: list[list[int]] = (event.get("sglext") or {}).get("output_ids") or []
        return all_choices[0] if all_choices else super().output_ids_in(event)

    def chat_query(self, chat: Json) -> Query:
        # Its chat route has no such field, and here it would choose another rendering.
        return super().chat_query(
            {name: each for name, each in chat.items() if name != "add_generation_prompt"}
        )
