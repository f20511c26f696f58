"""Everything that a router does with one model's text files."""

import asyncio
from bisect import bisect_left
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.cards import TextFiles
from kvroute_router.text.detokenizer import ByteLevelDetokenizer, Detokenizer, Pieces, WindowDetokenizer
from kvroute_router.text.heap import trim_heap
from kvroute_router.text.segments import SegmentCache
from kvroute_router.text.template import Chat, ChatTemplates
from kvroute_router.text.tokenizer import AddedToken, Tokenizer

# Work beyond these goes to the executor. Each is a few milliseconds' worth.
_INLINE_TOKENIZE_CHARS = 4096
_INLINE_RENDER_CHARS = 256 * 1024
_INLINE_MESSAGES = 128
_SHORT_CACHE_BYTES = 2 * 2**20
# Cutting a text short changes only the last few of its tokens; this many is ample.
_CUT_SLACK_TOKENS = 1024
_FIRST_PROBE_CHARS = 256 * 1024


class PromptTooLongError(Exception):
    """The start of the text alone has more tokens than the limit, so the rest was not read."""


class ChatPrompt(msgspec.Struct):
    """A rendered conversation. `tokens` is packed; `segment_tokens` are the ids of each of `segments`."""

    tokens: bytes
    chat: Chat
    text: str
    segments: list[str]
    segment_tokens: list[bytes]

    def message_ends(self) -> list[int]:
        """For each message, how many tokens lead up to the end of its text. Tokenizes nothing.

        Exact where the template closes a message with an added token, and in proportion otherwise.
        """
        char_ends = list(accumulate(map(len, self.segments)))
        byte_ends = list(accumulate(map(len, self.segment_tokens)))
        ends, position = [], 0
        # Searching all the rest for every message that a template rewrites would be quadratic.
        misses_left = 32
        for message in self.chat.messages:
            content = message["content"].strip()
            # Templates may drop a message's start (its reasoning), or have only its tool calls to show.
            for needle in (content, content[-32:], _last_call_name(message)):
                limit = None if misses_left > 0 else position + len(content) + 256
                if needle and (found := _find(self.text, needle, position, limit)) >= 0:
                    position = found + len(needle)
                    break
                misses_left -= bool(needle)
            if not position:
                ends.append(0)
                continue
            at = bisect_left(char_ends, position)
            share_left = (char_ends[at] - position) / len(self.segments[at])
            ends.append(round((byte_ends[at] - share_left * len(self.segment_tokens[at])) / TOKEN_BYTES))
        return ends


def _find(text: str, needle: str, start: int, end: int | None) -> int:
    """As `str.find`, which would first study all of a long needle."""
    at = text.find(needle[:32], start, end)
    return at if at < 0 or text.startswith(needle, at, end) else text.find(needle, at, end)


def _last_call_name(message: dict[str, Any]) -> str:
    match message.get("tool_calls"):
        case [*_, {"function": {"name": str(name)}}]:
            return name
    return ""


