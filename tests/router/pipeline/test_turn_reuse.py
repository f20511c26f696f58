"""A turn that builds on its conversation's last one has the tokens, blocks and errors of a fresh start."""

import json
import random

import msgspec
import pytest
from aiohttp import web
from msgspec.structs import replace

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.parsed_list import ParsedList
from kvroute_protocols.blocks import hash_blocks
from kvroute_protocols.engines import ENGINES
from kvroute_router.errors import RequestError
from kvroute_router.pipeline import entry
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.text.tokenizer import Tokenizer
from kvroute_router.text.turn_cache import common_length
from kvroute_worker.models import builtin_model
from tests.support.conversations import CHAT, MESSAGES, RESPONSES, SCHEMA, TOOL, parts
from tests.support.engine_site import open_site
from tests.support.fleet import MODEL, Fleet
from tests.support.stand_in_engine import MODEL as ENGINE_MODEL
from tests.support.virtual_time import on_virtual_time

CALLS = "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
TEMPLATES = {
    "appends": builtin_model.FILES.chat_templates["default"],
    "drops old reasoning": """{% set ns = namespace(last=-1) %}{% for m in messages %}
{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}<|{{ m.role }}|>{% if loop.index0 > ns.last %}{{ m.reasoning_content }}{% endif %}
{{ m.content }}"""
    + CALLS
    + "<|end|>{% endfor %}<|assistant|>",
    "moves the system prompt": """{% for m in messages[1:] %}<|user|>
{% if loop.last %}{{ messages[0].content }}{{ tools | tojson }}{% endif %}{{ m.content }}{% endfor %}""",
    "counts first": "{{ messages | length }}{% for m in messages %}<|user|>{{ m.content }}{% endfor %}",
    "groups results": """{% for m in messages %}
{% if m.role != 'tool' or messages[loop.index0 - 1].role != 'tool' %}<|user|>{% endif %}{{ m.content }}
{% if loop.last or m.role != 'tool' or loop.nextitem.role != 'tool' %}<|end|>{% endif %}{% endfor %}""",
}
WORDS = ["the", "cache", "12", "é", "数据", "🙂", '"', "\\", "\n", "],", "}", "<|end|>", "<|us", "er|>"]


class Agent:
    """Grows a conversation, and now and then edits, shortens or spoils it."""

    def __init__(self, rng, path, model):
        self.rng, self.path, self.model = rng, path, model
        # Agents begin alike, so each is often the best match for another.
        self.items = [{"role": "user", "content": "Shared rules. " * 350}]
        self.style = rng.choice([{}, {"ensure_ascii": False}, {"indent": 1}, {"separators": (",", ":")}])

    def text(self):
        return " ".join(self.rng.choices(WORDS[: self.rng.choice([3, 14])], k=self.rng.randrange(1, 60)))

    def step(self):
        text, call, arguments = self.text, f"call{len(self.items)}", {"day": self.text()}
        if self.rng.random() < 0.4:
            return [{"role": "assistant", "content": text()}, {"role": "user", "content": text()}]
        if self.rng.random() < 0.15:
            # Engines merge this into the message before it, or into the system prompt.
            kind = "input_text" if self.path == RESPONSES else "text"
            return [
                {"role": "user", "content": parts(text(), text(), kind=kind)},
                {"role": "system", "content": text()},
            ]
        function = {"name": "agenda", "arguments": json.dumps(arguments)}
        if self.path == CHAT:
            calls = [{"id": call, "type": "function", "function": function}]
            result = {"role": "tool", "tool_call_id": call, "content": parts(text(), text())}
            turn = {"role": "assistant", "content": None, "reasoning_content": text(), "tool_calls": calls}
            return [turn, *[result] * self.rng.randint(1, 2)]
        if self.path == MESSAGES:
            use = {"type": "tool_use", "id": call, "name": "agenda", "input": arguments}
            result = {"type": "tool_result", "tool_use_id": call, "content": text()}
            return [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": text()}, use]},
                {"role": "user", "content": [result]},
            ]
        return [
            {"type": "reasoning", "id": "r", "summary": parts(text(), kind="summary_text")},
            {"type": "function_call", "call_id": call, **function},
            {"type": "function_call_output", "call_id": call, "output": text()},
        ]

    def next_body(self):
        rng, odds = self.rng, self.rng.random()
        at = rng.randrange(len(self.items))
        if odds < 0.1:
            self.items[at] = {"role": "user", "content": self.text()}
        elif odds < 0.15:
            del self.items[at + 1 :]
        elif odds < 0.95:
            self.items += self.step()
        items = self.items + [rng.choice([7, {"role": 1}, {"content": ""}])] * (rng.random() < 0.08)
        tool = {
            CHAT: {"type": "function", "function": {**TOOL, "parameters": SCHEMA}},
            MESSAGES: {**TOOL, "input_schema": SCHEMA},
            RESPONSES: {"type": "function", **TOOL, "parameters": SCHEMA},
        }[self.path]
        fields = {"input": items} if self.path == RESPONSES else {"messages": items, "max_tokens": 1}
        return json.dumps({"model": self.model, **fields, "tools": [tool] * 3}, **self.style).encode()


