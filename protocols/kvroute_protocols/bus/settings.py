"""Which bus to join."""

from typing import Annotated

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.options import option

DEFAULT_NAMESPACE = "default"


class BusSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that say which NATS servers and namespace to join."""

    nats: (
        Annotated[
            str,
            option(
                "NATS server, or several with commas between: nats://[user:password@|token@]host:port. "
                "tls:// insists on TLS.",
                min_length=1,
            ),
        ]
        | None
    ) = None
    namespace: Annotated[
        str, option("Routers see the workers of their own namespace only.", min_length=1, max_length=128)
    ] = DEFAULT_NAMESPACE
    nats_creds: (
        Annotated[str, option("NATS credentials file: a JWT and its seed, or an nkey seed alone.")] | None
    ) = None
    nats_tls_ca: (
        Annotated[str, option("PEM file of the authority that signed NATS's certificate.")] | None
    ) = None
    nats_tls_cert: Annotated[str, option("PEM client certificate for NATS.")] | None = None
    nats_tls_key: Annotated[str, option("PEM key of that certificate, if in a file of its own.")] | None = (
        None
    )
    nats_tls_first: Annotated[
        bool,
        option("Start TLS before NATS's greeting: for `handshake_first`, or a TLS proxy in front of NATS."),
    ] = False

    def require_nats(self) -> None:
        if self.nats is None:
            raise UserError(
                "Separate routers and workers meet on NATS, but --nats is missing. Give it, as in "
                "--nats nats://127.0.0.1:4222, or use `kvroute serve`, which needs no NATS."
            )
