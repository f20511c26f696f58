"""Resumes a chat template's loop over the messages near where the conversation's last turn ended it.

What the loop has written up to some message depends on only two things: the variables that its body reads,
as they were when it began, and the messages that it has looked at so far. If both are as in the last turn,
and so is the text before the loop, those passes are skipped and its namespaces are set as they were then.
A template that rewrites earlier turns does so by one of these, and is then rendered whole.
"""

import marshal
import math
from collections.abc import Collection
from operator import is_
from typing import Any, NamedTuple

from jinja2 import Undefined
from jinja2.runtime import LoopContext, Macro
from jinja2.utils import Namespace

from kvroute_protocols.apis.body import Json
from kvroute_router.text.sandbox import SANDBOX, attributes_of

RUN_VARIABLE = "kvroute_message_loop"
# No template can spell these.
BEGIN, STEP, NOTE_INDEX = "begin loop", "step loop", "note index"
# A turn can resume at any of this many of the last turn's final messages.
MAX_CHECKPOINTS = 4
_PURE_FUNCTIONS = {
    id(SANDBOX.globals[name]): name for name in ("dict", "namespace", "raise_exception", "range")
}


class CannotResumeError(Exception):
    """The loop would have had to start from its first message."""


class Checkpoint(NamedTuple):
    """The state of a rendering just before one pass of its loop."""

    # The text before the loop, and the variables that the loop began with.
    head: str
    inputs: bytes
    passes: int
    chars: int
    # How many of the chat's leading messages the passes so far may depend on.
    messages_read: float
    namespaces: bytes


class MessageLoop:
    """Follows one rendering through the hooks that `loop_analysis` has put in its template."""

    def __init__(self, messages: list[Json], earlier: list[Checkpoint] | None, *, must_resume: bool) -> None:
        """Resume from the last of the `earlier` checkpoints that fits. With None, none are taken either.

        The caller has checked that the messages which those have read are the same in this chat.
        """
        # The template's output, from `skipped_chars` on.
        self.pieces: list[str] = []
        self.skipped_chars = 0
        self.checkpoints: list[Checkpoint] = []
        self._messages, self._earlier, self._must_resume = messages, earlier, must_resume
        self._namespaces: list[Json] = []
        # By the id of each variable that is the chat's messages from some one on: the index of that one.
        self._offsets: dict[int, int] = {}
        self._offset = self._skipped_passes = 0
        self._messages_read: float = 0
        self._first_checkpoint = math.inf
        self._head, self._inputs = "", b""

    def begin(
        self, items: Any, variables: Json, only_indexed: Collection[str], macros: Collection[str]
    ) -> Any:
        """Return the items that the loop is to go through, which are fewer if it is resumed."""
        if self._earlier is not None and (offset := self._offset_of(items)) is not None:
            described = [
                self._describe(each, name in only_indexed, macros) for name, each in variables.items()
            ]
            if inputs := _exact_bytes([offset, described]):
                self._offset, self._inputs, self._head = offset, inputs, "".join(self.pieces)
                self._first_checkpoint = len(items) - MAX_CHECKPOINTS
                for checkpoint in reversed(self._earlier):
                    if (checkpoint.inputs, checkpoint.head) == (inputs, self._head):
                        self._restore(checkpoint)
                        return items[checkpoint.passes - 1 :]
        if self._must_resume:
            raise CannotResumeError
        return items

    def step(self, loop: LoopContext) -> bool:
        """Return whether to skip this pass, and take a checkpoint if it is one of the last."""
        if self._skipped_passes:
            # Going through the item before the first real one gives the loop its `previtem`.
            loop.index0, self._skipped_passes = self._skipped_passes - 1, 0
            return True
        if (
            loop.index0 >= self._first_checkpoint
            and loop.index0
            and (state := _exact_bytes(self._namespaces))
        ):
            chars = self.skipped_chars + sum(map(len, self.pieces))
            # The pass before may have looked at this one's message, as `last` and `nextitem` do.
            read = max(self._messages_read, self._offset + loop.index0 + 1)
            self.checkpoints.append(Checkpoint(self._head, self._inputs, loop.index0, chars, read, state))
        return False

    def note_index(self, index: Any, items: Any) -> Any:
        """Note that the template looks at `items[index]`, and return the index."""
        if (offset := self._offsets.get(id(items))) is not None:
            # Which message a negative index picks depends on how many there are.
            read = offset + index + 1 if type(index) is int and index >= 0 else math.inf
            self._messages_read = max(self._messages_read, read)
        return index

    def _restore(self, checkpoint: Checkpoint) -> None:
        for attributes, saved in zip(self._namespaces, marshal.loads(checkpoint.namespaces), strict=True):
            attributes.update(saved)
        self.pieces.clear()
        self.skipped_chars, self._skipped_passes = checkpoint.chars, checkpoint.passes
        self._messages_read = checkpoint.messages_read

    def _offset_of(self, items: Any) -> int | None:
        """Return the index of the message with which this list begins, if it is all of them from there on."""
        messages = self._messages
        if items is messages:
            return 0
        if type(items) is not list or not items or (offset := len(messages) - len(items)) < 0:
            return None
        return offset if all(map(is_, items, messages[offset:])) else None

    def _describe(self, value: Any, is_only_indexed: bool, macros: Collection[str]) -> object:
        """Return plain data that stands for a variable, or an object that `_exact_bytes` will refuse."""
        if isinstance(value, Namespace):
            attributes = attributes_of(value)
            self._namespaces.append(attributes)
            # Two variables may be one namespace.
            return "namespace", attributes, [each is attributes for each in self._namespaces]
        if isinstance(value, Undefined):
            return "undefined"
        if isinstance(value, Macro) and value.name in macros:
            return "macro", value.name
        if id(value) in _PURE_FUNCTIONS:
            return "function", _PURE_FUNCTIONS[id(value)]
        if (offset := self._offset_of(value)) is None:
            return "value", value
        self._offsets[id(value)] = offset
        return ("messages", offset) if is_only_indexed else self


def _exact_bytes(value: Any) -> bytes:
    """Return bytes that differ wherever a template can tell values apart; none if it is not plain data."""
    try:
        # Unlike `==`, this tells 1 from True and heeds the order of keys. Later versions heed identity too.
        return marshal.dumps(value, 2)
    except ValueError:
        return b""


SANDBOX.filters.update({BEGIN: MessageLoop.begin, STEP: MessageLoop.step, NOTE_INDEX: MessageLoop.note_index})
