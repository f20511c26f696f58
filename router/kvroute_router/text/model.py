"""Everything that a router does with one model's text files."""

import asyncio
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.cards import TextFiles
from kvroute_router.text.chat_prompt import ChatPrompt
from kvroute_router.text.chat_turn import NO_TURN, ChatTurn, packed_messages
from kvroute_router.text.detokenizer import ByteLevelDetokenizer, Detokenizer, Pieces, WindowDetokenizer
from kvroute_router.text.heap import trim_heap
from kvroute_router.text.message_loop import CannotResumeError
from kvroute_router.text.segments import CACHE_BYTES, SegmentCache
from kvroute_router.text.template import ChatTemplates, Progress, Rendering
from kvroute_router.text.tokenizer import AddedToken, Tokenizer
from kvroute_router.text.turn_cache import MIN_LENGTH, NO_MATCH, TurnCache, common_length
from kvroute_router.text.windows import (
    LONG_PROMPT_THREADS,
    NO_WINDOWS,
    WINDOW_CHARS,
    PromptTooLongError,
    Windows,
    check_tokens,
    encode_in_windows,
)

# Work beyond these goes to the executor. Each is a few milliseconds' worth.
_INLINE_TOKENIZE_CHARS = 4096
_INLINE_RENDER_CHARS = 256 * 1024
_INLINE_MESSAGES = 128
# A resumed template may still go over all the messages before its loop.
_INLINE_RESUMED_MESSAGES = 2048
_SHORT_CACHE_BYTES = 2 * 2**20
# Prose and code have about four. A text with more than this for each token of the context is not read at all.
_MAX_CHARS_PER_TOKEN = 32
# Rendering holds the GIL while it copies, so beyond this size less is allowed for each token.
_HUGE_CHARS, _HUGE_CHARS_PER_TOKEN = 2**23, 8
# Comparing a longer chat with its last turn would hold the event loop.
_MAX_KEPT_CHARS = 2**22
_REASONING_WORDS = re.compile("think|thought|reason|channel", re.IGNORECASE)


