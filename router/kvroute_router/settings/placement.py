"""The settings of placement, which the server and the simulator share."""

from typing import Annotated, Literal

import msgspec

from kvroute_protocols.options import Count, option

RouterMode = Literal["kv", "round-robin", "random", "direct"]
PolicyName = Literal["latency", "dynamo", "affinity", "lmetric", "least-loaded", "round-robin", "random"]

# The limits that go with --router-queue-threshold. They would refuse a batch job, so admission has its own.
_QUEUE_SIZE, _QUEUE_TIMEOUT_S = 1024, 60.0
_ADMISSION_SIZE = 16_384


class BusyThresholds(msgspec.Struct, frozen=True, kw_only=True):
    """A worker over any of these gets no new request. When all are, the answer is 503."""

    active_decode_blocks_threshold: (
        Annotated[float, option("Busy above this share of the pool in use.", ge=0, le=1)] | None
    ) = None
    active_prefill_tokens_threshold: (
        Annotated[int, option("Busy above this many prompt tokens awaiting prefill.", ge=0)] | None
    ) = None
    active_prefill_tokens_threshold_frac: (
        Annotated[float, option("Busy above this many steps' budgets of tokens awaiting prefill.", ge=0)]
        | None
    ) = None


NO_THRESHOLDS = BusyThresholds()


class PlacementSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that decide where a request goes, and when it waits."""

    router_mode: Annotated[
        RouterMode, option("How to pick a worker. With direct, each request must name one.")
    ] = "kv"
    policy: Annotated[PolicyName, option("The cost that kv mode minimises.")] = "latency"
    target_ttft_ms: (
        Annotated[float, option("The first-token time that `latency` defends, or none.", gt=0, le=1e9)] | None
    ) = 2000.0
    target_tpot_ms: (
        Annotated[float, option("The mean time per token that `latency` defends, or none.", gt=0, le=1e9)]
        | None
    ) = 50.0
    overlap_score_weight: Annotated[
        float,
        option(
            "Weight of prefill work in the cost; higher favours cache hits. At 0, events are ignored.",
            flag="--router-kv-overlap-score-weight",
            ge=0,
        ),
    ] = 1.0
    router_temperature: Annotated[
        float, option("At 0 the cheapest worker wins; above, one is drawn by a softmax of the costs.", ge=0)
    ] = 0.0
    use_kv_events: Annotated[
        bool,
        option(
            "Follow block events. Without them, remember placements instead.",
            flag="--router-kv-events",
            variable="KVROUTE_ROUTER_USE_KV_EVENTS",
        ),
    ] = True
    router_track_active_blocks: Annotated[bool, option("Count running requests' blocks as load.")] = True
    router_track_output_blocks: Annotated[bool, option("Count generated blocks as load too.")] = False
    router_assume_kv_reuse: Annotated[
        bool, option("Count blocks that running requests share once, and not once per request.")
    ] = True
    router_ttl_secs: Annotated[float, option("How long a remembered placement is believed.", ge=0)] = 120.0
    router_max_tree_size: Annotated[
        int, option("Remembered (worker, block) pairs above which the oldest are pruned.", ge=1)
    ] = 2**20
    router_prune_target_ratio: Annotated[
        float, option("Pruning stops at this share of the maximum.", ge=0, le=1)
    ] = 0.8
    router_peer_pull: Annotated[
        bool, option("Let one of our workers fetch a cached prefix from a peer instead of computing it.")
    ] = False
    admission: Annotated[
        Literal["auto", "on", "off"],
        option("Hold requests back when the caches or the workers are full. auto is on with `latency` only."),
    ] = "auto"
    admission_timeout_secs: Annotated[
        float, option("Longest wait for admission, unless the queue's flags set another.", gt=0)
    ] = 600.0
    router_queue_threshold: (
        Annotated[
            float,
            option("Queue requests while every worker has more than this many steps' prefill booked.", gt=0),
        ]
        | None
    ) = None
    router_queue_size: Annotated[
        Count | None,
        option("Most requests that may wait, per model. By default 16384, or 1024 with a queue threshold."),
    ] = None
    router_queue_timeout_secs: Annotated[
        Annotated[float, msgspec.Meta(gt=0)] | None,
        option("Longest wait in the queue. By default that of admission, or 60 with a queue threshold."),
    ] = None
    busy: BusyThresholds = NO_THRESHOLDS

    def __post_init__(self) -> None:
        if self.router_track_output_blocks and not self.router_track_active_blocks:
            raise ValueError("router_track_output_blocks needs router_track_active_blocks.")

    @property
    def queue_limits(self) -> tuple[int, float]:
        """Return how many requests may wait, and for how many seconds."""
        size, timeout_s = _QUEUE_SIZE, _QUEUE_TIMEOUT_S
        if self.router_queue_threshold is None:
            size, timeout_s = _ADMISSION_SIZE, self.admission_timeout_secs
        return self.router_queue_size or size, self.router_queue_timeout_secs or timeout_s

    @property
    def follows_events(self) -> bool:
        return self.use_kv_events and self.overlap_score_weight > 0
