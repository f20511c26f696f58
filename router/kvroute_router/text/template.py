"""A model's Jinja chat templates."""

from bisect import bisect_left
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

import jinja2

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_router.text.call_arguments import DecodedCalls, decode_calls
from kvroute_router.text.loop_analysis import make_resumable
from kvroute_router.text.message_loop import RUN_VARIABLE, CannotResumeError, Checkpoint, MessageLoop
from kvroute_router.text.sandbox import SANDBOX


class TemplateError(Exception):
    """The model has no usable chat template, or it refused this conversation."""


class Progress(NamedTuple):
    """What the rendering of a chat leaves for that of the conversation's next turn."""

    checkpoints: list[Checkpoint]
    calls: list[DecodedCalls]

    def within(self, num_messages: int) -> "Progress":
        """Return what still holds for a chat that begins with this many of the same messages."""
        checkpoints = [each for each in self.checkpoints if each.messages_read <= num_messages]
        return Progress(checkpoints, self.calls[: bisect_left(self.calls, num_messages, key=itemgetter(0))])

    @property
    def size_bytes(self) -> int:
        states = sum(len(each.namespaces) for each in self.checkpoints)
        shared = sum(4 * len(each.head) + len(each.inputs) for each in self.checkpoints[:1])
        return states + shared + sum(each.total_bytes for each in self.calls[-1:])


class Rendering(NamedTuple):
    """A chat's prompt, but for its first `skipped_chars`, which are those of the conversation's last turn."""

    skipped_chars: int
    text: str
    progress: Progress


class ChatTemplates:
    """A model's compiled templates: its default one, and perhaps one for chats with tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.source = "\n".join(sources.values())
        self._special_tokens = special_tokens
        self.knows_developer = "'developer'" in self.source or '"developer"' in self.source
        self._compiled: dict[str, jinja2.Template] = {}
        # A broken template must not take plain completions down with it.
        self._problem = "This model has no chat template. Use /v1/completions, or give the worker one."
        for name, source in sources.items():
            try:
                make_resumable(tree := SANDBOX.parse(source))
                self._compiled[name] = SANDBOX.from_string(tree)
            except jinja2.TemplateSyntaxError as error:
                self._problem = (
                    f"This model's chat template is broken at line {error.lineno}: {error.message}"
                )

    def render(self, chat: Chat) -> str:
        """Return the chat's prompt, or raise TemplateError."""
        return self.render_turn(chat, None).text

    def render_turn(self, chat: Chat, earlier: Progress | None, *, must_resume: bool = False) -> Rendering:
        """Render a chat with the help of its last turn's progress. With None, it takes no checkpoints.

        This may raise TemplateError, or with `must_resume` CannotResumeError.
        """
        name = "tool_use" if chat.tools is not None and "tool_use" in self._compiled else "default"
        if name not in self._compiled:
            raise TemplateError(self._problem)
        if self.knows_developer or chat.keeps_roles:
            messages = list(chat.messages)
        else:
            messages = [{**m, "role": "system"} if m.get("role") == "developer" else m for m in chat.messages]
        try:
            for each in (calls := decode_calls(messages, earlier.calls if earlier else [])):
                messages[each.position] = each.message
            loop = MessageLoop(messages, earlier.checkpoints if earlier else None, must_resume=must_resume)
            variables = {**self._special_tokens, "documents": None, **chat.variables, RUN_VARIABLE: loop}
            for piece in self._compiled[name].generate(
                variables,
                messages=messages,
                tools=chat.tools,
                add_generation_prompt=chat.add_generation_prompt,
            ):
                loop.pieces.append(piece)
            return Rendering(loop.skipped_chars, "".join(loop.pieces), Progress(loop.checkpoints, calls))
        except CannotResumeError:
            raise
        # A template is a program, and odd messages can make it fail in any way.
        except Exception as error:
            raise TemplateError(f"The model's chat template refused the request: {error!s:.300}") from error
