"""How runs that are shown together are told apart, and whether they did the same work."""

from collections import Counter
from collections.abc import Sequence

from kvroute_harness.measures import WORKLOAD_KEY, Summary
from kvroute_harness.report.saved import FORMAT_VERSION, SavedRun
from kvroute_router.observe.wording import counted


def distinct_names(summaries: Sequence[Summary]) -> list[str]:
    """Return a name for each run. Runs of one name get their fleet's size if it differs, or their place."""
    names = [summary.policy for summary in summaries]
    sizes = [counted(summary.workers, "worker") if summary.workers else "" for summary in summaries]
    by_name, by_size = Counter(names), Counter(zip(names, sizes, strict=True))
    return [
        name
        if by_name[name] == 1
        else f"{name} ({size if size and by_size[name, size] == 1 else f'run {n}'})"
        for n, (name, size) in enumerate(zip(names, sizes, strict=True), 1)
    ]


def why_unlike(runs: Sequence[SavedRun]) -> str:
    """Return the reason that these runs cannot be ranked, to follow "because", or "" if they can be."""
    summaries = [saved.run.summary for saved in runs]
    for saved, summary in zip(runs, summaries, strict=True):
        if summary.is_interrupted:
            return f"{summary.policy} was interrupted"
        if saved.format_version < FORMAT_VERSION:
            return f"{summary.policy} was saved by an earlier release, which did not keep all of its settings"
    settings = [
        summary.work
        | {"--slo-ttft-ms": f"{saved.slo.slo_ttft_ms:g}", "--slo-tpot-ms": f"{saved.slo.slo_tpot_ms:g}"}
        for saved, summary in zip(runs, summaries, strict=True)
    ]
    differences = []
    for key in dict.fromkeys(key for each in settings for key in each):
        values = [each.get(key, "none") for each in settings]
        if other := next((index for index, value in enumerate(values) if value != values[0]), 0):
            if key == WORKLOAD_KEY:
                values = [saved.workload for saved in runs]
                if values[0] == values[other]:
                    differences.append(f"the contents of {values[0]}")
                    continue
            pair = ", ".join(f"{values[index]} for {summaries[index].policy}" for index in (0, other))
            differences.append(f"{key} ({pair})")
    return f"the runs differ in {' and '.join(differences)}" if differences else ""
