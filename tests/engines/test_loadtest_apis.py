"""A load test reads the same figures from every API of an engine."""

import pytest

from kvroute_harness.loadtest.driver import LoadTest
from kvroute_harness.loadtest.endpoint import open_endpoint
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.measures import Slo
from kvroute_harness.sources import load_workload


async def two_turns(engine, form):
    workload = load_workload("chat:requests=2,prefix=0,input=128,output=3,pause=0,spread=0")
    async with open_endpoint(EndpointSettings(url=engine.url, model=engine.model, prompts=form)) as endpoint:
        test = LoadTest(endpoint, workload, LoadSettings(agents=1))
        await test.run()
    return test.outcome(form, Slo()).results


@pytest.mark.parametrize("form", ["messages", "responses"])
async def test_an_api_gives_the_counts_that_a_chat_does(engine, form):
    chats, turns = await two_turns(engine, "chat"), await two_turns(engine, form)
    assert [(turn.error, turn.input_tokens) for turn in turns] == [("", chat.input_tokens) for chat in chats]
    assert turns[1].cached_tokens == pytest.approx(chats[1].cached_tokens, abs=4)
    assert turns[1].cached_tokens >= 128
    # SGLang's responses keep two tokens of the limit back.
    assert all(1 <= turn.output_tokens <= 3 and turn.ttft_ms > 0 for turn in turns)
