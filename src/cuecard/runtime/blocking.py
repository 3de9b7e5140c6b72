"""Runs coroutines for sync callers. Each thread keeps an event loop, and so its connections."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cuecard.runtime.emitting import contained, unwrapped

T = TypeVar("T")
_local = threading.local()


class _Home:
    """One thread's loop. It is closed when the thread or the program ends."""

    def __init__(self) -> None:
        self.process = os.getpid()  # a forked process must not use its parent's
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.helper = ThreadPoolExecutor(1, "cuecard")
        weakref.finalize(self, _close, self.runner, self.process)


def _close(runner: asyncio.Runner, process: int) -> None:
    if (
        process == os.getpid()
        and not asyncio._get_running_loop()
        and not runner.get_loop().is_running()
    ):
        runner.close()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """On the caller's thread, unless a loop is running there, as in a notebook."""
    home: _Home | None = getattr(_local, "home", None)
    if home is None or home.process != os.getpid():
        home = _local.home = _Home()
    context = contextvars.copy_context()
    if not asyncio._get_running_loop():
        return unwrapped(home.runner.run(contained(work), context=context))

    tasks: list[asyncio.Task[Any] | None] = []

    async def watched() -> T:
        tasks.append(asyncio.current_task())
        return await work

    future = home.helper.submit(lambda: context.run(lambda: run_blocking(watched())))
    try:
        return future.result()
    except KeyboardInterrupt:
        for task in filter(None, tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)
        future.exception(5)  # lets the turn store what happened
        raise
