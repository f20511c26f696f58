"""The settings that `simulate` and `loadtest` share. Nothing heavy is imported here."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Text, option

WORKLOAD_HELP = (
    "A trace's file, or a generator: shared-prefix, chat, agents or bursts, "
    "with any changes after a colon, as in chat:requests=200,turns=4."
)

TraceBlockSize = Annotated[
    int,
    option("Tokens that each of a trace's ids stands for. By default, as its lines imply.", ge=2, le=65536),
]


class AgentSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A closed loop, in which each agent sends a session's next turn once the last has been answered."""

    agents: (
        Annotated[
            int,
            option(
                "Closed loop: this many sessions at once, each turn waiting for the last.", ge=1, le=60_000
            ),
        ]
        | None
    ) = None
    warm_up: Annotated[float, option("With --agents: seconds at the start that no figure counts.", ge=0)] = (
        0.0
    )
    duration: (
        Annotated[float, option("With --agents: reuse the sessions for this many seconds in all.", gt=0)]
        | None
    ) = None

    def __post_init__(self) -> None:
        if self.duration is not None and self.warm_up >= self.duration:
            raise ValueError("--duration includes the warm-up, so it must be above --warm-up.")


class ReportSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that say how runs are judged, shown and saved."""

    json: Annotated[bool, option("Print one JSON object for each run instead of a table.")] = False
    report: Annotated[Text | None, option("Write a self-contained HTML report with plots to this file.")] = (
        None
    )
    save: Annotated[Text | None, option("Add the runs to this file, for a later --compare.")] = None
    compare: Annotated[
        tuple[str, ...], option("Show the runs in this file, from --save or --json, as well. Repeatable.")
    ] = ()
