"""Codex declares its tools in an `additional_tools` item when it takes the model for one of OpenAI's newest.

vLLM and SGLang do not know that item, so the tools are moved to `tools`, where it has them for other models.
"""

from contextlib import suppress

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.sse import MISSHAPEN

_ITEM = "additional_tools"
# Its members are called without a namespace, and the engines would drop some or all of them.
_DEFAULT_NAMESPACE = "functions"


def move_tool_items(body: Body) -> None:
    """Move the tools of such items into `tools`. A malformed request is left for the engine to judge."""
    if b'"%b"' % _ITEM.encode() not in body.encode():
        return
    with suppress(*MISSHAPEN):
        items: list[Json] = body.get("input", list[Json]) or []
        if added := [tool for item in items if item.get("type") == _ITEM for tool in item["tools"]]:
            tools = [*(body.get("tools") or ()), *(each for tool in added for each in _members(tool))]
            # A later definition replaces an earlier one of the same name.
            named = {(tool["type"], tool.get("name", place)): tool for place, tool in enumerate(tools)}
            body.set("tools", list(named.values()))
            body.set("input", [item for item in items if item.get("type") != _ITEM])


def _members(tool: Json) -> list[Json]:
    is_default = tool["type"] == "namespace" and tool["name"] == _DEFAULT_NAMESPACE
    return list(tool["tools"]) if is_default else [tool]
