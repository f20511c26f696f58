"""Where the commands' log lines go."""

import logging
from typing import Annotated, Literal

import msgspec

from kvroute_protocols.options import option


class LogSettings(msgspec.Struct, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], option("Least severe line to log.")
    ] = "info"


def configure_logging(settings: LogSettings) -> None:
    # Libraries stay at warnings; their informational lines are about requests that we made, not the user.
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    for package in ("kvroute", "kvroute_protocols", "kvroute_router", "kvroute_worker", "kvroute_harness"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
