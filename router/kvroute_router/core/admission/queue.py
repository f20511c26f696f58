"""One model's admission: a request is placed at once, waits for cache room or for compute, or is refused."""

import itertools
import math

from kvroute_router.core.admission.flood import Flood
from kvroute_router.core.admission.line import Lane, Line, Placed, Waiter, WaitReason
from kvroute_router.core.admission.pacing import Pacing, backlogged
from kvroute_router.core.admission.room import TURN_AFTER_S, home_row, needs_room, rows_with_room
from kvroute_router.core.admission.rules import BacklogRule, QueueThreshold
from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.load.demand import Waiting
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Refusal
from kvroute_router.settings.placement import NO_THRESHOLDS

# In a flood the newest go first, and one that has not gone in this time is refused.
FLOOD_WAIT_S = 2.0
# Past this share of its time limit a prompt stops waiting for room: a slow reply is better than none.
ROOM_WAIT_SHARE = 0.85
# How far down the line to look for a prompt that can go.
LOOKAHEAD = 16


class Queue:
    """Holds the requests that cannot be placed yet, and places them in a fair order.

    While anyone waits, call `on_tick` regularly. Call `release_waiters` when a prefill or a request has
    ended, and at `rule.ready_at_s`.
    """

    def __init__(self, placer: Placer) -> None:
        self._placer, self._ledger, self._table = placer, placer.ledger, placer.table
        self.thresholds = placer.settings.busy
        self._max_length, self._max_wait_s = placer.settings.queue_limits
        self.lines: dict[WaitReason, Line] = {"cache": Line(), "compute": Line()}
        self._rule = _rule_type(placer)(placer)
        self._flood = Flood()
        self.suspended_until_s = -math.inf

    def __len__(self) -> int:
        return len(self.lines["cache"]) + len(self.lines["compute"])

    def waiting(self) -> Waiting:
        cache_tokens = sum(waiter.prompt.num_tokens for waiter in self.lines["cache"])
        # Under a threshold of the user's, a waiter is not matched until its turn.
        tokens = sum(waiter.uncached_tokens or waiter.prompt.num_tokens for waiter in self.lines["compute"])
        return Waiting(requests=len(self), prefill_tokens=tokens, cache_tokens=cache_tokens)

    @property
    def rule(self) -> BacklogRule:
        """The rule that goes with the placer's policy, which an operator can switch."""
        if type(self._rule) is not (wanted := _rule_type(self._placer)):
            self._rule = wanted(self._placer)
        return self._rule

    def workers_for_now(self, prompt: Prompt, rows: Ints, now: float) -> Ints:
        """Return those of `rows` on which a request may be placed at once. If none, `submit` it."""
        self._ledger.end_unseen_prefills(now)
        if len(self) or now < self.suspended_until_s or self.rule.is_backlogged(rows, now):
            return rows[:0]
        if not self._placer.admits:
            return rows
        session = self._ledger.sessions.open(prompt, now)
        if needs_room(self._ledger, prompt, session):
            rows = rows_with_room(self._ledger, prompt, session, self._not_busy(rows), now)
        self._ledger.sessions.close(session)
        return rows

    def suspend(self, until_s: float) -> None:
        """Place nobody until then, as when a stream that lost its worker is to get the next place."""
        self.suspended_until_s = max(self.suspended_until_s, until_s)

    def submit(self, waiter: Waiter, now: float) -> None:
        """Place a request, refuse it or put it in line. Its answer goes to `waiter.deliver`."""
        rows = waiter.rows()
        self._ledger.end_unseen_prefills(now)
        if self._placer.admits:
            waiter.session = self._ledger.sessions.open(waiter.prompt, now)
        is_suspended = now < self.suspended_until_s
        if self._all_busy(rows):
            self._place(waiter, rows, now)
        elif self.lines["cache"] and not is_suspended and len(home := home_row(waiter, self._not_busy(rows))):
            # There is no room to move to, and its turn is cheap as long as it does not wait to be evicted.
            self._place(waiter, home, now)
        elif not len(with_room := self._with_room(waiter, rows, now)):
            self._join("cache", waiter, now)
        elif self.lines["compute"] or is_suspended or self.rule.is_backlogged(rows, now):
            self._join("compute", waiter, now)
        else:
            self._place(waiter, with_room, now)

    def withdraw(self, waiter: Waiter) -> None:
        """Take a request out of line, if it is in one."""
        if waiter.reason is not None and self.lines[waiter.reason].remove(waiter):
            self._ledger.sessions.close(waiter.session)
            if waiter.reason == "compute":
                self._flood.on_lost()

    def refuse_all(self, refusal: Refusal) -> None:
        for waiter in [waiter for line in self.lines.values() for waiter in line]:
            self._refuse(waiter, refusal)

    def release_waiters(self, now: float) -> None:
        """Place those who wait for compute, for as long as a worker is ready."""
        self.rule.begin_round()
        if now >= self.suspended_until_s:
            self._ledger.end_unseen_prefills(now)
            self._ledger.sessions.expire(now)
            self._release_for_compute(now)

    def on_tick(self, now: float) -> None:
        waiters = [waiter for line in self.lines.values() for waiter in line]
        for waiter in waiters:
            if now - waiter.arrived_at_s >= self._max_wait_s:
                self._refuse(waiter, Refusal("queue_timeout"))
        if self.lines["compute"] and self._placer.admits:
            self._flood.on_tick(now)
            self.rule.on_tick(now)
            self._shed(now)
        self.release_waiters(now)
        # Only here: room comes with time, as idle conversations lose theirs, and looking for it is costly.
        if now >= self.suspended_until_s:
            self._release_for_cache(now)

    def _release_for_cache(self, now: float) -> None:
        line = self.lines["cache"]
        for waiter in list(itertools.islice(line, LOOKAHEAD)):
            if not self._all_busy(rows := waiter.rows()):
                if len(rows := self._with_room(waiter, rows, now)):
                    rows = rows[~backlogged(self._table, rows, now)]
                if not len(rows):
                    if now - waiter.arrived_at_s >= TURN_AFTER_S:
                        # Smaller prompts would otherwise take each bit of room as it comes.
                        return
                    continue
            booking = self._place(waiter, rows, now)
            line.grant(waiter, booking.prefill_tokens if booking else 0)

    def _release_for_compute(self, now: float) -> None:
        line, passed_over = self.lines["compute"], set[Lane]()
        while len(passed_over) < LOOKAHEAD and (lane := line.next_lane(passed_over)):
            waiter = lane[0]
            if self._flood.is_from(waiter.tenant):
                waiter = max(lane, key=lambda each: each.arrived_at_s + each.head_start_s)
            rows, is_owed, booking = waiter.rows(), line.is_owed(waiter), None
            if self._all_busy(rows):
                self._place(waiter, rows, now)
            elif not len(rows := self._with_room(waiter, rows, now)):
                line.remove(waiter)
                self._flood.on_served(waiter.tenant)
                waiter.reason, waiter.lane = "cache", (waiter.tenant, 0)
                self.lines["cache"].add(waiter)
                continue
            elif (closed := ~self._rule.ready_workers(rows, waiter, is_owed, now)).all():
                if not self._rule.allows_bypass():
                    return
                # Another lane may have a prompt short enough to pass.
                passed_over.add(waiter.lane)
                continue
            elif booking := self._place(waiter, rows, now, closed):
                has_rivals = any(tenant != waiter.tenant for tenant, _ in line.lanes)
                self._rule.on_booked(booking, now - waiter.arrived_at_s, alone=is_owed and has_rivals)
            line.grant(waiter, booking.prefill_tokens if booking else 0)
            self._flood.on_served(waiter.tenant)

    def _shed(self, now: float) -> None:
        """Refuse a flood's requests, except those that came before it and enough to feed each worker."""
        for (tenant, _), lane in list(self.lines["compute"].lanes.items()):
            if self._flood.is_from(tenant):
                for waiter in lane[: -len(lane[0].rows())]:
                    if self._flood.since_s <= waiter.arrived_at_s <= now - FLOOD_WAIT_S:
                        self._refuse(waiter, Refusal("overloaded"))

    def _with_room(self, waiter: Waiter, rows: Ints, now: float) -> Ints:
        can_wait = self._placer.admits and now - waiter.arrived_at_s < ROOM_WAIT_SHARE * self._max_wait_s
        if can_wait and needs_room(self._ledger, waiter.prompt, waiter.session):
            rows = self._not_busy(rows)
            return rows_with_room(self._ledger, waiter.prompt, waiter.session, rows, now, waiter)
        return rows

    def _all_busy(self, rows: Ints) -> bool:
        """Return whether every worker is over a busy threshold, in which case the refusal comes at once."""
        return not len(self._not_busy(rows))

    def _not_busy(self, rows: Ints) -> Ints:
        return rows if self.thresholds == NO_THRESHOLDS else rows[~self._placer.busy(rows, self.thresholds)]

    def _join(self, reason: WaitReason, waiter: Waiter, now: float) -> None:
        waiter.reason, waiter.lane = reason, (waiter.tenant, 0)
        if reason == "compute":
            self._flood.on_arrived(waiter.tenant, now)
            waiter.lane = waiter.tenant, self.rule.size_class(waiter, now)
        (line := self.lines[reason]).add(waiter)
        if line.lanes[waiter.lane][0] is waiter:
            self.release_waiters(now)
        if len(self) > self._max_length:
            self._refuse(max(self.lines.values(), key=len).last_of_longest(), Refusal("queue_full"))

    def _refuse(self, waiter: Waiter, refusal: Refusal) -> None:
        self.withdraw(waiter)
        waiter.deliver(refusal)

    def _place(self, waiter: Waiter, rows: Ints, now: float, closed: Flags | None = None) -> Booking | None:
        """Book the request on the best of these workers, and deliver that or the refusal."""
        decision, booking = self._placer.choose(waiter.prompt, rows, now, self.thresholds, closed), None
        if isinstance(decision, Refusal):
            waiter.deliver(decision)
        else:
            booking = self._ledger.book(decision.worker, waiter.prompt, decision.cached_tokens, now)
            waiter.deliver(Placed(decision, booking))
        self._ledger.sessions.close(waiter.session)
        return booking


def _rule_type(placer: Placer) -> type[BacklogRule]:
    if placer.settings.router_queue_threshold is not None:
        return QueueThreshold
    return Pacing if placer.admits else BacklogRule
