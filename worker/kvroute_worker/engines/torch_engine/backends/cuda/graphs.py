"""CUDA graphs: a pass's hundreds of launches, recorded once and replayed with one call."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class GraphRecorder:
    """Captures graphs that share memory, so they must keep nothing there, and run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        # torch's own stream for this belongs to whichever device recorded first.
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record `run` as a CUDA graph, and return the function that replays it."""
        # Compiling and tuning happen at first use, and cannot be recorded.
        run()
        _refuse_waits(run)
        graph = torch.cuda.CUDAGraph()
        # If a capture breaks, the inner block does not put the thread's stream back.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect garbage once, and then not until the block ends.

    Finalizing a dead graph or kernel calls CUDA, which would invalidate a capture that is under way.
    """
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse_waits(run: Callable[[], None]) -> None:
    """Raise if the model waits for the device. That would break a capture, and perhaps torch too."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
