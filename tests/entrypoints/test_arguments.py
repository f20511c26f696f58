"""Each argument is checked, and becomes the setting whose behaviour the router's own tests show."""

import asyncio
import dataclasses
import subprocess
import sys

import msgspec
import pytest

import kvroute
from kvroute import (
    DistributedRuntime,
    EngineType,
    EntrypointArgs,
    KvRouterConfig,
    ModelRuntimeConfig,
    RouterConfig,
    RouterMode,
    make_engine,
    run_input,
)
from kvroute_router.settings.router import RouterSettings

# In positional order: the default, another value, and one out of range with the words for the range.
KV_OPTIONS = {
    "overlap_score_weight": (1.0, 2.5, -1, "at least 0"),
    "router_temperature": (0.0, 0.5, float("nan"), "at least 0"),
    "use_kv_events": (True, False, "no", "true or false"),
    "durable_kv_events": (False, True, 1, "true or false"),
    "router_replica_sync": (False, True, None, "true or false"),
    "router_track_active_blocks": (True, False, 0, "true or false"),
    "router_track_output_blocks": (False, True, "", "true or false"),
    "router_assume_kv_reuse": (True, False, [], "true or false"),
    "router_snapshot_threshold": (1_000_000, None, 0, "at least 1"),
    "router_reset_states": (False, True, "yes", "true or false"),
    "router_ttl_secs": (120.0, 5, float("inf"), "at least 0"),
    "router_max_tree_size": (1_048_576, 10, 1.5, "whole number, at least 1"),
    "router_prune_target_ratio": (0.8, 0.5, 1.1, "at most 1"),
    "router_queue_threshold": (None, 4.0, 0, "above 0"),
    "router_event_threads": (4, 1, 0, "at least 1"),
    "router_enable_cache_control": (False, True, 2, "true or false"),
}
ROUTER_OPTIONS = {
    "active_decode_blocks_threshold": (0.5, 1.5),
    "active_prefill_tokens_threshold": (100, -1),
    "active_prefill_tokens_threshold_frac": (1.5, -0.1),
    "enforce_disagg": (True, "yes"),
}


def flatten(settings):
    values = {}
    for name, value in msgspec.structs.asdict(settings).items():
        values |= flatten(value) if isinstance(value, msgspec.Struct) else {name: value}
    return values


async def settings_of(router_config=None):
    args = EntrypointArgs(EngineType.Dynamic, router_config=router_config)
    return flatten((await make_engine(DistributedRuntime(), args))._router)


def changes(before, after):
    return {name: value for name, value in after.items() if value != before[name]}


def test_names_orders_and_defaults_are_dynamos():
    assert list(dataclasses.asdict(KvRouterConfig()).items()) == [(n, v[0]) for n, v in KV_OPTIONS.items()]
    order = """
        engine_type model_path model_name endpoint_id context_length template_file router_config
        kv_cache_block_size http_host http_port http_metrics_port tls_cert_path tls_key_path extra_engine_args
        runtime_config namespace namespace_prefix is_prefill migration_limit chat_engine_factory
    """
    assert [each.name for each in dataclasses.fields(EntrypointArgs) if each.init] == order.split()
    assert (EngineType.Echo, EngineType.Dynamic, EngineType.Mocker) == (1, 2, 3)


async def test_the_library_keeps_dynamos_defaults_where_the_commands_have_their_own():
    library, command = await settings_of(), flatten(RouterSettings())
    names = ("router_mode", "migration_limit", "router_replica_sync", "http_port")
    assert [library[name] for name in names] == ["round-robin", 0, False, 8080]
    assert [command[name] for name in names] == ["kv", 2, True, 8000]
    assert library["policy"] == "dynamo"


@pytest.mark.parametrize("name", KV_OPTIONS)
async def test_each_kv_option_is_checked_and_changes_its_own_setting(name):
    _, other, wrong, words = KV_OPTIONS[name]
    with pytest.raises(ValueError, match=f"^{name} must be .*{words}"):
        KvRouterConfig(**{name: wrong})
    needs = {"durable_kv_events": True} if name == "router_reset_states" else {}
    before = await settings_of(RouterConfig(RouterMode.KV, KvRouterConfig(**needs)))
    after = await settings_of(RouterConfig(RouterMode.KV, KvRouterConfig(**needs, **{name: other})))
    [(setting, value)] = changes(before, after).items()
    assert (setting.removeprefix("router_"), value) == (name.removeprefix("router_"), other)


@pytest.mark.parametrize("name", ROUTER_OPTIONS)
async def test_each_router_option_is_checked_and_changes_its_own_setting(name):
    other, wrong = ROUTER_OPTIONS[name]
    with pytest.raises(ValueError, match=f"^{name} must be "):
        RouterConfig(RouterMode.KV, **{name: wrong})
    changed = await settings_of(RouterConfig(RouterMode.RoundRobin, **{name: other}))
    assert changes(await settings_of(), changed) == {name: other}


