"""Responses that outside engines have stored: which engine has each, for whom, and asking it about one."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b

import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.peer_messages import ResponseStored
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import Call, EngineClient, EngineLostError
from kvroute_router.pipeline.engine_client.headers import to_client, to_engine
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.relay import Outlet, Relay
from kvroute_router.pipeline.request.stored_turns import StoredConversation, StoredTurns

MAX_STORED_RESPONSES = 200_000
# It becomes part of the engine's URL, where dots could lead to another route.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,256}")


class Owner(msgspec.Struct, frozen=True, gc=False):
    """The worker that has a stored response, and the tenant whose it is."""

    worker: int
    tenant: str


def new_response_id(tenant: str) -> str:
    """Return an id that shows any router whose it is. No tenant can choose one, so it needs no secret."""
    return _id_of(secrets.token_hex(16), tenant)


def _id_of(nonce: str, tenant: str) -> str:
    return f"resp_{nonce}{blake2b(f'{nonce} {tenant}'.encode(), digest_size=12).hexdigest()}"


class StoredResponses:
    """Knows which engine has each response. The least recently used is forgotten first."""

    def __init__(
        self, members: dict[int, Member], turns: StoredTurns, tell_peers: Callable[[ResponseStored], None]
    ) -> None:
        self._members = members
        self._tell_peers = tell_peers
        self._owners: OrderedDict[str, Owner] = OrderedDict()
        self._turns = turns

    def add(self, response_id: str, worker_id: int, tenant: str) -> None:
        news = ResponseStored(response_id=response_id, worker=worker_id, tenant=tenant)
        self.on_news(news)
        self._tell_peers(news)

    def on_news(self, news: ResponseStored) -> None:
        self._owners[news.response_id] = Owner(news.worker, news.tenant)
        if len(self._owners) > MAX_STORED_RESPONSES:
            self._owners.popitem(last=False)

    def find(self, response_id: str) -> Owner | None:
        if response_id in self._owners:
            self._owners.move_to_end(response_id)
        return self._owners.get(response_id)

    def keep_turn(self, tenant: str, earlier: tuple[Turn, ...], request: Body, reply: Json) -> None:
        """Keep a finished response's conversation, from which the next turn's tokens are made."""
        if (
            "id" in reply
            and reply.get("status", "completed") in ("completed", "incomplete")
            and "input" in request.fields
        ):
            turn = Turn(bytes(request.fields["input"]), msgspec.json.encode(reply.get("output", [])))
            self._turns.add(str(reply.get("id")), StoredConversation(tenant, (*earlier, turn)))

    def turns_of(self, response_id: str, tenant: str) -> tuple[Turn, ...] | None:
        """Return the conversation up to a response, or None if this router has not kept it."""
        return found.turns if (found := self._turns.find(response_id, tenant)) else None

    def holder_of(self, response_id: str, tenant: str) -> Member | None:
        """Return the engine that has this tenant's response, or None if any may. Another's raises a 404."""
        owner = self.find(response_id)
        is_theirs = not tenant or response_id == _id_of(response_id.removeprefix("resp_")[:32], tenant)
        if not (owner.tenant == tenant if owner else is_theirs):
            # The same for another tenant's as for none at all.
            raise _not_found(response_id)
        if owner is None:
            return None
        if (member := self._members.get(owner.worker)) is None:
            raise unavailable("The engine that has this response is down.", "no_workers")
        return member

    def engines_to_ask(self, response_id: str, tenant: str) -> list[Member]:
        if not _PLAIN_ID.fullmatch(response_id):
            return []
        if holder := self.holder_of(response_id, tenant):
            return [holder]
        return list(
            {each.card.engine_url: each for each in self._members.values() if each.card.engine_url}.values()
        )


class StoredResponseCall(Relay):
    """Gets or cancels a stored response. It computes nothing, so it is not placed or booked."""

    def __init__(
        self,
        client: EngineClient,
        members: list[Member],
        response_id: str,
        method: str,
        path: str,
        caller: Caller,
    ) -> None:
        self._client, self._members, self._id, self._caller = client, members, response_id, caller
        self._method, self._path = method, path
        self._call: Call | None = None

    async def read(self, outlet: Outlet | None = None) -> bytes:
        try:
            piece = await (self._call.read() if self._call else self._first_piece())
        except EngineLostError as error:
            raise RequestError(502, f"The engine failed in mid-reply. {error}", code="worker_gone") from None
        self.ended = self._call is None or self._call.ended
        return piece

    def close(self) -> None:
        if self._call is not None:
            self._call.close()

    async def _first_piece(self) -> bytes:
        """Ask each engine in turn, and return the start of the first answer that is not a 404."""
        target, was_lost = self._caller.target(self._path), False
        for member in self._members:
            self.close()
            call = self._call = Call(self._client, member)
            try:
                await call.send(self._method, target, to_engine(self._caller, member, self._client.key), b"")
                piece = await call.read()
            except EngineLostError:
                was_lost = True
                continue
            if call.status != 404 or (member is self._members[-1] and not was_lost):
                self.status = call.status
                self.headers = [*to_client(call), (b"x-kvroute-worker", b"%d" % member.id)]
                return piece
        if was_lost:
            raise unavailable("An engine that may have this response is down.", "worker_gone")
        raise _not_found(self._id)


def _not_found(response_id: str) -> RequestError:
    return RequestError(404, f"There is no response {response_id[:200]!r}.", code="not_found")
