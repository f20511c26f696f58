"""`--usage-log FILE`: a JSON line for each generation that has ended."""

import logging
import os
import queue
import threading
from contextlib import suppress
from datetime import datetime

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_router.usage.appending import append_lines

FORMAT_VERSION = 1
# Lines wait in memory while the disk is full or slow. Beyond this much, new ones are counted and dropped.
MAX_PENDING_BYTES = 32 * 2**20
RETRY_S = 1.0
_CLOSE_TIMEOUT_S = 5.0

logger = logging.getLogger(__name__)


class UsageRecord(msgspec.Struct, kw_only=True, gc=False):
    """What one call to a model has used, however many choices and attempts it took."""

    version: int = FORMAT_VERSION
    # When it ended.
    time: datetime
    request_id: str
    tenant: str
    key_name: str
    # The model that served it, and the alias that led there, if one did.
    model: str
    alias: str | None
    path: str
    priority: str
    outcome: str
    error: str | None
    # The prompt's tokens include the cached ones.
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # The names of those counts that are the router's estimates, and not the engine's.
    estimated: list[str]


class UsageLog:
    """A thread appends the lines. It opens the file by name each time, so that rotation needs no signal."""

    def __init__(self, path: str) -> None:
        """Create the file if there is none, or raise UserError."""
        self._path = os.path.abspath(path)
        try:
            os.close(self._open())
        except OSError as error:
            raise UserError(f"Cannot write to {path!r} ({error.strerror}). Check --usage-log.") from None
        self._pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_pending, name="kvroute-usage-log", daemon=True)
        # The loop writes the first three and the thread the others, so they need no lock.
        self.dropped_lines = self._queued_lines = self._queued_bytes = 0
        self.failed_writes = self._written_lines = self._written_bytes = 0

    @property
    def pending_lines(self) -> int:
        return self._queued_lines - self._written_lines

    def start(self) -> None:
        self._thread.start()

    def add(self, record: UsageRecord) -> None:
        """Queue a record for the writer, or count it as lost if too much is waiting."""
        if self._queued_bytes - self._written_bytes > MAX_PENDING_BYTES:
            self.dropped_lines += 1
            if self.dropped_lines.bit_count() == 1:
                logger.error("The usage log %s has lost %d lines so far.", self._path, self.dropped_lines)
            return
        line = msgspec.json.encode(record) + b"\n"
        self._queued_lines += 1
        self._queued_bytes += len(line)
        self._pending.put(line)

    def close(self) -> None:
        """Write what is pending, but wait only so long for a disk that hangs."""
        if self._thread.is_alive():
            self._closing.set()
            self._pending.put(b"")
            self._thread.join(_CLOSE_TIMEOUT_S)
        if lost := self.dropped_lines + self.pending_lines:
            logger.error("The usage log %s lacks %d lines that could not be written.", self._path, lost)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640)

    def _write_pending(self) -> None:
        """Write lines on the log's thread until it is closed. After a failure, keep them and try again."""
        lines, is_failing = bytearray(), False
        while True:
            if is_failing:
                self._closing.wait(RETRY_S)
            else:
                lines += self._pending.get()
            is_last = self._closing.is_set()
            with suppress(queue.Empty):
                while True:
                    lines += self._pending.get_nowait()
            try:
                self._append(bytes(lines))
            except OSError as error:
                self.failed_writes += 1
                if not is_failing:
                    message = "The usage log %s cannot be written (%s). Its lines wait in memory."
                    logger.error(message, self._path, error.strerror)
                is_failing = True
            else:
                if is_failing:
                    logger.info("The usage log %s is being written again.", self._path)
                lines, is_failing = bytearray(), False
            if is_last:
                return

    def _append(self, lines: bytes) -> None:
        file = self._open()
        try:
            append_lines(file, lines)
        finally:
            os.close(file)
        self._written_lines += lines.count(b"\n")
        self._written_bytes += len(lines)