async def test_attributes_set_later_count_and_are_checked():
    config = RouterConfig(RouterMode.Random)
    config.router_mode, config.kv_router_config = RouterMode.KV, KvRouterConfig(2.0)
    assert changes(await settings_of(), await settings_of(config)) == {
        "router_mode": "kv",
        "overlap_score_weight": 2.0,
    }
    config.kv_router_config.router_temperature = -1
    with pytest.raises(ValueError, match="router_temperature"):
        await settings_of(config)


@pytest.mark.parametrize(
    ("mode", "options", "words"),
    [
        (RouterMode.KV, {"durable_kv_events": True, "use_kv_events": False}, "needs use_kv_events"),
        (RouterMode.KV, {"router_track_output_blocks": True, "router_track_active_blocks": False}, "needs"),
        (RouterMode.KV, {"router_reset_states": True}, "needs router_durable_kv_events"),
        (RouterMode.KV, {"router_snapshot_threshold": 5}, "needs router_durable_kv_events"),
        (RouterMode.Random, {"router_enable_cache_control": True}, "needs the router mode kv"),
    ],
)
async def test_an_option_that_would_do_nothing_is_refused(mode, options, words):
    with pytest.raises(ValueError, match=words):
        await settings_of(RouterConfig(mode, KvRouterConfig(**options)))


@pytest.mark.parametrize(
    ("engine_type", "fields", "words"),
    [
        (1, {"http_port": 65536}, "http_port must be .* at most 65535"),
        (1, {"http_metrics_port": -1}, "http_metrics_port must be .* at least 0"),
        (1, {"context_length": 2**32}, "context_length must be .* at most 4294967295"),
        (1, {"migration_limit": -1}, "migration_limit must be .* at least 0"),
        (1, {"kv_cache_block_size": 0}, "kv_cache_block_size must be .* at least"),
        (1, {"tls_key_path": "key.pem"}, "both tls_cert_path and tls_key_path"),
        (1, {"router_config": KvRouterConfig()}, "router_config must be a RouterConfig"),
        (1, {"template_file": "absent.json"}, "absent.json"),
        (1, {"extra_engine_args": "mocker.json"}, "extra_engine_args does nothing with EngineType.Echo"),
        (1, {"runtime_config": ModelRuntimeConfig(enable_local_indexer=False)}, "enable_local_indexer"),
        (1, {"runtime_config": ModelRuntimeConfig(runtime_data={"a": object()})}, "runtime_data must be"),
        (1, {"runtime_config": ModelRuntimeConfig(runtime_data={"a": 2**64})}, "runtime_data must be"),
        (2, {"is_prefill": True}, "is_prefill does nothing"),
        (3, {"extra_engine_args": "absent.json"}, "absent.json"),
        (3, {"model_path": "./absent"}, "absent"),
        (4, {}, "not a valid EngineType"),
    ],
)
async def test_a_wrong_argument_is_named(engine_type, fields, words):
    with pytest.raises(Exception, match=words):
        await make_engine(DistributedRuntime(), EntrypointArgs(engine_type, **fields))


@pytest.mark.parametrize(
    ("engine_type", "fields", "input", "words"),
    [
        (1, {}, "htp", "not 'htp'"),
        (1, {}, "batch:", "not 'batch:'"),
        (2, {}, "dyn://a.b.c", "cannot serve as the worker"),
        (1, {"endpoint_id": "dyn://a.b.c"}, "dyn://a.b.d", "not the endpoint_id"),
        (1, {"namespace": "b"}, "dyn://a.b.c", "not in the namespace 'b'"),
    ],
)
async def test_a_wrong_input_raises_at_the_call(engine_type, fields, input, words):
    engine = await make_engine(runtime := DistributedRuntime(), EntrypointArgs(engine_type, **fields))
    with pytest.raises(ValueError, match=words):
        run_input(runtime, input, engine)


async def test_an_argument_that_the_input_does_not_use_gets_a_warning(caplog):
    args = EntrypointArgs(EngineType.Echo, http_metrics_port=0, migration_limit=1)
    engine = await make_engine(runtime := DistributedRuntime(), args)
    for input, unused in {
        "grpc": [],
        "http": ["http_metrics_port"],
        "dyn://a.b.c": ["http_metrics_port", "migration_limit"],
    }.items():
        caplog.clear()
        run_input(runtime, input, engine).close()
        assert [message.split()[0] for message in caplog.messages] == unused


def test_a_factory_needs_a_running_loop_and_a_runtime_takes_none():
    with pytest.raises(RuntimeError, match="running event loop"):
        EntrypointArgs(EngineType.Dynamic, chat_engine_factory=print)
    with asyncio.Runner() as runner, pytest.raises(TypeError, match="NATS URL"):
        DistributedRuntime(runner.get_loop())


def test_names_load_on_first_use_and_those_that_need_torch_say_so():
    script = """
import sys
import kvroute
assert not {"msgspec", "numpy", "torch", "fastapi"} & set(sys.modules)
sys.modules["torch"] = None
kvroute.make_engine, kvroute.PythonAsyncEngine, kvroute.OutOfBlocksError
from kvroute import BlockManager
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: kvroute.BlockManager needs torch" in done.stderr
    with pytest.raises(AttributeError):
        kvroute.Nothing  # noqa: B018
