"""The router's list of models is not the last word: a 404 comes only if no engine would serve the name."""

import asyncio
import json

import pytest
from aiohttp import WSServerHandshakeError, web

from tests.support.engine_site import open_site
from tests.support.teams import PATHS, Conversation, read_log
from tests.support.waiting import eventually


def check_names(engine, resolvable=()):
    """Make a stand-in refuse names as vLLM's `_check_model` does, after asking its LoRA resolver."""

    async def answer(request, body):
        if (name := body["model"]) in resolvable:
            engine.adapters[name] = f"/adapters/{name}"
        if name != engine.model and name not in engine.adapters:
            error = {"message": f"The model `{name}` does not exist.", "type": "NotFoundError", "code": 404}
            return web.json_response({"error": error}, status=404)
        return await engine._generate(request, body)

    engine.script = answer
    return engine


def ask(site, model, key=None, path=PATHS[0], **fields):
    return Conversation(path, model, key=key).say(site.http, "hi", **fields)


@pytest.mark.parametrize("key", [None, "sk-trainer"])
async def test_an_adapter_is_served_as_soon_as_any_engine_has_loaded_it(tmp_path, keys, key):
    async with open_site(tmp_path, api_keys=key and keys(trainer='models = ["step-*"]')) as site:
        engines = list(map(check_names, await site.serve(model="other") + await site.serve(2)))
        assert (await ask(site, "step-0", key)).error["code"] == "model_not_found"
        for step, path in enumerate(PATHS[:2]):
            engines[1 + step].adapters[f"step-{step}"] = f"/adapters/{step}"
            assert (await ask(site, f"step-{step}", key, path, stream=True)).model == f"step-{step}"


async def test_an_adapter_that_has_moved_since_the_last_poll_is_found(tmp_path, keys):
    async with open_site(tmp_path, api_keys=keys(a="")) as site:
        first, second = map(check_names, await site.serve(2))
        first.adapters["lora"] = "/adapters/lora"
        await eventually(lambda: site.router.names.is_ready("lora"))
        first.delays["/v1/models"] = second.delays["/v1/models"] = 60
        first.adapters, second.adapters = {}, first.adapters
        assert (await ask(site, "lora", "sk-a")).model == "lora"
        assert len({json.loads(each.raw)["cache_salt"] for each in first.requests + second.requests}) == 1


@pytest.mark.parametrize(("name", "outcome"), [("lazy", "ok"), ("nowhere", "error")])
async def test_a_call_that_tries_several_models_has_one_line_of_usage(tmp_path, name, outcome):
    async with open_site(tmp_path, usage_log=str(log := tmp_path / "usage.jsonl")) as site:
        [first], [second] = await site.serve(model="a"), await site.serve(model="b")
        check_names(first)
        check_names(second, resolvable=["lazy"])
        await ask(site, name)
        assert first.requests and second.requests
    assert [line["outcome"] for line in read_log(log)] == [outcome]


async def test_a_name_that_a_resolver_loads_is_served_but_not_to_a_tenant(tmp_path, keys):
    async with open_site(tmp_path, api_keys=keys(ops="admin = true", a="")) as site:
        [engine] = await site.serve()
        check_names(engine, resolvable=["lazy"])
        assert (await ask(site, "lazy", "sk-a")).status == 404 and not engine.requests
        await ask(site, "m", "sk-ops")
        await site.settled()
        told = await ask(site, "lazy", "sk-ops")
        assert (told.model, told.headers["x-kvroute-predicted-cached-tokens"]) == ("lazy", "0")
        refused = await ask(site, "typo", "sk-ops", stream=True)
        assert (refused.status, refused.error["code"]) == (404, "model_not_found")


async def test_an_engine_that_takes_any_name_serves_one_unless_that_would_be_a_guess(tmp_path, aliases):
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        [engine] = await site.serve(dialect="sglang", model="field")
        assert [(await ask(site, name)).usage[1] > 0 for name in ("field", "Field", "default")] == [
            False,
            True,
            True,
        ]
        assert (await ask(site, "coder")).status == 503
        # The base model must not answer for an adapter that the sidecar has not yet seen.
        engine.adapters["lora"] = "/adapters/lora"
        assert (await ask(site, "lora")).model == "field:lora"
        await site.serve(dialect="sglang", model="other")
        assert ((await ask(site, "Field")).model, (await ask(site, "default")).status) == ("field", 404)


async def test_many_unknown_names_at_once_share_one_question_to_each_engine(tmp_path, keys, monkeypatch):
    async with open_site(tmp_path, api_keys=keys(a="")) as site:
        await site.serve()
        unlisted, asked = site.router.pipeline.unlisted, []
        monkeypatch.setattr(
            unlisted, "_ask", lambda member, ask=unlisted._ask: asked.append(1) or ask(member)
        )
        told = await asyncio.gather(*(ask(site, f"typo-{number}", "sk-a") for number in range(50)))
        assert {each.status for each in told} == {404} and len(asked) < 25


@pytest.mark.parametrize("model", ["m", None])
async def test_a_router_that_knows_no_model_yet_asks_for_a_retry(serve, model):
    told = await ask(await serve(None), model)
    assert (told.status, told.headers["retry-after"]) == (503, "1")


async def test_the_list_of_models_keeps_what_the_engine_says(tmp_path, aliases):
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        [engine] = await site.serve(model="v1")
        engine.adapters["lora"] = "/adapters/lora"
        await eventually(lambda: site.router.names.is_ready("lora"))
        listed = (await (await site.http.get("/v1/models")).json())["data"]
        assert [(each["id"], each["root"], each.get("parent")) for each in listed] == [
            ("v1", site.root, None),
            ("lora", "/adapters/lora", "v1"),
            ("coder", site.root, None),
        ]


async def test_a_websocket_for_responses_is_refused_so_that_codex_falls_back_at_once(serve):
    site = await serve()
    with pytest.raises(WSServerHandshakeError) as caught:
        await site.http.ws_connect("/v1/responses")
    plain = await site.http.get("/v1/responses")
    assert (caught.value.status, plain.status, plain.headers["allow"]) == (426, 405, "POST")
    assert (await site.chat()).model == "echo"
