"""Writes to a standard stream without ever waiting for its reader."""

import os
import select
import threading
from collections import deque
from contextlib import suppress

MAX_UNWRITTEN_BYTES = 4 * 2**20
# How long a process that is ending waits for the reader.
FLUSH_TIMEOUT_S = 1.0


class NonBlockingOutput:
    """Queues lines for a thread, which writes them straight to the descriptor.

    logging's QueueListener would not do. Blocked in `sys.stderr` it holds a lock that Python needs to exit.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unwritten: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None
        self._is_stuck = False

    def write_line(self, text: str) -> bool:
        """Queue a line. Return False if it is dropped, because too much is already waiting."""
        line = f"{text}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._unwritten_bytes + len(line) > MAX_UNWRITTEN_BYTES:
                return False
            self._unwritten.append(line)
            self._unwritten_bytes += len(line)
            self._changed.notify_all()
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_all, name="kvroute-output", daemon=True)
                self._writer.start()
        return True

    def flush(self) -> None:
        """Wait briefly for the queue to empty, unless the last such wait was in vain."""
        with self._changed:
            if not self._is_stuck:
                self._is_stuck = not self._changed.wait_for(lambda: not self._unwritten, FLUSH_TIMEOUT_S)

    def _write_all(self) -> None:
        """Write queued lines for ever, on the thread that alone may block on the stream."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                lines = self._next_lines()
            # With no reader left, or a full disk, serving goes on without these lines.
            with suppress(OSError):
                self._write(b"".join(lines))
            with self._changed:
                for _ in lines:
                    self._unwritten_bytes -= len(self._unwritten.popleft())
                self._is_stuck = False
                self._changed.notify_all()

    def _next_lines(self) -> list[bytes]:
        """Return the lines that fit one atomic write, so that processes that share a pipe mix none."""
        lines: list[bytes] = []
        size = 0
        for line in self._unwritten:
            if (size := size + len(line)) > select.PIPE_BUF and lines:
                break
            lines.append(line)
        return lines

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


STDOUT, STDERR = NonBlockingOutput(1), NonBlockingOutput(2)
