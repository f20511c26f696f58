"""The agents' recorded requests, and their rarer shapes, are predicted exactly on the real engines."""

import json
import secrets
from pathlib import Path

import aiohttp
import pytest

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.agent_shapes import agent_requests
from kvroute_protocols.apis.billing_line import remove_billing_line
from kvroute_protocols.apis.body import Body
from tests.support.agent_model import CONTEXT_TOKENS, MODEL
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.agents,
    pytest.mark.timeout(1200),
    pytest.mark.parametrize("backend", ["vllm", "sglang"]),
]
_RECORDED = map(
    json.loads, (Path(__file__).parents[1] / "support/agent-requests.jsonl").read_text().splitlines()
)
SMALL = agent_requests("Work well. " * 40)


def changed(agent, *, tools=(), turns=(), **fields):
    path, body = SMALL[agent]
    name = "input" if "input" in body else "messages"
    return path, body | {"tools": [*body["tools"], *tools], name: [*body[name], *turns], **fields}


def _found(*blocks):
    call = {"type": "tool_use", "id": "call00002", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call00002", "content": list(blocks)}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def _called(kind, **fields):
    output = [{"type": "input_text", "text": "One."}, {"type": "input_text", "text": "Two."}]
    call = {"type": kind, "call_id": "call00002", **fields}
    return [call, {"type": f"{kind}_output", "call_id": "call00002", "output": output}]


_REFERENCE, _TEXT = {"type": "tool_reference", "tool_name": "later"}, {"type": "text", "text": "Found."}
_FUNCTION = {"name": "more", "parameters": {"type": "object"}}
CASES = {
    **{
        f"recorded-{each['client'].split()[0]}-{each['note'].split()[0]}": (
            each["path"].partition("?")[0],
            each["body"],
        )
        for each in _RECORDED
        if "count_tokens" not in each["path"]
    },
    **{f"doctor-{name.split()[0]}": case for name, case in SMALL.items()},
    "found-tool": changed("Claude Code", turns=_found(_REFERENCE)),
    "found-tool-and-text": changed("Claude Code", turns=_found(_TEXT, _REFERENCE, _TEXT)),
    "new-tool-field": changed(
        "Claude Code", tools=[{"name": "more", "input_schema": {"type": "object"}, "new": 1}]
    ),
    "custom-call": changed("Codex", turns=_called("custom_tool_call", name="run", input="größer")),
    "namespaced-call": changed(
        "Codex", turns=_called("function_call", name="read", namespace="files", arguments="{}")
    ),
    "deferred-function": changed("Codex", tools=[{"type": "function", **_FUNCTION, "defer_loading": True}]),
    "deferred-chat-tool": changed(
        "opencode", tools=[{"type": "function", "function": _FUNCTION, "defer_loading": True}]
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_request_that_first_reached_the_engine_directly_is_predicted(site, backend, case):
    path, body = CASES[case]
    sent = Body(json.dumps(body | {"model": MODEL, "stream": False}).encode())
    if backend == "sglang":
        # Unlike vLLM and the router, it leaves Claude Code's billing line in the prompt.
        remove_billing_line(sent)
    if not case.startswith("recorded") or backend == "sglang":
        # An engine takes these directly only in the form that the router gives them.
        site.router.pipeline.outside.tokens.adapt(site.router.catalog.get(MODEL), APIS[path], sent)
    sent.remove(["stream_options"])
    sent.set(APIS[path].limit_fields[-1], 16)
    data, headers = sent.encode(), {"content-type": "application/json"}
    async with aiohttp.request("POST", site.engine.url + path, data=data, headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        count = APIS[path].usage_in(await reply.json()).prompt_tokens
    block = site.router.status.workers()[0].block_size

    async def is_indexed():
        route = json.loads((await site.post(f"/admin/route?path={path}", data)).body)
        assert (route["prompt_tokens"], route["predicted_cached_tokens"]) == (
            count,
            (count - 1) // block * block,
        )
        return True

    await eventually(is_indexed, 3)
    for _ in range(3):
        assert (await site.post(path, data)).status == 200
        turn = site.traces[-1]
        assert turn.request.tokens != "estimate"
        assert (
            turn.predicted_cached_tokens
            == turn.cached_tokens // block * block
            == (count - 1) // block * block
        )


@pytest.mark.parametrize("stream", [False, True])
async def test_the_engines_refusal_of_a_long_prompt_has_claude_codes_words(site, stream):
    messages = [{"role": "user", "content": secrets.token_hex(CONTEXT_TOKENS)}]
    reply = await site.post(
        "/v1/messages", {"model": MODEL, "messages": messages, "max_tokens": 16, "stream": stream}
    )
    assert reply.status == 400
    assert json.loads(reply.body)["error"]["message"].startswith("prompt is too long")
