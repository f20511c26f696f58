"""The prefix cache of a hybrid model, written from vLLM's source: one pool, several groups, sparse events."""

import hashlib
import itertools
import math
import pickle
from collections import Counter, OrderedDict
from types import SimpleNamespace


def group(kind, block_size, window=None):
    return SimpleNamespace(kind=kind, size=block_size, window=window)


def _sha256(value):
    return hashlib.sha256(pickle.dumps(value, protocol=5)).digest()


class HybridCache:
    """Takes the place of a PagedCache. With `keeps_all`, windows and states are kept at every boundary."""

    kind = "vllm"

    def __init__(self, groups, num_pages, emit, *, keeps_all=False):
        self.groups, self.num_pages, self._emit, self._keeps_all = groups, num_pages, emit, keeps_all
        self.page_size = next(each.size for each in groups if each.kind == "full_attention")
        self._unit = math.gcd(*(each.size for each in groups))
        self._alignment = math.lcm(*(each.size for each in groups))
        # The (group, hash) in each block of the pool, the least recently used first. Copies are separate.
        self.pages, self._serial = OrderedDict(), itertools.count()

    def hit(self, tokens, salt="", *, full_only=False):
        """Return the tokens that a request would find cached, by trying every length."""
        hashes, held = self._hashes(tokens, salt), Counter(self.pages.values())
        for length in range((len(tokens) - 1) // self._alignment * self._alignment, 0, -self._alignment):
            if all(
                held[number, hashes[end]]
                for number, each in enumerate(self.groups)
                if each.kind == "full_attention" or not full_only
                for end in self._needed(each, length)
            ):
                return length
        return 0

    def serve(self, tokens, salt="", adapter="", weights="", *, report_hits=False, reply=(), chunk=None):
        """Run a request in steps of `chunk` tokens, and return how many tokens were cached."""
        assert not report_hits, "This falsifies the events of windows and states."
        hit, shared = self.hit(tokens, salt), self.hit(tokens, salt, full_only=True)
        points = {(len(tokens) - 1) // self._alignment * self._alignment, shared}
        tokens = [*tokens, *reply]
        hashes = self._hashes(tokens, salt)
        if self._keeps_all:
            points = range(0, len(tokens) + self._alignment, self._alignment)
        in_use = [[] for _ in self.groups]
        for number, each in enumerate(self.groups):
            for end in self._needed(each, hit):
                block = next(block for block, key in self.pages.items() if key == (number, hashes[end]))
                in_use[number].append((block, self.pages.pop(block)))
        chunk = chunk or len(tokens)
        for start in range(hit, len(tokens), chunk):
            stores, stop = [], min(start + chunk, len(tokens))
            for number, each in enumerate(self.groups):
                first, last = start // each.size * each.size, stop // each.size * each.size
                ends = range(first + each.size, last + 1, each.size)
                if each.kind != "full_attention":
                    wanted = {end for point in points for end in self._needed(each, point)}
                    ends = [end for end in ends if end in wanted]
                in_use[number] += [(next(self._serial), (number, hashes[end])) for end in ends]
                if first < last:
                    stores.append(self._store_event(number, tokens, hashes, salt, first, last, ends))
            removals = []
            while len(self.pages) + sum(map(len, in_use)) > self.num_pages:
                number, name = self.pages.popitem(last=False)[1]
                removals.append(
                    {"type": "BlockRemoved", "block_hashes": [name], "medium": "GPU", "group_idx": number}
                )
            if removals or stores:
                self._emit(removals + stores)
        for blocks in in_use:
            self.pages.update(reversed(blocks))
        return hit

    def reset(self):
        self.pages.clear()
        self._emit([{"type": "AllBlocksCleared"}])

    def _hashes(self, tokens, salt):
        """By the length of the prefix that each names."""
        digest, hashes = _sha256("vllm-none-hash"), {0: None}
        for end in range(self._unit, len(tokens) + 1, self._unit):
            keys = (("cache_salt", salt),) if salt and end == self._unit else None
            digest = _sha256((digest, tuple(tokens[end - self._unit : end]), keys))
            hashes[end] = int.from_bytes(digest) % 2**64
        return hashes

    def _needed(self, each, length):
        """Where the blocks end that a group must hold for a hit of this length."""
        ends = range(each.size, length + 1, each.size)
        count = {"full_attention": len(ends), "mamba": 1}.get(each.kind)
        return ends[-(math.ceil((each.window - 1) / each.size) if count is None else count) :]

    def _store_event(self, number, tokens, hashes, salt, first, last, ends):
        each = self.groups[number]
        return {
            "type": "BlockStored",
            "block_hashes": [hashes[end] for end in ends],
            "parent_block_hash": hashes[first],
            "token_ids": tokens[first:last],
            "block_size": each.size,
            "medium": "GPU",
            "extra_keys": [[salt] if salt and end == each.size else None for end in ends] or None,
            "group_idx": number,
            "kv_cache_spec_kind": each.kind,
            "kv_cache_spec_sliding_window": each.window,
        }


def make_hybrid(engine, groups, num_pages):
    """Give a stand-in for vLLM this cache, and the description that a real one then has."""
    engine.caches[0] = cache = HybridCache(groups, num_pages, engine.publishers[0].publish)
    # A request of the greatest length is taken to need twice the blocks of full attention.
    requests = (num_pages + 1) / (2 * 65536 / cache.page_size)
    engine.facts = {"kv_cache_max_concurrency": requests, "kv_cache_size_tokens": int(requests * 65536)}
    return cache


def chats(rng, count):
    """Yield (prompt, salt, reply): next turns, forks, retries and new prompts, some on a block's boundary."""

    def fresh(most):
        return rng.choices(range(3), k=rng.randint(1, most))

    seen = [(fresh(200), "", [])]
    for _ in range(count):
        prompt, salt, reply = rng.choice(seen[-rng.choice((2, 6, 20)) :])
        fork, turn = prompt[: rng.randrange(len(prompt))] + fresh(80), prompt + reply + fresh(60)
        prompt = rng.choice([turn, turn, turn, fork, fork, prompt, fresh(200)])[:400]
        if rng.random() < 0.2:
            prompt = prompt[: max(1, len(prompt) // 16 * 16 + rng.choice((-1, 0, 1)))]
        seen.append((prompt, salt if rng.random() < 0.95 else "tenant", fresh(rng.choice((1, 40)))))
        yield seen[-1]
