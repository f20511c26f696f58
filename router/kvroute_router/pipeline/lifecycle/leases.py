"""Getting a worker for a request. A lease is the one owner of its booking."""

import asyncio
from collections.abc import Collection
from concurrent.futures import Executor
from time import perf_counter
from typing import TypeVar

import msgspec
import numpy as np

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.admission.line import Placed, Waiter
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Prompt, weights_key
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision, Refusal
from kvroute_router.core.policy.remote_prefill import prefill_prompt, prefill_rows
from kvroute_router.errors import RequestError, too_long, unavailable
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.replicas import Replicas
from kvroute_router.pipeline.lifecycle.carrier import Carrier
from kvroute_router.pipeline.lifecycle.hashing import hash_prompt
from kvroute_router.pipeline.lifecycle.queue_runner import QueueRunner, parked
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.router import RouterSettings

# Between an interrupted request's tries, while there is no worker or none has room.
_RETRY_S = 0.1
# A suspension of the queue is renewed at each of those tries, so it need only outlast the next.
_SUSPENSION_S = 0.3
_OVERLOADED_RETRY_AFTER_S = 5
_Answer = TypeVar("_Answer")

_REFUSALS = {
    "no_workers": "No worker is ready for this request.",
    "busy": "Every worker is over a busy threshold.",
    "queue_full": "The router's queue is full.",
    "queue_timeout": "No worker had room within the queue's time limit.",
    "overloaded": "Requests are arriving faster than the workers can serve them.",
    "shutting_down": "The router is shutting down.",
}


class PastAttempts(msgspec.Struct):
    """What a request's failed attempts mean for the choice of its next worker."""

    # The ids of the workers that are chosen again only if no other is left.
    tried: set[int] = set()
    # The card of the worker that began the reply. Only workers with the same weights may go on with it.
    began_on: WorkerCard | None = None


class Lease:
    """A request's hold on a worker. It passes what happens on to the ledger and to other routers."""

    def __init__(self, leases: "Leases", placed: Placed) -> None:
        self._leases = leases
        self.decision = placed.decision
        self.booking = placed.booking
        self.member = leases.membership.members[placed.decision.worker.id]
        self._released = False
        leases.num_open += 1
        if leases.replicas is not None:
            leases.replicas.on_booked(self.booking)

    def on_tokens(self, count: int, now: float) -> None:
        first = self.booking.first_token_at_s is None
        leases = self._leases
        leases.placer.ledger.on_tokens(self.booking, count, now)
        if first and not self._released:
            if leases.replicas is not None:
                leases.replicas.on_prefilled(self.booking)
            leases.queues.wake()

    def expect_no_tokens(self, now: float) -> None:
        self._leases.placer.ledger.expect_no_tokens(self.booking, now)

    def on_finished(self, cached_tokens: int | None, output_tokens: int, now: float) -> None:
        self._leases.placer.ledger.on_finished(self.booking, cached_tokens, output_tokens, now)

    def release(self, seq: int = 0) -> None:
        """End the booking, once. `seq` is the worker's event batch that has this prompt's blocks."""
        if self._released:
            return
        self._released = True
        leases = self._leases
        leases.num_open -= 1
        leases.placer.ledger.release(self.booking, asyncio.get_running_loop().time(), seq)
        if leases.replicas is not None:
            leases.replicas.on_released(self.booking)
        leases.queues.wake()


