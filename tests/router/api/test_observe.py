import asyncio
import json
import logging
import re
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvroute.logs import JsonFormatter
from kvroute_protocols.errors import UserError
from kvroute_worker.launch.group import start_workers
from kvroute_worker.reporting.metrics import serve_metrics
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.metrics import Scrape
from tests.support.stand_in_engine import StandInEngine, write_byte_model
from tests.support.waiting import eventually

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
SECRET = "a private sentence that nobody else may read, " * 3


async def get(site, path, **options):
    async with site.http.get(path, **options) as response:
        return response.status, await response.json()


async def scrape(site):
    async with site.http.get("/metrics") as response:
        return Scrape(await response.text())


async def explained(site, body, **headers):
    async with site.http.post("/v1/chat/completions", json=body, headers=headers) as response:
        usage, request_id = (await response.json())["usage"], response.headers["x-request-id"]
    _, record = await get(site, f"/admin/requests/{request_id}")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached + sum(record["misses"].values()) == usage["prompt_tokens"] == record["prompt_tokens"]
    return record


def conversation(system, *turns):
    roles = ["user", "assistant"] * len(turns)
    rest = [{"role": role, "content": turn * 40} for role, turn in zip(roles, turns, strict=False)]
    return {"model": "echo", "max_tokens": 1, "messages": [{"role": "system", "content": system}, *rest]}


async def test_a_timestamp_in_the_system_prompt_is_found(site):
    system = "You are a helpful assistant. " * 4 + "The time is {}. " + "Be brief. " * 9
    await explained(site, conversation(system.format("09:00"), "a"))
    healthy = await explained(site, conversation(system.format("09:00"), "a", "a", "b"))
    exact = {"num_messages": 4, "is_approximate": False}
    places = {"place": "messages[1]", "through_place": "messages[2]", "message": 1, "through_message": 2}
    assert healthy["match_end"] == {"token": 256, **places, **exact}
    stamped = await explained(site, conversation(system.format("09:01"), "a", "a", "b"))
    places = {"place": "messages[0]", "through_place": "messages[0]", "message": 0, "through_message": 0}
    assert stamped["match_end"] == {"token": 128, **places, **exact}
    repeated = await explained(site, conversation(system.format("09:01"), "a", "a", "b"))
    assert repeated["match_end"]["message"] is None


async def test_a_dry_run_explains_what_the_request_then_does_and_sends_nothing(serve):
    site = await serve(workers={"num_workers": 3})
    await site.chat(SECRET)
    sent = len(site.sent)
    status, dry = await site.post(site.body(SECRET + "and more " * 5), "/admin/route")
    _, completion = await site.post({"prompt": SECRET}, "/admin/route")
    _, other_tenant = await site.post(site.body(SECRET), "/admin/route?tenant=other")
    assert (status, dry["outcome"], len(site.sent)) == (200, "dry_run", sent)
    assert completion["prompt_tokens"] == len(SECRET)
    assert other_tenant["predicted_cached_tokens"] == 0 < dry["predicted_cached_tokens"]
    real = await explained(site, site.body(SECRET + "and more " * 5))
    for field in ("worker", "prompt_tokens", "predicted_cached_tokens", "misses", "match_end"):
        assert dry[field] == real[field]


async def test_mistakes_on_the_admin_routes_are_named(site):
    assert (await get(site, "/admin/requests/unknown"))[1]["error"]["code"] == "request_not_found"
    assert (await get(site, "/admin/requests?limit=0"))[1]["error"]["param"] == "limit"
    assert (await site.post({}, "/admin/workers/12/cordon"))[1]["error"]["code"] == "worker_not_found"
    assert (await site.post({}, "/admin/workers/x/release"))[0] == 400
    assert (await site.post({"policy": "best"}, "/admin/policy"))[1]["error"]["param"] == "policy"
    assert (await site.post(site.body(model="nope"), "/admin/route"))[0] == 404
    for body in (b"{", b"[]", {}, {"messages": []}, {"messages": None}):
        assert (await site.post(body, "/admin/route"))[0] == 400


async def test_cordon_release_and_a_policy_switch_change_where_every_router_sends(serve):
    site, other = await serve(workers={"num_workers": 2}), await serve(workers=None)

    async def worker_used():
        return (await explained(other, site.body(SECRET, max_tokens=1)))["worker"]

    async def states():
        return {each["id"]: each["state"] for each in (await get(other, "/admin/workers"))[1]["workers"]}

    holder = await worker_used()
    assert (await site.post({}, f"/admin/workers/{holder}/cordon"))[1]["state"] == "cordoned"
    assert (await states())[holder] == "cordoned"
    assert (await explained(other, site.body("x" * 100, max_tokens=1)))["worker"] != holder
    await site.post({}, f"/admin/workers/{holder}/release")
    assert {await worker_used() for _ in range(4)} == {holder}
    assert await site.post({"policy": "round-robin"}, "/admin/policy") == (200, {"policy": "round-robin"})
    assert {await worker_used() for _ in range(2)} == (await states()).keys()


