"""The file of --model-aliases."""

import graphlib
import math
from collections import defaultdict
from typing import Any

from kvroute_router.aliases.patterns import matches
from kvroute_router.settings.watched_file import WatchedFile

FORMAT_VERSION = 1
# By served model, its share of an alias's new conversations. The shares add up to 1.
Shares = dict[str, float]


class Aliases:
    """Names and patterns, each with the served models that it leads to."""

    def __init__(self, weights: dict[str, dict[str, float]]) -> None:
        """Take each alias's targets. One that is another alias stands for that alias's own."""
        others = {name: sorted(targets.keys() & weights.keys() - {name}) for name, targets in weights.items()}
        shares: dict[str, Shares] = {}
        try:
            order = list(graphlib.TopologicalSorter(others).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"{' and '.join(map(repr, error.args[1][1:]))} lead to each other") from None
        for name in order:
            own, total = defaultdict[str, float](float), sum(weights[name].values())
            for target, weight in weights[name].items():
                for model, share in (shares[target] if target in others[name] else {target: 1.0}).items():
                    own[model] += share * weight / total
            shares[name] = dict(own)
        self.named = {name: shares[name] for name in weights if "*" not in name}
        # The models that share an alias's new conversations with others.
        live = [list(filter(each.get, each)) for each in shares.values()]
        self.versions = {model for models in live if len(models) > 1 for model in models}
        patterns = sorted(
            (name for name in weights if "*" in name), key=lambda each: each.count("*") - len(each)
        )
        self._patterns = {pattern: shares[pattern] for pattern in patterns}

    def matching(self, name: str) -> Shares | None:
        """Return the targets of the longest pattern that the name matches."""
        return next((shares for each, shares in self._patterns.items() if matches(name, each)), None)


class AliasFile(WatchedFile[Aliases]):
    """Reads the table [aliases]."""

    contents, flag = "aliases", "--model-aliases"
    format = 'Under [aliases], write lines like "claude-*" = "coder" or coder = { "v1" = 90, "v2" = 10 }.'

    def parse(self, tables: dict[str, Any]) -> Aliases:
        if (version := tables.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"it has version {version!r}, and this kvroute reads version {FORMAT_VERSION}")
        if stray := sorted(tables.keys() - {"version", "aliases"}):
            raise ValueError(f"{stray[0]!r} is outside the table [aliases]")
        if not isinstance(aliases := tables.get("aliases"), dict):
            raise ValueError("it has no table [aliases]")
        return Aliases({name: _weights_of(name, targets) for name, targets in aliases.items()})


def _weights_of(alias: str, targets: object) -> dict[str, float]:
    """Return the weight of each model that an alias leads to. A lone name has the weight 1."""
    weights = {targets: 1.0} if isinstance(targets, str) else targets
    if not isinstance(weights, dict):
        raise ValueError(f"{alias!r} needs a model's name or a table of weights")
    for name in (alias, *weights):
        if not name or name != name.strip():
            raise ValueError(f"at {alias!r}, the name {name!r} is empty or has white space at an end")
    for model, weight in weights.items():
        if "*" in model:
            raise ValueError(f"{alias!r} leads to the pattern {model!r}, where it needs one model's name")
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            # TOML reads a bare name with a dot, such as gpt-4.1, as a table within a table.
            raise ValueError(
                f"in {alias!r}, the weight of {model!r} is {weight!r} and not a number of 0 or more "
                "(a name with a dot needs quotes)"
            )
    if not any(weights.values()):
        raise ValueError(f"{alias!r} needs a model with a weight above 0")
    return weights
