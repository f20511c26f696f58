"""What the router has found out about the engines of one base model."""

import asyncio
import logging
from collections import Counter, OrderedDict
from concurrent.futures import Executor

import msgspec

from kvroute_protocols.engines import ENGINES
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.prompts.agreement import RENDER_REMEDY, TokenizerAgreement
from kvroute_router.pipeline.prompts.asking import ProbeClient, Rendered, TokenizeClient, UnansweredError
from kvroute_router.pipeline.prompts.image_renderer import ImageRenderer, detect_layout, render_sample
from kvroute_router.pipeline.prompts.probes import (
    DetectedFormat,
    Fingerprint,
    detect_format,
    take_fingerprint,
)
from kvroute_router.text.model import TextModel

MAX_SHAPES = 4096
RETRY_S = 5.0
HIDDEN_CHATS = "The engine writes this model's chats in a way that its /tokenize does not show."
OTHER_TOKENS = (
    "It does not give the tokens for a prompt that the other engines of its model give.",
    "Give it their engine, tokenizer and chat template, or a served name of its own.",
)
_NO_TOKENS = (
    "kvroute has no tokenizer for the model, and the engine's /tokenize gives it no ids.",
    "Give the model's Hugging Face id or folder as MODEL.",
)

logger = logging.getLogger(__name__)


class _Probed(msgspec.Struct, frozen=True):
    """What one engine has answered."""

    fingerprint: Fingerprint
    renders: bool = False
    # An image's name can depend on the path of the engine's model, so this may differ where text agrees.
    sample_image: Rendered | None = None


