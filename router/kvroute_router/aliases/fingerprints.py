"""Digests by which a request is known to continue an earlier one, with no help from its client.

They are made from text and not from tokens, since two versions of a model may tokenize differently.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b

import msgspec

from kvroute_protocols.apis.history import Said

# A plain prompt is digested in blocks. Where an earlier prompt has ended within a block is noted.
BLOCK_BYTES = 256
# Only this much of a request is read, so all the later turns of a very long conversation look the same.
MAX_MESSAGES, MAX_PLAIN_BYTES = 512, 1024 * BLOCK_BYTES
# So that "question 10" does not pass for the next turn of "question 1".
_MIN_TURN_BYTES = 8


class Fingerprints(msgspec.Struct, kw_only=True):
    """The digests of one request."""

    whole: int
    # What its earlier turns' `whole` and `exchange` would have been, the surest first.
    earlier: list[int] = []
    # All up to the model's first reply, which is the same in every turn.
    opening: int
    # The last reply and the message before it. This outlasts a new system prompt or a shortened history.
    exchange: int | None = None
    # For a plain prompt, the digest of its whole blocks and the number of bytes after them.
    ending: tuple[int, int] | None = None


def of_messages(scope: bytes, messages: Sequence[Said]) -> Fingerprints:
    """Digest a conversation. Each earlier request ended where one of the model's replies begins."""
    start = blake2b(scope, digest_size=8)
    chain, exchange, speaker = start.copy(), start.copy(), ""
    requests: list[int] = []
    exchanges: list[int] = []
    for message in messages:
        if message.speaker == "model" and speaker != "model":
            requests.append(_number(chain))
        elif message.speaker != "model" and speaker == "model":
            exchanges.append(_number(exchange))
            exchange = start.copy()
        speaker, digest = message
        chain.update(digest)
        if speaker != "system":
            exchange.update(digest)
    # Unrelated requests with the same worked examples share their last exchange, so that proves nothing.
    return Fingerprints(
        whole=_number(chain),
        earlier=[*reversed(requests), *reversed(exchanges[:-1])],
        opening=requests[0] if requests else _number(chain),
        exchange=exchanges[-1] if exchanges else None,
    )


def of_plain_prompt(scope: bytes, prompt: bytes, endings_after: Callable[[int], int]) -> Fingerprints:
    """Digest a prompt. `endings_after` gives a bit for each place in a block where another has ended."""
    prompt, chain = prompt[:MAX_PLAIN_BYTES], blake2b(scope, digest_size=8)
    earlier: list[int] = []
    for start in range(0, len(prompt) + 1, BLOCK_BYTES):
        block, before = prompt[start : start + BLOCK_BYTES], _number(chain)
        longest = min(BLOCK_BYTES, len(prompt) - start - _MIN_TURN_BYTES)
        endings = endings_after(before)
        for length in range(min(endings.bit_length(), longest + 1)):
            if endings >> length & 1:
                (shorter := chain.copy()).update(block[:length])
                earlier.append(_number(shorter))
        chain.update(block)
    whole = _number(chain)
    return Fingerprints(whole=whole, earlier=earlier[::-1], opening=whole, ending=(before, len(block)))


def _number(digest: blake2b) -> int:
    return int.from_bytes(digest.digest())
