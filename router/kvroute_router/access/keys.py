"""API keys: who is calling, from a TOML file that is read again when it changes."""

import hashlib
import logging
import re
import time
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.priority import PriorityClass
from kvroute_protocols.user_files import open_text

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 0.25
_FORMAT = "Each [[keys]] table takes key, tenant, and optionally admin, max_concurrent and priority."


class ApiKey(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Printable ASCII without spaces, or it could not be sent in a header.
    key: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    tenant: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    admin: bool = False
    max_concurrent: Annotated[int, msgspec.Meta(ge=1)] | None = None
    priority: PriorityClass = "normal"

    def __repr__(self) -> str:
        return f"ApiKey(tenant={self.tenant!r})"


class _KeyTables(msgspec.Struct, forbid_unknown_fields=True):
    keys: list[ApiKey]
    version: Literal[1] = 1


class KeyFile:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._checked_at = time.monotonic()
        self._version = self._current_version()
        self._keys = self._read()

    def find(self, presented: bytes) -> ApiKey | None:
        if (now := time.monotonic()) - self._checked_at >= _CHECK_INTERVAL_S:
            self._checked_at = now
            self._reload_if_changed()
        # By digest, so that the time a comparison takes says nothing about a key.
        return self._keys.get(hashlib.sha256(presented).digest())

    def _reload_if_changed(self) -> None:
        if (version := self._current_version()) == self._version:
            return
        self._version = version
        try:
            self._keys = self._read()
        except UserError as error:
            logger.error("%s The previous keys stay in force.", error)
        else:
            logger.info("Read %d API keys from %s.", len(self._keys), self._path)

    def _current_version(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _read(self) -> dict[bytes, ApiKey]:
        problem = f"Cannot use the API keys in {self._path}"
        try:
            with open_text(self._path.open("rb")) as file:
                tables = msgspec.convert(tomllib.loads(file.read()), _KeyTables)
        except OSError as error:
            raise UserError(f"{problem}: {error.strerror}. Check the path given to --api-keys.") from None
        except UnicodeDecodeError:
            raise UserError(f"{problem}: it is not UTF-8. Save it as UTF-8.") from None
        # Both parsers quote the file in some of their messages, and what they quote may be a key.
        except tomllib.TOMLDecodeError as error:
            place = str(error).rpartition("(")[2].rstrip(")")
            raise UserError(f"{problem}: it is not valid TOML {place}. {_FORMAT}") from None
        except msgspec.ValidationError as error:
            reason = re.sub(
                r"unknown field `.*?`(?= - at |$)", "an unknown field", str(error), flags=re.DOTALL
            )
            raise UserError(f"{problem}: {reason}. {_FORMAT}") from None
        keys: dict[bytes, ApiKey] = {}
        for number, key in enumerate(tables.keys, 1):
            if keys.setdefault(hashlib.sha256(key.key.encode()).digest(), key) is not key:
                raise UserError(f"{problem}: table {number} repeats an earlier key. Give each its own.")
        return keys
