"""Collects everything that a router shows about its requests: metrics, explanations, spans and logs."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from prometheus_client import Metric

from kvroute_protocols.blocks import ID_BYTES, Run
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Message
from kvroute_router.core.policy.decision import Decision
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.observe.calls import Call
from kvroute_router.observe.counts import count_call, count_request
from kvroute_router.observe.departures import Departures
from kvroute_router.observe.explanation import Explanation, Summary, explain, summarize
from kvroute_router.observe.fleet_metrics import FleetMetrics
from kvroute_router.observe.history import History
from kvroute_router.observe.metrics import RequestMetrics
from kvroute_router.observe.past_blocks import PastBlocks
from kvroute_router.observe.placement import DecisionCapture, Placement
from kvroute_router.observe.recorder import Recorder, Recording
from kvroute_router.observe.records import Record, Records
from kvroute_router.observe.remote_lookup import RemoteLookup
from kvroute_router.observe.shortfall import shortfall_of
from kvroute_router.observe.waste.finder import WasteFinder, is_worth_remembering
from kvroute_router.observe.why import notes, why
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.router import RouterSettings
from kvroute_router.text.model import TextModel

if TYPE_CHECKING:
    from kvroute_router.observe.spans import Spans

# Ended requests are recorded this many at a time, which is far quicker than each alone on cold CPU caches.
_BATCH_SIZE = 32

logger = logging.getLogger(__name__)


class Monitor:
    """Is told of each placement, ended request and answered call. It is the lifecycle's `Observer`."""

    def __init__(
        self,
        settings: RouterSettings,
        fleet: FleetStatus,
        fleet_metrics: FleetMetrics,
        publish: Callable[[Message], None],
        waiting: Iterable[RequestTrace],
        waste: WasteFinder,
    ) -> None:
        self._settings = settings
        self._router_id = fleet.router_id
        self._fleet_metrics, self._catalog, self.waste = fleet_metrics, fleet.catalog, waste
        self._loop = asyncio.get_running_loop()
        self._past = PastBlocks(settings.observe.remembered_blocks)
        self._capture = DecisionCapture(fleet.placer, fleet.membership, fleet.catalog, self._past)
        self.running: dict[RequestTrace, Placement | None] = {}
        self._uncaptured: list[RequestTrace] = []
        self.waiting = waiting
        self._unrecorded: list[tuple[RequestTrace, Placement | None]] = []
        self.records = Records(settings.observe.explained_requests)
        self.departures = Departures(fleet)
        self.metrics = RequestMetrics(settings.observe.metrics_prefix)
        self.remote = RemoteLookup(fleet.router_id, publish, self._find_locally)
        self.history = History(0.0)
        # Each is called once for each request, when it has ended.
        self.listeners: list[Callable[[RequestTrace], None]] = [self._queue_ended]
        self._recorder: Recorder | None = None
        endpoint = settings.observe.otlp_endpoint
        self._spans = None if endpoint is None else _load_spans(endpoint)
        fleet.membership.on_join.append(self._on_worker)
        fleet.membership.on_change.append(self._on_worker)

    def start(self, recording: Recording | None, age_s: float) -> None:
        """Begin the history, and the recording if one is wanted. The router is `age_s` seconds old."""
        settings, now = self._settings, self._loop.time()
        self.history = History(now - age_s)
        if settings.record is not None:
            size, max_bytes = settings.record_block_size, int(settings.record_max_mb * 2**20)
            self._recorder = Recorder(
                recording or settings.record,
                block_size=size,
                max_bytes=max_bytes,
                now_s=now,
                shared_key=settings.record_key,
            )
            self.listeners.append(self._recorder)

    async def close(self) -> None:
        self.catch_up()
        spans, self._spans = self._spans, None
        if spans is not None:
            await spans.close()
        if self._recorder is not None:
            await asyncio.to_thread(self._recorder.close)

    def on_placed(self, trace: RequestTrace) -> None:
        self.running[trace] = None
        if not self._uncaptured:
            # The request is sent in the loop's next pass. Its explanation waits for the pass after that.
            self._loop.call_soon(self._loop.call_soon, self._capture_placements)
        self._uncaptured.append(trace)

    def on_ended(self, trace: RequestTrace) -> None:
        for listener in self.listeners:
            try:
                listener(trace)
            except Exception:
                logger.exception("An observer failed on request %r.", trace.request.request_id)

    def on_answered(self, call: Call) -> None:
        """Count a call. Whoever answers or refuses one must report it here, exactly once."""
        now = self._loop.time()
        if call.reason and call.request_id:
            self.catch_up()
            if (summary := self.records.of_call(call)) is None:
                self.records.add_refusal(call, now)
            else:
                # An engine's own error is passed on unread, and another choice's ends this one too.
                call.code = call.code or summary.error
                summary.outcome, summary.status, summary.error = "error", call.status, call.reason
        self.records.note_reply(call)
        increments = count_call(call)
        self.metrics.add_call(call, increments)
        self.history.add_call(call, increments, now)

    def catch_up(self) -> None:
        """Record the requests that have ended, which frees their prompts. Call it before any reading."""
        self._capture_placements()
        unrecorded, self._unrecorded = self._unrecorded, []
        for trace, placement in unrecorded:
            try:
                self._record(trace, placement)
            except Exception:
                logger.exception("The end of request %r could not be recorded.", trace.request.request_id)

    def collect_metrics(self) -> list[Metric]:
        self.catch_up()
        return [*self._fleet_metrics.collect(self.running, self.waiting), *self.metrics.collect()]

    async def find(self, request_id: str) -> bytes | None:
        """Return a request's explanation as JSON, from this router or whichever other has it."""
        return self._find_locally(request_id) or await self.remote.ask(request_id)

    def recent(self, count: int) -> list[Summary]:
        """Return the requests that ended last, newest first."""
        self.catch_up()
        return self.records.recent(count)

    def explain_dry_run(self, request: TokenRequest, decision: Decision) -> Explanation:
        """Explain where a request would go, without recording anything."""
        now, model = self._loop.time(), decision.candidates.prompt.model
        placement = self._capture.take(decision, request)
        trace = RequestTrace(request=request, model=model, received_at_s=now, worker_id=placement.worker)
        trace.split = decision.split
        summary = summarize(trace, placement, time.time() - now, self._text_of(trace), dry_run=True)
        return self._explain(summary, placement)

    def _explain(self, summary: Summary, placement: Placement | None) -> Explanation:
        record = explain(summary, placement, self._router_id)
        record.why, record.notes = why(record, self._settings.placement), list(notes(record))
        return record

    def _find_locally(self, request_id: str) -> bytes | None:
        """Return the explanation of a request that this process has open or remembers, as JSON."""
        self.catch_up()
        # A client may use an id again, and then the latest request has it.
        for trace, placement in reversed((dict.fromkeys(self.waiting) | self.running).items()):
            if trace.request.request_id == request_id:
                summary = summarize(trace, placement, time.time() - self._loop.time(), self._text_of(trace))
                return msgspec.json.encode(self._explain(summary, placement))
        record = self.records.find(request_id)
        return (
            None if record is None else msgspec.json.encode(self._explain(record.summary, record.placement))
        )

    def _text_of(self, trace: RequestTrace) -> TextModel | None:
        model = self._catalog.find(trace.model)
        return model.text if model else None

    def _on_worker(self, member: Member) -> None:
        member.worker.sync.on_removed = partial(self._on_removed, member)
        for name in (member.card.model.name, *member.card.adapters):
            self.metrics.add_model(name)

    def _on_removed(self, member: Member, run: Run) -> None:
        self._past.add(run.ids)
        self.metrics.add_removed_blocks(member.card.model.name, len(run.ids) // ID_BYTES)

    def _capture_placements(self) -> None:
        """Note the state of the fleet that explains each recent placement, before that state changes."""
        while self._uncaptured:
            trace = self._uncaptured.pop()
            assert trace.decision is not None
            try:
                self.running[trace] = self._capture.take(trace.decision, trace.request)
            except Exception:
                logger.exception("The placement of %r could not be recorded.", trace.request.request_id)

    def _queue_ended(self, trace: RequestTrace) -> None:
        """Remember the blocks that an ended request stored, and queue the request to be recorded."""
        self._capture_placements()
        if (decision := trace.decision) is not None and trace.was_prefilled:
            # No event reports the blocks of a worker that dies, is cleared or sends no events.
            hit_blocks = decision.cached_tokens // decision.worker.card.block_size
            self._past.add(decision.candidates.prompt.ids_for(decision.worker)[hit_blocks * ID_BYTES :])
        self._unrecorded.append((trace, placement := self.running.pop(trace, None)))
        if len(self._unrecorded) >= _BATCH_SIZE:
            self.catch_up()
        elif placement and self.waste.has_peers and is_worth_remembering(placement.new_tokens):
            # The conversation's next turn may go to another router, which should know this one by then.
            self._loop.call_soon(self.catch_up)

    def _record(self, trace: RequestTrace, placement: Placement | None) -> None:
        """Turn an ended request into its record, metrics, spans and log line."""
        epoch_s = time.time() - self._loop.time()
        summary = summarize(trace, placement, epoch_s, text := self._text_of(trace))
        summary.shortfall = shortfall_of(summary, self._settings.placement)
        self.records.add(Record(summary, placement, trace.request.arrived_at_s))
        increments = count_request(summary)
        self.metrics.add_request(trace, summary, increments)
        self.history.add_request(summary, increments, trace.ended_at_s or 0.0)
        if placement is not None and summary.misses is not None:
            self.waste.add(trace, placement, summary, text)
        if self._spans is not None:
            summary.trace_id = self._spans.emit(trace, summary, epoch_s) or summary.trace_id
        # Refusals are left to the metrics: they come in floods.
        troubled = bool(trace.migrations) or (trace.outcome == "error" and placement is not None)
        if troubled or self._settings.observe.log_requests:
            _log(summary, logging.WARNING if troubled else logging.INFO, self._settings.observe.log_requests)


def _log(summary: Summary, level: int, is_asked_for: bool) -> None:
    """Log a request's summary. Lines that `--log-requests` asks for are exempt from the rate limit."""
    if logger.isEnabledFor(level):
        fields = msgspec.to_builtins(summary)
        fields["request_id"] = fields.pop("id")
        del fields["time"]
        logger.log(
            level,
            "Request %s ended %s on worker %s: %d prompt tokens, %s cached, %d generated, %d moves.",
            summary.id,
            summary.error or summary.outcome,
            summary.worker,
            summary.prompt_tokens,
            summary.cached_tokens,
            summary.output_tokens,
            len(summary.migrations),
            extra=fields | {"is_asked_for": is_asked_for},
        )


def _load_spans(endpoint: str) -> "Spans":
    try:
        from kvroute_router.observe.spans import Spans
    except ImportError as error:
        raise UserError(
            f"--otlp-endpoint needs {error.name}. Run pip install '.[otel]' in a clone of kvroute."
        ) from None
    return Spans(endpoint)
