"""Where NATS is, and how to be let in."""

import base64
import re
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError

# Each follows its line of dashes in a credentials file.
_CREDENTIALS = re.compile(r"BEGIN NATS USER JWT-+\s+(\S+).*BEGIN USER NKEY SEED-+\s+(S\w+)", re.DOTALL)


class Access:
    """Refuses bad settings when it is built."""

    def __init__(self, settings: BusSettings) -> None:
        self.urls = [_check_url(url.strip()) for url in (settings.nats or "").split(",")]
        self._credentials_path = settings.nats_creds
        self._own_tls = _load_tls(settings)
        try:
            self.login(self.urls[0], "")
        except OSError as error:
            raise UserError(f"Cannot use --nats-creds: {error}.") from None

    def insists_on_tls(self, url: str) -> bool:
        return self._own_tls is not None or url.startswith("tls:")

    def tls_context(self) -> ssl.SSLContext:
        return self._own_tls or ssl.create_default_context()

    def login(self, url: str, nonce: str) -> dict[str, str]:
        """The fields of CONNECT that say who this is. The file is read each time, as it may be renewed."""
        address, fields = urlsplit(url), {}
        if address.password is not None:
            fields = {"user": unquote(address.username or ""), "pass": unquote(address.password)}
        elif address.username:
            fields = {"auth_token": unquote(address.username)}
        if self._credentials_path is None:
            return fields
        import nkeys  # type: ignore[import-untyped]

        if found := _CREDENTIALS.search(Path(self._credentials_path).read_text(errors="replace")):
            with suppress(nkeys.NkeysError, ValueError):
                signature = nkeys.from_seed(bytearray(found[2].encode())).sign(nonce.encode())
                return {**fields, "jwt": found[1], "sig": base64.b64encode(signature).decode()}
        raise OSError(f"{self._credentials_path!r} does not hold a user's JWT and seed")


def public(url: str) -> str:
    """Without any password or token."""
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
