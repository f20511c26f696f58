"""Whether a request comes from someone on this machine. Without keys, this guards the admin routes."""

import ipaddress
import os
import socket
import struct
import sys
from urllib.parse import urlsplit

from starlette.types import Scope

Headers = dict[bytes, bytes]

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")
# Distributions give people the ids from 1,000 on, and daemons those below or `nobody`.
_FIRST_PERSON_UID, _NOBODY_UID = 1000, 65534
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20


def is_local(scope: Scope, headers: Headers) -> bool:
    """Return whether a request is from this machine, and not by way of a proxy or another site's page."""
    host = headers.get(b"host", b"").decode("latin-1")
    try:
        # A page can point its own name at 127.0.0.1, so the name that was asked for must be ours too.
        names = [(scope.get("client") or [""])[0], urlsplit(f"//{host}").hostname or ""]
        origin = urlsplit(headers[b"origin"].decode("latin-1")).netloc if b"origin" in headers else host
        on_loopback = all(name == "localhost" or _is_own_address(name) for name in names)
    except ValueError:
        return False
    return (
        on_loopback
        and origin == host
        and headers.get(b"sec-fetch-site", b"none") in (b"none", b"same-origin")
        and not _is_from_proxy(scope, headers)
    )


def is_loopback_host(host: str) -> bool:
    """Return whether a server that listens on `host` can be reached only from this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_own_address(name: str) -> bool:
    address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    return address.is_loopback or address.is_unspecified


def _is_from_proxy(scope: Scope, headers: Headers) -> bool:
    # A bare proxy_pass in nginx adds no header and puts our address in Host, but speaks HTTP/1.0.
    if scope["http_version"] == "1.0" or any(name.startswith(_PROXY_HEADERS) for name in headers):
        return True
    # Told to speak HTTP/1.1, it sends just what curl would. Only its account gives it away.
    uid = socket_owner(scope["client"], scope["server"])
    return uid is not None and uid not in (0, os.geteuid()) and not _FIRST_PERSON_UID <= uid != _NOBODY_UID


def socket_owner(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the user at the client's end of a local connection, if the kernel says (sock_diag(7))."""
    if sys.platform != "linux":
        return None
    source, target = (ipaddress.ip_address(host).packed for host, _ in (client, server))
    family, any_state, no_cookie = (
        socket.AF_INET if len(source) == 4 else socket.AF_INET6,
        2**32 - 1,
        b"\xff" * 8,
    )
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, any_state)
    query += struct.pack("!HH16s16s4x8s", client[1], server[1], source, target, no_cookie)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, 1) + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = struct.unpack_from("=II", reply, 80)
    # A socket that has been closed belongs to no one, and may read as root's.
    return int(uid) if inode else _NOBODY_UID
