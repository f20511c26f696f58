"""Every message on the bus. Readers ignore unknown fields, so new fields need defaults."""

from typing import Annotated, Literal

import msgspec

from kvroute_protocols.blocks import Run
from kvroute_protocols.cards import Size, TextFiles, WorkerCard

# Below 2**53, so that ids survive JSON in any language.
MAX_PROCESS_ID = 2**53 - 1
ProcessId = Annotated[int, msgspec.Meta(ge=0, le=MAX_PROCESS_ID)]
# A message with a number outside its range is refused whole, before any of it is acted on.
Serial = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Interval = Annotated[float, msgspec.Meta(gt=0, le=3600)]
FinishReason = Literal["stop", "length"]


class Message(msgspec.Struct, tag=True, kw_only=True, omit_defaults=True):
    """A message's tag is on the wire. Each is written out, so that renaming a class cannot change it."""


# From a worker to every router.


class Load(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The worker's own count, which includes requests that came by another way."""

    running: Size = 0
    waiting: Size = 0
    active_blocks: Size = 0
    # How many blocks of prompts a hybrid model's tiers can keep for hits, at present. 0 if unknown.
    usable_blocks: Size = 0
    # Running totals of prompt tokens looked up in the cache, and found there.
    queried_tokens: Serial = 0
    hit_tokens: Serial = 0
    preemptions: Serial = 0
    # What fetching one token's KV from a peer has taken lately; 0 if unknown.
    copy_token_s: Seconds = 0.0


class Cordon(msgspec.Struct, frozen=True, order=True, array_like=True):
    """An operator's order to cordon or release a worker. Of two for one worker, the greater holds."""

    time: Seconds
    cordoned: bool


class Heartbeat(Message, tag="Heartbeat", kw_only=True):
    """A worker's card, state and load, sent at every interval and at each change of state."""

    worker: ProcessId
    # Grows with every start of the worker, and `beat` with every heartbeat, so late ones can be told.
    epoch: Serial
    beat: Serial
    interval_s: Interval
    card: WorkerCard
    state: Literal["serving", "draining", "gone"] = "serving"
    load: Load = Load()
    # Engine steps completed. If it stands still while there is work, the engine is stuck. A sidecar counts
    # other signs of work.
    progress: Serial = 0
    # The pool's digest after event batch `seq`. A fresh worker is at 0 and 0.
    seq: Serial = 0
    digest: int = 0
    # Routers with requests here; each answers with a RouterHeartbeat.
    routers: list[int] = []
    # It can keep prompts for later ones to name as their beginning, which pays from this length on.
    min_kept_tokens: Size | None = None
    # The latest that a router has asked it to keep.
    cordon: Cordon | None = None
    # Why the events do not describe the whole cache, and what would put that right.
    approximate_reason: str = ""
    approximate_remedy: str = ""
    # The rest is for outside engines. Though approximate, the events beat remembered placements.
    trust_events: bool = False
    # The engine may hold blocks that its events never showed, so routers help it to name them.
    has_gap: bool = False
    # Why the engine is to get requests only if no other can.
    problem: str = ""
    # The problem is only that it does not answer its sidecar, so a good reply refutes it.
    is_silent: bool = False
    # The engine says that it is asleep or paused: it takes requests, and runs none until it is resumed.
    is_paused: bool = False
    # For other sidecars on the same engine: which process speaks, and that it wants one to take over.
    sidecar: int = 0
    is_leaving: bool = False

    @property
    def age(self) -> tuple[int, int]:
        """The order of a worker's heartbeats. Of two, the greater is believed."""
        return self.epoch, self.beat


class DownEngine(msgspec.Struct, frozen=True, kw_only=True):
    """An engine that a sidecar knows of but cannot use, and why."""

    url: str
    pod: str | None = None
    reason: str
    # In Unix seconds.
    since: Seconds


class FailingSource(msgspec.Struct, frozen=True, kw_only=True):
    """An --engine-discovery whose last list stands."""

    source: str
    reason: str
    since: Seconds


class SidecarReport(Message, tag="SidecarReport", kw_only=True):
    """All that is amiss for one process of sidecars. Repeated for as long as anything is."""

    sidecar: int
    namespace: str
    interval_s: Interval
    down: list[DownEngine] = []
    failing_sources: list[FailingSource] = []


class Stored(msgspec.Struct, tag=0, array_like=True, frozen=True, gc=False):
    """A run of blocks has entered a worker's cache."""

    run: Run


class Removed(msgspec.Struct, tag=1, array_like=True, frozen=True, gc=False):
    """A run of blocks has left a worker's cache."""

    run: Run


class Cleared(msgspec.Struct, tag=2, array_like=True, frozen=True, gc=False):
    """A worker's cache has been emptied."""


BlockEvent = Stored | Removed | Cleared


class EventBatch(Message, tag="EventBatch", kw_only=True):
    """Changes to the set of distinct (tier, block) pairs, in order. `seq` counts batches from 1."""

    worker: ProcessId
    epoch: Serial
    seq: Serial
    events: list[BlockEvent]


# From a router to one worker.


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a reply's tokens are chosen, and when it ends."""

    temperature: float = 1.0
    top_p: float = 1.0
    # 0 keeps every token.
    top_k: int = 0
    min_p: float = 0.0
    # These two look at the output only; `repetition_penalty` also at the prompt.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    # Both limits count the whole output, including what earlier attempts made. Without `max_tokens` the
    # reply runs to its end token, or until the context or the pool is full.
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    # How many alternatives to report beside each sampled token's log probability; None reports nothing.
    logprobs: int | None = None
    # Also report them for the prompt's tokens, which rules out a cache hit.
    prompt_logprobs: bool = False
    # The output must match this JSON schema, or this grammar in llguidance's Lark dialect.
    json_schema: str | None = None
    grammar: str | None = None


class Pull(msgspec.Struct, frozen=True, kw_only=True):
    """Where to fetch the prompt's leading blocks before computing the rest."""

    address: str
    ticket: bytes
    # Fail the attempt, instead of computing the prefill, if the transfer does.
    required: bool = False


class SamePrompt(msgspec.Struct, frozen=True, kw_only=True):
    """The prompt of another attempt of this router. If the worker no longer has it, it answers "lost"."""

    attempt: int
    num_tokens: Size


class Generate(Message, tag="Generate", kw_only=True):
    """Run one attempt at a request, and send its tokens to the router in frames."""

    router: ProcessId
    # Names this attempt in all later messages. A router counts upwards and never uses a number twice.
    attempt: int
    # An attempt sent to an earlier life of the worker is not run.
    epoch: Serial
    request_id: str
    prompt: bytes
    # What earlier attempts generated; the stream resumes after it.
    output: bytes = b""
    sampling: Sampling = Sampling()
    salt: str = ""
    # Lower goes first.
    priority: int = 0
    pull: Pull | None = None
    # In place of `prompt`, which is then empty.
    same_prompt: SamePrompt | None = None
    # A later request may name this one's prompt as its beginning.
    keeps_prompt: bool = False
    # `prompt` goes on from the first `num_tokens` of this one, which the worker then forgets.
    prompt_beginning: SamePrompt | None = None


class Cancel(Message, tag="Cancel", kw_only=True):
    """Tells a worker to stop an attempt."""

    router: ProcessId
    attempt: int


class RouterHeartbeat(Message, tag="Roll", kw_only=True):
    """A router's heartbeat to a worker, listing its live attempts there.

    The worker cancels the router's other attempts below `next_attempt`, reports listed ones that it does
    not have as "lost", and cancels them all if neither this nor a Generate comes for `timeout_s`.
    """

    router: ProcessId
    attempts: list[int]
    next_attempt: int
    timeout_s: Annotated[float, msgspec.Meta(gt=0)]


class SnapshotRequest(Message, tag="SnapshotRequest", kw_only=True):
    """Asks a worker for all the blocks that it holds."""

    router: ProcessId
    nonce: int


class FilesRequest(Message, tag="FilesRequest", kw_only=True):
    """Asks a worker for the files that a router needs to tokenize its model's prompts."""

    router: ProcessId


class Pin(Message, tag="Pin", kw_only=True):
    """Shield a prompt's cached blocks from eviction."""

    ids: bytes
    ttl_s: float


class Grant(Message, tag="Grant", kw_only=True):
    """Let the one peer that shows `ticket` fetch these leading blocks of a prompt. No ids revokes it."""

    ticket: bytes
    ids: bytes
    ttl_s: float


class KeepCordon(Message, tag="KeepCordon", kw_only=True):
    """Repeat this order in every heartbeat, so that it outlives the routers that know of it."""

    cordon: Cordon


class EngineInquiry(Message, tag="EngineInquiry", kw_only=True):
    """A router's answer to a sidecar's heartbeat, while the sidecar drains or its engine seems stuck."""

    has_requests: bool = False
    # Try whether the engine still takes steps, and count that as progress.
    wants_probe: bool = False


class PromptSent(Message, tag="PromptSent", kw_only=True):
    """To a sidecar with a gap, whose engine is about to get this prompt and cannot report a hit."""

    prompt: bytes
    salt: str = ""


# From a worker to one router.


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token's log probability, and those of the likeliest tokens in its place."""

    logprob: float
    # (token, log probability), likeliest first.
    top: list[tuple[TokenId, float]] = []


class Failure(msgspec.Struct, frozen=True):
    """Why an attempt ended early. Only "invalid" is the request's fault; only "engine" the worker's.

    "lost" is a message that went missing. "gone" is never sent: it is a router's word for a silent worker.
    """

    kind: Literal["invalid", "busy", "draining", "lost", "gone", "transfer", "engine"]
    message: str


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step has added to one attempt."""

    attempt: int
    # How many output tokens, counted over all attempts, come before these.
    offset: Size
    # An end token is included, and comes with the finish reason "stop".
    tokens: list[TokenId]
    finish: FinishReason | None = None
    # On the attempt's first tokens only.
    cached_tokens: Size | None = None
    logprobs: list[TokenLogprobs] | None = None
    # For every prompt token but the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    failure: Failure | None = None


class Frame(Message, tag="Frame", kw_only=True):
    """One engine step's output for one router. `seq` is the last event batch published before it."""

    worker: ProcessId
    seq: Serial
    outputs: list[Output]


class Snapshot(Message, tag="Snapshot", kw_only=True):
    """Everything in the pool after event batch `seq`, read from the pool itself."""

    worker: ProcessId
    epoch: Serial
    nonce: int
    seq: Serial
    runs: list[Run]


class Files(Message, tag="Files", kw_only=True):
    """A worker's answer to a `FilesRequest`."""

    files: TextFiles


ToWorker = (
    Generate
    | Cancel
    | RouterHeartbeat
    | SnapshotRequest
    | FilesRequest
    | Pin
    | Grant
    | KeepCordon
    | EngineInquiry
    | PromptSent
)
