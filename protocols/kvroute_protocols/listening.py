"""Opens the listening TCP sockets of routers and workers, so that all read a host in the same way."""

import socket


def listen_on(host: str, port: int, backlog: int | None = None) -> socket.socket:
    """Return a socket that listens on one address of `host`, or raise OSError or UnicodeError.

    `::` takes both IPv6 and IPv4, or only IPv4 where the kernel has no IPv6, so it suits every cluster.
    """
    # IPv4 first: "localhost" should mean the address that most clients try.
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    takes_both = address[0] == "::"
    if takes_both and not socket.has_dualstack_ipv6():
        return listen_on("0.0.0.0", port, backlog)
    return socket.create_server(address, family=family, backlog=backlog, dualstack_ipv6=takes_both)
