"""Lets the loop be plain coroutines, and still stream.

`await emit(event)` suspends the loop as a `yield` would, and `events_of` hands the event to the
caller. A queue and a task would do the same at the price of a task switch for every token.
Only the coroutine given to `events_of` may emit: not a task that it starts.
"""

from asyncio import CancelledError
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from types import coroutine
from typing import Any

from cuecard.core.events import AnyEvent, Event


@coroutine
def emit(signal: Event) -> Generator[Any, None, None]:
    yield signal


async def events_of(
    function: Callable[..., Coroutine[Any, Any, None]], *arguments: Any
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
