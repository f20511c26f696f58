"""A request as the core sees it: its block ids, for each way in which its model's workers cut blocks."""

import asyncio
from concurrent.futures import Executor

from kvroute_protocols.blocks import ID_BYTES, TOKEN_BYTES, hash_blocks, root_id
from kvroute_router.core.load.booking import ChainKey, Prompt
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.token_request import HashedPrompt, TokenRequest
from kvroute_router.text.turn_cache import NO_MATCH, TurnCache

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

    hashed = HashedPrompt() if output else request.hashed
    if (hashed.tokens, hashed.salt, list(hashed.chains)) != (tokens, request.salt, keys):
        hashed.chains = await _hash_chains(tokens, request.salt, keys, request.turns, executor)
        hashed.tokens, hashed.salt = tokens, request.salt
    return Prompt(
        model=model.name,
        num_tokens=num_tokens,
        chains=hashed.chains,
        priority=request.priority_class,
        opaque=request.opaque,
        max_output_tokens=sampling.max_tokens and sampling.max_tokens - num_output,
        expected_output_tokens=request.expected_output_tokens,
    )


async def _hash_chains(
    tokens: bytes, salt: str, keys: list[ChainKey], turns: TurnCache | None, executor: Executor | None
) -> dict[ChainKey, bytes]:
    """Return the tokens' block ids for each key. Blocks that an earlier prompt began with keep their ids."""
    scope = salt, *keys
    match = turns.find(scope, tokens) if turns else NO_MATCH

    def hash_chain(key: ChainKey) -> bytes:
        base, size, adapter = key
        num_known = match.length // (size * TOKEN_BYTES)
        known: bytes = match.value[key][: num_known * ID_BYTES] if num_known else b""
        parent = known[-ID_BYTES:] or root_id(base, size, salt, adapter)
        return known + hash_blocks(parent, tokens[num_known * size * TOKEN_BYTES :], size)

    if len(tokens) - match.length <= MAX_INLINE_HASH_TOKENS * TOKEN_BYTES:
        chains = {key: hash_chain(key) for key in keys}
    else:
        run = asyncio.get_running_loop().run_in_executor
        chains = {key: await run(executor, hash_chain, key) for key in keys}
    if turns and keys:
        turns.keep(scope, tokens, chains, len(tokens) + sum(map(len, chains.values())), match)
    return chains
