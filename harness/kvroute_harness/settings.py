"""The settings that `simulate` and `loadtest` share. Nothing heavy is imported here."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Text, option

WORKLOAD_HELP = (
    "A trace in Mooncake's format, or a generator: shared-prefix, chat, agents or bursts, "
    "with any changes after a colon, as in chat:requests=200,turns=4."
)

TraceBlockSize = Annotated[
    int,
    option("Tokens that each of a trace's ids stands for. By default, as its lines imply.", ge=2, le=65536),
]


class ReportSettings(msgspec.Struct, frozen=True, kw_only=True):
    json: Annotated[bool, option("Print one JSON object for each run instead of a table.")] = False
    report: Annotated[Text | None, option("Write a self-contained HTML report with plots to this file.")] = (
        None
    )
    save: Annotated[Text | None, option("Add the runs to this file, for a later --compare.")] = None
    compare: Annotated[
        tuple[str, ...], option("Show the runs in this file, from --save or --json, as well. Repeatable.")
    ] = ()
