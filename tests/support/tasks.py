"""Finds leaked tasks by comparing sets of tasks, so that no renaming can hide one."""

import asyncio
import contextlib
import weakref

from tests.support.waiting import eventually

_standing = weakref.WeakSet()


@contextlib.contextmanager
def standing_tasks():
    """Around the start of a router or a server: the tasks that it starts may run while it is idle."""
    before = asyncio.all_tasks()
    yield
    _standing.update(asyncio.all_tasks() - before)


def passing_tasks(*packages):
    """The tasks that run code of these packages, and are not standing ones."""
    folders = tuple(folder for package in packages for folder in package.__path__)
    return {
        task
        for task in asyncio.all_tasks().difference(_standing)
        if (code := getattr(task.get_coro(), "cr_code", None)) and code.co_filename.startswith(folders)
    }


async def check_tasks_end(before):
    """Every task that is not in the set `before` must end, whoever started it."""

    def have_ended():
        leaked = asyncio.all_tasks() - before - {asyncio.current_task()}
        assert not leaked, f"leaked tasks: {leaked}"
        return True

    # Not at once: after an abandoned read, a task of nats-py takes 10 s to see that its client has closed.
    await eventually(have_ended)
