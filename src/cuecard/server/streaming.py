"""Sends a turn's events as they come: in batches, and no faster than the client reads."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from starlette.types import Send

from cuecard.core.state import to_json
from cuecard.server.refusals import Refusal

Frames = AsyncGenerator[bytes, None]
BUFFER_BYTES = 64 * 1024
PING_SECONDS = 15.0  # proxies hang up on a silent stream
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def frame(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def error_frame(refusal: Refusal) -> bytes:
    return frame({"type": "error", "error": refusal.to_json()})


class EventStream:
    """Server-sent events. A failure before the first of them is raised, to be an HTTP error.

    Frames that are ready together go out in one write, which costs a fraction of one write each.
    """

    def __init__(self, frames: Frames, failed: Callable[[Refusal], bytes] = error_frame) -> None:
        self._frames, self._failed = frames, failed
        self._buffer = bytearray()
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()
        self.started = self._is_whole = False

    async def send(
        self, send: Send, refuse: Callable[[Exception], Refusal], stall_seconds: float
    ) -> None:
        filling = asyncio.create_task(self._fill(refuse))
        filling.add_done_callback(lambda _: self._filled.set())
        try:
            more = True
            while more:
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING_SECONDS):
                        await self._filled.wait()
                self._filled.clear()
                if not (more := not filling.done()):
                    filling.result()
                body = bytes(self._buffer) or b": waiting\n\n" * more
                self._buffer.clear()
                self._emptied.set()
                async with asyncio.timeout(stall_seconds):
                    await self._write(send, body, more)
        except TimeoutError:
            pass  # the client has stopped reading, and must not keep its session locked
        finally:
            if filling.cancel():
                await asyncio.wait([filling])  # while the turn stores what is true of it

    async def break_off(self, send: Send, refusal: Refusal) -> None:
        """End a stream whose `send` was cancelled, so that no client takes it for whole."""
        ending = b"" if self._is_whole else self._failed(refusal)
        await self._write(send, bytes(self._buffer) + ending, False)

    async def _write(self, send: Send, body: bytes, more: bool) -> None:
        if not self.started:
            self.started = True
            await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _fill(self, refuse: Callable[[Exception], Refusal]) -> None:
        try:
            async with aclosing(self._frames):
                async for data in self._frames:
                    self._buffer += data
                    self._filled.set()
                    if len(self._buffer) > BUFFER_BYTES:
                        self._emptied.clear()
                        await self._emptied.wait()
        except Exception as error:
            if not (self.started or self._buffer):
                raise refuse(error) from None
            self._buffer += self._failed(refuse(error))
        self._is_whole = True
