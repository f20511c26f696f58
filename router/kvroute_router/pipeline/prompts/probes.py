"""Finds out how an engine makes prompts, from the tokens that it gives for a few awkward ones."""

import asyncio
from concurrent.futures import Executor
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from kvroute_protocols.apis.prompt_format import PromptFormat
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.engines.base import Engine
from kvroute_protocols.engines.format_probes import (
    ADAPTIVE_THINKING,
    AWKWARD_TEXT,
    CHAT_WITH_PARTS,
    FORMAT_PROBES,
    PLAIN_CHAT,
    count_query,
    render_query,
    tokenize_query,
)
from kvroute_router.pipeline.prompts.asking import ProbeClient
from kvroute_router.text.model import TextModel
from kvroute_router.text.segments import SegmentCache
from kvroute_router.text.template import TemplateError


class Fingerprint(msgspec.Struct, frozen=True):
    """Equal for engines that make the same tokens. The ids are None where an engine gives none."""

    engine: Engine
    plain: bytes | None = None
    plain_chat: bytes | None = None
    chat: bytes | None = None


class DetectedFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What the probes have shown of how a model's engines make prompts."""

    engine: Engine
    prompt_format: PromptFormat
    # The tokenizer that makes the engine's ids of plain text, if we have one.
    text: TextModel | None = None
    # Or else the engine's ids of the messages that we have rendered, so that it is asked only about new ones.
    segments: SegmentCache | None = None
    # Its /tokenize is not what it does with a chat, as when vLLM writes gpt-oss's prompts itself.
    hides_chats: bool = False


async def take_fingerprint(client: ProbeClient, engine: Engine) -> tuple[Fingerprint, bool]:
    """Return an engine's fingerprint, and whether its render routes are on. May raise UnansweredError."""
    plain = await client.tokens(engine.text_query({"prompt": AWKWARD_TEXT}))
    plain_chat = await client.tokens(engine.chat_query(PLAIN_CHAT))
    chat = await client.tokens(engine.chat_query(CHAT_WITH_PARTS))
    renders = (query := render_query(engine)) is not None and await client.tokens(query) is not None
    return Fingerprint(engine, plain, plain_chat, chat), renders


async def detect_format(
    client: ProbeClient, fingerprint: Fingerprint, text: TextModel | None, executor: Executor | None
) -> DetectedFormat:
    """Find which way this engine goes at each choice that we know engines to make."""
    engine, found = fingerprint.engine, fingerprint.engine.prompt_format
    if fingerprint.plain is None:
        return DetectedFormat(engine=engine, prompt_format=found)
    agreeing = text and await _agreeing_tokenizer(text, fingerprint, executor)
    segments = SegmentCache(text.tokenizer, text.markup, text.cache_bytes) if text and not agreeing else None
    if agreeing:
        found = await _with_right_joining(found, agreeing, fingerprint, executor)
    detected = DetectedFormat(engine=engine, prompt_format=found, text=agreeing, segments=segments)
    if (count := await client.count(count_query(PLAIN_CHAT))) is None:
        return detected
    if fingerprint.plain_chat and len(fingerprint.plain_chat) != count * TOKEN_BYTES:
        return replace(detected, hides_chats=engine.may_hide_chats)
    if await client.count(count_query(ADAPTIVE_THINKING)) is None:
        found = replace(found, takes_adaptive_thinking=False)
    for name, (values, request) in FORMAT_PROBES.items():
        if (count := await client.count(count_query(request))) is not None:
            # The usual value is tried first, since several may come to the same length.
            for value in dict.fromkeys((getattr(found, name), *values)):
                tried = replace(found, **{name: value})
                if (
                    len(await client.tokens(tokenize_query(engine, request, tried)) or b"")
                    == count * TOKEN_BYTES
                ):
                    found = tried
                    break
    return replace(detected, prompt_format=found)


async def _agreeing_tokenizer(
    text: TextModel, fingerprint: Fingerprint, executor: Executor | None
) -> TextModel | None:
    if await text.encode_text(AWKWARD_TEXT, executor) == fingerprint.plain:
        return text
    rebuilt = await asyncio.get_running_loop().run_in_executor(executor, text.as_rebuilt)
    agrees = rebuilt and await rebuilt.encode_text(AWKWARD_TEXT, executor) == fingerprint.plain
    return rebuilt if agrees else None


async def _with_right_joining(
    usual: PromptFormat, text: TextModel, fingerprint: Fingerprint, executor: Executor | None
) -> PromptFormat:
    """Return the format that joins a message's parts as the engine does, or else the usual one."""
    # A template that gets the parts themselves usually writes them with nothing between, trimmed or not.
    for separator, trims in ((usual.part_separator, False), ("", False), ("", True)):
        tried = replace(usual, part_separator=separator, trims_parts=trims)
        with suppress(TemplateError):
            if (
                await text.encode_chat(tried.template_input(CHAT_WITH_PARTS), executor)
            ).tokens == fingerprint.chat:
                return tried
    return usual
