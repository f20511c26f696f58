"""Sample messages, each with its defaults and with every field set. Only the release can import this."""

# The linter sorts imports by whether their modules exist today.
# isort: skip_file

from kvroute_protocols import messages as m
from kvroute_protocols.blocks import Run, Tier
from kvroute_protocols.cards import ModelCard, TextFiles, WorkerCard
from kvroute_router.fleet.replicas import Booked, BookingNews
from kvroute_router.observe.peers import Answer, Cordon, Cordons, PolicySwitch, Question
from kvroute_router.pipeline.forward_memory import ResponseStored

_ID, _IDS, _TOKENS = bytes(range(16)), bytes(range(16, 48)), bytes(range(8))
_RUNS = [Run(b"", _IDS), Run(_ID, _IDS, Tier.HOST)]
_PLAIN_CARD = {"engine": "mock", "namespace": "default", "block_size": 16, "num_blocks": 100}
_FULL_CARD = WorkerCard(
    model=ModelCard(
        name="modèle",
        context_length=4096,
        files_digest="d1",
        vocab_size=259,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
    ),
    **_PLAIN_CARD,
    num_host_blocks=200,
    max_num_seqs=8,
    max_num_batched_tokens=512,
    prefix_caching=False,
    role="prefill",
    component="c",
    endpoint="e",
    runtime_data={"key": [1, "two"]},
    transfer_address="127.0.0.1:7000",
    kv_layout="mock/16",
    engine_url="http://127.0.0.1:8001",
    data_parallel_rank=3,
    adapters={"served": "adapter"},
)
_SAMPLING = m.Sampling(
    temperature=0.5,
    top_p=0.9,
    top_k=40,
    min_p=0.05,
    presence_penalty=0.1,
    frequency_penalty=0.2,
    repetition_penalty=1.1,
    logit_bias={7: -1.5},
    seed=11,
    max_tokens=64,
    min_tokens=2,
    ignore_eos=True,
    logprobs=5,
    prompt_logprobs=True,
    json_schema="{}",
    grammar='start: "a"',
)
_BEAT = {"worker": 2**53 - 1, "epoch": 2, "beat": 3, "interval_s": 0.5}
_GENERATE = {"router": 1, "attempt": 2, "epoch": 3, "request_id": "r", "prompt": _TOKENS}
_FAILURES = ("invalid", "busy", "draining", "lost", "gone", "transfer", "engine")

SAMPLES = [
    m.Heartbeat(**_BEAT, card=WorkerCard(model=ModelCard(name="m", context_length=8), **_PLAIN_CARD)),
    m.Heartbeat(
        **_BEAT,
        card=_FULL_CARD,
        state="draining",
        load=m.Load(running=1, waiting=2, active_blocks=3, queried_tokens=5, hit_tokens=4, preemptions=6),
        progress=7,
        seq=8,
        digest=2**64 - 1,
        routers=[9],
        approximate_reason="reason",
        approximate_remedy="remedy",
    ),
    m.EventBatch(worker=1, epoch=2, seq=3, events=[m.Stored(_RUNS[0]), m.Removed(_RUNS[1]), m.Cleared()]),
    m.Generate(**_GENERATE),
    m.Generate(**_GENERATE, pull=m.Pull(address="127.0.0.1:7000", ticket=b"t")),
    m.Generate(
        **_GENERATE,
        output=_TOKENS[4:],
        sampling=_SAMPLING,
        salt="salt",
        priority=-4,
        pull=m.Pull(address="127.0.0.1:7000", ticket=b"t", required=True),
    ),
    m.Cancel(router=1, attempt=2),
    m.Roll(router=1, attempts=[2, 3], next_attempt=4, timeout_s=2.5),
    m.SnapshotRequest(router=1, nonce=2),
    m.FilesRequest(router=1),
    m.Pin(ids=_IDS, ttl_s=300.0),
    m.Grant(ticket=b"t", ids=_IDS, ttl_s=30.0),
    m.Frame(worker=1, seq=2, outputs=[m.Output(3, 4, [5]), m.Output(6, 7, [8], "length")]),
    m.Frame(
        worker=1,
        seq=2,
        outputs=[
            m.Output(3, 4, [5], "stop", 16, [m.TokenLogprobs(-0.5, [(5, -0.5)])], [m.TokenLogprobs(-2.0)])
        ],
    ),
    m.Frame(worker=1, seq=2, outputs=[m.Output(3, 4, [], failure=m.Failure(k, "why")) for k in _FAILURES]),
    m.Snapshot(worker=1, epoch=2, nonce=3, seq=4, runs=_RUNS),
    m.Files(files=TextFiles(tokenizer_json=b"[1]")),
    m.Files(
        files=TextFiles(tokenizer_json=b"[1]", tokenizer_config_json=b"[2]", chat_templates={"default": "t"})
    ),
    BookingNews(router=1),
    BookingNews(
        router=1,
        booked=[Booked(2, 3, "m", _IDS, 40, 16, True)],
        prefilled=[4],
        released=[5],
        live=[6],
        resend=[7],
    ),
    Question(router=1, number=2, request_id="r"),
    Answer(router=1, number=2, json=b"{}"),
    Cordons(workers={1: Cordon(1.5, True), 2: Cordon(2.5, False)}),
    PolicySwitch(router=1, policy="dynamo"),
    ResponseStored(response_id="resp_1", worker=2, tenant="t"),
]
