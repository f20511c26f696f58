"""Real processes on a real NATS server, for the benchmarks and the stress tests."""

import json
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager, contextmanager

from tests.support.nats_server import NatsServer
from tests.support.processes import KVROUTE, START_TIMEOUT_S, Deployment
from tests.support.waiting import eventually


@contextmanager
def deployment():
    with tempfile.TemporaryDirectory() as folder:
        nats = NatsServer(folder).start()
        try:
            with Deployment(folder, nats.url) as processes:
                yield processes
        finally:
            nats.kill()


@asynccontextmanager
async def router(processes, workers, num_workers, *flags):
    """Its URL, once it serves all of the `workers` process's workers."""
    process = processes.router("--drain-delay", 0, *flags)

    async def serving():
        for each in (process, workers):
            if each.popen.poll() is not None:
                raise SystemExit(each.log)
        status, health = await processes.call(process, "/health")
        return status == 200 and len(health["instances"]) == num_workers

    await eventually(serving, START_TIMEOUT_S)
    yield process.url
    process.signal(signal.SIGTERM)
    await process.exit_status()


def run_json(*arguments):
    """The last run that a `kvroute` command prints."""
    command = [KVROUTE, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
