"""Decides what each engine step computes. It does no I/O and reads no clock.

Call `schedule`, have an engine run the step, then call `complete` or `fail`. Requests may be added at any
time, and removed at any time unless they are in a step that is running.
"""

from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter
from typing import Any, Self

import msgspec

from kvroute_protocols.blocks import reusable_blocks
from kvroute_protocols.cards import LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, WorkerCard
from kvroute_worker.blocks.block_cache import BlockCache
from kvroute_worker.blocks.hybrid_cache import HybridCache
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Chunk, InvalidRequestError, Sampled, Step

# A stream that another worker began goes before new requests of its priority.
_RESUMED_HEAD_START = 2**60
# A very long prompt is overtaken by the short ones among this many later arrivals, so it cannot starve.
_OVERTAKING_HEAD_START = 4096
# What very long prompts leave to short ones: of a step, while a short one waits, and of --max-num-seqs.
_SHORT_STEP_SHARE, _SHORT_SEQS_SHARE = 1 / 4, 1 / 8
# Cached blocks cost none of a step's tokens, but each takes some CPU, while all streams wait.
MAX_ADMITTED_BLOCKS = 32_768
_rank = attrgetter("rank")


class SchedulerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The pool's size and the limits on a step, mostly under vLLM's names."""

    block_size: int
    num_blocks: int
    context_length: int
    num_host_blocks: int = 0
    # Above 0, the cache stands for a hybrid model's.
    hybrid_blocks: int = 0
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    # The share of the pool that admission leaves for running requests to grow into.
    watermark: float = 0.01
    prefix_caching: bool = True
    chunked_prefill: bool = True
    run_ahead: bool = False
    # Off in simulations, which stand for vLLM and SGLang too.
    short_prompts_pass: bool = False

    @classmethod
    def from_card(
        cls, card: WorkerCard, watermark: float, chunked_prefill: bool, run_ahead: bool = False
    ) -> Self:
        """Return the configuration that holds a scheduler to what its worker's card states."""
        limits = {"max_num_seqs": card.max_num_seqs, "max_num_batched_tokens": card.max_num_batched_tokens}
        stated: dict[str, Any] = {name: limit for name, limit in limits.items() if limit}
        return cls(
            block_size=card.block_size,
            num_blocks=card.num_blocks,
            context_length=card.model.context_length,
            num_host_blocks=card.num_host_blocks,
            hybrid_blocks=card.hybrid_blocks,
            watermark=watermark,
            prefix_caching=card.prefix_caching,
            chunked_prefill=chunked_prefill,
            run_ahead=run_ahead,
            short_prompts_pass=card.short_prompts_pass,
            **stated,
        )


class ScheduledStep(Step, gc=False):
    """A step, with what the scheduler needs to record its results."""

    # The sequences that get a token, in the order of the engine's results.
    sampling: list[Sequence] = []


