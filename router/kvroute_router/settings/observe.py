"""Settings of what a router records and reports."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Text, option


class ObserveSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for metrics, explanations, logs and traces."""

    metrics_prefix: Annotated[
        str,
        option(
            "Replaces kvroute_frontend in the names of metrics. Letters, digits and underscores.",
            pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z",
        ),
    ] = "kvroute_frontend"
    explained_requests: Annotated[
        int, option("Recent requests whose explanation is kept, at about 3 KB each.", ge=1, le=1_000_000)
    ] = 4096
    remembered_blocks: Annotated[
        int,
        option(
            "Most places in the table that tells evicted blocks from new ones, 4 bytes each.", ge=1, le=2**30
        ),
    ] = 2**22
    log_requests: Annotated[bool, option("Log a line for every request, not only for troubled ones.")] = False
    otlp_endpoint: Annotated[
        Text | None,
        option(
            "Send OpenTelemetry spans to this OTLP/HTTP collector, such as http://127.0.0.1:4318. "
            "Needs the otel extra."
        ),
    ] = None
