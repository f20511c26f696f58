"""What every source of engines yields."""

from collections.abc import AsyncIterator
from typing import Protocol
from urllib.parse import urlsplit

import msgspec


class SourceError(Exception):
    """The source has no list for now. The message says why, as a clause."""


class Engine(msgspec.Struct, frozen=True):
    """An address is used again by other Pods, so one with another `pod_uid` is another engine."""

    url: str
    pod: str = ""
    pod_uid: str = ""
    # It was given in --prefill-url, or found by a --prefill-discovery.
    is_prefill: bool = False


class Listing(msgspec.Struct, frozen=True):
    """All the engines that a source knows of at one moment."""

    ready: frozenset[Engine] = frozenset()
    # Known, but to get no requests.
    unready: frozenset[Engine] = frozenset()
    # What is amiss with the source, though it has answered.
    problem: str = ""


class Source(Protocol):
    """Anything that says which engines there are."""

    def listings(self) -> AsyncIterator[Listing]:
        """Yield the whole list, at once and after each change. It ends only with a SourceError."""


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def clean_url(url: str) -> str:
    """Return an engine's address in its usual form, or raise a ValueError that says what is wrong."""
    if "@" in url:
        # It would be shown on the bus and in logs.
        raise ValueError("the address holds a password. Remove it, and use --engine-api-key")
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set(' ?#,;"')
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            parts.hostname.encode("idna")
            # Clients are configured with the /v1, so it is often pasted.
            return parts.geturl().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ValueError(f"{url[:200]!r} is not an HTTP address. Write it like http://host:8000")
