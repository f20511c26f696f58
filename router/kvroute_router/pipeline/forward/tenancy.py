"""The fields by which one request could reach past its own work on an engine."""

import re

import msgspec
from msgspec import Raw

from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.openai_schema import MAX_CHOICES

Fields = dict[str, Raw]

# SGLang aborts every request whose id starts with that of one that hangs up. The rank is ours to choose.
_REMOVED_FOR_ALL = frozenset({"rid", "routed_dp_rank", "data_parallel_rank"})
# The reply is the same without these.
_REMOVED_FOR_TENANTS = _REMOVED_FOR_ALL | {
    *("priority", "request_id", "session_id", "conversation_id", "routing_key", "id_slot"),
}
# These name another machine, another's blocks, session or adapter, or code. Releases add more of each family.
_FOR_ADMINS = re.compile(
    r"bootstrap_.*|disagg_.*|encoder_(urls|handoff)|.*_transfer_params|kv_hints|mm_.*hashes|http_worker_ipc"
    r"|session_params|lora(_path|_id)?|custom_logit_processor"
)
_NULL = Raw(b"null")


def confine(fields: Fields, caller: Caller) -> None:
    """Removes some fields, and raises RequestError for others. Without keys, everyone is an admin."""
    is_admin = caller.may_name_workers
    for name in fields.keys() & (_REMOVED_FOR_ALL if is_admin else _REMOVED_FOR_TENANTS):
        del fields[name]
    extra = _object(fields.get("vllm_xargs"))
    # It makes vLLM announce hits as new copies, which the index would go on crediting after eviction.
    if extra.pop("kv_cache_report_mode", None) is not None or (extra and not is_admin):
        fields["vllm_xargs"] = Raw(msgspec.json.encode(extra))
    if is_admin:
        return
    # vLLM merges its transfer parameters into the same map as `vllm_xargs`.
    for name, value in (*fields.items(), *extra.items()):
        if _FOR_ADMINS.fullmatch(name) and value != _NULL:
            raise RequestError(403, f"`{name[:64]}` needs an admin key.", param=name[:64], code="admin_only")
    for given in (fields, _object(fields.get("sampling_params"))):
        if "n" in given and not _is_few(given["n"]):
            raise RequestError(400, f"`n` must be a whole number up to {MAX_CHOICES}.", param="n")


def _object(raw: Raw | None) -> Fields:
    try:
        return {} if raw is None else msgspec.json.decode(raw, type=Fields)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}


def _is_few(raw: Raw) -> bool:
    try:
        return (msgspec.json.decode(raw, type=int | None) or 1) <= MAX_CHOICES
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
