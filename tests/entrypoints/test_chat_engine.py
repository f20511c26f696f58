import asyncio
import json
import threading

import openai
import pytest

from kvroute import EngineType, ModelRuntimeConfig, PythonAsyncEngine
from tests.support.waiting import eventually

WORKER = "dyn://default.backend.generate"
HELLO = [{"role": "user", "content": "hello"}]


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


async def serve(program, generator, loop=None):
    async def factory(instance_id, card):
        return PythonAsyncEngine(generator, loop or asyncio.get_running_loop())

    program.start(WORKER, model_name="m")
    return await program.http(EngineType.Dynamic, chat_engine_factory=factory)


@pytest.fixture(params=["this loop", "another thread's loop"])
def loop(request):
    if request.param == "this loop":
        yield None
        return
    other = asyncio.new_event_loop()
    thread = threading.Thread(target=other.run_forever)
    thread.start()
    yield other
    other.call_soon_threadsafe(other.stop)
    thread.join()
    other.close()


async def test_the_engine_answers_chats_streamed_and_whole(program, loop):
    async def shout(request):
        assert loop in (None, asyncio.get_running_loop())
        for letter in request["messages"][0]["content"].upper() * 5:
            yield chunk(content=letter)
        yield chunk(tool_calls=[{"index": 0, "id": "1", "function": {"name": "f", "arguments": "{"}}])
        yield chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}])

    site = await serve(program, shout, loop)
    async with site.client() as client:
        stream = await client.chat.completions.create(model="m", messages=HELLO, stream=True)
        assert "".join([each.choices[0].delta.content or "" async for each in stream]) == "HELLO" * 5
        whole = await client.chat.completions.create(model="m", messages=HELLO)
        message, call = whole.choices[0].message, whole.choices[0].message.tool_calls[0].function
        assert (whole.object, whole.choices[0].finish_reason) == ("chat.completion", "tool_calls")
        assert (message.role, message.content, call.name, call.arguments) == (
            "assistant",
            "HELLO" * 5,
            "f",
            "{}",
        )
    assert (await site.call("/v1/completions", {"prompt": "hello"}))[1]["choices"][0]["text"] == "hello"


async def test_a_client_that_leaves_closes_the_generator_and_a_fault_is_an_error(program, loop):
    closed = []

    async def endless(request):
        try:
            yield chunk(content="a")
            if request.get("user") == "wrong type":
                yield "not a chunk"
            if request.get("user") == "aborted":
                raise asyncio.CancelledError
            await asyncio.Event().wait()
        finally:
            closed.append(True)

    async with (await serve(program, endless, loop)).client() as client:
        async with await client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream:
            await anext(stream)
        await eventually(lambda: closed)
        for fault in ("wrong type", "aborted"):
            with pytest.raises(openai.InternalServerError):
                await client.chat.completions.create(model="m", messages=HELLO, user=fault, timeout=10)


async def test_the_factory_hears_of_each_model_once_and_fails_for_that_model_alone(program, caplog):
    heard = {}

    async def reply(request):
        yield chunk("stop", content="fine")

    async def factory(instance_id, card):
        described = json.loads(card.to_json_str())
        name = described["display_name"]
        heard.setdefault(name, []).append((instance_id.triple(), described["runtime_config"]))
        if name == "raises":
            raise OSError("no such thing")
        return PythonAsyncEngine(reply, asyncio.get_running_loop()) if name == "good" else reply

    config = ModelRuntimeConfig(7, 3, 99, "hermes", "none")
    config.set_engine_specific("rack", {"row": 4})
    assert (config.get_engine_specific("rack"), config.get_engine_specific("shelf")) == ({"row": 4}, None)
    for name in ("good", "good", "raises", "wrong type"):
        program.start("dyn://default.part.door", model_name=name, runtime_config=config)
    site = await program.http(EngineType.Dynamic, workers=4, chat_engine_factory=factory)
    assert [(await site.chat(model=name))[0] for name in ("good", "raises", "wrong type")] == [200, 503, 503]
    assert "no such thing" in caplog.text and "must return a PythonAsyncEngine" in caplog.text
    advertised = {
        "total_kv_blocks": 7,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 99,
        "tool_call_parser": "hermes",
        "reasoning_parser": "none",
        "runtime_data": {"rack": {"row": 4}},
    }
    assert heard["good"] == [(("default", "part", "door"), advertised)]


async def test_a_chunk_with_a_null_error_does_not_fail_a_batch(program, tmp_path):
    async def reply(request):
        yield chunk("stop", content="fine") | {"error": None}

    async def factory(instance_id, card):
        return PythonAsyncEngine(reply, asyncio.get_running_loop())

    (path := tmp_path / "in.jsonl").write_text('{"text": "a"}')
    program.start(WORKER)
    await program.run(f"batch:{path}", EngineType.Dynamic, chat_engine_factory=factory)
    assert json.loads((tmp_path / "output.jsonl").read_text())["response"] == "fine"


async def test_a_factory_that_is_still_running_ends_with_the_input(program):
    running = []

    async def factory(instance_id, card):
        running.append(asyncio.current_task())
        await asyncio.Event().wait()

    program.start(WORKER)
    await program.http(EngineType.Dynamic, chat_engine_factory=factory)
    await eventually(lambda: running)
    program.runtime.shutdown()
    await eventually(running[0].done)
