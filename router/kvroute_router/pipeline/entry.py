"""The one way in, for HTTP, gRPC, batch and terminal: finds the model, and picks how to carry the request."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Annotated

import msgspec

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.billing_line import remove_billing_line
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.delta import Delta
from kvroute_protocols.apis.outline import outline_of
from kvroute_protocols.apis.parsed_list import ParsedList, least_size_bytes
from kvroute_protocols.apis.schema import Name
from kvroute_protocols.apis.stream_usage import ask_for_usage
from kvroute_router.aliases.file import Shares
from kvroute_router.aliases.names import ModelNames
from kvroute_router.aliases.patterns import is_allowed
from kvroute_router.core.policy.decision import Decision
from kvroute_router.errors import RequestError, as_request_error, unavailable
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.pipeline.forward.outside_engines import OutsideEngines
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.metering import Metering
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.memory import SMALL_BODY_BYTES, RequestMemory
from kvroute_router.pipeline.request.relay import Relay, deltas_in
from kvroute_router.pipeline.request.template import RequestTemplate
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.tokens.own_workers import OwnWorkers
from kvroute_router.pipeline.tokens.prepare import Plan
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_router.pipeline.unlisted import Candidate, FirstToServe, UnlistedNames
from kvroute_router.settings.router import RouterSettings
from kvroute_router.text.turn_cache import TurnCache

_MODEL_NAME = Name | None
_CHOICES = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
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
        names: ModelNames,
        metering: Metering,
        leases: Leases,
        own: OwnWorkers,
        outside: OutsideEngines,
        memory: RequestMemory,
    ) -> None:
        """Read the request template, which may raise UserError."""
        self._default_model = settings.model_name
        self._catalog = catalog
        self.names = names
        self.metering = metering
        self._leases = leases
        self.own = own
        self.outside = outside
        self.unlisted = UnlistedNames(catalog, outside.client)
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
        """Find the request's model, and return its answer from outside engines or our own workers."""
        if self.names.is_starting:
            await self.names.wait_for_versions()
        name, body = self._read(api, data, caller)
        if caller.tokens_per_minute is not None and api.runs_model:
            # It is checked again once the cost is known. This spares a refused request its tokenizing.
            self.metering.rates.check(caller.tenant, caller.tokens_per_minute)
        if (model := self._catalog.find(name)) is None or not model.ready:
            is_unlisted = not (model and model.members) and api not in self.overrides
            if is_unlisted and (candidates := await self.unlisted.candidates(name, api, caller)):
                return await self._try_each(candidates, name, api, body, caller)
            model = self._ready_model(name, caller)
        caller.model = name
        if api in self.overrides:
            return self.overrides[api](model, body, caller)
        if model.outside and model.is_adapter:
            candidates = [Candidate(model), *self.unlisted.after_adapter(model)]
            return await self._try_each(candidates, name, api, body, caller)
        if model.outside:
            return await self._forward(model, api, body, caller)
        if not api.runs_model:
            return nullcontext(await self.own.answer_from_tokenizer(model, api, body, caller))
        plan = await self.own.plan(model, api, body, caller)
        if plan.nvext.annotations:
            return nullcontext(DryRun(plan, await self._leases.preview(model, plan.choices[0].request)))
        reply = partial(Reply, plan, self.own.generate)
        if not caller.tenant and self.metering.log is None:
            return reply()
        prompts = [choice.request for choice in plan.choices if choice.is_first_of_prompt]
        return self.metering.metered(model, api, caller, prompts, len(plan.choices), reply)

    async def _try_each(
        self, candidates: list[Candidate], name: str, api: Api, body: Body, caller: Caller
    ) -> AbstractAsyncContextManager[Relay]:
        """Forward a request for a name that its engines may turn out to lack."""

        def forward(candidate: Candidate) -> Awaitable[AbstractAsyncContextManager[Relay]]:
            """Forward a copy of the request to one of the candidates, under the name that it knows."""
            caller.model, caller.is_model_unlisted = candidate.model.name, candidate.is_unlisted
            # Forwarding edits the body, as with the tenant's salt, and must not do so twice.
            own = copy.copy(body)
            own.fields = dict(body.fields)
            own.forget_values()
            if candidate.name is not None:
                own.set("model", candidate.name)
            model = self._catalog.get(candidate.model.name)
            return self._forward(model, api, own, caller, has_fallback=candidate is not candidates[-1])

        is_about_model = candidates[0].is_unlisted and api.previous_id(body) is None
        not_found = self.names.not_found(name, caller.models) if is_about_model else None
        return FirstToServe(await forward(candidates[0]), candidates[1:], forward, not_found)

    async def _forward(
        self, model: ServedModel, api: Api, body: Body, caller: Caller, *, has_fallback: bool = False
    ) -> AbstractAsyncContextManager[Relay]:
        """Return the relay of a request to outside engines, metered if it has a tenant or is logged."""
        is_logged = self.metering.log is not None
        if is_logged or caller.tokens_per_minute is not None:
            caller.hides_usage = ask_for_usage(api, body)
        forwarded = await self.outside.reader.read(model, api, body, caller)
        if not (api.runs_model and (is_logged or caller.tenant)):
            return self.outside.forward(model, forwarded)
        carrier = partial(self.outside.forward, model, forwarded)
        num_choices = api.options_in(body).get("n", _CHOICES) or 1
        return self.metering.metered(
            model, api, caller, [forwarded.request], num_choices, carrier, has_fallback=has_fallback
        )

    async def deltas(self, path: str, fields: Json, caller: Caller) -> AsyncGenerator[Delta]:
        """Yield a request's deltas. Any failure is a RequestError, and closing this cancels."""
        api, data, has_begun = APIS[path], msgspec.json.encode(fields | {"stream": True}), False
        for is_last_try in (False, True):
            try:
                async with await self.open(api, data, caller) as answer:
                    async for delta in _deltas_of(api, answer):
                        has_begun = True
                        yield delta
                return
            except Exception as error:
                refusal = as_request_error(error, caller.request_id)
                if is_last_try or has_begun or not caller.can_change_version(refusal):
                    raise refusal from None

    async def dry_run(self, api: Api, data: bytes, caller: Caller) -> tuple[TokenRequest, Decision]:
        """Return where a request would go now. Nothing is sent or booked."""
        async with self.memory.turn_to_prepare(data, caller.tenant, caller.memory):
            name, body = self._read(api, data, caller, is_dry_run=True)
            if (model := self._ready_model(name, caller)).outside:
                request = (await self.outside.reader.read(model, api, body, caller)).request
            else:
                request = (await self.own.plan(model, api, body, caller)).choices[0].request
        return request, await self._leases.preview(model, request)

    def _read(self, api: Api, data: bytes, caller: Caller, *, is_dry_run: bool = False) -> tuple[str, Body]:
        """Parse the body, and return the name of the model that is to serve it."""
        body = api.read_body(data, caller.headers)
        caller.turns = self.memory.turns
        # Users who share a tenant may still be kept apart by their salts.
        scope = caller.tenant, bytes(body.fields.get("cache_salt", b""))
        body.parse_list = partial(_parse_list, caller.turns, scope)
        remove_billing_line(body)
        if self.template is not None:
            api.fill_defaults(body, msgspec.structs.asdict(self.template))
        caller.is_streamed = body.get("stream") is True
        if api.writer is not None:
            previous = api.previous_id(body)
            stored = self.own.responses.turns.find(previous, caller.tenant) if previous else None
            caller.outline = outline_of(api, body, stored.turns if stored else ())
        given = body.require("model", _MODEL_NAME)
        name = asked = caller.asked_model = given or self._default_model or self._only_model(caller)
        if self.names.file is None and caller.models is None:
            return name, body
        shares, conversations = self.names.targets(asked, caller.models), self.names.conversations
        # This is done without an alias too, so that a rollout that begins later knows the conversation.
        prints = conversations.fingerprints(caller.tenant, asked, api, body) if self.names.file else None
        if shares:
            caller.alias = asked
            name = self.names.choose(shares, prints, self._version_before(api, body, caller, shares))
            caller.has_other_version = partial(self.names.has_other_version, shares, name)
        if prints and api.writer and not is_dry_run and self.names.is_ready(name):
            conversations.remember(prints, name)
        if name != given:
            body.set("model", name)
        return name, body

    def _only_model(self, caller: Caller) -> str:
        """Return the only model's name, which a request need not give, as on a single engine."""
        served = [model.name for model in self._catalog.served() if is_allowed(model.name, caller.models)]
        if len(served) == 1:
            return served[0]
        if not self._catalog.served():
            raise unavailable("No worker is ready. Try again shortly.", "no_workers")
        raise RequestError(400, "`model` is required.", param="model", code="missing_required_parameter")

    def _version_before(self, api: Api, body: Body, caller: Caller, shares: Shares) -> str | None:
        """Return the target that made the stored response which the request continues, if it has one."""
        if (previous := api.previous_id(body)) is None:
            return None
        if owner := self.outside.responses.find(previous):
            models = filter(
                None, map(self._catalog.find, sorted(shares, key=shares.__getitem__, reverse=True))
            )
            return next((model.name for model in models if owner.worker in model.members), None)
        stored = self.own.responses.turns.find(previous, caller.tenant)
        return Body(stored.reply).get("model", str) if stored and stored.reply else None

    def _ready_model(self, name: str, caller: Caller) -> ServedModel:
        if self._catalog.find(name) is None:
            raise self.names.not_found(caller.alias or name, caller.models)
        # This comes before `get`, so that a known model's 503s are counted under its name.
        caller.model = name
        return self._catalog.get(name)


def _parse_list(turns: TurnCache, scope: tuple[str, bytes], name: str, raw: msgspec.Raw) -> ParsedList | None:
    """Decode a body's long list, but for the items that the conversation's last turn also began with."""
    if not turns.may_keep(least_size_bytes(len(raw))):
        return None
    match = turns.find(key := (name, *scope), data := bytes(raw))
    parsed = ParsedList(data, match.value, match.length)
    # A lone question is seldom continued.
    if len(parsed) > 2:
        turns.keep(key, data, parsed, parsed.size_bytes + len(scope[1]), match)
    return parsed


async def _deltas_of(api: Api, answer: object) -> AsyncIterator[Delta]:
    if isinstance(answer, Reply):
        while not answer.done:
            yield await answer.read()
    elif isinstance(answer, Relay):
        async for delta in deltas_in(api, answer):
            yield delta
