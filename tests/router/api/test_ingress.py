import asyncio
import gzip
import json
import random
import re
import tracemalloc
import zlib

import pytest
from aiohttp import web

from kvroute_protocols.errors import UserError
from kvroute_router.api.compression import MAX_FRAMES, PIECE_BYTES, Unpacker, zstd
from kvroute_router.settings.http import HttpSettings
from tests.support.engine_site import open_site
from tests.support.stand_in_engine import MODEL

CHAT = "/v1/chat/completions"
APP = "https://app.example"
ALLOWED = "access-control-allow-origin"


def zstd_of_unstated_size(data):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(data) + compressor.flush()


PACKERS = {"zstd": zstd_of_unstated_size, "gzip": gzip.compress, "deflate": zlib.compress}


async def preflight(site, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-a"}
    async with site.http.options(CHAT, headers={"origin": origin, **asked}) as response:
        return response


async def test_a_named_origin_passes_the_preflight_without_a_key_and_can_read_every_reply(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "t"')
    site = await serve(api_keys=str(keys), cors_origin=("http://localhost:3000", "HTTPS://App.example:443/"))
    response = await preflight(site, APP)
    assert (response.status, response.headers[ALLOWED]) == (200, APP)
    assert response.headers["access-control-allow-headers"] == "authorization,x-a"
    assert ALLOWED not in (await preflight(site, APP + ".org")).headers
    for origin, key, stream, status, allowed in [
        (APP, "k", False, 200, APP),
        (APP, "k", True, 200, APP),
        (APP, "wrong", False, 401, APP),
        ("https://other.example", "k", False, 200, None),
    ]:
        headers = {"origin": origin, "x-api-key": key}
        async with site.http.post(CHAT, json=site.body(stream=stream), headers=headers) as response:
            assert (response.status, response.headers.get(ALLOWED)) == (status, allowed)
            assert (await response.text()).endswith("[DONE]\n\n" if stream else "}")


async def test_without_the_flag_no_origin_is_allowed(site):
    assert ALLOWED not in (await preflight(site, APP)).headers
    async with site.http.post(CHAT, json=site.body(), headers={"origin": APP}) as response:
        assert response.status == 200 and ALLOWED not in response.headers


@pytest.mark.parametrize(
    "settings",
    [{"cors_origin": (origin,)} for origin in ("app.example", APP + "/chat", "https://*.example", "")]
    + [{"root_path": path} for path in ("llm", "/a b", "//llm", "/../x", "http://host/llm", "/llm'")],
)
def test_a_value_that_could_never_match_is_refused(settings):
    with pytest.raises(UserError, match=f"--{next(iter(settings)).replace('_', '-')} takes"):
        HttpSettings(**settings)


async def test_a_prefix_that_would_hide_our_own_routes_is_refused(serve):
    with pytest.raises(UserError, match="own routes"):
        await serve(root_path="/v1")


async def test_routes_answer_with_and_without_the_prefix_and_keep_their_guards(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "t"')
    site = await serve(api_keys=str(keys), root_path="/llm/")
    site.http.headers["x-api-key"] = "k"
    expected = {"/health": 200, "/dashboard": 200, "/v1/models/echo": 200, "/admin/workers": 403}
    for prefix in ("/llm", ""):
        assert (await site.post(site.body(), prefix + CHAT))[0] == 200
        assert {path: (await site.http.get(prefix + path)).status for path in expected} == expected
        link = re.search(r"url: '(.*)'", await (await site.http.get(prefix + "/docs")).text())[1]
        assert link == "/llm/openapi.json"
        assert (await (await site.http.get(link)).json())["servers"] == [{"url": "/llm"}]
    for path in ("/llm/llm/admin/workers", "/llmhealth", "/llm"):
        assert (await site.http.get(path)).status == 403


@pytest.mark.parametrize("encoding", PACKERS)
async def test_a_compressed_body_is_served_within_the_limits_of_a_plain_one(serve, encoding):
    site, pack = await serve(http_body_limit_mb=1), PACKERS[encoding]

    async def outcome(packed, encoding=encoding):
        status, reply = await site.post(packed, headers={"content-encoding": encoding.upper()})
        return status, reply["error"]["code"] if status != 200 else reply["choices"][0]["message"]["content"]

    body = json.dumps(site.body("héllo")).encode()
    assert await outcome(pack(b"\xef\xbb\xbf" + body)) == (200, "héllo")
    assert await outcome(pack(body.ljust(1 << 20))) == (200, "héllo")
    assert await outcome(pack(body.ljust((1 << 20) + 1))) == (413, "body_too_large")
    assert await outcome(pack(b"[" * 65)) == (400, "body_too_deep")
    for broken in (body, b"", pack(body)[:-3], pack(body) + b"trailing", pack(b"") * MAX_FRAMES + pack(body)):
        assert await outcome(broken) == (400, "invalid_encoding")
    assert await outcome(body, "br") == (415, "unsupported_encoding")
    assert await outcome(body, "identity") == (200, "héllo")


async def test_a_body_that_unpacks_to_far_more_than_the_limit_is_never_held_whole(serve):
    site, packed = await serve(http_body_limit_mb=1), zstd_of_unstated_size(b" " * (64 << 20))
    tracemalloc.start()
    try:
        assert (await site.post(packed, headers={"content-encoding": "zstd"}))[0] == 413
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", PACKERS)
@pytest.mark.parametrize("seed", range(8))
def test_frames_unpack_to_what_was_packed_however_they_arrive(encoding, seed):
    rng = random.Random(seed)
    sizes = rng.choices([0, 1, 1000, PIECE_BYTES, 2 * PIECE_BYTES, PIECE_BYTES + 1], k=3)
    frames = [rng.randbytes(min(size, 500)).ljust(size) for size in sizes]
    packed, unpacker, step = b"".join(map(PACKERS[encoding], frames)), Unpacker(encoding), 7**seed
    pieces = [
        piece for at in range(0, len(packed), step) for piece in unpacker.feed(packed[at : at + step], False)
    ]
    assert b"".join([*pieces, *unpacker.feed(b"", True)]) == b"".join(frames)
    assert max(map(len, pieces)) <= PIECE_BYTES


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("step", [1, 10_000])
async def test_an_offer_of_http2_is_ignored_and_the_connection_goes_on(site, is_chunked, step):
    def request(text, connection):
        body = json.dumps(site.body(text))
        framed = f"Content-Length: {len(body)}\r\n\r\n{body}"
        if is_chunked:
            framed = f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
        offer = f"Connection: {connection}\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\n"
        return f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{offer}{framed}".encode()

    sent = request("one", "Upgrade, HTTP2-Settings") + request("two", "Upgrade, HTTP2-Settings, close")
    reader, writer = await asyncio.open_connection("127.0.0.1", site.server.port)
    for at in range(0, len(sent), step):
        writer.write(sent[at : at + step])
        await asyncio.sleep(0)
    replies = await reader.read()
    writer.close()
    assert re.findall(rb'HTTP/1.1 (\d+).*?"content":"(\w+)"', replies, re.S) == [
        (b"200", b"one"),
        (b"200", b"two"),
    ]


async def test_an_outside_engine_gets_plain_json_and_has_no_say_in_cors(tmp_path):
    async with open_site(tmp_path) as site:
        (engine,) = await site.serve(1)
        body = json.dumps({"model": MODEL, "prompt": "Hello", "max_tokens": 2}).encode()
        headers = {"content-encoding": "zstd", "origin": APP}
        reply = await site.post("/v1/completions", zstd_of_unstated_size(body), headers=headers)
        assert reply.status == 200 and engine.requests[-1].raw == body
        assert not any(name in engine.requests[-1].headers for name in headers)

        async def allow_all(request, body):
            return web.json_response({}, headers={ALLOWED: "*"})

        engine.script = allow_all
        assert ALLOWED not in (await site.post("/v1/completions", body, headers={"origin": APP})).headers
