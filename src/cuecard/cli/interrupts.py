"""Makes Ctrl-C cancel the work at hand and nothing else, however often it is pressed.

Python's own handler raises wherever a second press lands, which can break the event loop.
"""

import asyncio
import signal
import time
from collections.abc import Awaitable

GRACE_SECONDS = 1.0  # for cancelled work to tidy up, during which further presses do nothing


class CtrlC:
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
