"""Structured output: JSON schemas and grammars, enforced by llguidance."""

import threading
from collections.abc import Collection, Sequence

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvroute_protocols.messages import Sampling
from kvroute_worker.scheduling.step import InvalidRequestError

# Verbose errors quote the output, which must stay out of logs.
_LIMITS = LLParserLimits(verbose_errors=False)
# With unlimited white space between JSON tokens, a model can fill its whole reply with it.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
_MAX_ERROR_CHARS = 300


class Grammar:
    """One reply's place in its grammar. It allows an end token only once the reply is complete."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def error(self) -> str | None:
        return " ".join(self._matcher.get_error().split())[:_MAX_ERROR_CHARS] or None

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def forbidden(self) -> npt.NDArray[np.bool_]:
        """Return a mask over the vocabulary of the tokens that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.logical_not(np.unpackbits(bits, count=self._vocab_size, bitorder="little"))


class GrammarCompiler:
    """Compiles requests' schemas and grammars for one tokenizer."""

    def __init__(self, tokenizer_json: bytes, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, sampling: Sampling) -> Grammar:
        """Compile a request's schema or grammar. This is slow, so keep it off the event loop."""
        if sampling.json_schema is not None and sampling.grammar is not None:
            raise InvalidRequestError("Give a JSON schema or a grammar, not both.")
        if not self._end_tokens:
            raise InvalidRequestError("This model has no end token, so it cannot follow a schema or grammar.")
        kind = "grammar" if sampling.json_schema is None else "JSON schema"
        try:
            if sampling.json_schema is None:
                source = LLMatcher.grammar_from_lark(sampling.grammar or "")
            else:
                source = LLMatcher.grammar_from_json_schema(
                    sampling.json_schema, defaults={"whitespace_pattern": _JSON_WHITESPACE}
                )
            matcher = LLMatcher(self._load_tokenizer(), source, log_level=0, limits=_LIMITS)
        except ValueError as error:
            raise InvalidRequestError(f"Cannot use this {kind}: {str(error)[:_MAX_ERROR_CHARS]}") from error
        grammar = Grammar(matcher, self._vocab_size)
        if grammar.error:
            raise InvalidRequestError(f"Cannot use this {kind}: {grammar.error}")
        return grammar

    def _load_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                # Without a size, since a tokenizer may have more tokens than its model, or fewer.
                text = self._tokenizer_json.decode("utf-8-sig")
                self._tokenizer = LLTokenizer(text, eos_token=self._end_tokens)
            return self._tokenizer
