"""KServe v2, with Triton's client."""

import asyncio
import socket
from contextlib import AsyncExitStack

import grpc
import numpy as np
import pytest
from tritonclient.grpc import aio as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Frame
from kvroute_router.inputs.grpc import server as grpc_server
from tests.support.entrypoints import Program, Site, make_certificate
from tests.support.nats_server import free_port
from tests.support.tap import Tap, drop
from tests.support.waiting import eventually


@pytest.fixture
async def connect(start_input):
    async with AsyncExitStack() as stack:

        async def start(client=(), **settings):
            server = await start_input("grpc", http_port=0, grpc_metrics_port=None, **settings)
            address = server.url.partition("://")[2]
            return await stack.enter_async_context(triton.InferenceServerClient(address, **dict(client)))

        yield start


def tensor(name, value):
    kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
    given = triton.InferInput(name, [1], kind)
    given.set_data_from_numpy(np.array([value], dtype))
    return given


def inputs(text="héllo", **others):
    return [tensor(name, value) for name, value in {"text_input": text, **others}.items()]


def read(result):
    outputs = [result.as_numpy(name) for name in ("text_output", "finish_reason")]
    return tuple(None if output is None else output[0].decode() for output in outputs)


async def each(*requests):
    for request in requests:
        yield {"model_name": "echo", **request}


async def test_health_metadata_and_configuration(connect, fleet):
    client = await connect()
    assert await client.is_server_live() and await client.is_server_ready()
    assert [await client.is_model_ready(name) for name in ("echo", "other")] == [True, False]
    assert (await client.get_server_metadata()).name == "kvroute"
    metadata, config = (
        await client.get_model_metadata("echo"),
        await client.get_model_config("echo", as_json=True),
    )
    assert [(each.name, each.datatype, each.shape) for each in metadata.inputs] == [
        ("text_input", "BYTES", [1]),
        ("streaming", "BOOL", [1]),
    ]
    assert config["config"]["input"][1] == {
        "name": "streaming",
        "data_type": "TYPE_BOOL",
        "dims": ["1"],
        "optional": True,
    }
    assert config["config"]["output"][0] == {
        "name": "text_output",
        "data_type": "TYPE_STRING",
        "dims": ["-1"],
    }
    fleet.router.status.draining = True
    assert await client.is_server_live() and not await client.is_server_ready()


async def test_an_inference_is_a_completion_with_parameters_over_the_template(connect, sent, tmp_path):
    (template := tmp_path / "t.json").write_text(
        '{"model": "echo", "temperature": 1.5, "max_completion_tokens": 3}'
    )
    client = await connect(template_file=str(template))
    assert read(await client.infer("", inputs())) == ("hé", "length")
    result = await client.infer(
        "echo", inputs(), "1", request_id="r7", parameters={"max_tokens": 99, "temperature": 0}
    )
    assert (read(result), result.get_response().id) == (("héllo", "stop"), "r7")
    assert [request.sampling.temperature for request in sent] == [1.5, 0] and sent[1].request_id == "r7"
    only = [triton.InferRequestedOutput("finish_reason")]
    assert read(await client.infer("echo", inputs(), outputs=only)) == (None, "length")


async def test_one_stream_carries_streamed_and_whole_requests(connect):
    client = await connect(workers={"echo_delay_ms": 5})
    requests = each(
        {"inputs": inputs(streaming=True), "request_id": "a"},
        {"inputs": inputs(stream=True), "request_id": "b", "enable_empty_final_response": True},
        {"inputs": inputs(), "request_id": "c"},
    )
    replies = {}
    async for result, error in client.stream_infer(requests):
        assert error is None
        text, finish = read(result)
        assert result.get_response().parameters["triton_final_response"].bool_param == (finish == "stop")
        replies.setdefault(result.get_response().id, []).append(text)
    assert {name: ("".join(parts), len(parts) > 1) for name, parts in replies.items()} == {
        "a": ("héllo", True),
        "b": ("héllo", True),
        "c": ("héllo", False),
    }


async def test_inputs_may_be_typed_contents_and_a_wrong_length_prefix_is_refused(start_input):
    server = await start_input("grpc", http_port=0, grpc_metrics_port=None)
    text = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    async with grpc.aio.insecure_channel(server.url.removeprefix("grpc://")) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        typed = service_pb2.ModelInferRequest(inputs=[text | {"contents": {"bytes_contents": [b"hi"]}}])
        assert (await infer(typed)).raw_output_contents[0] == b"\x02\0\0\0hi"
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            await infer(service_pb2.ModelInferRequest(inputs=[text], raw_input_contents=[b"\x09\0\0\0hi"]))


