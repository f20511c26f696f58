import json

import pytest

from kvroute_protocols.apis.prompt_format import Chat, PromptFormat
from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.text.template import TemplateError

transformers = pytest.importorskip("transformers")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Météo <for> a 'city' & more",
            "parameters": {"type": "object", "properties": {"zone": {}, "city": {"type": "string"}}},
        },
    }
]
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "weather", "arguments": {"zone": 1, "city": "é"}},
}
PLAIN = [{"role": "user", "content": " Hello 👋\n"}]
TURNS = [{"role": "system", "content": "Be brief."}, *PLAIN, {"role": "assistant", "content": "ab"}, *PLAIN]
TOOL_LOOP = [
    *PLAIN,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
]
WRITTEN = """{{ bos_token }}
{% if messages[0].role == 'tool' %}{{ raise_exception('A chat cannot start with a result') }}{% endif %}
{% for tool in tools or [] %}{{ tool | tojson }}{{ tool | tojson(indent=2) }}{% endfor %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.fixture(scope="module", params=["SmolLM2-135M-Instruct", "SmolLM3-3B", "in the config", "in a file"])
def pair(request, hub_folder, load_folder, sentencepiece_json, tmp_path_factory):
    if request.param.startswith("Smol"):
        folder = hub_folder(request.param)
    else:
        folder = tmp_path_factory.mktemp("model")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        if request.param == "in a file":
            (folder / "chat_template.jinja").write_text(WRITTEN)
        else:
            config["chat_template"] = WRITTEN
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_bytes(sentencepiece_json())
    return load_folder(folder), transformers.AutoTokenizer.from_pretrained(folder)


async def ids_of(model, messages, **options):
    chat = Chat(messages=PromptFormat().template_input({"messages": messages}).messages, **options)
    return unpack_tokens((await model.encode_chat(chat, None)).tokens)


@pytest.mark.parametrize("messages, tools", [(PLAIN, None), (TURNS, None), (TOOL_LOOP, TOOLS)])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
async def test_chat_ids_equal_those_of_transformers(pair, messages, tools, variables):
    ours, theirs = pair
    expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **variables)
    for _cold_then_cached in range(2):
        assert await ids_of(ours, messages, tools=tools, variables=variables) == expected["input_ids"]


async def test_plain_prompt_ids_equal_those_of_transformers(pair):
    ours, theirs = pair
    assert unpack_tokens(await ours.encode_text(" ab 数据", None)) == theirs(" ab 数据")["input_ids"]


async def test_the_shapes_that_clients_send_give_the_same_ids(pair):
    ours, _ = pair
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in TURNS]
    as_parts[0]["role"] = "developer"
    assert await ids_of(ours, as_parts) == await ids_of(ours, TURNS)

    call = {**CALL, "function": {"name": "weather", "arguments": '{"zone":1,"city":"\\u00e9"}'}}
    on_the_wire = [TOOL_LOOP[0], {"role": "assistant", "content": None, "tool_calls": [call]}, TOOL_LOOP[2]]
    assert await ids_of(ours, on_the_wire, tools=TOOLS) == await ids_of(ours, TOOL_LOOP, tools=TOOLS)


@pytest.mark.parametrize("pair", ["in a file"], indirect=True)
async def test_a_template_can_refuse_in_its_own_words(pair):
    with pytest.raises(TemplateError, match="cannot start with a result"):
        await ids_of(pair[0], TOOL_LOOP[2:])
