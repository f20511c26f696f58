"""The contract between the scheduler and an engine."""

# An engine that keeps nothing leaves the methods that are not abstract as they are.
# ruff: noqa: B027

from abc import ABC, abstractmethod

from kvroute_protocols.blocks import Tier
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled, Step


class Engine(ABC):
    """Runs the scheduler's steps on a model, and holds the KV blocks that the scheduler numbers."""

    num_blocks: int
    num_host_blocks: int
    # Equal on two engines exactly when one can use the other's exported blocks.
    kv_layout: str
    block_bytes: int
    # For operators, if the engine has more than one way to compute.
    backend = ""
    # Whether it makes use of `Step.ahead`.
    runs_ahead = False

    async def admit(self, sequence: Sequence) -> None:
        """Prepare for a new request, off the loop if that is slow, or raise InvalidRequestError."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what was kept for an admitted request. Never called while a step that holds it runs."""

    @abstractmethod
    async def run(self, step: Step) -> list[Sampled]:
        """Run a step without blocking the loop. Return a result for each chunk that samples, in order."""

    async def check_device(self) -> None:
        """Raise if the failure of a step or a copy has left the device unusable to this process."""

    @abstractmethod
    async def export_blocks(self, tier: Tier, blocks: list[int]) -> bytes | memoryview:
        """Return `block_bytes` for each block, scales included. It is called between steps.

        The blocks may be reused at once, but the bytes may be read only after `finish_exports`.
        """

    async def finish_exports(self) -> None:
        """Wait for the exports so far to reach the host. Steps may run meanwhile."""

    async def import_buffer(self, num_blocks: int) -> memoryview:
        """Return the kind of memory from which `import_blocks` reads fastest."""
        return memoryview(bytearray(num_blocks * self.block_bytes))

    async def import_blocks(self, blocks: list[int], data: memoryview) -> None:
        """Fill device blocks with what a peer exported. It is called between steps."""

    def close(self) -> None:
        """Release threads and whatever else outlives a step."""
