import asyncio
import json
import subprocess
import sys

import psutil
import pytest
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from kvroute.serving import Serving
from kvroute_protocols.address import Address
from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.errors import UserError
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.launch import loading
from kvroute_worker.launch.group import start_workers
from kvroute_worker.models.builtin_model import END, FILES
from kvroute_worker.models.model import kv_bytes_per_token, load_model
from kvroute_worker.settings.engine_args import apply_engine_args
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.fleet import build_settings
from tests.worker.rig import reference, running_rig

MOCK = {"engine": "mock", "model": "builtin"}


async def start(rig, **settings):
    group = await start_workers(WorkerSettings(**settings), rig.bus, "test")
    rig.workers += group.workers
    return group


@pytest.fixture
def folder(tmp_path):
    config = {
        "max_position_embeddings": 512,
        "vocab_size": 3000,
        "eos_token_id": 5,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_size": 4096,
    }
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    (tmp_path / "tokenizer.json").write_bytes(FILES.tokenizer_json)
    return tmp_path


async def test_echo_returns_the_last_user_message_or_the_prompt():
    tokenizer = Tokenizer.from_str(FILES.tokenizer_json.decode())
    text = "".join(map(chr, range(0x100))) + " 한글 🙂"
    turns = [("system", "be brief"), ("user", "first"), ("assistant", None), ("user", text)]
    chat = (
        SandboxedEnvironment()
        .from_string(FILES.chat_templates["default"])
        .render(
            messages=[{"role": role, "content": content} for role, content in turns],
            add_generation_prompt=True,
        )
    )
    assert chat.startswith("<|system|>be brief<|end|><|user|>first<|end|><|assistant|><|end|><|user|>")
    async with running_rig() as rig:
        (worker,) = (await start(rig, engine="echo", echo_delay_ms=0)).workers
        for prompt in (chat, text):
            reply = await rig.generate(worker, tokenizer.encode(prompt).ids, None)
            assert (reply.tokens, reply.end) == ([*text.encode(), END], "stop")
        assert tokenizer.decode(reply.tokens) == text
        resumed = await rig.generate(worker, [1, 2, 3], None, output=pack_tokens([1]))
        assert resumed.tokens == [2, 3, END]
        endless = await rig.generate(worker, [1], 5, sampling={"ignore_eos": True})
        assert (endless.tokens, endless.end) == ([1, END, 1, END, 1], "length")
        longer = await rig.generate(worker, [1], 9, sampling={"min_tokens": 2, "logprobs": 1})
        assert (longer.tokens, longer.outputs[0].logprobs[0].top) == ([1, END, 1, END], [(1, 0.0)])


async def test_settings_reach_the_cards_and_the_workers():
    async with running_rig() as rig:
        group = await start(
            rig,
            **MOCK,
            model_name="served",
            num_workers=2,
            worker_id=40,
            num_gpu_blocks=9,
            num_host_blocks=3,
            context_length=99,
            disaggregation_mode="prefill",
            tool_call_parser="hermes",
            advertise_host="localhost",
            speedup_ratio=0,
        )
        assert (await rig.generate(group.workers[1], [1], 90)).tokens == reference([1], 90)
        await group.drain()
        await asyncio.sleep(0)
        states = [(beat.worker, beat.state) for beat in rig.heartbeats]
        assert set(states) == {
            (worker, state) for worker in (40, 41) for state in ("serving", "draining", "gone")
        }
        card = rig.heartbeats[0].card
        assert (card.block_size, card.num_blocks, card.num_host_blocks) == (64, 9, 3)
        assert (card.role, card.component, card.transfer_address.split(":")[0]) == (
            "prefill",
            "prefill",
            "localhost",
        )
        assert (card.model.name, card.model.context_length, card.model.tool_call_parser) == (
            "served",
            99,
            "hermes",
        )


async def test_a_mock_needs_no_weights_and_takes_its_delays_from_the_settings(folder, monkeypatch):
    delays = []
    monkeypatch.setattr(
        loading, "MockEngine", lambda make=loading.MockEngine, **kw: delays.append(kw["timing"]) or make(**kw)
    )
    async with running_rig() as rig:
        started = asyncio.get_running_loop().time()
        settings = {"startup_time": 0.2, "kv_transfer_bandwidth": 2, "timing": "h200-llama-8b"}
        group = await start(rig, engine="mock", model=str(folder), **settings)
        assert asyncio.get_running_loop().time() - started >= 0.2
        assert [(t.step_base_ms, t.block_copy_s) for t in delays] == [(5.86, 64 * 131_072 / 2e9)]
        assert all(1000 <= token < 2000 for token in (await rig.generate(group.workers[0], [2999])).tokens)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"engine": "echo", "speedup_ratio": 2}, "--speedup-ratio does nothing"),
        (MOCK | {"torch": TorchSettings(kv_cache_dtype="int8")}, "--kv-cache-dtype does nothing"),
        (MOCK | {"enable_prefix_caching": False, "num_host_blocks": 1}, "--num-host-blocks"),
        (MOCK | {"worker_id": 2**53 - 1, "num_workers": 2}, "--worker-id"),
        (MOCK | {"advertise_host": "0.0.0.0"}, "--advertise-host"),
        (MOCK | {"extra_engine_args": "/no/such.json"}, "/no/such.json"),
        ({"engine": "mock", "model": "./no-such-folder"}, "does not exist"),
        ({"engine": "mock", "model": "not a/model/name"}, "no folder or Hugging Face model"),
    ],
)
async def test_a_wrong_setting_is_one_line_that_names_it(settings, words):
    async with running_rig() as rig:
        with pytest.raises(UserError, match=words) as caught:
            await start(rig, **settings)
        assert "\n" not in str(caught.value)


