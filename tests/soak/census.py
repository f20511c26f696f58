"""What a process holds, and whether that has stopped growing."""

import re
import signal
import statistics

import psutil

from tests.support.waiting import eventually

# The most that each figure may rise from the middle third of a run to the last, and still count as level.
ALLOWED_RISE = {"MiB": 2.0, "objects": 5000, "tasks": 1, "descriptors": 1, "threads": 1}
_REPORT = re.compile(r"Census: (\d+) tasks, (\d+) objects")


async def take_census(process):
    """Of a process that runs `tests.soak.watched`."""
    before = len(_REPORT.findall(process.log))
    process.signal(signal.SIGUSR1)
    [(tasks, objects)] = await eventually(lambda: _REPORT.findall(process.log)[before:], 60, 0.1)
    seen = psutil.Process(process.popen.pid)
    return {
        "MiB": seen.memory_info().rss / 2**20,
        "objects": int(objects),
        "tasks": int(tasks),
        "descriptors": seen.num_fds(),
        "threads": seen.num_threads(),
    }


def thirds(values):
    """The median of each third."""
    count = len(values)
    return [statistics.median(values[n * count // 3 : (n + 1) * count // 3]) for n in range(3)]


def is_level(figure, values):
    _, middle, last = thirds(values)
    return last - middle <= ALLOWED_RISE[figure]
