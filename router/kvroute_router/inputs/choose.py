"""Builds the input that the settings name. One that needs extra libraries is imported only if chosen."""

from concurrent.futures import Executor

from kvroute_protocols.errors import UserError
from kvroute_router.access.gate import Access
from kvroute_router.api.app import App
from kvroute_router.api.shared_port import SharedPort
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.inputs.base import HttpInput, Input
from kvroute_router.inputs.terminal import StdinInput, TextInput
from kvroute_router.observe.monitor import Monitor
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.settings.router import RouterSettings


def open_input(
    settings: RouterSettings,
    app: App,
    pipeline: Pipeline,
    access: Access,
    monitor: Monitor,
    fleet: FleetStatus,
    executor: Executor | None,
    port: SharedPort | None,
) -> Input:
    """Return the input that `--input` names, not yet started. A mistake in its settings raises UserError."""
    kind = settings.inputs.kind
    if kind == "http":
        return HttpInput(settings.http, app, port)
    if kind == "batch":
        from kvroute_router.inputs.batch import BatchInput

        return BatchInput(settings, pipeline, fleet.catalog, executor)
    if kind == "grpc":
        try:
            from kvroute_router.inputs.grpc.kserve import KServe
            from kvroute_router.inputs.grpc.server import GrpcInput
        except ModuleNotFoundError as error:
            raise UserError(
                f"The grpc input needs {error.name}, which is not installed. "
                "Run pip install '.[grpc]' in a clone of kvroute."
            ) from None
        return GrpcInput(settings, app, KServe(pipeline, access, monitor, fleet))
    return (TextInput if kind == "text" else StdinInput)(settings, pipeline, fleet.catalog)