async def test_a_missing_extra_names_its_remedy(monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[torch\]'"):
        await start_workers(WorkerSettings(), None, "test")


def test_a_worker_starts_without_heavy_libraries():
    code = "import sys, kvroute_worker.launch.group\n"
    code += "print({'torch', 'huggingface_hub', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_models_files_are_merged_as_transformers_would(folder):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "chat_template": templates})
    )
    special = {"bos_token": "<old>", "eos_token": {"content": "<|end|>"}}
    (folder / "special_tokens_map.json").write_text(json.dumps(special), encoding="utf-8-sig")
    model = load_model(str(folder), weights=False)
    assert model.files.chat_templates == {"default": "plain", "tool_use": "tools"}
    assert json.loads(model.files.tokenizer_config_json) == special | {"bos_token": "<s>"}
    assert (model.card.context_length, model.card.vocab_size, model.eos_token_ids) == (512, 3000, {5, END})
    assert kv_bytes_per_token(model) * 16 == 2_097_152

    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (folder / "generation_config.json").write_text('{"eos_token_id": [6, 7]}')
    newer = load_model(str(folder), weights=False)
    assert (newer.files.chat_templates, newer.eos_token_ids) == ({"default": "one\ntwo"}, {6, 7, END})
    assert newer.card.files_digest != model.card.files_digest


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", "{}", "--context-length"),
    ],
)
def test_a_broken_model_folder_is_explained(folder, name, content, words):
    with pytest.raises(UserError, match="has no weights"):
        load_model(str(folder), weights=True)
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(UserError, match=words):
        load_model(str(folder), weights=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_mocker_file_sets_what_flags_leave_alone(tmp_path, encoding):
    values = {"block_size": 8, "num_gpu_blocks": 5, "is_decode": True, "startup_time": None, "watermark": 0}
    path = tmp_path / "mocker.json"
    path.write_text("\n" + json.dumps(values, indent=2) + "\n\n", encoding=encoding, newline="\r\n")
    assert apply_engine_args(WorkerSettings(block_size=32), str(path)) == WorkerSettings(
        block_size=32, num_gpu_blocks=5, disaggregation_mode="decode", watermark=0
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        *(
            (json.dumps({key: 1}), f"sets {key}, which kvroute does not support")
            for key in (
                "dp_size",
                "bootstrap_port",
                "zmq_kv_events_port",
                "planner_profile_data",
                "reasoning",
            )
        ),
        ('{"blok_size": 4}', "unknown key 'blok_size'"),
        ('{"block_size": 1}', "block_size: Expected `int` >= 2"),
        ('{"speedup_ratio": "fast"}', "speedup_ratio"),
        ('{"speedup_ratio": NaN}', "speedup_ratio"),
        ('{"is_prefill": true, "is_decode": true}', "both"),
        ('{"enable_local_indexer": false}', "enable_local_indexer"),
        ("[]", "one JSON object"),
        ('{"block_size": 4,}', "line 1"),
    ],
)
def test_a_bad_mocker_file_is_named_with_its_fault(tmp_path, content, words):
    path = tmp_path / "mocker.json"
    path.write_text(content)
    with pytest.raises(UserError, match=f"mocker.json.*{words}"):
        apply_engine_args(WorkerSettings(), str(path))


@pytest.mark.parametrize(
    ("settings", "hosts"),
    [
        ({}, []),
        ({"disaggregation_mode": "decode"}, []),
        ({"disaggregation_mode": "prefill"}, ["127.0.0.1"]),
        ({"advertise_host": "127.0.0.1"}, ["127.0.0.1"]),
    ],
)
async def test_only_a_worker_that_is_set_up_to_send_blocks_opens_a_port(settings, hosts):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()
    async with running_rig() as rig:
        await start(rig, **MOCK, **settings)
        assert [address.ip for address in listening() - before] == hosts


@pytest.mark.parametrize("peer_pull", [False, True])
async def test_workers_beside_a_router_open_a_port_if_it_has_them_pull_from_each_other(peer_pull):
    async with Serving(MemoryBus(), Address("test")) as serving:
        await serving.start_router(build_settings(RouterSettings, http_port=0, router_peer_pull=peer_pull))
        await serving.start_workers(WorkerSettings(**MOCK))
        assert bool(serving.workers.workers[0].card.transfer_address) == peer_pull
