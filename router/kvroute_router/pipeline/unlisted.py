"""Requests for a name that the catalog lacks. It is only as fresh as the sidecars' last poll, and an engine
may serve more than it lists. Clients take a 404 as final, so they get one only if no engine would serve them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from typing import Any, NamedTuple

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.engines import ENGINES
from kvroute_router.aliases.patterns import is_allowed
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import Call, EngineClient, EngineLostError
from kvroute_router.pipeline.engine_client.headers import key_headers
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.relay import Outlet, Relay

# How long an engine gets to list its models, and then its sidecar to report one that is new.
LIST_TIMEOUT_S, REPORT_TIMEOUT_S = 1.0, 5.0
# The requests that come within this time share one round of questions to the engines.
GATHER_S = 0.05
# A server that takes any name reads one with this as `base:adapter`, and does check the adapter.
_ADAPTER_MARK = ":"


class Candidate(NamedTuple):
    """Engines to try. If the name is unlisted, its cache is not that of `model`, their base model."""

    model: ServedModel
    is_unlisted: bool = False
    # What to call the model in place of the client's name for it.
    name: str | None = None


class UnlistedNames:
    """Finds the outside engines that may serve a name for which the catalog has no worker."""

    def __init__(self, catalog: Catalog, client: EngineClient) -> None:
        self._catalog, self._client = catalog, client
        self._rounds: set[asyncio.Task[set[str]]] = set()
        self._next_round: asyncio.Task[set[str]] | None = None

    async def close(self) -> None:
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(*self._rounds, return_exceptions=True)

    def after_adapter(self, adapter: ServedModel) -> list[Candidate]:
        """Return where else a known adapter may be, if its engines have unloaded it since the last poll."""
        base = self._catalog.find(adapter.card.name)
        return [Candidate(base, is_unlisted=True)] if base and base.ready and _checks_names(base) else []

    async def candidates(self, name: str, api: Api, caller: Caller) -> list[Candidate]:
        """Return the engines to try, in order. There are none if no engine would serve the name."""
        known, served = self._catalog.find(name), self._catalog.served()
        bases = [model for model in served if not model.is_adapter]
        outside = [model for model in bases if model.outside and model.ready]
        if not outside or (known and not known.is_adapter):
            return []
        # An engine may fetch and load whatever it is asked for, which a tenant must not be able to cause. And
        # the target of an alias must be that very model.
        is_trusted = caller.may_name_workers and caller.models is None and caller.alias is None
        lenient = [each for each in served if each.outside and each.ready and not _checks_names(each)]
        lenient = [each for each in lenient if caller.alias is None and is_allowed(each.name, caller.models)]
        for model in lenient:
            spellings = (model.name, model.first_member.card.engine_model_names.get(model.name, ""))
            if name.casefold() in map(str.casefold, spellings):
                return [Candidate(model, name=model.name)]
        # An engine that checks names does so only on some routes, and the others must not meet a wrong model.
        strict = (
            list(filter(_checks_names, outside)) if is_trusted and (api.writer or len(bases) == 1) else []
        )
        if len(strict) < len(outside) and (listed := await self._newly_listed(name)):
            return [Candidate(listed)]
        if len(bases) == 1 and bases[0] in lenient and known is None:
            if _ADAPTER_MARK not in name:
                return [Candidate(bases[0], name=None if is_trusted else bases[0].name)]
            strict = bases * is_trusted
        return [Candidate(model, is_unlisted=True) for model in strict]

    async def _newly_listed(self, name: str) -> ServedModel | None:
        """If an engine lists the name now, wait until the catalog has it."""
        if self._next_round is None:
            self._next_round = task = asyncio.create_task(self._ask_all())
            self._rounds.add(task)
            task.add_done_callback(self._rounds.discard)
        if name not in await asyncio.shield(self._next_round):
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(REPORT_TIMEOUT_S):
                while not ((model := self._catalog.find(name)) and model.ready):
                    await asyncio.sleep(GATHER_S)
                return model
        raise unavailable(f"An engine has {name[:200]!r}, but its sidecar has not yet said so.", "no_workers")

    async def _ask_all(self) -> set[str]:
        await asyncio.sleep(GATHER_S)
        # A request that comes from now on may name an adapter that is newer than these answers.
        self._next_round = None
        members = (member for model in self._catalog.served() for member in model.members.values())
        engines = {each.card.engine_url: each for each in members if each.card.engine_url}
        return set().union(*await asyncio.gather(*map(self._ask, engines.values())))

    async def _ask(self, member: Member) -> set[str]:
        with suppress(EngineLostError, TimeoutError, *MISSHAPEN), closing(Call(self._client, member)) as call:
            async with asyncio.timeout(LIST_TIMEOUT_S):
                await call.send("GET", "/v1/models", key_headers(None, self._client.key), b"")
                return {entry["id"] for entry in msgspec.json.decode(await call.read())["data"]}
        return set()


class FirstToServe(Relay):
    """The reply of the first candidate that does not answer 404."""

    def __init__(
        self,
        first: AbstractAsyncContextManager[Relay],
        others: Sequence[Candidate],
        forward: Callable[[Candidate], Awaitable[AbstractAsyncContextManager[Relay]]],
        not_found: RequestError | None,
    ) -> None:
        """If all answer 404, the client gets `not_found`, or else the last engine's own answer."""
        self._first, self._others, self._forward, self._not_found = first, list(others), forward, not_found
        self._entered = AsyncExitStack()

    async def __aenter__(self) -> "FirstToServe":
        self._relay = await self._entered.enter_async_context(self._first)
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await self._entered.__aexit__(*failure)

    async def read(self, outlet: Outlet | None = None) -> bytes:
        """Return the next piece of the reply, and try the next candidate whenever one answers 404."""
        piece = await self._relay.read(outlet)
        while self._relay.status == 404 and self._others:
            await self._entered.aclose()
            self._relay = await self._entered.enter_async_context(await self._forward(self._others.pop(0)))
            piece = await self._relay.read(outlet)
        if (relay := self._relay).status == 404 and self._not_found:
            raise self._not_found
        self.status, self.headers, self.ended, self.is_whole = (
            relay.status,
            relay.headers,
            relay.ended,
            relay.is_whole,
        )
        return piece


def _checks_names(model: ServedModel) -> bool:
    return model.outside and ENGINES[model.first_member.card.engine].checks_model_name
