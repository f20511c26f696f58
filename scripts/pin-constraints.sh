#!/bin/sh
# Rewrites constraints.txt from what is installed in .venv.
set -eu
{
    echo "# The versions that the tests pass with. Written by scripts/pin-constraints.sh."
    # Without a local label such as +cpu, so that each platform gets its own build. That build chooses Triton.
    .venv/bin/python -m pip freeze --exclude-editable --exclude triton | sed 's/+.*//'
} >constraints.txt
