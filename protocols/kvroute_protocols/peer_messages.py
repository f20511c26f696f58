"""Messages between routers."""

import msgspec

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.cards import Size
from kvroute_protocols.messages import Message, Seconds
from kvroute_protocols.priority import PriorityClass


class Booked(msgspec.Struct, array_like=True, gc=False):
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
    router: int
    booked: list[Booked] = []
    prefilled: list[int] = []
    released: list[int] = []
    # In a heartbeat, every booking that stands. It repairs a lost release.
    live: list[int] | None = None
    # Routers that should tell all their bookings again, because one was lost.
    resend: list[int] = []


class Question(Message, tag="Question", kw_only=True):
    router: int
    number: int
    request_id: str


class Answer(Message, tag="Answer", kw_only=True):
    router: int
    number: int
    json: bytes


class Cordon(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Of two for one worker, the greater holds."""

    time: Seconds
    cordoned: bool


class Cordons(Message, tag="Cordons", kw_only=True):
    workers: dict[int, Cordon]


class PolicySwitch(Message, tag="PolicySwitch", kw_only=True):
    router: int
    policy: str


class ResponseStored(Message, tag="ResponseStored", kw_only=True):
    """From a router to the others, any of which may get the follow-up."""

    response_id: str
    worker: int
    tenant: str
