"""Everything that can be set on a router."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Count, Text, option
from kvroute_router.settings.engines import EngineSettings
from kvroute_router.settings.http import HttpSettings
from kvroute_router.settings.inputs import InputSettings
from kvroute_router.settings.observe import ObserveSettings
from kvroute_router.settings.placement import PlacementSettings
from kvroute_router.settings.teams import TeamSettings

_DEFAULT_SNAPSHOT_THRESHOLD = 1_000_000


class DurabilitySettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for keeping cache events and snapshots in JetStream."""

    router_durable_kv_events: Annotated[
        bool, option("Keep block events in JetStream, and catch up from there at start and after an outage.")
    ] = False
    router_snapshot_threshold: Annotated[
        Count | None, option("Stored events above which a snapshot replaces them; none means never.")
    ] = _DEFAULT_SNAPSHOT_THRESHOLD
    router_reset_states: Annotated[
        bool, option("At start, delete the stored events and snapshot, which all routers share.")
    ] = False

    def __post_init__(self) -> None:
        if not self.router_durable_kv_events:
            if self.router_reset_states:
                raise ValueError("router_reset_states needs router_durable_kv_events.")
            if self.router_snapshot_threshold not in (None, _DEFAULT_SNAPSHOT_THRESHOLD):
                raise ValueError("router_snapshot_threshold needs router_durable_kv_events.")


class RouterSettings(msgspec.Struct, frozen=True, kw_only=True):
    """All the groups of a router's flags."""

    http: HttpSettings = HttpSettings()
    inputs: InputSettings = InputSettings()
    placement: PlacementSettings = PlacementSettings()
    durability: DurabilitySettings = DurabilitySettings()
    observe: ObserveSettings = ObserveSettings()
    engines: EngineSettings = EngineSettings()
    teams: TeamSettings = TeamSettings()
    model_name: Annotated[
        Text | None, option("Model for requests that name none. The only one, by default.")
    ] = None
    context_length: (
        Annotated[
            int,
            option("Refuse requests for more tokens than this, whatever workers allow.", ge=2, le=2**32 - 1),
        ]
        | None
    ) = None
    block_size: (
        Annotated[
            int,
            option(
                "Warn of workers with another block size. They are indexed correctly all the same.",
                flag="--block-size --kv-cache-block-size",
                ge=1,
                le=65536,
            ),
        ]
        | None
    ) = None
    namespace_prefix: (
        Annotated[str, option('Serve every namespace that starts with this; "" is all of them.')] | None
    ) = None
    router_replica_sync: Annotated[bool, option("Share bookings with the other routers.")] = True
    router_event_threads: Annotated[
        int, option("Event queues that take turns applying block events.", ge=1, le=1024)
    ] = 4
    enable_cache_control: Annotated[bool, option("Honour nvext.cache_control, which pins prompts.")] = False
    migration_limit: Annotated[
        int, option("How many times a request may move to another worker.", ge=0, le=2**32 - 1)
    ] = 2
    liveness_timeout: Annotated[
        float, option("Seconds of silence after which a worker or router counts as dead.", gt=0)
    ] = 2.0
    stall_timeout: Annotated[
        float, option("Seconds that a worker with work may go without finishing a step.", gt=0)
    ] = 60.0
    failover_timeout: Annotated[
        float, option("Seconds that an interrupted request waits for a worker to move to.", ge=0)
    ] = 30.0
    drain_delay: Annotated[
        float, option("Seconds after SIGTERM in which /health fails but requests are still taken.", ge=0)
    ] = 1.0
    drain_timeout: Annotated[
        float, option("Seconds that running requests get to finish at shutdown.", ge=0, le=86400)
    ] = 600.0
    enforce_disagg: Annotated[
        bool,
        option("Fail a request that no prefill worker can serve, instead of prefilling where it decodes."),
    ] = False
    min_remote_prefill_tokens: Annotated[
        int, option("With fewer uncached tokens than this, the decode worker does the prefill.", ge=0)
    ] = 512
    record: Annotated[Text | None, option("Write the traffic to this new file as a trace, with no text.")] = (
        None
    )
    record_block_size: Annotated[int, option("Tokens to a hash in the recording.", ge=2, le=65536)] = 64
    record_key: (
        Annotated[
            str,
            option(
                "A secret of 16 or more characters that routers share, so that their recordings join. "
                "Its variable keeps it out of `ps`."
            ),
        ]
        | None
    ) = None
    record_max_mb: Annotated[float, option("The recording ends at this size.", gt=0)] = 1024.0

    def __post_init__(self) -> None:
        if self.record_key is not None and len(self.record_key) < 16:
            raise ValueError("--record-key is too short to be secret. Make one with `openssl rand -hex 16`.")
        if self.enable_cache_control and self.placement.router_mode != "kv":
            raise ValueError("enable_cache_control needs the router mode kv.")
        if self.durability.router_durable_kv_events:
            if not self.placement.follows_events:
                raise ValueError(
                    "router_durable_kv_events needs use_kv_events and an overlap_score_weight above 0."
                )
            if self.namespace_prefix is not None:
                raise ValueError("router_durable_kv_events works on one namespace. Remove namespace_prefix.")
        if self.http.api_keys is not None and not self.inputs.is_server:
            raise ValueError(f"The {self.inputs.kind} input has no callers to check. Remove --api-keys.")
