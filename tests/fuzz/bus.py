"""Bus messages: two routers and three workers serve requests while copies of their messages are damaged."""

import asyncio
from contextlib import suppress

import msgspec

from kvroute_protocols import messages, peer_messages
from kvroute_protocols.bus.parts import Joiner, split
from kvroute_protocols.codec import encode
from kvroute_protocols.subjects import Subjects
from kvroute_router.aliases.conversations import VersionsChosen, VersionsWanted
from kvroute_router.errors import RequestError
from kvroute_router.observe.worker_page import WorkerQuery
from kvroute_router.usage.rates import TokensSpent, WindowCopy, WindowsWanted
from tests.support.fleet import NAMESPACE, Fleet, tokens
from tests.support.images import CHECKOUT
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import run_virtual

SUBJECTS = Subjects(NAMESPACE)
_PART_BYTES = 100
# With these, routers also listen for each other's rates and conversations.
_FILES = {
    "api_keys": str(CHECKOUT / "tests/compatibility/released/keys.toml"),
    "model_aliases": str(CHECKOUT / "deploy/aliases/aliases.toml"),
}


def run(mutator):
    run_virtual(_serve(mutator))


async def _serve(mutator):
    fleet = Fleet(seed=mutator.rng.getrandbits(32))
    try:
        for _ in range(2):
            await fleet.add_router(enable_cache_control=True, min_remote_prefill_tokens=0, **_FILES)
        network = MemoryNetwork()
        for role in ("agg", "agg", "prefill"):
            await fleet.add_mock_workers(num_blocks=16, role=role, network=network, wait=False)
        await fleet.discovered()
        _damage_messages(fleet.bus, mutator)
        for subject, message in _rare_messages(fleet):
            fleet.bus.publish(subject, encode(message))
        for turn in range(2):
            await asyncio.gather(*(_ask(fleet, router, tokens(70, turn)) for router in fleet.routers))
            await fleet.router.indexer.audit()
            await asyncio.sleep(0.5)
        for router in fleet.routers:
            msgspec.json.encode([await router.whole.overview(WorkerQuery()), router.status.workers()])
        fleet.router.monitor.collect_metrics()
        fleet.router.rates.headers("t", 10)
    finally:
        await fleet.close()


async def _ask(fleet, router, prompt):
    # A message that is well formed but untrue may cost a request, or leave it to the client's patience.
    with suppress(RequestError, TimeoutError):
        async with asyncio.timeout(3):
            await fleet.ask(prompt, 3, router=router, pin_ttl_s=1.0)


def _damage_messages(bus, mutator):
    publish, joiner, rng = bus.publish, Joiner(), mutator.rng
    share = rng.choice((0.1, 0.3, 0.6))

    def publish_with_a_damaged_copy(subject, payload):
        if rng.random() < share:
            publish(subject, payload[:1] + mutator.damage(payload[1:], msgspec.msgpack))
        elif rng.random() < share / 10:
            for part in split(payload, _PART_BYTES):
                if (whole := joiner.add(mutator.sometimes(0.3, part))) is not None:
                    publish(subject, whole)
        publish(subject, payload)

    bus.publish = publish_with_a_damaged_copy


def _rare_messages(fleet):
    """Those that this fleet would not send by itself."""
    router, worker = fleet.router, fleet.workers[0]
    down = messages.DownEngine(url="http://engine.invalid", reason="down", since=1.0)
    yield SUBJECTS.sidecars, messages.SidecarReport(sidecar=1, namespace=NAMESPACE, interval_s=1, down=[down])
    yield SUBJECTS.operations, peer_messages.ExplainRequest(router=1, number=1, request_id="request-4")
    yield SUBJECTS.operations, peer_messages.ExplainReply(router=router.id, number=1, json=b"{}")
    yield SUBJECTS.operations, peer_messages.Cordons(workers={worker.id: peer_messages.Cordon(1.0, False)})
    yield SUBJECTS.operations, peer_messages.PolicySwitch(router=1, policy="dynamo")
    yield SUBJECTS.responses, peer_messages.ResponseStored(response_id="r", worker=worker.id, tenant="t")
    yield SUBJECTS.versions, VersionsChosen(router=1, models={1: "m"}, endings={2: b"\x04"})
    yield SUBJECTS.versions, VersionsWanted(router=1)
    yield SUBJECTS.rates, TokensSpent(router=1, tenant="t", limit=10, tokens=25)
    yield SUBJECTS.rates, WindowCopy(to_router=router.id, tenant="t", limit=10, spent=[(30.0, 8), (0.0, 40)])
    yield SUBJECTS.rates, WindowsWanted(router=1)
    yield SUBJECTS.worker(worker.id), messages.FilesRequest(router=router.id)
    # A sidecar's heartbeats, with every figure that is otherwise left out.
    card = msgspec.structs.replace(worker.card, adapters={"a": "a"}, num_host_blocks=1, max_num_seqs=1)
    model = msgspec.structs.replace(card.model, name="outside", files_digest="")
    card = msgspec.structs.replace(card, model=model, engine="openai", engine_url="http://engine.invalid")
    load = messages.Load(
        running=1, waiting=1, active_blocks=1, queried_tokens=2, hit_tokens=1, copy_token_s=1
    )
    for beat in range(1, 5):
        fields = {"card": card, "load": load, "progress": beat, "seq": 1, "digest": 1, "routers": [router.id]}
        yield SUBJECTS.heartbeats, messages.Heartbeat(worker=99, epoch=1, beat=beat, interval_s=1, **fields)
