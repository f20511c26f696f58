"""A router's overview, for a terminal."""

import time

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvroute_harness.report.figures import printable
from kvroute_protocols.cards import engine_name
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.overview import Overview
from kvroute_router.observe.tenants import TenantStatus
from kvroute_router.observe.waste.report import WasteReport
from kvroute_router.observe.wording import duration

_HEADINGS = ("Worker", "Model", "Engine", "State", "Index")
_NUMBER_HEADINGS = ("Pool in use", "Running", "Waiting", "Hit rate")
_MAX_NAME_CHARS = 48
_MAX_FINDINGS = 5
# Wide enough that no cell is ever cut to fit.
_WIDTH = 240
_STYLES = {"ok": "bold green", "warning": "bold yellow", "failure": "bold red"}


def print_status(url: str, overview: Overview) -> None:
    """Print the verdict, the workers, the last minute, the tenants and the wasted prefill."""
    console = Console(width=_WIDTH, markup=False, highlight=False, emoji=False)
    if health := overview.health:
        verdict = (f"{health.verdict}.", _STYLES[health.level])
        console.print(Text.assemble(verdict, " ", printable(health.summary)), soft_wrap=True)
        for problem in health.problems[1:]:
            console.print(f"  - {printable(problem.text)}", soft_wrap=True)
        for notice in health.notices:
            console.print(printable(notice), style="dim", soft_wrap=True)
    readiness = ("ready" if overview.ready else "not ready") + (
        "" if overview.bus_connected else ", without NATS"
    )
    console.print(
        printable(
            f"{url} is {readiness}. Namespace {overview.namespace!r}, "
            f"policy {overview.policy or 'none (direct mode)'}, "
            f"{overview.running_requests} running, "
            f"{overview.queued_requests + overview.between_workers} queued, "
            f"{overview.waiting_in_workers} waiting in workers."
        ),
        end="\n\n",
    )
    if overview.workers:
        console.print(_worker_table(overview.workers))
    if unlisted := overview.num_workers - len(overview.workers):
        console.print(f"And {unlisted} more; /admin/workers lists them all.")
    for each in describe_missing(overview):
        console.print(printable(each), style="red", soft_wrap=True)
    for worker in overview.workers:
        if worker.problem:
            console.print(printable(f"Worker {worker.id} is sidelined: {worker.problem}."), soft_wrap=True)
        if worker.index_reason:
            note = f"Worker {worker.id}: {worker.index_reason} {worker.index_remedy}"
            console.print(printable(note), soft_wrap=True)
    _print_last_minute(console, overview)
    if overview.tenants:
        console.print()
        console.print(_tenant_table(overview.tenants))
    _print_waste(console, overview.waste)


def _print_last_minute(console: Console, overview: Overview) -> None:
    """Print the last minute's outcomes, hit rate, latencies and splits."""
    minute = overview.last_minute
    counts = (
        f"{minute.served} served ({minute.moved} after a move, {minute.slow} slowly), "
        f"{minute.errors} failed, {minute.rejected} refused, "
        f"{minute.cancelled} left by their clients ({minute.gave_up} gave up)"
    )
    console.print(f"\nLast minute: {minute.requests} requests, {counts}.")
    for each in overview.unserved:
        names = ", ".join(name[:_MAX_NAME_CHARS] for name in (each.model, *each.unknown_models) if name)
        model = f" for {names}" * bool(names) + f" to the tenant {each.tenant}" * bool(each.tenant)
        example = f", such as {each.example}" if each.example else ""
        line = f"  {each.count} with {each.status}{model}: {each.meaning}{example}"
        console.print(printable(line), soft_wrap=True)
    if minute.hit_rate is not None:
        total = minute.cached_tokens + sum(minute.misses.values())
        causes = ", ".join(f"{cause} {tokens / total:.1%}" for cause, tokens in minute.misses.items())
        share = minute.estimated_share
        estimate = f", an estimate for {max(0.01, share):.0%} of the tokens" if share else ""
        console.print(f"Hit rate {minute.hit_rate:.1%} of {minute.possible_hit_rate:.1%} possible{estimate}.")
        console.print(f"Missed: {causes}.")
    if minute.ttft_p50_ms is not None:
        console.print(f"First token: median {minute.ttft_p50_ms:.0f} ms, p99 {minute.ttft_p99_ms:.0f} ms.")
    if minute.duration_p50_ms is not None:
        median, p99 = duration(minute.duration_p50_ms), duration(minute.duration_p99_ms or 0)
        console.print(f"Whole reply: median {median}, p99 {p99}.")
    if considered := minute.split + sum(minute.unsplit.values()):
        reasons = ", ".join(f"{reason} {count}" for reason, count in minute.unsplit.items()) or "none"
        failed = f"{minute.failed_splits} attempts failed"
        console.print(
            f"Split: {minute.split} of {considered} ({failed}). Not split: {reasons}.", soft_wrap=True
        )


