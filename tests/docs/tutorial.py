"""Follows docs/tutorial.md in one shell. Only the addresses change."""

import os
import re
import signal
from contextlib import suppress

from tests.docs.pages import CHECKOUT, fenced
from tests.support.nats_server import free_port
from tests.support.processes import Process
from tests.support.random_model import MODEL, default_model_folder
from tests.support.stand_in_engine import StandInEngine

INSTALL, *STEPS = fenced(CHECKOUT / "docs/tutorial.md", "sh")


async def follow(steps, engines, folder, programs):
    """All that the commands printed. Each must succeed, and the last must stop what the others started."""
    addresses = {f"http://gpu-{number}:8000": engine.url for number, engine in enumerate(engines, 1)}
    addresses |= {port: str(free_port()) for port in ("8100", "8101")}
    script = re.sub("|".join(addresses), lambda found: addresses[found[0]], "".join(steps)) + "wait\n"
    variables = os.environ | {"PATH": f"{programs}:{os.defpath}"}
    shell = Process(
        ["bash", "-eo", "pipefail", "-c", script], folder / "shell.log", cwd=folder, env=variables
    )
    try:
        assert await shell.exit_status(600) == 0, shell.log
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.popen.pid, signal.SIGKILL)
    return shell.log


async def check_gain_on_stand_ins(steps, folder, programs):
    options = {"model": MODEL, "root": default_model_folder(), "num_pages": 4096}
    async with StandInEngine(**options) as first, StandInEngine(**options) as second:
        output = await follow(steps, [first, second], folder, programs)
    round_robin, kvroute = map(float, re.search(r"Hit rate +([\d.]+)% +([\d.]+)%", output).groups())
    assert kvroute > round_robin + 5, output
    assert not re.search(r"\b(FAIL|WARN)\b", output) and '"misses"' in output, output
    assert "round-robin" in (folder / "comparison.html").read_text()
