"""The progress bar, on standard error, and the table, on standard output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvroute_harness.measures import Summary
from kvroute_harness.report.figures import figure_rows, printable
from kvroute_harness.report.opening import Opening

_UNLIMITED_WIDTH = 10_000


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the count done so far. Nothing is drawn without a terminal."""
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    with Progress(
        *(name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(printable(label), total=total)
        yield lambda done: progress.update(task, completed=done)


def print_table(summaries: Sequence[Summary], caption: str, opening: Opening) -> None:
    """Print the runs side by side, with a caption. A search's answer comes before them, a ranking after."""
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for summary in summaries:
        table.add_column(Text(printable(summary.policy)), justify="right", overflow="fold")
    for label, cells in figure_rows(summaries):
        table.add_row(label, *map(Text, cells))
    console = Console() if Console().is_terminal else Console(width=_UNLIMITED_WIDTH)
    conclusion = Text(printable(opening.conclusion), "bold")
    if opening.evidence:
        console.print(conclusion)
        for line in [*opening.evidence, "It assumes:", *(f"- {text}" for text in opening.assumptions)]:
            console.print(Text(printable(line)))
    console.print(table)
    console.print(Text(caption))
    if not opening.evidence:
        console.print(conclusion)
