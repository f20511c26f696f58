"""Settings for reaching outside engines."""

from typing import Annotated, Literal

import msgspec

from kvroute_protocols.options import option

SeedPolicy = Literal["never", "needed", "always"]


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    engine_api_key: Annotated[str, option("Key that the vLLM or SGLang servers ask for.")] | None = None
    engine_seeds: Annotated[
        SeedPolicy,
        option(
            "Which sampled streams get a seed of ours, so that another engine can repeat them: those that "
            "could not move otherwise, or all, which also saves tool calls but slows a GPU's sampling."
        ),
    ] = "needed"

    def __post_init__(self) -> None:
        key = self.engine_api_key or ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError("engine_api_key has a character that an HTTP header cannot hold.")
