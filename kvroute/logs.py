"""Logging for the commands, as text or JSON. It is rate-limited, and never blocks."""

import json
import logging
import threading
import time
from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec

from kvroute.output import STDERR, NonBlockingOutput
from kvroute_protocols.options import option

# One place in the code may log this many lines in a window. The rest are counted, and get one line.
MAX_REPEATS, REPEAT_WINDOW_S = 20, 10.0
# Whatever else a record has was given as `extra`, and becomes a field.
_STANDARD_ATTRIBUTES = {
    *vars(logging.makeLogRecord({})),
    "message",
    "asctime",
    "color_message",
    "is_asked_for",
}


class LogSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for the log's level and format."""

    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], option("Least severe line to log.")
    ] = "info"
    log_format: Annotated[Literal["text", "json"], option("With json, each line is one object.")] = "text"


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with its `extra` attributes as fields."""

    def format(self, record: logging.LogRecord) -> str:
        """Return a record as one line of JSON, with any extra fields that it was given."""
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Window(msgspec.Struct):
    """Counts the records of one logging statement in one period of the rate limit."""

    started_at_s: float
    count: int = 0
    last_suppressed: logging.LogRecord | None = None


class BoundedHandler(logging.Handler):
    """Limits the rate of each logging statement. Records marked `is_asked_for` are exempt."""

    def __init__(self, output: NonBlockingOutput) -> None:
        super().__init__()
        self._output = output
        self._windows: dict[tuple[str, int, int], _Window] = {}
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_asked_for", False) or not self._is_repeat(record):
            self._write(record)

    def flush(self) -> None:
        for window in list(self._windows.values()):
            self._log_suppressed(window)
        self._output.flush()

    def _is_repeat(self, record: logging.LogRecord) -> bool:
        """Count a record, and return whether its statement is over the rate limit."""
        place, now = (record.pathname, record.lineno, record.levelno), time.monotonic()
        window = self._windows.get(place)
        if window is None or now >= window.started_at_s + REPEAT_WINDOW_S:
            window = self._windows[place] = _Window(now)
        window.count += 1
        if window.count <= MAX_REPEATS:
            return False
        if window.last_suppressed is None:
            timer = threading.Timer(
                window.started_at_s + REPEAT_WINDOW_S - now, self._log_suppressed, [window]
            )
            timer.daemon = True
            timer.start()
        window.last_suppressed = record
        return True

    def _log_suppressed(self, window: _Window) -> None:
        """Log one line in place of the records that a window has suppressed."""
        assert self.lock is not None
        with self.lock:
            last, repeats = window.last_suppressed, window.count - MAX_REPEATS
            if last is None:
                return
            window.last_suppressed, window.count = None, MAX_REPEATS
            summary = logging.makeLogRecord(vars(last) | {"repeats": repeats, "exc_info": None})
            summary.msg, summary.args = "%s (The last of %d more like it.)", (last.getMessage(), repeats)
            self._write(summary)

    def _write(self, record: logging.LogRecord) -> None:
        """Write a record, after a notice of how many lines were dropped before it, if any were."""
        try:
            lines = self.format(record)
        except Exception:
            lines = f"A log line of {record.pathname}:{record.lineno} could not be formatted."
        if self._dropped:
            words = f"{self._dropped} log lines were dropped, because standard error was not being read."
            notice = logging.LogRecord(__name__, logging.WARNING, "", 0, words, None, None)
            lines = f"{self.format(notice)}\n{lines}"
        self._dropped = 0 if self._output.write_line(lines) else self._dropped + 1


def flush_logs() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def configure_logging(settings: LogSettings) -> None:
    """Send this process's log to standard error, at the level and in the format of the settings."""
    handler = BoundedHandler(STDERR)
    logging.captureWarnings(True)
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    # Libraries stay at warnings; their informational lines are about requests that we made, not the user.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("kvroute", "kvroute_protocols", "kvroute_router", "kvroute_worker", "kvroute_harness"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
