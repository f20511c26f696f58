"""Attaches a ZeroMQ socket to an endpoint, as an engine has stated it."""

import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

# ZeroMQ frees the port of a feed that was just closed a moment later, in a thread of its own.
_BIND_WAITS_S = (0.0, 0.01, 0.05)
_WILDCARDS = ("*", "0.0.0.0", "::")


def connect(opened: zmq.asyncio.Socket, endpoint: str, engine_host: str) -> None:
    host, port = _host_and_port(endpoint)
    if port:
        host = engine_host if host in _WILDCARDS else host
        opened.setsockopt(zmq.IPV6, ":" in host)
        endpoint = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    opened.connect(endpoint)


async def listen_or_connect(opened: zmq.asyncio.Socket, endpoint: str, engine_host: str) -> None:
    """Listen if the endpoint is a free address of this machine, which an engine dials; else connect."""
    host, port = _host_and_port(endpoint)
    for wait_s in _BIND_WAITS_S if port and host not in _WILDCARDS else ():
        await asyncio.sleep(wait_s)
        with suppress(zmq.ZMQError, OSError, UnicodeError):
            found = await asyncio.get_running_loop().getaddrinfo(host, port, family=socket.AF_INET)
            opened.bind(f"tcp://{found[0][4][0]}:{port}")
            return
    connect(opened, endpoint, engine_host)


def _host_and_port(endpoint: str) -> tuple[str, int]:
    """Split an endpoint. The port is 0 for anything but TCP."""
    parts = urlsplit(endpoint)
    return (parts.hostname or "", parts.port or 0) if parts.scheme == "tcp" else ("", 0)
