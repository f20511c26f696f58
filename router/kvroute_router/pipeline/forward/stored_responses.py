"""What a router remembers of forwarded requests: where responses are stored, and prompts without events."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

import msgspec
import numpy as np

from kvroute_protocols.blocks import reusable_blocks
from kvroute_protocols.messages import Message
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Booking

MAX_STORED_RESPONSES = 200_000
# The waits between looks for a prompt's events, which can trail the reply.
EVENT_WAITS_S = (0.02, 0.1, 0.5)
# So that a late timer leaves no moment without credit.
_OVERLAP_S = 0.02

logger = logging.getLogger(__name__)


class ResponseStored(Message, kw_only=True):
    """From a router to the others, any of which may get the follow-up."""

    response_id: str
    worker: int
    tenant: str


class Owner(msgspec.Struct, frozen=True, gc=False):
    worker: int
    tenant: str


class StoredResponses:
    """The least recently used is forgotten first."""

    def __init__(self, tell_peers: Callable[[ResponseStored], None]) -> None:
        self._tell_peers = tell_peers
        self._owners: OrderedDict[str, Owner] = OrderedDict()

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


class Confirmations:
    """Credits a prompt that an exact engine has served until its events show it.

    If they never do, the engine made other tokens of the request than we did, or does not report salts. The
    placement is then remembered like an approximate one, so a conversation still stays on its engine.
    """

    def __init__(self, placer: Placer) -> None:
        self.unconfirmed = 0
        self._placer = placer

    def expect(self, booking: Booking, looks: int = 0) -> None:
        worker, prompt, placer = booking.worker, booking.prompt, self._placer
        if worker.gone or worker.approximate or prompt.opaque:
            return
        loop, size = asyncio.get_running_loop(), worker.card.block_size
        now = loop.time()
        indexed = placer.survey(prompt, np.array([worker.row]), now).indexed_tokens[0]
        if indexed >= reusable_blocks(prompt.num_tokens, size) * size:
            return
        if looks < len(EVENT_WAITS_S):
            placer.unconfirmed.remember(worker.row, booking.ids, now + EVENT_WAITS_S[looks] + _OVERLAP_S)
            loop.call_later(EVENT_WAITS_S[looks], self.expect, booking, looks + 1)
            return
        placer.unconfirmed.remember(worker.row, booking.ids, now + placer.settings.router_ttl_secs)
        self.unconfirmed += 1
        if self.unconfirmed.bit_count() == 1:
            logger.warning(
                "The events of %s do not show a prompt that it has served (%d such so far), so the placement "
                "is remembered instead. If this goes on, give kvroute its MODEL and --chat-template.",
                worker.card.engine_url,
                self.unconfirmed,
            )