class TextModel:
    """A model's tokenizer and templates. The constructor blocks, and raises if they cannot be loaded."""

    def __init__(self, files: TextFiles, cache_bytes: int = CACHE_BYTES) -> None:
        """Load the files, and give the cache of tokenized segments this much room."""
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
        self.cache_bytes = cache_bytes
        self._segments = SegmentCache(self.tokenizer, markup, cache_bytes)
        # It stands for this tokenizer in the turn cache, which must not keep the tokenizer itself alive.
        self._turn_scope = object()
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
        # Whether an engine may take part of a reply for reasoning, and remove its markers from the text.
        self.may_reason = self.is_harmony or bool(_REASONING_WORDS.search("\n".join([markup, *added])))
        trim_heap()

    async def encode_text(
        self,
        text: str,
        executor: Executor | None,
        *,
        add_special_tokens: bool = True,
        salt: str = "",
        limit: int | None = None,
        turns: TurnCache | None = None,
    ) -> bytes:
        """Return a plain prompt's packed ids. More than `limit` tokens may raise PromptTooLongError.

        The windows that an earlier prompt in `turns` also began with are not tokenized again.
        """
        encode = partial(self.tokenizer.encode, text, add_special_tokens=add_special_tokens)
        if len(text) <= _INLINE_TOKENIZE_CHARS:
            return encode()
        if len(text) <= WINDOW_CHARS:
            return await asyncio.get_running_loop().run_in_executor(executor, encode)
        _check_chars(len(text), limit)
        scope, turns = (self._turn_scope, salt), turns if len(text) <= _MAX_KEPT_CHARS else None
        match = turns.find(scope, text) if turns else NO_MATCH
        known: Windows = (match.value or NO_WINDOWS).up_to(match.length)
        windows = await encode_in_windows(self.tokenizer, text, executor, limit, known)
        if turns:
            turns.keep(scope, text, windows, sys.getsizeof(text) + len(windows.ids), match)
        return self.tokenizer.with_special_tokens(windows.ids) if add_special_tokens else windows.ids

    async def encode_chat(
        self,
        chat: Chat,
        executor: Executor | None,
        *,
        salt: str = "",
        limit: int | None = None,
        turns: TurnCache | None = None,
    ) -> ChatPrompt:
        """Render and tokenize a chat. It may raise TemplateError, or PromptTooLongError beyond `limit`.

        What the conversation's last turn also began with is not worked on again, if `turns` has that turn.
        """
        chars, scope = _text_chars(chat), (self._turn_scope, salt, chat.keeps_roles, chat.tools is None)
        # A lone question is seldom continued, and its segments are cached if it is.
        is_kept = turns and self._segments.cut_chars and len(chat.messages) > 2 and chars <= _MAX_KEPT_CHARS
        packed = packed_messages(chat.messages) if is_kept else b""
        match = turns.find(scope, packed) if turns else NO_MATCH
        last: ChatTurn = match.value or NO_TURN
        earlier = last.progress_for(match.length) if len(packed) >= MIN_LENGTH else None
        skipped, text, progress = await self._render(chat, chars, earlier, executor, limit)
        _check_chars(skipped + len(text), limit)

        same_chars = skipped + common_length(last.prompt.text_from(skipped), text)
        prompt = last.prompt.up_to(same_chars - self._segments.cut_chars)
        if (start := prompt.num_chars) < skipped:
            rest = last.prompt.text_from(start)[: skipped - start] + text
        else:
            rest = text[start - skipped :]
        cache = self._short_segments if start + len(rest) <= _INLINE_TOKENIZE_CHARS else self._segments
        prompt.extend(rest, *await self._encode_segments(cache, rest, salt, executor, limit))
        if turns and earlier is not None:
            turn = ChatTurn.of(chat.messages, packed, prompt, progress)
            turns.keep(scope, packed, turn, len(packed) + prompt.size_bytes + progress.size_bytes, match)
        return prompt

    async def _encode_segments(
        self, cache: SegmentCache, text: str, salt: str, executor: Executor | None, limit: int | None
    ) -> tuple[list[str], list[bytes]]:
        """Return the text's segments, and their ids."""
        run, threads = asyncio.get_running_loop().run_in_executor, executor or LONG_PROMPT_THREADS
        if is_long := len(text) > _INLINE_RENDER_CHARS:
            segments = await run(threads, cache.split, text, limit)
            found = await run(threads, cache.find, segments, salt)
        else:
            found = cache.find(segments := cache.split(text), salt)
        new_chars = sum([len(segment) for segment, ids in zip(segments, found, strict=True) if not ids])
        if new_chars > WINDOW_CHARS:
            return segments, await self._encode_in_turns(segments, salt, executor, limit)
        if new_chars > _INLINE_TOKENIZE_CHARS or len(segments) > 4 * _INLINE_MESSAGES:
            return segments, await run(threads if is_long else executor, cache.encode, segments, salt, found)
        return segments, cache.encode(segments, salt, found)

    async def render(self, chat: Chat, executor: Executor | None) -> str:
        """Apply the chat template, in a thread if the chat is large."""
        return (await self._render(chat, _text_chars(chat), None, executor, None)).text

    async def _render(
        self,
        chat: Chat,
        chars: int,
        earlier: Progress | None,
        executor: Executor | None,
        limit: int | None,
    ) -> Rendering:
        """Apply the template to a chat whose texts have this many `chars`, resuming it if possible."""
        render = partial(self.templates.render_turn, chat, earlier)
        if earlier and earlier.checkpoints and len(chat.messages) <= _INLINE_RESUMED_MESSAGES:
            new = replace(chat, messages=chat.messages[earlier.checkpoints[0].passes :])
            if _is_quick(new, _text_chars(new)):
                with suppress(CannotResumeError):
                    return render(must_resume=True)
        if _is_quick(chat, chars):
            return render()
        if chars > _INLINE_RENDER_CHARS or _is_bulky(chat):
            _check_chars(chars, limit)
            executor = executor or LONG_PROMPT_THREADS
        return await asyncio.get_running_loop().run_in_executor(executor, render)

    def as_rebuilt(self) -> "TextModel | None":
        """Load the tokenizer as transformers may rebuild it, or return None if it would not. This blocks."""
        return TextModel(self._rebuilt_files, self.cache_bytes) if self._rebuilt_files else None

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
        """Return each segment's tokens, made in batches so that other prompts get turns in between."""
        run, cache = asyncio.get_running_loop().run_in_executor, self._segments
        encoded: list[bytes] = []
        size_bytes = 0
        for batch in _batches(segments):
            check_tokens(size_bytes, limit)
            if len(batch[0]) <= WINDOW_CHARS:
                found = await run(executor or LONG_PROMPT_THREADS, cache.encode, batch, salt)
            elif not any(found := await run(executor or LONG_PROMPT_THREADS, cache.find, batch, salt)):
                left = None if limit is None else limit - size_bytes // TOKEN_BYTES
                ids = (await encode_in_windows(self.tokenizer, batch[0], executor, left)).ids
                found = [await run(executor or LONG_PROMPT_THREADS, cache.keep, batch[0], salt, ids)]
            encoded += found
            size_bytes += sum(map(len, found))
        return encoded


def _text_chars(chat: Chat) -> int:
    return sum(map(len, map(itemgetter("content"), chat.messages)))


def _is_quick(chat: Chat, chars: int) -> bool:
    """Return whether a chat with this much text is small enough to render on the event loop."""
    num_items = len(chat.messages) + len(chat.tools or ())
    return num_items <= _INLINE_MESSAGES and chars <= _INLINE_RENDER_CHARS and not _is_bulky(chat)


def _is_bulky(chat: Chat) -> bool:
    return len(msgspec.json.encode(chat.beside_texts())) > _INLINE_RENDER_CHARS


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
