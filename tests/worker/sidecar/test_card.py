"""What the card says of an outside engine: its release, weights, sampling defaults, seeds and salt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.stand_in_pages import add_talkative_engine, openapi
from tests.support.waiting import eventually

GENERATION_CONFIG = {
    "temperature": 0.6,
    "top_p": 1.0,
    "repetition_penalty": 1.1,
    "presence_penalty": 1.5,
    "max_new_tokens": 2048,
    "top_k": "many",
    "eos_token_id": 2,
}
ALL_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")


async def card_of(site, dialect="vllm", pages=None, facts=None, **options):
    engine = await add_talkative_engine(site, dialect, pages=pages, **options)
    engine.facts = facts or {}
    (rank,) = (await site.attach(engine)).workers
    return rank.card


def vllm_config(**config):
    return {"/server_info": {"vllm_config": config}}


@pytest.mark.parametrize(
    ("dialect", "pages", "facts", "expected"),
    [
        (
            "vllm",
            {},
            {},
            {"temperature": 0.6, "repetition_penalty": 1.1, "presence_penalty": 1.5, "max_new_tokens": 2048},
        ),
        (
            "vllm",
            vllm_config(
                model_config={
                    "generation_config": "vllm",
                    "override_generation_config": {"frequency_penalty": 1},
                }
            ),
            {},
            {"frequency_penalty": 1},
        ),
        ("sglang", {}, {"sampling_defaults": "model"}, {"temperature": 0.6, "repetition_penalty": 1.1}),
        ("sglang", {}, {"sampling_defaults": "openai"}, {}),
        (
            "openai",
            {"/props": {"default_generation_settings": {"params": {"repeat_penalty": 1.2, "n_predict": -1}}}},
            {},
            {"repetition_penalty": 1.2},
        ),
    ],
)
async def test_the_sampling_defaults_are_those_that_the_engine_applies(site, dialect, pages, facts, expected):
    Path(site.root, "generation_config.json").write_text(json.dumps(GENERATION_CONFIG))
    assert (await card_of(site, dialect, pages, facts)).sampling_defaults == expected


@pytest.mark.parametrize(
    ("facts", "ignores_seeds"),
    [
        ({"speculative_algorithm": None}, False),
        ({"speculative_algorithm": "EAGLE"}, True),
        ({"speculative_algorithm": "EAGLE", "enable_deterministic_inference": True}, False),
    ],
)
async def test_sglang_ignores_seeds_under_speculative_decoding(site, facts, ignores_seeds):
    assert (await card_of(site, "sglang", facts=facts)).ignores_seeds == ignores_seeds


@pytest.mark.parametrize(
    ("dialect", "version", "document", "unsalted"),
    [
        ("vllm", "0.32.0+cpu", None, ()),
        ("vllm", "0.11.2", openapi(salted=ALL_PATHS[:2], plain=["/v1/messages"]), ("/v1/messages",)),
        ("vllm", "0.9.0", None, ALL_PATHS),
        ("sglang", "1.0.1", None, ()),
        ("sglang", "0.5.3", {"paths": {"/v1/completions": []}}, ("/v1/completions",)),
        ("openai", "", openapi(salted=ALL_PATHS[:1]), ()),
        ("openai", "", None, ALL_PATHS),
    ],
)
async def test_routes_without_a_salt_are_named_at_the_start(
    site, caplog, dialect, version, document, unsalted
):
    pages = {"/version": {"version": version}, "/openapi.json": document}
    card = await card_of(site, dialect, pages, {"version": version} if dialect == "sglang" else {})
    assert (card.engine_version, card.unsalted_paths) == (version, unsalted)
    assert caplog.text.count("tenants would share its cache") == bool(unsalted)


async def test_a_passing_failure_leaves_no_route_named_as_unsalted(site):
    engine = await add_talkative_engine(site, "openai", pages={"/openapi.json": openapi(salted=ALL_PATHS)})
    engine.failing["/openapi.json"] = 503
    (rank,) = (await site.attach(engine)).workers
    assert rank.card.unsalted_paths == ALL_PATHS
    engine.failing.clear()
    await eventually(lambda: rank.card.unsalted_paths == ())


@pytest.mark.parametrize("has_cache", [True, False])
async def test_sglangs_embeddings_have_no_salt_which_matters_if_they_are_cached(site, has_cache):
    facts = {"version": "1.0.1", "disable_radix_cache": not has_cache}
    card = await card_of(site, "sglang", {"/model_info": {"is_generation": False}}, facts)
    assert ("/v1/embeddings" in card.unsalted_paths) == has_cache


@pytest.mark.parametrize("timeout_s", [0, 30])
async def test_vllm_is_warned_of_if_it_aborts_its_requests_when_stopped(site, timeout_s):
    card = await card_of(site, pages=vllm_config(shutdown_timeout=timeout_s))
    assert ["--shutdown-timeout" in each.remedy for each in card.warnings] == [True] * (timeout_s == 0)


async def test_copies_of_one_model_agree_on_their_weights_and_other_weights_differ(site, tmp_path_factory):
    folders = [shutil.copytree(site.root, tmp_path_factory.mktemp("mount") / "model") for _ in range(3)]
    for folder, seed in zip(folders, (1, 1, 2), strict=True):
        save_file({"w": np.random.default_rng(seed).random((8, 8))}, folder / "model.safetensors")
    first, copy, other = [(await card_of(site, root=str(each))).model.weights for each in folders]
    assert first == copy != other


async def test_weights_on_another_machine_go_by_their_commit_or_else_their_path(site):
    snapshot = f"hub/models--org--name/snapshots/{'a' * 40}"
    roots = [f"/no/such/{snapshot}", f"/nor/this/{snapshot}/", "/no/run1/step-5", "/no/run2/step-5"]
    weights = [(await card_of(site, root=root)).model.weights for root in roots]
    assert weights == [f"org/name@{'a' * 40}"] * 2 + roots[2:]


@pytest.mark.parametrize(("dialect", "path"), [("vllm", "/weight_info"), ("sglang", "/model_info")])
async def test_an_update_of_the_weights_changes_the_card_and_keeps_the_worker(site, dialect, path):
    engine = await add_talkative_engine(site, dialect, pages={path: {"weight_version": "default"}})
    await site.attach(engine)
    (member,) = await eventually(lambda: list(site.router.membership.members.values()))
    assert member.card.model.weights == site.root
    engine.pages[path] = {"weight_version": "step-7"}
    await eventually(lambda: member.card.model.weights == f"{site.root}@step-7")
    assert not member.worker.gone


async def test_the_card_has_the_engines_own_entries_for_its_models_as_far_as_they_fit(site):
    entries = [
        {"id": "m", "object": "model", "created": 5, "root": site.root, "owned_by": "vllm"},
        {"id": "long", "note": "x" * 20_000},
        {"id": "odd", "size": 10**30},
        {"id": "adapter", "parent": "m"},
    ]
    card = await card_of(site, pages={"/v1/models": {"data": entries}})
    assert card.model_entries == {"m": {"root": site.root, "owned_by": "vllm"}, "adapter": {"parent": "m"}}


async def test_sglangs_limit_on_running_requests_is_that_of_one_rank(site):
    states = {"internal_states": [{"effective_max_running_requests_per_dp": 48}]}
    assert (await card_of(site, "sglang", facts=states)).max_num_seqs == 48


async def test_sglangs_events_are_found_on_the_private_address_that_it_was_given(site):
    engine = await site.add_engine("sglang")
    publisher = engine.publishers[0]
    await publisher.close()
    publisher.host = "127.0.0.2"
    publisher.open()
    config = {
        "publisher": "zmq",
        "bind": True,
        "topic": "kv",
        "endpoint": f"tcp://127.0.0.2:{publisher.port}",
    }
    config["replay_endpoint"] = f"tcp://127.0.0.2:{publisher.replay_port}"
    engine.facts = {"kv_events_config": json.dumps(config)}
    engine.caches[0].serve(list(range(65)))
    await site.attach(engine)
    await site.sees("exact")
    await site.settled()
    assert (await site.complete(list(range(65)))).predicted == 64
