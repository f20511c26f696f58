"""Where the commands' log lines go."""

import json
import logging
from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec

from kvroute_protocols.options import option

# Whatever else a record has was given as `extra`, and becomes a field.
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class LogSettings(msgspec.Struct, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], option("Least severe line to log.")
    ] = "info"
    log_format: Annotated[Literal["text", "json"], option("With json, each line is one object.")] = "text"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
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


def configure_logging(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    # Libraries stay at warnings; their informational lines are about requests that we made, not the user.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("kvroute", "kvroute_protocols", "kvroute_router", "kvroute_worker", "kvroute_harness"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
