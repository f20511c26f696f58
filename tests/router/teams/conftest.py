import pytest

from kvroute_router.settings import watched_file
from tests.router.api.conftest import serve as serve
from tests.support.teams import replace_file, rollout


@pytest.fixture(autouse=True)
def edits_apply_at_once(monkeypatch):
    monkeypatch.setattr(watched_file, "_CHECK_INTERVAL_S", 0)


@pytest.fixture
def aliases(tmp_path):
    replace_file(tmp_path / "aliases.toml", rollout(0))
    return tmp_path / "aliases.toml"


@pytest.fixture
def keys(tmp_path):
    """Takes each key's further lines by the key's text, which is also its tenant's name."""

    def write(**lines):
        tables = [f'[[keys]]\nkey = "sk-{name}"\ntenant = "{name}"\n{more}\n' for name, more in lines.items()]
        replace_file(tmp_path / "keys.toml", "".join(tables))
        return str(tmp_path / "keys.toml")

    return write
