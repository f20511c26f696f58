"""A trace sent again and again: its conversations are new each time, and its system prompts are not."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from kvroute_harness.traces.entry import Entry
from kvroute_harness.traces.sessions import find_sessions
from kvroute_harness.workload import TraceRequest, Workload

# A block outlives a repeat if conversations began to use it over at least this share of the trace.
_LASTING_SHARE = 0.25


class Repeats:
    """Makes any stretch of a trace that is repeated without end. Repeat 0 starts at time 0."""

    def __init__(self, workload: Workload) -> None:
        requests = self._requests = workload.requests
        self._start_ms = requests[0].timestamp_ms
        self.span_ms = requests[-1].timestamp_ms - self._start_ms
        sessions = _sessions(workload)
        self.conversations = len(set(sessions))
        self._lasting = _lasting_ids(requests, sessions, _LASTING_SHARE * self.span_ms)
        self._id_stride = 2 * max((abs(id_) for each in requests for id_ in each.hash_ids), default=0) + 1

    def between(self, from_ms: float, to_ms: float, period_ms: float) -> Iterator[TraceRequest]:
        """Yield the requests between two times, if a repeat starts every `period_ms`."""
        for repeat in range(math.floor(from_ms / period_ms), math.ceil(to_ms / period_ms)):
            shift, lasting = repeat * self._id_stride, self._lasting
            for request in self._requests:
                if from_ms <= (at_ms := repeat * period_ms + request.timestamp_ms - self._start_ms) < to_ms:
                    ids = tuple([id_ if id_ in lasting else id_ + shift for id_ in request.hash_ids])
                    yield replace(request, timestamp_ms=at_ms, hash_ids=ids)


def _sessions(workload: Workload) -> list[Hashable]:
    """Return each request's conversation. Where the trace names none, the blocks tell."""
    entries = [
        Entry(
            timestamp=each.timestamp_ms,
            input_length=each.input_length,
            output_length=each.output_length,
            hash_ids=each.hash_ids,
            session_id=None if each.session is None else f"given {each.session}",
        )
        for each in workload.requests
    ]
    find_sessions(entries, workload.block_size)
    return [entry.session_id for entry in entries]


def _lasting_ids(requests: list[TraceRequest], sessions: list[Hashable], spread_ms: float) -> set[int]:
    """Return the blocks that two conversations first used more than `spread_ms` apart.

    Those would go on being used. A block that only one conversation or one burst has would not.
    """
    first_use_ms: dict[int, float] = {}
    used: defaultdict[Hashable, set[int]] = defaultdict(set)
    lasting = set()
    for request, session in zip(requests, sessions, strict=True):
        for id_ in set(request.hash_ids) - used[session]:
            if request.timestamp_ms - first_use_ms.setdefault(id_, request.timestamp_ms) > spread_ms:
                lasting.add(id_)
        used[session].update(request.hash_ids)
    return lasting
