"""`make_engine` turns the API's arguments into settings, and `run_input` serves with them."""

import asyncio
import logging
import os
import secrets
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvroute.dynamo.chat_engine import ChatEngineFactory, ChatEngines
from kvroute.dynamo.config import (
    EngineType,
    EntrypointArgs,
    KvRouterConfig,
    ModelRuntimeConfig,
    RouterConfig,
    RouterMode,
    checked_runtime_data,
    setting_values,
)
from kvroute.dynamo.runtime import DistributedRuntime
from kvroute.flags import build_settings, read_settings
from kvroute.serving import Serving
from kvroute_protocols.address import SCHEME, Address
from kvroute_protocols.bus.settings import DEFAULT_NAMESPACE
from kvroute_router.pipeline.request.template import RequestTemplate
from kvroute_router.settings.inputs import InputSettings
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.models.model import load_model
from kvroute_worker.settings.engine_args import apply_engine_args
from kvroute_worker.settings.worker import BUILTIN_MODEL, WorkerSettings

_FALLBACK_MODEL_NAME = "dynamo"
# Where Dynamo's library differs from our commands, and no argument has a default that says so.
_ROUTER_DEFAULTS = {"policy": "dynamo", "http_port": 8080, "grpc_metrics_port": None, "drain_delay": 0.0}
_ONLY_FOR = {
    "endpoint_id": (EngineType.Echo, EngineType.Mocker),
    "runtime_config": (EngineType.Echo, EngineType.Mocker),
    "is_prefill": (EngineType.Echo, EngineType.Mocker),
    "extra_engine_args": (EngineType.Mocker,),
    "namespace_prefix": (EngineType.Dynamic,),
    "chat_engine_factory": (EngineType.Dynamic,),
}
_SERVERS = ("http", "grpc")
# These only get a warning, since one engine may serve several inputs.
_USED_BY_INPUTS = {
    "http_metrics_port": ("grpc",),
    **dict.fromkeys(("http_host", "http_port", "tls_cert_path"), _SERVERS),
    **dict.fromkeys(
        ("template_file", "router_config", "migration_limit"), (*_SERVERS, "text", "stdin", "batch")
    ),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class EngineConfig:
    """What `make_engine` returns, to be passed to `run_input`."""

    _router: RouterSettings
    _workers: WorkerSettings | None
    _namespace: str | None
    _address: Address | None
    _runtime_data: dict[str, Any]
    _chat_engine_factory: tuple[ChatEngineFactory, asyncio.AbstractEventLoop] | None
    _input_arguments: list[str]


async def make_engine(distributed_runtime: DistributedRuntime, args: EntrypointArgs) -> EngineConfig:
    """Checks the arguments together, reads the files that they name, and downloads the model if need be."""
    for name, engine_types in _ONLY_FOR.items():
        if getattr(args, name) not in (None, False) and args.engine_type not in engine_types:
            raise ValueError(f"{name} does nothing with EngineType.{args.engine_type.name}. Remove it.")
    values = setting_values(args)
    if "model" in values or args.engine_type != EngineType.Dynamic:
        values.setdefault("model_name", values.get("model", _FALLBACK_MODEL_NAME))
    router = _router_settings(args.router_config or RouterConfig(RouterMode.RoundRobin), values)
    if router.http.template_file is not None:
        RequestTemplate.read(router.http.template_file)
    runtime_config, workers = args.runtime_config or ModelRuntimeConfig(), None
    if args.engine_type != EngineType.Dynamic:
        workers = await asyncio.to_thread(_worker_settings, args, runtime_config, values)
    elif args.model_path and args.model_name:
        logger.warning("model_path is not needed: routers get tokenizers from their workers.")
    factory, defaults = args.chat_engine_factory, EntrypointArgs(args.engine_type)
    return EngineConfig(
        router,
        workers,
        args.namespace,
        None if args.endpoint_id is None else Address.parse(args.endpoint_id),
        checked_runtime_data(runtime_config.runtime_data),
        None if factory is None else (factory, args._factory_loop or asyncio.get_running_loop()),
        [name for name in _USED_BY_INPUTS if getattr(args, name) != getattr(defaults, name)],
    )


def run_input(
    distributed_runtime: DistributedRuntime, input: str, engine_config: EngineConfig
) -> Coroutine[Any, Any, None]:
    """Serves one input until it ends or the runtime shuts down. A wrong input raises before any await."""
    address, router = engine_config._address, None
    if not input.startswith(SCHEME):
        inputs = InputSettings(input=input)
        if inputs.kind == "grpc":
            inputs = replace(inputs, grpc_metrics_port=engine_config._router.inputs.grpc_metrics_port)
        router = replace(engine_config._router, inputs=inputs)
    elif engine_config._workers is None:
        raise ValueError(f"EngineType.Dynamic is a router, so it cannot serve as the worker {input!r}.")
    elif address in (None, Address.parse(input)):
        address = Address.parse(input)
    else:
        raise ValueError(f"The input {input!r} is not the endpoint_id. Remove that, or make them equal.")
    if address is None:
        # An engine with no address is for its own input alone, even on a bus that others use.
        unset = DEFAULT_NAMESPACE if engine_config._workers is None else f"internal-{secrets.token_hex(8)}"
        address = Address(engine_config._namespace or unset)
    elif engine_config._namespace not in (None, address.namespace):
        raise ValueError(f"The worker's address is not in the namespace {engine_config._namespace!r}.")
    for name in engine_config._input_arguments:
        if input.partition(":")[0] not in _USED_BY_INPUTS[name]:
            logger.warning("%s does nothing with the input %r.", name, input)
    return _run(distributed_runtime, engine_config, router, address)


async def _run(
    runtime: DistributedRuntime, config: EngineConfig, router: RouterSettings | None, address: Address
) -> None:
    """Start the router and the workers that are asked for, and serve until the input ends."""
    with runtime._shutdown_event() as stopping:
        async with runtime._connect() as bus, Serving(bus, address) as serving:
            prepare_router = None
            if config._chat_engine_factory is not None:
                engines = ChatEngines(*config._chat_engine_factory)
                serving.callback(engines.close)
                prepare_router = engines.follow
            if router is not None:
                await serving.start_router(router, prepare_router)
            if config._workers is not None:
                await serving.start_workers(config._workers, runtime_data=config._runtime_data)
            if serving.input is not None and serving.input.url is not None:
                logger.info("Listening on %s", serving.input.url)
            await serving.run(stopping)


def _router_settings(config: RouterConfig, values: dict[str, Any]) -> RouterSettings:
    mode, kv_config = RouterMode(config.router_mode), config.kv_router_config
    costs = kv_config.overlap_score_weight, kv_config.router_temperature
    if mode != RouterMode.KV and costs != (KvRouterConfig().overlap_score_weight, 0):
        logger.warning("overlap_score_weight and router_temperature choose workers only in RouterMode.KV.")
    values = _ROUTER_DEFAULTS | setting_values(kv_config) | setting_values(config) | values
    # Until `run_input` names the input, it is the one that can have a metrics port.
    return build_settings(RouterSettings, values | {"input": "grpc"})


def _worker_settings(
    args: EntrypointArgs, runtime_config: ModelRuntimeConfig, values: dict[str, Any]
) -> WorkerSettings:
    """Return the settings of echo or mock workers, and raise now if they could not start."""
    if not runtime_config.enable_local_indexer:
        raise ValueError("enable_local_indexer cannot be off: workers always answer for their blocks.")
    values = setting_values(runtime_config) | values
    values["disaggregation_mode"] = "prefill" if args.is_prefill else "agg"
    if args.engine_type == EngineType.Echo:
        variables = {name: text for name, text in os.environ.items() if name.endswith("_ECHO_DELAY_MS")}
        delay_ms = read_settings(WorkerSettings, {}, variables).echo_delay_ms
        return build_settings(WorkerSettings, values | {"engine": "echo", "echo_delay_ms": delay_ms})
    settings = build_settings(WorkerSettings, {"model": BUILTIN_MODEL} | values | {"engine": "mock"})
    if settings.extra_engine_args is None:
        logger.warning("No extra_engine_args file is given, so the mocker runs with its defaults.")
    else:
        settings = replace(apply_engine_args(settings, settings.extra_engine_args), extra_engine_args=None)
    if settings.model is not None and settings.model != BUILTIN_MODEL:
        load_model(settings.model, weights=False, context_length=settings.context_length)
    return settings
