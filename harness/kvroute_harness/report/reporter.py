"""Everything that a command does with its finished runs."""

import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from kvroute_harness.measures import WORKLOAD_KEY, Run, Slo
from kvroute_harness.report.comparison import distinct_names
from kvroute_harness.report.figures import printable
from kvroute_harness.report.opening import write_opening
from kvroute_harness.report.page import OPENING, render_page
from kvroute_harness.report.saved import SavedRun, encode_run, read_runs
from kvroute_harness.report.terminal import print_table
from kvroute_harness.settings import ReportSettings
from kvroute_protocols.errors import UserError


class Reporter:
    """Prints, saves and plots runs. Make it before them, so that a wrong path does not waste them."""

    def __init__(self, settings: ReportSettings, slo: Slo) -> None:
        self._settings = settings
        self._slo = slo
        self._earlier = [saved for path in settings.compare for saved in read_runs(path)]
        if settings.report is not None:
            if importlib.util.find_spec("matplotlib") is None:
                raise UserError("--report needs matplotlib. Install kvroute with its `harness` extra.")
            if settings.save and Path(settings.save).resolve() == Path(settings.report).resolve():
                raise UserError("--report and --save name the same file. Give each its own.")
            check_target(settings.report, "--report", OPENING.encode())
        if settings.save is not None:
            check_target(settings.save, "--save", b'{"format_version":')

    def publish(self, workload: str, runs: Sequence[Run], warnings: Sequence[str] = ()) -> None:
        """Show and save the runs as the settings ask. `warnings` hold for all of the runs."""
        settings, slo = self._settings, self._slo
        for run in runs:
            run.summary.warnings = [*run.summary.warnings, *warnings]
        new = [SavedRun(run, workload, slo) for run in runs]
        shown = _with_distinct_names([*self._earlier, *new])
        own = [
            f"{saved.run.summary.policy}: {text}"
            for saved in shown
            for text in _warnings(saved, new[0])
            if text not in warnings
        ]
        warnings = [*warnings, *own]
        caption = f"In SLO means {_describe(slo)}."
        try:
            if settings.json:
                for saved in [*self._earlier, *new]:
                    print(encode_run(saved, with_results=False).decode(), end="", flush=True)
            else:
                print_table([saved.run.summary for saved in shown], caption, write_opening(shown))
            for warning in warnings:
                print(f"Warning: {printable(warning)}", file=sys.stderr)
        finally:
            # A closed pipe must not cost the runs.
            if settings.save is not None:
                write_target(
                    settings.save, "a+b", b"".join(encode_run(saved, with_results=True) for saved in new)
                )
            if settings.report is not None:
                page = render_page(workload, caption, warnings, shown, slo)
                write_target(settings.report, "wb", page.encode(errors="replace"))
                print(f"Wrote {settings.report}", file=sys.stderr)


def _with_distinct_names(runs: Sequence[SavedRun]) -> list[SavedRun]:
    names = distinct_names([saved.run.summary for saved in runs])
    return [
        replace(saved, run=replace(saved.run, summary=replace(saved.run.summary, policy=name)))
        for saved, name in zip(runs, names, strict=True)
    ]


def _warnings(saved: SavedRun, newest: SavedRun) -> Iterator[str]:
    yield from saved.run.summary.warnings
    digest, newest_digest = (each.run.summary.work.get(WORKLOAD_KEY) for each in (saved, newest))
    if digest != newest_digest if digest and newest_digest else saved.workload != newest.workload:
        name = "of the same name" if saved.workload == newest.workload else saved.workload
        yield f"It ran another workload, {name}."
    if saved.slo != newest.slo:
        yield f"Its share in SLO was judged by {_describe(saved.slo)}."


def _describe(slo: Slo) -> str:
    return f"a first token within {slo.slo_ttft_ms:g} ms and at most {slo.slo_tpot_ms:g} ms per later token"


def check_target(name: str, flag: str, own_opening: bytes) -> None:
    """Raise unless the file can be written, and is new, empty or one that begins with `own_opening`."""
    path = Path(name)
    try:
        with path.open("r+b") as file:
            if file.read(len(own_opening)) not in (b"", own_opening):
                raise UserError(f"{name} exists and did not come from {flag}. Give {flag} another file.")
    except FileNotFoundError:
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"Cannot create {name}, for want of a writable folder. Check {flag}.") from None
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror or error}. Check {flag}.") from None


def write_target(name: str, mode: str, data: bytes) -> None:
    """Write or append to the file that a flag names."""
    try:
        with open(name, mode) as file:
            # An editor, or a write that was cut, may have left the last line unfinished.
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")
            file.write(data)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from None
