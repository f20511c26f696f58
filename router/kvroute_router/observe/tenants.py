"""Each tenant's traffic, for the overview."""

from collections import Counter

import msgspec

from kvroute_router.observe.activity import Activity, Waiting
from kvroute_router.observe.history import Totals
from kvroute_router.observe.traffic import Traffic

MAX_TENANTS_SHOWN = 64


class TenantStatus(msgspec.Struct, kw_only=True):
    """One tenant's row in the overview."""

    name: str
    running: int
    waiting: int
    last_minute: Traffic


def describe_tenants(
    totals: Totals, activities: list[Activity], waiting: list[Waiting]
) -> list[TenantStatus]:
    """Return the tenants that are active: those who were let down first, then by the prefill they cause."""
    traffic, nothing = totals.by_tenant(), totals.nothing()
    running = sum((each.running_by_tenant for each in activities), Counter[str]())
    queued = Counter[str]()
    for group in waiting:
        queued[group.tenant] += group.count * group.is_in_router
    tenants = [
        TenantStatus(
            name=name, running=running[name], waiting=queued[name], last_minute=traffic.get(name, nothing)
        )
        # A call without a valid key belongs to no tenant.
        for name in sorted({*traffic, *running, *queued} - {""})
    ]
    return sorted(tenants, key=_rank)


def _rank(tenant: TenantStatus) -> tuple[bool, int]:
    minute = tenant.last_minute
    return not (minute.errors or minute.gave_up or minute.slow), -sum(minute.misses.values())
