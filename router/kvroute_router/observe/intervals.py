"""The counts and latency samples of a few seconds, of which a history is made."""

import msgspec

from kvroute_router.observe.explanation import Summary

# In each interval, tenants that are first seen after this many share one name.
MAX_TENANTS = 256
_OTHER_TENANTS = "other"

# By counter's name, model and other labels.
Counts = dict[tuple[str, str, tuple[str, ...]], int]


class Samples(msgspec.Struct, gc=False):
    """The times of some requests. An outside engine's unstreamed reply has only a duration."""

    taken: int = 0
    ttft_ms: list[float] = []
    tpot_ms: list[float] = []
    duration_ms: list[float] = []

    def add(self, summary: Summary) -> None:
        self.taken += 1
        if summary.ttft_ms is not None:
            self.ttft_ms.append(summary.ttft_ms)
            if (tpot_ms := summary.tpot_ms) is not None:
                self.tpot_ms.append(tpot_ms)
        if summary.outcome == "ok" and summary.duration_ms is not None:
            self.duration_ms.append(summary.duration_ms)


class TenantPart(msgspec.Struct, gc=False):
    """One tenant's part of an interval."""

    counts: Counts = {}
    samples: Samples = msgspec.field(default_factory=Samples)
    # By model and error code, the latest call that went unserved: its id, and any unknown model's name.
    examples: dict[tuple[str, str], tuple[str, str]] = {}


class Interval(msgspec.Struct, gc=False):
    """The counts and latency samples of one interval. Tenants are kept apart only for a minute."""

    tenants: dict[str, TenantPart] = {}
    samples: Samples = msgspec.field(default_factory=Samples)

    def part_of(self, tenant: str) -> TenantPart:
        if tenant not in self.tenants:
            tenant = tenant if len(self.tenants) < MAX_TENANTS else _OTHER_TENANTS
            self.tenants.setdefault(tenant, TenantPart())
        return self.tenants[tenant]

    def forget_tenants(self) -> None:
        self.tenants = {"": TenantPart(add_up([each.counts for each in self.tenants.values()]))}


def add_up(parts: list[Counts]) -> Counts:
    """Return the sum of these counts, which may be one of them."""
    if len(parts) == 1:
        return parts[0]
    total: Counts = {}
    for counts in parts:
        for key, count in counts.items():
            total[key] = total.get(key, 0) + count
    return total
