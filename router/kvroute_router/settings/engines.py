"""Settings for reaching outside engines."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import option


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    engine_api_key: Annotated[str, option("Key that the vLLM or SGLang servers ask for.")] | None = None

    def __post_init__(self) -> None:
        key = self.engine_api_key or ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError("engine_api_key has a character that an HTTP header cannot hold.")
