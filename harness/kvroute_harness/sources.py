"""A workload from what the user typed: a generator's name or a trace's path."""

import os

from kvroute_harness.generators import SHAPES, generate, parse_shape
from kvroute_harness.traces.reader import read_trace
from kvroute_harness.workload import Workload
from kvroute_protocols.errors import UserError


def load_workload(spec: str, trace_block_size: int | None = None) -> Workload:
    """Generate or read a workload. A generator's name wins over a file's, so write `./chat` for that."""
    if spec.partition(":")[0] in SHAPES:
        if trace_block_size is not None:
            raise UserError(f"--trace-block-size is for files. Give the generator block={trace_block_size}.")
        return generate(parse_shape(spec), spec)
    if not os.path.exists(spec):
        raise UserError(f"{spec!r} is neither a trace file nor one of the generators {', '.join(SHAPES)}.")
    return read_trace(spec, trace_block_size)
