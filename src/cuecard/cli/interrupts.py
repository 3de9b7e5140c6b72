"""Makes Ctrl-C and other signals cancel the work at hand, so that it tidies up.

A handler that raises does so wherever the signal lands, which can break the event loop.
"""

import asyncio
import signal
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

GRACE_SECONDS = 1.0  # for cancelled work to tidy up, during which further presses do nothing


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """SIGTERM or SIGHUP cancels this task, so that its commands end too, and then exits."""
    task, received = asyncio.current_task(), []
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    taken = [number for number in known if signal.getsignal(number) is signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        assert task is not None
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one is not kept waiting
        task.get_loop().call_soon_threadsafe(task.cancel)

    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            raise SystemExit(128 + received[0])


class CtrlC:
    """Cancels the work at hand and nothing else, however often it is pressed."""

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._pressed_at: float | None = None

    def take_over(self) -> None:
        signal.signal(signal.SIGINT, self._pressed)

    async def cancels(self, work: Awaitable[None]) -> None:
        self._task, self._pressed_at = asyncio.current_task(), None
        try:
            await work
        finally:
            self._task = None

    def _pressed(self, *_: object) -> None:
        before, now = self._pressed_at, time.monotonic()
        if self._task is None or (before and now - before < GRACE_SECONDS):
            return
        self._pressed_at, loop = now, self._task.get_loop()
        if before and asyncio.current_task(loop):  # code that blocks the loop sees no cancel
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(self._task.cancel)
