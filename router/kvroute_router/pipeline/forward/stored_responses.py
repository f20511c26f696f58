"""Responses that outside engines have stored: which engine has each, for whom, and asking it about one."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b

import msgspec

from kvroute_protocols.peer_messages import ResponseStored
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.client import Call, EngineClient, EngineLostError
from kvroute_router.pipeline.forward.headers import to_client, to_engine
from kvroute_router.pipeline.forward.prompts.responses import Turn
from kvroute_router.pipeline.forward.relay import Outlet
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import Caller, HeaderList

MAX_STORED_RESPONSES = 200_000
MAX_TURN_BYTES = 128 * 2**20
_TURN_OVERHEAD_BYTES = 256
# It becomes part of the engine's URL, where dots could lead to another route.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,256}")


class Owner(msgspec.Struct, frozen=True, gc=False):
    worker: int
    tenant: str


class OpenTurn(msgspec.Struct, frozen=True):
    """A turn whose output is still to come."""

    earlier: tuple[Turn, ...]
    input: bytes


class _Response(msgspec.Struct):
    id: str = ""
    status: str = "completed"
    output: msgspec.Raw = msgspec.Raw(b"[]")
    # In an event.
    response: "_Response | None" = None


def new_response_id(tenant: str) -> str:
    """It shows any router whose it is. No tenant can choose one, so it needs no secret."""
    return _id_of(secrets.token_hex(16), tenant)


def _id_of(nonce: str, tenant: str) -> str:
    return f"resp_{nonce}{blake2b(f'{nonce} {tenant}'.encode(), digest_size=12).hexdigest()}"


def _bytes_in(turns: tuple[Turn, ...]) -> int:
    return sum(len(turn.input) + len(turn.output) + _TURN_OVERHEAD_BYTES for turn in turns)


class StoredResponses:
    """The least recently used is forgotten first."""

    def __init__(self, members: dict[int, Member], tell_peers: Callable[[ResponseStored], None]) -> None:
        self._members = members
        self._tell_peers = tell_peers
        self._owners: OrderedDict[str, Owner] = OrderedDict()
        # The whole conversation up to each response. Turns that several share are counted for each.
        self._turns: OrderedDict[str, tuple[Turn, ...]] = OrderedDict()
        self._turn_bytes = 0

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

    def keep_turn(self, turn: OpenTurn, last_piece: bytes) -> None:
        """`last_piece` is the whole response, or events that end with it."""
        if not last_piece.startswith(b"{"):
            events = (line.removeprefix(b"data:") for line in reversed(last_piece.splitlines()))
            last_piece = next((each for each in events if b'"output"' in each), b"")
        try:
            whole = msgspec.json.decode(last_piece, type=_Response)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        whole = whole.response or whole
        if whole.status not in ("completed", "incomplete"):
            return
        self._turn_bytes -= _bytes_in(self._turns.pop(whole.id, ()))
        turns = self._turns[whole.id] = (*turn.earlier, Turn(turn.input, bytes(whole.output)))
        self._turn_bytes += _bytes_in(turns)
        while self._turn_bytes > MAX_TURN_BYTES:
            self._turn_bytes -= _bytes_in(self._turns.popitem(last=False)[1])

    def turns_of(self, response_id: str) -> tuple[Turn, ...] | None:
        return self._turns.get(response_id)

    def holder_of(self, response_id: str, tenant: str) -> Member | None:
        """None means that each engine may be asked, as nobody is kept out."""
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


class StoredResponseCall:
    """A Relay that gets or cancels a stored response. It computes nothing, so it is not placed or booked."""

    def __init__(
        self, client: EngineClient, members: list[Member], response_id: str, caller: Caller, *, cancel: bool
    ) -> None:
        self._client, self._members, self._id, self._caller = client, members, response_id, caller
        self._method, self._action = ("POST", "/cancel") if cancel else ("GET", "")
        self._call: Call | None = None
        self.status = 0
        self.headers: HeaderList = []
        self.ended = False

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
        target, was_lost = self._caller.target(f"{paths.RESPONSES}/{self._id}{self._action}"), False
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
