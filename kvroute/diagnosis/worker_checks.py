"""Whether a worker tokenizes as the router does, reports its blocks, and hits as predicted.

All goes through the router. Block ids come from an engine's own tokens, so a prompt that turns up in the
index was tokenized alike on both sides, token for token.
An outside engine is tried on each of its APIs.
"""

import asyncio
import random
import secrets
from typing import Any

import msgspec

from kvroute.diagnosis.client import CallError, RouterClient
from kvroute.diagnosis.findings import Finding
from kvroute.diagnosis.pair_checks import naming, needs_partner
from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.agent_shapes import agent_requests
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.delta import Usage
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.engines import ENGINES
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.explanation import Explanation
from kvroute_router.pipeline.prompts.agreement import RENDER_REMEDY

# With the kinds of text on which tokenizers differ.
_WORDS = (
    *("the", "cache", "Router", "naïve", "2048", "3.14", "don't", "x_y"),
    *("(ok)", "größer", "  two", "end.\n", "Rules:\n\n1.", "x   42"),
)
_OTHER_APIS = (MESSAGES.path, RESPONSES.path)
_REPLY_TIMEOUT_S = 60.0
_POLL_S = 0.05
_DIFFERENCES = {
    "tokenizer": ("tokenizer", "Give its sidecar the engine's own Hugging Face id or folder as MODEL."),
    "chat_template": ("chat template", "Give its sidecar the engine's template with --chat-template."),
}


class WorkerList(msgspec.Struct):
    """The router's list of its workers."""

    workers: list[WorkerStatus]


class _Reply(msgspec.Struct):
    """A completion, of which only the counts are read."""

    usage: dict[str, Any]


def _check_of(path: str) -> str:
    return "tokenizer" if path == COMPLETIONS.path else "chat_template"


