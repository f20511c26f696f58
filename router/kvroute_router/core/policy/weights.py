"""The prices of the `latency` policy. benchmarks/simulated/fit_latency.py fits them."""

import msgspec


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """The constants that turn a placement's effects into seconds."""

    # A reply is taken to be this long, unless the client's limit or estimate is shorter.
    reply_tokens: float = 330
    # Its own decoding, and twice as much for the steps of others that it slows.
    decode: float = 3
    # A prompt that overfills a pool waits for room. A whole pool is taken to free up in this many steps.
    pool_drain_steps: float = 1000
    # New blocks evict old ones, which are the likelier to be missed the faster that worker's pool turns over.
    eviction: float = 15
    # A second copy of a prefix evicts as much again, whose owners then miss, and evict in their turn.
    copy: float = 40
    # Moving away from even a short history costs this many idle steps, so that conversations do not wander.
    move_steps: float = 400
    # A prefix that this many of the latest prompts start with is worth having on every worker.
    common_prompts: float = 10
    # Each second past the first-token target counts this many times more.
    late: float = 8
    # The price of one request that misses the per-token target, as the time of this many tokens at that pace.
    miss_tokens: float = 300


FITTED = Weights()
