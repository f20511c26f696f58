"""The `kvroute` command.

Each subcommand is a module in `kvroute.commands` with a `Settings` struct and `run(settings) -> exit status`.
It imports heavy libraries inside `run`, so that help and mistakes are quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from kvroute.flags import add_flags, read_settings
from kvroute_protocols.errors import UserError

COMMANDS = {
    "serve": "Run a router and its workers in one process, with no NATS server.",
    "router": "Run a router, which finds its workers through NATS.",
    "worker": "Run workers, or sidecars for outside engines, on NATS.",
    "simulate": "Replay a workload against simulated workers, to compare policies or size a fleet.",
    "loadtest": "Drive an OpenAI-compatible server with a workload, and measure it.",
    "status": "Show a router's workers, hit rate and latency.",
    "doctor": "Find out why a fleet does not work, or routes badly.",
    "demo": "Run mock workers under generated traffic, with the dashboard.",
}
# What a shell reports for a process that the signal has ended.
_INTERRUPTED_STATUS, _BROKEN_PIPE_STATUS = 130, 141


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] not in COMMANDS:
        _explain_commands(arguments)
    name = arguments[0]
    command = importlib.import_module(f"kvroute.commands.{name}")
    parser = _Parser(
        prog=f"kvroute {name}",
        usage=None,
        description=COMMANDS[name],
        epilog="Every flag has a variable: --some-flag is KVROUTE_SOME_FLAG.",
        allow_abbrev=False,
    )
    add_flags(parser, command.Settings)
    positionals = (f"[{action.dest}]" for action in parser._actions if not action.option_strings)
    parser.usage = " ".join(["%(prog)s", *positionals, "[flags]"])
    flags = vars(parser.parse_intermixed_args(arguments[1:]))
    _open_standard_streams()
    try:
        status: int = command.run(read_settings(command.Settings, flags, os.environ))
        if sys.stdout is not None:
            sys.stdout.flush()
    except UserError as error:
        print(f"kvroute: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except BrokenPipeError:
        # The reader of the output has closed it. Python would try once more to flush it when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _BROKEN_PIPE_STATUS
    return status


def _open_standard_streams() -> None:
    """Open any closed standard stream. A socket would get its number, and the loop aborts on that."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _explain_commands(arguments: list[str]) -> NoReturn:
    """Print the version, the list of commands or an error, as the first argument asks, and exit."""
    from importlib.metadata import version

    parser = _Parser(prog="kvroute", description="A KV-cache-aware request router for LLM serving.")
    parser.add_argument("--version", action="version", version=f"kvroute {version('kvroute')}")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    parser.parse_args(arguments[:1])
    parser.print_help()
    parser.exit(2)
