"""How much memory and processor time this process may use, inside a container too."""

import math
from pathlib import Path

import psutil
import torch

# A container sees its own control group here. The second name of each pair is that of cgroup v1.
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def free_bytes(device: torch.device, cgroup: Path = _CGROUP) -> int:
    """Return how much of a device's memory this process may still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for names in _MEMORY_FILES:
        limit, usage, stat = (_words(cgroup / name) for name in names)
        if limit and usage and limit[0].isdigit():
            counts = dict(zip(stat[::2], stat[1::2], strict=False))
            # Usage includes cached files, which the kernel gives up on demand.
            reclaimable = int(counts.get("inactive_file", 0)) + int(counts.get("active_file", 0))
            free = min(free, int(limit[0]) - int(usage[0]) + reclaimable)
    return max(0, free)


def usable_cores(cores: int, cgroup: Path = _CGROUP) -> int:
    """Return `cores`, or fewer under a CPU quota, beyond which threads only get the process throttled."""
    quota = _words(cgroup / "cpu.max") or [
        *_words(cgroup / "cpu/cpu.cfs_quota_us"),
        *_words(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0].isdigit():
        return min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores
