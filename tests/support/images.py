"""deploy/Dockerfile without Docker: an image is a folder, and its absolute paths are moved under it."""

import argparse
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kvroute.flags import add_flags, read_settings

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "helm/kvroute"
_CONTAINER_PATH = re.compile(
    r"(?<![\w./:}-])/(?=(?:opt/venv|secrets|models|aliases|usage|prometheus|etc/nats|etc/prometheus)\b)"
)


def need(program):
    """Its path. Only CI must have it."""
    if path := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        return path
    reason = f"This test needs {program}. Install it, or see scripts/ensure-deploy-tools.sh."
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def read_command(words, variables):
    """The settings of `kvroute WORDS`, as the command itself reads them."""
    settings_type = importlib.import_module(f"kvroute.commands.{words[0]}").Settings
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser, settings_type)
    return read_settings(settings_type, vars(parser.parse_intermixed_args(words[1:])), variables)


def under(root, text):
    return _CONTAINER_PATH.sub(lambda _: f"{root}/", text)


@dataclass
class Stage:
    """With all that it inherits from the stages before it."""

    steps: list = field(default_factory=list)

    def all(self, instruction):
        return [rest for name, rest in self.steps if name == instruction]

    def variables(self, instruction):
        return dict(word.split("=", 1) for rest in self.all(instruction) for word in shlex.split(rest))

    def words(self, instruction):
        """Of the last ENTRYPOINT, CMD or HEALTHCHECK."""
        return json.loads("[" + self.all(instruction)[-1].partition("[")[2])

    def copies(self):
        """(stage or None, source, destination)"""
        for rest in self.all("COPY"):
            *flags, source, destination = rest.split()
            yield dict(flag.split("=") for flag in flags).get("--from"), source, destination


def read_stages():
    stages, stage = {}, Stage()
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = Stage(list(stages.get(parent, Stage()).steps))
        elif instruction not in ("", "#"):
            stage.steps.append((instruction, rest))
    return stages


def make_context(folder):
    """What .dockerignore lets through. It must be a list of exceptions to `*`."""
    rules = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*" and all(rule.startswith(("!", "**/")) for rule in rules[1:])
    ignore = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    folder.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=ignore)
        else:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    return folder


def install(target, root, **arguments):
    """Runs the steps of the stage from which `target` takes its Python environment, and returns that."""
    stages, context = read_stages(), make_context(root / "context")
    [(name, venv)] = [(name, source) for name, source, _ in stages[target].copies() if name]
    stage = stages[name]
    workdir = root / stage.all("WORKDIR")[-1].lstrip("/")
    workdir.mkdir()
    # The base image's `python`: one without our packages.
    (root / "bin").mkdir()
    (root / "bin/python").symlink_to(Path(sys.executable).resolve())
    environment = os.environ | stage.variables("ENV") | stage.variables("ARG") | arguments
    environment["PATH"] = f"{root / 'bin'}:{os.defpath}"
    environment.pop("PYTHONPATH", None)
    for instruction, rest in stage.steps:
        if instruction == "RUN":
            run("sh", "-c", under(root, rest), cwd=workdir, env=environment)
        elif instruction == "COPY":
            source, destination = rest.split()
            if (context / source).is_dir():
                shutil.copytree(context / source, workdir / destination, dirs_exist_ok=True)
            else:
                shutil.copy(context / source, workdir / destination)
    # An image has neither, so nothing may still depend on them.
    shutil.rmtree(workdir)
    shutil.rmtree(context)
    return root / venv.lstrip("/")
