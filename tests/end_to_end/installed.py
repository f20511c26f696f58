"""`make test-install`: kvroute installed outside the checkout, as users install it.

The file's name keeps it out of `make test`, since each environment takes a minute to build.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.tutorial import INSTALL, STEPS, check_gain_on_stand_ins
from tests.support.processes import Deployment
from tests.support.tiny_models import SMOLLM2

CHECKOUT = Path(__file__).parents[2]
CHAT = {"model": SMOLLM2, "messages": [{"role": "user", "content": "What is 2 + 2? " * 20}], "max_tokens": 4}

pytestmark = pytest.mark.timeout(1200)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def pip(bin_folder, *arguments):
    return run(sys.executable, "-m", "pip", "--python", bin_folder / "python", *arguments)


def install(environment, *requirements):
    if not environment.exists():
        run(sys.executable, "-m", "venv", "--without-pip", environment)
    pip(environment / "bin", "install", "--no-compile", *requirements)
    return environment / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--installer", "uv", "--wheel", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


async def ask_twice(deployment, router):
    await deployment.ready(router, 1)
    replies = [(await deployment.ask(router, **CHAT))[0] for _ in range(2)]
    assert replies[1].choices[0].message.content and replies[1].usage.prompt_tokens_details.cached_tokens
    await deployment.check(router)


async def test_without_extras_a_router_and_mock_workers_run_on_the_newest_tokenizers(wheel, tmp_path, nats):
    # With uv, which is quicker. The test of the router's image installs the same with pip.
    uv, bin_folder = (sys.executable, "-m", "uv"), tmp_path / "plain/bin"
    run(sys.executable, "-m", "venv", "--without-pip", bin_folder.parent)
    requirements = wheel, "tokenizers>=1", "pytest", "pytest-asyncio", "pytest-timeout"
    run(*uv, "pip", "install", "--python", bin_folder / "python", *requirements)
    assert "torch" not in pip(bin_folder, "freeze")
    with Deployment(tmp_path, nats.url) as deployment:
        outside = {"program": bin_folder / "kvroute", "cwd": tmp_path}
        deployment.worker("--engine", "mock", **outside)
        await ask_twice(deployment, deployment.router(**outside))
    # transformers excludes tokenizers 1.x, so this is the only place where the text tests meet it.
    text_tests = CHECKOUT / "tests/router/text"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    run(
        bin_folder / "pytest",
        "-p",
        "no:cacheprovider",
        text_tests,
        "--confcutdir",
        text_tests,
        env=environment,
    )


async def test_with_the_torch_extra_serve_answers_from_a_wheel_and_from_git(wheel, tmp_path):
    # Older releases of pip refuse a URL with no host.
    for source in (wheel.as_uri(), f"git+file://localhost{CHECKOUT}"):
        bin_folder = install(
            tmp_path / "torch", f"kvroute[torch] @ {source}", "-c", CHECKOUT / "constraints.txt"
        )
        with Deployment(tmp_path) as deployment:
            await ask_twice(deployment, deployment.serve(program=bin_folder / "kvroute", cwd=tmp_path))
        pip(bin_folder, "uninstall", "--yes", "kvroute")


async def test_the_whole_tutorial_runs_in_a_clone_and_again_from_git_without_torch(tmp_path):
    run("git", "clone", CHECKOUT, clone := tmp_path / "clone")
    await check_gain_on_stand_ins([INSTALL, *STEPS], clone, Path(sys.executable).resolve().parent)
    pip(clone / ".venv/bin", "uninstall", "--yes", "kvroute")
    bin_folder = install(clone / ".venv", f"kvroute @ git+file://localhost{CHECKOUT}")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    await check_gain_on_stand_ins(STEPS, elsewhere, bin_folder)
