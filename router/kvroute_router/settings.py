"""Everything that can be set on a router."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import option
from kvroute_router.api.settings import HttpSettings
from kvroute_router.core.settings import PlacementSettings


class RouterSettings(msgspec.Struct, frozen=True, kw_only=True):
    http: HttpSettings = HttpSettings()
    placement: PlacementSettings = PlacementSettings()
    namespace_prefix: (
        Annotated[str, option('Serve every namespace that starts with this; "" is all of them.')] | None
    ) = None
    router_replica_sync: Annotated[bool, option("Share bookings with the other routers.")] = True
    router_event_threads: Annotated[
        int, option("Ordered lanes that take turns applying block events.", ge=1, le=1024)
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
    ] = 25.0
    enforce_disagg: Annotated[
        bool,
        option("Fail a request that no prefill worker can serve, instead of prefilling where it decodes."),
    ] = False
    min_remote_prefill_tokens: Annotated[
        int, option("With fewer uncached tokens than this, the decode worker does the prefill.", ge=0)
    ] = 512

    def __post_init__(self) -> None:
        if self.enable_cache_control and self.placement.router_mode != "kv":
            raise ValueError("enable_cache_control needs the router mode kv.")
