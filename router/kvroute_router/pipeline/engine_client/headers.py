"""Which headers pass from a client to an outside engine, and back."""

import re

from kvroute_protocols.engines import ENGINES
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import Call
from kvroute_router.pipeline.request.caller import Caller, HeaderList

# They describe one connection, and each side's server or client writes its own.
_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade x-request-id".split()
)
# Which pages may read a reply is for --cors-origin to say. The engines allow all by default.
_NOT_TO_CLIENT = _HOP_HEADERS | {
    b"date",
    b"server",
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
}
_KEY_HEADERS = frozenset({b"authorization", b"x-api-key"})
_NOT_TO_ENGINE = {
    *_HOP_HEADERS,
    *_KEY_HEADERS,
    *b"host content-length content-type expect accept-encoding x-data-parallel-rank".split(),
    *b"content-encoding http2-settings origin".split(),
}
_HANDSHAKE_HEADERS = re.compile(
    b"|".join(each.handshake.client_headers for each in ENGINES.values() if each.handshake)
)
# Engines take priorities, ids and cache peers from headers, and add more in most releases.
_FROM_TENANTS = frozenset(
    b"accept accept-language user-agent anthropic-version anthropic-beta openai-beta "
    b"traceparent tracestate x-forwarded-for x-forwarded-proto".split()
)


def key_headers(caller: Caller | None, engine_key: str | None) -> list[tuple[str, str]]:
    """Return the engines' own key, or else the client's unless that is one of ours."""
    if engine_key:
        return [("authorization", f"Bearer {engine_key}")]
    given = [] if caller is None or caller.has_key else caller.headers
    return [(name.decode(), value.decode(errors="replace")) for name, value in given if name in _KEY_HEADERS]


def to_engine(
    caller: Caller, member: Member, engine_key: str | None, content_type: str = "application/json"
) -> list[tuple[str, str]]:
    """Return the headers of a forwarded request. Of a tenant's own, only a few harmless ones pass."""
    is_admin = caller.may_name_workers
    headers = [
        (name.decode("latin-1"), value.decode(errors="replace"))
        for name, value in caller.headers
        if (name not in _NOT_TO_ENGINE if is_admin else name in _FROM_TENANTS)
        and not _HANDSHAKE_HEADERS.fullmatch(name)
    ]
    headers += [("content-type", content_type), ("x-request-id", caller.request_id)]
    headers += key_headers(caller, engine_key)
    headers += ENGINES[member.card.engine].headers
    if (rank := member.card.data_parallel_rank) is not None:
        headers.append(("x-data-parallel-rank", str(rank)))
    return headers


def to_client(call: Call) -> HeaderList:
    """Return those of the engine's headers that the client gets."""
    # A stream may yet get an error event of ours, so it cannot promise a length.
    dropped = _NOT_TO_CLIENT | {b"content-length"} if call.is_event_stream else _NOT_TO_CLIENT
    return [(name.lower(), value) for name, value in call.headers if name.lower() not in dropped]
