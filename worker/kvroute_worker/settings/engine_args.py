"""Reads the JSON file of Dynamo's mocker into worker settings."""

import json
import typing
from pathlib import Path
from typing import Any

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_worker.settings.worker import WorkerSettings

# These have the same name in the file and in the settings.
_KEYS = (
    "block_size",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "kv_bytes_per_token",
    "kv_transfer_bandwidth",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks",
    "num_host_blocks",
    "speedup_ratio",
    "startup_time",
    "watermark",
)
_SWITCHES = ("is_prefill", "is_decode", "enable_local_indexer")
_UNSUPPORTED = {
    "dp_size": "Every rank is a worker here, so use --num-workers.",
    "bootstrap_port": "Workers find each other through the router, so remove it.",
    "zmq_kv_events_port": "Events go over the bus, so remove it.",
    "planner_profile_data": "Timings come from the built-in model, so remove it and use speedup_ratio.",
    "reasoning": "Remove it; the echo engine can script any output.",
}
_MAX_FILE_BYTES = 2**20


def apply_engine_args(settings: WorkerSettings, path: str) -> WorkerSettings:
    """Return `settings` with the file's values wherever it has a default. Nulls are ignored."""
    try:
        values = _parse(_read(path))
    except ValueError as error:
        raise UserError(f"The mocker file {path!r} {error}") from None
    defaults = WorkerSettings()
    unset = {key: value for key, value in values.items() if getattr(settings, key) == getattr(defaults, key)}
    return msgspec.structs.replace(settings, **unset)


def _read(path: str) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a ValueError that says what is wrong with it."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}). Check --extra-engine-args.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"is over {_MAX_FILE_BYTES} bytes. Check --extra-engine-args.")
    try:
        # Given bytes, this parser finds the encoding and skips a byte order mark.
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error}). Correct it.") from None
    if not isinstance(content, dict):
        raise ValueError('must hold one JSON object, such as {"block_size": 16}.')
    return content


def _parse(content: dict[str, Any]) -> dict[str, Any]:
    """Return the mocker's arguments as settings, and refuse those that are unknown or unsupported."""
    types = typing.get_type_hints(WorkerSettings, include_extras=True)
    values = {}
    for key, value in content.items():
        if key in _UNSUPPORTED:
            raise ValueError(f"sets {key}, which kvroute does not support. {_UNSUPPORTED[key]}")
        if key not in _KEYS + _SWITCHES:
            raise ValueError(f"has the unknown key {key!r}. The keys are {', '.join(_KEYS + _SWITCHES)}.")
        try:
            if value is not None:
                values[key] = msgspec.convert(value, types.get(key, bool))
        except msgspec.ValidationError as error:
            raise ValueError(f"has a wrong value for {key}: {error}.") from None
    if not values.pop("enable_local_indexer", True):
        raise ValueError(
            "turns off enable_local_indexer, but workers always answer for their blocks. Remove it."
        )
    roles = [role for role in ("prefill", "decode") if values.pop(f"is_{role}", False)]
    if len(roles) > 1:
        raise ValueError("sets both is_prefill and is_decode. Keep one.")
    return values | ({"disaggregation_mode": roles[0]} if roles else {})
