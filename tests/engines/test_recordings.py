"""A recording has the engine's own counts, on every API, streamed or not."""

import json

from tests.support.any_engine import ask, fresh_text
from tests.support.engine_site import open_site
from tests.support.waiting import eventually


async def test_a_recording_has_the_engines_counts_and_no_text(engine, tmp_path):
    text, path, lengths = fresh_text(150), tmp_path / "traffic.jsonl", []
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
    async with open_site(tmp_path, record=str(path), record_block_size=16) as site:
        await site.attach(engine)
        await eventually(site.states)
        length = (await ask(engine, "/v1/chat/completions", chat))["usage"]["prompt_tokens"]
        bodies = {"/v1/messages": chat, "/v1/responses": {"input": text, "max_output_tokens": 4}}
        for route, body in bodies.items():
            for stream in (False, True):
                reply = await site.post(route, {"model": engine.model, "stream": stream, **body})
                assert reply.status == 200, reply.body
                lengths.append(length)
        await eventually(lambda: path.read_text().count("\n") == len(lengths))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["input_length"] for line in lines] == lengths
    assert all(line["cached_tokens"] >= 128 and 1 <= line["output_length"] <= 4 for line in lines)
    assert not any(word in path.read_text() for word in text.split())
