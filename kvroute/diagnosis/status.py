"""A router's overview, for a terminal."""

import time

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvroute_harness.report.figures import printable
from kvroute_protocols.cards import engine_name
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.overview import Overview

_HEADINGS = ("Worker", "Model", "Engine", "State", "Index")
_NUMBER_HEADINGS = ("Pool in use", "Running", "Waiting", "Hit rate")
_MAX_NAME_CHARS = 48
# Wide enough that no cell is ever cut to fit.
_WIDTH = 240
_STYLES = {"ok": "bold green", "warning": "bold yellow", "failure": "bold red"}


def print_status(url: str, overview: Overview) -> None:
    console = Console(width=_WIDTH, markup=False, highlight=False, emoji=False)
    if health := overview.health:
        verdict = (f"{health.verdict}.", _STYLES[health.level])
        console.print(Text.assemble(verdict, " ", printable(health.summary)), soft_wrap=True)
        for problem in health.problems[1:]:
            console.print(f"  - {printable(problem.text)}", soft_wrap=True)
    readiness = ("ready" if overview.ready else "not ready") + (
        "" if overview.bus_connected else ", without NATS"
    )
    console.print(
        printable(
            f"{url} is {readiness}. Namespace {overview.namespace!r}, "
            f"policy {overview.policy or 'none (direct mode)'}, "
            f"{overview.running_requests} running, {overview.queued_requests} queued."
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


def _print_last_minute(console: Console, overview: Overview) -> None:
    minute = overview.last_minute
    counts = (
        f"{minute.served} served ({minute.moved} after a move), {minute.errors} failed, "
        f"{minute.rejected} refused, {minute.cancelled} left by their clients"
    )
    console.print(f"\nLast minute: {minute.requests} requests, {counts}.")
    for each in overview.unserved:
        model = f" for {each.model[:_MAX_NAME_CHARS]}" if each.model else ""
        example = f", such as {each.example}" if each.example else ""
        line = f"  {each.count} with {each.status}{model}: {each.meaning}{example}"
        console.print(printable(line), soft_wrap=True)
    if minute.hit_rate is not None:
        total = minute.cached_tokens + sum(minute.misses.values())
        causes = ", ".join(f"{cause} {tokens / total:.1%}" for cause, tokens in minute.misses.items())
        console.print(f"Hit rate {minute.hit_rate:.1%} of {minute.possible_hit_rate:.1%} possible.")
        console.print(f"Missed: {causes}.")
    if minute.ttft_p50_ms is not None:
        console.print(f"First token: median {minute.ttft_p50_ms:.0f} ms, p99 {minute.ttft_p99_ms:.0f} ms.")


def describe_missing(overview: Overview) -> list[str]:
    """Return a sentence for each engine that is down, and for each source of engines that fails."""

    def since(seconds: float) -> str:
        return time.strftime("since %Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))

    return [
        f"{engine_name(each.url, each.pod)} has been down {since(each.since)}: {each.reason}."
        for each in overview.down
    ] + [f"{each.source} has failed {since(each.since)}: {each.reason}." for each in overview.failing_sources]


def _worker_table(workers: list[WorkerStatus]) -> Table:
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
            "-" if each.hit_rate is None else f"{each.hit_rate:.1%}",
            *[address] * has_addresses,
        )
    return table


def _engine(worker: WorkerStatus) -> str:
    engine = f"{worker.engine} ({worker.backend})" if worker.backend else worker.engine
    return engine if worker.role == "agg" else f"{engine}, {worker.role}"
