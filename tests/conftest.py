import gc
import logging
import os
import sys

import pytest
from hypothesis import settings

# Set before torch loads, and inherited: tests run side by side, and threads that share cores only spin.
os.environ["OMP_NUM_THREADS"] = "1"
# Rarer collections: with torch imported, a full one is slow enough for heartbeats to be missed.
gc.set_threshold(50_000)
# Triton too reads this as it loads. Only `-m gpu` compiles the kernels for a card.
os.environ.setdefault("TRITON_INTERPRET", "0" if "gpu" in sys.argv else "1")
pytest.register_assert_rewrite("tests.support")

from tests.support.fleet import Fleet  # noqa: E402
from tests.support.nats_server import NatsServer  # noqa: E402

# Seeded, and with no deadline that a busy machine could miss.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests also wait. Beyond six, the longest file sets the time."""
    return min(os.cpu_count() + 1, 6)


@pytest.fixture(autouse=True)
def default_log_levels():
    """A command that runs in this process sets them, and a later test would capture more lines."""
    yield
    for name in ("kvroute", "kvroute_protocols", "kvroute_router", "kvroute_worker", "kvroute_harness"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
async def fleet():
    """An empty fleet on the in-memory bus. The index, zero and prediction checks run when the test ends."""
    async with Fleet() as fleet:
        yield fleet


@pytest.fixture
def make_nats(tmp_path):
    """Makes servers from configuration text, not yet started, and ends them with the test."""
    servers = []

    def make(config=""):
        servers.append(NatsServer(tmp_path, config))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture
def nats(make_nats):
    return make_nats().start()
