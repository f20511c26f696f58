"""KServe's v2 calls, where an inference is a completion."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from importlib.metadata import version
from typing import Any

import grpc  # type: ignore[import-untyped]

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.delta import Delta
from kvroute_router.access.gate import Access
from kvroute_router.access.keys import ApiKey
from kvroute_router.errors import CLIENT_LEFT, RequestError
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.inputs.grpc.kserve_messages import messages
from kvroute_router.observe.calls import Call
from kvroute_router.observe.monitor import Monitor
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.pipeline.request.caller import request_id_in

_SERVICE = "inference.GRPCInferenceService"
_VERSION = "1"
_INPUTS = {"text_input": "BYTES", "streaming": "BOOL"}
_OUTPUTS = ("text_output", "finish_reason")
# The call itself decides these.
_FIXED_FIELDS = ("model", "prompt", "stream", "n")
_STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
}


class KServe:
    """Implements KServe's gRPC inference service on top of text completions."""

    def __init__(self, pipeline: Pipeline, access: Access, monitor: Monitor, fleet: FleetStatus) -> None:
        self._pipeline = pipeline
        self._access = access
        self._monitor = monitor
        self._fleet = fleet

    def handler(self) -> Any:
        """Return the gRPC handler that serves each call of the KServe service."""
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        calls = {
            "ServerLive": (unary, self._live, messages.Empty),
            "ServerReady": (unary, self._ready, messages.Empty),
            "ServerMetadata": (unary, self._server_metadata, messages.Empty),
            "ModelReady": (unary, self._model_ready, messages.ModelName),
            "ModelMetadata": (unary, self._model_metadata, messages.ModelName),
            "ModelConfig": (unary, self._model_config, messages.ModelName),
            "ModelInfer": (unary, self._infer, messages.InferRequest),
            "ModelStreamInfer": (stream, self._stream_infer, messages.InferRequest),
        }
        handlers = {
            name: kind(method, request.FromString, lambda reply: reply.SerializeToString())
            for name, (kind, method, request) in calls.items()
        }
        return grpc.method_handlers_generic_handler(_SERVICE, handlers)

    async def _live(self, request: Any, context: Any) -> Any:
        return messages.Answer(yes=True)

    async def _ready(self, request: Any, context: Any) -> Any:
        return messages.Answer(yes=self._fleet.ready)

    async def _server_metadata(self, request: Any, context: Any) -> Any:
        extensions = ["model_configuration", "parameters"]
        return messages.ServerMetadata(name="kvroute", version=version("kvroute"), extensions=extensions)

    async def _model_ready(self, request: Any, context: Any) -> Any:
        async with self._guard(context) as key:
            model = self._pipeline.names.find(request.name, key.models if key else None)
            ready = model is not None and model.ready and request.version in ("", _VERSION)
            return messages.Answer(yes=ready and self._fleet.ready)

    async def _model_metadata(self, request: Any, context: Any) -> Any:
        """Return the names and types of a model's inputs and outputs."""
        async with self._guard(context) as key:
            self._check_model(request.name, request.version, key)
            return messages.ModelMetadata(
                name=request.name,
                versions=[_VERSION],
                platform="kvroute",
                inputs=[{"name": name, "datatype": kind, "shape": [1]} for name, kind in _INPUTS.items()],
                outputs=[{"name": name, "datatype": "BYTES", "shape": [-1]} for name in _OUTPUTS],
            )

    async def _model_config(self, request: Any, context: Any) -> Any:
        """Return a model's inputs and outputs, in the form of Triton's configuration."""
        async with self._guard(context) as key:
            self._check_model(request.name, request.version, key)
            inputs = [
                {"name": name, "data_type": kind, "dims": [1], "optional": kind == "BOOL"}
                for name, kind in _INPUTS.items()
            ]
            outputs = [{"name": name, "data_type": "BYTES", "dims": [-1]} for name in _OUTPUTS]
            config = {"name": request.name, "platform": "kvroute", "input": inputs, "output": outputs}
            return messages.ModelConfig(config=config)

    async def _infer(self, request: Any, context: Any) -> Any:
        async with self._guard(context) as key:
            if _read_inputs(request)[1]:
                raise RequestError(400, "ModelInfer cannot stream. Call ModelStreamInfer.")
            (response,) = [response async for response in self._complete(request, context, key)]
            return response

    async def _stream_infer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Serve a stream's requests one after another. An error ends the stream, with its status."""
        async with self._guard(context) as key:
            is_first = True
            async for request in requests:
                # A stream may outlive its key.
                key, is_first = key if is_first else self._access.authenticate(_headers(context)), False
                async with aclosing(self._complete(request, context, key)) as responses:
                    async for response in responses:
                        await context.write(messages.StreamResponse(infer_response=response))

    async def _complete(self, request: Any, context: Any, key: ApiKey | None) -> AsyncGenerator[Any]:
        """Run an inference as a completion, and yield its response, in pieces if it is streamed."""
        prompt, streams = _read_inputs(request)
        body = _read_parameters(request) | {"prompt": prompt, "model": request.model_name or None}
        if template := self._pipeline.template:
            body["model"] = body["model"] or template.model
            body.setdefault("temperature", template.temperature)
            body.setdefault("max_tokens", body.get("max_completion_tokens", template.max_completion_tokens))
        if request.model_version:
            self._check_model(request.model_name, request.model_version, key)
        headers = _headers(context) | ({b"x-request-id": request.id.encode()} if request.id else {})
        pieces, finish_reason = [], None
        async with aclosing(self._deltas(body, headers, key)) as deltas:
            async for delta in deltas:
                pieces.append(delta.text)
                finish_reason = delta.finish or finish_reason
                if streams and delta.text and finish_reason is None:
                    yield _response(request, pieces.pop(), None)
        yield _response(request, "".join(pieces), finish_reason or "stop")

    async def _deltas(
        self, body: Json, headers: dict[bytes, bytes], key: ApiKey | None
    ) -> AsyncGenerator[Delta]:
        """Yield a completion's pieces. It is limited and counted as a streamed one over HTTP is."""
        call = Call(
            request_id=request_id_in(headers), path=COMPLETIONS.path, status=CLIENT_LEFT, streamed=True
        )
        try:
            caller = call.caller = self._access.caller(key, call.request_id, list(headers.items()))
            with self._access.open_request(key):
                async with aclosing(self._pipeline.deltas(COMPLETIONS.path, body, caller)) as deltas:
                    async for delta in deltas:
                        yield delta
            call.status = 200
        except RequestError as error:
            call.status, call.code = error.status, error.code
            raise
        finally:
            self._monitor.on_answered(call)

    def _check_model(self, name: str, model_version: str, key: ApiKey | None) -> None:
        self._pipeline.names.get(name, key.models if key else None)
        if model_version not in ("", _VERSION):
            raise RequestError(404, f"A model's only version is {_VERSION}.")

    @asynccontextmanager
    async def _guard(self, context: Any) -> AsyncIterator[ApiKey | None]:
        """Yield the caller's key once it is checked, and turn a RequestError into the call's status."""
        try:
            yield self._access.authenticate(_headers(context))
        except RequestError as error:
            await context.abort(
                _STATUS_CODES.get(error.status, grpc.StatusCode.INTERNAL), error.message[:1000]
            )


