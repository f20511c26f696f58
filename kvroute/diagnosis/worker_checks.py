"""Whether a worker tokenizes as the router does, reports its blocks, and hits as predicted.

All goes through the router. Block ids come from an engine's own tokens, so a prompt that turns up in the
index was tokenized alike on both sides, token for token.
"""

import asyncio
import random
import secrets
from typing import Any

import msgspec

from kvroute.diagnosis.client import CallError, RouterClient
from kvroute.diagnosis.findings import Finding
from kvroute_harness.loadtest.stream import PromptDetails, Usage
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.explanation import Explanation

# With the kinds of text on which tokenizers differ.
_WORDS = (
    "the",
    "cache",
    "Router",
    "naïve",
    "2048",
    "3.14",
    "don't",
    "x_y",
    "(ok)",
    "größer",
    "  two",
    "end.\n",
)
_REPLY_TIMEOUT_S = 60.0
_POLL_S = 0.05
_DIFFERENCES = {
    "tokenizer": ("tokenizer", "Give its sidecar the engine's own Hugging Face id or folder as MODEL."),
    "chat_template": ("chat template", "Give its sidecar the engine's template with --chat-template."),
}


class WorkerList(msgspec.Struct):
    workers: list[WorkerStatus]


class _Reply(msgspec.Struct):
    usage: Usage


