"""A scheduler that also takes requests whose prefill another worker has done."""

from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Chunk


class ReceivingScheduler(Scheduler):
    """As in vLLM, a handed-over request waits for its turn and for room, and computes only its last token.

    Our own workers compute the whole last block. A trace's blocks are far larger than theirs, so that would
    overstate the cost.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        # The waiting requests whose KV has come. One that is preempted later must compute it.
        self.received: set[Sequence] = set()

    def remove(self, sequence: Sequence) -> None:
        self.received.discard(sequence)
        super().remove(sequence)

    def _admit(self, sequence: Sequence, budget: int) -> Chunk | None:
        if sequence not in self.received:
            return super()._admit(sequence, budget)
        if super()._admit(sequence, sequence.num_tokens) is None:
            return None
        self.received.remove(sequence)
        return Chunk(sequence, sequence.num_tokens - 1, sequence.num_tokens)
