"""Prints the dependencies in ./pyproject.toml, with those of the extras given like `otel,grpc`."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
print(*project["dependencies"], sep="\n")
for extra in filter(None, sys.argv[1].split(",")):
    print(*project["optional-dependencies"][extra.strip()], sep="\n")
