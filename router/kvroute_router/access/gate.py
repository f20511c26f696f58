"""Who may call what. A path that is not listed here is an admin route."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from starlette.types import Scope

from kvroute_protocols.apis import APIS
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_router.access.keys import ApiKey, KeyFile
from kvroute_router.access.local import Headers, is_local, is_loopback_host
from kvroute_router.access.shared_counts import SharedCounts
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller, HeaderList
from kvroute_router.settings.http import HttpSettings
from kvroute_router.settings.router import RouterSettings

# The dashboard's page holds no data: it asks for the admin key.
PUBLIC_PATHS = frozenset(
    {"/live", "/health", "/dashboard", "/dashboard/"}
    | {"/openapi.json", "/docs", "/docs/", "/docs/swagger.js", "/docs/swagger.css"}
)
# Scrapers run on other hosts, so without keys this is open beyond loopback.
_METRICS_PATH = "/metrics"


def check_engine_key_is_guarded(settings: RouterSettings) -> None:
    """Raise UserError if the router would lend the engines' key to anyone on the network."""
    http, engines = settings.http, settings.engines
    is_open = settings.inputs.kind in ("http", "grpc") and not (
        http.api_keys or is_loopback_host(http.http_host)
    )
    if is_open and engines.engine_api_key and not engines.allow_unauthenticated:
        raise UserError(
            f"With --engine-api-key, anyone who can reach {http.http_host} could use the engines without a "
            "key. Give --api-keys, or --allow-unauthenticated if something in front of the router checks "
            "its callers."
        )


class Access:
    """Checks each request's key, and counts the open requests of each."""

    def __init__(self, settings: HttpSettings, shared_counts: SharedCounts | None = None) -> None:
        self._shared_counts = shared_counts
        self._keys = None if settings.api_keys is None else KeyFile(settings.api_keys)
        self._shares_cache = settings.share_cache_between_tenants
        # By the key's text, so that the counts survive a reload.
        self.open_requests: Counter[str] = Counter()

    def check(self, scope: Scope, headers: Headers) -> ApiKey | None:
        """Return the caller's key if one is needed, or raise RequestError if the route is not open to it."""
        path: str = scope["path"]
        if path in PUBLIC_PATHS:
            return None
        is_inference = path.startswith("/v1/") or path in APIS
        if self._keys is None:
            if not is_inference and path != _METRICS_PATH and not is_local(scope, headers):
                raise _admin_only(
                    "Without --api-keys, admin routes answer only on loopback, and not to a proxy, "
                    "another service's account or another site's page."
                )
            return None
        key = self.authenticate(headers)
        if key is None or key.admin or is_inference:
            return key
        if path != _METRICS_PATH:
            raise _admin_only("This route needs an admin key.")
        if not key.metrics:
            raise _admin_only("This route needs an admin key, or one with metrics = true.")
        return key

    def authenticate(self, headers: Headers) -> ApiKey | None:
        """Return the request's key, or None when the router runs without keys."""
        if self._keys is None:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = self._keys.find(token.strip()) if scheme.lower() == b"bearer" else None
        key = key or self._keys.find(headers.get(b"x-api-key", b""))
        if key is None:
            raise RequestError(
                401, "Send a valid API key, as a bearer token or in x-api-key.", code="invalid_api_key"
            )
        return key

    def caller(self, key: ApiKey | None, request_id: str, headers: HeaderList, query: bytes = b"") -> Caller:
        """Return who is calling and what they may do, from their key and the request's headers."""
        named = dict(headers)
        return Caller(
            request_id=request_id,
            tenant=key.tenant if key else "",
            key_name=key.name if key else "",
            models=key.models if key else None,
            tokens_per_minute=key.tokens_per_minute if key else None,
            priority_class=key.priority if key else "normal",
            shares_cache=self._shares_cache,
            may_name_workers=key is None or key.admin,
            worker_id=_worker_id(named.get(b"x-worker-instance-id")),
            prefill_worker_id=_worker_id(named.get(b"x-prefill-instance-id")),
            traceparent=named.get(b"traceparent", b"")[:128].decode("latin-1"),
            arrived_at_s=asyncio.get_running_loop().time(),
            headers=headers,
            query=query,
            has_key=key is not None,
        )

    def open_request(self, key: ApiKey | None) -> AbstractContextManager[None]:
        """Count a request against its key's `max_concurrent` for as long as the block runs."""
        return nullcontext() if key is None else self._open_request(key)

    @contextmanager
    def _open_request(self, key: ApiKey) -> Iterator[None]:
        """Count a request as open under its key while the block runs, or refuse it with a 429."""
        limit, counts, shared = key.max_concurrent, self.open_requests, self._shared_counts
        counts[key.key] += 1
        try:
            # Published before the others are read, so that two processes cannot both take the last place.
            if shared:
                shared.publish(key.key, counts[key.key])
            if limit is not None and counts[key.key] + (shared.in_others(key.key) if shared else 0) > limit:
                message = f"This key may have {limit} requests open at once. Wait for one to end."
                raise RequestError(429, message, code="rate_limit_exceeded", retry_after_s=1)
            yield
        finally:
            counts[key.key] -= 1
            if shared:
                shared.publish(key.key, counts[key.key])
            if not counts[key.key]:
                del counts[key.key]


def _worker_id(header: bytes | None) -> int | None:
    """Read a worker's id from a header. As in Dynamo, a value that cannot be read is ignored."""
    if header and header.isdigit() and len(header) <= 20 and int(header) <= MAX_PROCESS_ID:
        return int(header)
    return None


def _admin_only(message: str) -> RequestError:
    return RequestError(403, message, code="admin_only")
