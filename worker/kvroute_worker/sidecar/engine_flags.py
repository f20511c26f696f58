"""What the flags say of each engine."""

from kvroute_protocols.engines.facts import EventSource
from kvroute_protocols.engines.parsing import is_endpoint
from kvroute_protocols.errors import UserError
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.discovery.source import Engine, clean_url

_ON_EVERY_HOST = "tcp://*:"


class EngineFlags:
    """Checks the flags that name engines and their event endpoints. Raises UserError for bad ones."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.engines = [
            *_read_urls(settings.engine_url, "--engine-url", is_prefill=False),
            *_read_urls(settings.prefill_url, "--prefill-url", is_prefill=True),
        ]
        self._urls = urls = [engine.url for engine in self.engines]
        self._discovers = bool(settings.engine_discovery or settings.prefill_discovery)
        if not urls and not self._discovers:
            raise UserError(
                f"--engine {settings.engine} needs a running server. Give it in --engine-url, "
                "or say where to find it in --engine-discovery."
            )
        if repeated := [url for url in urls if urls.count(url) > 1]:
            raise UserError(f"The engine {repeated[0]} is given twice. Give each engine once, in one role.")
        if both := set(settings.engine_discovery) & set(settings.prefill_discovery):
            raise UserError(
                f"{min(both)} is given in both --engine-discovery and --prefill-discovery. Give it in one."
            )
        if self._discovers and settings.worker_id is not None:
            raise UserError("Discovered engines have no order for --worker-id to count in. Remove it.")
        key = settings.engine_api_key or ""
        if not (key.isascii() and key.isprintable()):
            raise UserError(
                "--engine-api-key has a character that an HTTP header cannot hold. Check the key."
            )
        if settings.engine_replay and not settings.engine_events:
            raise UserError("--engine-replay works only together with --engine-events. Give both.")
        self._settings = settings
        self._check_endpoints(settings.engine_events, "--engine-events")
        self._check_endpoints(settings.engine_replay, "--engine-replay")

    def position(self, url: str) -> int:
        """Return an engine's place among those given by URL. Discovered engines are all at 0."""
        return self._urls.index(url) if url in self._urls else 0

    def event_source(self, url: str) -> EventSource | None:
        def own(endpoints: tuple[str, ...]) -> str:
            return endpoints[min(self.position(url), len(endpoints) - 1)] if endpoints else ""

        events = own(self._settings.engine_events)
        return EventSource(events, own(self._settings.engine_replay)) if events else None

    def _check_endpoints(self, endpoints: tuple[str, ...], flag: str) -> None:
        """Refuse event endpoints that are malformed, or that cannot be matched to the engines."""
        for endpoint in endpoints:
            if not is_endpoint(endpoint):
                raise UserError(f"{flag} {endpoint!r} is not a ZeroMQ endpoint. Write it like tcp://*:5557.")
            if endpoints.count(endpoint) > 1 and not endpoint.startswith(_ON_EVERY_HOST):
                raise UserError(f"{flag} {endpoint} is given twice. Give each engine's own.")
        if not endpoints or (len(endpoints) == 1 and endpoints[0].startswith(_ON_EVERY_HOST)):
            return
        if self._discovers:
            raise UserError(
                f"With discovered engines, give one {flag} like tcp://*:5557, for that port on every "
                "engine's host."
            )
        if len(endpoints) != len(self._urls):
            raise UserError(
                f"There are {len(self._urls)} engines and {len(endpoints)} of {flag}. Give one for each "
                "--engine-url and then each --prefill-url, in their order, or one like tcp://*:5557 for that "
                "port on every engine's host."
            )


def _read_urls(urls: tuple[str, ...], flag: str, *, is_prefill: bool) -> list[Engine]:
    try:
        return [Engine(clean_url(url), is_prefill=is_prefill) for url in urls]
    except ValueError as error:
        raise UserError(f"{flag}: {error}.") from None
