"""What a worker says about itself, so that a router can serve a model it was never told about."""

from hashlib import blake2b
from typing import Annotated, Any, Literal

import msgspec

Role = Literal["agg", "prefill", "decode"]
ToolCallParser = Literal[
    "hermes", "qwen25", "qwen3_json", "granite4", "llama3_json", "llama4_json", "mistral",
    "granite", "granite-20b-fc", "phi4_mini_json", "xlam", "apertus", "qwen3_coder", "qwen3_xml",
    "seed_oss", "glm45", "glm47", "minimax_m2", "pythonic", "llama4_pythonic", "olmo3",
    "functiongemma", "gemma4",
]  # fmt: skip
ReasoningParser = Literal["basic", "deepseek_r1", "qwen3", "mistral", "none"]
# Far above any real value, and low enough that sums and products of them fit the router's 64-bit columns.
Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
BlockSize = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS = 65_536, 2048
USUAL_KV_LEASE_S = 30.0


class TextFiles(msgspec.Struct, frozen=True, kw_only=True):
    """A model's tokenizer and chat templates. Routers fetch them from a worker, once per digest."""

    tokenizer_json: bytes
    tokenizer_config_json: bytes = b"{}"
    # By name; "default" serves plain chat and "tool_use", if present, requests with tools.
    chat_templates: dict[str, str] = {}

    # Entries of tokenizer.json that transformers replaces when it loads the model. Routers work them out
    # from the files above, so they are no part of the digest.
    rebuilt_parts_json: bytes | msgspec.UnsetType = msgspec.UNSET

    def digest(self) -> str:
        written = msgspec.structs.replace(self, rebuilt_parts_json=msgspec.UNSET)
        return blake2b(msgspec.msgpack.encode(written, order="sorted"), digest_size=16).hexdigest()


class ModelCard(msgspec.Struct, frozen=True, kw_only=True):
    """The model that a worker serves."""

    name: str
    context_length: Positive
    # Empty when the tokenizer could not be had, which only an outside engine can live with.
    files_digest: str = ""
    # Token ids from 0 up to this are valid input; 0 when unknown.
    vocab_size: Size = 0
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # Tells one set of weights from another of the same name. Replies and KV blocks stay within one.
    weights: str = ""


class EngineWarning(msgspec.Struct, frozen=True):
    """A setting of an outside engine that its operator should change. Both fields are whole sentences."""

    message: str
    remedy: str


class WorkerCard(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker's model, cache, limits and address. It travels in every heartbeat."""

    model: ModelCard
    engine: str
    namespace: str
    block_size: BlockSize
    num_blocks: Positive
    num_host_blocks: Size = 0
    max_num_seqs: Size | None = None
    max_num_batched_tokens: Size | None = None
    prefix_caching: bool = True
    # The model has sliding-window or state layers, so a hit can end only at a block in Tier.HIT_END.
    is_hybrid: bool = False
    # For a mock of such a model, the blocks that its windows and states take at each of those ends.
    hybrid_blocks: Size = 0
    # Blocks at the end of a match that the engine computes again, as under EAGLE.
    dropped_blocks: Size = 0
    # Up to SHORT_PROMPT_TOKENS, a prompt does not wait there for one of over LONG_PROMPT_TOKENS.
    short_prompts_pass: bool = False
    role: Role = "agg"
    # It can do only one leg of a split request, as SGLang's decode and prefill servers can.
    cannot_prefill: bool = False
    cannot_decode: bool = False
    # The component and endpoint of the worker's dyn:// address.
    component: str = "backend"
    endpoint: str = "generate"
    runtime_data: dict[str, Any] = {}
    # host:port where peers fetch KV blocks; empty if they cannot.
    transfer_address: str = ""
    # Blocks move only between workers that agree on this (engine, dtype, shape). For an outside engine it is
    # the kind of transfer, such as "nixl", and empty if it has none.
    kv_layout: str = ""
    # Where an SGLang prefill server meets decode servers, on the host of its URL.
    bootstrap_port: Size = 0
    # How long a vLLM prefill engine keeps a request's blocks for the decode engine.
    kv_lease_s: Annotated[float, msgspec.Meta(ge=1, le=2**20)] = USUAL_KV_LEASE_S
    # How the torch engine computes: "cuda" or "plain".
    backend: str = ""
    # Set for an outside engine, which gets the client's own request over HTTP.
    engine_url: str = ""
    # The Kubernetes Pod behind that URL, if it was discovered there.
    pod: str = ""
    pod_uid: str = ""
    # Its position among the ranks behind that URL, which is how a request chooses it.
    data_parallel_rank: Size | None = None
    # Further served names (LoRA adapters), each with the `adapter` of its root id.
    adapters: dict[str, str] = {}
    # By served name, what an outside engine's own /v1/models says of it, such as `root` and `parent`.
    model_entries: dict[str, dict[str, Any]] = {}
    # For those served names that the engine would misread, the `model` that it must get instead.
    engine_model_names: dict[str, str] = {}
    # False where an outside engine does not say. The card's figure is then only too large to matter.
    knows_context_length: bool = True
    knows_num_blocks: bool = True
    # The release of an outside engine, such as "0.32.0". Empty if it does not say.
    engine_version: str = ""
    # What an outside engine applies to a request that does not set it, by the names in
    # generation_config.json, such as `presence_penalty` and `max_new_tokens`.
    sampling_defaults: dict[str, float] = {}
    # True where a request's seed does not make its reply repeatable, as under SGLang's speculative decoding.
    ignores_seeds: bool = False
    # The routes on which an outside engine is not known to keep caches apart by `cache_salt`.
    unsalted_paths: tuple[str, ...] = ()
    warnings: tuple[EngineWarning, ...] = ()

    @property
    def known_num_blocks(self) -> int | None:
        return self.num_blocks if self.knows_num_blocks else None


def engine_name(url: str, pod: str | None) -> str:
    """Return the name by which logs and messages know an outside engine."""
    return f"{url} (Pod {pod})" if pod else url


def can_transfer(source: WorkerCard, destination: WorkerCard) -> bool:
    """Return whether `destination` can fetch KV blocks from `source` and use them."""
    both_cache = source.prefix_caching and destination.prefix_caching
    # A transfer carries no windows or states.
    both_cache &= not (source.is_hybrid or destination.is_hybrid)
    return bool(source.transfer_address) and both_cache and _block_kind(source) == _block_kind(destination)


def split_group(card: WorkerCard) -> tuple[object, ...] | None:
    """Return what a prefill and a decode worker must share to split a request, or None if this one cannot."""
    if card.engine_url:
        # An outside engine moves all that a request has, with or without a prefix cache.
        return _block_kind(card) if card.kv_layout else None
    # Our own workers move cached blocks, and no windows or states.
    if not card.prefix_caching or card.is_hybrid or (card.role == "prefill" and not card.transfer_address):
        return None
    return _block_kind(card)


def _block_kind(card: WorkerCard) -> tuple[object, ...]:
    model = card.model
    return model.name, model.weights, card.engine, card.engine_version, card.kv_layout, card.block_size
