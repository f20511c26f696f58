"""Turns what an engine has said of itself, and the user's overrides, into its ranks' cards. No I/O."""

from collections.abc import Callable

from msgspec.structs import replace

from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.engines.facts import Facts, ListedModel, ServerOptions
from kvroute_protocols.engines.probe import Probe
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.mirror import block_size_for
from kvroute_worker.sidecar.tokenizers import ModelFiles

# For an engine that states neither. They are too large to keep any request from it, and are never shown.
UNKNOWN_CONTEXT_TOKENS = UNKNOWN_POOL_TOKENS = 2**20


class Description:
    """The latest that is known of one engine. Its sidecar fills in the public attributes."""

    def __init__(self, settings: WorkerSettings, probe: Probe) -> None:
        self.facts = Facts(ranks={})
        self.models: list[ListedModel] = []
        self.options: ServerOptions | None = None
        self.files: ModelFiles | None = None
        self._settings = settings
        self._probe = probe

    @property
    def base_model(self) -> ListedModel:
        return next(model for model in self.models if not model.parent)

    def page_size(self, rank: int) -> int:
        return self._settings.block_size or self.facts.ranks[rank].page_size or self._probe.usual_page_size

    def with_facts(self, card: WorkerCard, rank: int) -> WorkerCard:
        """Return the card with all that stays the same for as long as the rank lives."""
        settings, facts, own, base = self._settings, self.facts, self.facts.ranks[rank], self.base_model
        pool_tokens = (settings.num_gpu_blocks or 0) * self.page_size(rank) or own.pool_tokens
        context_length = settings.context_length or base.max_model_len or facts.context_length
        block_size = block_size_for(self.page_size(rank))
        return replace(
            card,
            model=ModelCard(name=base.id, context_length=max(1, context_length or UNKNOWN_CONTEXT_TOKENS)),
            knows_context_length=bool(context_length),
            block_size=block_size,
            num_blocks=max(1, (pool_tokens or UNKNOWN_POOL_TOKENS) // block_size),
            knows_num_blocks=bool(pool_tokens),
            max_num_seqs=settings.max_num_seqs or facts.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens or facts.max_num_batched_tokens,
            prefix_caching=own.prefix_caching,
            # `rank` counts over all servers of a data-parallel group, and a request only within its own.
            data_parallel_rank=list(facts.ranks).index(rank) if len(facts.ranks) > 1 else None,
            engine_version=facts.version,
            role=facts.role or card.role,
            cannot_prefill=facts.cannot_prefill,
            cannot_decode=facts.cannot_decode,
            kv_layout=facts.kv_layout,
            bootstrap_port=facts.bootstrap_port,
        )

    def with_changes(self, card: WorkerCard, weights: str, adapter_key: Callable[[str], str]) -> WorkerCard:
        """Return the card with the engine's present adapters, tokenizer, weights and options."""
        base, files, options = self.base_model, self.files, self.options or ServerOptions()
        adapters, engine_names = {}, {}
        for model in self.models:
            if model.parent:
                name = self._probe.request_name(base.id, model.id)
                adapters[model.id] = adapters[name] = adapter_key(model.id)
                if name != model.id:
                    engine_names[model.id] = name
            elif model is not base:
                # A further name for the base model is an adapter that changes nothing.
                adapters[model.id] = self._probe.cache_name(model)
        return replace(
            card,
            model=replace(card.model, files_digest=files.digest if files else "", weights=weights),
            adapters=adapters,
            model_entries=self._probe.model_entries,
            engine_model_names=engine_names,
            sampling_defaults=options.sampling_defaults(files.generation_config if files else {}),
            ignores_seeds=options.ignores_seeds,
            unsalted_paths=options.unsalted_paths,
            warnings=options.warnings,
            kv_lease_s=options.kv_lease_s,
        )
