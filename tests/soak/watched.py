"""The `kvroute` command, which on SIGUSR1 also logs what only the process itself can count."""

import asyncio
import gc
import os
import signal
import sys

from kvroute.cli import main


def report(*_):
    gc.collect()
    os.write(2, b"Census: %d tasks, %d objects\n" % (len(asyncio.all_tasks()), sys.getallocatedblocks()))


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    sys.exit(main())
