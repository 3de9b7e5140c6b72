"""Lets the loop be plain coroutines, and still stream.

`await emit(event)` suspends the loop as a `yield` would, and `events_of` hands the event to the
caller. A queue and a task would do the same at the price of a task switch for every token.
Only the coroutine given to `events_of` may emit. The tasks that it starts post to its `Outbox`.
"""

import asyncio
import logging
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from types import coroutine
from typing import Any, TypeVar

from cuecard.core.events import AnyEvent, BranchEvent, CallEvent, Event, NoticeEvent

T = TypeVar("T")
log = logging.getLogger("cuecard")


@coroutine
def emit(signal: Event) -> Generator[Any, None, None]:
    yield signal


async def events_of(
    function: Callable[..., Coroutine[Any, Any, object]], *arguments: Any
) -> AsyncGenerator[AnyEvent, None]:
    """Run `function`. If the caller stops listening, it is cancelled and gets to clean up."""
    work = function(*arguments)
    thrown: BaseException | None = None
    closing = False
    while True:
        try:
            signal = work.throw(thrown) if thrown else work.send(None)
        except StopIteration:
            return
        except CancelledError:
            if closing:
                return
            raise
        thrown = None
        try:
            if not isinstance(signal, Event):
                await emit(signal)  # a future that `work` awaits: pass it on to the event loop
            elif not closing:
                yield signal  # type: ignore[misc]
        except GeneratorExit:
            thrown, closing = CancelledError(), True
        except BaseException as error:
            thrown = error


class Outbox:
    """The events of one run that are not emitted yet."""

    def __init__(self, *, traces: bool, listens: bool) -> None:
        self.events: list[Event] = []
        self.traces = traces  # the caller wants `call` and `branch` events
        self.listens = listens  # it wants any at all, and not just the result
        self.loop = asyncio.get_running_loop()
        self._notices: set[NoticeEvent] = set()
        self._waiter: asyncio.Future[None] | None = None
        self._task: asyncio.Task[Any] | None = None  # the one that is watched
        self._drained: list[asyncio.Future[None]] = []

    def post(self, event: Event) -> None:
        self.events.append(event)
        self.wake()

    def wake(self, _: object = None) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def flush(self) -> None:
        """Emit what was posted. A notice is given once in a run, and logged."""
        while self.events:
            event = self.events.pop(0)
            if isinstance(event, NoticeEvent):
                if event in self._notices:
                    continue
                self._notices.add(event)
                log.warning("%s", event.message)
            if self.listens and (self.traces or not isinstance(event, BranchEvent | CallEvent)):
                await emit(event)

    async def drained(self) -> None:
        """From a watched task: wait until the caller has dealt with all that was posted."""
        if self.listens and self._task and not self._task.done():
            self._drained.append(drained := self.loop.create_future())
            self.wake()
            await drained

    async def watch(self, work: Coroutine[Any, Any, T], *, finish: bool = False) -> T:
        """Do `work` in a task, and emit its events as they come.

        If the run is cancelled, so is the task. With `finish`, only a second cancellation is.
        """
        task = self.loop.create_task(contained(work))
        self._task = task
        task.add_done_callback(self.wake)
        try:
            while not task.done():
                await self.flush()
                self._release()
                if not task.done():
                    self._waiter = self.loop.create_future()
                    await self._waiter
        except BaseException:
            await self._outlast(task, finish)
            work.close()  # in case it never began
            raise
        return unwrapped(task.result())

    def _release(self) -> None:
        while self._drained:
            if not (drained := self._drained.pop()).done():
                drained.set_result(None)

    async def _outlast(self, task: asyncio.Task[Any], finish: bool) -> None:
        if not finish:
            task.cancel()
        while not task.done():
            self._release()
            self._waiter = self.loop.create_future()
            try:
                await self._waiter
            except CancelledError:
                task.cancel()
        if not task.cancelled():
            task.exception()  # the cancellation is what counts


class _Exit:
    def __init__(self, error: BaseException) -> None:
        self.error = error


async def contained(work: Coroutine[Any, Any, T]) -> T | _Exit:
    """For a task: asyncio would let these two end the event loop, with all else that runs on it."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        return _Exit(error)


def unwrapped(result: T | _Exit) -> T:
    if isinstance(result, _Exit):
        raise result.error
    return result
