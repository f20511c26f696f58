"""`--record FILE`: the router's traffic as a Mooncake trace, with lengths, timings and keyed hashes."""

import logging
import os
import queue
import secrets
import threading
import time
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvroute_protocols.blocks import ID_BYTES, TOKEN_BYTES, hash_blocks, root_id
from kvroute_protocols.errors import UserError
from kvroute_router.pipeline.request.token_request import NO_PROMPT
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.usage.appending import append_lines

FORMAT_VERSION = 1
# The longest prompt or reply in a trace.
MAX_TOKENS = 2**24
# Requests that end while this much waits for the disk are counted and left out.
MAX_PENDING_BYTES = 64 * 2**20
_PENDING_OVERHEAD_BYTES = 1024
_MAX_NAMES = 10_000
_CLOSE_TIMEOUT_S = 5.0
# Ids keep 53 bits, which every JSON reader holds exactly. The bits left out keep the chain secret.
_ID_SHIFT = np.uint64(11)

logger = logging.getLogger(__name__)


class Recording(NamedTuple):
    """A trace file that is open for appending."""

    path: Path
    # A descriptor, to which all the processes of a router append.
    file: int


class _Pending(msgspec.Struct, gc=False):
    """A line that waits for the writing thread, with what is needed to hash its prompt."""

    fields: dict[str, Any]
    model: str
    salt: str
    prompt: bytes


class Recorder:
    """Is called with each ended request. A thread hashes its prompt, and appends a line to the file.

    The hashes' key is never stored, so nobody can test a guessed prompt against a recording. Routers
    with a `shared_key` make the same hashes and count time from 1970, so that their files can be joined.
    """

    def __init__(
        self,
        path: str | Recording,
        *,
        block_size: int,
        max_bytes: int,
        now_s: float,
        shared_key: str | None = None,
    ) -> None:
        self.path, self._file = open_recording(path) if isinstance(path, str) else path
        self.recorded = self.dropped = 0
        self._block_size = block_size
        self._max_bytes = max_bytes
        self._origin_s = now_s - time.time() if shared_key else now_s
        secret = os.fsencode(shared_key) if shared_key else secrets.token_bytes(ID_BYTES)
        self._key = blake2b(secret, digest_size=ID_BYTES, person=b"hash_ids").hexdigest()
        self._key_id = blake2b(secret, digest_size=4, person=b"key_id").hexdigest()
        self._stopped = False
        # Each has one writer, the loop or the thread, so they need no lock.
        self._queued_bytes = self._done_bytes = 0
        self._pending: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_pending, name="kvroute-recorder", daemon=True)
        self._thread.start()
        logger.info("Recording traffic to %s.", self.path)

    def __call__(self, trace: RequestTrace) -> None:
        request = trace.request
        if self._stopped or (request.opaque and request.prompt == NO_PROMPT):
            return
        if self._queued_bytes - self._done_bytes > MAX_PENDING_BYTES:
            self.dropped += 1
            if self.dropped.bit_count() == 1:
                logger.warning("The recording cannot keep up, and lacks %d requests so far.", self.dropped)
            return
        self._queued_bytes += len(request.prompt) + _PENDING_OVERHEAD_BYTES
        self._pending.put(_Pending(self._describe(trace), trace.model, request.salt, request.prompt))

    def close(self) -> None:
        """Write what is pending, but wait only so long for a disk that hangs."""
        self._stopped = True
        self._pending.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        logger.info("Recorded %d requests in %s, and left out %d.", self.recorded, self.path, self.dropped)

    def _describe(self, trace: RequestTrace) -> dict[str, Any]:
        """Return the fields of a request's line, but for its hashes, which the writer's thread adds."""

        def after_arrival_ms(at_s: float | None) -> float | None:
            return None if at_s is None else round(1000 * (at_s - trace.received_at_s), 2)

        card = trace.decision.worker.card if trace.decision else None
        return {
            "kvroute_trace": FORMAT_VERSION,
            "timestamp": round(1000 * max(0.0, trace.received_at_s - self._origin_s), 2),
            "input_length": min(trace.prompt_tokens or trace.request.num_prompt_tokens, MAX_TOKENS),
            "output_length": trace.output_tokens,
            "opaque": trace.request.opaque,
            "outcome": trace.outcome,
            "model": trace.model,
            "worker": trace.worker_id,
            "prefill_worker": trace.prefill_worker_id,
            "migrations": len(trace.migrations),
            "cached_tokens": trace.cached_tokens,
            "predicted_cached_tokens": trace.predicted_cached_tokens,
            "placed_ms": after_arrival_ms(trace.placed_at_s),
            "first_token_ms": after_arrival_ms(trace.first_token_at_s),
            "ended_ms": after_arrival_ms(trace.ended_at_s),
            "pool_tokens": card.num_blocks * card.block_size if card and card.knows_num_blocks else None,
            "step_tokens": card and card.max_num_batched_tokens,
            "step_requests": card and card.max_num_seqs,
            "block_size": self._block_size,
            "key_id": self._key_id,
        }

    def _hash_ids(self, pending: _Pending) -> list[int]:
        """Return a keyed hash for each block of the prompt, the last partial block included."""
        size, prompt_bytes = self._block_size, pending.fields["input_length"] * TOKEN_BYTES
        # The engine may have counted more or fewer tokens than the router did.
        prompt = pending.prompt[:prompt_bytes].ljust(prompt_bytes, b"\xff")
        root = root_id(pending.model, size, self._key + pending.salt)
        ids = hash_blocks(root, prompt, size)
        if tail := prompt[len(ids) // ID_BYTES * size * TOKEN_BYTES :]:
            ids += hash_blocks(ids[-ID_BYTES:] or root, tail, len(tail) // TOKEN_BYTES)
        numbers: list[int] = (np.frombuffer(ids, "<u8")[:: ID_BYTES // 8] >> _ID_SHIFT).tolist()
        return numbers

    def _write_pending(self) -> None:
        """Write lines on the recorder's thread until it is closed, the file is full, or a write fails."""
        try:
            while pending := self._pending.get():
                line = msgspec.json.encode(pending.fields | {"hash_ids": self._hash_ids(pending)}) + b"\n"
                if not append_lines(self._file, line, self._max_bytes):
                    logger.warning("The recording %s reached --record-max-mb and has ended.", self.path)
                    break
                self.recorded += 1
                self._done_bytes += len(pending.prompt) + _PENDING_OVERHEAD_BYTES
        except OSError as error:
            logger.error("The recording %s cannot be written (%s) and has ended.", self.path, error.strerror)
        finally:
            self._stopped = True
            self._pending = queue.SimpleQueue()
            os.close(self._file)


def open_recording(name: str) -> Recording:
    """Create the file. A name that is taken gets a number, so that a restart overwrites nothing."""
    wanted = Path(name)
    if os.path.isdir(wanted):
        raise UserError(f"--record needs a file name, but {str(wanted)!r} is a folder.")
    for number in range(_MAX_NAMES):
        path = wanted.with_suffix(f".{number}{wanted.suffix}") if number else wanted
        try:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot create {str(path)!r} ({error.strerror}). Check --record.") from None
        if number:
            logger.warning("%s exists and is left alone. This recording goes to %s.", wanted, path)
        return Recording(path, file)
    raise UserError(f"{_MAX_NAMES} recordings are named after {str(wanted)!r}. Give --record another name.")
