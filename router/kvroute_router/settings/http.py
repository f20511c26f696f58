"""Settings of the HTTP server."""

from typing import Annotated

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.options import option


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True):
    http_host: Annotated[str, option("Address to listen on.", min_length=1)] = "127.0.0.1"
    http_port: Annotated[int, option("Port to listen on; 0 takes a free one.", ge=0, le=65535)] = 8000
    tls_cert_path: Annotated[str, option("PEM certificate chain. With its key, serves HTTPS.")] | None = None
    tls_key_path: Annotated[str, option("PEM private key of the certificate.")] | None = None
    http_body_limit_mb: Annotated[int, option("Largest request body, in MiB.", ge=1, le=1024)] = 45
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
