"""A served name outlives the engines that first had it."""

from tests.support.engine_site import open_site
from tests.support.fleet import tokens
from tests.support.stand_in_engine import write_byte_model
from tests.support.waiting import eventually


async def test_an_alias_has_hits_after_its_base_model_is_swapped(tmp_path):
    async with open_site(tmp_path) as site:
        for base in ("old", "new"):
            engine = await site.add_engine(model=base)
            engine.aliases = ["alias"]
            sidecar = await site.attach(engine)
            await site.sees("exact")
            engine.caches[0].serve(tokens(65))
            await site.settled()
            reply = await site.complete(tokens(65), model="alias")
            assert (reply.predicted, reply.cached) == (64, 64)
            await sidecar.drain()
            site.groups.remove(sidecar)
            await site.sees()


async def test_a_rolling_update_takes_on_the_tokenizer_that_most_engines_have(tmp_path):
    (folder := tmp_path / "new").mkdir()
    root = write_byte_model(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    async with open_site(tmp_path) as site:
        await site.serve(2)
        model = site.router.catalog.get("m")
        old = model.text
        # Those in the minority make other tokens than the router does, and say so.
        await site.attach(await site.add_engine(root=root))
        await site.sees("exact", "exact", "approximate")
        assert model.text is old
        await site.attach(*[await site.add_engine(root=root) for _ in range(2)])
        await site.sees("exact", "exact", "exact", "approximate", "approximate")
        await eventually(lambda: model.text.templates.source == "{{ messages[0].content }}")
