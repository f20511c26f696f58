"""A rendered chat and its token ids, kept in a form that the conversation's next turn can go on from."""

import sys
from array import array
from bisect import bisect_right
from itertools import accumulate


class ChatPrompt:
    """A text that was tokenized segment by segment. Do not change one that has been extended."""

    def __init__(self) -> None:
        self.tokens = b""
        # The text, in a part for each turn that added to it, so that no turn copies what came before.
        self._parts: list[str] = []
        self._part_starts = array("Q")
        # The offsets at which segments begin and end, in characters and in bytes of `tokens`.
        self._char_ends, self._byte_ends = array("Q", [0]), array("Q", [0])
        self._known_tokens: bytes | memoryview = b""

    @property
    def num_chars(self) -> int:
        return self._char_ends[-1]

    @property
    def size_bytes(self) -> int:
        offsets_bytes = 2 * self._char_ends.itemsize * len(self._char_ends)
        return len(self.tokens) + sum(map(sys.getsizeof, self._parts)) + offsets_bytes

    @property
    def text(self) -> str:
        return self.text_from(0)

    def text_from(self, start: int) -> str:
        """Return the text from this offset on. A negative one counts from its end."""
        start = max(0, start + self.num_chars) if start < 0 else start
        if (at := bisect_right(self._part_starts, start) - 1) < 0:
            return ""
        return "".join([self._parts[at][start - self._part_starts[at] :], *self._parts[at + 1 :]])

    def up_to(self, num_chars: int) -> "ChatPrompt":
        """Return the start of another prompt, to be extended: the segments that end by this offset."""
        start = ChatPrompt()
        # The last segment ends with the text, and not at a cut.
        if (count := min(bisect_right(self._char_ends, num_chars), len(self._char_ends) - 1)) > 1:
            start._char_ends, start._byte_ends = self._char_ends[:count], self._byte_ends[:count]
            start._known_tokens = memoryview(self.tokens)[: start._byte_ends[-1]]
            at = bisect_right(self._part_starts, start.num_chars - 1) - 1
            start._parts = [*self._parts[:at], self._parts[at][: start.num_chars - self._part_starts[at]]]
            start._part_starts = self._part_starts[: at + 1]
        return start

    def extend(self, text: str, segments: list[str], segment_tokens: list[bytes]) -> None:
        """Add the rest of the text, which has these segments. This is done once."""
        self.tokens, self._known_tokens = b"".join([self._known_tokens, *segment_tokens]), b""
        self._parts.append(text)
        self._part_starts.append(self.num_chars)
        self._char_ends.extend(accumulate(map(len, segments), initial=self._char_ends.pop()))
        self._byte_ends.extend(accumulate(map(len, segment_tokens), initial=self._byte_ends.pop()))
