"""A model's Jinja chat templates."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import msgspec

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_router.text.loop_analysis import make_resumable
from kvroute_router.text.message_loop import RUN_VARIABLE, CannotResumeError, Checkpoint, MessageLoop
from kvroute_router.text.sandbox import SANDBOX

# JSON inside a string escapes the limits on a request body, so a chat's arguments have their own.
_MAX_ARGUMENT_STRUCTURE = 500_000


class TemplateError(Exception):
    """The model has no usable chat template, or it refused this conversation."""


class Rendering(NamedTuple):
    """A chat's prompt, but for its first `skipped_chars`, which are those of the conversation's last turn."""

    skipped_chars: int
    text: str
    checkpoints: list[Checkpoint]


def _with_parsed_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Decode each call's arguments, as templates expect. As in vLLM, any that are no object become `{}`."""
    structure_left = _MAX_ARGUMENT_STRUCTURE

    def parse(call: Any) -> Any:
        nonlocal structure_left
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        if isinstance(arguments := function.get("arguments"), str):
            structure_left -= sum(map(arguments.count, "[{,"))
            if structure_left < 0:
                return call
            with suppress(RecursionError, msgspec.DecodeError):
                arguments = msgspec.json.decode(arguments)
        return {
            **call,
            "function": {**function, "arguments": arguments if isinstance(arguments, dict) else {}},
        }

    return [
        {**m, "tool_calls": list(map(parse, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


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

    def render_turn(
        self, chat: Chat, earlier: list[Checkpoint] | None, *, must_resume: bool = False
    ) -> Rendering:
        """Render a chat from one of its last turn's checkpoints if possible, and take new ones unless None.

        This may raise TemplateError, or with `must_resume` CannotResumeError.
        """
        name = "tool_use" if chat.tools is not None and "tool_use" in self._compiled else "default"
        if name not in self._compiled:
            raise TemplateError(self._problem)
        messages = chat.messages
        if not (self.knows_developer or chat.keeps_roles):
            messages = [{**m, "role": "system"} if m.get("role") == "developer" else m for m in messages]
        try:
            loop = MessageLoop(messages := _with_parsed_arguments(messages), earlier, must_resume=must_resume)
            variables = {**self._special_tokens, "documents": None, **chat.variables, RUN_VARIABLE: loop}
            for piece in self._compiled[name].generate(
                variables,
                messages=messages,
                tools=chat.tools,
                add_generation_prompt=chat.add_generation_prompt,
            ):
                loop.pieces.append(piece)
            return Rendering(loop.skipped_chars, "".join(loop.pieces), loop.checkpoints)
        except CannotResumeError:
            raise
        # A template is a program, and odd messages can make it fail in any way.
        except Exception as error:
            raise TemplateError(f"The model's chat template refused the request: {error!s:.300}") from error
