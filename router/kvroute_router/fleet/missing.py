"""Engines that are known but left out, and sources of engines that fail, as the sidecars report them."""

import asyncio

import msgspec

from kvroute_protocols.messages import DownEngine, FailingSource, SidecarReport
from kvroute_router.fleet.losses import Losses
from kvroute_router.fleet.membership import MAX_WORKERS, MIN_MISSED_BEATS, Membership
from kvroute_router.settings.router import RouterSettings


class LostWorker(msgspec.Struct, frozen=True, kw_only=True):
    """One of our own workers that went silent, and has not been replaced."""

    id: int
    model: str
    # In Unix seconds.
    since: float


class MissingEngines:
    """Keeps the sidecars' reports, and remembers the workers and sidecars that have gone silent."""

    def __init__(self, settings: RouterSettings, membership: Membership) -> None:
        self._prefix = settings.namespace_prefix or ""
        self._membership = membership
        # By sidecar, each with the time until which it holds.
        self._reports: dict[int, tuple[SidecarReport, float]] = {}
        self._losses = Losses(membership)

    def on_report(self, report: SidecarReport) -> None:
        now = asyncio.get_running_loop().time()
        self._expire(now)
        if report.namespace.startswith(self._prefix) and len(self._reports) < MAX_WORKERS:
            self._reports[report.sidecar] = report, now + MIN_MISSED_BEATS * report.interval_s
            self._losses.forget_engines({engine.url for engine in report.down})

    def down(self) -> list[DownEngine]:
        """Return each engine that is down, as reported by the sidecar that has missed it longest."""
        self._expire(asyncio.get_running_loop().time())
        present = {member.card.engine_url for member in self._membership.members.values()}
        known = [engine for report, _ in self._reports.values() for engine in report.down]
        reason = "its sidecar has gone silent"
        known += [
            DownEngine(url=each.card.engine_url, pod=each.card.pod or None, reason=reason, since=each.since)
            for each in self._losses.standing()
            if each.card.engine_url
        ]
        by_url = {each.url: each for each in sorted(known, key=lambda each: -each.since)}
        return [by_url[url] for url in sorted(by_url.keys() - present)]

    def lost(self) -> list[LostWorker]:
        """Return our own workers that are missing. Outside engines are listed as down instead."""
        own = (each for each in self._losses.standing() if not each.card.engine_url)
        return [LostWorker(id=each.id, model=each.card.model.name, since=each.since) for each in own]

    def failing_sources(self) -> list[FailingSource]:
        self._expire(asyncio.get_running_loop().time())
        known = [source for report, _ in self._reports.values() for source in report.failing_sources]
        return list({each.source: each for each in sorted(known, key=lambda each: -each.since)}.values())

    def _expire(self, now: float) -> None:
        self._reports = {key: held for key, held in self._reports.items() if held[1] > now}
