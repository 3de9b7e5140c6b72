"""Queues up the turns of a session within one process, whatever their thread or event loop."""

import asyncio
import threading
from collections import deque

from cuecard.core.errors import SessionError
from cuecard.sessions.base import SessionKey


def busy(key: SessionKey, waited: float) -> SessionError:
    return SessionError(
        f"Session {key.session_id!r} is still busy with another turn after {waited:g} seconds. "
        "Try again when that turn ends, or use another session."
    )


def _wake(waiter: asyncio.Future[None]) -> bool:
    """Resume a task from any thread. False if its event loop is gone."""

    def resume() -> None:
        if not waiter.done():
            waiter.set_result(None)

    try:
        waiter.get_loop().call_soon_threadsafe(resume)
    except RuntimeError:
        return False
    return True


class TurnQueues:
    """A first-come, first-served lock for each session. An idle session costs nothing."""

    def __init__(self) -> None:
        self._waiting: dict[SessionKey, deque[asyncio.Future[None]]] = {}
        # Re-entrant, as the garbage collector can end an abandoned turn at any moment.
        self._lock = threading.RLock()

    async def enter(self, key: SessionKey, timeout: float) -> None:
        with self._lock:
            queue = self._waiting.get(key)
            if queue is None:
                self._waiting[key] = deque()
                return
            queue.append(waiter := asyncio.get_running_loop().create_future())
        try:
            async with asyncio.timeout(timeout):
                await waiter
        except (asyncio.CancelledError, TimeoutError) as error:
            with self._lock:
                if waiter in queue:
                    queue.remove(waiter)
                else:  # its turn came in the same instant
                    self.leave(key)
            if isinstance(error, TimeoutError):
                raise busy(key, timeout) from None
            raise

    def leave(self, key: SessionKey) -> None:
        with self._lock:
            queue = self._waiting[key]
            while queue:
                if _wake(queue.popleft()):
                    return
            del self._waiting[key]
