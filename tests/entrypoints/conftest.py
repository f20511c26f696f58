import pytest

from tests.support.entrypoints import Program


@pytest.fixture
async def program(monkeypatch):
    monkeypatch.setenv("KVROUTE_TOKEN_ECHO_DELAY_MS", "0")
    async with Program() as program:
        yield program
