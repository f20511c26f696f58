"""Real nginx in front of a router, with the configuration that docs/operations.md gives."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from kvroute_router.access.local import socket_owner
from tests.support.clients import openai_client
from tests.support.images import need
from tests.support.ports import free_port
from tests.support.waiting import eventually

MANUAL = Path(__file__).parents[3] / "docs" / "operations.md"
DOCUMENTED = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.S)[1]
BARE = "location /llm/ { proxy_pass http://127.0.0.1:8000/; }"
SILENT = BARE.replace("}", 'proxy_http_version 1.1; proxy_set_header Connection ""; }')


@contextlib.asynccontextmanager
async def nginx(location, site, folder):
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        "daemon off; pid nginx.pid; events {} http { access_log off; client_body_buffer_size 4m;"
        + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; {location.replace(':8000', f':{site.server.port}')} }} }}"
    )
    process = subprocess.Popen([need("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    try:
        await eventually((folder / "nginx.pid").exists)
        yield f"http://127.0.0.1:{port}/llm"
    finally:
        process.terminate()
        await asyncio.to_thread(process.wait)


async def test_the_documented_configuration_streams_and_takes_large_bodies_and_the_admin_key(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "t"\nadmin = true')
    site = await serve(workers={"echo_delay_ms": 50}, root_path="/llm", api_keys=str(keys))
    async with nginx(DOCUMENTED, site, tmp_path) as url, openai_client(url) as client:
        chat = client.with_options(api_key="k").chat.completions
        async with await chat.create(**site.body("x" * 1000), stream=True) as stream:
            await anext(stream)
            assert site.router.access.open_requests, "nginx held the stream back until its end"
        await eventually(site.is_idle)
        async with aiohttp.ClientSession(headers={"x-api-key": "k"}) as http:
            large = {**site.body("hi"), "metadata": {"padding": "x" * (2 << 20)}}
            assert (await http.post(f"{url}/v1/chat/completions", json=large)).status == 200
            for path in ("/dashboard", "/admin/overview"):
                assert (await http.get(url + path)).status == 200


@pytest.mark.parametrize("location", [DOCUMENTED, BARE, SILENT], ids=["documented", "bare", "silent"])
async def test_without_keys_nginx_publishes_inference_but_no_admin_route(serve, tmp_path, location):
    if location is SILENT and (os.geteuid() != 0 or sys.platform != "linux"):
        pytest.skip("Only root can start nginx under an account of its own, and only Linux names it.")
    site = await serve(root_path="/llm")
    async with nginx(location, site, tmp_path) as url, aiohttp.ClientSession() as http:
        assert (await http.post(f"{url}/v1/chat/completions", json=site.body())).status == 200
        assert (await http.get(f"{url}/admin/workers")).status == 403
        assert (await http.post(f"{url}/admin/policy", json={"policy": "random"})).status == 403
    assert (await site.http.get("/admin/workers")).status == 200


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux names the owner of a socket.")
def test_a_connection_belongs_to_its_user_only_while_it_is_open():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), client.getpeername()
            assert socket_owner(*ends) == os.geteuid()
        assert socket_owner(*ends) == 65534
