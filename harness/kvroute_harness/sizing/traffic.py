"""A workload made long enough to be steady. A short run ends before a queue can grow."""

import math
import statistics

import msgspec
from msgspec.structs import replace

from kvroute_harness.generators import Generated, generate
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.sizing.repeats import Repeats
from kvroute_harness.workload import Workload
from kvroute_router.observe.wording import counted

# The measured part of a run of scale 1 has at least these. A queue that grows by a twentieth of a second each
# second passes the limit on the first token within the first of them.
_TTFT_LIMITS, _REPLY_TIMES, _REQUESTS, _SESSIONS = 20, 4, 2000, 300
# No search adds more than these to one run. A trace that has more is still repeated whole.
MAX_REQUESTS, _MAX_BLOCK_IDS = 100_000, 20_000_000
_WARM_UP_SHARE = 0.25
# Long sessions last about this many times as long as the mean one.
_LONG_SESSION = 1.5
# A looser limit on the time per token is taken for no limit, and says nothing of how long a reply takes.
_SLOWEST_TOKEN_S = 0.1
_PARTS = 10
_TOLERATED_DOUBT = 0.05


class Traffic(msgspec.Struct, frozen=True, kw_only=True):
    """The requests of one steady run. Only those between `from_s` and `to_s` are measured."""

    workload: Workload
    agents: AgentSettings
    from_s: float
    to_s: float
    # The measured requests fall into this many parts that are alike but for chance. It is 1, or even.
    parts: int
    # How it was made of the user's workload, in sentences.
    origin: str
    # The limits on its size made it shorter than a steady run.
    is_cut: bool


