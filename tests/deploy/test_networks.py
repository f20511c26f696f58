"""Clusters with IPv6, without it, and with an old certificate authority."""

import asyncio
import errno
import os
import socket
import ssl
import sys
from contextlib import asynccontextmanager

import pytest

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_router.access.local import socket_owner
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.settings.http import HttpSettings
from kvroute_worker.reporting.metrics import serve_metrics
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.sidecar.discovery import kubernetes_api
from kvroute_worker.sidecar.discovery.source import SourceError
from tests.support.images import need, run


@asynccontextmanager
async def router_port(host):
    server = HttpServer(HttpSettings(http_host=host, http_port=0))
    assert server.url == f"http://127.0.0.1:{server.port}"
    yield server.port
    await server.stop()


@asynccontextmanager
async def metrics_port(host):
    settings = MetricsSettings(worker_metrics_host=host, worker_metrics_port=0)
    async with serve_metrics(settings, MemoryBus()) as metrics:
        yield metrics.port


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")


@pytest.mark.parametrize("listener", [router_port, metrics_port])
async def test_the_ipv6_wildcard_takes_both_families(ipv6, listener):
    async with listener("::") as port:
        for host in ("::1", "127.0.0.1"):
            socket.create_connection((host, port)).close()


@pytest.mark.parametrize("listener", [router_port, metrics_port])
async def test_the_ipv6_wildcard_takes_ipv4_on_a_kernel_without_ipv6(monkeypatch, listener):
    class Ipv4Socket(socket.socket):
        def __init__(self, family=-1, *rest, **options):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
            super().__init__(family, *rest, **options)

    monkeypatch.setattr(socket, "socket", Ipv4Socket)
    async with listener("::") as port:
        socket.create_connection(("127.0.0.1", port)).close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux names the owner of a socket.")
async def test_the_owner_of_an_ipv4_client_is_known_on_a_port_for_both_families(ipv6):
    """The admin routes tell a local proxy from curl by its owner."""
    server = HttpServer(HttpSettings(http_host="::", http_port=0))
    with socket.create_connection(("127.0.0.1", server.port)), server.listener.accept()[0] as accepted:
        assert socket_owner(accepted.getpeername()[:2], accepted.getsockname()[:2]) == os.geteuid()
    await server.stop()


@pytest.mark.parametrize("in_a_pod", [True, False])
async def test_an_api_server_whose_certificate_has_no_key_identifiers_is_verified_as_kubectl_would(
    tmp_path, monkeypatch, in_a_pod
):
    def default_of_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    def certify(name, flags=""):
        words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {flags}"
        run(need("openssl"), *words.split(), "-keyout", f"{name}.key", "-out", f"{name}.crt", cwd=tmp_path)

    certify("ca")
    extensions = ("subjectAltName=IP:127.0.0.1", "authorityKeyIdentifier=none", "basicConstraints=CA:FALSE")
    certify("server", " -addext ".join(["-CA ca.crt -CAkey ca.key", *extensions]))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        port = server.sockets[0].getsockname()[1]
        (tmp_path / "token").write_text("token")
        (tmp_path / "config").write_text(
            "current-context: x\ncontexts: [{name: x, context: {cluster: c}}]\nclusters: [{name: c, "
            f"cluster: {{server: 'https://127.0.0.1:{port}', certificate-authority: ca.crt}}}}]\n"
        )
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / ("none" if in_a_pod else "config")))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
        monkeypatch.setattr(kubernetes_api, "SERVICE_ACCOUNT", tmp_path)
        monkeypatch.setattr(ssl, "create_default_context", default_of_python_3_13)
        async with kubernetes_api.KubernetesApi().call("GET", "/") as reply:
            assert reply.status == 200
        certify("ca")
        with pytest.raises(SourceError, match="CERTIFICATE_VERIFY_FAILED"):
            async with kubernetes_api.KubernetesApi().call("GET", "/"):
                pass