class Leases:
    """Finds workers for new and for interrupted requests, and books them."""

    def __init__(
        self,
        settings: RouterSettings,
        placer: Placer,
        membership: Membership,
        catalog: Catalog,
        replicas: Replicas | None,
        executor: Executor | None,
    ) -> None:
        self._settings = settings
        self.enforces_disaggregation = settings.enforce_disagg
        self.placer = placer
        self.membership = membership
        self.replicas = replicas
        self.num_open = 0
        self.queues = QueueRunner(catalog)
        self._executor = executor

    @property
    def waiting(self) -> Collection[RequestTrace]:
        return self.queues.waiting

    async def place(self, model: ServedModel, trace: RequestTrace, carrier: Carrier) -> Lease:
        """Hash a new request and acquire its lease, noting in `trace` how long each took."""
        started_s = perf_counter()
        prompt = await hash_prompt(model, trace.request, self._executor)
        trace.hashing_s = perf_counter() - started_s
        lease = self._take_now(model, trace.request, prompt) or await self._wait_in_queue(
            model, trace, prompt, carrier
        )
        trace.scheduling_s = perf_counter() - started_s - trace.hashing_s
        return lease

    async def preview(self, model: ServedModel, request: TokenRequest) -> Decision:
        return self.decide(model, request, await hash_prompt(model, request, self._executor))

    def _take_now(self, model: ServedModel, request: TokenRequest, prompt: Prompt) -> Lease | None:
        """Return a new request's lease, or None if it must go through the queue."""
        is_named = request.worker_id is not None or self.placer.settings.router_mode == "direct"
        if is_named or not request.runs_model:
            return self.take(self.decide(model, request, prompt))
        rows, now = (
            self._require_fitting(model, model.eligible.decode_rows, prompt),
            asyncio.get_running_loop().time(),
        )
        if len(rows := model.queue.workers_for_now(prompt, rows, model.thresholds, now)):
            return self.take(_decided(self.placer.choose(prompt, rows, now, model.thresholds)))
        return None

    async def _wait_in_queue(
        self, model: ServedModel, trace: RequestTrace, prompt: Prompt, carrier: Carrier
    ) -> Lease:
        request, queue, loop = trace.request, model.queue, asyncio.get_running_loop()
        answer: asyncio.Future[Lease | Refusal] = loop.create_future()

        def deliver(result: Placed | Refusal) -> None:
            if not answer.cancelled():
                answer.set_result(result if isinstance(result, Refusal) else Lease(self, result))
            elif isinstance(result, Placed):
                self.placer.ledger.release(result.booking, loop.time())

        waiter = Waiter(
            prompt=prompt,
            rows=lambda: self._fitting(model, model.eligible.decode_rows, prompt),
            deliver=deliver,
            arrived_at_s=loop.time(),
            tenant=request.tenant,
            thresholds=model.thresholds,
            head_start_s=request.latency_sensitivity_s,
        )
        queue.submit(waiter, waiter.arrived_at_s)
        if answer.done():
            return _decided(answer.result())
        try:
            self.queues.add(trace, waiter, queue)
            with parked(request, waiter, carrier):
                result = await answer
        except BaseException:
            if answer.cancel() or answer.cancelled():
                queue.withdraw(waiter, loop.time())
            elif isinstance(granted := answer.result(), Lease):
                granted.release()
            raise
        finally:
            self.queues.discard(trace)
        return _decided(result)

    async def back_off(self, model: ServedModel, *, goes_first: bool) -> None:
        """Wait before asking a worker again that has just failed the request."""
        if goes_first:
            # New requests would take the next place that a worker has.
            model.queue.suspend(asyncio.get_running_loop().time() + _SUSPENSION_S)
        await asyncio.sleep(_RETRY_S)

    async def reacquire(
        self,
        model: ServedModel,
        request: TokenRequest,
        output: bytes,
        past: PastAttempts,
        deadline_s: float,
    ) -> Lease:
        """Return an interrupted request's next lease, waiting for a worker until the deadline."""
        loop = asyncio.get_running_loop()
        hashed_for, has_waited = None, False
        while True:
            # The worker that turns up may have another block size.
            if hashed_for != (keys := model.eligible.chain_keys):
                hashed_for, prompt = keys, await hash_prompt(model, request, self._executor, output)
            try:
                decision = self.decide(model, request, prompt, past)
            except RequestError:
                # A reply that has not begun need not wait for this version of a model, if there is another.
                may_leave = past.began_on is None and request.has_other_version
                if loop.time() >= deadline_s or (may_leave and may_leave()):
                    raise
                has_waited = True
                await asyncio.sleep(_RETRY_S)
                continue
            if not has_waited or loop.time() >= deadline_s:
                return self.take(decision)
            # After an outage, the first worker to be heard would otherwise get every waiting stream.
            has_waited = False
            await asyncio.sleep(self.membership.members[decision.worker.id].heartbeat.interval_s)

    def decide(
        self,
        model: ServedModel,
        request: TokenRequest,
        prompt: Prompt,
        past: PastAttempts | None = None,
    ) -> Decision:
        """Return where the request would go now, without the queue.

        With `past` this is a retry: other workers are preferred, and the busy thresholds no longer apply,
        since the request was already accepted.
        """
        if request.worker_id is not None:
            rows = self._named(model, request.worker_id, "backend_instance_id")
            if past is not None and past.began_on is not None:
                # It may have restarted with other weights.
                key = weights_key(self.placer.table[rows.item()].card, model.name)
                rows = rows if key == weights_key(past.began_on, model.name) else rows[:0]
        elif self.placer.settings.router_mode == "direct":
            message = "This router is in direct mode: name a worker in nvext.backend_instance_id."
            raise RequestError(400, message, param="nvext.backend_instance_id", code="worker_required")
        else:
            rows = model.eligible.decode_rows_like(past.began_on if past else None)
        rows, now = self._require_fitting(model, rows, prompt), asyncio.get_running_loop().time()
        if past is not None:
            # Workers often fail together, and a move to one that is about to time out would be wasted. An
            # outside engine is heard through its sidecar, and may well outlive that.
            heard = rows[self.membership.is_heard(rows, now)]
            rows = heard if len(heard) or not model.outside else rows
            decision = self.placer.choose(prompt, self._untried(rows, past.tried), now)
        else:
            decision = self.placer.choose(prompt, rows, now, model.thresholds)
        return _decided(decision)

    def decide_elsewhere(
        self, model: ServedModel, request: TokenRequest, prompt: Prompt, past: PastAttempts
    ) -> Decision | None:
        """Return a worker that has not been tried, if one can take the request now."""
        try:
            decision = self.decide(model, request, prompt, past)
        except RequestError:
            return None
        return None if decision.worker.id in past.tried else decision

    def take_prefill(
        self, model: ServedModel, request: TokenRequest, decode: Lease, tried: Collection[int]
    ) -> Lease | None:
        """Book a worker to do the prefill for `decode`, if that is worth it or required."""
        placer, rows = self.placer, model.eligible.prefill_rows
        is_wanted = self.enforces_disaggregation or request.prefill_worker_id is not None
        # After a failure the plainest way is the likeliest to work.
        if not (is_wanted or (len(rows) and not tried)) or model.outside or request.sampling.prompt_logprobs:
            return None
        if request.prefill_worker_id is not None:
            rows = self._named(model, request.prefill_worker_id, "prefill_worker_id")
        min_tokens = 0 if is_wanted else self._settings.min_remote_prefill_tokens
        rows = self._untried(prefill_rows(decode.booking, rows, placer.table, min_tokens), tried)
        decision = placer.choose(prefill_prompt(decode.booking), rows, asyncio.get_running_loop().time())
        if isinstance(decision, Decision):
            placer.ledger.waive_prefill(decode.booking)
            return self.take(decision)
        if self.enforces_disaggregation:
            raise unavailable(
                "No prefill worker is ready, and the router enforces them.", "no_prefill_workers"
            )
        return None

    def take(self, decision: Decision) -> Lease:
        now = asyncio.get_running_loop().time()
        booking = self.placer.ledger.book(
            decision.worker, decision.candidates.prompt, decision.cached_tokens, now
        )
        return Lease(self, Placed(decision, booking))

    def _named(self, model: ServedModel, worker_id: int, field: str) -> Ints:
        member = model.members.get(worker_id)
        if member is None:
            message = f"No worker with the id {worker_id} serves {model.name!r}. /admin/workers lists them."
            raise RequestError(404, message, param=f"nvext.{field}", code="worker_not_found")
        return np.array([member.worker.row], np.int64)

    def _untried(self, rows: Ints, tried: Collection[int]) -> Ints:
        if not tried:
            return rows
        fresh: Ints = rows[[self.placer.table[row].id not in tried for row in rows.tolist()]]
        return fresh if len(fresh) else rows

    def _fitting(self, model: ServedModel, rows: Ints, prompt: Prompt) -> Ints:
        limits = self.placer.table.max_tokens[rows]
        fitting: Ints = rows[limits >= _tokens_needed(prompt)]
        if len(fitting) or not model.outside or not len(rows):
            return fitting
        # An engine may shorten the reply, and refuse only a prompt or a limit that alone is too long.
        # Beyond that our count may be off, so the longest engines are left to give their own answer.
        at_least = max(prompt.num_tokens + 1, prompt.max_output_tokens or 0)
        longest: Ints = rows[limits >= min(at_least, limits.max())]
        return longest

    def _require_fitting(self, model: ServedModel, rows: Ints, prompt: Prompt) -> Ints:
        if len(fitting := self._fitting(model, rows, prompt)) or not len(rows):
            return fitting
        need = f"the request needs {_tokens_needed(prompt)}, {prompt.num_tokens} of them for the prompt"
        raise too_long(int(self.placer.table.max_tokens[rows].max()), need)


def _tokens_needed(prompt: Prompt) -> int:
    return prompt.num_tokens + (prompt.max_output_tokens or 1)


def _decided(answer: _Answer | Refusal) -> _Answer:
    """Return the answer, or raise a refusal as the error that the client gets."""
    if not isinstance(answer, Refusal):
        return answer
    error = unavailable(f"{_REFUSALS[answer.reason]} Try again shortly.", answer.reason)
    if answer.reason == "overloaded":
        error.retry_after_s = _OVERLOADED_RETRY_AFTER_S
    raise error
