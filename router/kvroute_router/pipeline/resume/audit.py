"""Checks that what an engine's parsers make of a resumed reply accounts for every token that it generated.

A parser takes the point of resuming for the start of a reply. It may then trim the text, swallow it as a
tool call, or put it on the wrong side of the reasoning's end. We do not know which parser an engine runs, so
its deltas are compared with the text of its token ids.
"""

import re
from collections.abc import Sequence

from kvroute_protocols.apis.delta import Delta
from kvroute_router.pipeline.resume.restart import DivergedError
from kvroute_router.text.model import TextModel

# Stands for a special token, which has no text in a reply. It is one of Unicode's noncharacters.
_SPECIAL = "\ufdd0"
# Engines differ in how many of these they write for bytes that are no character.
_REPLACEMENT = "\ufffd"
# What a parser may take out between the reasoning and the answer, such as "</think>\n\n".
_MARKUP = re.compile(rf"(?:\s*(?:{_SPECIAL}|<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^▷\s]+▷))+\s*")
# What a call begins with in any format: a marker, a tag, a list or an object.
_CALL_START = re.compile(rf"\s*[{_SPECIAL}<\[\]{{]")
_CLOSING_TAGS = re.compile(r"(?:</[^<>\s]+>\s*)+$")
_CLOSING_TAGS_CHARS = 200


def repeats_markup(answer: str, prompt_end: str) -> bool:
    """Return whether an answer opens with the markup that ends its prompt, as if a parser has added it."""
    markup = _MARKUP.match(answer)
    return markup is not None and prompt_end.rstrip().endswith(markup[0].split()[0])


class TokenAudit:
    """Matches one resumed attempt's deltas against its tokens. Its methods raise DivergedError."""

    def __init__(self, text: TextModel, context: Sequence[int], answer: str, *, has_tools: bool) -> None:
        """`context` has the tokens just before the point of resuming, and `answer` the text so far."""
        self._step, self._special_ids = text.detokenizer(context).step, text.special_ids
        self._is_in_reasoning = not answer
        self._has_tools = has_tools
        # The answer from before the point of resuming, and then each piece since.
        self._answer = [answer]
        self._is_at_start = True
        self._has_calls = False
        # The text of the tokens that no delta has accounted for yet.
        self._rest = ""

    def add_tokens(self, ids: Sequence[int]) -> None:
        pieces = (_SPECIAL if token in self._special_ids else self._step(token) for token in ids)
        self._rest += "".join(pieces).replace(_REPLACEMENT, "")

    def account_for(self, delta: Delta) -> None:
        """Take the delta's content off the tokens that have been added."""
        if delta.reasoning:
            if not self._is_in_reasoning:
                raise DivergedError("The engine took part of the answer for reasoning.")
            self._take(delta.reasoning)
        if delta.text and not self._has_calls:
            if self._is_in_reasoning:
                self._end_reasoning(delta.text)
            self._take(delta.text)
            self._answer.append(delta.text)
        for call in delta.calls:
            # Some parsers see a call only at the start of a reply, where the client's would have had text.
            if self._is_at_start and not self._is_in_reasoning:
                raise DivergedError("The engine saw a tool call where the reply was taken up.")
            if not (self._has_calls or _CALL_START.match(self._rest)):
                raise DivergedError("The engine left out what came before a tool call.")
            if call.name and call.name not in self._rest:
                raise DivergedError("The engine gave a tool call that its tokens do not have.")
            self._has_calls = True

    def check_whole(self, finish: str, stops: Sequence[str]) -> None:
        """Check that nothing is left but what ends a reply. A call accounts for all that follows it."""
        if self._has_calls:
            return
        rest = self._rest.replace(_SPECIAL, "")
        is_stopped = any(rest.startswith(stop) for stop in stops)
        if self._is_in_reasoning and (markup := _MARKUP.match(self._rest)):
            rest = self._rest[markup.end() :].replace(_SPECIAL, "")
            # An end token alone shows no end of the reasoning, which the parser may have missed.
            self._is_in_reasoning = markup[0].strip() == _SPECIAL
        if rest and not is_stopped:
            raise DivergedError("The engine made tokens that its reply does not have.")
        if self._is_in_reasoning and finish == "stop" and not is_stopped:
            raise DivergedError("The engine missed the end of the reasoning.")
        if self._has_tools and self._ends_an_earlier_element():
            raise DivergedError("The engine may have missed a tool call that had begun.")

    def _ends_an_earlier_element(self) -> bool:
        """Return whether the answer ends by closing a tag that was opened before the point of resuming.

        Some parsers pass a call's markup on as text, and then the next one cannot know that it is in a call.
        """
        answer = "".join(self._answer)
        ending = _CLOSING_TAGS.search(answer[-_CLOSING_TAGS_CHARS:])
        names = re.findall(r"</(.*?)>", ending[0]) if ending else []
        return any(0 <= answer.rfind(f"<{name}") < len(self._answer[0]) for name in names)

    def _end_reasoning(self, answer: str) -> None:
        markup = _MARKUP.match(self._rest)
        # The answer itself may begin with white space or a tag.
        starts = range(len(markup[0]), 0, -1) if markup else ()
        start = next((at for at in starts if self._rest.startswith(answer.replace(_REPLACEMENT, ""), at)), 0)
        if not _MARKUP.fullmatch(self._rest, 0, start):
            raise DivergedError("The engine mistook where the reasoning ends.")
        self._rest, self._is_in_reasoning = self._rest[start:], False

    def _take(self, text: str) -> None:
        wanted = text.replace(_REPLACEMENT, "")
        while not self._rest.startswith(wanted):
            if _SPECIAL not in self._rest[: len(wanted)]:
                raise DivergedError("The engine's text is not that of its tokens.")
            self._rest = self._rest.replace(_SPECIAL, "", 1)
        self._rest = self._rest[len(wanted) :]
        self._is_at_start &= text.isspace()
