"""A closed loop over a workload's sessions: what each agent sends, and when. The caller does the waiting."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from kvroute_harness.settings import AgentSettings
from kvroute_harness.workload import TraceRequest, Workload

# The agents start evenly over this share of the warm-up, so that they do not move in step.
RAMP_SHARE = 0.4
# An agent goes on to its next turn after an error, but no sooner than this.
PAUSE_AFTER_ERROR_S = 1.0


def start_agents(workload: Workload, settings: AgentSettings) -> list[tuple[float, Iterator[TraceRequest]]]:
    """Return each agent's start in seconds, and its turns. It takes a new session when one ends."""
    assert settings.agents
    sessions = _sessions(workload, repeat=settings.duration is not None)
    gap_s = RAMP_SHARE * settings.warm_up / settings.agents
    return [(number * gap_s, itertools.chain.from_iterable(sessions)) for number in range(settings.agents)]


def _sessions(workload: Workload, repeat: bool) -> Iterator[list[TraceRequest]]:
    """Yield each session's turns. A repeat gets new ids, except for blocks that other sessions share."""
    by_number: defaultdict[int, list[TraceRequest]] = defaultdict(list)
    for number, request in enumerate(workload.requests):
        by_number[~number if request.session is None else request.session].append(request)
    yield from by_number.values()
    if not repeat:
        return
    users = Counter(id_ for turns in by_number.values() for id_ in set().union(*(t.hash_ids for t in turns)))
    stride = max(users, default=0) + 1
    for shift in itertools.count(stride, stride):
        for turns in by_number.values():
            yield [
                replace(
                    turn, hash_ids=tuple([id_ if users[id_] > 1 else id_ + shift for id_ in turn.hash_ids])
                )
                for turn in turns
            ]
