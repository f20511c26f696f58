"""Engines that are known but left out, and sources of engines that fail, as the sidecars report them."""

import asyncio
import time

from kvroute_protocols.messages import DownEngine, FailingSource, SidecarReport
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import MAX_WORKERS, MIN_MISSED_BEATS, Membership
from kvroute_router.settings.router import RouterSettings

# No sidecar is left to say whether such an engine should still exist.
REMEMBER_UNWATCHED_S = 900.0


def went_silent(membership: Membership, member: Member, now: float) -> bool:
    """Return whether a worker that is leaving timed out while it served, as opposed to being stopped."""
    return member.heartbeat.state == "serving" and now - member.heard_at_s > membership.timeout_s(member)


class MissingEngines:
    """Keeps the sidecars' reports, and remembers the engines whose sidecar has itself gone silent."""

    def __init__(self, settings: RouterSettings, membership: Membership) -> None:
        self._prefix = settings.namespace_prefix or ""
        self._membership = membership
        # By sidecar and by URL, each with the time until which it holds.
        self._reports: dict[int, tuple[SidecarReport, float]] = {}
        self._unwatched: dict[str, tuple[DownEngine, float]] = {}
        membership.on_join.append(lambda member: self._forget(member.card.engine_url))
        membership.on_leave.append(self._on_leave)

    def on_report(self, report: SidecarReport) -> None:
        now = asyncio.get_running_loop().time()
        self._expire(now)
        if report.namespace.startswith(self._prefix) and len(self._reports) < MAX_WORKERS:
            self._reports[report.sidecar] = report, now + MIN_MISSED_BEATS * report.interval_s
            for engine in report.down:
                self._forget(engine.url)

    def down(self) -> list[DownEngine]:
        """Return each engine that is down, as reported by the sidecar that has missed it longest."""
        self._expire(asyncio.get_running_loop().time())
        present = {member.card.engine_url for member in self._membership.members.values()}
        known = [engine for report, _ in self._reports.values() for engine in report.down]
        known += [engine for engine, _ in self._unwatched.values()]
        by_url = {each.url: each for each in sorted(known, key=lambda each: -each.since)}
        return [by_url[url] for url in sorted(by_url.keys() - present)]

    def failing_sources(self) -> list[FailingSource]:
        self._expire(asyncio.get_running_loop().time())
        known = [source for report, _ in self._reports.values() for source in report.failing_sources]
        return list({each.source: each for each in sorted(known, key=lambda each: -each.since)}.values())

    def _forget(self, url: str) -> None:
        self._unwatched.pop(url, None)

    def _on_leave(self, member: Member) -> None:
        now, card = asyncio.get_running_loop().time(), member.card
        self._expire(now)
        if card.engine_url and went_silent(self._membership, member, now):
            reason = "its sidecar has gone silent"
            engine = DownEngine(url=card.engine_url, pod=card.pod or None, reason=reason, since=time.time())
            self._unwatched[engine.url] = engine, now + REMEMBER_UNWATCHED_S

    def _expire(self, now: float) -> None:
        self._reports = {key: held for key, held in self._reports.items() if held[1] > now}
        self._unwatched = {key: held for key, held in self._unwatched.items() if held[1] > now}
