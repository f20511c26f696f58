"""One request of a trace, with the fields of Mooncake's format. Other formats are read into it."""

import re
from typing import Annotated, Any

import msgspec

from kvroute_router.observe.recorder import MAX_TOKENS

MAX_MS = 1e15
Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_MS)]
NO_TIMESTAMP = -1.0
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,80}")


class Entry(msgspec.Struct, kw_only=True, gc=False):
    """One request's time, lengths and prefix blocks."""

    timestamp: Milliseconds = NO_TIMESTAMP
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: tuple[int | str, ...] | None = None
    # These two come from AIPerf's traces.
    session_id: int | str | None = None
    delay: Milliseconds | None = None
    # These two come from Bailian's traces.
    chat_id: Any = None
    parent_chat_id: Any = None
    # These come from our recordings. Other traces may use the names for anything, so check `is_recorded`.
    kvroute_trace: int | None = None
    block_size: Any = None
    key_id: Any = None
    outcome: Any = None
    first_token_ms: Any = None
    ended_ms: Any = None

    def __post_init__(self) -> None:
        if self.hash_ids and str in map(type, self.hash_ids):
            self.hash_ids = tuple(
                int(id_) if _WHOLE_NUMBER.fullmatch(str(id_)) else id_ for id_ in self.hash_ids
            )

    @property
    def is_recorded(self) -> bool:
        return self.kvroute_trace is not None


# An entry and the number of its line.
Numbered = tuple[int, Entry]
