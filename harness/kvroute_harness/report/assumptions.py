"""What a simulation assumes of its fleet and its router, in sentences for a report."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_router.settings.placement import PlacementSettings

# The report gives these elsewhere.
_STATED = ("workers", "prefill_workers", "pool_tokens", "max_num_batched_tokens", "max_num_seqs", "policy")


def describe_fleet(fleet: FleetSpec, placement: PlacementSettings, is_split: bool) -> list[str]:
    """Return sentences with the workers' sizes, and with every other setting that is not at its default."""
    sentences = [
        f"A worker has a KV pool of {fleet.pool_tokens:,} tokens, and a step takes at most "
        f"{fleet.max_num_batched_tokens:,} tokens and {fleet.max_num_seqs:,} requests."
    ]
    if is_split:
        sentences.append(
            f"A prefill worker hands over {fleet.kv_bytes_per_token:,} bytes a token, "
            f"at {fleet.kv_transfer_bandwidth:g} GB/s."
        )
    if changed := [*_changed(fleet), *_changed(placement)]:
        sentences.append(f"Other settings: {', '.join(changed)}.")
    return sentences


def _changed(settings: msgspec.Struct) -> Iterator[str]:
    for field in msgspec.structs.fields(settings):
        value: Any = getattr(settings, field.name)
        if isinstance(value, msgspec.Struct):
            yield from _changed(value)
        elif value != field.default and field.name not in _STATED:
            yield f"{field.name} = {msgspec.json.encode(value).decode()}"
