"""Who sent a request, and what they may ask for."""

import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from kvroute_protocols.apis.outline import Outline
from kvroute_protocols.apis.schema import AgentHints, Nvext
from kvroute_protocols.blocks import derive_salt
from kvroute_protocols.priority import PriorityClass
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.memory import Share
from kvroute_router.text.turn_cache import TurnCache

_NO_NVEXT, _NO_HINTS = Nvext(), AgentHints()


_SAFE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")

HeaderList = list[tuple[bytes, bytes]]


class Caller(msgspec.Struct, kw_only=True):
    """What an input knows about a request beyond its body."""

    request_id: str
    tenant: str = ""
    # These are from its key.
    key_name: str = ""
    priority_class: PriorityClass = "normal"
    models: tuple[str, ...] | None = None
    tokens_per_minute: int | None = None
    shares_cache: bool = False
    may_name_workers: bool = True
    # From routing headers, which beat the body.
    worker_id: int | None = None
    prefill_worker_id: int | None = None
    traceparent: str = ""
    arrived_at_s: float | None = None
    # For an outside engine: the headers and query as they came, and whether a key among them is ours.
    headers: HeaderList = []
    query: bytes = b""
    has_key: bool = False
    # The request's part of the router's memory, if it came over HTTP.
    memory: Share | None = None
    # Set by the Pipeline: where the last turn of its conversation may be.
    turns: TurnCache | None = None
    # Set by the Pipeline, for metrics: a served model's name, never an unknown one.
    model: str = ""
    # The name in its body, served or not. It is the client's text, so it is never a label.
    asked_model: str = ""
    # The name that it asked for, if that is an alias.
    alias: str | None = None
    # As in a TokenRequest.
    has_other_version: Callable[[], bool] | None = None
    # Set by the Pipeline once it has read the body.
    is_streamed: bool = False
    outline: Outline | None = None
    # The id that its reply will have, for a stream that must open before the reply has begun.
    reply_id: str = ""
    # The Pipeline has asked for a stream's usage, which the client has not and so must not see.
    hides_usage: bool = False
    # The model that it names is in no worker's list, and is tried on engines that may have it all the same.
    is_model_unlisted: bool = False

    def target(self, path: str) -> str:
        """Return the path with the client's query."""
        return f"{path}?{self.query.decode('ascii', 'ignore')}" if self.query else path

    def can_change_version(self, error: RequestError) -> bool:
        """Return whether a request that has failed so, and has had no output, is worth opening again."""
        return error.code == "no_workers" and self.has_other_version is not None and self.has_other_version()

    def salt(self, cache_salt: str | None) -> str:
        """Return what keeps this request's cache apart from other tenants' and other salts'."""
        return derive_salt("" if self.shares_cache else self.tenant, cache_salt or "")

    def placement(self, nvext: Nvext | None, service_tier: object) -> dict[str, Any]:
        """Return the fields of a TokenRequest that say whose it is and where it should go."""
        nvext = nvext or _NO_NVEXT
        hints = nvext.agent_hints or _NO_HINTS
        worker_id = first_given(self.worker_id, nvext.decode_worker_id, nvext.backend_instance_id)
        prefill_worker_id = first_given(self.prefill_worker_id, nvext.prefill_worker_id)
        if not self.may_name_workers and (worker_id, prefill_worker_id) != (None, None):
            raise RequestError(403, "Naming a worker needs an admin key.", param="nvext", code="admin_only")
        return {
            "tenant": self.tenant,
            "priority_class": "batch" if service_tier == "flex" else self.priority_class,
            "is_streamed": self.is_streamed,
            "memory": self.memory,
            "outline": self.outline,
            "turns": self.turns,
            "has_other_version": self.has_other_version,
            "traceparent": self.traceparent,
            "arrived_at_s": self.arrived_at_s,
            "worker_id": worker_id,
            "prefill_worker_id": prefill_worker_id,
            # A worker knows nothing of tenants, so only an admin may go ahead of everyone there.
            "priority": (hints.priority or 0) if self.may_name_workers else max(0, hints.priority or 0),
            "latency_sensitivity_s": max(0.0, hints.latency_sensitivity or 0.0),
            "expected_output_tokens": hints.osl,
            "pin_ttl_s": nvext.cache_control.ttl_s() if nvext.cache_control else None,
        }


def request_id_in(headers: dict[bytes, bytes]) -> str:
    """Return the client's own id if it is safe in headers and logs, or else a new one."""
    given = headers.get(b"x-dynamo-request-id") or headers.get(b"x-request-id", b"")
    return given.decode() if _SAFE_ID.fullmatch(given) else os.urandom(16).hex()


def first_given(*values: int | None) -> int | None:
    """Return the first value that is not None."""
    for value in values:
        if value is not None:
            return value
    return None