async def test_direct_mode_has_no_policy_to_switch(serve):
    site = await serve(router_mode="direct")
    assert (await site.post({"policy": "dynamo"}, "/admin/policy"))[0] == 400
    assert (await get(site, "/admin/overview"))[1]["policy"] is None


async def test_metrics_and_the_overview_count_what_clients_saw(serve):
    site = await serve(workers={"echo_delay_ms": 1})
    usages = [(await site.chat(SECRET, max_tokens=5)).usage for _ in range(2)]
    usages.append((await site.chunks(SECRET, max_tokens=7, stream_options={"include_usage": True}))[-1].usage)
    await site.post(site.body(max_tokens=-1))
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    cached_tokens = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)

    metric = await scrape(site)
    calls = {"model": "echo", "endpoint": "chat_completions"}
    assert metric("kvroute_frontend_requests_total", **calls, request_type="unary", status="success") == 2
    assert metric("kvroute_frontend_requests_total", **calls, request_type="stream", status="success") == 1
    assert metric("kvroute_frontend_requests_total", **calls, status="rejected") == 1
    assert metric("kvroute_frontend_output_tokens_total") == 17
    assert metric("kvroute_frontend_input_sequence_tokens_sum") == prompt_tokens
    assert (
        metric("kvroute_frontend_cached_tokens_sum")
        == metric("kvroute_router_hit_tokens_total")
        == cached_tokens
    )
    assert metric("kvroute_router_missed_tokens_total") == prompt_tokens - cached_tokens
    assert metric("kvroute_frontend_time_to_first_token_seconds_count") == 3
    assert metric("kvroute_router_overhead_total_ms_sum") > 0
    assert metric("kvroute_router_indexes", state="exact") == metric("kvroute_router_ready") == 1
    minute = (await get(site, "/admin/overview"))[1]["last_minute"]
    assert (minute["requests"], minute["served"], minute["rejected"]) == (4, 3, 1)
    assert minute["hit_rate"] == cached_tokens / prompt_tokens

    reader, writer = await site.open_socket(site.body("x" * 20_000, stream=True))
    await reader.readuntil(b"data: ")
    metric = await scrape(site)
    assert (metric("kvroute_frontend_inflight_requests"), metric("kvroute_frontend_queued_requests")) == (
        1,
        0,
    )
    writer.close()
    await eventually(site.is_idle)
    metric = await scrape(site)
    assert metric("kvroute_frontend_inflight_requests") == 0
    assert metric("kvroute_frontend_requests_total", status="cancelled") == 1
    assert metric("kvroute_frontend_disconnected_clients") == 1

    applied = metric("kvroute_component_kv_cache_events_applied_total")
    await site.fleet.workers.pop().close()
    await eventually(lambda: not site.router.status.ready)
    metric = await scrape(site)
    assert metric("kvroute_component_kv_cache_events_applied_total") >= applied > 0
    assert metric("kvroute_router_workers", state="serving") == 0 and "worker_id" not in metric.text


