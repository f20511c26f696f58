"""The arguments of the Python API. Each is checked against its setting, when given and when used."""

import asyncio
import enum
import json
import os
from dataclasses import InitVar, dataclass, field, fields
from typing import Any

import msgspec

from kvroute.dynamo.chat_engine import ChatEngineFactory
from kvroute.flags import options_of
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.settings.worker import WorkerSettings

PathLike = str | os.PathLike[str]

_OPTIONS = {
    option.name: option
    for settings_type in (RouterSettings, WorkerSettings, BusSettings)
    for option in options_of(settings_type)
}
# An argument has its setting's name, apart from these.
_SETTING_NAMES = {
    "durable_kv_events": "router_durable_kv_events",
    "router_enable_cache_control": "enable_cache_control",
    "total_kv_blocks": "num_gpu_blocks",
    "model_path": "model",
    "kv_cache_block_size": "block_size",
    "http_metrics_port": "grpc_metrics_port",
}


def setting_values(arguments: Any) -> dict[str, Any]:
    """Return the given arguments by their settings' names. A ValueError names any that is wrong."""
    values = {}
    for each in fields(arguments):
        option, value = _OPTIONS.get(_SETTING_NAMES.get(each.name, each.name)), getattr(arguments, each.name)
        if option is not None and (value is not None or each.default is not None):
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            values[option.name] = option.check(
                value.value if isinstance(value, RouterMode) else value, each.name
            )
    return values


class EngineType(enum.IntEnum):
    """The kinds of engine that Dynamo's Python API can be asked for."""

    Echo = 1
    Dynamic = 2
    Mocker = 3


class RouterMode(enum.Enum):
    """The ways of choosing a worker, under Dynamo's names."""

    RoundRobin = "round-robin"
    Random = "random"
    KV = "kv"
    Direct = "direct"


@dataclass(slots=True)
class KvRouterConfig:
    """The options of KV-aware routing, with Dynamo's names and defaults."""

    overlap_score_weight: float = 1.0
    router_temperature: float = 0.0
    use_kv_events: bool = True
    durable_kv_events: bool = False
    router_replica_sync: bool = False
    router_track_active_blocks: bool = True
    router_track_output_blocks: bool = False
    router_assume_kv_reuse: bool = True
    router_snapshot_threshold: int | None = 1_000_000
    router_reset_states: bool = False
    router_ttl_secs: float = 120.0
    router_max_tree_size: int = 2**20
    router_prune_target_ratio: float = 0.8
    router_queue_threshold: float | None = None
    router_event_threads: int = 4
    router_enable_cache_control: bool = False

    def __post_init__(self) -> None:
        setting_values(self)
        if self.durable_kv_events and not self.use_kv_events:
            raise ValueError("durable_kv_events needs use_kv_events.")
        if self.router_track_output_blocks and not self.router_track_active_blocks:
            raise ValueError("router_track_output_blocks needs router_track_active_blocks.")


@dataclass(slots=True)
class RouterConfig:
    """The routing mode, and the thresholds above which a worker counts as busy."""

    mode: InitVar[RouterMode]
    config: InitVar[KvRouterConfig | None] = None
    router_mode: RouterMode = field(init=False)
    kv_router_config: KvRouterConfig = field(init=False)
    active_decode_blocks_threshold: float | None = None
    active_prefill_tokens_threshold: int | None = None
    active_prefill_tokens_threshold_frac: float | None = None
    enforce_disagg: bool = False

    def __post_init__(self, mode: RouterMode, config: KvRouterConfig | None) -> None:
        self.router_mode = RouterMode(mode)
        self.kv_router_config = KvRouterConfig() if config is None else config
        _check_type("config", config, KvRouterConfig)
        setting_values(self)


@dataclass(slots=True)
class ModelRuntimeConfig:
    """What a worker has and advertises. None leaves a value to the engine."""

    total_kv_blocks: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    enable_local_indexer: bool = True
    runtime_data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        setting_values(self)

    def set_engine_specific(self, key: str, value: Any) -> None:
        """Add a value to what the worker advertises. It may be anything that JSON can hold."""
        self.runtime_data |= checked_runtime_data({key: value})

    def get_engine_specific(self, key: str) -> Any:
        return self.runtime_data.get(key)


@dataclass(slots=True)
class EntrypointArgs:
    """The arguments of `make_engine`: which engine to run, for which model, and where."""

    engine_type: EngineType
    model_path: PathLike | None = None
    model_name: str | None = None
    endpoint_id: str | None = None
    context_length: int | None = None
    template_file: PathLike | None = None
    router_config: RouterConfig | None = None
    kv_cache_block_size: int | None = None
    http_host: str | None = None
    http_port: int | None = None
    http_metrics_port: int | None = None
    tls_cert_path: PathLike | None = None
    tls_key_path: PathLike | None = None
    extra_engine_args: PathLike | None = None
    runtime_config: ModelRuntimeConfig | None = None
    namespace: str | None = None
    namespace_prefix: str | None = None
    is_prefill: bool = False
    migration_limit: int = 0
    chat_engine_factory: ChatEngineFactory | None = None
    _factory_loop: asyncio.AbstractEventLoop | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        self.engine_type = EngineType(self.engine_type)
        # As an empty variable is, an empty namespace is unset.
        self.namespace = self.namespace or None
        setting_values(self)
        _check_type("endpoint_id", self.endpoint_id, str)
        _check_type("router_config", self.router_config, RouterConfig)
        _check_type("runtime_config", self.runtime_config, ModelRuntimeConfig)
        _check_type("is_prefill", self.is_prefill, bool)
        if (self.tls_cert_path is None) != (self.tls_key_path is None):
            raise ValueError("HTTPS needs both tls_cert_path and tls_key_path. Give both, or neither.")
        if self.chat_engine_factory is not None:
            if not callable(self.chat_engine_factory):
                raise TypeError("chat_engine_factory must be an async function.")
            try:
                self._factory_loop = asyncio.get_running_loop()
            except RuntimeError:
                raise RuntimeError(
                    "chat_engine_factory needs a running event loop. Build the arguments in a coroutine."
                ) from None


def checked_runtime_data(runtime_data: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the data that both a heartbeat and a JSON reply can hold."""
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**runtime_data}, allow_nan=False))
        msgspec.msgpack.encode(copy)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"runtime_data must be a dict of JSON values: {error}.") from None
    return copy


def _check_type(name: str, value: object, expected: type) -> None:
    if value is not None and not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, not {value!r}.")
