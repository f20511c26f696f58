import json

import pytest

from kvroute_protocols.errors import UserError
from kvroute_router.access.keys import KeyFile
from kvroute_router.aliases.file import AliasFile
from tests.router.inputs.conftest import start_input as start_input
from tests.router.inputs.test_grpc import connect as connect
from tests.router.inputs.test_grpc import inputs, read
from tests.support.engine_site import open_site
from tests.support.metrics import Scrape
from tests.support.teams import PATHS, Conversation, replace_file, rollout
from tests.support.waiting import eventually


async def listed(site, key=None):
    reply = await site.http.get("/v1/models", headers={"x-api-key": key} if key else {})
    return {each["id"]: each for each in (await reply.json())["data"]}


async def test_names_and_patterns_lead_to_a_served_model_on_every_api(serve, fleet, aliases):
    replace_file(
        aliases,
        '[aliases]\n"*" = "v1"\n"claude-*" = "v1"\n"claude-haiku*[1m]" = "small"\nsmall = "v2"\nv3 = "v2"\n',
    )
    site = await serve(None, model_aliases=str(aliases))
    for name in ("v1", "v2", "v3"):
        await fleet.add_mock_workers(model=name, speedup=100)
    leads = {"claude-opus": "v1", "claude-haiku-5[1m]": "v2", "claude-haiku-1": "v1", "v2": "v2", "v3": "v2"}
    for path in PATHS:
        for name, model in leads.items():
            assert (await Conversation(path, name).say(site.http, "hi", stream=True)).model == model
    assert (await site.post(site.body(model="claude-x"), "/v1/messages/count_tokens"))[0] == 200
    assert list(await listed(site)) == ["v1", "v2", "v3", "small"]
    assert (await (await site.http.get("/v1/models/claude-x")).json())["id"] == "claude-x"
    scrape = Scrape(await site.router.whole.metrics())
    calls = {model: scrape("kvroute_frontend_requests_total", model=model) for model in ("v1", "v2")}
    assert calls == {"v1": 9, "v2": 12} and "claude" not in scrape.text


async def test_an_engine_is_asked_for_the_served_name_on_every_api(tmp_path, aliases):
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        [engine] = await site.serve(model="v1")
        for path in PATHS:
            assert (await Conversation(path, "claude-x").say(site.http, "hi")).model == "v1"
        assert [json.loads(each.raw)["model"] for each in engine.requests] == ["v1"] * 4


async def test_grpc_takes_aliases(connect, aliases):
    replace_file(aliases, rollout(0, old="echo"))
    client = await connect(model_aliases=str(aliases))
    assert (
        await client.is_model_ready("claude-x") and (await client.get_model_metadata("coder")).name == "coder"
    )
    assert read(await client.infer("claude-x", inputs("hi"))) == ("hi", "stop")


async def test_a_batch_takes_aliases(start_input, aliases, tmp_path):
    replace_file(aliases, rollout(0, old="echo"))
    (tmp_path / "in.jsonl").write_text('{"text": "hi"}')
    await (
        await start_input(f"batch:{tmp_path}/in.jsonl", model_aliases=str(aliases), model_name="coder")
    ).run()
    assert json.loads((tmp_path / "output.jsonl").read_text())["response"] == "hi"


async def test_an_alias_whose_models_have_no_workers_is_worth_a_retry(serve, aliases):
    site = await serve(model_aliases=str(aliases))
    told = await Conversation().say(site.http, "hi")
    assert (told.status, told.headers["retry-after"]) == (503, "1") and "'v1'" in told.error["message"]
    assert list(await listed(site)) == ["echo"]


