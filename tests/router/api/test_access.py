import asyncio
import logging
import re
from collections import Counter

import pytest

from kvroute_protocols.blocks import derive_salt
from kvroute_protocols.errors import UserError
from kvroute_router.access.gate import Access
from kvroute_router.access.keys import KeyFile
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.errors import RequestError
from kvroute_router.settings.http import HttpSettings
from tests.support.metrics import Scrape
from tests.support.waiting import eventually

PUBLIC = {"/live", "/health", "/openapi.json", "/docs", "/docs/swagger.js", "/docs/swagger.css", "/dashboard"}
INFERENCE = re.compile(
    r"/(inference/)?v1/.*|/(cohere/)?v2/.*|/(de)?tokenize|/rerank|/(vertex_)?generate|/pooling|/classify"
    r"|/score|/generative_scoring|/encode|/parse_function_call|/separate_reasoning|/invocations"
    r"|/api/(chat|generate)"
)
KEYS = """
[[keys]]
key = "sk-root"
tenant = "ops"
admin = true

[[keys]]
key = "sk-ab"
tenant = "ab"

[[keys]]
key = "sk-a"
tenant = "a"
max_concurrent = 1

[[keys]]
key = "sk-odd"
tenant = "a.b *\\r\\n>"
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    return tmp_path / "keys.toml"


async def cached_tokens(site, key, **fields):
    """As predicted and reported, which the closing checks hold equal."""
    _, reply = await site.post(site.body("x" * 100, max_tokens=1, **fields), headers=bearer(key))
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_every_route_but_the_public_ones_needs_a_key_of_its_kind(serve, keys, caplog):
    caplog.set_level(logging.DEBUG, "kvroute_router")
    site = await serve(api_keys=str(keys))
    routes = {(method, path) for path, methods in site.app.openapi()["paths"].items() for method in methods}
    routes |= {(m, route.path) for route in site.app.routes for m in getattr(route, "methods", None) or ()}
    assert {("post", "/admin/audit"), ("post", "/v1/chat/completions"), ("GET", "/openapi.json")} <= routes
    routes |= {("GET", path) for path in PUBLIC}
    change = {"model": "echo", "active_prefill_tokens_threshold": 0}
    for method, path in sorted(routes):

        async def status(headers, method=method, path=path):
            async with site.http.request(method, path, json=change, headers=headers) as reply:
                assert not re.search(r"\bsk-", await reply.text())
                return reply.status

        if path in PUBLIC:
            assert await status({}) == 200
            continue
        assert [await status({}), await status(bearer("sk-wrong"))] == [401, 401], path
        assert (await status({"x-api-key": "sk-ab"}) == 403) != bool(INFERENCE.fullmatch(path)), path
    thresholds = await site.http.get("/busy_threshold", headers=bearer("sk-root"))
    assert await thresholds.json() == {"thresholds": []}
    assert "sk-" not in caplog.text


async def test_tenants_never_hit_each_others_prompts(serve, keys):
    site = await serve(api_keys=str(keys))
    assert [await cached_tokens(site, "sk-ab", cache_salt="c") for _ in range(2)] == [0, 96]
    for salt in (None, "c", "bc", "ab", derive_salt("ab", "c")):
        assert await cached_tokens(site, "sk-a", cache_salt=salt, user="ab") == 0
    assert [await cached_tokens(site, "sk-odd") for _ in range(2)] == [0, 96]


async def test_sharing_is_a_setting_and_salts_still_keep_prompts_apart(serve, keys):
    site = await serve(api_keys=str(keys), share_cache_between_tenants=True)
    assert [await cached_tokens(site, key) for key in ("sk-ab", "sk-a")] == [0, 96]
    assert await cached_tokens(site, "sk-a", cache_salt="mine") == 0
    assert [trace.request.tenant for trace in site.fleet.traces] == ["ab", "a", "a"]


async def test_only_an_admin_may_name_a_worker(serve, keys):
    site = await serve(api_keys=str(keys))
    worker = site.fleet.workers[0].id
    for field in ("backend_instance_id", "decode_worker_id", "prefill_worker_id"):
        assert (await site.post(site.body(nvext={field: worker}), headers=bearer("sk-ab")))[0] == 403
    for key, status in (("sk-ab", 403), ("sk-root", 200)):
        assert (await site.post(site.body(), headers={**bearer(key), "x-worker-instance-id": str(worker)}))[
            0
        ] == status


async def test_a_key_at_its_limit_waits_and_others_do_not(serve, keys):
    site = await serve({"echo_delay_ms": 2}, api_keys=str(keys))
    body = site.body(stream=True, ignore_eos=True)
    held = await site.http.post("/v1/chat/completions", json=body, headers=bearer("sk-a"))
    refused = await site.http.post("/v1/chat/completions", json=body, headers=bearer("sk-a"))
    assert (held.status, refused.status, refused.headers["retry-after"]) == (200, 429, "1")
    assert (await site.post(site.body(), headers=bearer("sk-ab")))[0] == 200
    held.close()
    await eventually(site.is_idle)
    assert (await site.post(site.body(), headers=bearer("sk-a")))[0] == 200


async def test_keys_are_read_again_and_a_broken_edit_keeps_the_old_ones(keys, caplog):
    file = KeyFile(str(keys))
    keys.write_text(KEYS + '"sk-leak" = "tenant"')
    await eventually(lambda: file.find(b"sk-a") and "previous keys stay" in caplog.text)
    assert "keys[3]" in caplog.text and "sk-leak" not in caplog.text
    keys.write_text(KEYS.replace('"sk-a"', '"sk-new"'))
    await eventually(lambda: file.find(b"sk-new"))
    assert file.find(b"sk-a") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_saved_on_windows_read_the_same(keys, encoding):
    keys.write_text(KEYS, encoding=encoding, newline="\r\n")
    assert KeyFile(str(keys)).find(b"sk-root").admin


@pytest.mark.parametrize(
    "text", ["", "sk-leak", "[sk-leak]\n[sk-leak]", KEYS + KEYS, '[[keys]]\nkey = "sk-leak "\ntenant = "t"']
)
def test_a_bad_key_file_stops_the_start_without_showing_a_key(keys, text):
    keys.write_text(text)
    with pytest.raises(UserError, match=r"keys\.toml") as caught:
        KeyFile(str(keys))
    assert "sk-" not in str(caught.value).replace(str(keys), "")


async def test_without_keys_admin_routes_refuse_browsers_on_other_sites_and_proxies(site):
    for headers, status in [
        ({}, 200),
        ({"origin": site.server.url, "sec-fetch-site": "same-origin"}, 200),
        ({"host": "localhost:8000"}, 200),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "example.com", "origin": "http://example.com"}, 403),
        ({"x-forwarded-for": "127.0.0.1"}, 403),
        ({"x-forwarded-proto": "https"}, 403),
        ({"via": "1.1 proxy"}, 403),
    ]:
        assert (await site.post({}, "/admin/audit", headers=headers))[0] == status, headers


def test_without_keys_other_machines_get_inference_only():
    def check(path):
        return Access(HttpSettings()).check(
            {"path": path, "client": ("192.0.2.1", 1)}, {b"host": b"localhost"}
        )

    assert check("/v1/chat/completions") is None
    for path in ("/admin/workers", "/busy_threshold", "/a/route/added/later"):
        with pytest.raises(RequestError, match="loopback"):
            check(path)


async def test_listening_beyond_loopback_without_keys_warns(caplog):
    await HttpServer(HttpSettings(http_port=0)).stop()
    assert not caplog.text
    await HttpServer(HttpSettings(http_host="0.0.0.0", http_port=0)).stop()
    assert "--api-keys" in caplog.text


async def test_addresses_and_names_from_a_client_reach_nothing(site):
    contacts, subjects = [], set()
    async with await asyncio.start_server(lambda *_: contacts.append(1), "127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        site.fleet.bus.faults = lambda subject, payload: subjects.add(subject) or (0,)
        headers = dict.fromkeys(
            ["x-worker-instance-id", "x-prefill-instance-id", "x-request-id"], f"/{address}"
        )
        assert (await site.post(site.body(), headers=headers))[0] == 200
        for fields in (
            {"kv_transfer_params": {"remote_host": address}},
            {"nvext": {"decode_worker_id": address}},
        ):
            assert (await site.post(site.body(**fields)))[0] == 400
        status, reply = await site.post(site.body(model="evil.> *\r\nPUB x"))
        assert status == 404 and "\n" not in reply["error"]["message"]
    assert not contacts and subjects and not [s for s in subjects if "evil" in s or address in s]


async def test_only_an_admin_may_go_ahead_of_other_tenants_on_a_worker(serve, keys):
    site = await serve(api_keys=str(keys))
    for key, priority in (("sk-ab", -1), ("sk-ab", 3), ("sk-root", -1)):
        await site.post(site.body(nvext={"agent_hints": {"priority": priority}}), headers=bearer(key))
    assert [request.priority for request in site.sent] == [0, 3, -1]


def test_a_key_file_may_state_its_version_and_a_later_one_is_refused(keys):
    keys.write_text("version = 1\n" + KEYS)
    assert KeyFile(str(keys)).find(b"sk-ab").tenant == "ab"
    keys.write_text("version = 2\n" + KEYS)
    with pytest.raises(UserError, match="version"):
        KeyFile(str(keys))


async def test_requests_and_tokens_are_counted_for_a_bounded_number_of_tenants(serve, keys, monkeypatch):
    monkeypatch.setattr("kvroute_router.observe.metrics.MAX_TENANT_LABELS", 2)
    site, expected = await serve(api_keys=str(keys)), Counter()
    for key, tenant in [("odd", "a.b *\r\n>"), ("ab", "ab"), ("a", "other"), ("root", "other"), ("ab", "ab")]:
        usage = (await site.post(site.body("words " * 20), headers=bearer(f"sk-{key}")))[1]["usage"]
        expected[tenant, "success"] += 1
        expected[tenant, "prompt"] += usage["prompt_tokens"]
        expected[tenant, "cached"] += usage["prompt_tokens_details"]["cached_tokens"]
        expected[tenant, "output"] += usage["completion_tokens"]
    assert (await site.post(site.body(n=-1), headers=bearer("sk-ab")))[0] == 400
    expected["ab", "rejected"] += 1
    assert (await site.post(site.body(), headers=bearer("no such key")))[0] == 401
    counted = {
        (each.labels["tenant"], each.labels.get("kind") or each.labels["status"]): each.value
        for each in Scrape(await site.router.whole.metrics()).samples
        if "tenant" in each.labels
    }
    assert counted == dict(expected) and expected["ab", "cached"] > 0
