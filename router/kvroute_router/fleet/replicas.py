"""Routers tell each other what they book, so that each places by the whole load."""

import asyncio
import itertools

import msgspec

from kvroute_protocols.bus import Bus
from kvroute_protocols.codec import encode
from kvroute_protocols.peer_messages import Booked, BookingNews
from kvroute_router.core.load.booking import Booking, Prompt, chain_key
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.membership import Membership

BEATS_PER_TIMEOUT = 4
MAX_PEERS = 256
# Each message wakes NATS and every router. So the end of a prefill or a request waits this long for company,
# and meanwhile the others see a little too much load. A booking never waits: they would see too little.
ENDS_WAIT_S = 0.025


class _Peer(msgspec.Struct):
    """Another router, and the load that it has booked."""

    heard_at_s: float
    bookings: dict[int, Booking] = {}
    # On workers that this router has not heard from yet, as when it has just started.
    unbooked: dict[int, Booked] = {}


class Replicas:
    """Exchanges bookings with other routers. A router that hears of no other sends only its heartbeat."""

    def __init__(
        self, router_id: int, bus: Bus, subject: str, membership: Membership, placer: Placer, timeout_s: float
    ) -> None:
        self._router_id = router_id
        self._bus = bus
        self._subject = subject
        self._members = membership.members
        self._placer = placer
        self._timeout_s = timeout_s
        self.peers: dict[int, _Peer] = {}
        self._numbers: dict[Booking, int] = {}
        self._serial = itertools.count()
        self._news: BookingNews | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._beat_at_s = float("-inf")

    def on_booked(self, booking: Booking) -> None:
        self._numbers[booking] = next(self._serial)
        if self.peers:
            self._pending().booked.append(self._describe(booking))

    def on_prefilled(self, booking: Booking) -> None:
        if self.peers:
            self._pending(can_wait=True).prefilled.append(self._numbers[booking])

    def on_released(self, booking: Booking) -> None:
        number = self._numbers.pop(booking)
        if self.peers:
            self._pending(can_wait=True).released.append(number)

    def on_news(self, news: BookingNews, now: float) -> None:
        """Book and release what another router has. A router that is new to us is sent our bookings."""
        if news.router == self._router_id:
            return
        peer = self.peers.get(news.router)
        if peer is None:
            if len(self.peers) >= MAX_PEERS:
                return
            peer = self.peers[news.router] = _Peer(now)
            self._pending().booked.extend(map(self._describe, self._numbers))
            self._beat()
        elif self._router_id in news.resend:
            self._pending().booked.extend(map(self._describe, self._numbers))
        peer.heard_at_s = now
        # First, since a booking in the same message may be the next turn of one that has ended.
        self._end(peer, news, now)
        peer.unbooked |= {each.number: each for each in news.booked if each.number not in peer.bookings}
        for booked in list(peer.unbooked.values()):
            if member := self._members.get(booked.worker):
                del peer.unbooked[booked.number]
                chains = {chain_key(member.card, booked.model): booked.ids}
                prompt = Prompt(
                    model=booked.model,
                    num_tokens=booked.prompt_tokens,
                    chains=chains,
                    opaque=booked.opaque,
                    priority=booked.priority,
                )
                cached_tokens = min(booked.cached_tokens, booked.prompt_tokens)
                peer.bookings[booked.number] = self._placer.ledger.book(
                    member.worker,
                    prompt,
                    cached_tokens,
                    now,
                    own=False,
                    is_split=0 < cached_tokens == booked.prompt_tokens,
                )
        if any(number not in peer.bookings and number not in peer.unbooked for number in news.live or ()):
            self._pending().resend.append(news.router)
        if news.booked:
            self._end(peer, news, now)

    def _end(self, peer: _Peer, news: BookingNews, now: float) -> None:
        """End the prefills and the bookings that another router says are over."""
        for number in news.prefilled:
            if number in peer.bookings:
                self._placer.ledger.on_tokens(peer.bookings[number], 0, now)
        ended = (
            news.released if news.live is None else sorted({*peer.bookings, *peer.unbooked} - {*news.live})
        )
        for number in ended:
            peer.unbooked.pop(number, None)
            if number in peer.bookings:
                self._placer.ledger.release(peer.bookings.pop(number), now)

    def on_tick(self, now: float, paused_s: float) -> None:
        """Release the bookings of routers that have gone silent, and send our heartbeat when due."""
        for router_id, peer in list(self.peers.items()):
            peer.heard_at_s += paused_s
            if now - peer.heard_at_s > self._timeout_s:
                for booking in self.peers.pop(router_id).bookings.values():
                    self._placer.ledger.release(booking, now)
        self._placer.table.num_routers = 1 + len(self.peers)
        if now >= self._beat_at_s:
            self._beat_at_s = now + self._timeout_s / BEATS_PER_TIMEOUT
            self._beat()

    def close(self) -> None:
        """Send what is pending, or the others would keep it on their books until this router times out."""
        self._flush()

    def _beat(self) -> None:
        news = self._pending()
        shared = self._numbers if self.peers else {}
        news.live = list(shared.values())
        news.prefilled = [
            number for booking, number in shared.items() if booking.first_token_at_s is not None
        ]
        self._flush()

    def _describe(self, booking: Booking) -> Booked:
        """Return one of our bookings as other routers are told of it."""
        prompt = booking.prompt
        return Booked(
            self._numbers[booking],
            booking.worker.id,
            prompt.model,
            booking.ids,
            prompt.num_tokens,
            # Only a worker whose prefill another does has no token at all to compute.
            prompt.num_tokens - booking.prefill_tokens,
            prompt.opaque,
            prompt.priority,
        )

    def _pending(self, *, can_wait: bool = False) -> BookingNews:
        """Return the next message. Unless it can wait, it is sent at the end of this turn of the loop."""
        if self._news is None:
            self._news = BookingNews(router=self._router_id)
            self._timer = self._loop.call_later(ENDS_WAIT_S, self._flush)
        if not can_wait:
            self._loop.call_soon(self._flush)
        return self._news

    def _flush(self) -> None:
        news, self._news = self._news, None
        if self._timer is not None:
            self._timer.cancel()
        if news is not None:
            self._bus.publish(self._subject, encode(news))