async def test_a_bad_edit_keeps_the_last_good_file_and_says_where_it_is_wrong(serve, aliases, caplog):
    replace_file(aliases, rollout(0, old="echo"))
    site = await serve(model_aliases=str(aliases))
    replace_file(aliases, '[aliases]\n\ncoder = "echo\n')
    await eventually(lambda: "line 3" in caplog.text and "previous aliases stay" in caplog.text)
    assert (await Conversation().say(site.http, "hi")).model == "echo"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no table"),
        ('coder = "v1"', "'coder' is outside"),
        ('[aliases]\ncoder\xa0= "v1"', "line 2, column 6, which has the character NO-BREAK SPACE"),
        ("version = 2\n[aliases]", "version 2"),
        ('[aliases]\ngpt-4.1 = "v1"', "a name with a dot needs quotes"),
        ("[aliases]\ncoder = { qwen2.5 = 1 }", "a name with a dot needs quotes"),
        ('[aliases]\ncoder = { v1 = "90%" }', "weight of 'v1' is '90%'"),
        ("[aliases]\ncoder = { v1 = -1, v2 = 2 }", "weight of 'v1' is -1"),
        ("[aliases]\ncoder = { v1 = nan }", "weight of 'v1' is nan"),
        ("[aliases]\ncoder = { v1 = 0 }", "weight above 0"),
        ('[aliases]\ncoder = ["v1", "v2"]', "a table of weights"),
        ('[aliases]\ncoder = "v1 "', "white space"),
        ('[aliases]\ncoder = "v*"', "the pattern 'v*'"),
        ('[aliases]\na = "b"\nb = "a"', "lead to each other"),
    ],
)
def test_a_bad_file_stops_the_start_with_its_cause(aliases, text, cause):
    aliases.write_text(text)
    with pytest.raises(UserError) as caught:
        AliasFile(str(aliases))
    assert cause in str(caught.value)


def test_an_alias_may_lead_to_others_and_to_the_model_of_its_own_name(aliases):
    text = "[aliases]\nall = { coder = 1, chat = 1 }\n[aliases.coder]\ncoder = 0.75\nv2 = 0.25\n"
    aliases.write_text(text, encoding="utf-16", newline="\r\n")
    assert AliasFile(str(aliases)).current().named["all"] == {"coder": 0.375, "v2": 0.125, "chat": 0.5}


async def test_a_key_reaches_only_its_models_and_an_alias_is_no_way_round(serve, fleet, aliases, keys):
    replace_file(aliases, rollout(50) + 'new = "v2"\n')
    path = keys(old='models = ["v1", "chat-*"]', none="models = []", free="")
    site = await serve(None, model_aliases=str(aliases), api_keys=path)
    for name in ("v1", "v2", "chat-a"):
        await fleet.add_mock_workers(model=name, speedup=100)

    async def ask(key, model, text="hi"):
        return await Conversation(model=model, key=key).say(site.http, text)

    assert {(await ask("sk-old", "coder", f"task {number}")).model for number in range(20)} == {"v1"}
    assert (await ask("sk-old", "chat-a")).model == "chat-a"
    for key, model in (("sk-old", "v2"), ("sk-old", "new"), ("sk-old", "unknown"), ("sk-none", "coder")):
        assert (await ask(key, model)).error["code"] == "model_not_allowed"
        headers = {"x-api-key": key}
        assert (await site.post({"model": model, "prompt": "x"}, "/tokenize", headers=headers))[0] == 403
        assert (await site.http.get(f"/v1/models/{model}", headers=headers)).status == 403
    missing = await ask("sk-old", "chat-b")
    assert missing.status == 404 and "v2" not in missing.error["message"]
    assert [list(await listed(site, key)) for key in ("sk-old", "sk-none", "sk-free")] == [
        ["v1", "chat-a", "coder"],
        [],
        ["v1", "v2", "chat-a", "coder", "new"],
    ]


async def test_a_metrics_key_reads_the_metrics_and_no_admin_route(serve, keys):
    site = await serve(api_keys=keys(scraper="metrics = true", user=""))

    async def status(key, path):
        return (await site.http.get(path, headers={"x-api-key": key})).status

    assert [await status(key, "/metrics") for key in ("sk-scraper", "sk-user")] == [200, 403]
    for path in ("/admin/workers", "/admin/overview", "/admin/requests", "/busy_threshold", "/metrics/x"):
        assert await status("sk-scraper", path) == 403


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("tokens_per_min = 5", "`tokens_per_min`"),
        ("Tokens-Per-Minute = 5", "`Tokens-Per-Minute`"),
        ("tokens_per_minute = 0", "keys[0].tokens_per_minute"),
        ('models = "v1"', "keys[0].models"),
        ('name = "sk-a"', "its key as its name"),
        ('tokens_per_minute = 5\n[[keys]]\nkey = "k"\ntenant = "a"\ntokens_per_minute = 6', "one rate"),
    ],
)
def test_a_bad_field_of_a_key_is_named(keys, lines, cause):
    with pytest.raises(UserError) as caught:
        KeyFile(keys(a=lines))
    assert cause in str(caught.value) and "sk-a" not in str(caught.value)
