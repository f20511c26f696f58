"""Finds a chat template's loop over the messages, and adds the hooks by which `message_loop` can resume it.

The hooks are handed every variable that the loop's body can read. A template in which the body could depend
on anything else is left as it is, and is always rendered whole.
"""

from collections import Counter
from collections.abc import Iterator

from jinja2 import nodes

from kvroute_router.text.message_loop import BEGIN, NOTE_INDEX, RUN_VARIABLE, STEP

# Their values do not change when messages are added after the next one.
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0", "previtem", "nextitem"})
_UNSUPPORTED = (nodes.Block, nodes.CallBlock, nodes.Extends, nodes.FromImport, nodes.Import, nodes.Include)


def make_resumable(template: nodes.Template) -> None:
    """Add the hooks to the template's largest outer loop, if they see all that it depends on."""
    outer = list(_outer_statements(template.body))
    macros = {each.name: each for each in outer if isinstance(each, nodes.Macro)}
    loops = [each for each in outer if isinstance(each, nodes.For) and each.find(nodes.Output)]
    if (
        not loops
        or any(template.find_all(_UNSUPPORTED))
        # An inner macro has the variables of where it was defined, and a name defined twice could be either.
        or len(macros) != len(list(template.find_all(nodes.Macro)))
        or any(each.name == RUN_VARIABLE for each in template.find_all(nodes.Name))
        or any(each.name == "random" for each in template.find_all(nodes.Filter))
        # A namespace is restored with copies of what it held.
        or any(map(_compares_identity, template.find_all(nodes.Test)))
    ):
        return
    loop = max(loops, key=lambda each: sum(1 for _ in each.find_all(nodes.Node)))
    if loop.recursive or loop.test or loop.else_ or not isinstance(loop.target, nodes.Name):
        return
    body, target = nodes.Scope(loop.body), loop.target.name
    positions = [each for each in body.find_all(nodes.Getattr) if _name_of(each.node) == "loop"]
    if sum(each.attr in _LOOP_POSITIONS for each in positions) != _reads(body)["loop"]:
        return

    reads, called = _reads(body), dict[str, nodes.Macro]()
    del reads[target], reads["loop"]
    while names := reads.keys() & macros.keys() - called.keys():
        for name in names:
            called[name] = macros[name]
            reads += _reads(macros[name])
    indexings = [each for part in (body, *called.values()) for each in _indexings(part)]
    indexed = Counter(_name_of(each.node) for each in indexings)
    only_indexed = {name for name, count in reads.items() if count == indexed[name]}

    for each in indexings:
        if (name := _name_of(each.node)) in only_indexed:
            each.arg = _hook(NOTE_INDEX, each.arg, nodes.Name(name, "load"))
    variables = [nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in sorted(reads)]
    known = nodes.Const(tuple(sorted(only_indexed))), nodes.Const(tuple(sorted(called)))
    loop.iter = _hook(BEGIN, loop.iter, nodes.Dict(variables), *known)
    loop.body.insert(0, nodes.If(_hook(STEP, nodes.Name("loop", "load")), [nodes.Continue()], [], []))
    template.set_lineno(loop.lineno).set_environment(template.environment)  # type: ignore[arg-type]


def _outer_statements(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """Yield the statements that run at most once, in the template's own scope and output."""
    for statement in body:
        if isinstance(statement, nodes.If):
            yield from _outer_statements([*statement.body, *statement.elif_, *statement.else_])
        else:
            yield statement


def _reads(part: nodes.Node) -> Counter[str]:
    """Count the uses of each variable. Assigning to a namespace's attribute is a use of the namespace."""
    loads = [each.name for each in part.find_all(nodes.Name) if each.ctx == "load"]
    return Counter(loads + [each.name for each in part.find_all(nodes.NSRef)])


def _indexings(part: nodes.Node) -> Iterator[nodes.Getitem]:
    """Yield each `variable[index]` that may pick one item of a list."""
    for each in part.find_all(nodes.Getitem):
        is_key = isinstance(each.arg, nodes.Const) and isinstance(each.arg.value, str)
        if _name_of(each.node) and not is_key and not isinstance(each.arg, nodes.Slice):
            yield each


def _compares_identity(test: nodes.Test) -> bool:
    return test.name == "sameas" and not all(isinstance(each, nodes.Const) for each in test.args)


def _name_of(node: nodes.Node) -> str:
    return node.name if isinstance(node, nodes.Name) else ""


def _hook(name: str, *arguments: nodes.Node) -> nodes.Filter:
    """Return a call of one of MessageLoop's methods. It is a filter, which the sandbox calls directly."""
    return nodes.Filter(nodes.Name(RUN_VARIABLE, "load"), name, list(arguments), [], None, None)
