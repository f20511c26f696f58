"""Decodes the arguments of a chat's earlier tool calls, which templates expect as objects."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from kvroute_protocols.apis.body import Json

# JSON inside a string escapes the limits on a request body, so a chat's arguments have their own.
_MAX_STRUCTURE = 500_000
# About what a decoded call takes besides its texts, and each object, array or element in its arguments.
_CALL_BYTES, _STRUCTURE_BYTES = 800, 100


class DecodedCalls(NamedTuple):
    """A message with its calls' arguments decoded. The totals are of the whole chat up to that message."""

    position: int
    message: Json
    total_structure: int
    total_bytes: int


def decode_calls(messages: list[Json], known: list[DecodedCalls]) -> list[DecodedCalls]:
    """Return the `known` results, which are for the first messages, and those for the later ones with calls.

    As in vLLM, arguments that are no object become `{}`.
    """
    last, _, structure, size_bytes = known[-1] if known else DecodedCalls(-1, {}, 0, 0)

    def decode(call: Any) -> Any:
        """Return a call with its arguments as an object, unless the chat's limit has been passed."""
        nonlocal structure, size_bytes
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        if isinstance(arguments := function.get("arguments"), str):
            structure += (count := sum(map(arguments.count, "[{,")))
            if structure > _MAX_STRUCTURE:
                return call
            size_bytes += _CALL_BYTES + _STRUCTURE_BYTES * count + 2 * len(arguments)
            with suppress(RecursionError, msgspec.DecodeError):
                arguments = msgspec.json.decode(arguments)
        decoded = arguments if isinstance(arguments, dict) else {}
        return {**call, "function": {**function, "arguments": decoded}}

    results = list(known)
    for position, message in enumerate(messages[last + 1 :], last + 1):
        if "tool_calls" in message:
            decoded = {**message, "tool_calls": list(map(decode, message["tool_calls"]))}
            results.append(DecodedCalls(position, decoded, structure, size_bytes))
    return results
