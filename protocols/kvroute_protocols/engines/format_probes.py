"""The awkward prompts that a router has an engine tokenize, to find out its PromptFormat."""

from typing import Any

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.messages import COUNT_TOKENS
from kvroute_protocols.apis.messages.converter import MessagesConverter
from kvroute_protocols.apis.prompt_format import PromptFormat
from kvroute_protocols.engines.base import Engine, Query

# Tokenizers differ over white space before digits, runs of digits, contractions and Unicode's normal forms.
AWKWARD_TEXT = (
    " Rules:\n\n1. Be brief.\r\nx  1\n   42    1234567\tI'LL don't naïve e\u0301 \ufb01 数据 🙂 (x_y).  "
)

_USER, _ASSISTANT = {"role": "user", "content": AWKWARD_TEXT}, {"role": "assistant", "content": "Yes."}
_PARTS = [{"type": "text", "text": "Read this\n"}, {"type": "text", "text": " and that."}]
PLAIN_CHAT: Json = {"messages": [_USER]}
ADAPTIVE_THINKING = PLAIN_CHAT | {"thinking": {"type": "adaptive"}}
CHAT_WITH_PARTS = {"messages": [{"role": "user", "content": _PARTS}, _ASSISTANT, _USER]}
# For each field of a PromptFormat: its values, and a request to /v1/messages whose length shows which holds.
FORMAT_PROBES: dict[str, tuple[tuple[Any, ...], Json]] = {
    "inline_system": (
        (True, False),
        {"system": "Be brief.", "messages": [_USER, {"role": "system", "content": "Be kind."}, _USER]},
    ),
    "old_thinking": (
        ("field", "tags", "dropped"),
        # Templates show thinking only since the user last spoke, so this ends in the middle of a turn.
        {
            "messages": [
                _USER,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Let me see.", "signature": ""},
                        {"type": "tool_use", "id": "call00001", "name": "look", "input": {}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001"}]},
            ]
        },
    ),
    "thinking_switch": (
        ("effort_none", "effort_low", "variables", "nothing"),
        {"messages": [_USER], "thinking": {"type": "disabled"}},
    ),
}


def count_query(request: Json) -> Query:
    """Return how to ask for the true length of one of these requests."""
    return COUNT_TOKENS.path, request


def tokenize_query(engine: Engine, request: Json, tried: PromptFormat) -> Query:
    """Return how to ask for the tokens that one of these requests would have in the format `tried`."""
    return engine.chat_query(engine.converter(MessagesConverter, tried).prompt(request))


def render_query(engine: Engine) -> Query | None:
    """Return how to try whether the engine's render routes are on."""
    return engine.render_query(CHAT, CHAT_WITH_PARTS)
