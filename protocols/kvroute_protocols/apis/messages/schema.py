"""Anthropic's requests, as far as our own workers check them before they are converted to chats."""

from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from kvroute_protocols.apis.schema import Ignored, Limit, Name, Share, Stop, Temperature, Tools

Content = str | list[dict[str, Any]]


class Message(TypedDict):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Content


class Thinking(msgspec.Struct):
    """Whether the model is asked to reason."""

    type: Name


class ToolChoice(msgspec.Struct):
    """Whether the model may or must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class CountTokensRequest(msgspec.Struct, kw_only=True):
    """A conversation whose tokens are to be counted."""

    model: Name | None = None
    messages: Annotated[list[Message], Meta(min_length=1, max_length=16384)]
    system: Content | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    """A request to continue a conversation."""

    max_tokens: Limit
    stream: bool | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=32)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    metadata: Ignored = None