async def test_mistakes_get_their_status(connect, sent):
    client = await connect()

    async def stream(**request):
        return [result async for result in client.stream_infer(each(request))]

    for call, status, words in [
        (lambda: client.infer("other", inputs()), "NOT_FOUND", "'other' does not exist"),
        (lambda: client.get_model_config("other"), "NOT_FOUND", "'other' does not exist"),
        (lambda: client.infer("echo", inputs(), "2"), "NOT_FOUND", "only version"),
        (lambda: client.infer("echo", inputs(streaming=True)), "INVALID_ARGUMENT", "ModelStreamInfer"),
        (lambda: client.infer("echo", inputs(prompt="a")), "INVALID_ARGUMENT", "no input 'prompt'"),
        (lambda: stream(inputs=inputs(prompt="a")), "INVALID_ARGUMENT", "no input 'prompt'"),
        (lambda: client.infer("echo", inputs(True)), "INVALID_ARGUMENT", "one BYTES value"),
        (lambda: client.infer("echo", inputs(b"\xff")), "INVALID_ARGUMENT", "UTF-8"),
        (lambda: client.infer("echo", []), "INVALID_ARGUMENT", "must be there"),
        (lambda: client.infer("echo", inputs(), parameters={"n": 2}), "INVALID_ARGUMENT", "`n`"),
        (lambda: client.infer("echo", inputs(), parameters={"warmth": 2}), "INVALID_ARGUMENT", "`warmth`"),
    ]:
        with pytest.raises((InferenceServerException, grpc.RpcError), match=f"(?s){status}.*{words}"):
            await call()
    assert not sent


async def test_a_client_that_leaves_stops_its_worker(connect, fleet):
    client = await connect(workers={"echo_delay_ms": 10})
    stream = client.stream_infer(each({"inputs": inputs("x" * 9000, streaming=True)}))
    await anext(stream)
    stream.cancel()
    with pytest.raises(InferenceServerException, match="DEADLINE"):
        await client.infer("echo", inputs("y" * 9000), client_timeout=0.2)
    await eventually(fleet.check_zero)


async def test_keys_and_tls_apply(connect, fleet, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "0123456789abcdef"\ntenant = "acme"\n')
    certificate, key = map(str, make_certificate(tmp_path))
    client = await connect(
        {"ssl": True, "root_certificates": certificate},
        api_keys=str(keys),
        tls_cert_path=certificate,
        tls_key_path=key,
    )
    assert await client.is_server_ready()
    for call in (lambda: client.infer("echo", inputs()), lambda: client.get_model_metadata("echo")):
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            await call()
    headers = {"authorization": "Bearer 0123456789abcdef"}
    assert read(await client.infer("echo", inputs(), headers=headers)) == ("héllo", "stop")
    assert [trace.request.tenant for trace in fleet.traces] == ["acme"]
    with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
        await client.infer("echo", inputs(), headers=headers | {"x-worker-instance-id": "1"})


async def test_the_metrics_port_serves_everything_but_inference():
    port, site = free_port(), Site(metrics_port := free_port())
    async with Program() as program, triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        program.start("grpc", http_port=port, http_metrics_port=metrics_port)
        await program.ready(site)
        assert read(await client.infer("dynamo", inputs("hi"))) == ("hi", "stop")
        assert 'model="dynamo"' in (await site.call("/metrics"))[1]
        assert ((await site.call("/admin/audit", {}))[1]["ok"], (await site.chat())[0]) == (True, 404)


@pytest.mark.parametrize("setting", ["http_port", "grpc_metrics_port"])
async def test_a_port_in_use_is_named(start_input, setting):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        ports = {"http_port": 0, "grpc_metrics_port": 0, setting: taken.getsockname()[1]}
        with pytest.raises(UserError, match=f"another --{setting.replace('_', '-')}"):
            await start_input("grpc", **ports)


async def test_a_keys_limit_applies_and_calls_are_counted(connect, fleet, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "a"\nmax_concurrent = 1\n')
    client, headers = await connect(api_keys=str(keys)), {"authorization": "Bearer k"}
    frames = Tap(fleet.bus, Frame, drop)
    first = asyncio.create_task(client.infer("echo", inputs(), headers=headers))
    await eventually(lambda: frames.seen)
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        await client.infer("echo", inputs(), headers=headers)
    frames.deliver_dropped()
    await first
    metrics = (await fleet.router.whole.metrics()).decode()
    for model, status in (("echo", "success"), ("", "rejected")):
        assert (
            f'{{endpoint="completions",model="{model}",request_type="stream",status="{status}"}} 1.0'
            in metrics
        )
    assert not fleet.router.access.open_requests


async def test_metadata_has_a_limit(connect):
    client = await connect()
    assert await client.is_server_live(headers={"x-a": "b" * 30_000})
    with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*limit"):
        await client.is_server_live(headers={"x-a": "b" * 40_000})


@pytest.mark.parametrize(("limit", "value"), [("HANDSHAKE_TIMEOUT_S", 0.2), ("MAX_CONNECTIONS", 1)])
async def test_a_silent_or_surplus_connection_is_closed(start_input, monkeypatch, limit, value):
    monkeypatch.setattr(grpc_server, limit, value)
    server = await start_input("grpc", http_port=0, grpc_metrics_port=None)
    port = int(server.url.rpartition(":")[2])
    links = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]
    ends = [asyncio.create_task(reader.read()) for reader, _ in links]
    closed, _ = await asyncio.wait(ends, timeout=15, return_when=asyncio.FIRST_COMPLETED)
    for _, writer in links:
        writer.close()
    await asyncio.gather(*ends, return_exceptions=True)
    assert closed
