"""Admission to a set of workers: a request is placed, waits for cache room or for compute, or is refused."""

import itertools
import math

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.flood import Flood
from kvroute_router.core.admission.line import RANKS, Lane, Line, Placed, Waiter, WaitReason
from kvroute_router.core.admission.pacing import Pacing, backlogged, has_space
from kvroute_router.core.admission.retries import VacatedPlaces
from kvroute_router.core.admission.room import (
    home_row,
    is_due,
    is_overdue,
    needs_room,
    rows_for_batch,
    rows_with_room,
)
from kvroute_router.core.admission.rules import BacklogRule, QueueThreshold
from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.load.booking import Booking, Prompt, Session
from kvroute_router.core.load.demand import Waiting
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Refusal
from kvroute_router.settings.placement import NO_THRESHOLDS, BusyThresholds

BATCH_TIMEOUT_S = 86_400.0
# Past this share of its time limit a prompt stops waiting for room: a slow reply is better than none.
ROOM_WAIT_SHARE = 0.85
# How far down the line to look for a prompt that can go.
LOOKAHEAD = 16
# For fair shares, a token of the reply counts as this many of the prompt.
REPLY_TOKEN_WEIGHT = 2


class Queue:
    """Holds the requests that cannot be placed yet, and places them in a fair order.

    While anyone waits, call `on_tick` regularly. Call `release_waiters` when a prefill or a request has
    ended, and at `rule.ready_at_s`.
    """

    def __init__(self, placer: Placer, outage_s: float = 0.0) -> None:
        """Those in line sit out `outage_s` without any worker, as they would have on a worker."""
        self._placer, self._ledger, self._table = placer, placer.ledger, placer.table
        self._max_length, max_wait_s = placer.settings.queue_limits
        self._max_wait_s = {"high": max_wait_s, "normal": max_wait_s, "batch": BATCH_TIMEOUT_S}
        # Batch requests stay in the line for compute whatever they wait for, since they need both at once.
        self.lines: dict[WaitReason, Line] = {"cache": Line(), "compute": Line()}
        # The same waiters, in order of arrival. Dictionaries as ordered sets.
        self._waiters: dict[PriorityClass, dict[Waiter, None]] = {priority: {} for priority in RANKS}
        self._rule = _rule_type(placer)(placer)
        self._floods: dict[PriorityClass, Flood] = {"high": Flood(), "normal": Flood()}
        self._vacated = VacatedPlaces()
        self._outage_s = outage_s
        self._no_workers_since_s: dict[str, float] = {}
        self.suspended_until_s = -math.inf

    def __len__(self) -> int:
        return sum(map(len, self._waiters.values()))

    def waiting(self) -> Waiting:
        """Sum up the work that waits. Batch work is left out: it is no reason for more workers."""
        waiters = [*self._waiters["high"], *self._waiters["normal"]]
        cache_tokens = sum(each.prompt.num_tokens for each in waiters if each.reason == "cache")
        tokens = sum(each.uncached_tokens for each in waiters if each.reason == "compute")
        return Waiting(requests=len(waiters), prefill_tokens=tokens, cache_tokens=cache_tokens)

    @property
    def rule(self) -> BacklogRule:
        """The rule that goes with the placer's policy, which an operator can switch."""
        if type(self._rule) is not (wanted := _rule_type(self._placer)):
            self._rule = wanted(self._placer)
        return self._rule

    def workers_for_now(self, prompt: Prompt, rows: Ints, thresholds: BusyThresholds, now: float) -> Ints:
        """Return those of `rows` on which a request may be placed at once. If none, `submit` it."""
        self._ledger.end_unseen_prefills(now)
        rows = self._placer.splitter.usable(prompt, rows)
        if self._waiters["normal"] or self._waiters["high"] or self._must_wait(prompt, rows, now):
            return rows[:0]
        if not self._placer.admits:
            return rows
        session = self._ledger.sessions.open(prompt, now)
        if needs_room(self._ledger, prompt, session):
            rows = rows_with_room(self._ledger, prompt, session, self._not_busy(rows, thresholds), now)
        elif self._stays_home(session):
            rows = rows[:0]
        self._ledger.sessions.close(session)
        return rows

    def suspend(self, until_s: float) -> None:
        """Place nobody until then, as when a stream that lost its worker is to get the next place."""
        self.suspended_until_s = max(self.suspended_until_s, until_s)

    def submit(self, waiter: Waiter, now: float) -> None:
        """Place a request, refuse it or put it in line. Its answer goes to `waiter.deliver`."""
        prompt, rows, waiter.since_s = waiter.prompt, self._rows(waiter), self._vacated.take(waiter)
        self._ledger.end_unseen_prefills(now)
        if self._placer.admits:
            waiter.session = self._ledger.sessions_of(prompt).open(prompt, now)
        is_batch, usable = prompt.priority == "batch", self._not_busy(rows, waiter.thresholds)
        if not len(usable):
            self._place(waiter, rows, now)
        elif (is_batch or self._stays_home(waiter.session)) and len(home := home_row(waiter, usable)):
            if is_batch or now < self.suspended_until_s or not has_space(self._table, home.item()):
                self._join("compute", waiter, now, home.item())
            else:
                self._place(waiter, home, now)
        elif not (is_batch or len(rows := self._with_room(waiter, rows, now))):
            self._join("cache", waiter, now)
        elif self.lines["compute"].has_any_before(prompt.priority) or self._must_wait(prompt, usable, now):
            self._join("compute", waiter, now)
        else:
            self._place(waiter, rows, now)

    def withdraw(self, waiter: Waiter, now: float) -> None:
        """Take out a request whose client has left, if it is in line. Its retry will get its place."""
        if self._leave(waiter):
            self._vacated.add(waiter, now)

    def refuse_all(self, refusal: Refusal) -> None:
        for waiter in [waiter for waiters in self._waiters.values() for waiter in waiters]:
            self._refuse(waiter, refusal)

    def release_waiters(self, now: float) -> None:
        """Place those who wait for compute, for as long as a worker is ready."""
        self.rule.begin_round()
        if now >= self.suspended_until_s:
            self._ledger.end_unseen_prefills(now)
            self._ledger.expire_sessions(now)
            self._release_for_compute(now)

    def on_tick(self, now: float) -> None:
        """Refuse those who have waited too long or are part of a flood, and place those who can go."""
        for priority, waiters in self._waiters.items():
            while (
                waiters and now - (oldest := next(iter(waiters))).arrived_at_s >= self._max_wait_s[priority]
            ):
                self._refuse(oldest, Refusal("queue_timeout"))
                self._vacated.add(oldest, now)
        if self._placer.admits and (line := self.lines["compute"]):
            self.rule.on_tick(now)
            for priority, flood in self._floods.items():
                if line.counts[priority]:
                    flood.on_tick(now, self._booked_for(priority))
                    for waiter in flood.to_shed(line, priority, now):
                        self._refuse(waiter, Refusal("overloaded"))
        self.release_waiters(now)
        # Only here: room comes with time, as idle conversations lose theirs, and looking for it is costly.
        if now >= self.suspended_until_s:
            self._release_for_cache(now)

    def _release_for_cache(self, now: float) -> None:
        """Place those at the front of the line for cache room that now fit, or have waited too long."""
        line = self.lines["cache"]
        for waiter in list(itertools.islice(line, LOOKAHEAD)):
            if self._sits_out_outage(waiter, rows := self._rows(waiter), now):
                continue
            if len(self._not_busy(rows, waiter.thresholds)) and self._used_patience(waiter, now) < 1:
                rows = self._with_room(waiter, rows, now)
                is_ready = ~backlogged(self._table, rows, now)
                if is_overdue(waiter, now):
                    # The turns of the admitted may keep a worker backlogged for good. So it is enough that
                    # the worker has no other prefill of this size to do.
                    is_ready |= self._table.prefill_tokens[rows] < waiter.prompt.num_tokens
                if not len(rows := rows[is_ready]):
                    if is_due(waiter, now):
                        # Smaller prompts would otherwise take each bit of room as it comes.
                        return
                    continue
            self._grant(line, waiter, self._place(waiter, rows, now))

    def _release_for_compute(self, now: float) -> None:
        """Place those who wait for compute, taking the lanes in turn until no worker is ready."""
        line = self.lines["compute"]
        # The model names whose workers are not ready. A lower priority must not get in there either.
        names, blocked, tries = {lane.model for lane in line.lanes}, set[str](), 0
        for lane in line.take_turns(newest_first=any(each.is_growing for each in self._floods.values())):
            waiter, flood = line.lanes[lane][0], self._flood_of(lane)
            if lane.home >= 0 and waiter.session and waiter.session.held:
                if not has_space(self._table, lane.home):
                    continue
            elif lane.model in blocked:
                continue
            if flood and flood.is_from(lane.tenant):
                waiter = max(line.lanes[lane], key=lambda each: each.arrived_at_s + each.head_start_s)
            if self._try_to_release(waiter, now) or lane.home >= 0:
                continue
            tries += 1
            # Another lane may have a prompt that is short enough to pass, or that needs less room.
            if tries >= LOOKAHEAD or not (self._rule.allows_bypass() or waiter.reason == "cache"):
                blocked.add(lane.model)
            if blocked == names and not any(each.home >= 0 for each in line.lanes):
                return

    def _try_to_release(self, waiter: Waiter, now: float) -> bool:
        """Return whether the waiter has left the line for compute."""
        line, rows, lane = self.lines["compute"], self._rows(waiter), waiter.lane
        is_owed, closed = line.is_owed(lane), None
        if self._sits_out_outage(waiter, rows, now):
            return False
        if len(usable := self._not_busy(rows, waiter.thresholds)):
            home = home_row(waiter, usable) if lane.home >= 0 else usable[:0]
            if lane.priority == "batch":
                if not len(rows := self._rows_for_batch(waiter, home if len(home) else usable, now)):
                    return False
            elif len(home):
                rows = home
            elif not len(rows := self._with_room(waiter, rows, now)):
                self._grant(line, waiter, None)
                self._enter("cache", waiter, Lane(lane.priority, lane.tenant, lane.model))
                return True
            elif (closed := ~self._rule.ready_for_both_legs(rows, waiter, is_owed, now)).all():
                return False
        if booking := self._place(waiter, rows, now, closed):
            alone = is_owed and any(each.tenant != lane.tenant for each in line.lanes)
            for leg in filter(None, (booking, booking.prefill_leg)):
                self._rule.on_booked(leg, now - waiter.arrived_at_s, alone=alone and lane.priority != "batch")
        self._grant(line, waiter, booking)
        return True

    def _rows_for_batch(self, waiter: Waiter, rows: Ints, now: float) -> Ints:
        """Return the workers that have both compute and cache to spare, and note which of them is lacking."""
        waiter.reason = "compute"
        if (
            len(rows := rows[self._rule.ready_for_both_legs(rows, waiter, False, now)])
            and self._placer.admits
        ):
            waiter.reason = "cache"
            rows = rows_for_batch(self._ledger, waiter, rows, self._placer.policy.reply_tokens(waiter.prompt))
            if len(rows := self._with_room(waiter, rows, now)):
                waiter.reason = "compute"
        return rows

    def _stays_home(self, session: Session | None) -> bool:
        """Return whether a conversation's turn goes to its own worker, whatever the load there.

        It does while others wait for cache, since there is no room to move to. It also does where batch work
        runs, since that load gives way.
        """
        if session is None or session.held is None:
            return False
        return bool(self._table.batch_working_blocks.item(session.row) or self.lines["cache"])

    def _must_wait(self, prompt: Prompt, rows: Ints, now: float) -> bool:
        is_held_back = prompt.priority == "batch" and (self._placer.admits or len(self) > 0)
        return is_held_back or now < self.suspended_until_s or self.rule.holds_back(prompt, rows, now)

    def _rows(self, waiter: Waiter) -> Ints:
        return self._placer.splitter.usable(waiter.prompt, waiter.rows())

    def _sits_out_outage(self, waiter: Waiter, rows: Ints, now: float) -> bool:
        if len(rows):
            self._no_workers_since_s.pop(waiter.prompt.model, None)
            return False
        return now - self._no_workers_since_s.setdefault(waiter.prompt.model, now) < self._outage_s

    def _with_room(self, waiter: Waiter, rows: Ints, now: float) -> Ints:
        """Return the workers with cache room for the waiter, or all of them if it need not wait."""
        prompt, session = waiter.prompt, waiter.session
        used_patience = self._used_patience(waiter, now)
        if (
            len(rows)
            and self._placer.admits
            and used_patience < 1
            and needs_room(self._ledger, prompt, session)
        ):
            rows = self._not_busy(rows, waiter.thresholds)
            return rows_with_room(self._ledger, prompt, session, rows, now, waiter, used_patience)
        return rows

    def _used_patience(self, waiter: Waiter, now: float) -> float:
        """Return how much of its longest wait for room a request has behind it."""
        return (now - waiter.since_s) / (ROOM_WAIT_SHARE * self._max_wait_s[waiter.prompt.priority])

    def _not_busy(self, rows: Ints, thresholds: BusyThresholds) -> Ints:
        """Return the workers that are under the busy thresholds. With none, the refusal comes at once."""
        return rows if thresholds == NO_THRESHOLDS else rows[~self._placer.busy(rows, thresholds)]

    def _booked_for(self, priority: PriorityClass) -> int:
        return int(self._table.requests[next(iter(self._waiters[priority])).rows()].sum())

    def _flood_of(self, lane: Lane) -> Flood | None:
        """Batch work and the turns of admitted conversations are never a flood."""
        return self._floods.get(lane.priority) if lane.home < 0 else None

    def _join(self, reason: WaitReason, waiter: Waiter, now: float, home: int = -1) -> None:
        """Put a waiter in its lane. If the queue overflows, refuse the last of the longest lane."""
        prompt = waiter.prompt
        lane = Lane(prompt.priority, waiter.tenant, prompt.model, 0, home)
        self._no_workers_since_s.pop(prompt.model, None)
        if reason == "compute":
            size_class = self.rule.size_class(waiter, now)
            lane = lane if home >= 0 else lane._replace(size_class=size_class)
            if flood := self._flood_of(lane):
                flood.on_arrived(waiter.tenant, now)
        self._waiters[prompt.priority][waiter] = None
        self._enter(reason, waiter, lane)
        if self.lines[reason].lanes[lane][0] is waiter:
            self.release_waiters(now)
        if len(self) > self._max_length:
            line = self.lines["compute"] if self._waiters["batch"] else max(self.lines.values(), key=len)
            self._refuse(line.last_of_longest(), Refusal("queue_full"))

    def _enter(self, reason: WaitReason, waiter: Waiter, lane: Lane) -> None:
        waiter.reason, waiter.lane = reason, lane
        self.lines[reason].add(waiter)

    def _grant(self, line: Line, waiter: Waiter, booking: Booking | None) -> None:
        """Take a waiter out of a line in which it has had its turn."""
        if booking is not None:
            reply_tokens = self._placer.policy.reply_tokens(waiter.prompt)
            prefill_tokens = (booking.prefill_leg or booking).prefill_tokens
            line.charge(waiter.lane, prefill_tokens + round(REPLY_TOKEN_WEIGHT * reply_tokens))
        line.remove(waiter)
        if line is self.lines["compute"] and (flood := self._flood_of(waiter.lane)):
            flood.on_served(waiter.tenant)

    def _leave(self, waiter: Waiter) -> bool:
        """Take out a waiter that has not had its turn, and return whether it was in line."""
        if self.lines["compute"].remove(waiter):
            if flood := self._flood_of(waiter.lane):
                flood.on_lost()
        elif not self.lines["cache"].remove(waiter):
            return False
        self._forget(waiter)
        return True

    def _refuse(self, waiter: Waiter, refusal: Refusal) -> None:
        self._leave(waiter)
        waiter.deliver(refusal)

    def _place(self, waiter: Waiter, rows: Ints, now: float, closed: Flags | None = None) -> Booking | None:
        """Book the request on the best of these workers, and deliver that or the refusal."""
        decision, booking = self._placer.choose(waiter.prompt, rows, now, waiter.thresholds, closed), None
        if isinstance(decision, Refusal):
            waiter.deliver(decision)
        else:
            booking = self._placer.book(decision, now)
            waiter.deliver(Placed(decision, booking))
        self._forget(waiter)
        return booking

    def _forget(self, waiter: Waiter) -> None:
        self._waiters[waiter.prompt.priority].pop(waiter, None)
        self._ledger.sessions_of(waiter.prompt).close(waiter.session)


def _rule_type(placer: Placer) -> type[BacklogRule]:
    if placer.settings.router_queue_threshold is not None:
        return QueueThreshold
    return Pacing if placer.admits else BacklogRule
