import pytest

from tests.support.compose import copy_deploy


@pytest.fixture
def deploy(tmp_path):
    """A copy of deploy/, for a test to add settings to."""
    return copy_deploy(tmp_path)
