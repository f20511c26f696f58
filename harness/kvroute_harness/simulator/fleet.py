"""The simulated fleet's make-up. The defaults are the standard fleet of the benchmarks."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import option

MAX_WORKERS = 4096


class FleetSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The number, sizes and speeds of the simulated workers."""

    workers: Annotated[int, option("Workers, prefill workers included.", ge=1, le=MAX_WORKERS)] = 8
    prefill_workers: Annotated[int, option("How many of the workers only prefill.", ge=0)] = 0
    worker_speeds: Annotated[
        tuple[float, ...], option("Relative speeds, given to the workers in turn, such as 1,0.5.")
    ] = (1.0,)
    pool_tokens: Annotated[int, option("Tokens in each worker's KV pool.", ge=1, le=2**28)] = 2**20
    host_tokens: Annotated[int, option("Tokens in each worker's host tier.", ge=0, le=2**30)] = 0
    hybrid_tokens: Annotated[
        int,
        option(
            "For a model with sliding-window or state layers: how much of the pool they take wherever a hit "
            "can end, in tokens of full attention.",
            ge=0,
            le=2**20,
        ),
    ] = 0
    max_num_batched_tokens: Annotated[int, option("Most tokens in one engine step.", ge=1)] = 8192
    max_num_seqs: Annotated[int, option("Most requests that run at once on a worker.", ge=1)] = 256
    outside_engines: Annotated[
        bool, option("Workers act like vLLM: they report their load once a second, and not --max-num-seqs.")
    ] = False
    kv_transfer_bandwidth: Annotated[float, option("GB/s from a peer or the host tier.", ge=0.001)] = 64.0
    kv_bytes_per_token: Annotated[
        int, option("KV size for those transfers; the default is an 8B Llama's in 16 bits.", ge=0)
    ] = 131_072
    min_remote_prefill_tokens: Annotated[
        int, option("With fewer uncached tokens than this, the decode worker does the prefill.", ge=0)
    ] = 512

    def __post_init__(self) -> None:
        if self.prefill_workers >= self.workers:
            raise ValueError("--prefill-workers must be below --workers, so that some worker decodes.")
        if self.hybrid_tokens and self.prefill_workers:
            raise ValueError(
                "A transfer carries no windows or states. Remove --hybrid-tokens or --prefill-workers."
            )
        if not self.worker_speeds or not all(0.001 <= speed <= 1000 for speed in self.worker_speeds):
            raise ValueError("--worker-speeds must be numbers from 0.001 to 1000, such as 1,0.5.")

    @property
    def token_copy_s(self) -> float:
        return self.kv_bytes_per_token / (self.kv_transfer_bandwidth * 1e9)
