"""Which router to ask."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Text, option

DEFAULT_URL = "http://127.0.0.1:8000"


class ClientSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that `status` and `doctor` share."""

    url: Annotated[str, option(f"A router's address; {DEFAULT_URL} if not given.", flag="URL")] | None = None
    api_key: Annotated[
        Text | None, option("An admin key, if it has keys. The variable keeps it out of `ps`.")
    ] = None
    json: Annotated[bool, option("Print JSON, one object to a line.")] = False
