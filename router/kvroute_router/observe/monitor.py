"""The one object through which a router is watched."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import msgspec
from prometheus_client import Metric

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Message
from kvroute_router.core.policy.decision import Decision
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.observe.calls import Call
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
from kvroute_router.observe.why import notes, why
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.router import RouterSettings

if TYPE_CHECKING:
    from kvroute_router.observe.spans import Spans

# Version, trace id, parent id and flags. Later versions may add fields; ids of zeros are invalid.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)

# Ended requests are filed this many at a time, which is far quicker than each alone on cold CPU caches.
_FILED_TOGETHER = 32

logger = logging.getLogger(__name__)


class Monitor:
    """The lifecycle's Observer."""

    def __init__(
        self,
        settings: RouterSettings,
        fleet: FleetStatus,
        fleet_metrics: FleetMetrics,
        publish: Callable[[Message], None],
        waiting: Iterable[RequestTrace],
    ) -> None:
        self._settings = settings
        self._router_id = fleet.router_id
        self._fleet_metrics = fleet_metrics
        self._loop = asyncio.get_running_loop()
        self._past = PastBlocks(settings.observe.remembered_blocks)
        self._capture = DecisionCapture(fleet.placer, fleet.membership, fleet.catalog, self._past)
        self.running: dict[RequestTrace, Placement] = {}
        self.waiting = waiting
        self._unfiled: list[tuple[RequestTrace, Placement | None]] = []
        self._records = Records(settings.observe.explained_requests)
        self.departures = Departures(fleet)
        self.metrics = RequestMetrics(settings.observe.metrics_prefix)
        self.remote = RemoteLookup(fleet.router_id, publish, self._find_here)
        self.history = History(0.0)
        # Each is called once for each request, when it has ended.
        self.listeners: list[Callable[[RequestTrace], None]] = [self._keep]
        self._recorder: Recorder | None = None
        endpoint = settings.observe.otlp_endpoint
        self._spans = None if endpoint is None else _load_spans(endpoint)
        fleet.membership.on_join.append(self._on_worker)
        fleet.membership.on_change.append(self._on_worker)

    def start(self, recording: Recording | None, age_s: float) -> None:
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
        assert trace.decision is not None
        try:
            self.running[trace] = self._capture.take(trace.decision, trace.request)
        except Exception:
            logger.exception("The placement of request %r could not be recorded.", trace.request.request_id)

    def on_ended(self, trace: RequestTrace) -> None:
        for listener in self.listeners:
            try:
                listener(trace)
            except Exception:
                logger.exception("An observer failed on request %r.", trace.request.request_id)

    def on_answered(self, call: Call) -> None:
        """Whoever answers or refuses a call tells this, once, so that every count is of the same calls."""
        now = self._loop.time()
        if call.reason and call.request_id:
            self.catch_up()
            if (summary := self._records.of_call(call)) is None:
                self._records.add_refusal(call, now)
            else:
                # An engine's own error is passed on unread, and another choice's ends this one too.
                call.code = call.code or summary.error
                summary.outcome, summary.status, summary.error = "error", call.status, call.reason
        self.metrics.count(call)
        self.history.count(call, now)

    def catch_up(self) -> None:
        """Call before reading `history`, and at each tick, which lets go of ended requests' prompts."""
        unfiled, self._unfiled = self._unfiled, []
        for trace, placement in unfiled:
            try:
                self._file(trace, placement)
            except Exception:
                logger.exception("The end of request %r could not be recorded.", trace.request.request_id)

    def collect_metrics(self) -> list[Metric]:
        self.catch_up()
        return [*self._fleet_metrics.collect(self.running), *self.metrics.collect()]

    async def find(self, request_id: str) -> bytes | None:
        """The explanation as JSON, from whichever router has it."""
        return self._find_here(request_id) or await self.remote.ask(request_id)

    def recent(self, count: int) -> list[Summary]:
        """Newest first."""
        self.catch_up()
        return self._records.recent(count)

    def explain_dry_run(self, request: TokenRequest, decision: Decision) -> Explanation:
        now, model = self._loop.time(), decision.candidates.prompt.model
        placement = self._capture.take(decision, request)
        trace = RequestTrace(request=request, model=model, received_at_s=now, worker_id=placement.worker)
        summary = summarize(trace, placement, time.time() - now, _trace_id(request), dry_run=True)
        return self._explain(summary, placement)

    def _explain(self, summary: Summary, placement: Placement | None) -> Explanation:
        record = explain(summary, placement, self._router_id)
        record.why, record.notes = why(record, self._settings.placement), list(notes(record))
        return record

    def _find_here(self, request_id: str) -> bytes | None:
        self.catch_up()
        # A client may use an id again, and then the latest request has it.
        for trace, placement in reversed((dict.fromkeys(self.waiting) | self.running).items()):
            if trace.request.request_id == request_id:
                epoch_s = time.time() - self._loop.time()
                summary = summarize(trace, placement, epoch_s, _trace_id(trace.request))
                return msgspec.json.encode(self._explain(summary, placement))
        record = self._records.find(request_id)
        return (
            None if record is None else msgspec.json.encode(self._explain(record.summary, record.placement))
        )

    def _on_worker(self, member: Member) -> None:
        member.worker.sync.on_removed = lambda run: self._past.add(run.ids)
        for name in (member.card.model.name, *member.card.adapters):
            self.metrics.add_model(name)

    def _keep(self, trace: RequestTrace) -> None:
        if (decision := trace.decision) is not None and trace.was_prefilled:
            # No event reports the blocks of a worker that dies, is cleared or sends no events.
            hit_blocks = decision.cached_tokens // decision.worker.card.block_size
            self._past.add(decision.candidates.prompt.ids_for(decision.worker)[hit_blocks * ID_BYTES :])
        self._unfiled.append((trace, self.running.pop(trace, None)))
        if len(self._unfiled) >= _FILED_TOGETHER:
            self.catch_up()

    def _file(self, trace: RequestTrace, placement: Placement | None) -> None:
        epoch_s = time.time() - self._loop.time()
        summary = summarize(trace, placement, epoch_s, _trace_id(trace.request))
        self._records.add(Record(summary, placement, trace.request.arrived_at_s))
        self.metrics.observe(trace, summary)
        self.history.add(summary, trace.ended_at_s or 0.0)
        if self._spans is not None:
            summary.trace_id = self._spans.emit(trace, summary, epoch_s) or summary.trace_id
        # Refusals are left to the metrics: they come in floods.
        troubled = bool(trace.migrations) or (trace.outcome == "error" and placement is not None)
        if troubled or self._settings.observe.log_requests:
            _log(summary, logging.WARNING if troubled else logging.INFO, self._settings.observe.log_requests)


def _trace_id(request: TokenRequest) -> str | None:
    match = _TRACEPARENT.fullmatch(request.traceparent) if request.traceparent else None
    return match[1] if match else None


def _log(summary: Summary, level: int, is_asked_for: bool) -> None:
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
