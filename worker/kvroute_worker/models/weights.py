"""A digest that tells one set of weights from another, wherever their files came from."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from kvroute_protocols.errors import UserError

_CHUNK_BYTES = 2**20
_SAMPLED_CHUNKS = 64


def digest_weights(files: list[Path], config: dict[str, Any], sampled: bool) -> str:
    """Return a digest of the files and of the config, which also shapes the model's output.

    It guards against mistakes and not forgery, so each chunk is first reduced to its CRC-32, which is
    quicker than a disk. With `sampled`, at most 64 evenly spaced chunks of each file are read.
    """
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for path in files:
        try:
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                stride = max(_CHUNK_BYTES, -(-size // _SAMPLED_CHUNKS) if sampled else 0)
                for offset in range(0, size, stride):
                    file.seek(offset)
                    digest.update(crc32(buffer[: file.readinto(buffer)]).to_bytes(4))
        except OSError as error:
            raise UserError(
                f"Cannot read {path} ({error.strerror}). Restore it from the model's source."
            ) from None
    return digest.hexdigest()[:16]
