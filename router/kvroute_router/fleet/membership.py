"""Discovery and liveness, from heartbeats alone."""

import logging
from collections.abc import Callable

import numpy as np

from kvroute_protocols.bus import Bus
from kvroute_protocols.messages import EngineInquiry, Heartbeat
from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.member import FAILURES_TO_SIDELINE, Member
from kvroute_router.settings.router import RouterSettings

MAX_WORKERS = 8192
# A departed worker's late heartbeats are told from a return for this long. After that even an older epoch is
# believed, in case its machine's clock was put back.
REMEMBER_DEPARTED_S = 60.0
# A worker that beats slowly is still allowed to miss a few.
MIN_MISSED_BEATS = 3
# The share of --stall-timeout after which a quiet outside engine is probed.
PROBE_AFTER_SHARE = 1 / 3

logger = logging.getLogger(__name__)
Listeners = list[Callable[[Member], None]]


class Membership:
    """Keeps the workers that are alive, and tells listeners when they join, change or leave."""

    def __init__(self, settings: RouterSettings, bus: Bus, placer: Placer) -> None:
        self._settings = settings
        self.failover_timeout_s = settings.failover_timeout
        self._bus = bus
        self._placer = placer
        self.members: dict[int, Member] = {}
        self.on_join: Listeners = []
        self.on_beat: Listeners = []
        # Its card or its state has changed.
        self.on_change: Listeners = []
        self.on_stall: Listeners = []
        self.on_leave: Listeners = []
        self._departed: dict[int, tuple[tuple[int, int], float]] = {}

    def timeout_s(self, member: Member) -> float:
        return max(self._settings.liveness_timeout, MIN_MISSED_BEATS * member.heartbeat.interval_s)

    def is_heard(self, rows: Ints, now: float) -> Flags:
        """Return which of these workers have spoken within half their timeout."""
        members = (self.members[self._placer.table[row].id] for row in rows.tolist())
        return np.array([now - each.heard_at_s < self.timeout_s(each) / 2 for each in members], np.bool_)

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        """Add, update or remove the worker that sent a heartbeat, and take in the load that it reports."""
        prefix = self._settings.namespace_prefix
        if (prefix and not heartbeat.card.namespace.startswith(prefix)) or self._is_late(heartbeat):
            return
        member = self.members.get(heartbeat.worker)
        if member is not None and member.heartbeat.epoch != heartbeat.epoch:
            self._remove(member, "restarted", now)
            member = None
        if heartbeat.state == "gone":
            if member is not None:
                self._remove(member, "left", now)
            self._remember(heartbeat, now)
            return
        is_new_reading = member is None or heartbeat.progress != member.heartbeat.progress
        if member is None:
            if len(self.members) >= MAX_WORKERS:
                return
            member = self._add(heartbeat, now)
        else:
            self._update(member, heartbeat, now)
        self._judge_cache_knowledge(member)
        self._placer.table.copy_token_s[member.worker.row] = max(0.0, heartbeat.load.copy_token_s)
        self._placer.table.set_usable_blocks(member.worker, heartbeat.load.usable_blocks)
        if heartbeat.card.engine_url:
            self._placer.ledger.on_outside_load(member.worker, heartbeat.load, now)
            is_new_reading &= not heartbeat.is_paused
            self._placer.ledger.learn_slots(member.worker, heartbeat.load, is_new=is_new_reading, now=now)
        _tell(self.on_beat, member)

    def on_tick(self, now: float, paused_s: float) -> None:
        """Drop silent workers. `paused_s` is how long this process was not listening, which is excused."""
        connected = self._bus.connected
        for member in list(self.members.values()):
            member.heard_at_s += paused_s
            member.progressed_at_s += paused_s
            if not connected and member.card.engine_url:
                # It is reached over HTTP, so it can be served from the last known state.
                member.heard_at_s = member.progressed_at_s = now
                self._judge_cache_knowledge(member)
            if now - member.heard_at_s > self.timeout_s(member):
                self._remove(member, "went silent", now)
            elif member.sidelined_until_s is not None and now >= member.sidelined_until_s:
                member.sidelined_until_s = None
                _tell(self.on_change, member)
        while self._departed and now - next(iter(self._departed.values()))[1] > REMEMBER_DEPARTED_S:
            del self._departed[next(iter(self._departed))]

    def ranks_of(self, member: Member) -> list[Member]:
        """Return the workers that fail together with this one: itself, and all that share its URL."""
        url = member.card.engine_url
        others = (each for each in self.members.values() if each is not member) if url else ()
        return [member, *(each for each in others if each.card.engine_url == url)]

    def sideline(self, member: Member, now: float) -> None:
        """Rest every rank of an engine that takes no connections."""
        for rank in self.ranks_of(member):
            self.blame(rank, now, FAILURES_TO_SIDELINE)

    def blame(self, member: Member, now: float, failures: int = 1) -> None:
        """Count a failure that was the worker's own."""
        before = member.state
        member.on_failure(now, failures)
        if member.state != before and not member.worker.gone:
            logger.warning("Worker %s is failing and is sidelined for a while.", member.name)
            _tell(self.on_change, member)

    def cordon(self, member: Member, cordoned: bool) -> None:
        member.cordoned = cordoned
        _tell(self.on_change, member)

    def _is_late(self, heartbeat: Heartbeat) -> bool:
        if member := self.members.get(heartbeat.worker):
            return heartbeat.age <= member.heartbeat.age
        departed = self._departed.get(heartbeat.worker)
        return departed is not None and heartbeat.age <= departed[0]

    def _add(self, heartbeat: Heartbeat, now: float) -> Member:
        worker = self._placer.ledger.add_worker(heartbeat.worker, heartbeat.card)
        member = self.members[worker.id] = Member(worker, heartbeat, self._bus, now)
        logger.info("Worker %s joined with model %r.", member.name, member.card.model.name)
        _tell(self.on_join, member)
        return member

    def _update(self, member: Member, heartbeat: Heartbeat, now: float) -> None:
        """Take in a known worker's heartbeat, and tell the listeners if it has changed or stalled."""
        before = member.state, member.card
        has_work = bool(heartbeat.load.running or heartbeat.load.waiting)
        has_progressed = heartbeat.progress != member.heartbeat.progress
        if heartbeat.card.engine_url:
            # A hung engine's figures stand still, so they may never show what we have sent it.
            has_work = has_work or self._has_requests(member)
            has_progressed |= self._note_replies(member, now)
        if has_progressed or not has_work:
            member.progressed_at_s = now
        member.heartbeat, member.heard_at_s = heartbeat, now
        # A stalled outside engine gets requests when there is no other, and those must not wait for ever.
        may_stall = not member.stalled or bool(heartbeat.card.engine_url)
        stalls = may_stall and now - member.progressed_at_s > self._settings.stall_timeout
        member.stalled = stalls or (member.stalled and not has_progressed)
        if stalls:
            member.progressed_at_s = now
        if heartbeat.card.engine_url:
            self._inquire(member, now)
        if heartbeat.card != member.card:
            self._placer.table.set_card(member.worker, heartbeat.card)
        if (member.state, member.card) != before:
            _tell(self.on_change, member)
        if stalls:
            logger.warning("Worker %s has work but finishes no step; its requests move.", member.name)
            _tell(self.on_stall, member)

    def _has_requests(self, member: Member) -> bool:
        return bool(self._placer.table.requests[member.worker.row])

    def _note_replies(self, member: Member, now: float) -> bool:
        """Return whether an outside engine's replies since its last heartbeat show that it takes steps."""
        bookings = self._placer.ledger.bookings[member.worker.row]
        has_streamed = any(
            each.output_tokens and each.last_token_at_s >= member.heard_at_s for each in bookings
        )
        has_replied, member.has_replied = member.has_replied, False
        if has_streamed or has_replied:
            member.replied_at_s = now
        # A hung engine's HTTP server can still count tokens, so a reply is the proof of last resort.
        return has_streamed or (has_replied and member.heartbeat.is_silent)

    def _inquire(self, member: Member, now: float) -> None:
        quiet_s = now - member.progressed_at_s
        wants_probe = member.stalled or quiet_s > PROBE_AFTER_SHARE * self._settings.stall_timeout
        has_requests = self._has_requests(member)
        if wants_probe or (has_requests and member.heartbeat.state == "draining"):
            member.send(EngineInquiry(has_requests=has_requests, wants_probe=wants_probe))

    def _judge_cache_knowledge(self, member: Member) -> None:
        """Note whether the index of this worker is approximate, with the reason and the remedy."""
        heartbeat = member.heartbeat
        if not self._settings.placement.follows_events:
            member.approximate = (
                "This router does not follow block events.",
                "Start it with --router-kv-events and an overlap score weight above 0.",
            )
        elif not self._bus.connected:
            member.approximate = "NATS is unreachable.", "Bring NATS back; the router reconnects by itself."
        elif heartbeat.approximate_reason:
            member.approximate = heartbeat.approximate_reason, heartbeat.approximate_remedy
        else:
            member.approximate = None
        is_followed = self._settings.placement.follows_events and self._bus.connected
        member.worker.approximate = bool(member.approximate) and not (is_followed and heartbeat.trust_events)
        # Its events are still followed, and a prompt that they do not show is remembered.
        member.approximate = member.approximate or member.token_doubt

    def _remove(self, member: Member, what_happened: str, now: float) -> None:
        """Take a worker out of the fleet, log what happened to it, and tell the listeners."""
        logger.log(
            logging.INFO if what_happened == "left" else logging.WARNING,
            "Worker %s %s.",
            member.name,
            what_happened,
        )
        del self.members[member.id]
        self._remember(member.heartbeat, now)
        self._placer.ledger.remove_worker(member.worker)
        _tell(self.on_leave, member)

    def _remember(self, heartbeat: Heartbeat, now: float) -> None:
        self._departed.pop(heartbeat.worker, None)
        self._departed[heartbeat.worker] = heartbeat.age, now
        if len(self._departed) > MAX_WORKERS:
            del self._departed[next(iter(self._departed))]


def _tell(listeners: Listeners, member: Member) -> None:
    for listener in listeners:
        listener(member)
