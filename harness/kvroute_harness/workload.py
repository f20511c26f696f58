"""A workload: when requests arrive, how long they are, and which prefixes they share."""

from hashlib import blake2b

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.priority import PriorityClass

MOONCAKE_BLOCK_SIZE = 512


class TraceRequest(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One request of a workload. It has lengths and block ids, and no text."""

    timestamp_ms: float
    input_length: int
    output_length: int
    # One id per block of the prompt; the last may cover a partial block. Two prompts share the blocks up
    # to their first differing id. Blocks beyond the ids are shared with no one.
    hash_ids: tuple[int, ...]
    tenant: str = ""
    priority: PriorityClass = "normal"
    # If not, the router sees the reply only once it is whole, as from an outside engine.
    streamed: bool = True
    # Requests of one session are its turns. In a closed loop each is sent `delay_ms` after the last ended.
    session: int | None = None
    delay_ms: float = 0.0
    # The simulated client leaves if its reply is not whole by then.
    patience_s: float | None = None


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    """A named list of requests, and the size of the blocks that their prefix ids stand for."""

    name: str
    # In order of time, with at least one input and one output token each.
    requests: list[TraceRequest]
    block_size: int = MOONCAKE_BLOCK_SIZE
    # If not, the requests are in the order of their file, and only a closed loop can send them.
    has_timestamps: bool = True
    # What its reader had to assume.
    warnings: list[str] = []

    def require_timestamps(self) -> None:
        if not self.has_timestamps:
            raise UserError(f"{self.name} has requests with no `timestamp`. Give --agents N.")

    def digest(self) -> str:
        """Return a hash of the requests, which is the same for two workloads that ask for the same work."""
        digest = blake2b(b"%d" % self.block_size, digest_size=8)
        for each in self.requests:
            # Another machine's logarithm may differ in its last digit.
            times_ms = (round(each.timestamp_ms), round(each.delay_ms))
            lengths = (each.input_length, each.output_length)
            digest.update(msgspec.json.encode((times_ms, lengths, each.session, each.hash_ids)))
        return digest.hexdigest()

    def hit_rate_ceiling(self, warm_up: int = 0) -> float:
        """Return the share of prompt tokens that one cache of unlimited size would have held.

        The first `warm_up` requests fill the cache, and are not counted.
        """
        nodes: dict[tuple[int, int], int] = {}
        hit_tokens = 0
        for number, request in enumerate(self.requests):
            node = hit_blocks = 0
            known = len(nodes)
            for hash_id in request.hash_ids[: request.input_length // self.block_size]:
                node = nodes.setdefault((node, hash_id), len(nodes) + 1)
                hit_blocks += node <= known
            if number < warm_up:
                continue
            # The last token is always computed.
            hit_tokens += min(hit_blocks, (request.input_length - 1) // self.block_size) * self.block_size
        return hit_tokens / max(1, sum(request.input_length for request in self.requests[warm_up:]))
