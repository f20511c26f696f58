"""Where a router's requests come from."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Port, option

BATCH_PREFIX = "batch:"
_DEFAULT_METRICS_PORT = 8788
_DEFAULT_CONCURRENCY = 64


class InputSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that choose between HTTP, gRPC, a terminal and a batch file."""

    input: Annotated[
        str, option("Where requests come from: http, grpc, text (a terminal chat), stdin or batch:FILE.")
    ] = "http"
    interactive: Annotated[bool, option("The same as --input text.", flag="--interactive -i")] = False
    kserve_grpc_server: Annotated[bool, option("The same as --input grpc.")] = False
    grpc_metrics_port: Annotated[
        Port | None, option("HTTP port for metrics, health and the admin routes beside gRPC.")
    ] = _DEFAULT_METRICS_PORT
    batch_concurrency: Annotated[int, option("Lines of a batch that run at once.", ge=1, le=65536)] = (
        _DEFAULT_CONCURRENCY
    )

    def __post_init__(self) -> None:
        has_file = self.input.startswith(BATCH_PREFIX) and self.input != BATCH_PREFIX
        if self.input.startswith("dyn://"):
            raise ValueError(f"A router has no address. Run `kvroute worker --endpoint {self.input}`.")
        if not has_file and self.input not in ("http", "grpc", "text", "stdin"):
            raise ValueError(f"The input must be http, grpc, text, stdin or batch:FILE, not {self.input!r}.")
        if len(self._chosen()) > 1:
            raise ValueError("--input, --interactive and --kserve-grpc-server disagree. Keep one.")
        if self.kind != "grpc" and self.grpc_metrics_port not in (None, _DEFAULT_METRICS_PORT):
            raise ValueError("--grpc-metrics-port needs --input grpc. Over HTTP, /metrics is on --http-port.")
        if self.kind != "batch" and self.batch_concurrency != _DEFAULT_CONCURRENCY:
            raise ValueError("--batch-concurrency needs --input batch:FILE.")

    @property
    def kind(self) -> str:
        return next(iter(self._chosen()), "http").partition(":")[0]

    @property
    def is_server(self) -> bool:
        return self.kind in ("http", "grpc")

    def _chosen(self) -> set[str]:
        shorthands = {"text": self.interactive, "grpc": self.kserve_grpc_server}
        return {self.input, *(name for name, given in shorthands.items() if given)} - {"http"}
