"""What each of EntrypointArgs' fields does to a running input."""

import asyncio
import ssl
import time

import openai
import pytest

from kvroute import EngineType, KvRouterConfig, ModelRuntimeConfig, RouterConfig, RouterMode
from kvroute_protocols.address import Address
from kvroute_worker.models import builtin_model
from tests.support.entrypoints import Program, make_certificate
from tests.support.nats_server import free_port
from tests.support.waiting import eventually

WORKER = "dyn://default.backend.generate"
WITH_WORKER = {"nvext": {"extra_fields": ["worker_id"]}}


def user(text):
    return [{"role": "user", "content": text}]


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


async def models(site):
    return {model["id"]: model["max_model_len"] for model in (await site.call("/v1/models"))[1]["data"]}


async def test_echo_repeats_and_the_mocker_makes_up_as_many_tokens_as_asked(program, caplog):
    echo, mocker = await program.http(EngineType.Echo), await program.http(EngineType.Mocker)
    assert text_of((await echo.chat("hi", model="dynamo", max_tokens=9))[1]) == "hi"
    assert (await mocker.chat("hi", max_tokens=9))[1]["usage"]["completion_tokens"] == 9
    assert "runs with its defaults" in caplog.text
    # Neither is lent to the other, though they share a bus and a name.
    await program.ready(echo, workers=1)


async def test_a_model_folder_gives_the_tokenizer_the_context_and_the_fallback_name(program, tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 300, "max_position_embeddings": 777}')
    (tmp_path / "tokenizer.json").write_bytes(builtin_model.FILES.tokenizer_json)
    assert await models(await program.http(EngineType.Mocker, model_path=tmp_path)) == {str(tmp_path): 777}
    named = await program.http(EngineType.Mocker, model_path=tmp_path, model_name="m", context_length=50)
    assert await models(named) == {"m": 50}


async def test_a_routers_own_name_context_and_block_size(program, caplog):
    for name in ("a", "b"):
        program.start(WORKER, model_name=name)
    plain = await program.http(EngineType.Dynamic, workers=2)
    assert "expected" not in caplog.text
    own = await program.http(
        EngineType.Dynamic, workers=2, model_name="b", context_length=20, kv_cache_block_size=32
    )
    assert ((await plain.chat())[0], (await own.chat())[1]["model"]) == (400, "b")
    assert (await plain.chat("x" * 30, model="a"))[0] == 200
    assert (await own.chat("x" * 30, model="a"))[1]["error"]["code"] == "context_length_exceeded"
    assert "blocks of 16 tokens, not the expected 32" in caplog.text


async def test_the_block_size_the_mocker_file_and_the_runtime_config_shape_the_worker(program, tmp_path):
    (file := tmp_path / "mocker.json").write_text('{"block_size": 8, "speedup_ratio": 0}')
    small = ModelRuntimeConfig(total_kv_blocks=4)
    for fields, cached in (({}, 40), ({"kv_cache_block_size": 32}, 32), ({"runtime_config": small}, None)):
        site = await program.http(EngineType.Mocker, extra_engine_args=file, **fields)
        await site.chat("x" * 40, max_tokens=1)
        status, reply = await site.chat("x" * 40, max_tokens=1)
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] if status == 200 else None) == cached


async def test_the_template_and_the_host(program, tmp_path):
    (file := tmp_path / "t.json").write_text(
        '{"model": "dynamo", "temperature": 1, "max_completion_tokens": 3}'
    )
    site = await program.http(template_file=file, http_host="localhost")
    assert text_of((await site.chat("abcdef"))[1]) == "abc"
    with pytest.raises(Exception, match=r"Cannot listen on a\.\.b"):
        await program.run("http", http_host="a..b")


async def test_a_batch_runs_on_its_own_engine_whatever_model_the_template_names(program, tmp_path):
    (file := tmp_path / "t.json").write_text('{"model": "m", "temperature": 1, "max_completion_tokens": 3}')
    (path := tmp_path / "in.jsonl").write_text('{"text": "abcdef"}')
    await asyncio.wait_for(program.run(f"batch:{path}", template_file=file), 10)
    assert '"response":"abc"' in (tmp_path / "output.jsonl").read_text()


