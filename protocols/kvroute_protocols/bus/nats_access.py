"""Where NATS is, and how to be let in."""

import random
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import ParseResult, unquote, urlsplit

from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError

_JWT = re.compile(r"BEGIN NATS USER JWT-+\s+(\S+)")
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")


class Access:
    """Refuses bad settings when it is built."""

    def __init__(self, settings: BusSettings) -> None:
        self.urls = [_check_url(url.strip()) for url in (settings.nats or "").split(",")]
        self._settings = settings
        self._tls = _load_tls(settings)
        # The servers that the cluster last named, and the one of `urls` that led to them.
        self._discovered: list[str] = []
        self._origin = self.urls[0]
        try:
            self._credentials()
        except OSError as error:
            raise UserError(f"Cannot use --nats-creds: {error}.") from None

    def learn(self, url: str, servers: list[ParseResult]) -> None:
        self._origin = url if url in self.urls else self._origin
        known = {urlsplit(public(each)).netloc for each in self.urls}
        self._discovered = [server.geturl() for server in servers if server.netloc not in known]

    def shuffled(self, last: str | None) -> list[str]:
        return sorted(self.urls + self._discovered, key=lambda url: (url == last, random.random()))

    def options(self, url: str) -> dict[str, Any]:
        """Return nats-py's options. It reads neither an escaped password nor a credentials file with CRLF."""
        origin = urlsplit(url if url in self.urls else self._origin)
        options = {"servers": public(url), "tls": self._tls, **self._credentials()}
        options["tls_handshake_first"] = self._settings.nats_tls_first
        if _IP_ADDRESS.fullmatch(urlsplit(url).hostname or ""):
            # A cluster names its servers by address, and their certificates seldom do.
            options["tls_hostname"] = origin.hostname
        if origin.password is not None:
            options |= {"user": unquote(origin.username or ""), "password": unquote(origin.password)}
        elif origin.username:
            options["token"] = unquote(origin.username)
        return options

    def _credentials(self) -> dict[str, Any]:
        """The file is read each time, as it may be renewed."""
        if (path := self._settings.nats_creds) is None:
            return {}
        text = Path(path).read_text(errors="replace")
        if not (seed := _SEED.search(text)):
            raise OSError(f"{path!r} does not hold a user's nkey seed")
        jwt = _JWT.search(text)
        return {"nkeys_seed_str": seed[0], "user_jwt_cb": jwt and jwt[1].encode}


def public(url: str) -> str:
    """Return a server's address without any password or token."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


def _check_url(url: str) -> str:
    url = url if "://" in url else f"nats://{url}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0:
            return parts.geturl()
    raise UserError(f"{public(url)!r} is not a NATS address. Write it like --nats nats://127.0.0.1:4222.")


def _load_tls(settings: BusSettings) -> ssl.SSLContext | None:
    """Return the TLS context that the --nats-tls flags describe, or None if none is given."""
    if settings.nats_tls_key is not None and settings.nats_tls_cert is None:
        raise UserError("--nats-tls-key needs its certificate. Add --nats-tls-cert.")
    if settings.nats_tls_ca is None and settings.nats_tls_cert is None:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.nats_tls_ca)
        if settings.nats_tls_cert is not None:
            context.load_cert_chain(settings.nats_tls_cert, settings.nats_tls_key)
    except OSError as error:
        raise UserError(
            f"Cannot load the TLS files for NATS ({error}). Check the --nats-tls flags."
        ) from error
    return context