class TextModel:
    """The constructor blocks, and raises if the tokenizer cannot be loaded."""

    def __init__(self, files: TextFiles) -> None:
        config = msgspec.json.decode(files.tokenizer_config_json.decode("utf-8-sig"), type=dict[str, Any])
        configured = msgspec.convert(
            config.get("added_tokens_decoder") or {}, dict[int, AddedToken], str_keys=True
        )
        self.tokenizer = Tokenizer(files.tokenizer_json, configured, files.rebuilt_parts_json or b"{}")
        parts = _rebuilt_parts(config)
        self._rebuilt_files = replace(files, rebuilt_parts_json=parts) if parts else None
        named = _named_tokens(config)
        self.templates = ChatTemplates(files.chat_templates or _configured_templates(config), named)
        self.pieces = Pieces(self.tokenizer)
        self.markup = markup = "\n".join([self.templates.source, *named.values()])
        self._segments = SegmentCache(self.tokenizer, markup)
        # Apart, so that one-off questions, which are cheap to tokenize again, push out no conversation.
        self._short_segments = SegmentCache(self.tokenizer, markup, _SHORT_CACHE_BYTES)
        self._special = {
            token.content: token_id
            for token_id, token in self.tokenizer.added_tokens.items()
            if token.special or token.content == named.get("eos_token")
        }
        self._hidden = frozenset(self._special.values())
        trim_heap()

    async def encode_text(
        self,
        text: str,
        executor: Executor | None,
        *,
        add_special_tokens: bool = True,
        limit: int | None = None,
    ) -> bytes:
        """A plain prompt's packed ids. Far more than `limit` tokens may raise PromptTooLongError."""

        def encode() -> bytes:
            self._refuse_if_far_too_long(text, limit)
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

        if len(text) <= _INLINE_TOKENIZE_CHARS:
            return encode()
        return await asyncio.get_running_loop().run_in_executor(executor, encode)

    async def encode_chat(
        self, chat: Chat, executor: Executor | None, *, salt: str = "", limit: int | None = None
    ) -> ChatPrompt:
        """As `encode_text`, through the chat template, which may raise TemplateError."""
        off_loop = partial(asyncio.get_running_loop().run_in_executor, executor)
        text = await self.render(chat, executor)
        if len(text) > _INLINE_RENDER_CHARS:
            await off_loop(self._refuse_if_far_too_long, text, limit)
            segments = await off_loop(self._segments.split, text)
            encoded = await off_loop(self._segments.encode, segments, salt)
        elif len(text) <= _INLINE_TOKENIZE_CHARS:
            segments = self._short_segments.split(text)
            encoded = self._short_segments.encode(segments, salt)
        else:
            segments = self._segments.split(text)
            if (
                len(segments) <= 4 * _INLINE_MESSAGES
                and self._segments.uncached_chars(segments, salt) <= _INLINE_TOKENIZE_CHARS
            ):
                encoded = self._segments.encode(segments, salt)
            else:
                encoded = await off_loop(self._segments.encode, segments, salt)
        return ChatPrompt(b"".join(encoded), chat, text, segments, encoded)

    async def render(self, chat: Chat, executor: Executor | None) -> str:
        if (
            len(chat.messages) + len(chat.tools or ()) > _INLINE_MESSAGES
            or sum([len(message["content"]) for message in chat.messages]) > _INLINE_RENDER_CHARS
            or (not chat.is_plain() and len(msgspec.json.encode(chat)) > _INLINE_RENDER_CHARS)
        ):
            return await asyncio.get_running_loop().run_in_executor(executor, self.templates.render, chat)
        return self.templates.render(chat)

    def as_rebuilt(self) -> "TextModel | None":
        """As transformers may load it, where we know of a difference. It blocks, and it is only a guess."""
        return TextModel(self._rebuilt_files) if self._rebuilt_files else None

    def detokenizer(self, context: Sequence[int] = (), shown: Collection[str] = ()) -> Detokenizer:
        """For text that continues `context`. Special tokens are left out, except those in `shown`."""
        hidden = self._hidden
        if shown_ids := [self._special[token] for token in shown if token in self._special]:
            hidden = hidden.difference(shown_ids)
        if self.tokenizer.is_byte_level:
            return ByteLevelDetokenizer(self.pieces, hidden)
        return WindowDetokenizer(self.tokenizer, hidden, context)

    def _refuse_if_far_too_long(self, text: str, limit: int | None) -> None:
        """Tokenizing the largest body allowed would take a minute and gigabytes, only to refuse it."""
        if limit is None:
            return
        probe_chars = max(_FIRST_PROBE_CHARS, 8 * limit)
        while 2 * probe_chars <= len(text):
            if len(self.tokenizer.encode(text[:probe_chars])) // TOKEN_BYTES > limit + _CUT_SLACK_TOKENS:
                raise PromptTooLongError
            probe_chars *= 2


def _rebuilt_parts(config: dict[str, Any]) -> bytes | None:
    """For this class transformers splits text in GPT-2's way, whatever tokenizer.json says."""
    if config.get("tokenizer_class") not in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        return None
    options = {
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return msgspec.json.encode({"normalizer": None, "pre_tokenizer": {"type": "ByteLevel", **options}})


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which are saved as strings or as objects."""
    extra = config.get("extra_special_tokens")
    named = {}
    for name, value in {**config, **(extra if isinstance(extra, dict) else {})}.items():
        content = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(content, str):
            named[name] = content
    return named


def _configured_templates(config: dict[str, Any]) -> dict[str, str]:
    templates = config.get("chat_template") or []
    if isinstance(templates, str):
        return {"default": templates}
    return {entry["name"]: entry["template"] for entry in templates}