class Scheduler:
    """Does continuous batching, with prefix caching, chunked prefill and preemption."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        sizes = config.num_blocks, config.num_host_blocks
        self.hybrid = HybridCache(*sizes, config.hybrid_blocks) if config.hybrid_blocks else None
        self.cache = self.hybrid or BlockCache(*sizes)
        self._point_blocks: dict[Sequence, list[int]] = {}
        # Both by priority, then arrival, which also puts a preempted request at the front of the queue.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.queried_tokens = self.hit_tokens = self.preemptions = 0
        self._arrivals = count()
        self._long_prompts: set[Sequence] = set()
        self._reserved_blocks = int(config.watermark * config.num_blocks)
        # Blocks being computed a second time: (sequence, index in its table, the block to share afterwards).
        self._duplicates: list[tuple[Sequence, int, int]] = []
        # The last admission that found no room, so that a long prompt is not matched again at every step.
        self._last_refusal: tuple[Sequence, int, int] | None = None

    def max_total_tokens(self, num_prompt_tokens: int, max_tokens: int | None) -> int:
        """Return the length at which a request ends, or raise InvalidRequestError if it cannot fit."""
        config = self.config
        if num_prompt_tokens < 1 or (max_tokens is not None and max_tokens < 1):
            raise InvalidRequestError("A request needs at least one prompt token and one output token.")
        needed = num_prompt_tokens + (max_tokens or 1)
        pool_tokens = config.num_blocks * config.block_size
        if needed > min(config.context_length, pool_tokens):
            limit = (
                f"This model's maximum context length is {config.context_length} tokens"
                if needed > config.context_length
                else f"This worker's KV pool limits the maximum context length to {pool_tokens} tokens"
            )
            raise InvalidRequestError(
                f"{limit}, but the request needs {needed} ({num_prompt_tokens} of them in the prompt). "
                "Shorten the prompt or lower max_tokens."
            )
        if not config.chunked_prefill and num_prompt_tokens > config.max_num_batched_tokens:
            raise InvalidRequestError(
                f"Without chunked prefill a prompt may have {config.max_num_batched_tokens} tokens, but this "
                f"one has {num_prompt_tokens}. Shorten it, or raise --max-num-batched-tokens."
            )
        return needed if max_tokens else min(config.context_length, pool_tokens)

    def add(self, sequence: Sequence) -> None:
        """Queue a request. A resumed one that is already at its limit only gets its `finish`."""
        limit = self.max_total_tokens(sequence.num_prompt_tokens, sequence.sampling.max_tokens)
        if sequence.num_tokens >= limit:
            sequence.finish = "length"
            return
        sequence.max_total_tokens = limit
        if self.config.short_prompts_pass and sequence.num_tokens > LONG_PROMPT_TOKENS:
            self._long_prompts.add(sequence)
        elif self._long_prompts and sequence.num_tokens <= SHORT_PROMPT_TOKENS:
            sequence.overtakes = any(
                each.num_computed_tokens < each.num_prompt_tokens for each in self._long_prompts
            )
        overtaking = sequence.overtakes * _OVERTAKING_HEAD_START
        head_start = _RESUMED_HEAD_START if sequence.num_output_tokens else overtaking
        sequence.rank = (sequence.priority, next(self._arrivals) - head_start)
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out and release its blocks. This is harmless if it has already left."""
        queue = self.running if sequence.block_table else self.waiting
        index = bisect_left(queue, sequence.rank, key=_rank)
        if index < len(queue) and queue[index] is sequence:
            del queue[index]
            self._long_prompts.discard(sequence)
            if self._point_blocks:
                self.cache.release(self._point_blocks.pop(sequence, ()))
            self.cache.release(sequence.block_table)
            sequence.block_table = []
            self._last_refusal = None

    def schedule(self) -> ScheduledStep:
        """Plan a step, which has a chunk if any request is present. Its blocks now count as cached."""
        block_size, budget = self.config.block_size, self.config.max_num_batched_tokens
        chunks: list[Chunk] = []
        sampling: list[Sequence] = []
        preemptions = self.preemptions
        held_back = int(budget * _SHORT_STEP_SHARE) if self.waiting and self.waiting[0].overtakes else 0
        budget -= held_back
        # Preemption takes from the end of this list, so never a sequence that is already in the step.
        for sequence in self.running:
            start, end = sequence.num_computed_tokens, sequence.num_tokens
            if end - start > budget:
                if not budget:
                    break
                end = start + budget
            elif end > len(sequence.block_table) * block_size and not self._grow(sequence):
                break
            else:
                sampling.append(sequence)
            budget -= end - start
            chunks.append(Chunk(sequence, start, end))
            sequence.num_computed_tokens = end
            if end % block_size < end - start:
                self._register(sequence, start, end)
        is_open_to_all, budget = budget > 0, budget + held_back
        blocks_left = MAX_ADMITTED_BLOCKS
        while self.waiting and budget and blocks_left > 0 and self.preemptions == preemptions:
            sequence = self.waiting[0]
            chunk = self._admit(sequence, budget) if is_open_to_all or sequence.overtakes else None
            if chunk is None:
                break
            budget -= chunk.end - chunk.start
            blocks_left -= len(sequence.block_table)
            chunks.append(chunk)
            if chunk.end == sequence.num_tokens:
                sampling.append(sequence)
        # A step that used its whole budget is likely followed by more prefill, where decoding is free.
        ahead = self._make_room_ahead(sampling) if self.config.run_ahead and budget else []
        swap_out, swap_in = self.cache.swaps()
        return ScheduledStep(swap_out, swap_in, chunks, ahead, sampling)

    def complete(self, step: ScheduledStep, results: list[Sampled]) -> list[Sequence]:
        """Record the step's tokens. Returns the sequences that ended, with no `finish` if by a failure."""
        self.cache.commit()
        if self._duplicates:
            self._share_duplicates()
        ended = []
        for sequence, result in zip(step.sampling, results, strict=True):
            if result.failure is None:
                sequence.tokens.append(result.token)
                sequence.num_tokens += 1
                if result.stop:
                    sequence.finish = "stop"
                elif sequence.num_tokens == sequence.max_total_tokens:
                    sequence.finish = "length"
                else:
                    continue
            ended.append(sequence)
            self.remove(sequence)
        return ended

    def fail(self, step: ScheduledStep) -> list[Sequence]:
        """Drop the step's sequences, which are returned, and every block it should have written."""
        self.cache.roll_back()
        self._share_duplicates()
        in_step = {chunk.sequence for chunk in step.chunks}
        failed = [sequence for sequence in self.running if sequence in in_step]
        for sequence in failed:
            self.remove(sequence)
        return failed

    def has_room(self, hits: list[bytes], new_blocks: int) -> bool:
        """Return whether the pool can hold these cached blocks and this many new ones."""
        # Neither the watermark nor pins may keep out a request that has the worker to itself.
        alone = not self.running
        available = self.cache.num_available(take_pinned=alone) - (0 if alone else self._reserved_blocks)
        return self.cache.num_needed(hits, take_pinned=alone) + new_blocks <= available

    def _admit(self, sequence: Sequence, budget: int) -> Chunk | None:
        """Start a request if it fits. It gets all its prompt's blocks, so its prefill cannot stall."""
        config, cache = self.config, self.cache
        situation = (sequence, cache.num_available(take_pinned=False), budget)
        reserved_seqs = int(config.max_num_seqs * _SHORT_SEQS_SHARE) if sequence in self._long_prompts else 0
        if len(self.running) + reserved_seqs >= config.max_num_seqs or situation == self._last_refusal:
            return None
        hits = self._cached_prefix(sequence)
        start = len(hits) * config.block_size
        new_blocks = -(-sequence.num_tokens // config.block_size) - len(hits)
        # Only its output can make a sequence longer than any step, and then it is chunked regardless.
        must_fit_step = not config.chunked_prefill and sequence.num_tokens <= config.max_num_batched_tokens
        if not self.has_room(hits, new_blocks) or (must_fit_step and sequence.num_tokens - start > budget):
            self._last_refusal = situation
            return None
        del self.waiting[0]
        insort(self.running, sequence, key=_rank)
        sequence.block_table = cache.acquire(hits) + cache.allocate(new_blocks)
        if sequence.cached_tokens is None:
            reusable = reusable_blocks(sequence.num_prompt_tokens, config.block_size)
            sequence.cached_tokens = min(start, reusable * config.block_size)
            if self.hybrid and config.prefix_caching:
                ids = sequence.hash_full_blocks(config.block_size)[:reusable]
                matched = cache.match(ids)
                self._point_blocks[sequence] = self.hybrid.keep_points(ids, min(len(hits), matched), matched)
            self.queried_tokens += sequence.num_prompt_tokens
            self.hit_tokens += sequence.cached_tokens
        end = sequence.num_computed_tokens = min(sequence.num_tokens, start + budget)
        self._register(sequence, start, end)
        return Chunk(sequence, start, end)

    def _cached_prefix(self, sequence: Sequence) -> list[bytes]:
        needs_prompt_logits = sequence.sampling.prompt_logprobs and not sequence.num_output_tokens
        if needs_prompt_logits or not self.config.prefix_caching:
            return []
        block_size = self.config.block_size
        ids = sequence.hash_full_blocks(block_size)[: reusable_blocks(sequence.num_tokens, block_size)]
        return ids[: self.hybrid.longest_hit(ids) if self.hybrid else self.cache.match(ids)]

    def _register(self, sequence: Sequence, start: int, end: int) -> None:
        """Cache the blocks that the positions from `start` to `end` complete."""
        if not self.config.prefix_caching:
            return
        block_size = self.config.block_size
        ids = sequence.hash_full_blocks(block_size)
        for index in range(start // block_size, end // block_size):
            block = sequence.block_table[index]
            holder = self.cache.register(block, ids, index)
            if holder != block:
                self._duplicates.append((sequence, index, holder))

    def _share_duplicates(self) -> None:
        """Replace each block that was computed twice with the copy that is cached."""
        for sequence, index, holder in self._duplicates:
            self.cache.release([sequence.block_table[index]])
            sequence.block_table[index] = holder
        self._duplicates.clear()

    def _make_room_ahead(self, sampling: list[Sequence]) -> list[Sequence]:
        """Return the sequences that may decode early, and allocate for that if it preempts nobody."""
        ahead = [each for each in sampling if each.num_tokens + 1 < each.max_total_tokens]
        full = [each for each in ahead if each.num_tokens == len(each.block_table) * self.config.block_size]
        if len(full) > self.cache.num_available(take_pinned=False):
            return []
        for sequence in full:
            sequence.block_table += self.cache.allocate(1)
        return ahead

    def _grow(self, sequence: Sequence) -> bool:
        """Add a block, preempting the lowest-ranked requests for it. False if that was `sequence` itself."""
        while not self.cache.num_available(take_pinned=len(self.running) == 1):
            # Its full blocks stay cached, and move to the host tier as their room is needed.
            victim = self.running[-1]
            self.remove(victim)
            insort(self.waiting, victim, key=_rank)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.block_table += self.cache.allocate(1)
        return True
