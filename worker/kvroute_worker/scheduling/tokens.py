"""A request's token ids, with a prompt that stays packed and is held once for all that share it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import overload

from kvroute_protocols.blocks import hash_blocks, split_ids


class Prompt:
    """A packed prompt, in a tenth of a list's memory. `root` seeds the ids of its blocks."""

    def __init__(self, packed: bytes, root: bytes, block_size: int) -> None:
        self.tokens = memoryview(packed).cast("I")
        self.root = root
        self.largest_token = max(self.tokens, default=0)
        self._packed = packed
        self._block_size = block_size

    @cached_property
    def block_ids(self) -> list[bytes]:
        return split_ids(hash_blocks(self.root, self._packed, self._block_size))


class Tokens:
    """A prompt and the output that follows it, read like one list. A slice must have no step."""

    __slots__ = ("_output", "_prompt_tokens", "prompt")

    def __init__(self, prompt: Prompt, output: list[int]) -> None:
        self.prompt = prompt
        self._prompt_tokens = prompt.tokens
        self._output = output

    def append(self, token: int) -> None:
        self._output.append(token)

    def __len__(self) -> int:
        return len(self._prompt_tokens) + len(self._output)

    def __iter__(self) -> Iterator[int]:
        return chain(self._prompt_tokens, self._output)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        prompt_length = len(self._prompt_tokens)
        if isinstance(index, int):
            index = range(len(self))[index]
            return (
                self._prompt_tokens[index] if index < prompt_length else self._output[index - prompt_length]
            )
        start, end, _ = index.indices(prompt_length + len(self._output))
        if end <= prompt_length:
            return self._prompt_tokens[start:end].tolist()
        if start >= prompt_length:
            return self._output[start - prompt_length : end - prompt_length]
        return self._prompt_tokens[start:].tolist() + self._output[: end - prompt_length]
