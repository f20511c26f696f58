"""Settings for reaching outside engines."""

import re
from typing import Annotated, Literal

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.options import option

SeedPolicy = Literal["never", "needed", "always"]
_DOMAIN = re.compile(r"\*|[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*", re.ASCII)


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for requests that are forwarded."""

    engine_api_key: Annotated[str, option("Key that the vLLM or SGLang servers ask for.")] | None = None
    allow_unauthenticated: Annotated[
        bool,
        option("With --engine-api-key and no --api-keys, serve other hosts too, which then need no key."),
    ] = False
    allowed_media_domains: Annotated[
        tuple[str, ...],
        option(
            "Host from which engines may fetch a request's media; * is any. Repeatable. Without it, the "
            "media of a key that is not an admin's must be inline."
        ),
    ] = ()
    engine_seeds: Annotated[
        SeedPolicy,
        option(
            "Which sampled streams get a seed of ours, so that another engine can repeat them: those that "
            "could not move otherwise, or all, which also saves tool calls. On a GPU, one seed slows "
            "a whole batch."
        ),
    ] = "never"

    def __post_init__(self) -> None:
        key = self.engine_api_key or ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError("engine_api_key has a character that an HTTP header cannot hold.")
        for domain in self.allowed_media_domains:
            if not _DOMAIN.fullmatch(domain):
                raise UserError(
                    f"--allowed-media-domains takes * or one host, such as img.example, not {domain!r}."
                )
