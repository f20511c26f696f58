"""Real nats-server, router and torch worker processes and the official client, against `generate`."""

import asyncio
import json
import signal
import threading

import anthropic
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.clients import openai_client
from tests.support.fleet import read_all, tokens
from tests.support.nats_server import NatsServer
from tests.support.processes import Deployment, stream_text
from tests.support.tiny_models import (
    SLIDING_WINDOW,
    SMOLLM2,
    load_reference,
    make_tiny_model,
    reference_tokens,
)
from tests.support.waiting import eventually

BLOCK, POOL_BLOCKS, STEP_TOKENS = 16, 16, 48
WORKER_FLAGS = (
    f"--dtype float32 --num-gpu-blocks {POOL_BLOCKS} --max-num-batched-tokens {STEP_TOKENS}".split()
)
TOPICS = ["a lighthouse", "a fox", "an old clock", "the moon"]

pytestmark = pytest.mark.timeout(600)


class Reference:
    def __init__(self, model):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(model), load_reference(model)

    def reply(self, messages, max_tokens):
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        output = reference_tokens(self.model, prompt, max_tokens)
        return self.tokenizer.decode(output, skip_special_tokens=True)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    nats = NatsServer(folder).start()
    try:
        with Deployment(folder, nats.url) as deployment:
            router = deployment.router()
            workers = {n: deployment.worker(SMOLLM2, "--worker-id", n, *WORKER_FLAGS) for n in (1, 2)}
            yield deployment, router, workers
    finally:
        nats.kill()


@pytest.fixture(scope="module")
def smol():
    return Reference(SMOLLM2)


class Chat:
    def __init__(self, deployment, router, workers):
        self.deployment, self.router, self.workers = deployment, router, workers

    async def equals(self, reference, messages, max_tokens=12, model=SMOLLM2, worker=None):
        """The cached tokens and the worker of a reply that has proved equal to the reference's."""
        extra = {"nvext": {"backend_instance_id": worker}} if worker else {}
        reply, worker = await self.deployment.ask(
            self.router,
            model=model,
            messages=messages,
            temperature=0,
            max_tokens=max_tokens,
            extra_body=extra,
        )
        assert reply.choices[0].message.content == await asyncio.to_thread(
            reference.reply, messages, max_tokens
        )
        return reply, worker

    async def preemptions(self):
        return sum(worker["preemptions"] for worker in await self.deployment.workers(self.router))


@pytest.fixture
async def chat(running):
    deployment, router, _ = running
    await deployment.ready(router, 2, SMOLLM2)
    deployment.predictions.clear()
    yield Chat(*running)
    await deployment.check(router)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


async def test_one_conversation_has_the_same_text_on_chat_messages_and_responses(chat, smol):
    turns = [*user("Name a river."), {"role": "assistant", "content": "The Nile."}, *user("And another?")]
    expected = (await chat.equals(smol, [{"role": "system", "content": "Be brief."}, *turns], 8))[0]
    options = {"model": SMOLLM2, "extra_body": {"temperature": 0}}
    async with anthropic.AsyncAnthropic(base_url=chat.router.url, api_key="none") as client:
        message = await client.messages.create(system="Be brief.", messages=turns, max_tokens=8, **options)
    async with openai_client(chat.router.url) as client:
        response = await client.responses.create(
            instructions="Be brief.", input=turns, max_output_tokens=8, **options
        )
    assert message.content[0].text == response.output_text == expected.choices[0].message.content


