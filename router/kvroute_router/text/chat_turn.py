"""What is kept of a chat's turn, and how the next turn finds it."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_router.text.chat_prompt import ChatPrompt
from kvroute_router.text.message_loop import MAX_CHECKPOINTS
from kvroute_router.text.template import Progress

_pack = msgspec.msgpack.Encoder().encode
# MessagePack gives an array's length in one byte below the first of these, and in three below the second.
_SHORT_ARRAY, _MAX_MESSAGES = 2**4, 2**16


class ChatTurn(NamedTuple):
    """A chat's prompt, and the points from which its template can be resumed."""

    prompt: ChatPrompt
    progress: Progress
    num_messages: int
    # Where each of the last few messages ends in the chat's `packed_messages`.
    last_ends: list[int]

    @classmethod
    def of(cls, messages: list[Json], packed: bytes, prompt: ChatPrompt, progress: Progress) -> "ChatTurn":
        """Describe the turn with these messages, whose `packed_messages` are given too."""
        sizes = [len(_pack(each)) for each in messages[1 - MAX_CHECKPOINTS :]]
        return cls(prompt, progress, len(messages), list(accumulate(sizes, initial=len(packed) - sum(sizes))))

    def progress_for(self, common_bytes: int) -> Progress:
        """Return what holds for a chat whose packed messages have this long a prefix of these."""
        num_ends = bisect_right(self.last_ends, common_bytes)
        return self.progress.within(num_ends and self.num_messages - (len(self.last_ends) - num_ends))


NO_TURN = ChatTurn(ChatPrompt(), Progress([], []), 0, [])


def packed_messages(messages: list[Json]) -> bytes:
    """Return bytes that begin alike for two chats just as far as their messages do; none if they cannot."""
    try:
        packed = _pack(messages) if len(messages) < _MAX_MESSAGES else b""
    except OverflowError:
        return b""
    return packed[1 if len(messages) < _SHORT_ARRAY else 3 :]
