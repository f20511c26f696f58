"""The tokens that an outside engine will make of a request.

The engine is the authority, and is asked. The router's own tokens are used once they have agreed with its
answers for that shape of request, and go on being compared with a sample. Confirmations then holds either
kind to what the engine reports of the prompt that it has served.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Hashable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.blocks import TOKEN_BYTES, pack_tokens
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.prompts.agreement import (
    DIFFERS,
    RENDER_REMEDY,
    SERVED_OTHERWISE,
    TokenizerAgreement,
)
from kvroute_router.pipeline.prompts.asking import UnansweredError, rendered_by_client
from kvroute_router.pipeline.prompts.corrections import Corrections
from kvroute_router.pipeline.prompts.engines import HIDDEN_CHATS, ModelEngines
from kvroute_router.pipeline.prompts.estimate import estimated_tokens
from kvroute_router.pipeline.prompts.images import ImagePrompt
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.prompts.tokenizer import PromptTokenizer
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.token_request import TokenSource
from kvroute_router.text.model import max_chars

MAX_COMPARISONS = 16
_NOT_ASKED = "The engine did not give its tokens in time, or at all. Let the router reach its /tokenize."
_UNREADABLE = "The request has media, or a form whose tokens cannot be known beforehand."
_FORGOTTEN = "It continues a stored response whose turns this router has not seen. Send the whole history."
# With any of these, the engine's cache does not go by the ids of the text alone.
_PROMPT_CHANGERS = {
    *("truncate_prompt_tokens", "prompt_embeds", "input_embeds", "previous_input_messages", "suffix"),
    *("lora_path", "extra_key", "session_params", "kv_transfer_params"),
    *("image_data", "audio_data", "video_data", "features", "content_parts"),
}
_INLINE_BODY_BYTES = 256 * 1024


class EngineTokens:
    """Finds the tokens of forwarded requests, and keeps what is known of each model's engines."""

    def __init__(self, catalog: Catalog, client: EngineClient, executor: Executor | None) -> None:
        # Prompts, by the source of their tokens.
        self.counts: Counter[str] = Counter(dict.fromkeys(get_args(TokenSource), 0))
        self._catalog, self._client, self._executor = catalog, client, executor
        self._engines: dict[ServedModel, ModelEngines] = {}
        self._refreshing: dict[ServedModel, asyncio.Task[None]] = {}
        self._comparisons: set[asyncio.Task[None]] = set()
        self._corrections = Corrections()
        self._is_closed = False

    @property
    def is_settled(self) -> bool:
        """Whether no probe or comparison is running or due."""
        return not (self.probing() or self._comparisons)

    def probing(self) -> set[ServedModel]:
        """Return the models whose engines are being probed, or will be at the next tick."""
        now = asyncio.get_running_loop().time()
        due = (model for model in self._base_models() if self._engines_of(model).is_out_of_date(now))
        return {*due, *self._refreshing}

    def on_tick(self, now: float) -> None:
        self._engines = {model: self._engines_of(model) for model in self._base_models()}
        for model, engines in self._engines.items():
            if model not in self._refreshing and engines.is_out_of_date(now):
                self._refreshing[model] = asyncio.create_task(engines.refresh())
                self._refreshing[model].add_done_callback(partial(self._refreshing.pop, model))

    async def close(self) -> None:
        self._is_closed = True
        tasks = [*self._refreshing.values(), *self._comparisons]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def adapt(self, model: ServedModel, api: Api, body: Body) -> None:
        """Rewrite what the model's engines are known to refuse, before the request's tokens are made."""
        if "tools" in body.fields or "thinking" in body.fields:
            detected = self._base_engines(model).detected
            detected.engine.adapt(api, body, detected.prompt_format)

    async def of(
        self,
        model: ServedModel,
        api: Api,
        body: Body,
        earlier: Sequence[Turn] | None,
        caller: Caller,
        salt: str,
    ) -> PromptTokens:
        """Return a request's tokens or an estimate. It continues the `earlier` turns; None if unknown."""
        # Far more than this would be refused, and meanwhile count as an absurd load.
        context_length, fields = model.card.context_length, body.fields
        max_tokens, size_bytes = 2 * context_length, sum(map(len, fields.values()))
        found: PromptTokens | str = _FORGOTTEN if earlier is None else _UNREADABLE
        prompts, unknown, count = api.plain_prompts(body), frozenset[str](), None
        is_changed = any(map(body.is_set, fields.keys() & _PROMPT_CHANGERS)) or (
            not prompts and "input_ids" in fields
        )
        # No engine is put to tokenizing twice what cannot fit. JSON's escapes may double a text's size.
        if earlier is not None and not is_changed and size_bytes <= 2 * max_chars(context_length):
            # Media, or whatever else we cannot read, the engine may yet manage.
            with suppress(Exception):
                (prompt,) = [tuple(earlier)] if api.converter else prompts
                if isinstance(prompt, list):
                    found = PromptTokens(tokens=pack_tokens(prompt), source="router") if prompt else found
                else:
                    engines = self._base_engines(model)
                    tokenizer = PromptTokenizer(engines, api, body, prompt, caller, salt, self._executor)
                    unknown = tokenizer.unknown
                    found, count = await self._tokenize_and_count(engines, tokenizer)
                    if not isinstance(found, str):
                        found.matching_engines = engines.matching
                        found.new_converter = tokenizer.new_converter if tokenizer.is_chat else None
        if found is _UNREADABLE and api.converter and not is_changed:
            with suppress(Exception):
                found = await self._with_images(model, api, body, earlier or (), caller, salt)
        elif is_changed and not api.converter and (given := rendered_by_client(body)):
            found = PromptTokens(tokens=given.marked(), source="router", has_media=True)
        if isinstance(found, str):
            make = partial(estimated_tokens, fields, max_tokens)
            if size_bytes <= _INLINE_BODY_BYTES:
                tokens = make()
            else:
                tokens = await asyncio.get_running_loop().run_in_executor(self._executor, make)
            found = PromptTokens(tokens=tokens, source="estimate", note=found, is_single=len(prompts) <= 1)
        elif found.agreement is not None and found.agreement.is_doubted:
            found.source, found.note, found.recheck = "estimate", SERVED_OTHERWISE, None
        if api.converter:
            self._correct(found, (model.card.name, api, salt, unknown), count, max_tokens)
        # A field that we do not know may change the prompt, unless the engine's counts have shown otherwise.
        is_read = not unknown or (found.agreement is not None and found.agreement.has_same_count)
        found.is_known = is_read and found.source in ("router", "engine") and not found.has_media
        self.counts[found.source] += 1
        return found

    async def _with_images(
        self, model: ServedModel, api: Api, body: Body, earlier: Sequence[Turn], caller: Caller, salt: str
    ) -> PromptTokens | str:
        """Return the tokens of a conversation that could not be read as text, if images were the reason."""
        engines = self._base_engines(model)

        async def tokenize(text: Body, turns: Sequence[Turn]) -> PromptTokens | str:
            if sum(map(len, text.fields.values())) > 2 * max_chars(model.card.context_length):
                return _UNREADABLE
            tokenizer = PromptTokenizer(engines, api, text, tuple(turns), caller, salt, self._executor)
            return await self._tokenize(engines, tokenizer, engines.agreement_on(tokenizer.shape))

        prompt = ImagePrompt(engines, api, body, earlier, caller, salt)
        return await prompt.tokens(tokenize) if prompt.has_images else _UNREADABLE

    def _correct(self, prompt: PromptTokens, kind: Hashable, count: int | None, max_tokens: int) -> None:
        """Give the prompt the length that the engine has counted for it, or for its earlier turns."""
        ours, corrections = prompt.tokens, self._corrections
        prompt.learn_count = lambda count: corrections.learn(kind, ours, min(count, max_tokens))
        prompt.tokens = prompt.learn_count(count) if count else corrections.apply(kind, ours)
        if prompt.tokens is not ours or (count and count != prompt.num_tokens):
            prompt.note = prompt.note if prompt.source == "estimate" else SERVED_OTHERWISE
            prompt.source, prompt.agreement, prompt.recheck = "estimate", None, None

    def _base_models(self) -> list[ServedModel]:
        return [
            model
            for model in self._catalog.all_groups()
            if model.outside and model.members and not model.is_adapter
        ]

    def _base_engines(self, model: ServedModel) -> ModelEngines:
        return self._engines_of(self._catalog.models_of(model.first_member)[0])

    def _engines_of(self, model: ServedModel) -> ModelEngines:
        if model not in self._engines:
            self._engines[model] = ModelEngines(model, self._client, self._executor)
        return self._engines[model]

    async def _tokenize_and_count(
        self, engines: ModelEngines, tokenizer: PromptTokenizer
    ) -> tuple[PromptTokens | str, int | None]:
        """Return the tokens, and the engine's count where our conversion may have lost something."""
        agreement = engines.agreement_on(tokenizer.shape)
        if not tokenizer.unknown or (agreement.has_same_count and not agreement.is_doubted):
            return await self._tokenize(engines, tokenizer, agreement), None
        return await asyncio.gather(self._tokenize(engines, tokenizer, agreement), tokenizer.true_count())

    async def _tokenize(
        self, engines: ModelEngines, tokenizer: PromptTokenizer, agreement: TokenizerAgreement
    ) -> PromptTokens | str:
        """Return the prompt's tokens, or the reason why they cannot be known."""
        now = asyncio.get_running_loop().time()
        if engines.detected.hides_chats and not engines.renders and tokenizer.is_chat:
            return await _estimate(tokenizer, f"{HIDDEN_CHATS} {RENDER_REMEDY}")
        try:
            if agreement.is_local and (ours := await tokenizer.from_router()):
                if agreement.wants_comparison(now):
                    self._start(agreement, self._compare(tokenizer, ours=ours.tokens))
                ours.agreement, ours.recheck = (
                    agreement,
                    partial(self._recheck, tokenizer, agreement, ours.tokens),
                )
                return ours
            tokens = None if tokenizer.has_asked else await tokenizer.from_engine()
        except UnansweredError:
            tokens = None
        if tokens is not None:
            return await self._as_answered(engines, tokenizer, agreement, tokens)
        unchecked = await _estimate(tokenizer, _NOT_ASKED)
        if isinstance(unchecked, PromptTokens) and not engines.is_detected:
            # Perhaps these engines can never be asked. Then what they serve is all the proof there is.
            unchecked.agreement = agreement
            unchecked.source, unchecked.note = (
                ("router", "") if agreement.is_proved else ("unchecked", _NOT_ASKED)
            )
        return unchecked

    async def _as_answered(
        self, engines: ModelEngines, tokenizer: PromptTokenizer, agreement: TokenizerAgreement, tokens: bytes
    ) -> PromptTokens:
        """Return the tokens that the engine gave, and now and then compare them with the router's."""
        answered, detected = (
            PromptTokens(tokens=tokens, source="engine", agreement=agreement),
            engines.detected,
        )
        # We make no tokens for a prompt beyond the context, which says nothing about the tokenizers.
        is_comparable = len(tokens) // TOKEN_BYTES <= engines.model.card.context_length
        if is_comparable and agreement.wants_comparison(now := asyncio.get_running_loop().time()):
            if detected.text:
                ours = await tokenizer.from_router()
                agreement.on_compared(ours is not None and ours.tokens == tokens, now)
            elif detected.segments:
                # This takes another round trip, which the request does not wait for.
                self._start(agreement, self._compare(tokenizer, theirs=tokens))
        if agreement.has_differed or detected.segments or engines.lacks_tokenizer:
            answered.note = DIFFERS
        return answered

    def _recheck(
        self, tokenizer: PromptTokenizer, agreement: TokenizerAgreement, ours: bytes, is_certain: bool
    ) -> None:
        """Ask the engine in the background whether a mismatch came from our tokens."""

        async def recheck() -> bool | None:
            agrees = await self._compare(tokenizer, ours=ours)
            if agrees is not False:
                agreement.on_mismatch(is_certain=is_certain)
            return agrees

        self._start(agreement, recheck())

    async def _compare(
        self, tokenizer: PromptTokenizer, *, ours: bytes | None = None, theirs: bytes | None = None
    ) -> bool | None:
        with suppress(UnansweredError):
            if theirs := theirs or await tokenizer.from_engine():
                return theirs == (ours or ((made := await tokenizer.from_router()) and made.tokens))
        return None

    def _start(self, agreement: TokenizerAgreement, comparison: Coroutine[Any, Any, bool | None]) -> None:
        """Run a comparison in the background and record its result, unless too many are running."""
        if self._is_closed or len(self._comparisons) >= MAX_COMPARISONS:
            comparison.close()
            return

        def finish(task: asyncio.Task[Any]) -> None:
            self._comparisons.discard(task)
            agreement.on_compared(None if task.cancelled() else task.result(), task.get_loop().time())

        agreement.is_comparing = True
        task: asyncio.Task[Any] = asyncio.create_task(comparison)
        self._comparisons.add(task)
        task.add_done_callback(finish)


async def _estimate(tokenizer: PromptTokenizer, note: str) -> PromptTokens | str:
    """Return our own tokens as an estimate, which match the next turn's if the engine answers then."""
    if (unchecked := await tokenizer.unchecked()) is None:
        return note
    unchecked.source, unchecked.note = "estimate", note
    return unchecked
