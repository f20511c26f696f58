"""Asks an engine about itself, through an HTTP client that the caller hands in."""

from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec

from kvroute_protocols.engines.facts import Facts, Health, ListedModel, RankFacts, ServerOptions, Status
from kvroute_protocols.engines.parsing import Sample, dig, parse_json, parse_metrics, unsalted_paths

T = TypeVar("T")

MAX_RANKS = 1024
# The entries of /v1/models travel in every heartbeat, so those beyond this size in all are left out.
MAX_MODEL_ENTRIES_BYTES = 16 * 1024
# The router writes the first two itself, and vLLM makes the others anew for each reply.
_DROPPED_FIELDS = ("id", "object", "created", "permission")


class ProbeError(Exception):
    """The engine cannot serve, unless this is one of the two kinds below. The text says why."""


class UnwellError(ProbeError):
    """The engine answers, and says that something is wrong. It may serve all the same."""


class NoAnswerError(ProbeError):
    """The route is slow, or we could not ask. Nothing follows from that alone."""


class Http(Protocol):
    """A client of one engine, which raises ProbeError if it gets no reply."""

    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        """Send a GET, or a POST if there is a JSON `body`. Return the status and body."""


class _ModelList(msgspec.Struct):
    """The reply of `/v1/models`."""

    data: list[ListedModel]


class Probe:
    """Assumes only OpenAI's routes, and each engine's folder refines it. Any method may raise ProbeError."""

    # Tokens in a page of the cache, for an engine that does not say. Its events show whether this is right.
    usual_page_size = 16
    # What makes the engine report cached tokens in a reply's usage.
    cached_tokens_remedy = (
        "Turn on its prompt cache, if it has one. Without one, placing by prefix gains nothing."
    )

    def __init__(self, http: Http) -> None:
        # Failures of routes that we can do without. Unlike a missing route, these may pass by the next try.
        self.passing_failures = 0
        # What the latest list of models says of each, by its id.
        self.model_entries: dict[str, dict[str, Any]] = {}
        self._http = http
        self.forget()

    def forget(self) -> None:
        """Forget what was learned of the engine, since another release may have taken its place."""
        self._missing_paths: set[str] = set()
        self._unsalted_paths: tuple[str, ...] | None = None

    async def describe(self) -> Facts:
        return Facts(ranks={0: RankFacts(page_size=self.usual_page_size)})

    async def options(self, facts: Facts) -> ServerOptions:
        """Return the engine's present options. Those that need a restart to change are read only once."""
        return ServerOptions(unsalted_paths=await self._find_unsalted_paths())

    async def check_health(self) -> Health:
        # Many servers have no such route, or keep it behind another key.
        status, _ = await self._http.request("/health")
        return Health(f"/health answered {status}" if status >= 500 else "")

    async def status(self) -> Status:
        return Status()

    async def is_running(self, position: int | None, model: str) -> bool:
        """Whether the rank at `position` still takes steps; True if that cannot be told. It may cost one."""
        return await self._succeeds("/v1/models")

    async def models(self) -> list[ListedModel]:
        listed = parse_json(body := await self._require("/v1/models"), _ModelList)
        if listed is None or all(model.parent for model in listed.data):
            raise ProbeError("/v1/models lists no model. Check that this is the engine's own address")
        self.model_entries = _steady_entries(dig(parse_json(body, dict[str, Any]), "data") or [])
        return listed.data

    def cache_name(self, model: ListedModel) -> str:
        """Return what sets a further listed model's cache apart from the first's, or "" if they share it."""
        return model.id

    def request_name(self, base: str, adapter: str) -> str:
        """Return what a request's `model` must be to select the adapter."""
        return adapter

    async def _succeeds(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> bool:
        return (await self._http.request(path, body, headers))[0] < 500

    async def _require(self, path: str) -> bytes | None:
        """Return a route's body, or None if there is no such route. Any other failure raises."""
        status, body = await self._http.request(path)
        if status in (401, 403):
            raise ProbeError(f"{path} answered {status}. Give the engine's key in --engine-api-key")
        if status not in (200, 404):
            raise UnwellError(f"{path} answered {status}")
        return body if status == 200 else None

    async def _get(self, path: str) -> bytes | None:
        """Return the body of a route that we can do without, or None if it fails in any way."""
        status, body = 500, b""
        with suppress(ProbeError):
            status, body = await self._http.request(path)
        self.passing_failures += status >= 500
        return body if status == 200 else None

    async def _get_json(self, path: str, kind: type[T]) -> T | None:
        return parse_json(await self._get(path), kind)

    async def _get_metrics(self, *names: str) -> list[Sample]:
        return parse_metrics(await self._get("/metrics") or b"", names)

    async def _poll_object(self, path: str) -> dict[str, Any]:
        """Return a route's JSON object, or an empty one. A route that is missing is not asked again."""
        if path not in self._missing_paths:
            with suppress(ProbeError):
                status, body = await self._http.request(path)
                if status == 200:
                    return parse_json(body, dict[str, Any]) or {}
                if status < 500:
                    self._missing_paths.add(path)
        return {}

    async def _find_unsalted_paths(self, *, is_known_release: bool = False) -> tuple[str, ...]:
        """Return the generation routes on which nothing shows that the engine honours `cache_salt`."""
        if is_known_release:
            return ()
        if self._unsalted_paths is not None:
            return self._unsalted_paths
        paths = unsalted_paths(document := await self._poll_object("/openapi.json"))
        # What a failure gives is not kept, since the failure may pass.
        self._unsalted_paths = paths if document else None
        return paths


def _steady_entries(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return, by id, the fields that stay the same between polls, for the entries that fit on a card."""
    kept, room = {}, MAX_MODEL_ENTRIES_BYTES
    for entry in entries:
        fields = {name: value for name, value in entry.items() if name not in _DROPPED_FIELDS}
        # JSON can hold numbers that a heartbeat cannot.
        with suppress(OverflowError, RecursionError):
            if (size := len(msgspec.msgpack.encode([entry["id"], fields]))) <= room:
                kept[entry["id"]], room = fields, room - size
    return kept
