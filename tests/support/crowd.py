"""Workers that are only heartbeats, for a fleet of any size. Give the router a long liveness timeout."""

import asyncio
import itertools
import random

from msgspec.structs import replace

from kvroute_protocols.codec import encode
from kvroute_protocols.messages import Heartbeat, Load
from kvroute_protocols.subjects import Subjects

FIRST_ID = 4_000_000_000_000_000


class Crowd:
    """They copy the card of a real worker, whose tokenizer the router has, under the given model names."""

    def __init__(self, bus, card, count, models, **fields):
        card = replace(card, **fields)
        self._bus, self._beats, self._rng = bus, itertools.count(1), random.Random(0)
        cards = itertools.cycle([replace(card, model=replace(card.model, name=name)) for name in models])
        self.cards = {FIRST_ID + number: next(cards) for number in range(count)}

    async def beat(self, ids=None, **fields):
        """Each reports a new, random load."""
        for worker_id in self.cards if ids is None else ids:
            card, draw = self.cards[worker_id], self._rng.randrange
            beat = next(self._beats)
            load = Load(
                running=draw(40),
                waiting=draw(4),
                active_blocks=draw(card.num_blocks),
                queried_tokens=1000 * beat,
                hit_tokens=800 * beat + draw(100),
            )
            given = {"epoch": 1, "beat": beat, "progress": beat, "interval_s": 1, "load": load} | fields
            heartbeat = Heartbeat(worker=worker_id, card=card, **given)
            self._bus.publish(Subjects(card.namespace).heartbeats, encode(heartbeat))
        await asyncio.sleep(0)
