"""One face for tokenizers 0.x, which transformers requires, and 1.x, which a plain install gets."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import tokenizers

from kvroute_protocols.blocks import pack_tokens


class AddedToken(msgspec.Struct, frozen=True, kw_only=True):
    """A token that is matched as a whole before the rest of a text is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _Component(msgspec.Struct):
    """One stage of a tokenizer, as its JSON file describes it."""

    type: str = ""
    dropout: float | None = None


class _Outline(msgspec.Struct):
    """The little of a tokenizer.json that we read ourselves."""

    model: _Component
    decoder: _Component | None = None
    added_tokens: list[AddedToken] = []


class Tokenizer:
    """A tokenizer that threads can share. Encoding releases the GIL, and never truncates or pads."""

    def __init__(
        self, tokenizer_json: bytes, configured_tokens: Mapping[int, AddedToken], parts_json: bytes = b"{}"
    ) -> None:
        """Like transformers, this adds the `configured_tokens` that only tokenizer_config.json lists.

        `parts_json` holds entries that take the place of the file's own, such as its `pre_tokenizer`.
        """
        source = tokenizer_json.decode("utf-8-sig")
        if parts := msgspec.json.decode(parts_json):
            source = msgspec.json.encode(
                msgspec.json.decode(source, type=dict[str, msgspec.Raw]) | parts
            ).decode()
        outline = msgspec.json.decode(source, type=_Outline)
        backend: Any = tokenizers.Tokenizer.from_str(source)
        listed = {token.content for token in outline.added_tokens}
        extra = [token for _, token in sorted(configured_tokens.items()) if token.content not in listed]
        backend.add_tokens([tokenizers.AddedToken(**msgspec.structs.asdict(token)) for token in extra])
        if hasattr(backend, "compile"):
            backend.truncation = backend.padding = None
            backend = backend.compile()
            self._encode = backend.encode
        else:
            backend.no_truncation()
            backend.no_padding()
            # Here only the batch calls release the GIL. A batch of one stays on the calling thread.
            self._encode = lambda text, **options: backend.encode_batch_fast([text], **options)[0]
        self._backend = backend
        self.added_tokens: dict[int, AddedToken] = {
            backend.token_to_id(token.content): token for token in (*outline.added_tokens, *extra)
        }
        self.vocab_size: int = backend.get_vocab_size()
        self.is_byte_level = outline.decoder is not None and outline.decoder.type == "ByteLevel"
        self.is_deterministic = not outline.model.dropout

    def encode(self, text: str, *, add_special_tokens: bool = False) -> bytes:
        return pack_tokens(self._encode(text, add_special_tokens=add_special_tokens).ids)

    def with_special_tokens(self, packed: bytes) -> bytes:
        """Put the tokens around packed ids that `add_special_tokens` would have."""
        sample = "a 1"
        before, _, after = self.encode(sample, add_special_tokens=True).partition(self.encode(sample))
        return before + packed + after

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text, with special tokens. Ids beyond the vocabulary, which models pad, give nothing."""
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def spelling(self, token: int) -> str:
        """Return the token as the vocabulary writes it."""
        return self._backend.id_to_token(token) or ""
