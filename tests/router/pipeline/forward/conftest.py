from contextlib import AsyncExitStack

import pytest

from tests.support.engine_site import open_site


@pytest.fixture
async def make_site(tmp_path):
    """Takes the router's settings by name."""
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(open_site(tmp_path, **settings))


@pytest.fixture
async def site(make_site):
    return await make_site()


@pytest.fixture
def keys(tmp_path):
    """A file in which the tenants a and b have the keys key-a and key-b."""
    path = tmp_path / "keys.toml"
    path.write_text("".join(f'[[keys]]\nkey = "key-{name}"\ntenant = "{name}"\n' for name in "ab"))
    return str(path)
