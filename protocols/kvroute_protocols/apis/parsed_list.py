"""A long JSON array, such as a conversation's messages, decoded only where it differs from an earlier one."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

# No API takes more messages than this, and a longer list would hold the event loop while it is measured.
MAX_ITEMS = 16384
# About what the decoded form takes: for each byte of JSON (a string that is not ASCII may also keep its
# UTF-8), each object, and each array or further element.
_PER_BYTE, _OBJECT_BYTES, _ELEMENT_BYTES = 3, 240, 40
# What a result of `map` is taken to need, with room for a few functions.
_MAPPED_BYTES = 600

_split = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


class ParsedList(list[Any]):
    """An array's items, with its JSON. Later turns share the items, so nothing may change them."""

    def __init__(self, data: bytes, earlier: "ParsedList | None" = None, common_bytes: int = 0) -> None:
        """Decode `data`, whose first `common_bytes` are those of the `earlier` array.

        Bad JSON raises what msgspec raises, and more than MAX_ITEMS items raise ValueError.
        """
        self.data = data
        # The offset just after each item.
        self._ends = array("Q")
        self._decoded_bytes = 0
        self._mapped: dict[Callable[[Any], Any], list[Any]] = {}
        # The byte after an item must be the same too, since a number may go on.
        if earlier is not None and (count := bisect_left(earlier._ends, common_bytes)):
            self[:], self._ends = earlier[:count], earlier._ends[:count]
            self._mapped = {func: results[:count] for func, results in earlier._mapped.items()}
            self._decoded_bytes = earlier._decoded_bytes - _decoded_bytes(earlier.data[self._ends[-1] :])
        at = self._ends[-1] if self else 0
        rest = data[at:]
        # The zero stands in for the items that are known.
        new = _split(b"[0" + rest)[1:] if at else _split(data)
        if len(self) + len(new) > MAX_ITEMS:
            raise ValueError("too many items")
        at = at or data.index(b"[") + 1
        for item in new:
            # Only a comma and white space come before it.
            at = data.index(memoryview(item)[0], at) + len(item)
            self._ends.append(at)
        self.extend(map(_decode, new))
        self._decoded_bytes += _decoded_bytes(rest)

    @property
    def size_bytes(self) -> int:
        """An estimate of all the memory that it takes."""
        return len(self.data) + self._decoded_bytes + _MAPPED_BYTES * len(self)

    def map(self, func: Callable[[Any], T]) -> list[T]:
        """Return `func` of each item. It is called only for items that no earlier turn has given it."""
        results = self._mapped.get(func, [])
        if len(results) < len(self):
            results = self._mapped[func] = [*results, *map(func, self[len(results) :])]
        return results


def map_items(items: Iterable[Any], func: Callable[[Any], T]) -> list[T]:
    """Return `func` of each item, with the results of earlier turns if the items are a ParsedList.

    So `func` must depend on the item alone, and equal the function that those turns were given.
    """
    return items.map(func) if isinstance(items, ParsedList) else list(map(func, items))


def least_size_bytes(data_bytes: int) -> int:
    """Return the least that the `size_bytes` of a ParsedList of this much JSON can be."""
    return (1 + _PER_BYTE) * data_bytes


def _decoded_bytes(data: bytes) -> int:
    elements = data.count(b"[") + data.count(b",")
    return _PER_BYTE * len(data) + _OBJECT_BYTES * data.count(b"{") + _ELEMENT_BYTES * elements
