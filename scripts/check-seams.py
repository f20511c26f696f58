"""Fails if a file of the router's pipeline names an engine or an API, which only their own folders may."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.base import Api
from kvroute_protocols.engines import ENGINES

PIPELINE = Path(__file__).parents[1] / "router/kvroute_router/pipeline"


def names_in(source: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the text of each string that is such a name, and of each import of such a folder."""
    homes = {type(each).__module__ for each in (*APIS.values(), *ENGINES.values())} - {Api.__module__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in ENGINES or node.value.startswith(tuple(APIS)):
                yield node.lineno, node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                if any(f"{name}.".startswith(f"{home}.") for home in homes):
                    yield node.lineno, name


if __name__ == "__main__":
    faults = [
        f"{path}:{line}: {name!r} belongs in the folder of its API or engine."
        for path in sorted(PIPELINE.rglob("*.py"))
        for line, name in names_in(path.read_text())
    ]
    sys.exit("\n".join(faults) or None)
