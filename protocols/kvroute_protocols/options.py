"""How a settings struct describes its fields. Flags, variables and the reference page are made from this.

A field `http_port: Annotated[int, option("...", ge=0)]` gives `--http-port` and `KVROUTE_HTTP_PORT`. A field
whose type is another settings struct is a group, and adds that struct's fields under their own names.
"""

from typing import Annotated, Any

import msgspec

Text = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


def option(
    description: str, *, flag: str | None = None, variable: str | None = None, **limits: Any
) -> msgspec.Meta:
    """`limits` are msgspec's (`ge`, `le`, `min_length`, ...).

    `flag` replaces the one made from the name: several spellings have spaces between them, and a word without
    dashes is a positional argument. Each spelling has its variable, and `variable` names one more.

    msgspec puts no limits on a union, so an optional field is `Annotated[Count | None, option(...)]`, with a
    type that has its own, or else `Annotated[int, option(..., ge=1)] | None`.
    """
    return msgspec.Meta(description=description, extra={"flag": flag, "variable": variable}, **limits)