def _print_waste(console: Console, waste: WasteReport) -> None:
    """Print the largest findings of wasted prefill, each with its advice."""
    if waste.findings:
        console.print(f"\nWasted prefill in the last {waste.window_s // 60} minutes:")
    for each in waste.findings[:_MAX_FINDINGS]:
        where = ", ".join(filter(None, (each.tenant, each.model[:_MAX_NAME_CHARS], each.place)))
        amount = f"{each.tokens:,} tokens, {each.share:.0%} of all prefill, such as in {each.example}"
        console.print(printable(f"  {where}: {amount}."), soft_wrap=True)
        console.print(printable(f"    {each.advice}"), soft_wrap=True)
    if unlisted := len(waste.findings[_MAX_FINDINGS:]):
        console.print(f"  And {unlisted} more; /admin/waste lists them.")


def describe_missing(overview: Overview) -> list[str]:
    """Return a sentence for each engine that is down, and for each source of engines that fails."""

    def since(seconds: float) -> str:
        return time.strftime("since %Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))

    return [
        f"{engine_name(each.url, each.pod)} has been down {since(each.since)}: {each.reason}."
        for each in overview.down
    ] + [f"{each.source} has failed {since(each.since)}: {each.reason}." for each in overview.failing_sources]


def _worker_table(workers: list[WorkerStatus]) -> Table:
    """Return a table with a row for each worker, and with addresses only if any has one."""
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for heading in _NUMBER_HEADINGS:
        table.add_column(heading, justify="right")
    if has_addresses := any(each.engine_url for each in workers):
        table.add_column("Address")
    for each in workers:
        address = Text(printable(engine_name(each.engine_url or "", each.pod)))
        table.add_row(
            str(each.id),
            Text(printable(each.model[:_MAX_NAME_CHARS])),
            Text(printable(_engine(each))),
            Text(printable(each.state), "green" if each.state == "serving" else "yellow"),
            Text(printable(each.index), "green" if each.index == "exact" else "yellow"),
            f"{each.blocks_in_use / each.num_blocks:.0%}" if each.num_blocks else "-",
            str(each.running_requests),
            str(each.waiting_requests),
            "-" if each.recent_hit_rate is None else f"{each.recent_hit_rate:.1%}",
            *[address] * has_addresses,
        )
    return table


def _tenant_table(tenants: list[TenantStatus]) -> Table:
    """Return a table of each tenant's last minute."""
    table = Table("Tenant", box=None, pad_edge=False)
    for heading in ("Served", "Slow", "Gave up", "Failed", "Refused", "Prefilled tokens", "Hit rate"):
        table.add_column(heading, justify="right")
    for each in tenants:
        minute = each.last_minute
        counts = (minute.served, minute.slow, minute.gave_up, minute.errors, minute.rejected)
        about = "about " if minute.estimated_share else ""
        table.add_row(
            Text(printable(each.name[:_MAX_NAME_CHARS])),
            *(f"{count:,}" for count in (*counts, sum(minute.misses.values()))),
            "-" if minute.hit_rate is None else f"{about}{minute.hit_rate:.1%}",
        )
    return table


def _engine(worker: WorkerStatus) -> str:
    engine = f"{worker.engine} ({worker.backend})" if worker.backend else worker.engine
    return engine if worker.role == "agg" else f"{engine}, {worker.role}"
