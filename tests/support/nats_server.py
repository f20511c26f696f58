"""A real nats-server on a loopback port."""

import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.ports import free_port


def cluster_configs(num_nodes):
    ports = [free_port() for _ in range(num_nodes)]
    routes = ", ".join(f"nats-route://127.0.0.1:{port}" for port in ports)
    return [f"cluster {{ name: test, listen: 127.0.0.1:{port}, routes: [{routes}] }}" for port in ports]


class NatsServer:
    def __init__(self, folder, config=""):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.config = Path(folder, f"nats-{self.port}.conf")
        self.config.write_text(f"listen: 127.0.0.1:{self.port}\n{config}\n")
        self.process = None

    def start(self):
        program = shutil.which("nats-server") or shutil.which("nats-server", path=Path(sys.executable).parent)
        if program is None:
            pytest.fail("These tests need nats-server. Run them with `make test`, which provides it.")
        log = self.config.with_suffix(".log")
        self.process = subprocess.Popen([program, "-c", self.config, "-l", log])
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        pytest.fail(f"nats-server did not start: {log.read_text() if log.exists() else 'no log'}")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
