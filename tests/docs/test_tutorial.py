from pathlib import Path

from tests.docs.tutorial import STEPS, check_gain_on_stand_ins
from tests.support.processes import KVROUTE


async def test_the_tutorial_shows_a_gain(tmp_path):
    """Without its first step, the installation, which `make test-install` runs too."""
    await check_gain_on_stand_ins(STEPS, tmp_path, Path(KVROUTE).parent)
