"""What an outside engine says about itself, in one form for all engines."""

from typing import Any

import msgspec

from kvroute_protocols.cards import USUAL_KV_LEASE_S, EngineWarning, Role

GENERATION_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
# The values at which a sampling parameter has no effect.
_NEUTRAL_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("top_k", "max_new_tokens"), (0, -1)),
}


class EventSource(msgspec.Struct, frozen=True):
    """The ZeroMQ endpoints of an engine's cache events, as the engine was given them."""

    endpoint: str
    replay_endpoint: str = ""
    topic: str = ""

    def for_rank(self, rank: int) -> "EventSource":
        """Return the endpoints of a data-parallel rank, given those of the first."""
        return EventSource(_offset(self.endpoint, rank), _offset(self.replay_endpoint, rank), self.topic)


class RankFacts(msgspec.Struct, frozen=True, kw_only=True):
    """The KV cache of one data-parallel rank. A field is None if the engine does not state it."""

    page_size: int | None = None
    pool_tokens: int | None = None
    prefix_caching: bool = True
    source: EventSource | None = None
    # It seems to have sliding-window or state layers. Events that name their layers have the last word.
    is_hybrid: bool = False
    # The pages of the pool that all groups of layers share, where `pool_tokens` counts only one group's.
    shared_pages: int | None = None


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same for as long as an engine runs."""

    ranks: dict[int, RankFacts]
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    context_length: int | None = None
    tokenizer: str | None = None
    version: str = ""
    # The role that it states by itself, which beats any flag of ours; and the rest as on a card.
    role: Role | None = None
    cannot_prefill: bool = False
    cannot_decode: bool = False
    kv_layout: str = ""
    bootstrap_port: int = 0

    @property
    def are_missing(self) -> bool:
        return not any(rank.page_size for rank in self.ranks.values())


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How an engine treats requests. Unlike its Facts, these may change without a new start of its ranks."""

    # Where the weights were loaded from, if the list of models does not say, and what else tells them apart.
    weights_path: str = ""
    weights_version: str = ""
    # The parameters that the engine takes from the model's generation_config.json, and those set over them.
    sampling_from_model: tuple[str, ...] = ()
    sampling_overrides: dict[str, Any] = {}
    ignores_seeds: bool = False
    # Speculative decoding computes a match's last page again. None if it speculates, and does not say how.
    drops_last_page: bool | None = False
    unsalted_paths: tuple[str, ...] = GENERATION_PATHS
    warnings: tuple[EngineWarning, ...] = ()
    kv_lease_s: float = USUAL_KV_LEASE_S

    def sampling_defaults(self, generation_config: dict[str, Any]) -> dict[str, float]:
        """Return the parameters that change a reply whose request does not set them."""
        stated = {name: generation_config.get(name) for name in self.sampling_from_model}
        stated |= self.sampling_overrides
        return {
            name: float(value)
            for name, neutral in _NEUTRAL_SAMPLING.items()
            if isinstance(value := stated.get(name), int | float) and abs(value) < 2**53
            if value not in neutral
        }


class Health(msgspec.Struct, frozen=True):
    """An engine's own word on whether it can run requests."""

    problem: str = ""
    is_paused: bool = False
    # The engine will go on reporting the problem until `Probe.is_running` has passed.
    needs_probe: bool = False


class RankLoad(msgspec.Struct, kw_only=True):
    """One reading of a rank's requests and counters."""

    running: int = 0
    waiting: int = 0
    used_share: float = 0.0
    # Totals since the engine started. `queried_tokens` is None if it does not count them.
    queried_tokens: int | None = None
    hit_tokens: int = 0
    preemptions: int = 0
    # Some count that grows as the engine works.
    steps: int = 0

    def shows_work_since(self, before: "RankLoad") -> bool:
        """Whether the rank has worked. A long prefill makes no token for many steps, but fills the pool."""
        return self.steps != before.steps or (self.running, self.used_share) != (
            before.running,
            before.used_share,
        )


class Status(msgspec.Struct, kw_only=True):
    """One reading of every rank's load, with the engine's start in Unix seconds."""

    loads: dict[int, RankLoad] = {}
    started_at: float | None = None

    def follows_restart(self, before: "Status") -> bool:
        """Whether the engine has a new start time, or a counter of its has gone back."""
        if None not in (self.started_at, before.started_at) and self.started_at != before.started_at:
            return True
        return any(
            load.queried_tokens is not None and load.queried_tokens < (earlier.queried_tokens or 0)
            for rank, load in self.loads.items()
            if (earlier := before.loads.get(rank))
        )


class ListedModel(msgspec.Struct, frozen=True):
    """An entry of /v1/models."""

    id: str
    # Where its weights came from.
    root: str | None = None
    # Set for a LoRA adapter.
    parent: str | None = None
    max_model_len: int | None = None


def _offset(endpoint: str, rank: int) -> str:
    if not rank or not endpoint:
        return endpoint
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{min(int(port) + rank, 2**16 - 1)}"