async def outcome(router, path, body, tenant=""):
    try:
        request, decision = await router.pipeline.dry_run(
            APIS[path], body, Caller(request_id="r", tenant=tenant)
        )
    except RequestError as error:
        return error.status, error.message, error.param
    return request.prompt, decision.candidates.prompt.chains


async def check_agents(reusing, fresh, model, seed, turns):
    fresh.pipeline.memory.turns.capacity_bytes = 0
    rng, served = random.Random(seed), 0
    agents = [Agent(rng, path, model) for path in (CHAT, MESSAGES, RESPONSES) * 2]
    for agent in rng.choices(agents, k=turns):
        body = agent.next_body()
        expected = await outcome(fresh, agent.path, body)
        assert await outcome(reusing, agent.path, body) == expected
        served += isinstance(expected[0], bytes)
    assert served > turns * 0.8
    assert reusing.pipeline.memory.turns.size_bytes > fresh.pipeline.memory.turns.size_bytes == 0


async def add_workers(fleet, template=TEMPLATES["appends"]):
    files = replace(builtin_model.FILES, chat_templates={"default": template})
    model = replace(builtin_model.builtin_card(MODEL), files_digest=files.digest())
    for size in (16, 48):
        await fleet.add_mock_workers(files=files, model=model, block_size=size, num_blocks=8192)


@pytest.mark.parametrize("name", TEMPLATES)
@on_virtual_time
async def test_on_our_own_workers_a_turn_equals_a_fresh_start(name):
    async with Fleet() as fleet:
        reusing, fresh = await fleet.add_router(), await fleet.add_router()
        await add_workers(fleet, TEMPLATES[name])
        await check_agents(reusing, fresh, MODEL, name, turns=120)


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_in_front_of_an_engine_a_turn_equals_a_fresh_start(tmp_path, dialect):
    async with open_site(tmp_path) as site:
        # So that all tokens are the routers' own.
        await site.serve(1, dialect, tokenizes=False, num_pages=8192)
        fresh = await site.add_front()
        await check_agents(site.router, fresh.router, ENGINE_MODEL, dialect, turns=60)


@pytest.fixture
def work(monkeypatch):
    """Counts the messages decoded, the characters tokenized and the tokens hashed."""
    done = {"decoded": 0, "tokenized": 0, "hashed": 0}

    def count(name, target, func, size):
        def counted(*args, **options):
            done[name] += size(*args)
            return func(*args, **options)

        monkeypatch.setattr(target, counted)

    count(
        "decoded",
        "kvroute_protocols.apis.parsed_list._decode",
        lambda raw: json.loads(bytes(raw)),
        lambda _: 1,
    )
    count(
        "tokenized", "kvroute_router.text.tokenizer.Tokenizer.encode", Tokenizer.encode, lambda _, t: len(t)
    )
    count(
        "hashed",
        "kvroute_router.pipeline.lifecycle.hashing.hash_blocks",
        hash_blocks,
        lambda *a: len(a[1]) // 4,
    )
    return done


def chat_body(count, **fields):
    messages = [{"role": "user", "content": f"{number:03} " * 25} for number in range(count)]
    return json.dumps({"model": MODEL, "messages": messages, "max_tokens": 1, **fields}).encode()


