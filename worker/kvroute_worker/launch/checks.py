"""Refuses settings that contradict each other, or that the chosen engine would ignore."""

from kvroute_protocols.engines import ENGINES
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_worker.settings.worker import WorkerSettings

_ONLY_FOR = {
    "timing": "mock",
    "speedup_ratio": "mock",
    "startup_time": "mock",
    "kv_transfer_bandwidth": "mock",
    "kv_bytes_per_token": "mock",
    "hybrid_blocks": "mock",
    "extra_engine_args": "mock",
    "echo_delay_ms": "echo",
    **dict.fromkeys(("engine_url", "engine_discovery", "chat_template"), " or ".join(ENGINES)),
    **dict.fromkeys(
        ("engine_events", "engine_replay", "prefill_url", "prefill_discovery"),
        " or ".join(name for name in ENGINES if ENGINES[name].events),
    ),
}
# All that a sidecar reads. The rest is for the engine's own flags to say.
_SIDECAR_SETTINGS = {
    *("engine", "engine_url", "engine_api_key", "engine_events", "engine_replay", "model", "chat_template"),
    *("context_length", "block_size", "num_gpu_blocks", "max_num_batched_tokens", "worker_id"),
    *("model_name", "heartbeat_interval_s", "drain_timeout_s", "engine_discovery", "max_num_seqs"),
    *("prefill_url", "prefill_discovery"),
}


def check_settings(settings: WorkerSettings) -> None:
    """Raise an error that names the first flag which cannot do what it says."""
    defaults = WorkerSettings()
    changed = {
        name: engine
        for name, engine in _ONLY_FOR.items()
        if getattr(settings, name) != getattr(defaults, name)
    }
    for name in settings.torch.__struct_fields__:
        if getattr(settings.torch, name) != getattr(defaults.torch, name):
            changed[name] = "torch"
    for name, engine in changed.items():
        if settings.engine not in engine.split(" or "):
            raise UserError(
                f"--{name.replace('_', '-')} does nothing with the {settings.engine} engine. "
                f"Remove it, or use --engine {engine}."
            )
    if settings.engine in ENGINES:
        if settings.disaggregation_mode != "agg":
            raise UserError(
                f"--disaggregation-mode does nothing with the {settings.engine} engine. Remove it, and give "
                "the engines that prefill in --prefill-url or --prefill-discovery."
            )
        for name in settings.__struct_fields__:
            if name not in _SIDECAR_SETTINGS and getattr(settings, name) != getattr(defaults, name):
                raise UserError(
                    f"--{name.replace('_', '-')} does nothing with the {settings.engine} engine, which is "
                    "set up by its own flags. Remove it."
                )
    if not settings.enable_prefix_caching and (
        settings.num_host_blocks or settings.disaggregation_mode != "agg"
    ):
        raise UserError(
            "--num-host-blocks and --disaggregation-mode work on cached blocks. "
            "Remove --no-enable-prefix-caching."
        )
    if settings.hybrid_blocks and settings.disaggregation_mode != "agg":
        raise UserError(
            "A transfer carries no windows or states. Remove --hybrid-blocks or --disaggregation-mode."
        )
    if (settings.worker_id or 0) + settings.num_workers - 1 > MAX_PROCESS_ID:
        raise UserError(f"The last worker's id would be above {MAX_PROCESS_ID}. Lower --worker-id.")
    if settings.advertise_host in ("0.0.0.0", "::"):
        raise UserError(
            f"Peers cannot connect to {settings.advertise_host}. Set --advertise-host to a real address."
        )
