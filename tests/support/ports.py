"""Loopback ports that no other test process is given, in this checkout or in another."""

import socket

# Below the ports that Linux and macOS give to outgoing connections and to listeners on port 0.
PORTS = range(12288, 32768)
BLOCK_SIZE = 128


def _bind(port):
    """Without SO_REUSEADDR, so that a port with connections still closing counts as taken."""
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def _own_ports():
    # A block belongs to the process that holds its first port, until that process ends.
    held = []
    for first in PORTS[::BLOCK_SIZE]:
        if holder := _bind(first):
            held.append(holder)
            for port in range(first + 1, first + BLOCK_SIZE):
                if probe := _bind(port):
                    probe.close()
                    yield port
    raise RuntimeError(f"Every port in {PORTS} is taken.")


_ports = _own_ports()


def free_port():
    return next(_ports)
