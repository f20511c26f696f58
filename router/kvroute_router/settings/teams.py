"""Settings of a fleet that several teams share."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Text, option


class TeamSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for aliases and for the record of usage. Each key's limits are in the file of keys."""

    model_aliases: Annotated[
        Text | None,
        option(
            "TOML file of names and patterns that lead to one served model, or to several by weight; "
            "read again when it changes."
        ),
    ] = None
    usage_log: Annotated[
        Text | None,
        option("Append a JSON line with each generation's tenant, model and token counts to this file."),
    ] = None
