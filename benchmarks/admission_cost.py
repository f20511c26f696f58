"""A router's CPU with admission on and off, below the cliff, on the workloads of front_cost.

python -m benchmarks.admission_cost [--runs 3]
"""

import argparse
import asyncio
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.front_cost import compare, kvroute
from benchmarks.long_tokenizer import download


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        download(Path(folder, "model"))
        start = partial(kvroute, peer=Path(folder), counts_nats=False)
        sides = {mode: partial(start, flags=("--admission", mode)) for mode in ("on", "off")}
        asyncio.run(compare(sides, ["short", "agent"], parser.parse_args().runs, together=True))


if __name__ == "__main__":
    main()
