"""Copies between the host and a device that do not wait for the work queued there."""

from typing import Any

import numpy as np
import torch


def pinned_tensor(values: Any, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
    """Return a host tensor for a copy to `device`. torch reuses pinned memory only after that copy."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
    """Start copying values to a device, and return their tensor there."""
    return pinned_tensor(values, device, dtype).to(device, non_blocking=True)


def select_rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Return `tensor[rows]`, without a copy if they are all its rows in order."""
    return tensor if rows == list(range(len(tensor))) else tensor[upload(rows, tensor.device)]


class Download:
    """An asynchronous copy to the host. `wait` waits for the work queued before it, and no later work."""

    def __init__(self, device: torch.device, *tensors: torch.Tensor) -> None:
        self.tensors = list(tensors)
        self._done = None
        if device.type == "cuda":
            self.tensors = [
                torch.empty(each.shape, dtype=each.dtype, pin_memory=True).copy_(each, non_blocking=True)
                for each in tensors
            ]
            self._done = torch.cuda.current_stream(device).record_event()

    def wait(self) -> list[torch.Tensor]:
        if self._done is not None:
            self._done.synchronize()
        return self.tensors


class TransferCopier:
    """Carries a transfer's bytes between a device and pinned memory, on streams beside those that compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_cuda = device.type == "cuda"
        self._latest = Download(torch.device("cpu"))
        if self._on_cuda:
            # Two, since the way out waits for the device's work, and the way in must not.
            self._out, self._in = (torch.cuda.Stream(device) for _ in range(2))  # type: ignore[no-untyped-call]

    def send(self, rows: torch.Tensor) -> memoryview:
        """Start copying a tensor that will not change. The bytes returned are valid after `wait`."""
        if rows.is_cuda:
            self._out.wait_stream(torch.cuda.current_stream(self._device))
            # Or its memory could be reused under the copy.
            rows.record_stream(self._out)
            with torch.cuda.stream(self._out):
                self._latest = Download(self._device, rows)
            (rows,) = self._latest.tensors
        return rows.numpy().data

    def wait(self) -> None:
        self._latest.wait()

    def buffer(self, size: int) -> memoryview:
        # On a new thread, pinning would otherwise start CUDA on the first device.
        with torch.cuda.device(self._device if self._on_cuda else -1):
            return torch.empty(size, dtype=torch.uint8, pin_memory=self._on_cuda).numpy().data

    def receive(self, data: memoryview) -> torch.Tensor:
        """Return a peer's bytes as a tensor on the device."""
        rows = torch.from_numpy(np.require(np.frombuffer(data, np.uint8), requirements="W"))
        if self._on_cuda:
            # It blocks, since torch no longer knows this memory as its own, and would reuse it under a copy.
            with torch.cuda.stream(self._in):
                rows = rows.to(self._device)
            rows.record_stream(torch.cuda.current_stream(self._device))
        return rows
