"""The flags of Dynamo's frontend and mocker that match no setting of our router or worker."""

from typing import Annotated

import msgspec
from msgspec.structs import replace

from kvroute_protocols.address import Address
from kvroute_protocols.bus.settings import DEFAULT_NAMESPACE, BusSettings
from kvroute_protocols.errors import UserError
from kvroute_protocols.options import Text, option
from kvroute_worker.settings.worker import WorkerSettings

_NO_PLANES = dict.fromkeys(
    ("--discovery-backend", "--request-plane", "--event-plane"), "everything goes over --nats"
)
ROUTER_REFUSES = _NO_PLANES | {
    "--kv-overlap-score-weight": "use --router-kv-overlap-score-weight",
    "--kv-events": "use --router-kv-events",
    "--no-kv-events": "use --no-router-kv-events",
    "--durable-kv-events": "use --router-durable-kv-events",
    "--track-active-blocks": "use --router-track-active-blocks",
    "--no-track-active-blocks": "use --no-router-track-active-blocks",
    "--track-output-blocks": "use --router-track-output-blocks",
    "--assume-kv-reuse": "use --router-assume-kv-reuse",
    "--no-assume-kv-reuse": "use --no-router-assume-kv-reuse",
    "--router-ttl": "use --router-ttl-secs",
    "--decode-fallback": "falling back is the default, and --enforce-disagg turns it off",
    "--dyn-chat-processor": "use chat_engine_factory in the Python API, or a vLLM or SGLang worker",
}
WORKER_REFUSES = _NO_PLANES | {
    "--durable-kv-events": "workers need no setting, so give the routers --router-durable-kv-events",
    "--data-parallel-size": "every rank is a worker here, so use --num-workers",
    "--bootstrap-ports": "workers find each other through the router",
    "--zmq-kv-events-ports": "events go over NATS",
    "--planner-profile-data": "timings come from the built-in model, scaled by --speedup-ratio",
    "--reasoning": "the echo engine can script any output",
}


class DynamoSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that only Dynamo's commands have."""

    model_path: Annotated[str, option("Another way to give MODEL.", min_length=1)] | None = None
    endpoint: Annotated[
        Text | None, option("The workers' address, dyn://namespace.component.endpoint, which /health lists.")
    ] = None

    def with_model(self, workers: WorkerSettings) -> WorkerSettings:
        """Return the workers' settings, with `--model-path` as their model if it is given."""
        if self.model_path is None:
            return workers
        if workers.model not in (None, self.model_path):
            raise UserError("MODEL and --model-path name different models. Keep one.")
        return replace(workers, model=self.model_path)

    def address(self, bus: BusSettings) -> Address:
        """Return the address that --endpoint names, or else the default one in the bus's namespace."""
        if self.endpoint is None:
            return Address(bus.namespace)
        try:
            address = Address.parse(self.endpoint)
        except ValueError as error:
            raise UserError(str(error)) from None
        if bus.namespace not in (DEFAULT_NAMESPACE, address.namespace):
            raise UserError("--endpoint and --namespace name different namespaces. Keep one.")
        return address
