"""OpenAI's requests as our own workers take them. Every other API is converted to one of these.

A null means the same as leaving a field out.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from kvroute_protocols.messages import ProcessId

MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Limit = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
Name = Annotated[str, Meta(max_length=1024)]
Ignored = Annotated[Any, Meta(description="Accepted for compatibility; has no effect.")]


class Strict(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An object in which an unknown field is an error, so that nothing is ignored in silence."""


class AgentHints(Strict):
    """Dynamo's hints about a request's urgency and its expected output length (`osl`)."""

    latency_sensitivity: Annotated[float, Meta(ge=-3600, le=3600)] | None = None
    osl: Limit | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None


class CacheControl(Strict):
    """Asks for the prompt's blocks to stay in the cache for a while."""

    type: Literal["ephemeral"] = "ephemeral"
    ttl: Annotated[str, Meta(pattern=r"^[0-9]{1,9}[smh]?$")] | None = None

    def ttl_s(self) -> float:
        """Return the time in seconds, kept between five minutes and an hour."""
        ttl = (self.ttl or "0").strip()
        seconds = int(ttl.rstrip("smh")) * {"m": 60, "h": 3600}.get(ttl[-1], 1)
        return min(max(seconds, 300), 3600)


class Nvext(Strict):
    """Dynamo's extensions to a request."""

    backend_instance_id: ProcessId | None = None
    prefill_worker_id: ProcessId | None = None
    decode_worker_id: ProcessId | None = None
    token_data: list[Count] | None = None
    greed_sampling: bool | None = None
    use_raw_prompt: bool | None = None
    cache_control: CacheControl | None = None
    agent_hints: AgentHints | None = None
    annotations: list[Literal["query_instance_id", "query_instance_id:"]] | None = None
    extra_fields: list[Literal["worker_id", "timing"]] | None = None


class StreamOptions(Strict):
    """What a stream carries besides its output."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Ignored = None


class JsonSchemaFormat(msgspec.Struct):
    """The schema that a reply must match."""

    schema: dict[str, Any] | None = None


class ResponseFormat(Strict):
    """Whether a reply is free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class GenerationRequest(Strict, kw_only=True):
    """The fields that chats and completions share."""

    model: Name | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=32)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: (
        Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None
    ) = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Name | None = None
    nvext: Nvext | None = None
    service_tier: Name | None = None
    user: Ignored = None


class CalledFunction(TypedDict):
    """The name and arguments of an earlier tool call."""

    name: str
    arguments: NotRequired[str | dict[str, Any] | None]


class ToolCall(TypedDict):
    """A call that the assistant made in an earlier turn."""

    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class ChatMessage(TypedDict):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[dict[str, Any]] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[list[ToolCall] | None]
    tool_call_id: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]


class Function(msgspec.Struct):
    """A function that the model may call, with the schema of its arguments."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}$(?!\n)")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    """One entry of a request's `tools`."""

    type: Literal["function"]
    function: Function


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=16384)]
# Plain objects, because templates print them in the client's own key order.
Tools = Annotated[list[dict[str, Any]], Meta(max_length=512)]


class ChatRequest(GenerationRequest, kw_only=True):
    """A request to continue a conversation."""

    messages: Messages
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: Name | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] | None = None
    metadata: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    store: Ignored = None
    verbosity: Literal["medium"] | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    """A request to continue one or more prompts, given as text or as token ids."""

    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)]
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None
    # Only with `echo` does zero make sense: it scores the prompt.
    max_tokens: Count | None = None


class TokenizeRequest(Strict):
    """A request for the token ids of a prompt or a chat."""

    model: Name | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeRequest(Strict, kw_only=True):
    """A request for the text of token ids."""

    model: Name | None = None
    tokens: list[Count]
