"""Everything that a router does with one model's text files."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.cards import TextFiles
from kvroute_router.text.detokenizer import ByteLevelDetokenizer, Detokenizer, Pieces, WindowDetokenizer
from kvroute_router.text.heap import trim_heap
from kvroute_router.text.segments import SegmentCache
from kvroute_router.text.template import ChatTemplates
from kvroute_router.text.tokenizer import AddedToken, Tokenizer
from kvroute_router.text.windows import (
    LONG_PROMPT_THREADS,
    WINDOW_CHARS,
    PromptTooLongError,
    check_tokens,
    encode_in_windows,
)

# Work beyond these goes to the executor. Each is a few milliseconds' worth.
_INLINE_TOKENIZE_CHARS = 4096
_INLINE_RENDER_CHARS = 256 * 1024
_INLINE_MESSAGES = 128
_SHORT_CACHE_BYTES = 2 * 2**20
# Prose and code have about four. A text with more than this for each token of the context is not read at all.
_MAX_CHARS_PER_TOKEN = 32
# Rendering holds the GIL while it copies, so beyond this size less is allowed for each token.
_HUGE_CHARS, _HUGE_CHARS_PER_TOKEN = 2**23, 8
# A longer text is not kept for as long as its request runs.
_KEPT_CHARS = 2**20


class ChatPrompt(msgspec.Struct):
    """A rendered conversation, and its packed ids."""

    tokens: bytes
    text: str
    # For each message, how many tokens lead up to the end of its text. Tokenizes nothing.
    message_ends: Callable[[int], list[int]]


def _message_ends(
    chat: Chat, text: str, segments: list[str], segment_tokens: list[bytes], after_token: int = 0
) -> list[int]:
    """Return the token at which each message ends, or 0 for one that ends at or before `after_token`.

    The search runs backwards and stops there, so it seldom reads more than a conversation's new turn. An end
    is exact where the template closes a message with an added token, and in proportion otherwise.
    """
    char_ends = list(accumulate(map(len, segments)))
    byte_ends = list(accumulate(map(len, segment_tokens)))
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
        at = bisect_left(char_ends, position)
        share_left = (char_ends[at] - position) / len(segments[at])
        end = round((byte_ends[at] - share_left * len(segment_tokens[at])) / TOKEN_BYTES)
        if end <= after_token:
            break
        ends[index:first_done], first_done = [end] * (first_done - index), index
    return ends


def _last_call_name(message: dict[str, Any]) -> str:
    match message.get("tool_calls"):
        case [*_, {"function": {"name": str(name)}}]:
            return name
    return ""


class TextModel:
    """A model's tokenizer and templates. The constructor blocks, and raises if they cannot be loaded."""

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
        # These have no text in a reply.
        self.special_ids = frozenset(self._special.values())
        # Whether its replies are in Harmony, the format of gpt-oss.
        added = {token.content for token in self.tokenizer.added_tokens.values()}
        self.is_harmony = added >= {"<|channel|>", "<|message|>"}
        trim_heap()

    async def encode_text(
        self,
        text: str,
        executor: Executor | None,
        *,
        add_special_tokens: bool = True,
        limit: int | None = None,
    ) -> bytes:
        """Return a plain prompt's packed ids. More than `limit` tokens may raise PromptTooLongError."""
        encode = partial(self.tokenizer.encode, text, add_special_tokens=add_special_tokens)
        if len(text) <= _INLINE_TOKENIZE_CHARS:
            return encode()
        if len(text) <= WINDOW_CHARS:
            return await asyncio.get_running_loop().run_in_executor(executor, encode)
        _check_chars(len(text), limit)
        ids = await encode_in_windows(self.tokenizer, text, executor, limit)
        return self.tokenizer.with_special_tokens(ids) if add_special_tokens else ids

    async def encode_chat(
        self, chat: Chat, executor: Executor | None, *, salt: str = "", limit: int | None = None
    ) -> ChatPrompt:
        """Render and tokenize a chat. It may raise TemplateError, or PromptTooLongError beyond `limit`."""
        run, threads = asyncio.get_running_loop().run_in_executor, executor or LONG_PROMPT_THREADS
        text = await self.render(chat, executor, limit)
        cache = self._short_segments if len(text) <= _INLINE_TOKENIZE_CHARS else self._segments
        if is_long := len(text) > _INLINE_RENDER_CHARS:
            _check_chars(len(text), limit)
            segments = await run(threads, cache.split, text, limit)
            new_chars = await run(threads, cache.uncached_chars, segments, salt)
        else:
            segments = cache.split(text)
            new_chars = cache.uncached_chars(segments, salt) if cache is self._segments else 0
        if new_chars > WINDOW_CHARS:
            encoded = await self._encode_in_turns(segments, salt, executor, limit)
        elif is_long or new_chars > _INLINE_TOKENIZE_CHARS or len(segments) > 4 * _INLINE_MESSAGES:
            encoded = await run(threads if is_long else executor, cache.encode, segments, salt)
        else:
            encoded = cache.encode(segments, salt)
        ends: Callable[[int], list[int]] = partial(_message_ends, chat, text, segments, encoded)
        if len(text) > _KEPT_CHARS:
            all_ends = await run(threads, ends, 0)
            return ChatPrompt(b"".join(encoded), text, lambda _: all_ends)
        return ChatPrompt(b"".join(encoded), text, ends)

    async def render(self, chat: Chat, executor: Executor | None, limit: int | None = None) -> str:
        """Apply the chat template, in a thread if the chat is large."""
        chars = sum([len(message["content"]) for message in chat.messages])
        if chars > _INLINE_RENDER_CHARS or (
            not chat.is_plain() and len(msgspec.json.encode(chat)) > _INLINE_RENDER_CHARS
        ):
            _check_chars(chars, limit)
            executor = executor or LONG_PROMPT_THREADS
        elif len(chat.messages) + len(chat.tools or ()) <= _INLINE_MESSAGES:
            return self.templates.render(chat)
        return await asyncio.get_running_loop().run_in_executor(executor, self.templates.render, chat)

    def as_rebuilt(self) -> "TextModel | None":
        """Load the tokenizer as transformers may rebuild it, or return None if it would not. This blocks."""
        return TextModel(self._rebuilt_files) if self._rebuilt_files else None

    def detokenizer(self, context: Sequence[int] = (), shown: Collection[str] = ()) -> Detokenizer:
        """Return a decoder for text that follows `context`. It hides special tokens not in `shown`."""
        hidden = self.special_ids
        if shown_ids := [self._special[token] for token in shown if token in self._special]:
            hidden = hidden.difference(shown_ids)
        if self.tokenizer.is_byte_level:
            return ByteLevelDetokenizer(self.pieces, hidden)
        return WindowDetokenizer(self.tokenizer, hidden, context)

    async def _encode_in_turns(
        self, segments: list[str], salt: str, executor: Executor | None, limit: int | None
    ) -> list[bytes]:
        run, cache = asyncio.get_running_loop().run_in_executor, self._segments
        encoded: list[bytes] = []
        size_bytes = 0
        for batch in _batches(segments):
            check_tokens(size_bytes, limit)
            if len(batch[0]) <= WINDOW_CHARS:
                found = await run(executor or LONG_PROMPT_THREADS, cache.encode, batch, salt)
            elif ids := cache.find(key := (salt, batch[0])):
                found = [ids]
            else:
                left = None if limit is None else limit - size_bytes // TOKEN_BYTES
                found = [cache.keep(key, await encode_in_windows(self.tokenizer, batch[0], executor, left))]
            encoded += found
            size_bytes += sum(map(len, found))
        return encoded


