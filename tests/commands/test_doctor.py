import asyncio
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvroute.cli import main
from kvroute_protocols.messages import EventBatch, Heartbeat
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_worker.launch.group import start_workers
from kvroute_worker.models import builtin_model
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.fleet import NAMESPACE, Fleet, tokens
from tests.support.nats_server import free_port
from tests.support.stand_in_engine import StandInEngine, byte_model, write_byte_model
from tests.support.stand_in_pages import TalkativeEngine
from tests.support.tap import Tap, drop
from tests.support.waiting import eventually

TEMPLATE = builtin_model.FILES.chat_templates["default"]


@pytest.fixture
def kvroute(capsys):
    """Runs a command beside the test's loop, and returns its status and all that it printed."""

    async def run(*arguments):
        status = await asyncio.to_thread(main, list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def doctor(kvroute):
    """The findings that are not ok."""

    async def run(*arguments, wait=0.5):
        status, output = await kvroute("doctor", "--json", "--wait", wait, *arguments)
        findings = [each for each in map(json.loads, output.splitlines()) if each["level"] != "ok"]
        assert status == any(each["level"] == "failure" for each in findings)
        assert all(each["remedy"] for each in findings)
        return findings

    return run


def summary(findings):
    return [(each["level"], each["check"]) for each in findings]


@pytest.fixture
async def broken_fleet():
    """Without the closing checks, which these fleets are made to fail."""
    fleet, servers = Fleet(), []

    async def listen(**settings):
        router = await fleet.add_router(http_port=0, **settings)
        servers.append(HttpServer(router.settings.http))
        await servers[-1].start(router.app)
        return servers[-1].url

    fleet.listen = listen
    yield fleet
    for server in servers:
        await server.stop()
    await fleet.close()


async def test_a_sound_fleet_passes_on_nats_alone(make_nats, kvroute, tmp_path):
    nats = make_nats(f'jetstream {{store_dir: "{tmp_path}"}}').start()
    async with Fleet(nats.url) as fleet:
        await fleet.add_workers(engine="mock", model="builtin", num_workers=2)
        await fleet.add_workers(engine="mock", model="builtin", disaggregation_mode="prefill")
        await fleet.add_workers(engine="echo")
        arguments = "--nats", nats.url, "--namespace", NAMESPACE, "--router-durable-kv-events"
        status, output = await kvroute("doctor", *arguments)
    assert (status, output.count("tokens agree, events arrive")) == (0, 4), output
    assert "payload limit is 1,024 KiB" in output and "JetStream is available" in output


async def test_no_nats_is_named_without_its_password(kvroute, doctor, broken_fleet):
    url = f"nats://user:secret@127.0.0.1:{free_port()}"
    status, output = await kvroute("doctor", "--nats", url)
    assert status == 1 and "FAIL  Cannot connect to NATS" in output and "Start nats-server" in output
    assert "secret" not in output
    broken_fleet.nats_url = url
    assert summary(await doctor(await broken_fleet.listen(), wait=0)) == [("failure", "nats")]


async def test_a_small_payload_limit_no_jetstream_and_no_workers_are_named(make_nats, doctor):
    nats = make_nats("max_payload: 8192").start()
    async with Fleet(nats.url) as fleet:
        await fleet.add_mock_workers(1, namespace="elsewhere")
        findings = await doctor("--nats", nats.url, "--router-durable-kv-events", wait=0)
    assert summary(findings) == [("warning", "nats"), ("failure", "jetstream"), ("failure", "workers")]
    assert "no workers" in findings[2]["message"] and "'elsewhere'" in findings[2]["remedy"]


async def test_no_router_and_a_missing_key_are_named(kvroute, doctor, broken_fleet, tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    assert summary(await doctor(nowhere)) == [("failure", "router")]
    status, output = await kvroute("status", nowhere)
    assert status == 1 and "does not answer" in output and output.count("\n") == 1
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "ops"\nadmin = true')
    url = await broken_fleet.listen(api_keys=str(keys))
    await broken_fleet.add_mock_workers(1)
    assert "--api-key" in (await doctor(url))[0]["remedy"]
    assert await doctor(url, "--api-key", "k") == []


async def test_a_worker_with_other_files_is_named(doctor, broken_fleet):
    url = await broken_fleet.listen()
    await broken_fleet.add_mock_workers(1)
    files = replace(builtin_model.FILES, chat_templates={"default": "Hello" + TEMPLATE})
    model = replace(builtin_model.builtin_card("m"), files_digest=files.digest())
    (odd,) = await broken_fleet.add_mock_workers(1, files=files, model=model)
    (finding,) = await doctor(url)
    assert finding["worker"] == odd.id and "different tokenizer or chat template" in finding["message"]


async def test_a_worker_whose_events_are_lost_is_named(doctor, broken_fleet):
    url = await broken_fleet.listen(liveness_timeout=60)
    await broken_fleet.add_mock_workers(1)
    Tap(broken_fleet.bus, EventBatch | Heartbeat, drop)
    assert summary(await doctor(url)) == [("failure", "events")]


def engine_that_names_other_files(folder, normalizer, template=TEMPLATE, **engine):
    root = Path(write_byte_model(folder))
    tokenizer = json.loads(builtin_model.FILES.tokenizer_json) | {
        "normalizer": normalizer and {"type": normalizer}
    }
    (root / "tokenizer.json").write_text(json.dumps(tokenizer))
    (root / "chat_template.jinja").write_text(template)
    return StandInEngine(root=str(root), tokenizer=byte_model(), **engine)


@pytest.mark.parametrize(
    ("engine", "normalizer", "template", "expected", "words"),
    [
        ({}, None, TEMPLATE, None, ""),
        ({"dialect": "sglang", "page_size": 1, "num_pages": 65536}, None, TEMPLATE, None, ""),
        ({"dialect": "openai", "events": False}, None, TEMPLATE, None, ""),
        (
            {"dialect": "openai", "events": False, "reports_cached": False},
            None,
            TEMPLATE,
            ("warning", "prediction"),
            "prompt cache",
        ),
        ({"events": False}, None, TEMPLATE, ("failure", "events"), "--kv-events-config"),
        ({"reports_cached": False}, None, TEMPLATE, ("warning", "prediction"), "--enable-prompt-tokens"),
        ({}, "NFD", TEMPLATE, ("warning", "tokenizer"), "asks it"),
        ({}, None, "Hello" + TEMPLATE, ("warning", "chat_template"), "--chat-template"),
        ({"tokenizes": False}, "NFD", TEMPLATE, ("failure", "tokenizer"), "tokens where the router made"),
        ({"tokenizes": False}, "Lowercase", TEMPLATE, ("failure", "tokenizer"), "other tokens"),
        (
            {"tokenizes": False},
            None,
            TEMPLATE.replace("message.role if", '"tool" if'),
            ("failure", "chat_template"),
            "not a chat's",
        ),
        ({"own_preamble": "Knowledge cutoff"}, None, TEMPLATE, ("failure", "chat_template"), "scale-out"),
    ],
    ids=[
        "vllm",
        "sglang",
        "openai",
        "openai with no count",
        "no events",
        "no count",
        "asked for tokens",
        "asked for chats",
        "more tokens",
        "other tokens",
        "other chat",
        "hidden chats",
    ],
)
async def test_what_is_wrong_with_an_engine_is_named(
    doctor, broken_fleet, tmp_path, engine, normalizer, template, expected, words
):
    url = await broken_fleet.listen()
    async with engine_that_names_other_files(tmp_path, normalizer, template, **engine) as server:
        settings = WorkerSettings(engine=server.kind, engine_url=(server.url,))
        sidecar = await start_workers(settings, broken_fleet.bus, NAMESPACE)
        index = "exact" if engine.get("events", True) and "own_preamble" not in engine else "approximate"
        await eventually(lambda: [each.index for each in broken_fleet.router.status.workers()] == [index])
        # Blocks that never come are waited for to the end.
        findings = await doctor(url, wait=2 if expected and expected[0] == "failure" else 10)
        await sidecar.close()
    # A server that neither names its release nor counts its hits cannot show that it honours a salt.
    is_salt_unknown = engine.get("reports_cached") is False and engine.get("dialect") == "openai"
    assert summary(findings) == ([expected] if expected else []) + [("warning", "tenants")] * is_salt_unknown
    assert words in json.dumps(findings)


@pytest.mark.parametrize(
    ("engine", "check", "words"),
    [
        ({"dialect": "openai", "events": False, "ignores_salt": True}, "tenants", "ignores cache_salt"),
        ({"dialect": "openai", "events": False, "reports_cached": False}, "tenants", "not known to honour"),
        (
            {"pages": {"/server_info": {"vllm_config": {"shutdown_timeout": 0}}}},
            "engine",
            "--shutdown-timeout",
        ),
    ],
)
async def test_an_engines_unsafe_settings_are_named(doctor, broken_fleet, engine, check, words):
    url = await broken_fleet.listen()
    async with TalkativeEngine(root=byte_model(), **engine) as server:
        settings = WorkerSettings(engine=server.kind, engine_url=(server.url,))
        sidecar = await start_workers(settings, broken_fleet.bus, NAMESPACE)
        findings = await doctor(url, wait=10)
        await sidecar.close()
    assert summary(findings)[-1] == ("warning", check) and words in json.dumps(findings[-1])


@pytest.mark.parametrize("is_too_slow", [False, True])
async def test_the_checks_wait_until_the_router_has_probed_an_engine_or_say_that_they_did_not(
    doctor, broken_fleet, tmp_path, monkeypatch, is_too_slow
):
    url, router = await broken_fleet.listen(), broken_fleet.router
    overview, loading = router.whole.overview, []

    async def answer_probes_at_the_third_look(query):
        seen = await overview(query)
        loading.append(seen.loading_models)
        if is_too_slow or len(loading) == 3:
            server.tokenizing.set()
        return seen

    monkeypatch.setattr(router.whole, "overview", answer_probes_at_the_third_look)
    if is_too_slow:
        monkeypatch.setattr("kvroute.diagnosis.doctor.MAX_LOADING_S", 0)
    async with engine_that_names_other_files(tmp_path, "NFD") as server:
        server.tokenizing.clear()
        settings = WorkerSettings(engine=server.kind, engine_url=(server.url,))
        sidecar = await start_workers(settings, broken_fleet.bus, NAMESPACE)
        await eventually(lambda: [each.index for each in router.status.workers()] == ["exact"])
        await eventually(lambda: router.catalog.served()[0].text and server.tokenizations)
        findings = await doctor(url, wait=10)
        await sidecar.close()
    if is_too_slow:
        assert summary(findings)[0] == ("warning", "router") and "still" in findings[0]["message"]
    else:
        assert summary(findings) == [("warning", "tokenizer")]
        assert loading[:3] == [1, 1, 1] and loading[-1] == 0


async def test_status_shows_workers_and_traffic_with_names_as_plain_text(kvroute, broken_fleet):
    url = await broken_fleet.listen()
    status, output = await kvroute("status", url)
    assert status == 1 and "not ready" in output and "No workers" in output
    name = "[/bold]:smile:\x1b[2J\n"
    await broken_fleet.add_mock_workers(2, model=name, speedup=0, backend="cuda")
    for _ in range(2):
        await broken_fleet.ask(tokens(100), model=name)
    status, output = await kvroute("status", f"{url}/dashboard")
    assert (status, output.count("[/bold]:smile:?[2J?  mock (cuda)  serving  exact")) == (0, 2), output
    assert "Hit rate 48.0% of 48.0% possible" in output and "new 48.0%, tail 4.0%" in output
    assert json.loads((await kvroute("status", url, "--json"))[1])["workers"][0]["model"] == name


async def test_an_engine_that_reads_an_agents_tools_in_its_own_way_is_named(doctor, broken_fleet):
    url = await broken_fleet.listen()
    async with StandInEngine(root=byte_model()) as server:
        usual = server.prompts.tokens_of
        server.prompts.tokens_of = lambda path, body, *rest: (
            [65] * ("namespace" in str(body)) + usual(path, body, *rest)
        )
        settings = WorkerSettings(engine=server.kind, engine_url=(server.url,))
        sidecar = await start_workers(settings, broken_fleet.bus, NAMESPACE)
        await eventually(lambda: [each.index for each in broken_fleet.router.status.workers()] == ["exact"])
        findings = await doctor(url, wait=10)
        await sidecar.close()
    assert summary(findings) == [("warning", "agents")] and "Codex" in findings[0]["message"]
