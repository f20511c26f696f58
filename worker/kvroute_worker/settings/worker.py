"""Everything about a worker that a user can set."""

from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from kvroute_protocols.cards import ReasoningParser, Role, ToolCallParser
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.messages import ProcessId
from kvroute_protocols.options import Count, Text, option
from kvroute_worker.settings.torch_engine import TorchSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In place of a hub id, for a mock worker that needs no files and no network.
BUILTIN_MODEL = "builtin"
# 64 MiB of token ids, and minutes of prefill for any engine.
DEFAULT_MAX_WAITING_TOKENS = 2**24
DEFAULT_MAX_NUM_SEQS = 256

_BlockSize = Annotated[int, msgspec.Meta(ge=2, le=65536)]
_PoolSize = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_ContextLength = Annotated[int, msgspec.Meta(ge=2, le=2**32 - 1)]
if TYPE_CHECKING:
    _EngineName = str
else:
    _EngineName = Literal[("torch", "mock", "echo", *ENGINES)]


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of a worker or a sidecar."""

    model: Annotated[
        Text | None,
        option(
            f"A Hugging Face id or a folder; {DEFAULT_MODEL} if not given. The mock engine also takes "
            f"'{BUILTIN_MODEL}', which needs no files. The echo engine uses it only as a name. For "
            "an outside engine it is where the tokenizer comes from, if not where the engine says.",
            flag="MODEL",
        ),
    ] = None
    engine: Annotated[
        _EngineName,
        option(
            "What generates the tokens. These speak for outside engines, which are already running: "
            + ", ".join(f"{engine.name} for {engine.title}" for engine in ENGINES.values())
            + "."
        ),
    ] = "torch"
    engine_url: Annotated[
        tuple[str, ...], option("Address of a server that is already running. Repeatable.")
    ] = ()
    engine_discovery: Annotated[
        tuple[str, ...],
        option(
            "Where to find such servers as they come and go: file:PATH, dns:NAME:PORT or "
            "k8s:NAMESPACE/SERVICE:PORT. Repeatable."
        ),
    ] = ()
    prefill_url: Annotated[
        tuple[str, ...], option("Like --engine-url, for a server that is set apart to prefill. Repeatable.")
    ] = ()
    prefill_discovery: Annotated[
        tuple[str, ...], option("Like --engine-discovery, for such servers. Repeatable.")
    ] = ()
    engine_api_key: Annotated[str, option("Key that those servers ask for.")] | None = None
    engine_events: Annotated[
        tuple[str, ...],
        option(
            "ZeroMQ endpoint of an engine's cache events, if it does not say: one for each --engine-url and "
            "then each --prefill-url, or one like tcp://*:5557 for that port on every engine's host."
        ),
    ] = ()
    engine_replay: Annotated[
        tuple[str, ...], option("Endpoint where an engine repeats its events, given like --engine-events.")
    ] = ()
    chat_template: Annotated[Text | None, option("Jinja file that the outside engines were given.")] = None
    num_workers: Annotated[int, option("Workers in this process, each with its own pool.", ge=1, le=1024)] = 1
    worker_id: Annotated[
        ProcessId | None,
        option("Id of the first worker; the others count up. By default random, or from the engine's URL."),
    ] = None
    model_name: Annotated[
        Text | None,
        option(
            "Name that clients ask for. The model as given, by default. An outside engine that "
            "does not serve it is left out."
        ),
    ] = None
    context_length: Annotated[
        _ContextLength | None,
        option("Most tokens in a prompt and its reply. The model's own limit by default."),
    ] = None
    tool_call_parser: Annotated[
        ToolCallParser | None, option("The format in which the model writes tool calls.")
    ] = None
    reasoning_parser: Annotated[
        ReasoningParser | None, option("The format in which the model writes its reasoning.")
    ] = None

    block_size: Annotated[
        _BlockSize | None,
        option(
            "Tokens in a KV block: by default 64 for the mock engine, what an outside engine says, else 16.",
            flag="--block-size --kv-cache-block-size",
        ),
    ] = None
    num_gpu_blocks: Annotated[
        _PoolSize | None,
        option(
            "Blocks in each device pool: by default what memory allows for torch, what an outside engine "
            "says, else 16384.",
            flag="--num-gpu-blocks --num-gpu-blocks-override",
        ),
    ] = None
    num_host_blocks: Annotated[
        int, option("Blocks of host memory that keep what each device pool evicts.", ge=0, le=2**24)
    ] = 0
    enable_prefix_caching: Annotated[bool, option("Reuse the blocks of earlier requests.")] = True
    max_pinned_share: Annotated[
        float, option("Share of the device pool that clients may pin.", ge=0, le=0.9)
    ] = 0.25

    max_num_seqs: Annotated[
        Count | None,
        option(
            f"Most requests running at once: by default {DEFAULT_MAX_NUM_SEQS}. For an outside engine it "
            "counts each rank, and is by default what the engine says, or is learned."
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        option(
            "Most tokens in one engine step: by default 512 for torch on a CPU, 2048 on a GPU, else 8192."
        ),
    ] = None
    max_waiting: Annotated[
        int, option("Requests beyond --max-num-seqs that may wait; more are refused as busy.", ge=0)
    ] = 1024
    max_waiting_tokens: Annotated[
        int,
        option(
            "Tokens that may wait at each worker, counting a shared prompt once. Beyond it, long requests "
            "are refused as busy.",
            ge=0,
        ),
    ] = DEFAULT_MAX_WAITING_TOKENS
    watermark: Annotated[
        float,
        option("Share of the pool kept free at admission, for running requests to grow into.", ge=0, lt=1),
    ] = 0.01
    enable_chunked_prefill: Annotated[bool, option("Spread a long prompt over several steps.")] = True

    disaggregation_mode: Annotated[
        Role, option("Serve whole requests (agg), only their prefill, or their decoding.")
    ] = "agg"
    advertise_host: Annotated[
        Text | None, option("Address of this machine where peers fetch KV blocks. Loopback if not given.")
    ] = None
    heartbeat_interval_s: Annotated[
        float, option("Seconds between heartbeats.", flag="--heartbeat-interval", ge=0.01, le=60)
    ] = 0.5
    drain_timeout_s: Annotated[
        float,
        option(
            "Seconds that running requests get at shutdown before they move to another worker. The router "
            "of `kvroute serve` takes it too, and waits 600 s if it is not given.",
            flag="--drain-timeout",
            ge=0,
            le=86400,
        ),
    ] = 25.0

    timing: Annotated[
        str, option("Mock engine: how long steps take. One of mock, h200-llama-8b or a file.", min_length=1)
    ] = "mock"
    speedup_ratio: Annotated[
        float, option("Mock engine: divides every sleep; 0 means no sleeping.", ge=0)
    ] = 1.0
    startup_time: (
        Annotated[float, option("Mock engine: seconds before it starts serving.", ge=0, le=86400)] | None
    ) = None
    kv_transfer_bandwidth: Annotated[
        float, option("Mock engine: GB/s from a peer or the host tier; 0 means no delay.", ge=0)
    ] = 64.0
    hybrid_blocks: Annotated[
        int,
        option(
            "Mock engine: act as a model with sliding-window or state layers, which take this many blocks "
            "wherever a hit can end.",
            ge=0,
            le=2**16,
        ),
    ] = 0
    kv_bytes_per_token: (
        Annotated[int, option("Mock engine: KV size for that delay. From the model by default.", ge=0)] | None
    ) = None
    extra_engine_args: Annotated[
        Text | None, option("Mock engine: a JSON file in the format of Dynamo's mocker.")
    ] = None
    echo_delay_ms: Annotated[
        float,
        option(
            "Echo engine: milliseconds for each byte of the reply.",
            variable="KVROUTE_TOKEN_ECHO_DELAY_MS",
            ge=0,
            le=60000,
        ),
    ] = 10.0
    torch: TorchSettings = TorchSettings()