class WorkerCheck:
    def __init__(self, client: RouterClient, worker: WorkerStatus, wait_s: float) -> None:
        self._client = client
        self._worker = worker
        self._wait_s = wait_s
        where = f" ({worker.engine_url})" if worker.engine_url else ""
        self._name = f"Worker {worker.id}{where}"
        self._headers = {"x-worker-instance-id": str(worker.id)}

    async def run(self) -> list[Finding]:
        worker = self._worker
        if worker.state == "kept_apart":
            message = (
                f"has a different tokenizer or chat template, or kind of engine, than the other workers of "
                f"{worker.model!r}, so it gets no requests."
            )
            return [self._failure("tokenizer", message, "Give it their files, or a --model-name of its own.")]
        if worker.state in ("cordoned", "draining"):
            remedy = f"POST /admin/workers/{worker.id}/release." if worker.state == "cordoned" else None
            return [Finding("warning", "workers", f"{self._name} is {worker.state}.", remedy, worker.id)]
        if worker.state == "stalled":
            return [
                self._failure("workers", "has work, but finishes no step.", "Read its log, and restart it.")
            ]
        try:
            return await self._probe()
        except CallError as error:
            message = f"did not serve a trial request. {error.cause}"
            return [self._failure("workers", message, "Read its log and the router's.")]

    async def _probe(self) -> list[Finding]:
        prompt = self._body(prompt=self._fresh_text())
        chat = self._body(messages=[{"role": "user", "content": self._fresh_text()}])
        if self._worker.engine == "openai":
            return [await self._check_repeat(chat)]
        if difference := await self._compare_counts(prompt, "tokenizer"):
            return [difference]
        findings = []
        try:
            difference = await self._compare_counts(chat, "chat_template")
        except CallError as error:
            if error.status != 400:
                raise
            remedy = "Chats need a model with a chat template."
            message = f"{self._name} refused a chat. {error.cause}"
            findings, chat = [Finding("warning", "chat_template", message, remedy, self._worker.id)], prompt
        if difference:
            return [difference]
        if not await self._reaches_the_index(prompt):
            return [*findings, await self._explain_missing_blocks()]
        if not await self._reaches_the_index(chat):
            return [
                self._differs("chat_template", "a plain prompt's blocks are as expected, but not a chat's")
            ]
        if self._worker.index_reason:
            message = f"{self._name} has an approximate index. {self._worker.index_reason}"
            findings.append(Finding("warning", "events", message, self._worker.index_remedy, self._worker.id))
        return [*findings, await self._check_prediction(prompt)]

    async def _check_repeat(self, chat: dict[str, Any]) -> Finding:
        """For a server that has no events to check, and whose tokens therefore need not be ours."""
        await self._send(chat)
        cached = ((await self._send(chat)).prompt_tokens_details or PromptDetails()).cached_tokens
        if not cached:
            message = f"{self._name} serves, but reports no cached tokens for a repeated prompt."
            remedy = "Turn on its prompt cache, if it has one. Without one, placing by prefix gains nothing."
            return Finding("warning", "prediction", message, remedy, self._worker.id)
        message = f"{self._name} serves, and had {cached} tokens of a repeated prompt cached."
        return Finding("ok", "prediction", message, worker=self._worker.id)

    async def _compare_counts(self, body: dict[str, Any], check: str) -> Finding | None:
        ours = await self._dry_run(body)
        theirs = (await self._send(body)).prompt_tokens
        if ours.prompt_tokens == theirs:
            return None
        return self._differs(check, f"it made {theirs} tokens where the router made {ours.prompt_tokens}")

    async def _reaches_the_index(self, body: dict[str, Any]) -> bool:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + self._wait_s
        while True:
            route = await self._dry_run(body)
            if route.candidates[0].indexed_tokens + self._worker.block_size >= route.prompt_tokens:
                return True
            if loop.time() >= deadline_s:
                return False
            await asyncio.sleep(_POLL_S)

    async def _explain_missing_blocks(self) -> Finding:
        workers = (await self._client.call("/admin/workers", WorkerList)).workers
        now = next((each for each in workers if each.id == self._worker.id), self._worker)
        if now.event_batches > self._worker.event_batches and not now.index_reason:
            return self._differs(
                "tokenizer", "its events have other tokens than ours, or lack the tenant's salt"
            )
        remedy = now.index_remedy or (
            "Check that prefix caching is on, and that an engine's event publisher is on and can be reached."
        )
        message = f"sent no cache events that match a fresh prompt. {now.index_reason or ''}".rstrip()
        return self._failure("events", message, remedy)

    async def _check_prediction(self, body: dict[str, Any]) -> Finding:
        predicted = (await self._dry_run(body)).predicted_cached_tokens
        cached = ((await self._send(body)).prompt_tokens_details or PromptDetails()).cached_tokens
        if cached is None:
            message = f"{self._name} does not report cached tokens, so predictions cannot be checked."
            remedy = "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report."
            return Finding("warning", "prediction", message, remedy, self._worker.id)
        # An engine that matches token by token finds a little more than the whole blocks.
        if not predicted or not 0 <= cached - predicted <= self._worker.block_size:
            message = f"had {cached} tokens of a repeated prompt cached, but {predicted} were predicted."
            remedy = "Check its block size, and run POST /admin/audit. A full pool may have evicted them."
            return self._failure("prediction", message, remedy)
        message = (
            f"{self._name}: tokens agree, events arrive, and {cached} tokens hit ({predicted} predicted)."
        )
        return Finding("ok", "prediction", message, worker=self._worker.id)

    async def _dry_run(self, body: dict[str, Any]) -> Explanation:
        return await self._client.call("/admin/route", Explanation, body, headers=self._headers)

    async def _send(self, body: dict[str, Any]) -> Usage:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = await self._client.call(path, _Reply, body, headers=self._headers, timeout_s=_REPLY_TIMEOUT_S)
        return reply.usage

    def _body(self, **fields: Any) -> dict[str, Any]:
        return {"model": self._worker.model, "max_tokens": 1, "temperature": 0, **fields}

    def _fresh_text(self) -> str:
        """Every word is at least one token, so this fills a block in any tokenizer."""
        words = [*_WORDS, *random.choices(_WORDS, k=self._worker.block_size)]
        return " ".join([secrets.token_hex(8), *words])

    def _differs(self, check: str, evidence: str) -> Finding:
        what, remedy = _DIFFERENCES[check]
        return self._failure(check, f"has a different {what} than the router uses: {evidence}.", remedy)

    def _failure(self, check: str, predicate: str, remedy: str) -> Finding:
        return Finding("failure", check, f"{self._name} {predicate}", remedy, self._worker.id)
