import asyncio
import resource
import signal

import pytest

from kvroute_protocols.errors import UserError
from kvroute_router.usage import log as log_module
from tests.support.engine_site import open_site
from tests.support.metrics import Scrape
from tests.support.teams import CHAT, COMPLETIONS, PATHS, Conversation, counts_in, read_log
from tests.support.waiting import eventually


@pytest.fixture
def log(tmp_path):
    return tmp_path / "usage.jsonl"


async def lines_of(log, count):
    await eventually(lambda: log.exists() and log.read_text().count("\n") >= count)
    lines = read_log(log)
    assert len(lines) == count
    return lines


async def check_counters(router, lines):
    scrape = Scrape(await router.whole.metrics())
    for kind in ("prompt", "cached", "output"):
        total = sum(line[f"{kind}_tokens"] for line in lines)
        assert scrape("kvroute_router_tenant_tokens_total", tenant="a", kind=kind) == total


async def test_each_call_to_our_workers_has_one_line_with_what_its_client_was_told(serve, keys, log, aliases):
    aliases.write_text('[aliases]\ncoder = "echo"')
    site = await serve(api_keys=keys(a='name = "laptop"'), usage_log=str(log), model_aliases=str(aliases))
    site.fleet.excuse_predictions("The choices of one call overlap.")
    told = [
        await Conversation(path, key="sk-a").say(site.http, "secret words", stream=stream)
        for path in PATHS
        for stream in (False, True)
    ]
    for fields in ({"n": 3}, {"stop": "cret", "max_tokens": 12}):
        told.append(await Conversation(key="sk-a").say(site.http, "secret words", **fields))
    await site.post(site.body(), "/v1/messages/count_tokens", headers={"x-api-key": "sk-a"})
    lines = await lines_of(log, len(told))
    assert [counts_in(line) for line in lines] == [each.usage for each in told]
    assert [line["request_id"] for line in lines] == [each.headers["x-request-id"] for each in told]
    same = {"version": 1, "tenant": "a", "key_name": "laptop", "model": "echo", "alias": "coder"}
    assert all(line.items() >= (same | {"outcome": "ok", "estimated": []}).items() for line in lines)
    assert "secret" not in log.read_text() and "sk-" not in log.read_text()
    await check_counters(site.router, lines)


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_the_counts_are_the_engines_also_for_a_stream_that_did_not_ask(tmp_path, keys, log, dialect):
    async with open_site(tmp_path, api_keys=keys(a=""), usage_log=str(log)) as site:
        await site.serve(dialect=dialect)
        expected = []
        for path in PATHS:
            for stream in (False, True):
                told = await Conversation(path, "m", key="sk-a").say(site.http, "hi", stream=stream)
                expected.append(told.usage)
            if path in (CHAT, COMPLETIONS):
                silent = await Conversation(path, "m", key="sk-a").say(
                    site.http, "hi", stream=True, wants_usage=False
                )
                assert (silent.usage, silent.text) == (None, told.text)
                expected.append(told.usage)
        lines = await lines_of(log, len(expected))
        assert [counts_in(line) for line in lines] == expected and not any(
            line["estimated"] for line in lines
        )
        await check_counters(site.router, lines)


async def test_cancelled_failed_and_unstated_counts_are_marked(tmp_path, log):
    async with open_site(tmp_path, usage_log=str(log)) as site:
        [engine] = await site.serve(reports_cached=False)
        prompt_tokens = (await Conversation(model="m").say(site.http, "hi")).usage[0]
        await site.settled()
        engine.generating.clear()
        await Conversation(model="m").say(site.http, "hi", stream=True, leaves=True)
        await lines_of(log, 2)
        engine.failing[CHAT] = 400
        await site.post(CHAT, Conversation().body([]))
        lines = await lines_of(log, 3)
    assert [(line["outcome"], line["error"], counts_in(line), len(line["estimated"])) for line in lines] == [
        ("ok", None, (prompt_tokens, 0, 3), 1),
        ("cancelled", None, (prompt_tokens, (prompt_tokens - 1) // 16 * 16, 1), 3),
        ("error", "engine_error", (0, 0, 0), 0),
    ]


@pytest.mark.parametrize("path", PATHS)
async def test_a_reply_that_moves_between_engines_counts_once(tmp_path, keys, log, path):
    async with open_site(tmp_path, api_keys=keys(a=""), usage_log=str(log)) as site:
        engines = await site.serve(2, "sglang")
        for engine in engines:
            engine.generating.clear()
        say = Conversation(path, "m", key="sk-a").say(site.http, "hi", stream=True, temperature=0)
        asking = asyncio.create_task(say)
        await eventually(lambda: any(trace.output_tokens for trace in site.router.monitor.running))
        first, second = sorted(engines, key=lambda engine: -engine.running)
        second.generating.set()
        await first.stop()
        told, lines = await asking, await lines_of(log, 1)
        assert site.traces[0].migrations and counts_in(lines[0]) == told.usage and not lines[0]["estimated"]
        await check_counters(site.router, lines)


async def test_a_cancelled_reply_of_our_workers_has_their_counts(serve, log):
    site = await serve({"echo_delay_ms": 2}, usage_log=str(log))
    told = await Conversation(model="echo", max_tokens=999).say(
        site.http, "x" * 999, stream=True, leaves=True
    )
    [line], [trace] = await lines_of(log, 1), site.fleet.traces
    assert (line["outcome"], line["estimated"]) == ("cancelled", [])
    assert counts_in(line) == (trace.request.num_prompt_tokens, 0, trace.output_tokens)
    assert len(told.text) <= trace.output_tokens < 999


async def test_the_log_survives_rotation_and_a_restart(serve, fleet, log):
    site = await serve(usage_log=str(log))
    for rotate in (lambda: log.rename(log.with_suffix(".1")), lambda: log.write_text(""), log.unlink):
        await site.chat()
        await lines_of(log, 1)
        rotate()
    await site.chat()
    await (await serve(None, usage_log=str(log))).chat()
    await lines_of(log, 2)


async def test_a_full_disk_is_reported_and_counted_and_stops_nothing(serve, log, caplog, monkeypatch):
    monkeypatch.setattr(log_module, "RETRY_S", 0.01)
    monkeypatch.setattr(log_module, "MAX_PENDING_BYTES", 500)
    site, limits = await serve(usage_log=str(log)), resource.getrlimit(resource.RLIMIT_FSIZE)
    # A limit on the size of files cuts a write short as a full disk does. Pytest's files stay below it.
    log.write_bytes(padding := b" " * 2**26)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(padding) + 100, limits[1]))
    try:
        for _ in range(5):
            await site.chat()
        await eventually(lambda: "cannot be written" in caplog.text)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    scrape = Scrape(await site.router.whole.metrics())
    assert scrape("kvroute_router_usage_log_errors_total") >= 1
    assert scrape("kvroute_router_usage_log_dropped_lines_total") == 3
    await lines_of(log, 2)


async def test_a_log_that_cannot_be_opened_stops_the_start(fleet, tmp_path):
    with pytest.raises(UserError, match="--usage-log"):
        await fleet.add_router(usage_log=str(tmp_path / "missing/usage.jsonl"))
