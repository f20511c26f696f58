"""Tells which weights an outside engine serves, from the little that it says of them."""

import re
import threading
from functools import lru_cache
from pathlib import Path

from kvroute_protocols.errors import UserError
from kvroute_worker.models.daemon_thread import in_daemon_thread
from kvroute_worker.models.model import weights_digest
from kvroute_worker.sidecar.background_call import BackgroundCall

# A model's folder in Hugging Face's cache, which is named after its id and commit wherever it is mounted.
_HUB_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})$")
# Many engines name one folder, which should be read once.
_READING = threading.Lock()


class WeightsIdentity:
    """A name on which replicas of the same weights agree, as far as that can be told."""

    def __init__(self) -> None:
        self._path = self._version = self._digest = ""
        self.reading = BackgroundCall(lambda: in_daemon_thread(lambda: _digest_of(self._path)))

    @property
    def name(self) -> str:
        """The folder's digest once that is known, and else what the engine calls its weights."""
        self._digest = self.reading.take() or self._digest
        snapshot = _HUB_SNAPSHOT.search(self._path)
        name = f"{snapshot[1].replace('--', '/')}@{snapshot[2]}" if snapshot else self._digest or self._path
        return f"{name}@{self._version}" if self._version else name

    async def update(self, path: str, version: str) -> bool:
        """Take the hub id or path that the engine loaded, and its label. Return whether they have changed."""
        if (path.rstrip("/"), version) == (self._path, self._version):
            return False
        await self.reading.cancel()
        self._path, self._version, self._digest = path.rstrip("/"), version, ""
        return True


def _digest_of(path: str) -> str:
    """Return "" unless this machine has the folder too, which it usually does not."""
    if not path.startswith("/") or _HUB_SNAPSHOT.search(path):
        return ""
    try:
        with _READING:
            return _cached_digest(path, max(each.stat().st_mtime_ns for each in Path(path).iterdir()))
    except (OSError, ValueError, UserError):
        return ""


@lru_cache(maxsize=16)
def _cached_digest(path: str, changed_at_ns: int) -> str:
    return weights_digest(Path(path), sampled=True)
