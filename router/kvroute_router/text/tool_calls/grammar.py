"""The grammar that forces a call."""

import json
from collections.abc import Mapping
from typing import Any


def call_grammar(parameters: Mapping[str, Any], *, parallel: bool, or_schema: Any = None) -> str:
    """Return a Lark grammar for Hermes-style calls of these functions, or JSON that fits `or_schema`."""

    def json_rule(schema: Any) -> str:
        # Free whitespace lets a weak model pad for ever.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return "%json " + json.dumps({**schema, "x-guidance": layout})

    # Each schema is a rule of its own, so that its references to `#` still find it.
    rules = ["start: call" + (' ("\\n" call)*' if parallel else "") + (" | answer" if or_schema else "")]
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(parameters))))
    for number, (name, schema) in enumerate(parameters.items()):
        head = json.dumps(f'<tool_call>\n{{"name": "{name}", "arguments": ')
        rules.append(f'call_{number}: {head} arguments_{number} "}}\\n</tool_call>"')
        # A schema allows arguments that it does not list by default, but no function takes them.
        is_listed = "properties" in schema and schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
        defaults = {"type": "object", "additionalProperties": not is_listed}
        rules.append(f"arguments_{number}: {json_rule({**defaults, **schema})}")
    if or_schema:
        rules.append(f"answer: {json_rule(or_schema)}")
    return "\n".join(rules)
