"""Prompts that an outside engine has served, and whose events have not come yet."""

import asyncio
import logging

import numpy as np

from kvroute_protocols.blocks import reusable_blocks
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.placer import Placer

# The waits between looks for a prompt's events, which can trail the reply.
EVENT_WAITS_S = (0.02, 0.1, 0.5)
# So that a late timer leaves no moment without credit.
_OVERLAP_S = 0.02
logger = logging.getLogger(__name__)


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
