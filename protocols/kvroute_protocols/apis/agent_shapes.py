"""Small requests with the tools and turns that coding agents send, for `kvroute doctor` to try."""

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.conversion import function_tool, tool_call
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_READ = {"name": "read", "description": "Reads a file."}
_CALL_ID, _ARGUMENTS, _RESULT = "call00001", '{"path": "a"}', "It is empty."


def agent_requests(text: str) -> dict[str, tuple[str, Json]]:
    """Return, for each agent, a path and a request after one tool call, whose system prompt is `text`."""
    return {
        "Claude Code": (MESSAGES.path, _claude_code(text)),
        "Codex": (RESPONSES.path, _codex(text)),
        "opencode": (CHAT.path, _opencode(text)),
    }


def _claude_code(text: str) -> Json:
    """Return a request to /v1/messages in Claude Code's shape, with `text` as its system prompt."""
    tool = _READ | {"input_schema": _SCHEMA}
    return {
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}],
        "tools": [tool, tool | {"name": "later", "defer_loading": True}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": each} for each in ("Notes.\n", "Read a.")]},
            {"role": "system", "content": "Be brief."},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": _CALL_ID, "name": "read", "input": {"path": "a"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": _RESULT}],
            },
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "max_tokens": 1,
    }


def _codex(text: str) -> Json:
    """Return a request to /v1/responses in Codex's shape, with `text` as its developer message."""
    function = {"type": "function", **_READ, "strict": False, "parameters": _SCHEMA}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    return {
        "tools": [
            function,
            {"type": "namespace", "name": "files", "description": "Files.", "tools": [function]},
            {"type": "custom", "name": "run", "description": "Runs a program.", "format": grammar},
        ],
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Read a."}]},
            {"type": "function_call", "call_id": _CALL_ID, "name": "read", "arguments": _ARGUMENTS},
            {"type": "function_call_output", "call_id": _CALL_ID, "output": _RESULT},
        ],
        "store": False,
        "max_output_tokens": 16,
    }


def _opencode(text: str) -> Json:
    """Return a chat in opencode's shape, with `text` as its system prompt."""
    return {
        "tools": [function_tool(_READ | {"parameters": _SCHEMA})],
        "messages": [
            {"role": "system", "content": text},
            {"role": "user", "content": "Read a."},
            {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL_ID, "read", _ARGUMENTS)]},
            {"role": "tool", "tool_call_id": _CALL_ID, "content": _RESULT},
        ],
        "max_tokens": 1,
    }
