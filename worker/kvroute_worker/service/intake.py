"""Decides whether a worker takes a request."""

from collections.abc import Collection
from weakref import WeakValueDictionary

from kvroute_protocols.blocks import TOKEN_BYTES, root_id, unpack_tokens
from kvroute_protocols.cards import SHORT_PROMPT_TOKENS, WorkerCard
from kvroute_protocols.messages import Failure, Generate
from kvroute_worker.scheduling.scheduler import Scheduler
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import InvalidRequestError
from kvroute_worker.scheduling.tokens import Prompt, Tokens
from kvroute_worker.service.attempts import Attempt, Attempts, KeptPrompts


class Intake:
    """Checks that a request is valid and that the queue has room, and holds equal prompts only once."""

    def __init__(
        self, card: WorkerCard, scheduler: Scheduler, max_waiting: int, max_waiting_tokens: int
    ) -> None:
        self.attempts = Attempts()
        self._kept = KeptPrompts(card.num_blocks * card.block_size)
        self._card = card
        self._scheduler = scheduler
        self._max_waiting = max_waiting
        self._max_waiting_tokens = max_waiting_tokens
        # The prompts of live attempts, by root and tokens.
        self._prompts: WeakValueDictionary[tuple[bytes, bytes], Prompt] = WeakValueDictionary()

    def read(self, request: Generate, preparing: Collection[Attempt]) -> Attempt | Failure:
        """Return the request as an attempt, or why it is refused. `preparing` will be queued soon."""
        if not self._kept.complete(request):
            return Failure("lost", "The worker no longer has the prompt that this request continues.")
        if failure := self._check_count(request, len(preparing)):
            return failure
        if len(request.prompt) % TOKEN_BYTES or len(request.output) % TOKEN_BYTES:
            return Failure("invalid", f"Token ids take {TOKEN_BYTES} bytes each.")
        prompt, num_prompt_tokens = self._prompt_of(request)
        try:
            self._scheduler.max_total_tokens(num_prompt_tokens, request.sampling.max_tokens)
        except InvalidRequestError as error:
            return Failure("invalid", str(error))
        own_tokens = _own_tokens(request, num_prompt_tokens)
        # Before the next check, so that all the choices of a refused prompt give the same reason.
        if failure := self._check_tokens(prompt, num_prompt_tokens, own_tokens, preparing):
            return failure
        if prompt is None:
            return Failure("lost", "The worker no longer has the prompt that this request shares.")
        output, vocab_size = unpack_tokens(request.output), self._card.model.vocab_size
        if vocab_size and (largest := max([prompt.largest_token, *output])) >= vocab_size:
            return Failure("invalid", f"Token id {largest} is outside the vocabulary of {vocab_size}.")
        tokens = Tokens(prompt, output)
        sequence = Sequence(tokens, num_prompt_tokens, prompt.root, request.sampling, request.priority)
        offset = len(output)
        return Attempt(request.router, request.attempt, sequence, prompt, own_tokens, offset, offset)

    def _prompt_of(self, request: Generate) -> tuple[Prompt | None, int]:
        """Return the prompt and its length. It is None if it belonged to an attempt that has left."""
        if (same := request.same_prompt) is not None:
            earlier = self.attempts.get(request.router, same.attempt)
            return (earlier.prompt, len(earlier.prompt.tokens)) if earlier else (None, same.num_tokens)
        block_size = self._card.block_size
        root = root_id(self._card.model.name, block_size, request.salt)
        if (prompt := self._prompts.get((root, request.prompt))) is None:
            prompt = self._prompts[root, request.prompt] = Prompt(request.prompt, root, block_size)
        return prompt, len(prompt.tokens)

    def _check_count(self, request: Generate, num_preparing: int) -> Failure | None:
        """Return the refusal for a request that would make the queue too long, or None."""
        max_running = self._scheduler.config.max_num_seqs
        # Requests that the next step will take in do not count as queued.
        free_seqs = max(0, max_running - len(self._scheduler.running))
        queued = len(self._scheduler.waiting) + num_preparing
        # A stream that has begun has a client waiting in mid-sentence, so the queue has more room for those.
        reserved = max_running if request.output else 0
        if queued < self._max_waiting + free_seqs + reserved:
            return None
        text = f"The worker already has {queued} requests waiting, and --max-waiting is {self._max_waiting}."
        return Failure("busy", text)

    def _check_tokens(
        self, prompt: Prompt | None, num_prompt_tokens: int, own_tokens: int, preparing: Collection[Attempt]
    ) -> Failure | None:
        """Enforce --max-waiting-tokens, except on short requests and when no other is waiting."""
        if num_prompt_tokens + own_tokens <= SHORT_PROMPT_TOKENS:
            return None
        queued = [*preparing, *filter(None, map(self.attempts.live.get, self._scheduler.waiting))]
        prompts = {attempt.prompt for attempt in queued}
        waiting = sum(len(each.tokens) for each in prompts) + sum(attempt.own_tokens for attempt in queued)
        added = own_tokens + (0 if prompt in prompts else num_prompt_tokens)
        if not queued or added <= SHORT_PROMPT_TOKENS or waiting + added <= self._max_waiting_tokens:
            return None
        return Failure(
            "busy",
            f"The worker has {waiting} tokens waiting, and {added} more would exceed its "
            f"--max-waiting-tokens of {self._max_waiting_tokens}.",
        )


def _own_tokens(request: Generate, num_prompt_tokens: int) -> int:
    """Return the memory, in tokens, that a request takes besides the prompt that it may share."""
    sampling = request.sampling
    packed_bytes = len(request.output) + len(sampling.json_schema or "") + len(sampling.grammar or "")
    # For this penalty an engine keeps a table of the prompt's tokens for each choice.
    penalized = num_prompt_tokens if sampling.repetition_penalty != 1 else 0
    return packed_bytes // TOKEN_BYTES + len(sampling.logit_bias) + penalized
