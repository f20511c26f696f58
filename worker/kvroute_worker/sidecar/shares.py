"""Divides the engines among the sidecars of a namespace, with no leader.

Each sidecar tells the others which engines it could follow. For each engine they all put those sidecars in
the same order, by rendezvous hashing, and the first two follow it. So a sidecar that comes or goes moves only
its own share. One that loses its place stays until those before it know the cache as well as it does.
"""

import asyncio
from collections.abc import Collection, Iterable
from functools import lru_cache
from hashlib import blake2b

import msgspec

from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.peer_messages import SidecarShare
from kvroute_protocols.subjects import Subjects

# A speaker and a spare.
FOLLOWERS = 2
MAX_SIDECARS = 256
# A sidecar that has missed this many of its messages has gone.
_MISSED_SHARES = 6
# For this many intervals, all sidecars with our sources are taken to list an engine that is new to us.
_NEW_INTERVALS = 4


class _Peer(msgspec.Struct):
    """Another sidecar's share of the engines, and how long it has been silent."""

    share: SidecarShare
    # Counted only while we listen, so that neither an outage of NATS nor a pause of ours makes it seem gone.
    silent_s: float = 0.0


class Shares:
    """Knows the other sidecars' shares, and so which engines, by URL, are this one's."""

    def __init__(self, bus: Bus, namespace: str, own_id: int, sources: list[str], interval_s: float) -> None:
        self._bus, self._subject = bus, Subjects(namespace).shares
        self._own = SidecarShare(sidecar=own_id, interval_s=interval_s, sources=sorted(sources))
        self._peers: dict[int, _Peer] = {}
        self._new_until_s: dict[str, float] = {}
        self._unsubscribe: Unsubscribe | None = None

    async def start(self) -> None:
        self._unsubscribe = await self._bus.subscribe(self._subject, Reader(SidecarShare, self._on_share))
        self._publish()

    async def close(self) -> None:
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is not None:
            self.withdraw()
            await unsubscribe()

    def withdraw(self) -> None:
        """Tell the others to take this sidecar's share."""
        self._own = SidecarShare(sidecar=self._own.sidecar, interval_s=self._own.interval_s)
        self._publish()

    def on_listed(self, urls: Iterable[str]) -> None:
        until_s = asyncio.get_running_loop().time() + _NEW_INTERVALS * self._own.interval_s
        self._new_until_s = {url: self._new_until_s.get(url, until_s) for url in urls}

    def on_interval(
        self, able: Iterable[str], known: Iterable[str], endpoints: Iterable[tuple[str, str]]
    ) -> None:
        """Say what this sidecar could follow, knows and reads (as in SidecarShare), and drop silent ones."""
        self._own.able, self._own.known = set(map(_key, able)), set(map(_key, known))
        self._own.endpoints = [(_key(endpoint), _key(url)) for endpoint, url in endpoints]
        self._publish()
        for sidecar, peer in list(self._peers.items()) if self._bus.connected else ():
            peer.silent_s += self._own.interval_s
            if peer.silent_s > _MISSED_SHARES * max(peer.share.interval_s, self._own.interval_s):
                del self._peers[sidecar]

    def place(self, url: str) -> int:
        """Return how many sidecars come before this one for an engine."""
        is_new = bool(self._own.sources) and asyncio.get_running_loop().time() < self._new_until_s.get(url, 0)
        return len(self._before_us(url, presumes=is_new))

    def can_leave(self, url: str, *, knows_cache: bool) -> bool:
        """Whether enough sidecars before this one have the engine, and know no less of its cache."""
        before = self._before_us(url)
        return sum(not knows_cache or _key(url) in share.known for share in before) >= FOLLOWERS

    def has_others(self, url: str) -> bool:
        return bool(self._able(url))

    def comes_before(self, sidecar: int, url: str) -> bool:
        """Whether this sidecar should speak in place of that one. Of only two, the present speaker stays."""
        return _weight(self._own.sidecar, url) > _weight(sidecar, url) and len(self._able(url)) >= FOLLOWERS

    def contested(self, endpoints: Collection[str]) -> set[str]:
        """Return those of these event endpoints that any sidecars read for more than one engine."""
        shares = [self._own, *(peer.share for peer in self._peers.values())]
        first: dict[int, int] = {}
        keys = {key for each in shares for key, url in each.endpoints if first.setdefault(key, url) != url}
        return {endpoint for endpoint in endpoints if _key(endpoint) in keys} if keys else set()

    def _able(self, url: str, *, presumes: bool = False) -> list[SidecarShare]:
        key, sources = _key(url), self._own.sources
        shares = (peer.share for peer in self._peers.values())
        return [share for share in shares if key in share.able or (presumes and share.sources == sources)]

    def _before_us(self, url: str, *, presumes: bool = False) -> list[SidecarShare]:
        own = _weight(self._own.sidecar, url)
        return [share for share in self._able(url, presumes=presumes) if _weight(share.sidecar, url) > own]

    def _on_share(self, share: SidecarShare) -> None:
        is_new = share.sidecar not in self._peers
        if share.sidecar == self._own.sidecar or (is_new and len(self._peers) >= MAX_SIDECARS):
            return
        self._peers[share.sidecar] = _Peer(share)
        if is_new:
            # A sidecar that is starting then need not wait an interval to learn of this one.
            self._publish()

    def _publish(self) -> None:
        self._bus.publish(self._subject, encode(self._own))


@lru_cache(maxsize=2**15)
def _key(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


@lru_cache(maxsize=2**16)
def _weight(sidecar: int, url: str) -> bytes:
    return blake2b(f"{sidecar} {url}".encode(errors="replace"), digest_size=16).digest()
