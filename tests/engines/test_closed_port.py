"""An engine that has closed its port may finish its replies, or leave them hanging as a stopped vLLM does."""

import pytest

from tests.support.conversations import COMPLETIONS
from tests.support.engine_site import open_site
from tests.support.stand_in_engine import MODEL
from tests.support.waiting import eventually


@pytest.mark.parametrize("is_hanging", [True, False])
async def test_a_stream_moves_only_if_it_is_left_hanging(tmp_path, is_hanging):
    async with open_site(tmp_path, stall_timeout=1 if is_hanging else 60) as site:
        [stopping] = await site.serve()
        stopping.generating.clear()
        reply = await site.http.post(
            COMPLETIONS, json={"model": MODEL, "prompt": "x", "stream": True, "temperature": 0}
        )
        await stopping.close_port()
        await site.sees()
        await site.serve()
        if not is_hanging:
            stopping.generating.set()
        await eventually(lambda: site.traces, 20)
        assert (await reply.read()).count(b" ok") == 3
        assert (site.traces[0].outcome, len(site.traces[0].migrations)) == ("ok", is_hanging)
