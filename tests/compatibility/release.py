"""The released code, taken from git's history, and the files that it wrote."""

import os
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
# By commit, the folder of what each release wrote.
RELEASES = {"11d5d5b": RELEASED, "53528f5": RELEASED / "53528f5"}
_FOLDERS = ("protocols", "router", "worker", "harness")


def unpack(folder, commit):
    command = ["git", "archive", commit, "kvroute", *_FOLDERS]
    archive = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def environment(source):
    """Puts the packages under `source` ahead of those installed, and leaves `tests` within reach."""
    paths = [source, *(source / name for name in _FOLDERS), REPOSITORY]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
