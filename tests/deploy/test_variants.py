"""The compose files' own commands, variables and health checks, run as local processes."""

import asyncio
import json
import re
import stat
from contextlib import AsyncExitStack

import openai

from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from tests.support.compose import Project
from tests.support.images import CHECKOUT
from tests.support.stand_in_engine import StandInEngine, write_byte_model
from tests.support.tiny_models import make_tiny_model
from tests.support.waiting import eventually

CHAT = {"messages": [{"role": "user", "content": "What is 2 + 2? " * 50}], "max_tokens": 4}


async def cached_tokens(project, key):
    status, reply = await project.call("/v1/chat/completions", key, CHAT)
    assert status == 200 and reply["usage"]["completion_tokens"], reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_the_default_serves_a_model_on_two_workers_to_those_with_a_key(tmp_path, deploy):
    model = make_tiny_model(tmp_path / "model")
    with Project(tmp_path, deploy / "compose.yaml", MODEL=str(model), WORKER_THREADS="1") as project:
        await project.up()
        await project.sees_workers(2)
        key = await project.key()
        assert (await project.call("/v1/chat/completions", None, CHAT))[0] == 401
        assert await cached_tokens(project, key) == 0
        assert await cached_tokens(project, key) > 700
        doctor = await project["router"].exec("kvroute", "doctor")
        assert doctor.returncode == 0 and "NATS" in doctor.stdout, doctor

        stranger = NatsBus(BusSettings(nats=f"nats://127.0.0.1:{project['nats'].port(4222)}"))
        await stranger.start()
        await stranger.close()
        assert "Authorization" in stranger.problem
        await project.stop()


async def test_the_mock_fleet_runs_its_load_test_and_finishes_streams_when_stopped(tmp_path, deploy):
    variables = {"WORKERS": "2", "WORKLOAD": "chat:requests=12,turns=3,pause=0.2,output=8"}
    with Project(tmp_path, deploy / "compose.mock.yaml", **variables) as project:
        await project.up()
        await project["loadtest"].reaches("service_completed_successfully")
        assert "Hit rate" in project["loadtest"].process.log
        key = await project.key()
        records = (await project.call("/admin/requests", key))[1]["requests"]
        assert len(records) >= 12 and any(record["cached_tokens"] for record in records)
        assert (await project.call("/admin/audit", key, {}))[1]["ok"]

        async with openai.AsyncOpenAI(base_url=f"{project.url}/v1", api_key=key, max_retries=0) as client:
            stream = await client.chat.completions.create(
                **CHAT | {"max_tokens": 300}, model="builtin", stream=True
            )
            stopping = asyncio.create_task(project.stop())
            assert [chunk.choices[0].finish_reason async for chunk in stream][-1] == "length"
            await stopping


async def test_keys_are_made_once_and_can_be_added_and_revoked_while_it_runs(tmp_path, deploy):
    with Project(tmp_path, deploy / "compose.mock.yaml", WORKERS="1") as project:
        await project.up("router")
        admin, search = await project.key(), await project.key("search")
        await project.secrets()
        assert (admin, search) == (await project.key(), await project.key("search"))
        assert len({admin, search, (await project.secrets("grafana")).stdout.strip(), ""}) == 4
        assert not any(path.stat().st_mode & stat.S_IRWXO for path in project.volume("keys").iterdir())

        async def answers(*expected):
            calls = [(path, key) for key in (admin, search) for path in ("/v1/models", "/admin/workers")]
            return tuple([(await project.call(*call))[0] for call in calls]) == expected

        await eventually(lambda: answers(200, 200, 200, 403))
        await project.secrets("revoke", "search")
        await eventually(lambda: answers(200, 200, 401, 401))
        await project.secrets("revoke", "admin")
        await eventually(lambda: answers(401, 401, 401, 401))
        assert (
            len(json.loads((await project["router"].exec("kvroute", "status", "--json")).stdout)["workers"])
            == 1
        )

        for arguments, words in ((("revoke", "search"), "has no key"), (("key", "../a"), "is not a name")):
            refusal = await project.secrets(*arguments)
            assert refusal.returncode and words in refusal.stderr


async def test_aliases_limits_and_the_usage_log_work_as_the_manual_says(tmp_path, deploy):
    [variables] = re.findall(r"```ini\n(.*?)```", (CHECKOUT / "docs/operations.md").read_text(), re.DOTALL)
    (deploy / "router.env").write_text(variables)
    (deploy / "aliases/aliases.toml").write_text('[aliases]\n"claude-*" = "builtin"')
    with Project(tmp_path, deploy / "compose.mock.yaml", WORKERS="1") as project:
        await project.up("router")
        await project.secrets("key", "search", "--models", "built*", "--tokens-per-minute", "1")
        await project.secrets("key", "other", "--models", "coder", "--priority", "batch")
        await project.sees_workers(1)
        search, other = await project.key("search"), await project.key("other")
        scraper = (project.volume("metrics-key") / "key").read_text()

        async def status(key):
            return (await project.call("/v1/chat/completions", key, CHAT | {"model": "claude-x"}))[0]

        async def answers(key, expected):
            return await status(key) == expected

        await eventually(lambda: answers(other, 403))
        assert [await status(key) for key in (search, search, scraper)] == [200, 429, 403]
        assert (await project.call("/admin/workers", scraper))[0] == 403
        await eventually(lambda: '"tenant":"search"' in (project.volume("usage") / "usage.jsonl").read_text())
        await project.secrets("key", "search", "--tokens-per-minute", "0")
        await eventually(lambda: answers(search, 200))


async def test_disaggregated_workers_hand_blocks_over_and_take_settings_from_env_files(tmp_path, deploy):
    (deploy / "worker.env").write_text("KVROUTE_ENGINE=mock\n")
    (deploy / "router.env").write_text("KVROUTE_ENFORCE_DISAGG=true\n")
    with Project(tmp_path, deploy / "compose.disaggregated.yaml", MODEL="builtin", WORKERS="1") as project:
        await project.up()
        workers = await project.sees_workers(2)
        body = CHAT | {"nvext": {"extra_fields": ["worker_id"]}}
        ids = (await project.call("/v1/chat/completions", await project.key(), body))[1]["nvext"]["worker_id"]
        assert {each["role"]: each["id"] for each in workers} == {
            role: ids[f"{role}_worker_id"] for role in ("prefill", "decode")
        }
        await eventually(lambda: project["decode"].counter("kvroute_worker_received_blocks_total"))


async def test_the_sidecar_follows_both_engines_on_the_ports_that_they_are_given(tmp_path, deploy):
    with Project(tmp_path, deploy / "compose.vllm.yaml") as project:
        async with AsyncExitStack() as engines:
            for name in ("vllm-0", "vllm-1"):
                container = project[name]
                flags = dict(word.partition("=")[::2] for word in container.spec.command)
                engine = StandInEngine("vllm", root=write_byte_model(tmp_path))
                engine.port = container.port(flags["--port"])
                await engines.enter_async_context(engine)
                project.skip(name)
            await project.up()
            await project.sees_workers(2)
            key = await project.key()
            assert await cached_tokens(project, key) == 0
            assert await cached_tokens(project, key) > 700
            await project.stop()
