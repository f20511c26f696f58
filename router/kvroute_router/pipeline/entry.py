"""The one way in, for HTTP, gRPC, batch and terminal: finds the model, and picks how to carry the request."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

import msgspec

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.billing_line import remove_billing_line
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.delta import Delta
from kvroute_protocols.apis.schema import Name
from kvroute_router.core.policy.decision import Decision
from kvroute_router.errors import RequestError, as_request_error
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.pipeline.forward.outside_engines import OutsideEngines
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.memory import SMALL_BODY_BYTES, RequestMemory
from kvroute_router.pipeline.request.relay import Relay, deltas_in
from kvroute_router.pipeline.request.template import RequestTemplate
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.tokens.own_workers import OwnWorkers
from kvroute_router.pipeline.tokens.prepare import Plan
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_router.settings.router import RouterSettings

_MODEL_NAME = Name | None
Override = Callable[[ServedModel, Body, Caller], AbstractAsyncContextManager[Relay]]


class DryRun(msgspec.Struct):
    """The answer to a request that asked only where it would go."""

    plan: Plan
    decision: Decision


Answer = AbstractAsyncContextManager[Reply | Relay | DryRun | Json]


class Pipeline:
    """Turns a request on any API into an answer from our own workers or from outside engines."""

    def __init__(
        self,
        settings: RouterSettings,
        catalog: Catalog,
        leases: Leases,
        own: OwnWorkers,
        outside: OutsideEngines,
        memory: RequestMemory,
    ) -> None:
        """Read the request template, which may raise UserError."""
        self._default_model = settings.model_name
        self._catalog = catalog
        self._leases = leases
        self.own = own
        self.outside = outside
        self.memory = memory
        path = settings.http.template_file
        self.template = RequestTemplate.read(path) if path else None
        # The user's own Python, which answers an API for every model in place of the workers.
        self.overrides: dict[Api, Override] = {}

    async def open(self, api: Api, data: bytes, caller: Caller) -> Answer:
        """Read the request. Entering the result admits and sends it, and leaving stops what still runs."""
        if len(data) <= SMALL_BODY_BYTES:
            return await self._open(api, data, caller)
        async with self.memory.turn_to_prepare(data, caller.tenant, caller.memory):
            return await self._open(api, data, caller)

    async def _open(self, api: Api, data: bytes, caller: Caller) -> Answer:
        model, body = self._read(api, data, caller)
        if api in self.overrides:
            return self.overrides[api](model, body, caller)
        if model.outside:
            return self.outside.forward(model, await self.outside.reader.read(model, api, body, caller))
        if not api.runs_model:
            return nullcontext(await self.own.answer_from_tokenizer(model, api, body, caller))
        plan = await self.own.plan(model, api, body, caller)
        if plan.nvext.annotations:
            return nullcontext(DryRun(plan, await self._leases.preview(model, plan.choices[0].request)))
        return Reply(plan, self.own.generate)

    async def deltas(self, path: str, fields: Json, caller: Caller) -> AsyncGenerator[Delta]:
        """Yield a request's deltas. Any failure is a RequestError, and closing this cancels."""
        try:
            api, data = APIS[path], msgspec.json.encode(fields | {"stream": True})
            async with await self.open(api, data, caller) as answer:
                if isinstance(answer, Reply):
                    while not answer.done:
                        yield await answer.read()
                elif isinstance(answer, Relay):
                    async for delta in deltas_in(api, answer):
                        yield delta
        except Exception as error:
            raise as_request_error(error, caller.request_id) from None

    async def dry_run(self, api: Api, data: bytes, caller: Caller) -> tuple[TokenRequest, Decision]:
        """Return where a request would go now. Nothing is sent or booked."""
        async with self.memory.turn_to_prepare(data, caller.tenant, caller.memory):
            model, body = self._read(api, data, caller)
            if model.outside:
                request = (await self.outside.reader.read(model, api, body, caller)).request
            else:
                request = (await self.own.plan(model, api, body, caller)).choices[0].request
        return request, await self._leases.preview(model, request)

    def _read(self, api: Api, data: bytes, caller: Caller) -> tuple[ServedModel, Body]:
        """Parse the body, and find the model that it asks for."""
        body = Body(data)
        remove_billing_line(body)
        if self.template is not None:
            api.fill_defaults(body, msgspec.structs.asdict(self.template))
        caller.is_streamed = body.get("stream") is True
        name = body.require("model", _MODEL_NAME) or self._default_model
        if name is None:
            # As on a single engine, there is no need to name the only model.
            if len(served := self._catalog.served()) != 1:
                raise RequestError(
                    400, "`model` is required.", param="model", code="missing_required_parameter"
                )
            name = served[0].name
        # This comes before `get`, so that a known model's 503s are counted under its name.
        if self._catalog.find(name):
            caller.model = name
        return self._catalog.get(name), body
