"""A router's side of the outside engines."""

from typing import TYPE_CHECKING

from kvroute_protocols.codec import encode
from kvroute_protocols.peer_messages import ResponseStored
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.client import EngineClient
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.stored_responses import StoredResponses

if TYPE_CHECKING:
    from kvroute_router.router import Router


class Engines:
    """What the forwarded requests of one router share."""

    def __init__(self, router: "Router") -> None:
        self.client = EngineClient(router.settings.stall_timeout)
        self.responses = StoredResponses(self._tell_peers)
        self.confirmations = Confirmations(router.placer)
        self._router = router
        self._subject = f"{router.peers_subject}.responses"
        router.membership.on_leave.append(self.client.on_leave)

    async def start(self) -> None:
        await self._router.listen(self._subject, ResponseStored, self.responses.on_news)

    async def close(self) -> None:
        await self.client.close()

    def holder_of(self, response_id: str, tenant: str) -> Member | None:
        """The engine that has a stored response. None means that each may be asked, as nobody is kept out."""
        owner = self.responses.find(response_id)
        if (owner.tenant if owner else "") != tenant:
            # The same for another tenant's as for none at all.
            raise RequestError(404, f"There is no response {response_id[:200]!r}.", code="not_found")
        if owner is None:
            return None
        if (member := self._router.membership.members.get(owner.worker)) is None:
            raise unavailable("The engine that has this response is down.", "no_workers")
        return member

    def _tell_peers(self, news: ResponseStored) -> None:
        self._router.bus.publish(self._subject, encode(news))
