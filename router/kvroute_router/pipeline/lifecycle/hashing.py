"""A request as the core sees it: its block ids, for each way in which its model's workers cut blocks."""

import asyncio
from concurrent.futures import Executor

from kvroute_protocols.blocks import TOKEN_BYTES, hash_blocks, root_id
from kvroute_router.core.load.booking import ChainKey, Prompt
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.token_request import TokenRequest

# Hashing more than this takes over a millisecond, and leaves the event loop.
MAX_INLINE_HASH_TOKENS = 32_768


async def hash_prompt(
    model: ServedModel, request: TokenRequest, executor: Executor | None, output: bytes = b""
) -> Prompt:
    """Return the prompt's block ids. A resumed request's output so far is part of its prompt."""
    tokens, sampling = request.prompt + output, request.sampling
    num_tokens, num_output = len(tokens) // TOKEN_BYTES, len(output) // TOKEN_BYTES
    # Log probabilities of the prompt need every position computed, so no cache can help.
    bypasses_cache = request.bypasses_cache or (sampling.prompt_logprobs and not output)
    keys = [] if bypasses_cache else model.eligible.chain_keys

    def hash_chains() -> dict[ChainKey, bytes]:
        return {
            (base, size, adapter): hash_blocks(root_id(base, size, request.salt, adapter), tokens, size)
            for base, size, adapter in keys
        }

    shared = None if output else request.shared
    if shared is not None and list(shared.chains) == keys:
        chains = shared.chains
    elif num_tokens <= MAX_INLINE_HASH_TOKENS:
        chains = hash_chains()
    else:
        chains = await asyncio.get_running_loop().run_in_executor(executor, hash_chains)
    if shared is not None:
        shared.chains = chains
    return Prompt(
        model=model.name,
        num_tokens=num_tokens,
        chains=chains,
        priority=request.priority_class,
        opaque=request.opaque,
        max_output_tokens=sampling.max_tokens and sampling.max_tokens - num_output,
        expected_output_tokens=request.expected_output_tokens,
    )
