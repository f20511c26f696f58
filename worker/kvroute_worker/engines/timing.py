"""How long an engine's step takes: the model of mock workers and the simulator, and its file."""

import msgspec
from msgspec.structs import asdict, replace

from kvroute_protocols.errors import UserError
from kvroute_protocols.user_files import open_text
from kvroute_worker.scheduling.step import Step

FORMAT_VERSION = 1
FILE_OPENING = b'{\n  "kvroute_timing":'
_MAX_FILE_CHARS = 65_536


class MockTiming(msgspec.Struct, frozen=True, kw_only=True):
    """A step takes the sum of these terms. The default coefficients are those of Dynamo's mocker."""

    # 0 takes no time at all.
    speedup_ratio: float = 1.0
    # The time to bring one block from the host tier or from a peer, before the speed-up.
    block_copy_s: float = 0.0
    # A polynomial in the tokens that the step prefills.
    prefill_base_ms: float = 16.50142
    prefill_linear_ms: float = 1.518344e-2
    prefill_quadratic_ms: float = 4.209989e-7
    # A polynomial in the share of the pool that is read by the requests that get a token.
    decode_base_ms: float = 5.74
    decode_linear_ms: float = 54.01
    decode_quadratic_ms: float = -25.74
    # Reading the weights, which hides the arithmetic of the step's first tokens, and each further token.
    step_base_ms: float = 0.0
    step_free_tokens: float = 0.0
    step_token_ms: float = 0.0
    # Each decoding request, and each token of its context.
    decode_request_ms: float = 0.0
    decode_context_ms: float = 0.0
    # Each pair of a prefilled token and one before it.
    prefill_attention_ms: float = 0.0
    # Not of a step: a request's way to the scheduler, which holds up no other. Only the simulator adds it.
    request_ms: float = 0.0

    def step_s(self, step: Step, pool_tokens: int) -> float:
        """Return the seconds that a step takes, with its swaps from the host tier."""
        prefill_tokens = read_tokens = decoding = context_tokens = 0
        pairs = 0.0
        for chunk in step.chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            if end == sequence.num_tokens:
                read_tokens += end
                if end - start == 1 and end > sequence.num_prompt_tokens:
                    decoding, context_tokens = decoding + 1, context_tokens + end
                    continue
            prefill_tokens += end - start
            pairs += (end - start) * (start + end) / 2
        compute_s = self.compute_s(prefill_tokens, read_tokens / pool_tokens, decoding, context_tokens, pairs)
        return compute_s + self.sped_up(len(step.swap_in) * self.block_copy_s)

    def compute_s(
        self, prefill_tokens: int, used: float, decoding: int = 0, context_tokens: int = 0, pairs: float = 0.0
    ) -> float:
        """Return the seconds of a step whose sampling requests hold the share `used` of the pool."""
        time_ms = self.step_base_ms + self.decode_request_ms * decoding
        time_ms += self.decode_context_ms * context_tokens
        if prefill_tokens + decoding > self.step_free_tokens:
            time_ms += self.step_token_ms * (prefill_tokens + decoding - self.step_free_tokens)
        if prefill_tokens:
            per_token_ms = self.prefill_quadratic_ms * prefill_tokens + self.prefill_linear_ms
            attention_ms = self.prefill_attention_ms * pairs
            time_ms += per_token_ms * prefill_tokens + self.prefill_base_ms + attention_ms
        if used:
            used = min(1.0, used)
            time_ms += (self.decode_quadratic_ms * used + self.decode_linear_ms) * used + self.decode_base_ms
        return self.sped_up(time_ms / 1000)

    def sped_up(self, time_s: float) -> float:
        return time_s / self.speedup_ratio if self.speedup_ratio else 0.0


# What a file holds. The speed-up and the time of a copy have flags of their own.
TERMS = tuple(name for name in MockTiming.__struct_fields__ if name not in ("speedup_ratio", "block_copy_s"))
NO_TIME = MockTiming(**dict.fromkeys(TERMS, 0.0))
PROFILES = {
    "mock": MockTiming(),
    # Fitted to steps of Llama-3.1-8B's shape on one H200. docs/routing.md has the method.
    "h200-llama-8b": replace(
        NO_TIME,
        step_base_ms=5.86,
        step_free_tokens=160,
        step_token_ms=0.0213,
        decode_context_ms=3.07e-5,
        prefill_attention_ms=0.9e-6,
    ),
}


def encode_timing(timing: MockTiming) -> bytes:
    """Return a timing as the contents of a timing file."""
    terms = {name: value for name, value in asdict(timing).items() if name in TERMS and value}
    return msgspec.json.format(msgspec.json.encode({"kvroute_timing": FORMAT_VERSION} | terms)) + b"\n"


def load_timing(name: str) -> MockTiming:
    """Return the profile of this name, or else read the file. A term that it leaves out is 0."""
    if name in PROFILES:
        return PROFILES[name]
    try:
        with open(name, "rb") as file, open_text(file) as text:
            return _from_terms(msgspec.json.decode(text.read(_MAX_FILE_CHARS), type=dict[str, float]))
    except OSError as error:
        problem = f"it is none of {', '.join(PROFILES)}, and cannot be read as a file ({error.strerror})"
    except (ValueError, msgspec.DecodeError) as error:
        problem = str(error)
    raise UserError(f"--timing {name} is wrong: {problem}.")


def _from_terms(terms: dict[str, float]) -> MockTiming:
    """Return the timing that a file's terms describe, or raise a ValueError that names the fault."""
    if terms.pop("kvroute_timing", None) != FORMAT_VERSION:
        raise ValueError(f"this kvroute reads files whose `kvroute_timing` is {FORMAT_VERSION}")
    for term, value in terms.items():
        if term not in TERMS:
            raise ValueError(f"{term!r} is none of the terms {', '.join(TERMS)}")
        # The one curve that may bend down, as long as it stays above zero.
        least = -terms.get("decode_linear_ms", 0.0) if term == "decode_quadratic_ms" else 0.0
        if not least <= value <= 1e9:
            raise ValueError(f"`{term}` must be from {least:g} to 1e9, not {value:g}")
    timing = replace(NO_TIME, **terms)
    if not timing.compute_s(0, 1e-9, 1, 1) or not timing.compute_s(1, 0.0):
        raise ValueError("a step would take no time. Give it a `step_base_ms`")
    return timing
