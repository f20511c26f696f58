"""A rendered chat's token ids, and where its segments end in the text and among the ids."""

from array import array
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.blocks import TOKEN_BYTES


class EncodedText:
    """The packed ids of a text that was tokenized segment by segment."""

    def __init__(self) -> None:
        self.tokens = b""
        # The offsets at which segments begin and end, in characters and in bytes of `tokens`.
        self._char_ends, self._byte_ends = array("Q", [0]), array("Q", [0])
        self._known: bytes | memoryview = b""

    @property
    def num_chars(self) -> int:
        return self._char_ends[-1]

    @property
    def size_bytes(self) -> int:
        return len(self.tokens) + 2 * self._char_ends.itemsize * len(self._char_ends)

    def up_to(self, num_chars: int) -> "EncodedText":
        """Return the start of another text, to be extended: the segments that end at a cut by this offset."""
        # The last segment ends with the text, and not at a cut.
        count = max(1, min(bisect_right(self._char_ends, num_chars), len(self._char_ends) - 1))
        start = EncodedText()
        start._char_ends, start._byte_ends = self._char_ends[:count], self._byte_ends[:count]
        start._known = memoryview(self.tokens)[: start._byte_ends[-1]]
        return start

    def extend(self, segments: list[str], segment_tokens: list[bytes]) -> None:
        """Add the rest of the text, once."""
        self.tokens, self._known = b"".join([self._known, *segment_tokens]), b""
        self._char_ends.extend(accumulate(map(len, segments), initial=self._char_ends.pop()))
        self._byte_ends.extend(accumulate(map(len, segment_tokens), initial=self._byte_ends.pop()))

    def message_ends(self, chat: Chat, text: str, after_token: int = 0) -> list[int]:
        """Return the token at which each message ends, or 0 for one that ends at or before `after_token`.

        The search runs backwards and stops there, so it seldom reads more than a conversation's new turn. An
        end is exact where the template closes a message with an added token, and in proportion otherwise.
        """
        ends, limit = [0] * len(chat.messages), len(text)
        # The messages from this one on have their ends. One that is not found ends with the one before it.
        first_done = len(ends)
        # Searching all the rest for every message that a template rewrites would be quadratic.
        misses_left = 32
        for index in reversed(range(len(ends))):
            content = chat.messages[index]["content"].strip()
            # Templates may drop a message's start (its reasoning), or have only its tool calls to show.
            # A long needle would make `rfind` quadratic.
            needle = content[-32:] or _last_call_name(chat.messages[index])[-32:]
            start = 0 if misses_left > 0 else max(0, limit - len(content) - 256)
            if not needle or (found := text.rfind(needle, start, limit)) < 0:
                misses_left -= bool(needle)
                continue
            position = found + len(needle)
            limit = position - len(content) if content and text.endswith(content, 0, position) else found
            if (end := self._token_at(position)) <= after_token:
                break
            ends[index:first_done], first_done = [end] * (first_done - index), index
        return ends

    def _token_at(self, position: int) -> int:
        """Return how many tokens lead up to this offset in the text, which is not 0."""
        chars, sizes = self._char_ends, self._byte_ends
        at = bisect_left(chars, position)
        share_left = (chars[at] - position) / (chars[at] - chars[at - 1])
        return round((sizes[at] - share_left * (sizes[at] - sizes[at - 1])) / TOKEN_BYTES)


def _last_call_name(message: dict[str, Any]) -> str:
    match message.get("tool_calls"):
        case [*_, {"function": {"name": str(name)}}]:
            return name
    return ""
