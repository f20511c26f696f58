import pytest

from kvroute_worker.sidecar import feed
from tests.support.engine_site import open_site


@pytest.fixture
async def site(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "CHECK_INTERVAL_S", 0.05)
    monkeypatch.setattr(feed, "REPLAY_TIMEOUT_S", 0.5)
    async with open_site(tmp_path) as site:
        yield site
