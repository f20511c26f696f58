"""The released code, taken from git's history, and the files that it wrote."""

import os
import subprocess
import sys
from pathlib import Path

COMMIT = "11d5d5b"
REPOSITORY = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
_FOLDERS = ("protocols", "router", "worker", "harness")
_PROGRAM = f"""#!{sys.executable}
import contextlib, importlib, sys, kvroute.cli, kvroute_protocols, kvroute_router, kvroute_worker
for module in (kvroute.cli, kvroute_protocols, kvroute_router, kvroute_worker):
    print("Imported", module.__file__, flush=True)
with contextlib.suppress(ImportError):
    # So that today's workers ask for several streams even for a mock's few bytes.
    importlib.import_module("kvroute_worker.transfer.messages").LARGE_TRANSFER_BYTES = 1
sys.exit(kvroute.cli.main())
"""


def is_in_history():
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    try:
        return subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def unpack(folder, commit=COMMIT):
    command = ["git", "archive", commit, "kvroute", *_FOLDERS]
    archive = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def environment(source):
    """Puts the packages under `source` ahead of those installed, and leaves `tests` within reach."""
    paths = [source, *(source / name for name in _FOLDERS), REPOSITORY]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def write_program(folder):
    """A `kvroute` command that first says where its code came from."""
    program = Path(folder, "traced-kvroute")
    program.write_text(_PROGRAM)
    program.chmod(0o755)
    return program