async def test_every_metric_is_documented_and_the_prefix_renames_the_frontends(serve):
    site = await serve(metrics_prefix="acme")
    await site.chat()
    page = (Path(__file__).parents[3] / "docs/observability.md").read_text()
    documented = {
        prefix.replace("kvroute_frontend", "acme") + name
        for prefix, table in re.findall(r"\| `(kvroute_(?!worker)\w+)` \+ .*\n((?:\|.*\n)+)", page)
        for row in table.splitlines()
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    exported = set(re.findall(r"# TYPE ((?!process_)\w+)", (await scrape(site)).text))
    assert exported == documented - {
        "kvroute_component_total_blocks",
        "kvroute_component_gpu_cache_usage_percent",
    }


async def test_unknown_model_names_add_no_series(site):
    await site.post(site.body(model="first"))
    before = len((await scrape(site)).samples)
    for start in range(0, 1000, 50):
        await asyncio.gather(*(site.post(site.body(model=f'm"{n}\n')) for n in range(start, start + 50)))
    metric = await scrape(site)
    assert len(metric.samples) == before
    assert metric("kvroute_frontend_requests_total", model="", status="rejected") == 1001


async def test_records_metrics_and_logs_have_the_request_id_but_no_prompt_or_key(serve, tmp_path, caplog):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "sk-private"\ntenant = "ops"\nadmin = true')
    site = await serve(api_keys=str(keys), log_requests=True)
    site.http.headers["authorization"] = "Bearer sk-private"
    with caplog.at_level(logging.DEBUG, "kvroute_router"):
        record = await explained(site, site.body(SECRET), traceparent=TRACEPARENT)
    lines = [json.loads(JsonFormatter().format(each)) for each in caplog.records]
    (line,) = [each for each in lines if "request_id" in each]
    assert (line["request_id"], line["trace_id"], line["misses"]) == (
        record["id"],
        TRACE_ID,
        record["misses"],
    )
    shown = [lines, record, await get(site, "/admin/overview"), await get(site, "/admin/requests")]
    assert "private" not in json.dumps(shown) + (await scrape(site)).text
    for wrong in ("nonsense", TRACEPARENT.upper(), f"00-{'0' * 32}-{PARENT_ID}-01", "ff" + TRACEPARENT[2:]):
        assert (await explained(site, site.body(), traceparent=wrong))["trace_id"] is None


async def test_spans_reach_a_collector_under_the_callers_trace(serve):
    spans = {}

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            for span in resource.scope_spans[0].spans:
                spans.setdefault(span.trace_id.hex(), {})[span.name] = span
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    async with TestServer(app) as collector:
        site = await serve(otlp_endpoint=str(collector.make_url("/")))
        record = await explained(site, site.body(SECRET), traceparent=TRACEPARENT)
        await explained(site, site.body(), traceparent=f"00-{'1' * 32}-{PARENT_ID}-00")
        own_trace = (await explained(site, site.body()))["trace_id"]
        await site.router.monitor.close()
    assert spans.keys() == {TRACE_ID, own_trace}
    root = spans[TRACE_ID].pop("kvroute.request")
    attributes = {each.key: each.value for each in root.attributes}
    assert root.parent_span_id.hex() == PARENT_ID
    assert attributes["kvroute.request_id"].string_value == record["id"]
    assert attributes["kvroute.misses.new"].int_value == record["misses"]["new"] > 0
    assert list(spans[TRACE_ID]) == ["kvroute.tokenize", "kvroute.place", "kvroute.prefill", "kvroute.decode"]
    for child in spans[TRACE_ID].values():
        assert child.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= child.start_time_unix_nano <= root.end_time_unix_nano


async def test_a_collector_that_is_no_address_is_refused(serve):
    with pytest.raises(UserError, match="--otlp-endpoint must be"):
        await serve(otlp_endpoint="collector:4317")


@pytest.mark.parametrize("reports_cached", [True, False])
async def test_an_outside_engines_replies_are_explained_and_it_gets_the_trace_context(
    serve, tmp_path, reports_cached
):
    site = await serve(workers=None)
    site.fleet.excuse_predictions("the engine may not report")
    async with StandInEngine(root=write_byte_model(tmp_path), reports_cached=reports_cached) as engine:
        settings = WorkerSettings(engine="vllm", engine_url=(engine.url,))
        group = await start_workers(settings, site.fleet.bus, site.router.namespace)
        await eventually(lambda: [each.index for each in site.router.status.workers()] == ["exact"])
        await eventually(lambda: site.router.catalog.get("m").text)
        await eventually(lambda: site.router.pipeline.outside.tokens.is_settled)
        for request_id in ("first", "second"):
            headers = {"x-request-id": request_id, "traceparent": TRACEPARENT}
            assert (await site.post(site.body("x" * 97, model="m"), headers=headers))[0] == 200
            await eventually(lambda: site.router.status.workers()[0].indexed_blocks)
        async with serve_metrics(MetricsSettings(worker_metrics_port=0), site.fleet.bus) as metrics:
            metrics.group = group
            async with aiohttp.request("GET", f"http://127.0.0.1:{metrics.port}/metrics") as response:
                assert Scrape(await response.text())("kvroute_worker_unreadable_events_total", model="m") == 0
        await group.close()
    first, second = [(await get(site, f"/admin/requests/{name}"))[1] for name in ("first", "second")]
    assert (first["misses"]["new"], first["match_end"]["message"], first["ttft_ms"]) == (96, 0, None)
    assert (sum(second["misses"].values()), second["estimated"]) == (4, not reports_cached)
    assert engine.requests[0].headers["traceparent"] == TRACEPARENT and first["trace_id"] == TRACE_ID
    assert (await scrape(site))("kvroute_router_hit_tokens_total") == 96
