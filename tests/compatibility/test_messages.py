"""Each message that the release wrote means the same to this code, which writes it back the same."""

import json

import msgspec
import pytest

from kvroute_protocols.codec import Reader, encode
from tests.compatibility import wire
from tests.compatibility.release import RELEASED

SAMPLES = [json.loads(line) for line in (RELEASED / "messages.jsonl").read_text().splitlines()]


def without_additions(new, old, *, lists_may_grow=False):
    """`new` less the fields that `old` lacks. On the wire, an array-like struct gains them at its end."""
    if isinstance(new, dict) and isinstance(old, dict) and old:
        return {
            key: without_additions(new[key], old[key], lists_may_grow=lists_may_grow)
            for key in old
            if key in new
        }
    if isinstance(new, list) and isinstance(old, list) and (lists_may_grow or len(new) == len(old)):
        return [
            without_additions(*pair, lists_may_grow=lists_may_grow) for pair in zip(new, old, strict=False)
        ]
    return new


@pytest.mark.parametrize("sample", SAMPLES, ids=[sample["fields"]["tag"] for sample in SAMPLES])
def test_a_released_message_decodes_and_encodes_the_same(sample):
    released, fields, received = bytes.fromhex(sample["bytes"]), sample["fields"], []
    types = wire.message_types()
    assert fields["tag"] in types, "A tag is on the wire, so it can never change."
    Reader(types[fields["tag"]], received.append)(released)
    assert received, "The message was refused."
    assert without_additions(wire.by_name(received[0]), fields) == fields

    written = encode(received[0])
    new, old = (msgspec.msgpack.decode(payload[1:]) for payload in (written, released))
    assert written[:1] == released[:1]
    # Both are packed again, since a map's header grows with the number of fields that its struct could have.
    assert msgspec.msgpack.encode(without_additions(new, old, lists_may_grow=True)) == msgspec.msgpack.encode(
        old
    )


def test_no_field_gains_a_value_that_the_release_would_refuse():
    released, current = json.loads((RELEASED / "closed_sets.json").read_text()), wire.closed_sets()
    # A field may be opened to any value, so that later releases can be read.
    still_closed = released.keys() & current.keys()
    assert "Frame.outputs.failure.kind" in still_closed
    assert {path: current[path] for path in still_closed} == {path: released[path] for path in still_closed}
