"""Messages between routers, and between sidecars."""

import msgspec

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.cards import Size
from kvroute_protocols.messages import Cordon as Cordon
from kvroute_protocols.messages import Interval, Message
from kvroute_protocols.priority import PriorityClass


class Booked(msgspec.Struct, array_like=True, gc=False):
    """One request that a router has placed on a worker."""

    number: int
    worker: int
    model: str
    ids: bytes
    prompt_tokens: Size
    cached_tokens: Size
    opaque: bool
    priority: PriorityClass = "normal"

    def __post_init__(self) -> None:
        if len(self.ids) % ID_BYTES:
            raise ValueError(f"block ids are {ID_BYTES} bytes each")


class BookingNews(Message, tag="BookingNews", kw_only=True):
    """What has become of one router's bookings since its last message."""

    router: int
    booked: list[Booked] = []
    prefilled: list[int] = []
    released: list[int] = []
    # In a heartbeat, every booking that stands. It repairs a lost release.
    live: list[int] | None = None
    # Routers that should tell all their bookings again, because one was lost.
    resend: list[int] = []


class ExplainRequest(Message, tag="Question", kw_only=True):
    """Asks the other routers for their record of a request."""

    router: int
    number: int
    request_id: str


class ExplainReply(Message, tag="Answer", kw_only=True):
    """One router's record of a request, as JSON."""

    router: int
    number: int
    json: bytes


class Cordons(Message, tag="Cordons", kw_only=True):
    """The workers that operators have cordoned or released."""

    workers: dict[int, Cordon]


class PolicySwitch(Message, tag="PolicySwitch", kw_only=True):
    """Tells the other routers that an operator has changed the routing policy."""

    router: int
    policy: str


class ResponseStored(Message, tag="ResponseStored", kw_only=True):
    """From a router to the others, any of which may get the follow-up."""

    response_id: str
    worker: int
    tenant: str


class SidecarShare(Message, tag="SidecarShare", kw_only=True):
    """From a sidecar to the others, at every interval. URLs and endpoints are given by their hashes."""

    sidecar: int
    interval_s: Interval
    # Where it finds engines.
    sources: list[str] = []
    # The engines that it lists and has not found to be down.
    able: set[int] = set()
    # Those that it follows, and whose events it has whole.
    known: set[int] = set()
    # The event endpoints that it reads, each with its engine.
    endpoints: list[tuple[int, int]] = []