def _headers(context: Any) -> dict[bytes, bytes]:
    return {
        name.encode(): value.encode()
        for name, value in context.invocation_metadata()
        if isinstance(value, str) and (name.startswith("x-") or name == "authorization")
    }


def _read_inputs(request: Any) -> tuple[str, bool]:
    """Return the prompt, and whether to stream the reply."""
    raw = request.raw_input_contents
    if len(raw) not in (0, len(request.inputs)):
        raise RequestError(400, "Give raw_input_contents for every input, or for none.")
    values: dict[str, Any] = {}
    for index, tensor in enumerate(request.inputs):
        name = "streaming" if tensor.name == "stream" else tensor.name
        if name not in _INPUTS:
            raise RequestError(400, f"There is no input {name[:80]!r}. The inputs are {', '.join(_INPUTS)}.")
        if name == "streaming":
            items = raw[index] if raw else tensor.contents.bool_contents
        elif raw:
            length, text = raw[index][:4], raw[index][4:]
            items = [text] if length == len(text).to_bytes(4, "little") else []
        else:
            items = tensor.contents.bytes_contents
        if (tensor.datatype, list(tensor.shape), len(items)) != (_INPUTS[name], [1], 1) or name in values:
            raise RequestError(400, f"The input {name} must be one {_INPUTS[name]} value, of shape [1].")
        values[name] = items[0]
    if unknown := {output.name for output in request.outputs}.difference(_OUTPUTS):
        raise RequestError(
            400, f"There is no output {min(unknown)!r}. The outputs are {', '.join(_OUTPUTS)}."
        )
    try:
        return values["text_input"].decode(), bool(values.get("streaming"))
    except (KeyError, UnicodeDecodeError):
        raise RequestError(400, "The input text_input must be there, in UTF-8.") from None


def _read_parameters(request: Any) -> Json:
    """Return a request's parameters as fields of a completion, such as `max_tokens`."""
    fields = {}
    for name, value in request.parameters.items():
        if name in _FIXED_FIELDS:
            raise RequestError(400, f"`{name}` cannot be a parameter. Leave it out.")
        if not name.startswith("triton_") and (choice := value.WhichOneof("choice")):
            fields[name] = getattr(value, choice)
    return fields


def _response(request: Any, text: str, finish_reason: str | None) -> Any:
    """Return a piece of text as KServe's response, which is the final one if it has a reason."""
    response = messages.InferResponse(model_name=request.model_name, model_version=_VERSION, id=request.id)
    response.parameters["triton_final_response"].bool_param = finish_reason is not None
    wanted = [output.name for output in request.outputs] or _OUTPUTS
    for name, value in zip(_OUTPUTS, (text, finish_reason), strict=True):
        if name in wanted and value is not None:
            data = value.encode()
            response.outputs.add(name=name, datatype="BYTES", shape=[1])
            response.raw_output_contents.append(len(data).to_bytes(4, "little") + data)
    return response
