"""The options of a streamed request that decide how it can be continued. The engine judges their values."""

from typing import Any

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.base import Engine

# Each makes the reply depend on what is output and what is prompt, or adds something for each token.
_RULE_OUT_RESUMING = frozenset(
    {
        *("bad_words", "stop_regex", "use_beam_search", "thinking_token_budget", "repetition_detection"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("regex", "ebnf", "json_schema", "custom_logit_processor", "logits_processors", "output_format"),
        *("echo", "prompt_logprobs", "top_logprobs", "return_token_ids", "return_prompt_text"),
        *("suffix", "truncate_prompt_tokens", "kv_transfer_params", "background", "previous_response_id"),
        *("include_stop_str_in_output", "no_stop_trim", "continue_final_message"),
    }
)
# By field, the values with which a reply can be resumed. It also can if the field is not given.
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "include_reasoning": (True,),
    "skip_special_tokens": (True,),
    "stream_reasoning": (True,),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
    "repetition_penalty": (1,),
}
_CHECKED_FOR_ALL = ("n", "include_reasoning", "skip_special_tokens", "stream_reasoning", "response_format")


class SamplingOptions:
    """A request's options on one engine, which fills in its own defaults."""

    def __init__(self, api: Api, body: Body, engine: Engine, card: WorkerCard) -> None:
        self._api, self._body, self._engine, self._card = api, body, engine, card

    @property
    def is_greedy(self) -> bool:
        return bool(self._value("temperature") == 0 or self._value("top_k") == 1)

    @property
    def is_seeded(self) -> bool:
        """Whether the client has given a seed that the engine heeds. To vLLM and llama.cpp, -1 means none."""
        has_seed = "seed" in self._body.fields and self._body.get("seed") not in (None, -1)
        return has_seed and self._engine.abilities(self._api, self._card).takes_seed

    @property
    def stops(self) -> list[str]:
        given = self._body.get(self._api.stop_field, str | list[str]) or []
        return [stop for stop in ([given] if isinstance(given, str) else given) if stop]

    @property
    def limit(self) -> int | None:
        """The most tokens that the reply may have."""
        if given := self._api.limit_in(self._body):
            return given[1]
        return self._api.default_limit or int(self._card.sampling_defaults.get("max_new_tokens", 0)) or None

    def allow_resuming(self) -> bool:
        """Return whether the reply would go on as it should if its output so far joined the prompt."""
        api, body, defaults = self._api, self._body, self._card.sampling_defaults
        given = body.fields.keys()
        if any(body.get(name) for name in given & _RULE_OUT_RESUMING):
            return False
        for name in (*_CHECKED_FOR_ALL, *self._engine.output_only_options):
            if (name in given or name in defaults) and self._value(name) not in (
                None,
                *_HARMLESS_VALUES[name],
            ):
                return False
        choice = body.get("tool_choice") if "tool_choice" in given else None
        formats = [(body.get(name, dict) or {}).get("format") for name in given & {"output_config", "text"}]
        return not (
            (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none")
            or any(each and each != {"type": "text"} for each in formats)
            # On completions, 0 asks for the sampled token's log probability.
            or body.is_set("logprobs")
            # The stored reply would lack its first half.
            or api.is_stored(body)
        )

    def _value(self, name: str) -> Any:
        value = self._body.get(name)
        return self._card.sampling_defaults.get(name) if value is None else value
