"""What the router asks an engine when it joins: the tokens of a few awkward prompts."""

import asyncio
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.pipeline.forward.prompts.asking import Prober
from kvroute_router.pipeline.forward.prompts.dialect import Dialect, Json, template_input, tokenize_body
from kvroute_router.pipeline.forward.prompts.messages import chat_of_messages
from kvroute_router.pipeline.request import paths
from kvroute_router.text.model import TextModel
from kvroute_router.text.segments import SegmentCache
from kvroute_router.text.template import TemplateError

RENDER = "/render"
# Tokenizers differ over white space before digits, runs of digits, contractions and Unicode's normal forms.
AWKWARD = (
    " Rules:\n\n1. Be brief.\r\nx  1\n   42    1234567\tI'LL don't naïve e\u0301 \ufb01 数据 🙂 (x_y).  "
)

_USER, _ASSISTANT = {"role": "user", "content": AWKWARD}, {"role": "assistant", "content": "Yes."}
_PARTS = [{"type": "text", "text": "Read this\n"}, {"type": "text", "text": " and that."}]
_PLAIN_CHAT = {"messages": [_USER]}
_CHAT = {"messages": [{"role": "user", "content": _PARTS}, _ASSISTANT, _USER]}
# For each habit of a Dialect, its values and a request to /v1/messages whose length shows which is right.
_HABITS: dict[str, tuple[tuple[Any, ...], Json]] = {
    "inline_system": (
        (True, False),
        {"system": "Be brief.", "messages": [_USER, {"role": "system", "content": "Be kind."}, _USER]},
    ),
    "old_thinking": (
        ("field", "tags", "dropped"),
        # Templates show thinking only since the user last spoke, so this ends in the middle of a turn.
        {
            "messages": [
                _USER,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Let me see.", "signature": ""},
                        {"type": "tool_use", "id": "call00001", "name": "look", "input": {}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001"}]},
            ]
        },
    ),
    "thinking_switch": (
        ("effort_none", "effort_low", "variables", "nothing"),
        {"messages": [_USER], "thinking": {"type": "disabled"}},
    ),
}


class Fingerprint(msgspec.Struct, frozen=True):
    """Equal for engines that make the same tokens. The ids are None where an engine gives none."""

    engine: str
    plain: bytes | None = None
    plain_chat: bytes | None = None
    chat: bytes | None = None


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    dialect: Dialect
    # The tokenizer that makes the engine's ids of plain text, if we have one.
    text: TextModel | None = None
    # Or else the engine's ids of the messages that we have rendered, so that it is asked only about new ones.
    segments: SegmentCache | None = None
    # Its /tokenize is not what it does with a chat, as when vLLM writes gpt-oss's prompts itself.
    hides_chats: bool = False


async def take_fingerprint(prober: Prober, engine: str) -> tuple[Fingerprint, bool]:
    """And whether its render routes are on. May raise UnansweredError."""
    plain = await prober.tokens(paths.TOKENIZE, {"prompt": AWKWARD})
    plain_chat = await prober.tokens(paths.TOKENIZE, _PLAIN_CHAT)
    chat = await prober.tokens(paths.TOKENIZE, _CHAT)
    renders = engine == "vllm" and await prober.tokens(paths.CHAT + RENDER, _CHAT) is not None
    return Fingerprint(engine, plain, plain_chat, chat), renders


async def study(
    prober: Prober, fingerprint: Fingerprint, text: TextModel | None, executor: Executor | None
) -> Findings:
    """Of each choice that we know engines to make, finds the one that this one does."""
    dialect = Dialect.usual(fingerprint.engine)
    if fingerprint.plain is None:
        return Findings(dialect=dialect)
    agreeing = text and await _agreeing_tokenizer(text, fingerprint, executor)
    segments = SegmentCache(text.tokenizer, text.markup) if text and not agreeing else None
    if agreeing:
        dialect = await _with_right_joining(dialect, agreeing, fingerprint, executor)
    findings = Findings(dialect=dialect, text=agreeing, segments=segments)

    async def length_of(request: Json, tried: Dialect) -> int | None:
        tokens = await prober.tokens(paths.TOKENIZE, tokenize_body(chat_of_messages(request, tried), tried))
        return None if tokens is None else len(tokens) // TOKEN_BYTES

    if (count := await prober.count(paths.COUNT_TOKENS, _PLAIN_CHAT)) is None:
        return findings
    if fingerprint.plain_chat and len(fingerprint.plain_chat) != count * TOKEN_BYTES:
        return replace(findings, hides_chats=not dialect.is_sglang)
    for habit, (values, request) in _HABITS.items():
        if (count := await prober.count(paths.COUNT_TOKENS, request)) is not None:
            # The usual one first, since several may come to the same length.
            for value in dict.fromkeys((getattr(dialect, habit), *values)):
                if await length_of(request, tried := replace(dialect, **{habit: value})) == count:
                    dialect = tried
                    break
    return replace(findings, dialect=dialect)


async def _agreeing_tokenizer(
    text: TextModel, fingerprint: Fingerprint, executor: Executor | None
) -> TextModel | None:
    if await text.encode_text(AWKWARD, executor) == fingerprint.plain:
        return text
    rebuilt = await asyncio.get_running_loop().run_in_executor(executor, text.as_rebuilt)
    return rebuilt if rebuilt and await rebuilt.encode_text(AWKWARD, executor) == fingerprint.plain else None


async def _with_right_joining(
    dialect: Dialect, text: TextModel, fingerprint: Fingerprint, executor: Executor | None
) -> Dialect:
    """A template that gets the parts themselves usually writes them with nothing between, trimmed or not."""
    for separator, trims in ((dialect.part_separator, False), ("", False), ("", True)):
        tried = replace(dialect, part_separator=separator, trims_parts=trims)
        with suppress(TemplateError):
            made = await text.encode_chat(template_input(_CHAT, tried, knows_developer=True), executor)
            if made.tokens == fingerprint.chat:
                return tried
    return dialect
