"""Keeps the records of the requests that ended last, so that they can be explained."""

import heapq
import itertools
import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import msgspec

from kvroute_router.observe.calls import Call
from kvroute_router.observe.explanation import Summary, summarize_refusal
from kvroute_router.observe.placement import Placement

MAX_REFUSALS = 1024

# Every API's reply names itself before anything else that has an id.
_REPLY_ID = re.compile(rb'"id": ?"([\w.:-]{1,200})"')
_REPLY_ID_WITHIN_BYTES = 2048


class Record(msgspec.Struct, gc=False):
    """What is kept of one ended request."""

    summary: Summary
    placement: Placement | None
    # On the loop's clock. It tells this call from an earlier one with the same id.
    arrived_at_s: float | None


class Records:
    """Recent records by id. Refusals have their own limit, so a flood of them pushes out no other record."""

    def __init__(self, max_placed: int) -> None:
        self._max_placed = max_placed
        self._placed: OrderedDict[str, Record] = OrderedDict()
        self._refused: OrderedDict[str, Record] = OrderedDict()
        self._ids_by_reply: OrderedDict[str, str] = OrderedDict()

    def add(self, record: Record) -> None:
        self._refused.pop(record.summary.id, None)
        _keep(self._placed, record, self._max_placed)

    def note_reply(self, call: Call) -> None:
        """Let a call's record be found by its reply's own id too, which is often all that a client logs."""
        if found := _REPLY_ID.search(call.opening, 0, _REPLY_ID_WITHIN_BYTES):
            self._ids_by_reply[found[1].decode()] = call.request_id
            if len(self._ids_by_reply) > self._max_placed:
                self._ids_by_reply.popitem(last=False)

    def of_call(self, call: Call) -> Summary | None:
        """Return the summary of a call's first choice, if the call got as far as having one."""
        record = self._placed.get(call.request_id)
        is_its_own = record and call.caller and record.arrived_at_s == call.caller.arrived_at_s
        return record.summary if record and is_its_own else None

    def add_refusal(self, call: Call, now: float) -> None:
        arrived_at_s = call.caller.arrived_at_s if call.caller else None
        summary = summarize_refusal(call, time.time(), 0.0 if arrived_at_s is None else now - arrived_at_s)
        _keep(self._refused, Record(summary, None, arrived_at_s), MAX_REFUSALS)

    def find(self, request_id: str) -> Record | None:
        """Return the latest record with this id. Clients may use an id more than once."""
        found = self._refused.get(request_id) or self._placed.get(request_id)
        return found or self._placed.get(self._ids_by_reply.get(request_id, ""))

    def latest_first(self) -> Iterator[Summary]:
        kept = (reversed(each.values()) for each in (self._placed, self._refused))
        return merge_by_end([(record.summary for record in each) for each in kept])

    def recent(self, count: int) -> list[Summary]:
        return list(itertools.islice(self.latest_first(), count))


def merge_by_end(lists: Iterable[Iterable[Summary]]) -> Iterator[Summary]:
    """Merge lists that each have the request that ended last first."""
    return iter(
        heapq.merge(*lists, key=lambda each: each.time + (each.duration_ms or 0) / 1000, reverse=True)
    )


def _keep(records: OrderedDict[str, Record], record: Record, limit: int) -> None:
    records.pop(record.summary.id, None)
    records[record.summary.id] = record
    if len(records) > limit:
        records.popitem(last=False)
