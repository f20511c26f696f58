"""From settings to an input. Those with libraries of their own are imported only if chosen."""

from kvroute_protocols.errors import UserError
from kvroute_router.inputs.base import HttpInput, Input
from kvroute_router.inputs.terminal import StdinInput, TextInput
from kvroute_router.router import Router
from kvroute_router.settings.inputs import BATCH_PREFIX


def open_input(router: Router) -> Input:
    settings = router.settings.inputs
    if settings.kind == "http":
        return HttpInput(router.settings.http)
    if settings.kind == "batch":
        from kvroute_router.inputs.batch import BatchInput

        return BatchInput(router, settings.input.removeprefix(BATCH_PREFIX))
    if settings.kind == "grpc":
        try:
            from kvroute_router.inputs.grpc.server import GrpcInput
        except ModuleNotFoundError as error:
            raise UserError(
                f"The grpc input needs {error.name}, which is not installed. "
                "Run pip install '.[grpc]' in a clone of kvroute."
            ) from None
        return GrpcInput(router)
    return TextInput(router) if settings.kind == "text" else StdinInput(router)
