"""The one way in, for HTTP, gRPC, batch and terminal: finds the model, and picks how to carry the request."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import msgspec

from kvroute_router.core.policy.decision import Decision
from kvroute_router.errors import RequestError, as_request_error
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.pipeline.forward.outside_engines import OutsideEngines
from kvroute_router.pipeline.forward.relay import Relay, deltas_in
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.billing_line import without_billing_line
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.delta import Delta
from kvroute_router.pipeline.request.memory import SMALL_BODY_BYTES, RequestMemory, Share, preparing_bytes
from kvroute_router.pipeline.request.openai_schema import Name, RequestTemplate, decode_request
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.tokens.own_workers import OwnWorkers
from kvroute_router.pipeline.tokens.prepare import Plan
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_router.settings.router import RouterSettings

Json = dict[str, Any]
ChatEngine = Callable[[ServedModel, bytes, Caller], AbstractAsyncContextManager[Relay]]


class DryRun(msgspec.Struct):
    """For a request that asked only where it would go."""

    plan: Plan
    decision: Decision


class _ModelField(msgspec.Struct):
    model: Name | None = None


class Pipeline:
    def __init__(
        self,
        settings: RouterSettings,
        catalog: Catalog,
        leases: Leases,
        own: OwnWorkers,
        outside: OutsideEngines,
        memory: RequestMemory,
    ) -> None:
        """Reads the request template, so it may raise UserError."""
        self._default_model = settings.model_name
        self._catalog = catalog
        self._leases = leases
        self.own = own
        self.outside = outside
        self.memory = memory
        path = settings.http.template_file
        self.template = RequestTemplate.read(path) if path else None
        # The user's own Python, which then answers every model's chats.
        self.chat_engine: ChatEngine | None = None

    async def open(
        self, path: str, body: bytes, caller: Caller
    ) -> AbstractAsyncContextManager[Reply | Relay | DryRun | Json]:
        """Reads the request. Entering the result admits and sends it, and leaving stops what still runs."""
        if len(body) <= SMALL_BODY_BYTES:
            return await self._open(path, body, caller)
        async with self._turn_to_prepare(body):
            return await self._open(path, body, caller)

    @asynccontextmanager
    async def _turn_to_prepare(self, body: bytes) -> AsyncIterator[None]:
        with Share(self.memory.preparing) as share:
            await share.wait_for(preparing_bytes(len(body)))
            # Reading, parsing and sending a large body each hold the loop, so streams go on between them.
            await asyncio.sleep(0)
            yield
            await asyncio.sleep(0)

    async def _open(
        self, path: str, body: bytes, caller: Caller
    ) -> AbstractAsyncContextManager[Reply | Relay | DryRun | Json]:
        if self.template is not None and path == paths.CHAT:
            body = self.template.fill(body)
        body = without_billing_line(body)
        model, own = self._model_named_in(body, caller), self.own
        if self.chat_engine is not None and path == paths.CHAT:
            return self.chat_engine(model, body, caller)
        if model.outside:
            return self.outside.forward(model, await self.outside.plan(model, path, body, caller))
        if path == paths.TOKENIZE:
            return nullcontext(await own.tokenize(model, body, caller))
        if path == paths.DETOKENIZE:
            return nullcontext(own.detokenize(model, body))
        plan = await own.plan(model, path, body, caller)
        if plan.request.nvext and plan.request.nvext.annotations:
            return nullcontext(DryRun(plan, await self._leases.preview(model, plan.choices[0].request)))
        return Reply(plan, own.generate)

    async def deltas(self, path: str, fields: Json, caller: Caller) -> AsyncGenerator[Delta]:
        """A chat or a completion. Any failure is a RequestError, and closing this cancels the request."""
        try:
            body = msgspec.json.encode(fields | {"stream": True})
            async with await self.open(path, body, caller) as answer:
                if isinstance(answer, Reply):
                    while not answer.done:
                        yield await answer.read()
                elif not isinstance(answer, DryRun | dict):
                    async for delta in deltas_in(answer):
                        yield delta
        except Exception as error:
            raise as_request_error(error, caller.request_id) from None

    async def dry_run(self, path: str, body: bytes, caller: Caller) -> tuple[TokenRequest, Decision]:
        """Where a request would go now. Nothing is sent or booked."""
        async with self._turn_to_prepare(body):
            body = without_billing_line(body)
            model = self._model_named_in(body, caller)
            if model.outside:
                request = (await self.outside.plan(model, path, body, caller)).request
            else:
                request = (await self.own.plan(model, path, body, caller)).choices[0].request
        return request, await self._leases.preview(model, request)

    def _model_named_in(self, body: bytes, caller: Caller) -> ServedModel:
        name = decode_request(body, _ModelField).model or self._default_model
        if name is None:
            # As on a single engine, there is no need to name the only model.
            if len(served := self._catalog.served()) != 1:
                raise RequestError(
                    400, "`model` is required.", param="model", code="missing_required_parameter"
                )
            name = served[0].name
        # Before `get`, so that a known model's 503s are counted under its name.
        if self._catalog.find(name):
            caller.model = name
        return self._catalog.get(name)
