"""Runs coroutines for sync callers, on one background loop that keeps its connections warm."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from cuecard.core.errors import ConfigError

T = TypeVar("T")
_starting = threading.Lock()


@cache
def _background(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """By process id, since a thread does not survive a fork."""
    ready: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()

    async def serve() -> None:
        ready.set_result(asyncio.get_running_loop())
        await stop.wait()

    def shut_down() -> None:
        if os.getpid() == process:
            loop.call_soon_threadsafe(stop.set)
            thread.join(5)

    thread = threading.Thread(target=asyncio.run, args=(serve(),), name="cuecard", daemon=True)
    thread.start()
    loop = ready.result()
    atexit.register(shut_down)
    return loop, thread


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop, thread = _background(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise ConfigError("run_sync would wait for itself here. Use `await runner.run(...)`.")
    finished = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(watched(), loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        finished.wait(5)  # lets the turn store what happened
        raise
