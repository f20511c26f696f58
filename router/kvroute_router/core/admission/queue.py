"""One model's waiting line, bounded in length and time and fair between tenants."""

import bisect
from collections.abc import Callable, Iterator

import msgspec

from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision, Refusal
from kvroute_router.settings.placement import BusyThresholds


class Placed(msgspec.Struct):
    decision: Decision
    booking: Booking


class Waiter(msgspec.Struct, kw_only=True, eq=False):
    prompt: Prompt
    # Asked again at each try, since workers come and go meanwhile.
    rows: Callable[[], Ints]
    # Called exactly once, unless the waiter is withdrawn first. It must not call back into the queue.
    deliver: Callable[[Placed | Refusal], None]
    arrived_at_s: float
    tenant: str = ""
    # Counts as having arrived this much earlier, among its own tenant's requests.
    head_start_s: float = 0.0


class _Line(msgspec.Struct):
    # Prefill tokens granted. A line starts from an equal share of all so far: idling earns no credit.
    served_tokens: float
    waiters: list[Waiter]


class Queue:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.thresholds = placer.settings.busy
        self._saturation = BusyThresholds(
            active_prefill_tokens_threshold_frac=placer.settings.router_queue_threshold
        )
        self._lines: dict[str, _Line] = {}
        self._served_tokens = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def submit(self, waiter: Waiter, now: float) -> None:
        if not self._length and self._try_to_place(waiter, now) is not None:
            return
        line = self._lines.setdefault(waiter.tenant, _Line(self._served_tokens, []))
        bisect.insort(line.waiters, waiter, key=lambda w: w.arrived_at_s - max(0.0, w.head_start_s))
        self._length += 1
        self.release_waiters(now)
        if self._length > self._placer.settings.router_queue_size:
            # The longest line pays, so that a flood cannot push other tenants out.
            longest = max(line, *self._lines.values(), key=lambda each: len(each.waiters))
            self._refuse(longest.waiters[-1], Refusal("queue_full"))

    def withdraw(self, waiter: Waiter) -> None:
        line = self._lines.get(waiter.tenant)
        if line is not None and waiter in line.waiters:
            line.waiters.remove(waiter)
            self._length -= 1
            if not line.waiters:
                del self._lines[waiter.tenant]

    def release_waiters(self, now: float) -> None:
        """Call when a prefill or request has ended. Each waiter is matched anew and booked in turn."""
        while self._lines:
            line = min(self._lines.values(), key=lambda each: each.served_tokens)
            waiter = line.waiters[0]
            tokens = self._try_to_place(waiter, now)
            if tokens is None:
                return
            self._served_tokens += tokens / len(self._lines)
            line.served_tokens += tokens
            self.withdraw(waiter)

    def on_tick(self, now: float) -> None:
        timeout_s = self._placer.settings.router_queue_timeout_secs
        for waiter in [each for each in self._waiters() if now - each.arrived_at_s >= timeout_s]:
            self._refuse(waiter, Refusal("queue_timeout"))
        self.release_waiters(now)

    def _waiters(self) -> Iterator[Waiter]:
        for line in self._lines.values():
            yield from line.waiters

    def _refuse(self, waiter: Waiter, refusal: Refusal) -> None:
        self.withdraw(waiter)
        waiter.deliver(refusal)

    def _try_to_place(self, waiter: Waiter, now: float) -> int | None:
        """The prefill tokens booked (0 for a refusal), or None if it must wait."""
        placer, rows = self._placer, waiter.rows()
        placer.ledger.end_unseen_prefills(now)
        saturated = (
            None if placer.settings.router_queue_threshold is None else placer.busy(rows, self._saturation)
        )
        # With no worker, or only busy ones, the refusal comes at once.
        if saturated is not None and saturated.all() and not placer.busy(rows, self.thresholds).all():
            return None
        # Once there is a line, a request goes to the worker that has made room, not into a second line.
        decision = placer.choose(
            waiter.prompt, rows, now, self.thresholds, saturated if self._length else None
        )
        if isinstance(decision, Refusal):
            waiter.deliver(decision)
            return 0
        booking = placer.ledger.book(decision.worker, waiter.prompt, decision.cached_tokens, now)
        waiter.deliver(Placed(decision, booking))
        return booking.prefill_tokens
