"""Runs as JSON lines. `--json` prints the summary; `--save` adds every request under `results`."""

from typing import Any

import msgspec

from kvroute_harness.lines import bad_line, decode_line, read_lines
from kvroute_harness.measures import RequestResult, Run, Slo, Summary
from kvroute_protocols.errors import UserError

# Version 1 lacks `work` and `search`, and its searches ran the workload only once.
FORMAT_VERSION = 2


class _Envelope(msgspec.Struct):
    """The part of a line that is read first, since the version decides how to read the rest."""

    format_version: int


class _Details(msgspec.Struct):
    """What `--save` adds to a run's summary."""

    workload: str = ""
    results: list[RequestResult] = []


class SavedRun(msgspec.Struct):
    """A run, with the workload and the SLO that decide whether another is comparable to it."""

    run: Run
    workload: str
    slo: Slo
    format_version: int = FORMAT_VERSION


def encode_run(saved: SavedRun, *, with_results: bool) -> bytes:
    """Return a run as one line of JSON, with or without each request's result."""
    fields: dict[str, Any] = {"format_version": saved.format_version, "workload": saved.workload}
    fields |= msgspec.to_builtins(saved.run.summary) | msgspec.to_builtins(saved.slo)
    if with_results:
        fields["results"] = saved.run.results
    return msgspec.json.encode(fields) + b"\n"


def read_runs(path: str) -> list[SavedRun]:
    """Read a file of saved runs, or raise UserError with the faulty line."""
    runs = []
    for number, line in read_lines(path):
        version = decode_line(msgspec.json.Decoder(_Envelope), path, number, line).format_version
        if not 1 <= version <= FORMAT_VERSION:
            problem = (
                f"`format_version` is {version}, but this kvroute reads 1 to {FORMAT_VERSION}. Upgrade it."
            )
            raise bad_line(path, number, problem)
        summary = decode_line(msgspec.json.Decoder(Summary), path, number, line)
        details = decode_line(msgspec.json.Decoder(_Details), path, number, line)
        slo = decode_line(msgspec.json.Decoder(Slo), path, number, line)
        runs.append(SavedRun(Run(summary=summary, results=details.results), details.workload, slo, version))
    if not runs:
        raise UserError(f"{path} has no runs. Give --compare a file from --save or --json.")
    return runs
