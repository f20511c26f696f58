"""Each source of engines by itself. `make test-deploy` has them on a real API server and DNS."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web

from kvroute_protocols.errors import UserError
from kvroute_worker.sidecar.discovery import dns, file, kubernetes, watch
from kvroute_worker.sidecar.discovery.deletion_cost import ANNOTATION, write_deletion_costs
from kvroute_worker.sidecar.discovery.kubernetes import EndpointSlice, listing_of
from kvroute_worker.sidecar.discovery.kubernetes_api import RefusedError, Status
from kvroute_worker.sidecar.discovery.source import Engine, SourceError
from kvroute_worker.sidecar.discovery.watch import Watch
from tests.support.waiting import eventually

A, B = "http://a:8000", "http://b:8000"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for module, name in (
        (file, "POLL_S"),
        (dns, "POLL_S"),
        (watch, "RETRY_S"),
        (kubernetes, "_PAUSE_BETWEEN_WATCHES_S"),
    ):
        monkeypatch.setattr(module, name, 0.02)


@asynccontextmanager
async def watching(name):
    """`seen` has each list that it has told of, as sorted URLs."""
    each = Watch(name)
    each.seen = []
    task = asyncio.create_task(each.run(lambda: each.seen.append(sorted(e.url for e in each.listing.ready))))
    try:
        await each.has_tried.wait()
        yield each
        assert not task.done()
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n{B}".encode(),
        f"\ufeff# ours\r\n\r\n  {A}/v1/  # the first\r\n{B}\r\n{B}\r\n".encode(),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"# caf\xe9\nHTTP://a:8000\n{B}\n".encode("latin-1"),
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "engines").write_bytes(content)
    async with watching(f"file:{path}") as source:
        assert source.seen == [[A, B]]


async def test_a_file_that_is_bad_or_missing_or_being_written_leaves_the_last_list(tmp_path):
    (path := tmp_path / "engines").write_text(A)
    async with watching(f"file:{path}") as source:
        path.write_text(f"{B}\nb:8000\n")
        await eventually(lambda: "line 2: 'b:8000' is not an HTTP address" in source.problem)
        since = source.problem_since
        path.unlink()
        await eventually(lambda: "No such file" in source.problem)
        assert source.problem_since == since
        path.write_text("".join(f"http://a:{port}\n" for port in range(1, watch.MAX_ENGINES + 2)))
        await eventually(lambda: "more than 1024 engines" in source.problem)

        texts, read = [B, B, "", "", "", "http://a:80", A], source.source._read
        source.source._read = lambda: texts.pop(0) if texts else read()
        path.write_text(A)
        await eventually(lambda: len(source.seen) == 3)
        path.write_text("")
        await eventually(lambda: source.seen == [[A], [B], [A], []] and not source.problem)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vllm:8000", "file:PATH, dns:NAME:PORT or k8s:"),
        ("dns:vllm", "must be written"),
        ("dns:vllm:70000", "1 to 65535"),
        ("k8s:vllm:8000", "must be written"),
        ("k8s:../x:8000", "must be written"),
        ("k8s:ml/vllm:8000", "no kubeconfig"),
        ("file:none", "No such file"),
        ("file:.", "Is a directory"),
    ],
)
def test_a_source_that_can_never_work_is_refused_at_the_start(name, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "none")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(UserError, match=words):
        Watch(name)


async def test_dns_counts_an_engine_with_two_families_once_and_outlasts_its_resolver(monkeypatch):
    addresses = ["fd00::1", "10.0.0.1"]

    def resolve(name, port, *_):
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET6 if ":" in a else socket.AF_INET, 1, 6, "", (a, port)) for a in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    async with watching("dns:vllm.ml:8000") as source:
        addresses.clear()
        await eventually(lambda: "Temporary failure" in source.problem)
        addresses.append("fd00::1")
        await eventually(lambda: source.seen == [["http://10.0.0.1:8000"], ["http://[fd00::1]:8000"]])


def a_slice(name, *pods, family="IPv4", port=8000):
    """Each Pod is its name, its address and its conditions."""
    endpoints = [
        {"addresses": [at], "conditions": conditions, "targetRef": {"kind": "Pod", "name": pod, "uid": pod}}
        for pod, at, conditions in pods
    ]
    return {
        "metadata": {"name": name},
        "addressType": family,
        "endpoints": endpoints or None,
        "ports": [{"name": "http", "port": port}] if pods else None,
    }


@pytest.mark.parametrize("port", [8000, "http"])
def test_slices_amount_to_each_pod_once(port):
    ready, unready = {"ready": True}, {"ready": False}
    slices = msgspec.convert(
        [
            a_slice("six", ("a", "fd00::1", ready), family="IPv6"),
            a_slice("one", ("a", "10.0.0.1", {}), ("b", "10.0.0.2", unready), ("c", "10.0.0.3", unready)),
            a_slice("two", ("b", "10.0.0.2", ready), ("d", "10.0.0.4", ready | {"terminating": True})),
            a_slice("empty"),
        ],
        list[EndpointSlice],
    )
    listing = listing_of(slices, port)
    assert listing.ready == {
        Engine("http://10.0.0.1:8000", "a", "a"),
        Engine("http://10.0.0.2:8000", "b", "b"),
    }
    assert listing.unready == {Engine("http://10.0.0.3:8000", "c", "c")}
    assert "no such Service" in listing_of([], port).problem
    with pytest.raises(SourceError, match=r"port 8000 \(http\) of its Pods, not to 80"):
        listing_of(slices, 80)


async def test_a_watch_outlasts_an_old_version_a_replaced_token_and_garbage(tmp_path, monkeypatch):
    items, lines, token = [a_slice("one", ("a", "a", {}))], asyncio.Queue(), "first"

    async def answer(request):
        if request.headers["authorization"] != f"Bearer {token}":
            return web.json_response({"kind": "Status", "message": "Unauthorized"}, status=401)
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": items})
        assert request.query["resourceVersion"] == "7"
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await lines.get():
            await response.write(json.dumps(line).encode() + b"\n")
        return response

    app = web.Application()
    app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/ml/endpointslices", answer)
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    (tmp_path / "token").write_text(token)
    (tmp_path / "config").write_text(
        "current-context: x\ncontexts: [{name: x, context: {cluster: c, user: u}}]\n"
        f"clusters: [{{name: c, cluster: {{server: 'http://127.0.0.1:{runner.addresses[0][1]}'}}}}]\n"
        "users: [{name: u, user: {tokenFile: token}}]\n"
    )
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    try:
        async with watching("k8s:ml/vllm:8000") as source:
            # Longer than aiohttp's usual limit on a line.
            large = a_slice("two", ("b", "b", {})) | {"padding": "x" * 2**20}
            lines.put_nowait({"type": "ADDED", "object": large})
            lines.put_nowait({"type": "DELETED", "object": items[0]})
            lines.put_nowait({"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "old"}})
            await eventually(lambda: source.seen == [[A], [A, B], [B], [A]])
            assert not source.problem

            token = "second"
            lines.put_nowait("garbage")
            await eventually(lambda: "401 (Unauthorized)" in source.problem)
            items.append(large)
            (tmp_path / "token").write_text(token)
            await eventually(lambda: source.seen[4:] == [[A, B]] and not source.problem)
    finally:
        await runner.cleanup()


async def test_a_source_that_lists_nothing_says_so_once(tmp_path, caplog):
    (path := tmp_path / "engines").write_text("# None yet.\n")
    async with watching(f"file:{path}") as source:
        path.write_text(A)
        await eventually(lambda: source.seen == [[], [A]])
    assert caplog.text.count("lists no engine") == 1


async def test_a_deletion_cost_is_written_when_it_changes_and_only_if_that_is_allowed(caplog):
    caplog.set_level("INFO")
    stakes, patches, refusals = {Engine(A, "a", "uid"): 1000, Engine(B): 5}, [], [403, 403]

    @asynccontextmanager
    async def call(method, path, json):
        if refusals:
            raise RefusedError(Status(refusals.pop()))
        patches.append((path, json["metadata"]["uid"], json["metadata"]["annotations"][ANNOTATION]))
        yield

    def tokens_at_stake():
        stakes[Engine(A, "a", "uid")] += 1
        return stakes

    source = SimpleNamespace(namespace="ml", api=SimpleNamespace(call=call))
    task = asyncio.create_task(write_deletion_costs(source, tokens_at_stake, 0.001))
    await eventually(lambda: len(patches) >= 2)
    task.cancel()
    assert patches[:2] == [("/api/v1/namespaces/ml/pods/a", "uid", cost) for cost in ("10", "11")]
    assert caplog.text.count("Without the right") == 1
