"""Whether a prefill engine's blocks reach a decode engine, and give the text that one engine would write."""

import itertools
import secrets
from typing import Any, Literal

import msgspec

from kvroute.diagnosis.client import CallError, RouterClient
from kvroute.diagnosis.findings import Finding
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.delta import Usage
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.engines.token_ids import ASK_FOR_IDS
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.explanation import Explanation

_REPLY_TOKENS = 8
_REPLY_TIMEOUT_S = 60.0
# Rounding differs between a prefill and a decode step, so a near tie can change one trial's text.
_TRIALS = 3
_USABLE_STATES = ("serving", "sidelined")
_ALIKE = "Give both the same release, weights, tokenizer, data types, block size and attention back end."


class _Choice(msgspec.Struct):
    """A completion's text, and its token ids if the engine gave them."""

    text: str
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Reply(msgspec.Struct):
    """The parts of a completion by which a split is judged."""

    choices: tuple[_Choice]
    usage: dict[str, Any] | None = None

    @property
    def cached_tokens(self) -> int:
        return (COMPLETIONS.usage_in({"usage": self.usage}) or Usage()).cached_tokens or 0


def needs_partner(worker: WorkerStatus) -> bool:
    """Return whether an engine serves nothing but its own leg of a split request."""
    handshake = ENGINES[worker.engine].handshake if worker.engine_url else None
    return worker.role != "agg" and handshake is not None and handshake.is_simultaneous


def partners_of(worker: WorkerStatus, workers: list[WorkerStatus]) -> list[WorkerStatus]:
    """Return the outside engines that could do the other leg; only those of its own kind, if any are."""
    others = [
        each
        for each in workers
        if each.engine_url and each.model == worker.model and each.state in _USABLE_STATES
        if (each.role == "prefill") != (worker.role == "prefill")
        and needs_partner(each) == needs_partner(worker)
    ]
    kind = worker.weights, worker.engine_version
    return [each for each in others if (each.weights, each.engine_version) == kind] or others


def pairs_among(workers: list[WorkerStatus]) -> list[tuple[WorkerStatus, WorkerStatus]]:
    """Return few pairs of a prefill and a decode engine, among which each engine has a place."""
    pairs, turns = [], itertools.count()
    paired: set[int] = set()
    for worker in workers:
        if worker.engine_url and worker.state in _USABLE_STATES and worker.id not in paired:
            partners = partners_of(worker, workers)
            if partners := [each for each in partners if each.id not in paired] or partners:
                partner = partners[next(turns) % len(partners)]
                pairs.append((worker, partner) if worker.role == "prefill" else (partner, worker))
                paired |= {worker.id, partner.id}
    return pairs


def naming(prefill: WorkerStatus, decode: WorkerStatus) -> dict[str, str]:
    """Return the headers that send a request to these two, or whole to one if they are the same."""
    return {"x-prefill-instance-id": str(prefill.id), "x-worker-instance-id": str(decode.id)}


class PairCheck:
    """Sends greedy requests through two engines, and compares the replies with unsplit ones."""

    def __init__(self, client: RouterClient, prefill: WorkerStatus, decode: WorkerStatus) -> None:
        self._client, self._prefill, self._decode = client, prefill, decode
        self._name = f"Prefill on {prefill.engine_url} and decode on {decode.engine_url}"

    async def run(self) -> list[Finding]:
        """Return one finding on the pair. Texts that differ count only if they do in every trial."""
        try:
            for _ in range(_TRIALS):
                if finding := await self._try():
                    return [finding]
        except CallError as error:
            remedy = "Read both engines' logs. The decode engine must reach the other's transfer ports."
            return [self._finding("failure", f"a trial request failed. {error.cause}", remedy)]
        message = f"the text differed from an unsplit request's in each of {_TRIALS} trials."
        return [self._finding("failure", message, f"Take them out of service. {_ALIKE}")]

    async def _try(self) -> Finding | None:
        """Return what one trial shows, or None if only its text was wrong."""
        prefill, decode, request_id = self._prefill, self._decode, secrets.token_hex(16)
        # A real model is sure of how this goes on, and only the prompt's blocks can tell it.
        prompt = (
            f"The code is {secrets.randbelow(10**12)}. " * max(8, prefill.block_size // 2) + "The code is"
        )
        alone = {"prompt": prompt, "max_tokens": 1}
        await self._complete(alone, naming(prefill, prefill))
        has_hits = (await self._complete(alone, naming(prefill, prefill))).cached_tokens > 0
        request = {"prompt": prompt, "max_tokens": _REPLY_TOKENS, **ASK_FOR_IDS}
        split = await self._complete(request, naming(prefill, decode) | {"x-request-id": request_id})
        record = await self._client.call(f"/admin/requests/{request_id}", Explanation)
        if record.failed_splits:
            remedy = (
                "The router's log has the cause. vLLM needs NixlConnector, and VLLM_NIXL_SIDE_CHANNEL_HOST."
            )
            return self._finding("failure", "the transfer failed.", remedy)
        if record.split is None or record.split.prefill_worker is None:
            return self._finding(
                "failure", "the router does not pair them.", f"{_ALIKE} Both need a connector."
            )
        # The decode engine has never seen the prompt, so a hit that it reports came with the blocks.
        if has_hits and not split.cached_tokens and not needs_partner(decode):
            remedy = f"Start it with a connector. {ENGINES[decode.engine].probe.cached_tokens_remedy}"
            return self._finding("failure", "the decode engine shows no sign of the transfer.", remedy)
        if not await self._equals_unsplit(request, split.choices[0]):
            return None
        if not (has_hits or needs_partner(decode)):
            message = "the text is right, but without counts of cached tokens a transfer cannot be shown."
            return self._finding("warning", message, ENGINES[prefill.engine].probe.cached_tokens_remedy)
        return self._finding("ok", "the blocks moved, and the text equals an unsplit request's.", None)

    async def _equals_unsplit(self, request: dict[str, Any], split: _Choice) -> bool:
        """Return whether an engine that serves the request alone writes what the pair wrote."""
        prefill, decode = self._prefill, self._decode
        if not needs_partner(decode):
            # Under the same salt it would use the blocks that it has just been given.
            alone = await self._complete(
                request | {"cache_salt": secrets.token_hex(16)}, naming(decode, decode)
            )
            return alone.choices[0].text == split.text
        # By itself a prefill server writes one token, so it is asked for each in turn.
        prompt, output = split.prompt_token_ids or [], split.token_ids or []
        for count, token in enumerate(output):
            step = request | {"prompt": prompt + output[:count], "max_tokens": 1}
            if (await self._complete(step, naming(prefill, prefill))).choices[0].token_ids != [token]:
                return False
        return bool(output)

    async def _complete(self, fields: dict[str, Any], headers: dict[str, str]) -> _Reply:
        body = {"model": self._prefill.model, "temperature": 0, **fields}
        return await self._client.call(
            COMPLETIONS.path, _Reply, body, headers=headers, timeout_s=_REPLY_TIMEOUT_S
        )

    def _finding(
        self, level: Literal["ok", "warning", "failure"], outcome: str, remedy: str | None
    ) -> Finding:
        return Finding(level, "split", f"{self._name}: {outcome}", remedy, self._decode.id)