class SteadyTraffic:
    """Lengthens an experiment's workload: a generator or a closed loop goes on, and a trace is repeated."""

    def __init__(self, experiment: Experiment) -> None:
        workload, slo = experiment.workload, experiment.slo
        requests = workload.requests
        self._workload, self._agents = workload, experiment.agents
        token_s = min(_SLOWEST_TOKEN_S, slo.slo_tpot_ms / 1000)
        # The longest that a reply of the mean length may take.
        self._reply_s = slo.slo_ttft_ms / 1000 + token_s * statistics.fmean(r.output_length for r in requests)
        self._steady_s = max(_TTFT_LIMITS * slo.slo_ttft_ms / 1000, _REPLY_TIMES * self._reply_s)
        mean_ids = statistics.fmean(len(each.hash_ids) for each in requests)
        self._max_requests = min(MAX_REQUESTS, _MAX_BLOCK_IDS / max(1, mean_ids))
        self._repeats: Repeats | None = None

    def at(self, speedup: float, scale: float) -> Traffic:
        """Return the traffic at a speed-up, `scale` times as long as a steady run. Below 1 it is a sample."""
        if self._agents.agents:
            return self._closed_loop(self._agents.agents, speedup, scale)
        if isinstance(self._workload, Generated):
            return self._generated(self._workload, speedup, scale)
        self._workload.require_timestamps()
        return self._repeated(speedup, scale)

    def _length_s(self, per_s: float, scale: float, session_requests: float = 1) -> tuple[float, bool]:
        """Return the seconds to measure at a rate of requests, and whether that is short of steady."""
        wanted_s = max(self._steady_s, max(_REQUESTS, _SESSIONS * session_requests) / per_s)
        most_s = self._max_requests / per_s
        return min(most_s, scale * min(most_s, wanted_s)), most_s < self._steady_s

    def _generated(self, workload: Generated, speedup: float, scale: float) -> Traffic:
        """Return steady traffic made by letting the workload's generator run for longer."""
        shape = workload.shape
        per_s, session_requests = shape.rate * speedup, shape.turns * shape.siblings
        length_s, is_cut = self._length_s(per_s, scale, session_requests)
        # The rate is reached only once the first sessions end.
        ramp_s, most_s = _LONG_SESSION * (shape.turns - 1) * shape.pause / speedup, self._max_requests / per_s
        from_s = min(most_s, ramp_s) + _WARM_UP_SHARE * length_s
        end_s = from_s + length_s + self._cool_down_s(length_s)
        most = math.ceil(2 * per_s * end_s)
        return Traffic(
            workload=generate(replace(shape, requests=most), workload.name, end_s * speedup),
            agents=self._agents,
            from_s=from_s,
            to_s=from_s + length_s,
            parts=_PARTS if scale >= 1 else 1,
            origin="The generator went on at its rate.",
            is_cut=is_cut or ramp_s > most_s,
        )

    def _repeated(self, speedup: float, scale: float) -> Traffic:
        """Return steady traffic made by repeating a trace, with a lead and a tail that do not count."""
        repeats = self._repeats = self._repeats or Repeats(self._workload)
        count, to_ms = len(self._workload.requests), 1000 * speedup
        # Requests that all come at once have no rate. Each burst then has the time to be served.
        gap_ms = repeats.span_ms / (count - 1) if repeats.span_ms else 1000 * self._reply_s
        period_ms = repeats.span_ms + gap_ms
        length_s, is_cut = self._length_s(count / period_ms * to_ms, scale)
        lead_ms, tail_ms = _WARM_UP_SHARE * length_s * to_ms, self._cool_down_s(length_s) * to_ms
        if scale < 1:
            parts, length_ms = 1, max(length_s * to_ms, scale * period_ms)
        else:
            # Each part is the same whole number of repeats, so the trace's own peaks are not taken for noise.
            needed = length_s * to_ms / period_ms
            each = math.ceil(needed / _PARTS)
            parts = 2 * math.ceil(needed / each / 2)
            length_ms = parts * each * period_ms
        requests = list(repeats.between(-lead_ms, length_ms + tail_ms, period_ms))
        # The edges lie in the gaps between repeats, where no rounding can move a request across them.
        from_s = (-gap_ms / 2 - requests[0].timestamp_ms) / to_ms
        return Traffic(
            workload=replace(self._workload, requests=requests),
            agents=self._agents,
            from_s=from_s,
            to_s=from_s + length_ms / to_ms,
            parts=parts,
            origin=_describe_repeats(repeats, length_ms / period_ms),
            is_cut=is_cut,
        )

    def _closed_loop(self, agents: int, speedup: float, scale: float) -> Traffic:
        """Return steady traffic made by keeping this many agents at work for longer."""
        requests, given = self._workload.requests, self._agents
        sessions = len({~number if r.session is None else r.session for number, r in enumerate(requests)})
        turns = len(requests) / sessions
        # Only a guess, since the pace follows the fleet.
        turn_s = statistics.fmean(each.delay_ms for each in requests) / 1000 / speedup + self._reply_s / 2
        length_s, is_cut = self._length_s(agents / turn_s, scale)
        from_s = max(given.warm_up, turns * turn_s, _WARM_UP_SHARE * length_s)
        to_s = from_s + max(length_s, min(1, scale) * ((given.duration or 0) - given.warm_up))
        return Traffic(
            workload=self._workload,
            agents=AgentSettings(agents=agents, warm_up=from_s, duration=to_s),
            from_s=from_s,
            to_s=to_s,
            parts=_PARTS if scale >= 1 else 1,
            origin="The agents went on, with new tokens in sessions that were used again.",
            is_cut=is_cut,
        )

    def _cool_down_s(self, length_s: float) -> float:
        """Return how long the load goes on, so that the last measured replies do not have the fleet alone."""
        return min(self._reply_s, _WARM_UP_SHARE * length_s)


def _describe_repeats(repeats: Repeats, times: float) -> str:
    """Return how a trace was repeated, with a caution if it has too few conversations."""
    words = (
        f"The trace of {repeats.span_ms / 1000:,.0f} s was sent {times:,.0f} times, "
        "with new conversations behind the same shared prefixes."
    )
    # Two standard deviations of a Poisson count.
    if (doubt := 2 / math.sqrt(repeats.conversations)) > _TOLERATED_DOUBT:
        words += (
            f" Traffic stays as it is there, though by chance a sample of "
            f"{counted(repeats.conversations, 'conversation')} may be {doubt:.0%} off the usual load."
        )
    return words
