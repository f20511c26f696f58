"""Keeps requests away from blocks that a decode engine may have read after their lease had ended.

An engine that freezes with a handle may use it when it thaws, before it sees that the request was given up.
It then caches whatever the prefill engine has put there since, under the first prompt's ids.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from kvroute_protocols.blocks import ID_BYTES, derive_salt
from kvroute_protocols.doubted_blocks import BlocksDoubted
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.engine_client.liveness import SILENCE_S, Outcome

# Beyond this, the oldest is forgotten.
MAX_DOUBTS = 4096
# An engine that has served for this long since a doubt arose has announced whatever it read.
_SETTLED_S = 60.0

logger = logging.getLogger(__name__)


class Doubts:
    """Gives the prompts that have a doubted block another salt on that engine."""

    def __init__(
        self, placer: Placer, client: EngineClient, tell_peers: Callable[[BlocksDoubted], None]
    ) -> None:
        self.placer, self._client, self._tell_peers = placer, client, tell_peers
        # By their salts, each with the time at which it arose.
        self._doubts: OrderedDict[str, tuple[BlocksDoubted, float]] = OrderedDict()

    def on_abandoned(self, member: Member, booking: Booking, expires_at_s: float) -> None:
        """Doubt what a request would have read, unless the engine answers before the handle expires."""
        position = min(booking.cached_tokens, indexed_tokens(self.placer, booking)) // member.card.block_size
        # Under an earlier doubt's salt, the index says nothing of what the engine had.
        position = min([position, *(each.position for each, _ in self._about(member, booking))])
        if not (block := booking.ids[position * ID_BYTES : (position + 1) * ID_BYTES]):
            return
        salt = self._client.rng.randbytes(16).hex()
        doubt = BlocksDoubted(worker=member.id, position=position, block=block, salt=salt)
        loop = asyncio.get_running_loop()

        def on_outcome(outcome: Outcome) -> None:
            if outcome != "silent" and loop.time() < expires_at_s:
                self._doubts.pop(salt, None)
                return
            logger.warning("Worker %s may read a transfer too late, so its blocks are avoided.", member.name)
            self._tell_peers(doubt)

        self.on_news(doubt)
        self._client.liveness.ask(member, min(SILENCE_S, expires_at_s - loop.time()), on_outcome)

    def on_news(self, doubt: BlocksDoubted) -> None:
        self._doubts[doubt.salt] = doubt, asyncio.get_running_loop().time()
        if len(self._doubts) > MAX_DOUBTS:
            self._doubts.popitem(last=False)

    def salt_for(self, member: Member, booking: Booking, salt: str) -> str | None:
        """Return the salt that the prompt needs on this engine, or None if its own will do."""
        for doubt, since_s in self._about(member, booking):
            is_known = not (member.approximate or booking.prompt.opaque or booking.worker.sync.resyncing)
            is_held = indexed_tokens(self.placer, booking) > doubt.position * member.card.block_size
            # A survey leaves out the block with a prompt's last token.
            is_last = (doubt.position + 1) * member.card.block_size == booking.prompt.num_tokens
            if is_held or is_last or not is_known or member.replied_at_s < since_s + _SETTLED_S:
                return derive_salt(salt, doubt.salt)
            del self._doubts[doubt.salt]
        return None

    def _about(self, member: Member, booking: Booking) -> list[tuple[BlocksDoubted, float]]:
        """Return the doubts that touch a prompt on this engine, the newest first."""
        return [
            (doubt, since_s)
            for doubt, since_s in reversed(self._doubts.values())
            if doubt.worker == member.id and booking.ids.startswith(doubt.block, doubt.position * ID_BYTES)
        ]


def indexed_tokens(placer: Placer, booking: Booking) -> int:
    """Return how much of a booked prompt its worker's events have confirmed."""
    if booking.worker.gone:
        return 0
    found = placer.survey(booking.prompt, np.array([booking.worker.row]), asyncio.get_running_loop().time())
    return int(found.indexed_tokens[0])