async def test_the_official_client_over_tls(program, tmp_path):
    certificate, key = make_certificate(tmp_path)
    program.start("http", http_port=(port := free_port()), tls_cert_path=certificate, tls_key_path=key)
    http = openai.DefaultAsyncHttpxClient(verify=ssl.create_default_context(cafile=certificate))
    async with openai.AsyncOpenAI(
        base_url=f"https://127.0.0.1:{port}/v1", api_key="-", http_client=http, max_retries=0
    ) as client:

        async def ask():
            try:
                return await client.chat.completions.create(model="dynamo", messages=user("secret"))
            except openai.APIError:
                return None

        assert (await eventually(ask)).choices[0].message.content == "secret"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("dyn://a.b.c", "a b c"),
        ("dyn://a/b.c/d.e", "a b c_d_e"),
        ("dyn://a.b", "a b E"),
        ("dyn://b", "NS b E"),
        ("dyn://", "NS C E"),
    ],
)
def test_addresses_are_read_as_dynamo_reads_them(text, parts):
    assert list(Address.parse(text)) == parts.split()


async def test_routers_find_workers_over_nats_by_namespace_or_prefix(nats):
    async with Program(nats.url) as workers, Program(nats.url) as routers:
        workers.start("dyn://ns.one.generate")
        workers.start("dyn://ns-v2.two.generate")
        workers.start("http", endpoint_id="dyn://other.three.serve", http_port=0)
        exact, prefix, other = await asyncio.gather(
            routers.http(EngineType.Dynamic, namespace="ns"),
            routers.http(EngineType.Dynamic, workers=2, namespace="other", namespace_prefix="ns"),
            routers.http(EngineType.Dynamic, namespace="other"),
        )
        assert [(await site.call("/health"))[1]["endpoints"] for site in (exact, prefix, other)] == [
            ["dyn://ns.one.generate"],
            ["dyn://ns-v2.two.generate", "dyn://ns.one.generate"],
            ["dyn://other.three.serve"],
        ]
        assert text_of((await prefix.chat("hi"))[1]) == "hi"


async def test_the_mode_and_the_weight_decide_where_a_repeated_prompt_goes(program):
    for _ in range(2):
        program.start(WORKER)

    async def workers_used(config, text):
        site = await program.http(EngineType.Dynamic, workers=2, router_config=config)
        replies = [(await site.chat(text * 100, max_tokens=1, **WITH_WORKER))[1] for _ in range(20)]
        return len({reply["nvext"]["worker_id"]["decode_worker_id"] for reply in replies if "nvext" in reply})

    configs = (
        None,
        RouterConfig(RouterMode.KV),
        RouterConfig(RouterMode.KV, KvRouterConfig(overlap_score_weight=0)),
        RouterConfig(RouterMode.Direct),
    )
    assert await asyncio.gather(*map(workers_used, configs, "abcd")) == [2, 1, 2, 0]


async def test_enforced_disaggregation_needs_a_worker_that_is_prefill(program):
    program.start(WORKER, EngineType.Mocker)
    site = await program.http(
        EngineType.Dynamic, router_config=RouterConfig(RouterMode.KV, enforce_disagg=True)
    )
    assert (await site.chat(max_tokens=1))[1]["error"]["code"] == "no_prefill_workers"
    program.start("dyn://default.prefill.generate", EngineType.Mocker, is_prefill=True)
    await program.ready(site, workers=2)
    ids = (await site.chat("x" * 200, max_tokens=1, **WITH_WORKER))[1]["nvext"]["worker_id"]
    assert ids["prefill_worker_id"] != ids["decode_worker_id"]


@pytest.mark.parametrize(("migration_limit", "status"), [(0, 503), (1, 200)])
async def test_a_request_outlives_its_worker_only_with_a_migration_limit(
    program, monkeypatch, migration_limit, status
):
    monkeypatch.setenv("KVROUTE_TOKEN_ECHO_DELAY_MS", "10")
    first = program.start(WORKER)
    site = await program.http(EngineType.Dynamic, migration_limit=migration_limit)
    asking = asyncio.create_task(site.chat("x" * 50))

    async def is_running():
        return (await site.call("/admin/workers"))[1]["workers"][0]["active_requests"]

    await eventually(is_running)
    program.start(WORKER)
    program.tasks.remove(first)
    first.cancel()
    assert (await asking)[0] == status


async def test_shutdown_from_another_thread_lets_an_open_stream_finish(program, monkeypatch):
    monkeypatch.delenv("KVROUTE_TOKEN_ECHO_DELAY_MS")
    async with (await program.http()).client() as client:
        started_at_s = time.monotonic()
        stream = await client.chat.completions.create(model="dynamo", messages=user("x" * 30), stream=True)
        await asyncio.to_thread(program.runtime.shutdown)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "x" * 30
        assert time.monotonic() - started_at_s > 0.25
