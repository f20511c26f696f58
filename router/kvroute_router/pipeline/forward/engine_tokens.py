"""The tokens that an outside engine will make of a request.

The engine is the authority, and is asked. The router's own tokens are used once they have agreed with its
answers for that shape of request, and go on being compared with a sample. confirmations.py then holds either
kind to what the engine reports of the prompt that it has served.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import msgspec

from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.pipeline.forward.client import EngineClient
from kvroute_router.pipeline.forward.prompts.asking import UnansweredError
from kvroute_router.pipeline.forward.prompts.engines import HIDDEN_CHATS, ModelEngines
from kvroute_router.pipeline.forward.prompts.question import Question, ready_ids
from kvroute_router.pipeline.forward.prompts.responses import Turn
from kvroute_router.pipeline.forward.prompts.trust import (
    DIFFERS,
    RENDER_REMEDY,
    SERVED_OTHERWISE,
    PromptTokens,
    Trust,
)
from kvroute_router.pipeline.forward.stand_in import stand_in_tokens
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.token_request import TokenSource
from kvroute_router.text.model import max_chars

Fields = dict[str, msgspec.Raw]

MAX_COMPARISONS = 16
_NOT_ASKED = "The engine did not give its tokens in time, or at all. Let the router reach its /tokenize."
_UNREADABLE = "The request has media, or a form whose tokens cannot be known beforehand."
_FORGOTTEN = "It continues a stored response whose turns this router has not seen. Send the whole history."
# With any of these, the engine's cache does not go by the ids of the text alone.
_PROMPT_CHANGERS = {
    *("truncate_prompt_tokens", "prompt_embeds", "input_embeds", "previous_input_messages", "suffix"),
    *("lora_path", "extra_key", "session_params", "kv_transfer_params"),
    *("image_data", "audio_data", "video_data"),
}
_UNSET = (msgspec.Raw(b"null"), msgspec.Raw(b"false"))
_INLINE_BODY_BYTES = 256 * 1024


class EngineTokens:
    def __init__(self, catalog: Catalog, client: EngineClient, executor: Executor | None) -> None:
        # Prompts, by the source of their tokens.
        self.counts: Counter[str] = Counter(dict.fromkeys(get_args(TokenSource), 0))
        self._catalog, self._client, self._executor = catalog, client, executor
        self._engines: dict[ServedModel, ModelEngines] = {}
        self._refreshing: dict[ServedModel, asyncio.Task[None]] = {}
        self._comparisons: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def is_settled(self) -> bool:
        """Whether no question of the router's own is open or due."""
        return not (self.probing() or self._comparisons)

    def probing(self) -> set[ServedModel]:
        """The models whose engines are being probed, or will be at the next tick."""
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

    async def of(
        self,
        model: ServedModel,
        path: str,
        fields: Fields,
        earlier: Sequence[Turn] | None,
        caller: Caller,
        salt: str,
    ) -> PromptTokens:
        """Never fails. `earlier` are the turns of the stored response that it continues; None if unknown."""
        # Far more than this would be refused, and meanwhile count as an absurd load.
        max_tokens, size_bytes = 2 * model.card.context_length, sum(map(len, fields.values()))
        found: PromptTokens | str = _FORGOTTEN if earlier is None else _UNREADABLE
        is_changed = any(fields[name] not in _UNSET for name in fields.keys() & _PROMPT_CHANGERS)
        # No engine is put to tokenizing twice what cannot fit. JSON's escapes may double a text's size.
        if earlier is not None and not is_changed and size_bytes <= 2 * max_chars(model.card.context_length):
            # Media, or whatever else we cannot read, the engine may yet manage.
            with suppress(Exception):
                if tokens := ready_ids(path, fields):
                    found = PromptTokens(tokens=tokens, source="router")
                else:
                    engines = self._engines_of(self._catalog.models_of(next(iter(model.members.values())))[0])
                    question = Question(engines, path, fields, earlier, caller, salt, self._executor)
                    found = await self._tokenize(engines, question)
                    if not isinstance(found, str):
                        found.witnesses = engines.alike
        if isinstance(found, str):
            make = partial(stand_in_tokens, fields, max_tokens)
            if size_bytes <= _INLINE_BODY_BYTES:
                tokens = make()
            else:
                tokens = await asyncio.get_running_loop().run_in_executor(self._executor, make)
            found = PromptTokens(tokens=tokens, source="estimate", note=found)
        elif found.trust is not None and found.trust.is_doubted:
            found.source, found.note, found.recheck = "estimate", SERVED_OTHERWISE, None
        self.counts[found.source] += 1
        return found

    def _base_models(self) -> list[ServedModel]:
        return [
            model
            for model in self._catalog.all_groups()
            if model.outside and model.members and model.name == model.card.name
        ]

    def _engines_of(self, model: ServedModel) -> ModelEngines:
        if model not in self._engines:
            self._engines[model] = ModelEngines(model, self._client, self._executor)
        return self._engines[model]

    async def _tokenize(self, engines: ModelEngines, question: Question) -> PromptTokens | str:
        """Or else why it cannot be done."""
        trust, now = engines.trust_in(question.shape), asyncio.get_running_loop().time()
        if engines.findings.hides_chats and not engines.renders and question.path != paths.COMPLETIONS:
            return await _estimate(question, f"{HIDDEN_CHATS} {RENDER_REMEDY}")
        try:
            if trust.is_local and (ours := await question.ours()):
                if trust.wants_comparison(now):
                    self._start(trust, self._compare(question, ours=ours.tokens))
                ours.trust, ours.recheck = trust, partial(self._recheck, question, trust, ours.tokens)
                return ours
            tokens = None if question.has_asked else await question.theirs()
        except UnansweredError:
            tokens = None
        if tokens is not None:
            return await self._as_answered(engines, question, trust, tokens)
        unchecked = await _estimate(question, _NOT_ASKED)
        if isinstance(unchecked, PromptTokens) and not engines.is_studied:
            # Perhaps these engines can never be asked. Then what they serve is all the proof there is.
            unchecked.trust = trust
            unchecked.source, unchecked.note = (
                ("router", "") if trust.is_proved else ("unchecked", _NOT_ASKED)
            )
        return unchecked

    async def _as_answered(
        self, engines: ModelEngines, question: Question, trust: Trust, tokens: bytes
    ) -> PromptTokens:
        answered, findings = PromptTokens(tokens=tokens, source="engine", trust=trust), engines.findings
        if trust.wants_comparison(now := asyncio.get_running_loop().time()):
            if findings.text:
                ours = await question.ours()
                trust.on_compared(agrees := ours is not None and ours.tokens == tokens, now)
                answered.message_ends = ours.message_ends if ours and agrees else None
            elif findings.segments:
                # This takes another round trip, which the request does not wait for.
                self._start(trust, self._compare(question, theirs=tokens))
        if trust.has_differed or findings.segments or engines.lacks_tokenizer:
            answered.note = DIFFERS
        return answered

    def _recheck(self, question: Question, trust: Trust, ours: bytes, is_certain: bool) -> None:
        async def recheck() -> bool | None:
            agrees = await self._compare(question, ours=ours)
            if agrees is not False:
                trust.on_served_otherwise(is_certain=is_certain)
            return agrees

        self._start(trust, recheck())

    async def _compare(
        self, question: Question, *, ours: bytes | None = None, theirs: bytes | None = None
    ) -> bool | None:
        with suppress(UnansweredError):
            if theirs := theirs or await question.theirs():
                return theirs == (ours or ((made := await question.ours()) and made.tokens))
        return None

    def _start(self, trust: Trust, comparison: Coroutine[Any, Any, bool | None]) -> None:
        if self._is_closed or len(self._comparisons) >= MAX_COMPARISONS:
            comparison.close()
            return

        def finish(task: asyncio.Task[Any]) -> None:
            self._comparisons.discard(task)
            trust.on_compared(None if task.cancelled() else task.result(), task.get_loop().time())

        trust.is_comparing = True
        task: asyncio.Task[Any] = asyncio.create_task(comparison)
        self._comparisons.add(task)
        task.add_done_callback(finish)


async def _estimate(question: Question, note: str) -> PromptTokens | str:
    """Our own tokens are the best estimate, and keep a conversation together if the engine answers again."""
    if (unchecked := await question.unchecked()) is None:
        return note
    unchecked.source, unchecked.note = "estimate", note
    return unchecked
