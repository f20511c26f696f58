"""Helps a sidecar that has missed events to learn which of a prompt's blocks its engine already holds."""

import msgspec

from kvroute_protocols.messages import PromptSent
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.token_request import TokenRequest

_REPORTING_PATHS = (paths.CHAT, paths.COMPLETIONS, paths.MESSAGES, paths.RESPONSES)
_Fields = dict[str, msgspec.Raw]


def help_relearn(member: Member, request: TokenRequest, path: str, body: bytes) -> bytes:
    """Call it just before the request goes to the engine. Returns the body to send."""
    if not member.heartbeat.has_gap:
        return body
    if member.card.engine == "vllm":
        return _asking_for_hits(body) if path in _REPORTING_PATHS else body
    if not request.opaque:
        member.send(PromptSent(prompt=request.prompt, salt=request.salt))
    return body


def _asking_for_hits(body: bytes) -> bytes:
    """vLLM then announces the blocks that were hits, as well as the new ones."""
    try:
        fields = msgspec.json.decode(body, type=_Fields)
        extra = msgspec.json.decode(fields.get("vllm_xargs", b"null"), type=_Fields | None) or {}
    except (msgspec.DecodeError, UnicodeDecodeError):
        return body
    return msgspec.json.encode({**fields, "vllm_xargs": {**extra, "kv_cache_report_mode": "full"}})
