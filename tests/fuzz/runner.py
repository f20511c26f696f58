"""Runs one target on seeded cases, and watches each for a crash, a hang and a large allocation."""

import gc
import logging
import random
import signal
import time
import traceback
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.fuzz.mutator import Mutator

# For one case, which has some hundred kilobytes at most. CPU time, so that a busy machine fails nothing.
MAX_CPU_S = 4.0
MAX_PEAK_BYTES = 64 * 2**20
# What all the cases together may leave behind.
MAX_KEPT_BYTES = 16 * 2**20


class Hang(KeyboardInterrupt):
    """Neither a parser's `except Exception` nor the event loop swallows this kind."""


@dataclass
class Outcome:
    cases: int = 0
    damaged_inputs: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0
    slowest_cpu_s: float = 0.0
    peak_bytes: int = 0
    # By what went wrong and where: the first such case, and its details.
    findings: dict[str, tuple[int, str]] = field(default_factory=dict)


class _LoggedErrors(logging.Handler):
    """The bus and the event loop log an exception and go on, which still counts as a crash."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


def fuzz(target, seed, numbers, *, seconds=float("inf"), max_cpu_s=MAX_CPU_S):
    """`target(mutator)` makes an input, has it parsed, and raises if the parser misbehaves."""
    outcome, began_s, began_cpu_s = Outcome(), time.monotonic(), time.process_time()
    with _watching() as logged:
        for number in numbers:
            mutator = Mutator(random.Random(f"{seed}:{number}"))
            for finding, details in _run_case(target, mutator, logged, max_cpu_s, outcome):
                outcome.findings.setdefault(finding, (number, details))
            outcome.cases += 1
            outcome.damaged_inputs += mutator.num_damaged
            if time.monotonic() - began_s > seconds:
                break
        gc.collect()
        if (kept_bytes := tracemalloc.get_traced_memory()[0]) > MAX_KEPT_BYTES:
            outcome.findings["leak"] = number, f"{kept_bytes:,} bytes are still held."
    outcome.wall_s, outcome.cpu_s = time.monotonic() - began_s, time.process_time() - began_cpu_s
    return outcome


def _run_case(target, mutator, logged, max_cpu_s, outcome):
    tracemalloc.reset_peak()
    before_bytes, began_s = tracemalloc.get_traced_memory()[0], time.process_time()
    try:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s, max_cpu_s)
        target(mutator)
    except (Exception, Hang) as error:
        logged.errors.append(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    peak_bytes = tracemalloc.get_traced_memory()[1] - before_bytes
    outcome.peak_bytes = max(outcome.peak_bytes, peak_bytes)
    outcome.slowest_cpu_s = max(outcome.slowest_cpu_s, time.process_time() - began_s)
    if peak_bytes > MAX_PEAK_BYTES:
        yield "allocation", f"{peak_bytes:,} bytes at the peak."
    while logged.errors:
        error = logged.errors.pop()
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name != "_raise_hang"]
        place = f"{frames[-1].filename}:{frames[-1].lineno}"
        yield (
            f"{type(error).__name__} at {place}",
            "".join(traceback.format_exception(error, limit=-4))[-2000:],
        )


def _raise_hang(*_):
    raise Hang


@contextmanager
def _watching():
    root, logged = logging.getLogger(), _LoggedErrors()
    handlers, root.handlers = root.handlers, [logged]
    previous = signal.signal(signal.SIGPROF, _raise_hang)
    # Or one collection of the whole process's objects could be taken for a hang.
    gc.freeze()
    tracemalloc.start()
    try:
        yield logged
    finally:
        tracemalloc.stop()
        gc.unfreeze()
        signal.signal(signal.SIGPROF, previous)
        root.handlers = handlers
