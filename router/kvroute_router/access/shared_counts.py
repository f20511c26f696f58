"""Counts by name, such as each key's open requests, in memory that all the processes of one router share."""

import hashlib
import mmap
import os

import numpy as np

# Keys with an open request, in each process. The other processes do not see further ones.
MAX_OPEN_KEYS = 4096


class SharedCounts:
    """A table with a row for each process, which only that process writes, so that no lock is needed."""

    def __init__(self, descriptor: int, processes: int, number: int = 0) -> None:
        size = 2 * processes * MAX_OPEN_KEYS * 8
        os.ftruncate(descriptor, size)
        table = np.frombuffer(mmap.mmap(descriptor, size), np.int64)
        self._ids, self._counts = table.reshape(2, processes, MAX_OPEN_KEYS)
        self._number = number
        self._columns: dict[str, int] = {}
        self._free = list(range(MAX_OPEN_KEYS))

    def publish(self, key: str, count: int) -> None:
        """Set this process's own count for a name."""
        if key not in self._columns:
            if not self._free:
                return
            self._columns[key] = self._free.pop()
            self._ids[self._number, self._columns[key]] = _id_of(key)
        self._counts[self._number, self._columns[key]] = count
        if not count:
            self._free.append(self._columns.pop(key))

    def in_others(self, key: str) -> int:
        """Return the sum of the other processes' counts for a name."""
        places = self._ids == _id_of(key)
        places[self._number] = False
        return int(self._counts[places].sum())

    def wipe(self, number: int) -> None:
        """Clear the row of a process that has died."""
        self._counts[number] = 0


def _id_of(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
