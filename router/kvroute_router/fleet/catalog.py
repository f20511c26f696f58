"""The models that the workers serve."""

import logging
from collections import Counter

from msgspec.structs import replace

from kvroute_protocols.cards import ModelCard
from kvroute_router.core.admission.queue import Queue
from kvroute_router.core.placer import Placer
from kvroute_router.errors import unavailable
from kvroute_router.fleet.eligible import EligibleWorkers
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.tokenizers import Tokenizer, Tokenizers
from kvroute_router.settings.placement import BusyThresholds
from kvroute_router.text.model import TextModel

# Models whose workers have all gone are kept this many, so that they answer 503 and not 404.
MAX_IDLE_MODELS = 32

logger = logging.getLogger(__name__)


class ServedModel:
    """Workers that answer to one name and can stand in for each other."""

    def __init__(self, name: str, first: Member, queue: Queue, thresholds: BusyThresholds) -> None:
        self.name = name
        self.outside = bool(first.card.engine_url)
        self._first_card = first.card.model
        # Those that its workers have, the commonest first. Only outside engines can differ in this.
        self.tokenizers: list[Tokenizer] = []
        # All the names on the same workers share one.
        self.queue = queue
        self.thresholds = thresholds
        self.members: dict[int, Member] = {}
        self.eligible = EligibleWorkers(name, [])

    @property
    def card(self) -> ModelCard:
        """The model's card, with the longest context that any of the workers has."""
        member = next(iter(self.members.values()), None)
        card = self._first_card if member is None else member.card.model
        longest = self.eligible.context_length
        return card if longest <= card.context_length else replace(card, context_length=longest)

    @property
    def is_adapter(self) -> bool:
        """Whether the name is a further one on workers that are known by their base model's."""
        return self.name != self.card.name

    @property
    def first_member(self) -> Member:
        """The worker that speaks for all in what they have in common. There must be one."""
        return next(iter(self.members.values()))

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The commonest tokenizer that has loaded, so that a rolling update changes it without a gap."""
        for each in self.tokenizers:
            if each.text is not None:
                return each
        return next(iter(self.tokenizers), None)

    @property
    def known_context_length(self) -> int | None:
        """The context length, or None if an outside engine does not state its own."""
        is_known = all(member.card.knows_context_length for member in self.members.values())
        return self.card.context_length if is_known else None

    @property
    def text(self) -> TextModel | None:
        """The tokenizer and template. A ready model has them, unless outside engines serve it."""
        return None if (tokenizer := self.tokenizer) is None else tokenizer.text

    @property
    def is_loading(self) -> bool:
        """Whether requests need a tokenizer that is still on its way from a worker."""
        tokenizer = None if self.outside else self.tokenizer
        return tokenizer is not None and tokenizer.text is None and tokenizer.error is None

    @property
    def ready(self) -> bool:
        return self.eligible.can_serve and (self.outside or self.text is not None)

    def refresh(self, tokenizers: Tokenizers) -> None:
        digests = Counter(member.card.model.files_digest for member in self.members.values())
        if digests:
            self.tokenizers = [tokenizers.get(digest) for digest, _ in digests.most_common() if digest]
        self.eligible = EligibleWorkers(self.name, list(self.members.values()))


class Catalog:
    """Groups workers by name and tokenizer. Of the groups with one name, the oldest ready one serves it."""

    def __init__(self, membership: Membership, placer: Placer, tokenizers: Tokenizers) -> None:
        self._placer = placer
        self._outage_s = membership.failover_timeout_s
        # By base model, and by the key of its group.
        self.queues: dict[tuple[str, str], Queue] = {}
        self._tokenizers = tokenizers
        self._groups: dict[str, dict[str, ServedModel]] = {}
        self._models_of: dict[Member, list[ServedModel]] = {}
        membership.on_join.append(self._on_change)
        membership.on_change.append(self._on_change)
        membership.on_leave.append(self._on_change)

    def find(self, name: str) -> ServedModel | None:
        groups = self._groups.get(name, {}).values()
        if len(groups) == 1:
            return next(iter(groups))
        return max(groups, key=lambda model: (model.ready, bool(model.members)), default=None)

    def get(self, name: str) -> ServedModel:
        """Return the model if it is ready for a request, and otherwise raise a RequestError."""
        model = self.find(name)
        if model is not None and model.ready:
            return model
        if model and not model.outside and model.tokenizer and (error := model.tokenizer.error) is not None:
            raise unavailable(f"The model's tokenizer cannot be loaded: {error}", "no_tokenizer")
        raise unavailable(f"No worker is ready to serve {name!r}. Try again shortly.", "no_workers")

    def served(self) -> list[ServedModel]:
        return [model for name in self._groups if (model := self.find(name)) and model.members]

    def all_groups(self) -> list[ServedModel]:
        return [model for groups in self._groups.values() for model in groups.values()]

    def models_of(self, member: Member) -> list[ServedModel]:
        return self._models_of.get(member, [])

    def is_kept_apart(self, member: Member) -> bool:
        """Return whether its model is served by workers with another tokenizer or kind of engine."""
        model = self.find(member.card.model.name)
        return model is not None and member.id not in model.members

    def _on_change(self, member: Member) -> None:
        """File a worker under the model and the adapters that it now serves, or under none."""
        before = self._models_of.pop(member, [])
        for model in before:
            del model.members[member.id]
        after = []
        if not member.worker.gone:
            names = dict.fromkeys([member.card.model.name, *member.card.adapters])
            after = self._models_of[member] = [self._group_for(name, member) for name in names]
        for model in after:
            model.members[member.id] = member
        for model in before + after:
            model.refresh(self._tokenizers)
            if model.members:
                # After a rollout, a name may have come to stand for another base model.
                model.queue = self._queue_for(model.first_member)
        if not before and after and self.is_kept_apart(member):
            logger.warning(
                "Worker %s has another tokenizer, chat template or kind of engine than those serving %r, "
                "so it gets no requests until they are gone. Give it their files, or its own --model-name.",
                member.name,
                member.card.model.name,
            )
        if member.worker.gone or any(not model.members for model in before):
            self._forget_idle_models()

    def _group_for(self, name: str, member: Member) -> ServedModel:
        key, groups = _group_key(member), self._groups.setdefault(name, {})
        if key not in groups:
            groups[key] = ServedModel(name, member, self._queue_for(member), self._placer.settings.busy)
        return groups[key]

    def _queue_for(self, member: Member) -> Queue:
        if (key := (member.card.model.name, _group_key(member))) not in self.queues:
            self.queues[key] = Queue(self._placer, self._outage_s)
        return self.queues[key]

    def _forget_idle_models(self) -> None:
        """Drop the oldest models that have no workers, and the queues and tokenizers left unused."""
        idle = [
            (name, key)
            for name, groups in self._groups.items()
            for key, model in groups.items()
            if not model.members
        ]
        for name, key in idle[:-MAX_IDLE_MODELS]:
            del self._groups[name][key]
            if not self._groups[name]:
                del self._groups[name]
        in_use = {model.queue for model in self.all_groups()}
        self.queues = {key: queue for key, queue in self.queues.items() if queue in in_use or len(queue)}
        self._tokenizers.keep_only({each for model in self.all_groups() for each in model.tokenizers})


def _group_key(member: Member) -> str:
    # An outside engine tokenizes for itself, so a difference there costs only precision.
    return "outside" if member.card.engine_url else member.card.model.files_digest
