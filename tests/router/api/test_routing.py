import json

import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Pin
from kvroute_router.pipeline.request.template import RequestTemplate
from tests.support.tap import Tap


@pytest.fixture
async def three(serve):
    return await serve({"num_workers": 3, "worker_id": 1})


async def test_a_request_goes_to_the_worker_it_names_and_headers_beat_the_body(three):
    async def worker(nvext, header=""):
        body = three.body(nvext={**nvext, "extra_fields": ["worker_id"]})
        _, reply = await three.post(body, headers={"x-worker-instance-id": header})
        return reply["nvext"]["worker_id"]["decode_worker_id"]

    assert [await worker({"backend_instance_id": number}) for number in (1, 2, 3)] == [1, 2, 3]
    assert await worker({"backend_instance_id": 1, "decode_worker_id": 2}) == 2
    assert await worker({"backend_instance_id": 1, "decode_worker_id": 2}, header="3") == 3
    assert await worker({"backend_instance_id": 1}, header="three") == 1
    assert (await three.post(three.body(nvext={"backend_instance_id": 9})))[0] == 404


async def test_the_prefill_worker_can_be_named_too(three):
    await three.fleet.add_workers(
        engine="echo", echo_delay_ms=0, disaggregation_mode="prefill", num_workers=2, worker_id=4
    )
    for header, expected in (("", 4), ("5", 5)):
        body = three.body(header * 40, nvext={"prefill_worker_id": 4, "extra_fields": ["worker_id"]})
        _, reply = await three.post(body, headers={"x-prefill-instance-id": header})
        assert reply["nvext"]["worker_id"]["prefill_worker_id"] == expected


async def test_a_dry_run_names_the_worker_and_generates_nothing(three):
    await three.post(three.body("x" * 40, nvext={"backend_instance_id": 2}))
    for annotation in ("query_instance_id", "query_instance_id:"):
        fields = {"extra_body": {"nvext": {"annotations": [annotation]}}}
        for reply in (await three.chat("x" * 40, **fields), *await three.chunks("x" * 40, **fields)):
            assert reply.choices == [] and reply.nvext["worker_id"]["decode_worker_id"] == 2
            assert reply.nvext["token_ids"] == unpack_tokens(three.sent[0].prompt)
    assert len(three.sent) == 1


async def test_timing_comes_with_the_last_chunk(site):
    await site.chat("x" * 61)
    *_, last = await site.chunks("x" * 61, extra_body={"nvext": {"extra_fields": ["timing"]}})
    timing = last.nvext["timing"]
    assert timing["kv_hit_rate"] == 48 / 64 and 0 < timing["ttft_ms"] < timing["total_time_ms"]
    assert timing["prefill_wait_time_ms"] + timing["prefill_time_ms"] == pytest.approx(timing["ttft_ms"])


async def test_nvext_changes_the_prompt_the_sampling_and_the_hints(three):
    await three.post(three.body("raw", temperature=2, nvext={"use_raw_prompt": True, "greed_sampling": True}))
    assert (unpack_tokens(three.sent[-1].prompt), three.sent[-1].sampling.temperature) == (list(b"raw"), 0)
    hints = {"priority": -3, "osl": 50, "latency_sensitivity": 1.5}
    await three.post(three.body(nvext={"token_data": [1, 2], "backend_instance_id": 1, "agent_hints": hints}))
    assert (unpack_tokens(three.sent[-1].prompt), three.sent[-1].priority) == ([1, 2], -3)
    request = three.fleet.traces[-1].request
    assert (request.expected_output_tokens, request.latency_sensitivity_s) == (50, 1.5)


async def test_a_pins_time_is_read_in_any_unit_and_then_clamped(serve):
    site = await serve(enable_cache_control=True)
    pins = Tap(site.fleet.bus, Pin).seen
    for ttl in ("30m", "1h", "900s", "400", "5s", "9h", None):
        await site.post(site.body("x" * 20, nvext={"cache_control": {"type": "ephemeral", "ttl": ttl}}))
    assert [pin.ttl_s for pin in pins] == [1800, 3600, 900, 400, 300, 3600, 300]


async def test_busy_thresholds_change_at_once(serve):
    site = await serve({"echo_delay_ms": 2})

    async def change(**fields):
        return await site.post({"model": "echo", **fields}, "/busy_threshold")

    held = await site.chat("x" * 40, stream=True, extra_body={"ignore_eos": True})
    await change(active_decode_blocks_threshold=0)
    assert (await site.post(site.body()))[0] == 503
    expected = {
        "model": "echo",
        "active_decode_blocks_threshold": 0,
        "active_prefill_tokens_threshold": 5,
        "active_prefill_tokens_threshold_frac": None,
    }
    assert await change(active_prefill_tokens_threshold=5, active_decode_blocks_threshold=None) == (
        200,
        expected,
    )
    assert await change() == (200, expected)
    assert await (await site.http.get("/busy_threshold")).json() == {"thresholds": [expected]}
    for fields, status in [
        ({"active_decode_blocks_threshold": 2}, 400),
        ({"active_decode_blocks_threshold": "half"}, 422),
        ({"model": "gpt", "active_prefill_tokens_threshold": 1}, 404),
        ({"model": "gpt"}, 404),
    ]:
        got, reply = await change(**fields)
        assert got == status and isinstance(reply["error"], str)
    await change(active_decode_blocks_threshold=1)
    assert (await site.post(site.body()))[0] == 200
    await held.close()


async def test_the_request_template_fills_only_what_is_absent(serve, tmp_path):
    path = tmp_path / "template.json"
    path.write_text('{"model": "echo"}')
    with pytest.raises(UserError, match="temperature"):
        RequestTemplate.read(str(path))
    path.write_text(
        json.dumps({"model": "echo", "temperature": 0.7, "max_completion_tokens": 2}), "utf-8-sig"
    )
    site = await serve(template_file=str(path))
    await site.fleet.add_mock_workers()
    for fields in ({"model": None, "temperature": None}, {"temperature": 0, "max_tokens": 3}):
        await site.post(site.body(**fields))
    assert [(work.sampling.temperature, work.sampling.max_tokens) for work in site.sent] == [(0.7, 2), (0, 3)]


async def test_admin_routes_list_the_workers_and_audit_them(three):
    await three.chat("x" * 100)
    workers = (await (await three.http.get("/admin/workers")).json())["workers"]
    assert [(w["id"], w["model"], w["index"], w["active_requests"]) for w in workers] == [
        (number, "echo", "exact", 0) for number in (1, 2, 3)
    ]
    _, audit = await three.post({}, "/admin/audit")
    assert audit["ok"] and [(w["missing"], w["extra"]) for w in audit["workers"]] == [(0, 0)] * 3


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
async def test_a_prefill_worker_makes_one_token_whichever_field_has_the_limit(serve, limit):
    site = await serve({"disaggregation_mode": "decode"}, enforce_disagg=True)
    [prefill] = await site.fleet.add_workers(engine="echo", echo_delay_ms=0, disaggregation_mode="prefill")
    reply = await site.chat("long enough to fill a few blocks " * 3, **{limit: 7})
    assert (reply.choices[0].message.content, prefill.counters.output_tokens) == ("long en", 1)
