"""Holds the calls that a model makes of its own accord to the schemas of `strict` tools."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import jsonschema_rs
import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import CallDelta
from kvroute_protocols.errors import first_line
from kvroute_router.errors import RequestError


class StrictCalls:
    """Checks each call of one choice once it is whole, before its end reaches the client."""

    def __init__(self, schemas: Mapping[str, Json]) -> None:
        self._schemas = schemas
        self._name = ""
        self._arguments: list[str] = []

    def feed(self, calls: Sequence[CallDelta], finish: str | None) -> None:
        """Raise RequestError for a call that does not fit. One that a limit has cut short is not judged."""
        for call in calls:
            if call.name is not None:
                self._check()
                self._name, self._arguments = call.name, []
            self._arguments.append(call.arguments)
        if finish not in (None, "length"):
            self._check()

    def _check(self) -> None:
        """Raise an error if the call that has just ended does not fit its tool's strict schema."""
        if self._name not in self._schemas:
            return
        try:
            # The schema is a client's, so it may neither fetch a reference nor run a pattern that backtracks.
            validator = jsonschema_rs.validator_for(
                self._schemas[self._name],
                retriever=_refuse_to_fetch,
                pattern_options=jsonschema_rs.RegexOptions(),
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            message = (
                f"The schema of the strict tool {self._name!r} cannot be used: {first_line(error)[:200]}."
            )
            raise RequestError(400, message, param="tools", code="invalid_value") from None
        try:
            validator.validate(msgspec.json.decode("".join(self._arguments)))
        except (ValueError, msgspec.DecodeError) as error:
            message = (
                f"The model's call of {self._name!r} does not fit the tool's strict schema: "
                f"{first_line(error)[:200]}. Try again, or force the call with `tool_choice`."
            )
            raise RequestError(502, message, code="invalid_tool_call") from None


def _refuse_to_fetch(address: str) -> NoReturn:
    raise ValueError("a reference must stay within the schema")
