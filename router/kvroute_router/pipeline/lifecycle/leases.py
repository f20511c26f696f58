"""Getting a worker for a request. A lease is the one owner of its booking."""

import asyncio
from collections.abc import Collection
from concurrent.futures import Executor
from time import perf_counter
from typing import TypeVar

from msgspec.structs import replace

from kvroute_router.core.admission.line import Placed, Waiter
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision, Refusal
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.replicas import Replicas
from kvroute_router.pipeline.lifecycle.carrier import Carrier
from kvroute_router.pipeline.lifecycle.eligibility import Eligibility, PastAttempts
from kvroute_router.pipeline.lifecycle.hashing import hash_prompt
from kvroute_router.pipeline.lifecycle.queue_runner import QueueRunner, parked
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.pipeline.request.turnstile import Turnstile
from kvroute_router.settings.router import RouterSettings

# Between an interrupted request's tries, while there is no worker or none has room.
_RETRY_S = 0.1
# A suspension of the queue is renewed at each of those tries, so it need only outlast the next.
_SUSPENSION_S = 0.3
_OVERLOADED_RETRY_AFTER_S = 5
_Answer = TypeVar("_Answer")

_REFUSALS = {
    "no_workers": "No worker is ready for this request.",
    "no_prefill_workers": "This request needs a prefill worker, and none is ready for it.",
    "busy": "Every worker is over a busy threshold.",
    "queue_full": "The router's queue is full.",
    "queue_timeout": "No worker had room within the queue's time limit.",
    "overloaded": "Requests are arriving faster than the workers can serve them.",
    "shutting_down": "The router is shutting down.",
}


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
        split, leg = self.decision.split, self.booking.prefill_leg
        # The lease on the worker that prefills for this one.
        self.prefill = Lease(leases, Placed(split.prefill, leg)) if split and split.prefill and leg else None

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
        if self.prefill is not None:
            self.prefill.release()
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
        self.eligibility = Eligibility(settings, placer.table)
        self.placer = placer
        self.membership = membership
        self.replicas = replicas
        self.num_open = 0
        self.queues = QueueRunner(catalog)
        self._executor = executor
        self.moves = Turnstile(per_turn=1)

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
        eligibility, now = self.eligibility, asyncio.get_running_loop().time()
        rows = eligibility.require_fitting(model, eligibility.rows(model, request), prompt)
        prompt.split = eligibility.split_options(model, request)
        if len(rows := model.queue.workers_for_now(prompt, rows, model.thresholds, now)):
            return self.take(_decided(self.placer.choose(prompt, rows, now, model.thresholds)))
        return None

    async def _wait_in_queue(
        self, model: ServedModel, trace: RequestTrace, prompt: Prompt, carrier: Carrier
    ) -> Lease:
        """Wait in the model's queue for a lease. A request that is cancelled leaves nothing booked."""
        request, queue, loop = trace.request, model.queue, asyncio.get_running_loop()
        answer: asyncio.Future[Lease | Refusal] = loop.create_future()

        def deliver(result: Placed | Refusal) -> None:
            if not answer.cancelled():
                answer.set_result(result if isinstance(result, Refusal) else Lease(self, result))
            elif isinstance(result, Placed):
                self.placer.ledger.release(result.booking, loop.time())

        waiter = Waiter(
            prompt=prompt,
            rows=lambda: self.eligibility.fitting(model, self.eligibility.rows(model, request), prompt),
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
        if request.worker_id is None and self.placer.settings.router_mode == "direct":
            message = "This router is in direct mode: name a worker in nvext.backend_instance_id."
            raise RequestError(400, message, param="nvext.backend_instance_id", code="worker_required")
        eligibility, now = self.eligibility, asyncio.get_running_loop().time()
        rows = eligibility.require_fitting(model, eligibility.rows(model, request, past), prompt)
        if (split := eligibility.split_options(model, request, past)) or prompt.split:
            prompt = replace(prompt, split=split)
        if past is not None:
            # Workers often fail together, and a move to one that is about to time out would be wasted. An
            # outside engine is heard through its sidecar, and may well outlive that.
            heard = rows[self.membership.is_heard(rows, now)]
            rows = heard if len(heard) or not model.outside else rows
            fresh = eligibility.untried(rows, past.tried)
            decision = self.placer.choose(prompt, fresh if len(fresh) else rows, now)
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
        legs = (decision, decision.split and decision.split.prefill)
        return None if any(leg and leg.worker.id in past.tried for leg in legs) else decision

    def take(self, decision: Decision) -> Lease:
        return Lease(self, Placed(decision, self.placer.book(decision, asyncio.get_running_loop().time())))


def _decided(answer: _Answer | Refusal) -> _Answer:
    """Return the answer, or raise a refusal as the error that the client gets."""
    if not isinstance(answer, Refusal):
        return answer
    error = unavailable(f"{_REFUSALS[answer.reason]} Try again shortly.", answer.reason)
    if answer.reason == "overloaded":
        error.retry_after_s = _OVERLOADED_RETRY_AFTER_S
    raise error