class WorkerCheck:
    """Sends one worker trial requests through the router, and reports what they show."""

    def __init__(
        self, client: RouterClient, worker: WorkerStatus, partners: list[WorkerStatus], wait_s: float
    ) -> None:
        self._client = client
        self._worker = worker
        self._wait_s = wait_s
        where = f" ({worker.engine_url})" if worker.engine_url else ""
        self._name = f"Worker {worker.id}{where}"
        self._partner = next(iter(partners), None) if needs_partner(worker) else None
        self._engine = ENGINES.get(worker.engine)
        self._counts_remedy = self._engine.probe.cached_tokens_remedy if self._engine else None
        self._lacks_counts = False
        # For each route that was tried, whether a prompt missed the cache under another `cache_salt`.
        self._salt_holds: dict[str, bool] = {}

    async def run(self) -> list[Finding]:
        """Return the findings on this worker. Trial requests go only to one that can serve them."""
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
        if worker.state == "paused":
            return [
                self._warning("workers", "is asleep or paused.", "Wake or resume it, and run this again.")
            ]
        if worker.state == "stalled":
            return [
                self._failure("workers", "has work, but finishes no step.", "Read its log, and restart it.")
            ]
        if needs_partner(worker) and self._partner is None:
            other = "decode" if worker.role == "prefill" else "prefill"
            return [self._failure("split", f"can serve nothing without a {other} server.", "Start one.")]
        if needs_partner(worker) and worker.role == "decode":
            # Its prompts' tokens and hits are the prefill server's, and the check of its pair shows the rest.
            return self._report_settings()
        try:
            return [*await self._probe(), *self._report_settings()]
        except CallError as error:
            message = f"did not serve a trial request. {error.cause}"
            return [
                self._failure("workers", message, "Read its log and the router's."),
                *self._report_settings(),
            ]

    async def _probe(self) -> list[Finding]:
        """Try the worker on each of its APIs, and stop at the first failure."""
        worker = self._worker
        if self._engine and not self._engine.events:
            return [await self._check_repeat(CHAT.path, self._trial(CHAT.path))]
        findings: list[Finding] = []
        proved: list[str] = []
        hit = ""
        for path in (COMPLETIONS.path, CHAT.path, *(_OTHER_APIS if worker.engine_url else ())):
            try:
                finding = await self._check_api(path, body := self._trial(path))
            except CallError as error:
                if path == COMPLETIONS.path or error.status not in (400, 404, 405, 501):
                    raise
                remedy = "It needs a model with a chat template, and an engine that has this route."
                findings.append(self._warning("chat_template", f"refused {path}. {error.cause}", remedy))
                continue
            if finding.level == "failure":
                return [*findings, finding]
            if finding.level == "ok":
                proved, hit = [*proved, path], hit or finding.message
            elif finding not in findings:
                findings.append(finding)
            findings += await self._check_cost(path, body, findings)
        if worker.engine_url:
            findings += await self._check_agents(proved)
        if worker.index_reason:
            message = f"has an approximate index. {worker.index_reason}"
            findings.append(self._warning("events", message, worker.index_remedy))
        if proved:
            message = f"{self._name}: tokens agree, events arrive, and {hit}. Tried on {', '.join(proved)}."
            findings.append(Finding("ok", "prediction", message, worker=worker.id))
        return findings

    async def _check_agents(self, proved: list[str]) -> list[Finding]:
        """Try the tools and turns that coding agents send, on the routes where plain requests are exact."""
        findings: list[Finding] = []
        refusals: dict[str, str] = {}
        for agent, (path, fields) in agent_requests(self._fresh_text()).items():
            if path not in proved:
                continue
            body = fields | {"model": self._worker.model}
            try:
                ours = await self._dry_run(path, body)
                theirs = (await self._send(path, body)).prompt_tokens
            except CallError as error:
                if error.status != 400:
                    raise
                refusals[agent] = error.cause
                continue
            is_same = ours.tokens != "estimate" and ours.prompt_tokens == theirs
            if not (is_same and await self._reaches_the_index(path, body)):
                message = f"makes other tokens of {agent}'s requests than the router, so they are estimates."
                findings.append(self._warning("agents", message, RENDER_REMEDY))
        if refusals:
            message = f"refuses the requests of {', '.join(refusals)}. {next(iter(refusals.values()))}"
            remedy = "For coding agents, start it with a tool parser and a chat template that takes tools."
            findings.append(self._warning("agents", message, remedy))
        return findings

    def _report_settings(self) -> list[Finding]:
        """Return what the engine's card and the trials of its salt hold against it."""
        worker, tried = self._worker, self._salt_holds
        findings = [
            Finding("warning", "engine", f"{self._name}: {each.message}", each.remedy, worker.id)
            for each in worker.warnings
        ]
        remedy = "Use a release that honours it, or give each tenant engines of its own."
        if shared := [path for path, holds in tried.items() if not holds]:
            message = f"ignores cache_salt on {', '.join(shared)}, so tenants share its cache."
            findings.append(self._warning("tenants", message, remedy))
        elif (self._lacks_counts or not tried) and (
            unknown := [path for path in worker.unsalted_paths if path not in tried]
        ):
            message = (
                f"is not known to honour cache_salt on {', '.join(unknown)}, so tenants may share its cache."
            )
            findings.append(self._warning("tenants", message, remedy))
        return findings

    async def _try_salt(self, path: str, body: dict[str, Any]) -> None:
        """Send a prompt that has just hit the cache again, with a fresh salt that should make it miss."""
        if self._worker.engine_url:
            usage = await self._send(path, body | {"cache_salt": secrets.token_hex(16)})
            self._salt_holds[path] = not usage.cached_tokens

    async def _check_api(self, path: str, body: dict[str, Any]) -> Finding:
        """Check on one API that the tokens agree, the blocks reach the index, and a repeat hits."""
        check = _check_of(path)
        ours = await self._dry_run(path, body)
        theirs = (await self._send(path, body)).prompt_tokens
        if ours.tokens == "estimate":
            return self._failure(check, f"is only estimated on {path}.", ours.tokens_note or "")
        if ours.prompt_tokens != theirs:
            return self._differs(path, f"it made {theirs} tokens where the router made {ours.prompt_tokens}")
        if await self._reaches_the_index(path, body):
            return await self._check_prediction(path, body)
        if path == COMPLETIONS.path:
            return await self._explain_missing_blocks()
        return self._differs(path, "a plain prompt's blocks are as expected, but not a chat's")

    async def _check_cost(self, path: str, body: dict[str, Any], so_far: list[Finding]) -> list[Finding]:
        """Warn if the router has to ask the engine for the tokens of even a plain prompt or chat."""
        if path in _OTHER_APIS or any(each.check == "tokenizer" for each in so_far):
            return []
        route = await self._dry_run(path, body)
        if route.tokens != "engine" or not route.tokens_note:
            return []
        check = _check_of(path)
        what, remedy = _DIFFERENCES[check]
        message = (
            f"has a different {what} than the router, which therefore asks it for each request's tokens."
        )
        return [self._warning(check, message, remedy)]

    async def _check_repeat(self, path: str, body: dict[str, Any]) -> Finding:
        """Check that a repeated prompt hits, which is all that a server without events can show."""
        await self._send(path, body)
        if not (cached := (await self._send(path, body)).cached_tokens):
            self._lacks_counts = True
            return self._warning(
                "prediction",
                "serves, but reports no cached tokens for a repeated prompt.",
                self._counts_remedy,
            )
        await self._try_salt(path, body)
        message = f"{self._name} serves, and had {cached} tokens of a repeated prompt cached."
        return Finding("ok", "prediction", message, worker=self._worker.id)

    async def _reaches_the_index(self, path: str, body: dict[str, Any]) -> bool:
        """Wait for a served prompt's blocks to show in the index, and return whether they did."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + self._wait_s
        while True:
            route = await self._dry_run(path, body)
            if route.candidates[0].indexed_tokens + self._worker.block_size >= route.prompt_tokens:
                return True
            if loop.time() >= deadline_s:
                return False
            await asyncio.sleep(_POLL_S)

    async def _explain_missing_blocks(self) -> Finding:
        """Return whether the worker sent no events, or events with other tokens than ours."""
        workers = (await self._client.call("/admin/workers", WorkerList)).workers
        now = next((each for each in workers if each.id == self._worker.id), self._worker)
        if now.event_batches > self._worker.event_batches and not now.index_reason:
            return self._differs(
                COMPLETIONS.path, "its events have other tokens than ours, or lack the tenant's salt"
            )
        remedy = now.index_remedy or (
            "Check that prefix caching is on, and that an engine's event publisher is on and can be reached."
        )
        message = f"sent no cache events that match a fresh prompt. {now.index_reason or ''}".rstrip()
        return self._failure("events", message, remedy)

    async def _check_prediction(self, path: str, body: dict[str, Any]) -> Finding:
        """Send a prompt that the worker has just served, and compare its hit with the prediction."""
        predicted = (await self._dry_run(path, body)).predicted_cached_tokens
        cached = (await self._send(path, body)).cached_tokens
        # Without those flags, /v1/responses says 0 where the others say nothing.
        if cached is None or (path == RESPONSES.path and not cached and self._lacks_counts):
            self._lacks_counts = True
            message = "does not report cached tokens, so predictions cannot be checked."
            return self._warning("prediction", message, self._counts_remedy)
        # An engine that matches token by token finds a little more than the whole blocks.
        if not predicted or not 0 <= cached - predicted <= self._worker.block_size:
            message = f"had {cached} tokens of a repeat on {path} cached, but {predicted} were predicted."
            remedy = "Check its block size, and run POST /admin/audit. A full pool may have evicted them."
            return self._failure("prediction", message, remedy)
        await self._try_salt(path, body)
        return Finding("ok", "prediction", f"{cached} tokens hit ({predicted} predicted)")

    async def _dry_run(self, path: str, body: dict[str, Any]) -> Explanation:
        headers = naming(self._worker, self._worker)
        return await self._client.call(f"/admin/route?path={path}", Explanation, body, headers=headers)

    async def _send(self, path: str, body: dict[str, Any]) -> Usage:
        headers = naming(self._worker, self._partner or self._worker)
        reply = await self._client.call(path, _Reply, body, headers=headers, timeout_s=_REPLY_TIMEOUT_S)
        return APIS[path].usage_in({"usage": reply.usage}) or Usage()

    def _trial(self, path: str) -> dict[str, Any]:
        """Return a short greedy request for this API, with a prompt that no cache has."""
        body, text = {"model": self._worker.model, "temperature": 0}, self._fresh_text()
        if path == RESPONSES.path:
            return body | {"input": text, "max_output_tokens": 16, "store": False}
        prompt = (
            {"prompt": text}
            if path == COMPLETIONS.path
            else {"messages": [{"role": "user", "content": text}]}
        )
        return {**body, **prompt, "max_tokens": 1}

    def _fresh_text(self) -> str:
        """Return a new text that fills a block in any tokenizer, as every word is at least one token."""
        # An outside engine may compute the last block again, or have layers whose blocks are larger.
        num_blocks = 2 if self._worker.engine_url else 1
        words = [*_WORDS, *random.choices(_WORDS, k=num_blocks * self._worker.block_size)]
        return " ".join([secrets.token_hex(8), *words])

    def _differs(self, path: str, evidence: str) -> Finding:
        check = _check_of(path)
        what, remedy = _DIFFERENCES[check]
        if path in _OTHER_APIS:
            what, remedy = f"way to write prompts on {path}", RENDER_REMEDY
        return self._failure(check, f"has a different {what} than the router uses: {evidence}.", remedy)

    def _warning(self, check: str, predicate: str, remedy: str | None) -> Finding:
        return Finding("warning", check, f"{self._name} {predicate}", remedy, self._worker.id)

    def _failure(self, check: str, predicate: str, remedy: str) -> Finding:
        return Finding("failure", check, f"{self._name} {predicate}", remedy, self._worker.id)
