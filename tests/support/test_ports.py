import socket
import subprocess
import sys
from pathlib import Path

from tests.support.ports import BLOCK_SIZE, PORTS, free_port

COUNT = BLOCK_SIZE + 10


def test_two_processes_never_get_the_same_port():
    ours = {free_port() for _ in range(COUNT)}
    program = f"from tests.support.ports import free_port; print(*(free_port() for _ in range({COUNT})))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert len(ours | set(map(int, output.split()))) == 2 * COUNT


def test_the_kernel_gives_out_other_ports():
    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            assert listener.getsockname()[1] not in PORTS
