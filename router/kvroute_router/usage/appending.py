"""Appending lines to a file that several processes share."""

import fcntl
import math
import os
from contextlib import suppress


def append_lines(file: int, lines: bytes, max_bytes: float = math.inf) -> bool:
    """Write all the lines or none of them. Return False if the file would grow beyond `max_bytes`."""
    # Some network filesystems have no locks. Appending is then still safe, unless the disk fills.
    with suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX)
    size = os.fstat(file).st_size
    try:
        if size + len(lines) > max_bytes:
            return False
        unwritten = memoryview(lines)
        while unwritten:
            unwritten = unwritten[os.write(file, unwritten) :]
        return True
    except OSError:
        # A pipe or a device cannot be truncated, and it is the first error that says what is wrong.
        with suppress(OSError):
            os.ftruncate(file, size)
        raise
    finally:
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_UN)
