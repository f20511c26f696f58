"""From settings to sidecars."""

from urllib.parse import urlsplit

from msgspec.structs import replace

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.errors import UserError
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.probe import EventSource, is_endpoint
from kvroute_worker.sidecar.service import Sidecar
from kvroute_worker.sidecar.tokenizers import Tokenizers


def make_sidecars(settings: WorkerSettings, card: WorkerCard, bus: Bus) -> list[Sidecar]:
    """One for each URL, not yet started. Each fills in `card` with what it discovers."""
    urls = [_clean_url(url) for url in settings.engine_url]
    if not urls:
        raise UserError(f"--engine {settings.engine} needs a running server. Give it in --engine-url.")
    if repeated := [url for url in urls if urls.count(url) > 1]:
        raise UserError(f"--engine-url {repeated[0]} is given twice. Give each engine once.")
    key = settings.engine_api_key or ""
    if not (key.isascii() and key.isprintable()):
        raise UserError("--engine-api-key has a character that an HTTP header cannot hold. Check the key.")
    if settings.engine_replay and not settings.engine_events:
        raise UserError("--engine-replay works only together with --engine-events. Give both.")
    events = _one_each(settings.engine_events, "--engine-events", len(urls))
    replays = _one_each(settings.engine_replay, "--engine-replay", len(urls))
    tokenizers = Tokenizers(settings.model, settings.chat_template)
    sidecars = [
        Sidecar(
            settings,
            position,
            replace(card, engine_url=url),
            EventSource(events[position], replays[position]) if events[position] else None,
            tokenizers,
            bus,
        )
        for position, url in enumerate(urls)
    ]
    hosts = {sidecar: urlsplit(sidecar.url).hostname for sidecar in sidecars}
    for sidecar, host in hosts.items():
        sidecar.neighbours = [other for other in sidecars if other is not sidecar and hosts[other] == host]
    return sidecars


def _clean_url(url: str) -> str:
    if "@" in url:
        # It would be shown on the bus and in logs.
        raise UserError("An --engine-url holds a password. Remove it, and use --engine-api-key.")
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set(" ?#")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            parts.hostname.encode("idna")
            # Clients are configured with the /v1, so it is often pasted.
            return url.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise UserError(f"--engine-url {url!r} is not an HTTP address. Write it like http://host:8000.")


def _one_each(endpoints: tuple[str, ...], flag: str, count: int) -> list[str]:
    for endpoint in endpoints:
        if not is_endpoint(endpoint):
            raise UserError(f"{flag} {endpoint!r} is not a ZeroMQ endpoint. Write it like tcp://*:5557.")
        if endpoints.count(endpoint) > 1 and not endpoint.startswith("tcp://*:"):
            raise UserError(f"{flag} {endpoint} is given twice. Give each engine's own.")
    is_relative = len(endpoints) == 1 and endpoints[0].startswith("tcp://*:")
    if not endpoints or is_relative:
        return [endpoints[0] if endpoints else ""] * count
    if len(endpoints) != count:
        raise UserError(
            f"There are {count} engines and {len(endpoints)} of {flag}. Give one for each --engine-url, "
            "in their order, or one like tcp://*:5557 for that port on every engine's host."
        )
    return list(endpoints)
