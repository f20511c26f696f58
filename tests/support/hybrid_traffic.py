"""Seeded chats with shared system prompts, next turns, edits and retries, and their scores."""

import asyncio
import json
import random
from types import SimpleNamespace

_WORDS = ("river", "stone", "window", "garden", "letter", "music", "winter", "bread")
# " ok" in the default tokenizer. A reply of it keeps its tokens when it is sent back.
_OK_TOKEN = "10907"
_RECENT_CHATS = (3, 8, 24)


def text(rng, words):
    """About one token for each word."""
    return " ".join(rng.choices(_WORDS, k=words))


async def send_chat(site, model, messages, max_tokens=1, headers=None):
    """Return the router's prediction and longest match, the engine's cached tokens, and the reply."""
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }
    reply = await site.post("/v1/chat/completions", body | {"logit_bias": {_OK_TOKEN: 100}}, headers=headers)
    assert reply.status == 200, reply.body
    answer = json.loads(reply.body)
    record = await (await site.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    return SimpleNamespace(
        matched=max(each["indexed_tokens"] for each in record["candidates"]),
        predicted=reply.predicted,
        worker=reply.worker,
        prompt_tokens=answer["usage"]["prompt_tokens"],
        cached=(answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        message={"role": "assistant", "content": answer["choices"][0]["message"]["content"]},
    )


class MixedChats:
    """Keeps its chats from one `run` to the next."""

    def __init__(self, site, model, seed):
        self._site, self._model, self._rng = site, model, random.Random(seed)
        self._systems = [text(self._rng, 900)]
        # The latest prompt and reply of each chat that has no request open, the most recent last.
        self._idle = []

    async def run(self, count, at_once=1):
        """Return a result for each request, whose `turn` counts its chat's requests in this run from 0."""
        results, left, run = [], iter(range(count)), object()

        async def client():
            for _ in left:
                kind, chat = self._next()
                chat.turn, chat.run = chat.turn + 1 if chat.run is run else 0, run
                result = await send_chat(
                    self._site, self._model, chat.messages, self._rng.choice((1, 4, 4, 20, 140))
                )
                result.kind, result.turn, chat.reply = kind, chat.turn, result.message
                results.append(result)
                if result.prompt_tokens < 3000:
                    self._idle.append(chat)

        await asyncio.gather(*(client() for _ in range(at_once)))
        return results

    def _next(self):
        rng = self._rng
        kind = rng.choices(("new", "shared", "turn", "edit", "retry"), (1, 3, 4, 2, 1))[0]
        if kind == "shared" and rng.random() < 0.3:
            self._systems = [self._systems[-1], text(rng, rng.randint(300, 1200))]
        if kind in ("new", "shared") or not self._idle:
            system = [{"role": "system", "content": rng.choice(self._systems)}] * (kind == "shared")
            messages = [*system, {"role": "user", "content": text(rng, rng.randint(20, 1200))}]
            return kind, SimpleNamespace(messages=messages, turn=0, run=None)
        chat = self._idle.pop(-rng.randint(1, min(len(self._idle), rng.choice(_RECENT_CHATS))))
        if kind == "turn":
            chat.messages = [
                *chat.messages,
                chat.reply,
                {"role": "user", "content": text(rng, rng.randint(5, 400))},
            ]
        elif kind == "edit":
            at = rng.choice([at for at, each in enumerate(chat.messages) if each["role"] == "user"])
            kept = chat.messages[at]["content"][: rng.randrange(len(chat.messages[at]["content"]))]
            chat.messages = [*chat.messages[:at], {"role": "user", "content": kept + text(rng, 50)}]
        return kind, chat


def score(results):
    """Also counts those within 16 tokens, which is the router's block for an engine that matches by token."""
    exact, hits = (
        sum(each.predicted == each.cached for each in results),
        sum(each.cached > 0 for each in results),
    )
    near = sum(abs(each.predicted - each.cached) < 16 for each in results)
    by_match = sum(abs(each.matched - each.cached) < 16 for each in results)
    return f"{exact} of {len(results)} exact ({near} near, {by_match} by the longest match; {hits} hits)"
