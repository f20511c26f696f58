"""What in a streamed request decides how it can be continued. The engine judges the values."""

from operator import attrgetter
from typing import Any

import msgspec

from kvroute_router.pipeline.request import paths

# Each makes the reply depend on what is output and what is prompt, or adds something for each token.
_RULE_OUT_RESUMING = (
    *("frequency_penalty", "presence_penalty", "bad_words", "stop_regex", "use_beam_search"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("regex", "ebnf", "json_schema", "custom_logit_processor", "logits_processors"),
    *("echo", "prompt_logprobs", "top_logprobs", "return_token_ids", "return_prompt_text"),
    *("suffix", "truncate_prompt_tokens", "kv_transfer_params", "background"),
)

_values_that_rule_out = attrgetter(*_RULE_OUT_RESUMING)
_Others: Any = msgspec.defstruct("_Others", [(name, Any, None) for name in _RULE_OUT_RESUMING])


class Traits(_Others):  # type: ignore[misc]
    stream: Any = None
    temperature: Any = None
    top_k: Any = None
    seed: Any = None
    n: Any = None
    prompt: msgspec.Raw = msgspec.Raw()
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    logprobs: Any = None
    repetition_penalty: Any = None
    include_reasoning: Any = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    store: Any = None

    @property
    def is_greedy(self) -> bool:
        return bool(self.temperature == 0 or self.top_k == 1)

    @property
    def is_seeded(self) -> bool:
        # To vLLM and llama.cpp, -1 means none.
        return self.seed not in (None, -1)

    @property
    def stops(self) -> list[str]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or self.stop_sequences or ()
        return list(filter(None, given))

    def can_resume(self, engine: str, path: str) -> bool:
        """Whether the output so far may join the prompt."""
        if engine != "vllm" and (engine != "sglang" or path in (paths.MESSAGES, paths.RESPONSES)):
            return False
        formats = (
            self.response_format,
            *((each or {}).get("format") for each in (self.output_config, self.text)),
        )
        choice = self.tool_choice.get("type") if isinstance(self.tool_choice, dict) else self.tool_choice
        return not (
            any(_values_that_rule_out(self))
            or self.n not in (None, 1)
            or self._has_several_prompts()
            or (self.logprobs is not None and self.logprobs is not False)
            or self.include_reasoning is False
            or choice not in (None, "auto", "none")
            or any(each and each != {"type": "text"} for each in formats)
            # SGLang applies it to the output alone.
            or (engine == "sglang" and self.repetition_penalty not in (None, 1))
            # The stored response would lack its first half.
            or (path == paths.RESPONSES and self.store is not False)
        )

    def _has_several_prompts(self) -> bool:
        if bytes(memoryview(self.prompt)[:1]) != b"[":
            return False
        prompts = msgspec.json.decode(self.prompt, type=list[msgspec.Raw])
        return len(prompts) > 1 and not bytes(prompts[0]).isdigit()


_decode = msgspec.json.Decoder(Traits).decode


def read_traits(body: bytes) -> Traits | None:
    """None unless it asks for a stream."""
    try:
        traits = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return traits if traits.stream is True else None
