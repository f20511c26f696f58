"""What a request may name on an engine, and who may use the engines' key."""

import json

import pytest

from kvroute_protocols.errors import UserError

A, B = ({"authorization": f"Bearer key-{name}"} for name in "ab")
INLINE = "data:image/png;base64,AAAA"


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def requests_with(url):
    """Every place in which vLLM or SGLang would fetch or open it."""
    source = {"type": "image", "source": {"url": url}}
    return [
        *(
            ("/v1/chat/completions", chat({"type": key, key: {"url": url}}))
            for key in ("image_url", "video_url")
        ),
        ("/v1/chat/completions", chat({"type": "text", "text": "", "uuid": 1, "audio_url": url})),
        ("/tokenize", chat({"image_url": url})),
        ("/v1/messages/count_tokens", chat({"type": "tool_result", "tool_use_id": "a", "content": [source]})),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [{"image_url": url}]}]}),
        ("/v1/embeddings", {"input": [[{"role": "user", "content": [{"image_url": {"url": url}}]}]]}),
        ("/v1/embeddings", {"input": [{"image": url}]}),
        ("/v2/embed", {"images": [url]}),
        ("/rerank", {"query": {"content": [{"image_url": {"url": url}}]}, "documents": ["a"]}),
        ("/generate", {"text": "a", "audio_data": [[url]]}),
        ("/generate", {"text": "a", "image_data": {"url": url}}),
    ]


async def record(site):
    """Serve one engine, and forget the probes that it has had."""
    [engine] = await site.serve()
    engine.tokenizations.clear()
    return engine


@pytest.mark.parametrize(
    ("domains", "allowed", "refused"),
    [
        ((), [INLINE], ["http://127.0.0.1/a.png", "file:///tmp/a.png", "/tmp/a.png", "a.png", "DATA:/../a"]),
        (
            ("Img.example",),
            ["https://img.EXAMPLE:8443/a.png?b=c"],
            [
                *("http://img.example.other.example/", "http://img.example@other.example/"),
                *("http://img.example\\@other.example/", " http://img.example/", "ftp://img.example/"),
            ],
        ),
        (("*",), ["http://any.example/a.png"], ["file:///tmp/a.png"]),
    ],
)
async def test_a_tenants_media_is_inline_or_on_an_allowed_host(make_site, keys, domains, allowed, refused):
    site = await make_site(api_keys=keys, allowed_media_domains=domains)
    engine = await record(site)
    for url in refused:
        for path, body in requests_with(url):
            reply = await site.post(path, body, headers=A)
            assert (reply.status, json.loads(reply.body)["error"]["code"]) == (400, "media_not_allowed"), body
    assert not engine.requests and not engine.tokenizations
    for url in allowed:
        for path, body in requests_with(url):
            sent = len(engine.requests) + len(engine.tokenizations)
            assert b"media_not_allowed" not in (await site.post(path, body, headers=A)).body
            assert len(engine.requests) + len(engine.tokenizations) > sent, body


async def test_an_escaped_key_is_found_too(make_site, keys):
    site = await make_site(api_keys=keys)
    await record(site)
    body = json.dumps({"model": "m", **chat({"image_url": "/tmp/a.png"})}).replace(
        "image_url", "\\u0069mage_url"
    )
    assert (await site.post("/v1/chat/completions", body.encode(), headers=A)).status == 400


async def test_a_media_id_names_only_its_own_tenants_media_even_where_the_cache_is_shared(make_site, keys):
    site = await make_site(api_keys=keys, share_cache_between_tenants=True)
    engine, seen = await record(site), []
    part = {"type": "image_url", "image_url": {"url": INLINE, "content_hash": "h"}, "uuid": "cat"}
    for headers in (A, A, B):
        await site.post("/v1/chat/completions", chat(part), headers=headers)
        seen += json.loads(engine.requests[-1].raw)["messages"][0]["content"]
    assert seen[0] == seen[1] and len({"cat", seen[1]["uuid"], seen[2]["uuid"]}) == 3
    assert seen[0]["image_url"] == {"url": INLINE}


async def test_a_tools_schema_and_arguments_are_left_as_they_are(make_site, keys):
    site = await make_site(api_keys=keys)
    engine, data = await record(site), {"uuid": "u", "image_url": "http://a.example/"}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": data}]}
    body = {"messages": [call], "tools": [{"name": "f", "input_schema": {"default": data}}], "max_tokens": 1}
    assert (await site.post("/v1/messages", body, headers=A)).status == 200
    assert json.loads(engine.requests[-1].raw).items() >= body.items()


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"sampling_params": [{"custom_params": {"supernode_peer": "a:1"}}]}, 403),
        ({"custom_params": {"supernode_peer": "a:1"}}, 403),
        ({"embed_overrides": [[0.0]]}, 403),
        ({"sampling_params": [{"n": 10**6}]}, 400),
    ],
)
async def test_options_inside_others_are_confined_too(make_site, keys, fields, status):
    site = await make_site(api_keys=keys)
    await record(site)
    assert (await site.post("/generate", {"text": "a", **fields}, headers=A)).status == status


async def test_the_engines_key_is_not_lent_to_the_network_by_accident(fleet, keys):
    with pytest.raises(UserError, match="--allow-unauthenticated"):
        await fleet.add_router(engine_api_key="secret", http_host="0.0.0.0")
    await fleet.add_router(engine_api_key="secret")
    await fleet.add_router(engine_api_key="secret", http_host="0.0.0.0", api_keys=keys)
    await fleet.add_router(engine_api_key="secret", http_host="0.0.0.0", allow_unauthenticated=True)