@on_virtual_time
async def test_only_what_is_new_is_worked_on_and_only_for_the_same_tenant_and_salt(work):
    async with Fleet() as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(num_blocks=8192)

        async def cost(body, tenant):
            work.update(dict.fromkeys(work, 0))
            await outcome(router, CHAT, body, tenant)
            return dict(work)

        first = await cost(chat_body(100), "a")
        assert first["decoded"] == 100 and min(first["tokenized"], first["hashed"]) > 10_000
        assert await cost(chat_body(100), "b") == first
        assert await cost(chat_body(100, cache_salt="s"), "a") == first
        later = await cost(chat_body(101), "a")
        # The last message of the turn before is read again, since a comma now follows it.
        assert later["decoded"] == 2 and max(later["tokenized"], later["hashed"]) < 130


async def test_a_list_that_is_too_large_to_keep_is_not_prepared_for_reuse(tmp_path, monkeypatch):
    made, body = [], chat_body(40, model=ENGINE_MODEL)
    monkeypatch.setattr(entry, "ParsedList", lambda *given: made.append(given) or ParsedList(*given))
    async with open_site(tmp_path) as site:
        await site.serve()
        kept = await outcome(site.router, CHAT, body)
        assert len(made) == 1
        site.router.pipeline.memory.turns.capacity_bytes = 8 * len(body)
        assert await outcome(site.router, CHAT, body) == kept
        assert len(made) == 1


async def test_a_tenants_media_ids_are_replaced_once_however_often_they_are_sent(tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "key-a"\ntenant = "a"\n')
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}, "uuid": "mine"}
    messages = [{"role": "user", "content": [image]}, *json.loads(chat_body(50))["messages"]]
    async with open_site(tmp_path, api_keys=str(keys)) as site:
        (engine,) = await site.serve()
        seen = []

        async def note(request, body):
            seen.append(body["messages"][0]["content"][0]["uuid"])
            return web.json_response({})

        engine.script = note
        for count in (49, 50, 51):
            await site.post(CHAT, {"messages": messages[:count]}, headers={"authorization": "Bearer key-a"})
    assert len(seen) == 3 and len(set(seen)) == 1 and seen[0] != "mine"


def test_a_list_that_is_decoded_from_an_earlier_one_equals_a_fresh_decode():
    rng, values, earlier = random.Random(0), [], None
    for _ in range(3000):
        values[rng.randint(max(0, len(values) - 2), len(values)) :] = rng.choices(
            [1, 12, 1.5, "],", None, [], {"a": [1]}, "\\"], k=rng.randrange(3)
        )
        data = json.dumps(values, separators=(rng.choice([",", ",", ",", " , "]), ":")).encode()
        if is_spoiled := rng.random() < 0.2:
            at = rng.randint(max(0, len(data) - 12), len(data) - 1)
            data = data[:at] + rng.choice([b"", b",", b"]", b"5", b".5", b"e1"]) + data[at + 1 :]
        common = common_length(earlier.data, data) if earlier is not None else 0
        try:
            expected = json.loads(data)
        except ValueError:
            expected = None
        if not isinstance(expected, list):
            assert is_spoiled
            with pytest.raises(msgspec.DecodeError):
                ParsedList(data, earlier, common)
            continue
        earlier = ParsedList(data, earlier, common)
        assert earlier == expected and earlier.map(repr) == list(map(repr, expected))
        assert earlier.size_bytes == ParsedList(data).size_bytes


@pytest.mark.parametrize("inline_system", [True, False])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_converting_changes_nothing_that_later_turns_share(engine, inline_system):
    engine, rng = ENGINES[engine], random.Random(0)
    prompt_format = replace(engine.prompt_format, inline_system=inline_system)
    for path, name in ((MESSAGES, "messages"), (RESPONSES, "input")):
        agent, items = Agent(rng, path, MODEL), None
        for _ in range(40):
            agent.items += agent.step()
            data = json.dumps(agent.items).encode()
            items = ParsedList(data, items, common_length(items.data, data) if items else 0)
            reused, fresh = (engine.converter(APIS[path].converter, prompt_format) for _ in range(2))
            assert reused.prompt({name: items}) == fresh.prompt({name: json.loads(data)})
            assert reused.left_out == fresh.left_out
