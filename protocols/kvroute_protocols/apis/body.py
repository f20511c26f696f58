"""A request's JSON body, which is split into its fields once and encoded once for each attempt."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from kvroute_protocols.apis.parsed_list import ParsedList, map_items
from kvroute_protocols.errors import RequestError

Json = dict[str, Any]
T = TypeVar("T")

_NULL, _FALSE = Raw(b"null"), Raw(b"false")
# The lists that a conversation sends again with each turn, and the size from which reusing one pays.
_REPEATED_LISTS = ("messages", "input", "tools", "system")
_MIN_REUSED_BYTES = 4096
_NAMED_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


class Body:
    """A JSON object whose values stay as the client wrote them, and are decoded only when asked for."""

    content_type = "application/json"
    # Decodes a long list, given its field's name and its JSON, with the help of the conversation's last turn.
    # It returns None for one that is too large to be kept for the next.
    parse_list: Callable[[str, Raw], ParsedList | None] | None = None

    def __init__(self, data: bytes) -> None:
        """Split `data` into fields, or raise RequestError if it is not a JSON object."""
        self.fields = decode_request(data, dict[str, Raw])
        self._data: bytes | None = data
        self._decoded: Json = {}
        self._lists: dict[str, ParsedList | None] = {}

    def is_set(self, name: str) -> bool:
        """Return whether the field is there, and neither null nor false."""
        return self.fields.get(name, _NULL) not in (_NULL, _FALSE)

    def get(self, name: str, kind: Any = Any) -> Any:
        """Return the field, or None if it is missing or not of this type, which the engine may judge."""
        if name not in self.fields:
            return None
        try:
            return _decoder_for(kind).decode(self.fields[name])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def require(self, name: str, kind: Any) -> Any:
        """Return the field, or None if it is missing. One of another type raises RequestError."""
        return decode_request(self.fields[name], kind, within=name) if name in self.fields else None

    def values(self, names: Iterable[str]) -> Json:
        """Return those of these fields that are given, each decoded only once.

        Do not change them, since other turns of the conversation may have the very same objects.
        """
        decoded, given = self._decoded, {}
        for name in names:
            if self.fields.get(name, _NULL) != _NULL:
                if name not in decoded:
                    decoded[name] = self._reused_list(name) or decode_request(self.fields[name], Any, name)
                given[name] = decoded[name]
        return given

    def map_items(self, name: str, func: Callable[[Any], T]) -> list[T]:
        """Return `func` of each item of a field, if that is a list, by `parsed_list.map_items`."""
        items = self.values([name]).get(name)
        return map_items(items, func) if isinstance(items, list) else []

    def _reused_list(self, name: str) -> ParsedList | None:
        """Return the field as a list that later turns can build on, if it is long and well formed."""
        if len(raw := self.fields.get(name, _NULL)) < _MIN_REUSED_BYTES or name not in _REPEATED_LISTS:
            return None
        if name not in self._lists:
            self._lists[name] = None
            # Decoding it afresh will say what is wrong with it, if anything.
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                self._lists[name] = self.parse_list(name, raw) if self.parse_list else None
        return self._lists[name]

    def forget_values(self) -> None:
        """Free what `values` has decoded, which takes several times the memory of the body."""
        self._decoded, self._lists = {}, {}

    def set(self, name: str, value: object) -> None:
        self.fields[name], self._data = Raw(msgspec.json.encode(value)), None
        self._decoded.pop(name, None)
        self._lists.pop(name, None)

    def remove(self, names: Iterable[str]) -> None:
        for name in self.fields.keys() & names:
            del self.fields[name]
            self._data = None

    def encode(self, edits: Mapping[str, object] | None = None) -> bytes:
        """Return the body with these fields replaced. With no change at all, it is the client's own bytes."""
        if edits or self._data is None:
            return msgspec.json.encode({**self.fields, **(edits or {})})
        return self._data

    def drop_repeated_fields(self) -> None:
        """Make `encode` write each field once, so that no parser can pick a value that we have not seen."""
        self._data = None

    def decode(self, kind: type[T]) -> T:
        """Return the whole body as a `kind`, or raise a RequestError that names the faulty field."""
        if any(map(self._reused_list, _REPEATED_LISTS)):
            # The lists are checked without being decoded again. A fault is left for the decoder to name.
            with suppress(msgspec.ValidationError, RequestError):
                return msgspec.convert(self.values(self.fields), kind, str_keys=True)
        if _NULL not in self.fields.values():
            return decode_request(self.encode(), kind)
        # Clients send null for features that they do not use, including ones that we do not have.
        given = {name: value for name, value in self.fields.items() if value != _NULL}
        return decode_request(msgspec.json.encode(given), kind)


@functools.cache
def _decoder_for(kind: Any) -> msgspec.json.Decoder[Any]:
    # `msgspec.json.decode` studies its type anew in each call, which takes longer than a short body does.
    return msgspec.json.Decoder(kind)


def decode_request(data: bytes | Raw, kind: type[T], within: str = "") -> T:
    """Decode a client's JSON, or raise a RequestError that names the faulty field."""
    try:
        return cast(T, _decoder_for(cast(Hashable, kind)).decode(data))
    except msgspec.ValidationError as error:
        raise invalid_field(error, within) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(
            400, f"The request body is not valid JSON: {error}.", param=within or None
        ) from None


def invalid_field(error: msgspec.ValidationError, within: str = "") -> RequestError:
    """Turn msgspec's complaint about a value inside the field `within` into a 400 in OpenAI's words."""
    reason, at, path = str(error).rpartition(" - at `")
    reason, path = (reason, path.partition("$")[2].rstrip("`")) if at else (path, "")
    named = _NAMED_FIELD.fullmatch(reason)
    param = f"{within}{path}.{named[2][:80]}" if named else within + path
    param = param.lstrip(".")
    if named and named[1] == "contains unknown":
        return RequestError(
            400, f"`{param}` is not supported. Leave it out.", param=param, code="unsupported_parameter"
        )
    if named:
        return RequestError(400, f"`{param}` is required.", param=param, code="missing_required_parameter")
    return RequestError(
        400, f"Invalid `{param or 'body'}`: {reason[:200]}.", param=param or None, code="invalid_value"
    )
