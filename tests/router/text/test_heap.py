import platform
import subprocess
import sys

import pytest

LARGE_REQUESTS_ON_A_THREAD = """
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvroute_router.text.heap import limit_thread_heaps, trim_heap

def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

if sys.argv[1] == "True":
    limit_thread_heaps()
before = resident_bytes()
with ThreadPoolExecutor(1) as thread:
    list(thread.map(lambda mib: len(b"x" * (mib << 20)), [30, 30]))
    trim_heap()
    print((resident_bytes() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators have no such thresholds.")
def test_a_thread_gives_back_the_memory_of_a_large_request():
    def kept_mib(is_limited):
        return int(
            subprocess.check_output([sys.executable, "-c", LARGE_REQUESTS_ON_A_THREAD, str(is_limited)])
        )

    assert kept_mib(True) <= 8 < 25 <= kept_mib(False)
