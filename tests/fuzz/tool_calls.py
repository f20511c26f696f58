"""A model's reply with tool calls, in every format, and the client's schema of the tools."""

import msgspec

from kvroute_protocols.apis.delta import Delta, join_deltas
from kvroute_router.text.reasoning import THINK_TAGS, ReasoningSplitter
from kvroute_router.text.tool_calls.formats import CALL_FORMATS
from tests.support.call_writers import WRITERS, random_calls

_PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "i": {"type": ["integer", "null"]},
        "n": {"anyOf": [{"type": "number"}, {"const": "none"}]},
        "b": {"enum": [True, False]},
        "a": {"type": "array"},
        "o": {"$ref": "#/$defs/o"},
    },
    "$defs": {"o": {"type": "object"}},
}
# In the place of a number, whichever language the calls are written in.
_NUMBERS = (
    "1e999",
    "9" * 5000,
    '"\\ud800"',
    "1j",
    "b''",
    "{1}",
    "-" * 3000 + "1",
    "[" * 3000,
    "1+" * 3000 + "1",
)


def run(mutator):
    rng = mutator.rng
    name, parameters = rng.choice(list(WRITERS)), _PARAMETERS
    try:
        parameters = msgspec.json.decode(
            mutator.sometimes(0.3, msgspec.json.encode(parameters), msgspec.json), type=dict
        )
    except (ValueError, RecursionError):
        parameters = {}
    reply = rng.choice(("", "Sure. ", "<think>Hm.</think>\n")) + WRITERS[name](random_calls(rng))
    if rng.random() < 0.3:
        reply = reply.replace("2.5", rng.choice(_NUMBERS))
    reply = mutator.sometimes(0.9, reply.encode()).decode(errors="replace")
    options = {"parallel": rng.random() < 0.8, "is_cut": rng.random() < 0.2}
    whole, in_pieces = (
        _parse(CALL_FORMATS[name], {"f": parameters, "g": {}}, pieces, **options)
        for pieces in ([reply], mutator.cut(reply))
    )
    assert whole == in_pieces, (name, reply[:500], whole[:500], in_pieces[:500])


def _parse(call_format, functions, pieces, *, parallel, is_cut):
    """The JSON of what the client gets."""
    splitter, parser = ReasoningSplitter(THINK_TAGS, ""), call_format.new_parser(functions, parallel=parallel)
    answers = [piece if splitter.finished else splitter.feed(piece)[1] for piece in pieces]
    parsed = [*map(parser.feed, [*answers, splitter.flush()[1]]), parser.flush(is_cut=is_cut)]
    whole = join_deltas([Delta(0, text, calls=calls) for text, calls in parsed])
    return msgspec.json.encode([whole.text, whole.calls])
