"""Settings of the HTTP server."""

import re
from typing import Annotated

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.options import option

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+/?", re.IGNORECASE | re.ASCII)
_ROOT_PATH = re.compile(r"(/[\w~@:+-][\w.~@:+-]*)*/?", re.ASCII)


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Where the router listens, and what it accepts."""

    http_host: Annotated[str, option("Address to listen on.", min_length=1)] = "127.0.0.1"
    http_port: Annotated[int, option("Port to listen on; 0 takes a free one.", ge=0, le=65535)] = 8000
    tls_cert_path: Annotated[str, option("PEM certificate chain. With its key, serves HTTPS.")] | None = None
    tls_key_path: Annotated[str, option("PEM private key of the certificate.")] | None = None
    http_body_limit_mb: Annotated[int, option("Largest request body, in MiB.", ge=1, le=1024)] = 64
    http_header_limit_kb: Annotated[
        int, option("Most that a request's address and headers may take, in KiB.", ge=1, le=1024)
    ] = 32
    http_max_connections: Annotated[
        int, option("Most connections of each process; fewer if its limit of open files is low.", ge=1)
    ] = 16384
    request_memory_mb: Annotated[
        Annotated[int, msgspec.Meta(ge=16)] | None,
        option(
            "Memory for the bodies of all open requests, in MiB; --processes share it. By default half of "
            "what the container or the machine has, up to 4096. Caches of turns may take half as much."
        ),
    ] = None
    cors_origin: Annotated[
        tuple[str, ...],
        option(
            "Let pages from this origin, such as https://app.example, call the API; * is any. Repeatable."
        ),
    ] = ()
    root_path: Annotated[
        str, option("Path prefix under which a proxy publishes the router, such as /llm.")
    ] = ""
    api_keys: Annotated[str, option("TOML file of API keys; read again when it changes.")] | None = None
    share_cache_between_tenants: Annotated[
        bool, option("Let tenants hit each other's cached prompts, which reveals what others have sent.")
    ] = False
    template_file: Annotated[
        str | None,
        option("JSON file with the model, temperature and max_completion_tokens of chats that omit them."),
    ] = None

    def __post_init__(self) -> None:
        if (self.tls_cert_path is None) != (self.tls_key_path is None):
            raise UserError("HTTPS needs both --tls-cert-path and --tls-key-path. Give both, or neither.")
        for origin in self.cors_origin:
            if not _ORIGIN.fullmatch(origin):
                raise UserError(
                    f"--cors-origin takes * or an origin such as https://app.example, not {origin!r}."
                )
        if not _ROOT_PATH.fullmatch(self.root_path):
            raise UserError(f"--root-path takes a plain path such as /llm, not {self.root_path!r}.")
