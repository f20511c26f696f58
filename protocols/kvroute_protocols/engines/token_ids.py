"""The token ids that vLLM and SGLang add to a stream when a request has `return_token_ids`."""

import re

ASK_FOR_IDS = {"return_token_ids": True}
# A quote inside a JSON string is escaped, so no text can look like these.
_TOKEN_IDS = re.compile(rb', ?"(?:prompt_)?token_ids": ?(?:\[[^\]]*\]|null)')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[)')


def without_ids(piece: bytes) -> bytes:
    """Return the events as they would be if the ids had not been asked for."""
    return _TOKEN_IDS.sub(b"", piece)


def take_prompt_ids(piece: bytes) -> tuple[bytes, bytes | None]:
    """Return the events without the prompt's ids, and those as JSON, which is long and seldom decoded."""
    if not (found := _PROMPT_IDS.search(piece)) or not (end := piece.find(b"]", found.end()) + 1):
        return piece, None
    return b"%bnull%b" % (piece[: found.end()], piece[end:]), piece[found.end() : end]
