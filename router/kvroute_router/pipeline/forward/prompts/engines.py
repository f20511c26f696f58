"""What the router has found out about the engines of one base model."""

import asyncio
import logging
from collections import Counter, OrderedDict
from concurrent.futures import Executor

from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.client import EngineClient
from kvroute_router.pipeline.forward.prompts.asking import Asker, Prober, UnansweredError
from kvroute_router.pipeline.forward.prompts.dialect import Dialect
from kvroute_router.pipeline.forward.prompts.probes import Findings, Fingerprint, study, take_fingerprint
from kvroute_router.pipeline.forward.prompts.trust import RENDER_REMEDY, Trust
from kvroute_router.text.model import TextModel

MAX_SHAPES = 4096
RETRY_S = 5.0
HIDDEN_CHATS = "The engine writes this model's chats in a way that its /tokenize does not show."
_ODD_ONE_OUT = (
    "It does not give the tokens for a prompt that the other engines of its model give.",
    "Give it their engine, tokenizer and chat template, or a served name of its own.",
)
_NO_TOKENS = (
    "kvroute has no tokenizer for the model, and the engine's /tokenize gives it no ids.",
    "Give the model's Hugging Face id or folder as MODEL.",
)

logger = logging.getLogger(__name__)


class ModelEngines:
    """A request has one set of tokens, so where engines differ, it has those that most of them make."""

    def __init__(self, model: ServedModel, client: EngineClient, executor: Executor | None) -> None:
        self.model = model
        self.findings = Findings(dialect=Dialect.usual(next(iter(model.members.values())).card.engine))
        # Until then it is not known whether any tokenizer of ours is right.
        self.is_studied = False
        self.renders = False
        self.asker = Asker(client)
        self._choose(list(model.members.values()))
        self._client, self._executor = client, executor
        self._probed: dict[Member, tuple[Fingerprint, bool]] = {}
        self._studied: tuple[Fingerprint, TextModel | None] | None = None
        self._trusts: OrderedDict[int, Trust] = OrderedDict()
        self._seen: tuple[object, ...] = ()
        self._retry_at_s = float("inf")

    def trust_in(self, shape: int) -> Trust:
        if (trust := self._trusts.get(shape)) is None:
            trust = self._trusts[shape] = Trust()
            if len(self._trusts) > MAX_SHAPES:
                self._trusts.popitem(last=False)
        self._trusts.move_to_end(shape)
        return trust

    def is_out_of_date(self, now: float) -> bool:
        return self._seen != self._now_seen() or now >= self._retry_at_s

    async def refresh(self) -> None:
        self._seen, self._retry_at_s = self._now_seen(), float("inf")
        members = list(self.model.members.values())
        self._probed = {each: self._probed[each] for each in members if each in self._probed}
        known = list(self._probed)
        await self._probe([each for each in members if each not in self._probed])
        if len(known) < len(self._probed) and len({each for each, _ in self._probed.values()}) > 1:
            # A template may write the date, and the others were asked on another day.
            await self._probe(known)
        if not self._probed:
            self._choose(members)
            return
        counts = Counter(fingerprint for fingerprint, _ in self._probed.values())
        usual = max(counts, key=lambda each: (each.plain is not None, counts[each]))
        alike = [member for member, (fingerprint, _) in self._probed.items() if fingerprint == usual]
        self._choose(alike)
        self.renders = all(self._probed[member][1] for member in alike)
        if self._studied != (usual, text := self.model.text):
            try:
                findings = await study(Prober(self._client, alike[0]), usual, text, self._executor)
            except UnansweredError:
                self._try_again()
                return
            self.findings, self._studied, self.is_studied = findings, (usual, text), usual.plain is not None
            self.asker = Asker(self._client)
            self._choose(alike)
            self._trusts.clear()
        for member, (fingerprint, _) in self._probed.items():
            self._judge(member, fingerprint, usual)

    def _choose(self, members: list[Member]) -> None:
        self.alike, self.asker.members = frozenset(members), _askable(members)

    def _now_seen(self) -> tuple[object, ...]:
        return self.model.eligible, self.model.text, self.lacks_tokenizer

    @property
    def lacks_tokenizer(self) -> bool:
        return (tokenizer := self.model.tokenizer) is None or tokenizer.error is not None

    async def _probe(self, members: list[Member]) -> None:
        async def probe(member: Member) -> tuple[Fingerprint, bool] | None:
            if not _askable([member]):
                return Fingerprint(member.card.engine), False
            try:
                return await take_fingerprint(Prober(self._client, member), member.card.engine)
            except UnansweredError:
                self._try_again()
                return None

        found = await asyncio.gather(*map(probe, members))
        self._probed.update((member, each) for member, each in zip(members, found, strict=True) if each)

    def _try_again(self) -> None:
        self._retry_at_s = asyncio.get_running_loop().time() + RETRY_S

    def _judge(self, member: Member, fingerprint: Fingerprint, usual: Fingerprint) -> None:
        doubt = None
        if usual.plain is None:
            doubt = _NO_TOKENS if self.lacks_tokenizer else None
        elif (fingerprint.plain, fingerprint.plain_chat) != (usual.plain, usual.plain_chat):
            doubt = _ODD_ONE_OUT
        elif self.findings.hides_chats and not self.renders:
            doubt = HIDDEN_CHATS, RENDER_REMEDY
        if doubt is not None and doubt != member.token_doubt:
            logger.warning("%s is approximate. %s %s", member.card.engine_url, *doubt)
        member.token_doubt = doubt


def _askable(members: list[Member]) -> list[Member]:
    """Other servers have no /tokenize, or one of another form."""
    return [each for each in members if each.card.engine in ("vllm", "sglang")]
