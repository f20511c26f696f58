"""A request for a response, as far as our own workers check it before it is converted to a chat."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvroute_protocols.apis.schema import Ignored, Limit, Name, Share, Temperature, Tools


class Reasoning(msgspec.Struct):
    """How much the model is asked to reason."""

    effort: Name | None = None


class ResponsesRequest(msgspec.Struct, kw_only=True):
    """A request to continue a conversation, which may begin with a stored response."""

    model: Name | None = None
    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=16384)]
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: Limit | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: dict[str, Any] | None = None
    background: bool | None = None
    # These name what only OpenAI stores, and ignoring one would give a wrong answer.
    conversation: None = None
    prompt: None = None
    metadata: Ignored = None

    def __post_init__(self) -> None:
        if self.background:
            raise ValueError("`background` needs a model on vLLM or SGLang")
