"""The last five minutes in short intervals, so that the dashboard has something to show when it opens."""

from collections import defaultdict
from collections.abc import Mapping

from kvroute_router.observe.calls import Call, meaning_of
from kvroute_router.observe.counts import Increment
from kvroute_router.observe.explanation import Summary
from kvroute_router.observe.intervals import Counts, Interval, TenantPart, add_up
from kvroute_router.observe.traffic import Traffic, Unserved, traffic_of

INTERVAL_S = 2
NUM_INTERVALS = 150
INTERVALS_IN_MINUTE = 60 // INTERVAL_S
# Percentiles come from the first this many requests of each interval: of all, and of each tenant.
MAX_SAMPLES, MAX_TENANT_SAMPLES = 64, 8
MAX_UNKNOWN_MODELS = 3


class History:
    """One process's counts and latency samples, in intervals of `INTERVAL_S` seconds."""

    def __init__(self, now: float) -> None:
        self._started_at_s = now
        self.intervals: dict[int, Interval] = {}

    def add_call(self, call: Call, increments: list[Increment], now: float) -> None:
        part = self._interval_at(now).part_of(call.tenant)
        _add(part.counts, increments)
        if code := call.reason:
            part.examples[call.model, code] = call.request_id, call.unknown_model

    def add_request(self, summary: Summary, increments: list[Increment], now: float) -> None:
        """Count a request that has ended, and sample its latencies unless it was batch work."""
        interval = self._interval_at(now)
        part = interval.part_of(summary.tenant)
        _add(part.counts, increments)
        if summary.priority != "batch" and (summary.ttft_ms is not None or summary.outcome == "ok"):
            if interval.samples.taken < MAX_SAMPLES:
                interval.samples.add(summary)
            if part.samples.taken < MAX_TENANT_SAMPLES:
                part.samples.add(summary)

    def age_s(self, now: float) -> float:
        return now - self._started_at_s

    def _interval_at(self, now: float) -> Interval:
        """Return the present interval. Beginning a new one drops or thins out the oldest."""
        number = int(self.age_s(now) // INTERVAL_S)
        if number not in self.intervals:
            self.intervals = {n: each for n, each in self.intervals.items() if n >= number - NUM_INTERVALS}
            for earlier, each in self.intervals.items():
                if earlier < number - INTERVALS_IN_MINUTE and len(each.tenants) > 1:
                    each.forget_tenants()
            self.intervals[number] = Interval()
        return self.intervals[number]


class Totals:
    """Adds up the histories of a router's processes, which all began `age_s` seconds ago."""

    def __init__(self, histories: list[History], age_s: float) -> None:
        self._histories = histories
        self._current = int(age_s // INTERVAL_S)
        first = max(0, int((age_s - 60) // INTERVAL_S) + 1)
        self._minute_s = age_s - first * INTERVAL_S
        minute = [each for number in range(first, self._current + 1) for each in self._at(number)]
        self._samples = [each.samples for each in minute]
        self._parts: dict[str, list[TenantPart]] = defaultdict(list)
        for interval in minute:
            for tenant, part in interval.tenants.items():
                self._parts[tenant].append(part)
        self._by_tenant = {name: add_up([p.counts for p in parts]) for name, parts in self._parts.items()}
        self._counts = add_up(list(self._by_tenant.values()))

    def last_minute(self) -> Traffic:
        return traffic_of([self._counts], self._samples, self._minute_s)

    def nothing(self) -> Traffic:
        """Return the last minute of a model or tenant for which no request has ended."""
        return traffic_of([], [], self._minute_s)

    def series(self) -> list[Traffic]:
        """Return the totals of every finished interval, oldest first."""
        return [
            traffic_of(
                [part.counts for each in intervals for part in each.tenants.values()],
                [each.samples for each in intervals],
                INTERVAL_S,
            )
            for intervals in map(self._at, range(max(0, self._current - NUM_INTERVALS), self._current))
        ]

    def by_tenant(self) -> dict[str, Traffic]:
        """Return each tenant's last minute."""
        return {
            tenant: traffic_of([counts], [part.samples for part in self._parts[tenant]], self._minute_s)
            for tenant, counts in self._by_tenant.items()
        }

    def by_model(self, base_names: Mapping[str, str]) -> dict[str, Traffic]:
        """Return each base model's last minute, without latencies. `base_names` is by served name."""
        by_base: dict[str, Counts] = defaultdict(dict)
        for key, count in self._counts.items():
            if key[1] in base_names:
                by_base[base_names[key[1]]][key] = count
        return {name: traffic_of([counts], [], self._minute_s) for name, counts in by_base.items()}

    def unserved(self) -> list[Unserved]:
        """Return why calls went unserved in the last minute: failures first, then the commonest first."""
        found = [
            self._unserved(tenant, model, int(labels[0]), labels[1], count)
            for tenant, counts in self._by_tenant.items()
            for (name, model, labels), count in counts.items()
            if name == "unserved"
        ]
        return sorted(found, key=lambda each: (each.status < 500, -each.count))

    def _unserved(self, tenant: str, model: str, status: int, code: str, count: int) -> Unserved:
        """Return one kind of request that was not served, with its latest example."""
        examples = [
            part.examples[model, code] for part in self._parts[tenant] if (model, code) in part.examples
        ]
        names = dict.fromkeys(name for _, name in reversed(examples) if name)
        return Unserved(
            model=model,
            tenant=tenant,
            status=status,
            code=code,
            meaning=meaning_of(code),
            count=count,
            example=examples[-1][0],
            unknown_models=list(names)[:MAX_UNKNOWN_MODELS],
        )

    def _at(self, number: int) -> list[Interval]:
        return [each.intervals[number] for each in self._histories if number in each.intervals]


def _add(counts: Counts, increments: list[Increment]) -> None:
    for name, model, labels, amount in increments:
        key = name, model, labels
        counts[key] = counts.get(key, 0) + amount
