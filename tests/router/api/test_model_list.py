"""A model that /v1/models lists can answer."""

from kvroute_protocols.messages import Files
from tests.support.tap import Tap, drop
from tests.support.waiting import eventually


async def test_a_model_is_not_listed_until_its_tokenizer_has_loaded(serve):
    site = await serve(workers=None)
    files = Tap(site.fleet.bus, Files, drop)
    await site.fleet.add_workers(engine="echo", wait=False)
    await eventually(lambda: files.seen)
    assert (await site.client.models.list()).data == []

    async def listed():
        return (await site.client.models.list()).data

    files.rule = lambda message: None
    await eventually(listed)
    assert (await site.chat("hello")).choices[0].message.content == "hello"
