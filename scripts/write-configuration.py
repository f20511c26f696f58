"""Write docs/configuration.md from the commands' settings. With --check, fail if it is out of date."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from kvroute.cli import COMMANDS
from kvroute.flags import Option, options_of

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"
TITLES = {"http": "HTTP", "slo": "SLO", "dynamo": "Dynamo's spellings"}
INTRODUCTION = """\
# Configuration

<!-- Written by scripts/write-configuration.py. Change the settings and run `make format`. -->

Every flag has a variable: `--some-flag` is `KVROUTE_SOME_FLAG`, and `MODEL` is `KVROUTE_MODEL`. A flag beats
its variable, and an empty variable counts as unset. A switch has a `--no-` form; its variable takes `true`,
`1`, `yes` or `on`, and `false`, `0`, `no` or `off`. `none` unsets an optional number. A repeatable flag also
takes a list with commas. In `kvroute serve`, a flag that routers and workers share sets both. A number
that is out of range is refused with its range.

The [Python API](python-api.md) has the same settings, with Dynamo's defaults.
"""


def cell(text: str) -> str:
    return text.replace("|", "\\|").replace("<", "&lt;").replace("*", "\\*")


def row(option: Option) -> str:
    meaning = cell(option.description)
    if other := option.other_variable:
        meaning += f" Also `{other}`."
    default = "required" if option.required else option.shown_default and f"`{option.shown_default}`"
    if option.accepts.startswith("one of "):
        meaning += f" {cell(option.accepts.capitalize())}."
    flags = ", ".join(f"`{flag}`" for flag in option.flags)
    return f"| {flags} | {default} | {meaning} |"


def table(rows: dict[str, str], shown: set[str]) -> Iterator[str]:
    """Write a group's rows, which map to their flags. Of those in `shown`, only the flag is repeated."""
    if new := [each for each in rows if each not in shown]:
        yield from ("| Flag | Default | Meaning |\n|---|---|---|", *new, "")
    if repeated := [f"`{flag}`" for each, flag in rows.items() if each in shown]:
        yield f"As above: {', '.join(repeated)}.\n"
    shown.update(rows)


def lines() -> Iterator[str]:
    rows: dict[type, dict[str, str]] = {}
    titles: dict[type, str] = {}
    takers: dict[type, dict[str, None]] = {}
    refused: dict[str, str] = {}
    for name in COMMANDS:
        settings = importlib.import_module(f"kvroute.commands.{name}").Settings
        refused |= getattr(settings, "REFUSED", {})
        # A field with no description only listens in on another's flag.
        for option in filter(lambda option: option.description, options_of(settings)):
            rows.setdefault(option.group, {})[row(option)] = option.flags[0]
            titles[option.group] = TITLES.get(option.section, option.section.capitalize())
            takers.setdefault(option.group, {})[f"`{name}`"] = None
    shown: set[str] = set()
    yield INTRODUCTION
    for commands in dict.fromkeys(map(tuple, takers.values())):
        yield f"## For {', '.join(commands)}\n"
        for group in (group for group in rows if tuple(takers[group]) == commands):
            yield f"### {titles[group]}\n"
            yield from table(rows[group], shown)
    yield "## Dynamo's flags that are refused\n\n| Flag | Why, or what to use |\n|---|---|"
    yield from (f"| `{flag}` | {cell(remedy)} |" for flag, remedy in refused.items())


if __name__ == "__main__":
    page = "\n".join(lines()) + "\n"
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != page:
        sys.exit("docs/configuration.md is out of date. Run `make format`.")