def _batches(segments: list[str]) -> Iterator[list[str]]:
    """Group the segments so that each group fits a window, or is one segment that does not."""
    batch: list[str] = []
    chars = 0
    for segment in segments:
        if batch and chars + len(segment) > WINDOW_CHARS:
            yield batch
            batch, chars = [], 0
        batch.append(segment)
        chars += len(segment)
    yield batch


def max_chars(limit: int) -> int:
    """Return the length of the longest text that may fit in `limit` tokens."""
    huge_chars = max(_HUGE_CHARS, _HUGE_CHARS_PER_TOKEN * limit)
    return max(_INLINE_RENDER_CHARS, min(_MAX_CHARS_PER_TOKEN * limit, huge_chars))


def _check_chars(chars: int, limit: int | None) -> None:
    if limit is not None and chars > max_chars(limit):
        raise PromptTooLongError(
            f"the prompt has {chars:,} characters, over the limit of {max_chars(limit):,}"
        )


def _rebuilt_parts(config: dict[str, Any]) -> bytes | None:
    """Return the entries of tokenizer.json that transformers replaces for GPT-2's class of tokenizer."""
    if config.get("tokenizer_class") not in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        return None
    options = {
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return msgspec.json.encode({"normalizer": None, "pre_tokenizer": {"type": "ByteLevel", **options}})


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return `bos_token` and its like, which are saved as strings or as objects."""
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
