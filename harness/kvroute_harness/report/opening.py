"""What the terminal and the page say besides their figures: the conclusion, and what it rests on."""

from collections.abc import Sequence

import msgspec

from kvroute_harness.measures import Summary
from kvroute_harness.report.answers import evidence
from kvroute_harness.report.conclusion import conclude
from kvroute_harness.report.figures import format_goal
from kvroute_harness.report.saved import SavedRun


class Opening(msgspec.Struct, frozen=True):
    """The conclusion, how sure each search is of its answer, and what the simulations assume."""

    conclusion: str
    evidence: list[str]
    assumptions: list[str]


def write_opening(runs: Sequence[SavedRun]) -> Opening:
    """Return the opening for these runs. What holds for only some of them is given with their names."""
    summaries = [saved.run.summary for saved in runs]
    names_by_text: dict[str, list[str]] = {}
    for summary in summaries:
        for text in [*_goal(summary), *summary.assumptions]:
            names_by_text.setdefault(text, []).append(summary.policy)
    return Opening(
        conclusion=conclude(runs),
        evidence=[
            f"{summary.policy}: {text}" if len(runs) > 1 else text
            for summary in summaries
            if (text := evidence(summary))
        ],
        assumptions=[
            text if len(names) == len(runs) else f"{', '.join(names)}: {text}"
            for text, names in names_by_text.items()
        ],
    )


def _goal(summary: Summary) -> list[str]:
    if summary.search is None:
        return []
    return [f"The goal is {format_goal(summary.search.goal)} in SLO, by more than the noise (± in points)."]