async def test_cold_cached_and_follow_up_replies_equal_generate(chat, smol):
    messages = user("Name three rivers in Europe.")
    cold, home = await chat.equals(smol, messages, 30)
    warm, worker = await chat.equals(smol, messages, 30)
    assert (cached(cold), cached(warm), worker) == (0, (cold.usage.prompt_tokens - 1) // BLOCK * BLOCK, home)
    answer = {"role": "assistant", "content": cold.choices[0].message.content}
    follow_up, worker = await chat.equals(smol, [*messages, answer, *user("And one in Africa?")])
    assert worker == home and cached(follow_up) > cold.usage.prompt_tokens


async def test_a_prompt_of_several_chunks_equals_generate(chat, smol):
    reply, _ = await chat.equals(smol, user("Count on: " + ", ".join(map(str, range(40)))))
    assert reply.usage.prompt_tokens - cached(reply) > 2 * STEP_TOKENS


async def test_batched_and_preempted_replies_equal_generate(chat, smol):
    prompts = [
        [{"role": "system", "content": topic}, *user(f"Tell a long story about {topic}.")] for topic in TOPICS
    ]
    before = await chat.preemptions()
    await asyncio.gather(*(chat.equals(smol, prompt, 56, worker=1) for prompt in prompts))

    async def preempted():
        return await chat.preemptions() > before

    await eventually(preempted)


async def test_tiny_qwen3_and_mistral_equal_generate_past_their_sliding_window(chat, tmp_path):
    folders = {kind: make_tiny_model(tmp_path / kind, kind) for kind in ("qwen3", "mistral")}
    processes = [
        chat.deployment.worker(folder, "--model-name", kind, *WORKER_FLAGS)
        for kind, folder in folders.items()
    ]
    for kind, folder in folders.items():
        await chat.deployment.ready(chat.router, 1, kind)
        reference, prompts = Reference(folder), [user(f"{topic} " * 5) for topic in TOPICS[:2]]
        for hits in (False, True):
            for reply, _ in await asyncio.gather(
                *(chat.equals(reference, each, 30, kind) for each in prompts)
            ):
                assert reply.usage.prompt_tokens > 2 * SLIDING_WINDOW and (cached(reply) > 0) == hits
    await chat.deployment.check(chat.router)
    for process in processes:
        process.signal(signal.SIGTERM)
        assert await process.exit_status() == 0


async def test_streams_whose_worker_is_killed_equal_the_undisturbed_ones(running):
    deployment, router, workers = running
    await deployment.ready(router, 2, SMOLLM2)
    fields = {"type": "object", "properties": {name: {"type": "string", "maxLength": 12} for name in "abcd"}}
    schema = {"name": "words", "schema": fields | {"required": list("abcd"), "additionalProperties": False}}
    common = {"model": SMOLLM2, "messages": user("Tell a long story about a fox."), "max_tokens": 48}
    bodies = [
        common | {"temperature": 0},
        common
        | {
            "seed": 5,
            "frequency_penalty": 0.7,
            "presence_penalty": 0.3,
            "extra_body": {"repetition_penalty": 1.2},
        },
        common
        | {"seed": 6, "max_tokens": 80, "response_format": {"type": "json_schema", "json_schema": schema}},
    ]
    texts = [""] * len(bodies)
    async with deployment.client(router) as client:
        undisturbed = await asyncio.gather(*(stream_text(client, **body) for body in bodies))
        assert json.loads(undisturbed[2][0]).keys() == set("abcd")
        # With the second worker frozen, all three streams start on the one that will die.
        workers[2].signal(signal.SIGSTOP)
        assert await deployment.ready(router, 1, SMOLLM2) == [1]
        disturbed = asyncio.gather(
            *(
                stream_text(client, lambda text, n=n: texts.__setitem__(n, text), **body)
                for n, body in enumerate(bodies)
            )
        )
        await eventually(lambda: all(len(text) >= 8 for text in texts), 120)
        workers[1].kill()
        assert all(len(text) < len(whole[0]) for text, whole in zip(texts, undisturbed, strict=True))
        workers[2].signal(signal.SIGCONT)
        assert await disturbed == undisturbed
    await deployment.check(router)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
async def test_a_disaggregated_request_equals_the_undisturbed_one(fleet, tmp_path, kv_cache_dtype):
    await fleet.add_router(min_remote_prefill_tokens=64)
    model = str(make_tiny_model(tmp_path))
    settings = {"model": model, "dtype": "float32", "kv_cache_dtype": kv_cache_dtype, "num_gpu_blocks": 64}
    await fleet.add_workers(model_name="whole", **settings)
    [prefill] = await fleet.add_workers(model_name="split", disaggregation_mode="prefill", **settings)
    [decode] = await fleet.add_workers(model_name="split", disaggregation_mode="decode", **settings)
    whole, split = [
        await read_all(await fleet.start(tokens(200), 30, model=name)) for name in ("whole", "split")
    ]
    assert split.tokens == whole.tokens
    assert (split.trace.prefill_worker_id, decode.counters.received_blocks) == (prefill.id, 12)


async def test_a_worker_in_the_middle_of_a_step_still_beats_and_hears_a_cancel(fleet, tmp_path):
    await fleet.add_router()
    [worker] = await fleet.add_workers(
        model=str(make_tiny_model(tmp_path)), model_name="m", num_gpu_blocks=64
    )
    computing, may_finish = threading.Event(), threading.Event()

    def hold(module, inputs):
        computing.set()
        may_finish.wait(60)

    with torch.nn.modules.module.register_module_forward_pre_hook(hold):
        stream, member = await fleet.start(tokens(500), 100), fleet.router.membership.members[worker.id]
        await eventually(computing.is_set)
        beat = member.heartbeat.beat
        stream.close()
        await eventually(lambda: member.heartbeat.beat > beat + 1 and worker.counters.outcomes["cancelled"])
        assert worker.counters.steps == 0
        may_finish.set()


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
async def test_a_conversation_returns_from_the_host_tier_with_the_same_text(fleet, tmp_path, kv_cache_dtype):
    await fleet.add_router()
    pools = {"num_gpu_blocks": 8, "num_host_blocks": 32, "kv_cache_dtype": kv_cache_dtype}
    [worker] = await fleet.add_workers(model=str(make_tiny_model(tmp_path)), model_name="m", **pools)
    first, _, again = [await fleet.ask(tokens(length, seed=length), 8) for length in (100, 120, 100)]
    assert (again.tokens, again.trace.cached_tokens, worker.counters.restored_blocks) == (first.tokens, 96, 6)
