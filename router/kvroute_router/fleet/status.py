"""The fleet as operators and load balancers see it."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import EngineWarning, WorkerCard
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.catalog import Catalog
from kvroute_router.fleet.demand import FleetDemand
from kvroute_router.fleet.hit_rates import RecentHitRates
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.missing import MissingEngines

# A worker's role, as metrics and pages give it.
Side = Literal["prefill", "decode"]


def side_of(card: WorkerCard) -> Side:
    """Return a worker's role. One that both prefills and decodes counts as one that decodes."""
    return "prefill" if card.role == "prefill" else "decode"


class WorkerStatus(msgspec.Struct, kw_only=True):
    """One worker, as /admin/workers shows it."""

    id: int
    model: str
    adapters: list[str]
    engine: str
    engine_url: str | None
    pod: str | None = None
    # How the torch engine computes: cuda or plain.
    backend: str | None = None
    role: str
    namespace: str
    # serving, draining, cordoned, stalled, paused, sidelined or kept_apart.
    state: str
    # The models and adapters that no other worker in its role could serve.
    last_worker_of: list[str] = []
    prefix_caching: bool = True
    # Why its sidecar has sidelined an outside engine.
    problem: str | None = None
    # exact, resyncing or approximate; for the last, why and what would make it exact.
    index: str
    index_reason: str | None
    index_remedy: str | None
    # As on its card: which weights it has, an outside engine's release, and what is amiss in its settings.
    weights: str | None = None
    engine_version: str | None = None
    unsalted_paths: tuple[str, ...] = ()
    warnings: tuple[EngineWarning, ...] = ()
    tokenizer_digest: str
    block_size: int
    # None for an outside engine that does not say.
    num_blocks: int | None
    num_host_blocks: int
    indexed_blocks: int
    # What its admitted conversations need, running or idle.
    working_blocks: int = 0
    # As booked by the routers.
    active_requests: int
    active_blocks: int
    active_prefill_tokens: int
    outside_requests: int
    # As the worker last reported.
    running_requests: int
    waiting_requests: int
    blocks_in_use: int
    preemptions: int
    # Since it started, and in the last minute.
    hit_rate: float | None
    recent_hit_rate: float | None = None
    # Events applied, and repairs of the index, since the worker joined.
    event_batches: int
    gaps: int
    digest_mismatches: int
    snapshots: int


@dataclass
class FleetStatus:
    """A view of the fleet for the routes, metrics and pages that only read it."""

    router_id: int
    namespace: str
    bus: Bus
    placer: Placer
    membership: Membership
    catalog: Catalog
    missing: MissingEngines
    demand: FleetDemand
    # Set first when shutting down, so that load balancers look elsewhere while streams finish.
    draining: bool = False

    def __post_init__(self) -> None:
        self.hit_rates = RecentHitRates(self.membership)

    @property
    def ready(self) -> bool:
        """Whether some request could be served now."""
        reachable = (model for model in self.catalog.served() if model.outside or self.bus.connected)
        return not self.draining and any(model.ready for model in reachable)

    def state_of(self, member: Member) -> str:
        return "kept_apart" if self.catalog.is_kept_apart(member) else member.state

    def states(self) -> dict[Member, str]:
        """Return the state of every worker, with each model looked up only once."""
        serving = {model.name: model.members for model in self.catalog.served()}
        return {
            member: member.state if member.id in serving[member.card.model.name] else "kept_apart"
            for member in self.membership.members.values()
        }

    def workers(self) -> list[WorkerStatus]:
        return list(map(self.describe, self.membership.members.values()))

    def describe(self, member: Member) -> WorkerStatus:
        """Return one worker's entry in /admin/workers."""
        card, load, sync = member.card, member.heartbeat.load, member.worker.sync
        table, row = self.placer.table, member.worker.row
        reason, remedy = member.approximate or (None, None)
        return WorkerStatus(
            id=member.id,
            model=card.model.name,
            adapters=list(card.adapters),
            engine=card.engine,
            engine_url=card.engine_url or None,
            pod=card.pod or None,
            backend=card.backend or None,
            role=card.role,
            namespace=card.namespace,
            state=self.state_of(member),
            last_worker_of=self._served_only_by(member),
            prefix_caching=card.prefix_caching,
            index=member.index_state,
            index_reason=reason,
            problem=member.problem or None,
            index_remedy=remedy,
            weights=card.model.weights or None,
            engine_version=card.engine_version or None,
            unsalted_paths=card.unsalted_paths,
            warnings=card.warnings,
            tokenizer_digest=card.model.files_digest,
            block_size=card.block_size,
            num_blocks=card.known_num_blocks,
            num_host_blocks=card.num_host_blocks,
            indexed_blocks=int(self.placer.index.block_counts[sync.slot]),
            working_blocks=int(table.working_blocks[row]),
            active_requests=int(table.requests[row]),
            active_blocks=int(table.active_blocks(np.array([row]))[0]),
            active_prefill_tokens=int(table.prefill_tokens[row]),
            outside_requests=int(table.outside_requests[row]),
            running_requests=load.running,
            waiting_requests=load.waiting,
            blocks_in_use=load.active_blocks,
            preemptions=load.preemptions,
            hit_rate=load.hit_tokens / load.queried_tokens if load.queried_tokens else None,
            recent_hit_rate=self.hit_rates.of(member),
            event_batches=sync.batches_applied,
            gaps=sync.gaps,
            digest_mismatches=sync.digest_mismatches,
            snapshots=sync.snapshots,
        )

    def _served_only_by(self, member: Member) -> list[str]:
        """Return the models that have no other worker in this one's role."""
        names = []
        for model in self.catalog.models_of(member):
            eligible = model.eligible
            if member.card.role == "prefill":
                rows, has_spares = eligible.prefill_rows, False
            else:
                rows, has_spares = eligible.decode_rows, len(eligible.spare_rows()) > 0
            is_last = len(rows) == 1 and rows[0] == member.worker.row and not has_spares
            if is_last and self.catalog.find(model.name) is model:
                names.append(model.name)
        return names
