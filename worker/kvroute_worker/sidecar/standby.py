"""Of the sidecars that follow an engine, one speaks for it, so routers count it once.

Routers believe the heartbeat with the greatest (epoch, beat), and the sidecars go by the same rule: one that
hears a greater than its own stands by. It takes over when the speaker is silent, leaving, or alone in finding
the engine unwell, and when it knows the cache better or the engine falls to its own share.
"""

import asyncio
import secrets
from collections.abc import Callable

import msgspec

from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.codec import Reader
from kvroute_protocols.messages import MAX_PROCESS_ID, Heartbeat
from kvroute_protocols.subjects import Subjects

# Routers allow at least three, and a sidecar looks every 0.8.
TAKE_OVER_AFTER_BEATS = 2
# As long as routers remember a departed worker's epoch.
_REMEMBER_S = 60.0


class _Heard(msgspec.Struct):
    """Another sidecar's latest heartbeat for an engine."""

    heartbeat: Heartbeat
    at_s: float
    serving_at_s: float


class OtherSidecars:
    """What the other sidecars of the namespace have last said of each worker."""

    def __init__(self, bus: Bus, namespace: str, heartbeat_interval_s: float) -> None:
        self.own_id = 1 + secrets.randbelow(MAX_PROCESS_ID)
        # This process is stopping, and wants another to take over.
        self.is_leaving = False
        # By worker id. Called when another sidecar has spoken for that worker.
        self.listeners: dict[int, Callable[[], None]] = {}
        self._bus, self._max_step_s = bus, heartbeat_interval_s
        # How long this process had listened at the last interval, and the loop's time then.
        self._listened_s, self._interval_at_s = 0.0, asyncio.get_running_loop().time()
        self._subject = Subjects(namespace).heartbeats
        self._heard: dict[tuple[int, str], _Heard] = {}
        self._unsubscribe: Unsubscribe | None = None

    async def start(self) -> None:
        self._unsubscribe = await self._bus.subscribe(self._subject, Reader(Heartbeat, self._on_heartbeat))

    async def close(self) -> None:
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is not None:
            await unsubscribe()

    def on_interval(self) -> None:
        self._listened_s, self._interval_at_s = self._now_s(), asyncio.get_running_loop().time()

    def latest(self, worker_id: int, url: str) -> Heartbeat | None:
        heard = self._heard.get((worker_id, url))
        return None if heard is None else heard.heartbeat

    def has_speaker(self, worker_id: int, url: str, *, is_well: bool) -> bool:
        """Whether another sidecar reports this worker. `is_well` is whether we would say that it serves."""
        if (heard := self._heard.get((worker_id, url))) is None:
            return False
        if self.is_leaving:
            return True
        if heard.heartbeat.is_leaving and is_well:
            return False
        quiet_s = self._now_s() - (heard.serving_at_s if is_well else heard.at_s)
        return quiet_s < TAKE_OVER_AFTER_BEATS * heard.heartbeat.interval_s

    def forget(self, worker_id: int, url: str) -> None:
        self._heard.pop((worker_id, url), None)

    def _now_s(self) -> float:
        """Return the time without this process's own pauses, in which no other could have been heard."""
        since_s = asyncio.get_running_loop().time() - self._interval_at_s
        return self._listened_s + min(since_s, self._max_step_s)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Remember another sidecar's newest heartbeat for a rank, and tell our own follower of it."""
        if not heartbeat.card.engine_url or heartbeat.sidecar == self.own_id:
            return
        now, key = self._now_s(), (heartbeat.worker, heartbeat.card.engine_url)
        before = self._heard.get(key)
        if before is not None and heartbeat.age <= before.heartbeat.age:
            return
        is_well = heartbeat.state == "serving" and not heartbeat.problem
        serving_at_s = now if is_well or before is None else before.serving_at_s
        self._heard.pop(key, None)
        self._heard[key] = _Heard(heartbeat, now, serving_at_s)
        while now - self._heard[oldest := next(iter(self._heard))].at_s > _REMEMBER_S:
            del self._heard[oldest]
        if (listener := self.listeners.get(heartbeat.worker)) is not None:
            listener()