class ModelEngines:
    """Probes a model's engines as they join. Where they differ, a request has the tokens that most make."""

    def __init__(self, model: ServedModel, client: EngineClient, executor: Executor | None) -> None:
        self.model = model
        engine = ENGINES[model.first_member.card.engine]
        self.detected = DetectedFormat(engine=engine, prompt_format=engine.prompt_format)
        # Until then it is not known whether any tokenizer of ours is right.
        self.is_detected = False
        self.renders = False
        self.tokenize_client = TokenizeClient(client)
        # None unless engines render, and take images.
        self.image_renderer: ImageRenderer | None = None
        self._choose(list(model.members.values()))
        self._client, self._executor = client, executor
        self._probed: dict[Member, _Probed] = {}
        self._images_detected_for: tuple[Rendered, TextModel | None] | None = None
        self._detected_for: tuple[Fingerprint, TextModel | None] | None = None
        self._agreements: OrderedDict[int, TokenizerAgreement] = OrderedDict()
        self._seen: tuple[object, ...] = ()
        self._retry_at_s = float("inf")

    def agreement_on(self, shape: int) -> TokenizerAgreement:
        if (agreement := self._agreements.get(shape)) is None:
            agreement = self._agreements[shape] = TokenizerAgreement()
            if len(self._agreements) > MAX_SHAPES:
                self._agreements.popitem(last=False)
        self._agreements.move_to_end(shape)
        return agreement

    def is_out_of_date(self, now: float) -> bool:
        """Return whether the engines or the tokenizer have changed, or a probe is to be tried again."""
        return self._seen != self._now_seen() or now >= self._retry_at_s

    async def refresh(self) -> None:
        """Probe the engines that are new, and detect the format again if most of them now have another."""
        self._seen, self._retry_at_s = self._now_seen(), float("inf")
        members = list(self.model.members.values())
        self._probed = {each: self._probed[each] for each in members if each in self._probed}
        known = list(self._probed)
        await self._probe([each for each in members if each not in self._probed])
        if len(known) < len(self._probed) and len({each.fingerprint for each in self._probed.values()}) > 1:
            # A template may write the date, and the others were asked on another day.
            await self._probe(known)
        if not self._probed:
            self._choose(members)
            return
        counts = Counter(each.fingerprint for each in self._probed.values())
        usual = max(counts, key=lambda each: (each.plain is not None, counts[each]))
        matching = [member for member, each in self._probed.items() if each.fingerprint == usual]
        self._choose(matching)
        self.renders = all(self._probed[member].renders for member in matching)
        if self._detected_for != (usual, text := self.model.text):
            try:
                detected = await detect_format(
                    ProbeClient(self._client, matching[0]), usual, text, self._executor
                )
            except UnansweredError:
                self._try_again()
                return
            self.detected, self._detected_for, self.is_detected = (
                detected,
                (usual, text),
                usual.plain is not None,
            )
            self.tokenize_client = TokenizeClient(self._client)
            self._choose(matching)
            self._agreements.clear()
        for member, each in self._probed.items():
            self._flag_if_approximate(member, each.fingerprint, usual)
        try:
            await self._choose_for_images(matching)
        except UnansweredError:
            self._try_again()

    async def _choose_for_images(self, matching: list[Member]) -> None:
        """Have images rendered by the engines that make the usual of the sample, and forget any other's."""
        samples = Counter(sample for each in matching if (sample := self._probed[each].sample_image))
        if not samples:
            self.image_renderer = self._images_detected_for = None
            return
        # A tie goes to the oldest engine, so that what is remembered stays.
        usual, text, engine = max(samples, key=samples.__getitem__), self.model.text, self.detected.engine
        members = [each for each in matching if self._probed[each].sample_image == usual]
        if self.image_renderer is None or self._images_detected_for != (usual, text):
            client = ProbeClient(self._client, members[0])
            layout = await detect_layout(client, engine, usual, text.tokenizer) if text else None
            self.image_renderer = ImageRenderer(engine, self._client, layout)
            self._images_detected_for = usual, text
        self.image_renderer.render_on(members)

    def _choose(self, members: list[Member]) -> None:
        self.matching, self.tokenize_client.members = frozenset(members), _askable(members)

    def _now_seen(self) -> tuple[object, ...]:
        return self.model.eligible, self.model.text, self.lacks_tokenizer

    @property
    def lacks_tokenizer(self) -> bool:
        return (tokenizer := self.model.tokenizer) is None or tokenizer.error is not None

    async def _probe(self, members: list[Member]) -> None:
        """Ask these engines how they tokenize and render. Those that do not answer are asked later."""

        async def probe(member: Member) -> _Probed | None:
            """Return what one engine's answers show, or None if it did not answer."""
            client, engine = ProbeClient(self._client, member), ENGINES[member.card.engine]
            if not _askable([member]):
                return _Probed(Fingerprint(engine))
            try:
                fingerprint, renders = await take_fingerprint(client, engine)
                return _Probed(fingerprint, renders, await render_sample(client, engine) if renders else None)
            except UnansweredError:
                self._try_again()
                return None

        found = await asyncio.gather(*map(probe, members))
        self._probed.update((member, each) for member, each in zip(members, found, strict=True) if each)

    def _try_again(self) -> None:
        self._retry_at_s = asyncio.get_running_loop().time() + RETRY_S

    def _flag_if_approximate(self, member: Member, fingerprint: Fingerprint, usual: Fingerprint) -> None:
        """Mark a worker as approximate if the tokens of its prompts cannot be foreseen."""
        doubt = None
        if usual.plain is None:
            doubt = _NO_TOKENS if self.lacks_tokenizer else None
        elif (fingerprint.plain, fingerprint.plain_chat) != (usual.plain, usual.plain_chat):
            doubt = OTHER_TOKENS
        elif self.detected.hides_chats and not self.renders:
            doubt = HIDDEN_CHATS, RENDER_REMEDY
        if doubt is not None and doubt != member.token_doubt:
            logger.warning("%s is approximate. %s %s", member.card.engine_url, *doubt)
        member.token_doubt = doubt


def _askable(members: list[Member]) -> list[Member]:
    return [each for each in members if ENGINES[each.card.engine].can_tokenize]
