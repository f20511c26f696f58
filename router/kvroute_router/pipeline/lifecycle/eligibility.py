"""The workers that one request may be placed on, and how free it is to be split between two."""

from collections.abc import Collection

import msgspec
import numpy as np

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Prompt, SplitOptions, weights_key
from kvroute_router.core.load.workers import WorkerTable
from kvroute_router.errors import RequestError, too_long
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.settings.router import RouterSettings


class PastAttempts(msgspec.Struct):
    """What a request's failed attempts mean for the choice of its next worker."""

    # The ids of the workers that are chosen again only if no other is left.
    tried: set[int] = set()
    # The card of the worker that began the reply. Only workers with the same weights may go on with it.
    began_on: WorkerCard | None = None


class Eligibility:
    """Narrows a model's workers down for a request. The placer chooses among the rest."""

    def __init__(self, settings: RouterSettings, table: WorkerTable) -> None:
        self._is_enforced, self._min_tokens = settings.enforce_disagg, settings.min_remote_prefill_tokens
        self._table = table

    def rows(self, model: ServedModel, request: TokenRequest, past: PastAttempts | None = None) -> Ints:
        """Return the workers that may write the reply. Naming one that is not there raises RequestError."""
        eligible, like = model.eligible, past.began_on if past else None
        if request.worker_id is not None:
            rows = _named(model, request.worker_id, "backend_instance_id")
            # It may have restarted with other weights.
            key = weights_key(self._table[rows.item()].card, model.name)
            return rows if like is None or key == weights_key(like, model.name) else rows[:0]
        if not eligible.has_roles:
            return eligible.rows(like) if like else eligible.decode_rows
        has_no_help = self._obstacle(model, request) or not len(self._usable_prefill_rows(model))
        unaided = request.runs_model and bool(has_no_help)
        rows = eligible.rows(like, unaided=unaided, spares=not self._is_enforced)
        if past is not None and not self._is_enforced and not len(self.untried(rows, past.tried)):
            return spares if len(spares := self.untried(eligible.spare_rows(like), past.tried)) else rows
        return rows

    def split_options(
        self, model: ServedModel, request: TokenRequest, past: PastAttempts | None = None
    ) -> SplitOptions | None:
        """Return how the request may be split, or raise RequestError if it can be served in no way."""
        named = request.prefill_worker_id
        if not request.runs_model or not (model.eligible.has_roles or self._is_enforced or named is not None):
            return None
        obstacle = self._obstacle(model, request)
        decoder = None if request.worker_id is None else model.members.get(request.worker_id)
        if obstacle and (decoder.card.cannot_prefill if decoder else model.eligible.all_need_a_partner):
            message = f"This model's engines serve only requests that can be split between two. {obstacle}"
            raise RequestError(400, message, code="unsupported_parameter")
        if named is not None:
            _named(model, named, "prefill_worker_id")
        tried, is_unnamed = past.tried if past else (), request.worker_id is None

        def prefill_rows() -> Ints:
            if named is not None:
                return np.array([each.worker.row for each in [model.members.get(named)] if each], np.int64)
            rows = self._usable_prefill_rows(model)
            if is_unnamed and len(decoders := model.eligible.rows(spares=not self._is_enforced)):
                # While prefill engines stand in for the others, nothing is gained by a split among them.
                rows = rows[:0] if self._table[decoders.item(0)].card.role == "prefill" else rows
            return fresh if len(fresh := self.untried(rows, tried)) else rows

        return SplitOptions(
            prefill_rows=prefill_rows,
            min_tokens=self._min_tokens if named is None else 0,
            is_required=self._is_enforced,
            is_retry=bool(tried),
            obstacle=obstacle,
        )

    def can_do_without_prefill_workers(self, model: ServedModel) -> bool:
        return not self._is_enforced and len(model.eligible.rows(unaided=True)) > 0

    def untried(self, rows: Ints, tried: Collection[int]) -> Ints:
        return rows[[self._table[row].id not in tried for row in rows.tolist()]] if tried else rows

    def fitting(self, model: ServedModel, rows: Ints, prompt: Prompt) -> Ints:
        """Return those of the workers whose context and pool can hold the request."""
        limits = self._table.max_tokens[rows]
        fitting: Ints = rows[limits >= _tokens_needed(prompt)]
        if len(fitting) or not model.outside or not len(rows):
            return fitting
        # An engine may shorten the reply, and refuse only a prompt or a limit that alone is too long.
        # Beyond that our count may be off, so the longest engines are left to give their own answer.
        at_least = max(prompt.num_tokens + 1, prompt.max_output_tokens or 0)
        longest: Ints = rows[limits >= min(at_least, limits.max())]
        return longest

    def require_fitting(self, model: ServedModel, rows: Ints, prompt: Prompt) -> Ints:
        """Return the same as `fitting`, or raise RequestError if the request is too long for them all."""
        if len(fitting := self.fitting(model, rows, prompt)) or not len(rows):
            return fitting
        need = f"the request needs {_tokens_needed(prompt)}, {prompt.num_tokens} of them for the prompt"
        raise too_long(int(self._table.max_tokens[rows].max()), need)

    def _usable_prefill_rows(self, model: ServedModel) -> Ints:
        """Return the prefill workers. One that is unwell is tried only if there is no other way."""
        eligible = model.eligible
        if len(eligible.serving_prefill_rows) or self.can_do_without_prefill_workers(model):
            return eligible.serving_prefill_rows
        return eligible.prefill_rows

    def _obstacle(self, model: ServedModel, request: TokenRequest) -> str:
        if request.sampling.prompt_logprobs:
            return "It asks for the prompt's own scores, which the decode worker does not compute."
        if request.worker_id is not None:
            decoder = model.members.get(request.worker_id)
            if request.worker_id == request.prefill_worker_id or (decoder and decoder.card.role == "prefill"):
                return "It names one worker to serve it whole."
        return request.split_obstacle


def _named(model: ServedModel, worker_id: int, field: str) -> Ints:
    member = model.members.get(worker_id)
    if member is None:
        message = f"No worker with the id {worker_id} serves {model.name!r}. /admin/workers lists them."
        raise RequestError(404, message, param=f"nvext.{field}", code="worker_not_found")
    return np.array([member.worker.row], np.int64)


def _tokens_needed(prompt: Prompt) -> int:
    return prompt.num_tokens + (prompt.max_output_tokens or 1)
