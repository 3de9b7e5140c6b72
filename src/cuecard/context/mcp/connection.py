"""Keeps MCP connections warm and shared, and remembers what their servers said.

They live on an event loop of their own, so that they outlast each `asyncio.run` of their users.
"""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cuecard.context.mcp.config import Address, Server
from cuecard.core.errors import ConfigError, CuecardError, needs_extra

if TYPE_CHECKING:
    from anyio.abc import TaskGroup
    from mcp import Client

    from cuecard.context.mcp.link import Link

T = TypeVar("T")
Request = Callable[["Client"], Awaitable[T]]

EXPIRY = 60  # seconds for which an answer is reused, unless the server announces a change
REQUEST_TIMEOUT = 30  # seconds, for lists and prompts
PATIENCE = 10  # seconds, when there is an earlier answer to fall back on
MAX_REMEMBERED = 256
MAX_PAGES = 1000


class McpError(CuecardError):
    """An MCP server cannot be reached, or refused a request."""

    maybe_ran = False  # the request may have arrived, but no answer of the server's did


class _Answer(NamedTuple):
    value: Any
    changes: int
    expires: float


class _Home:
    """The loop, and every connection on it."""

    def __init__(self) -> None:
        with needs_extra("mcp", "MCP"):
            import anyio.from_thread

        self.stack = ExitStack()
        self.connections: dict[Address, Connection] = {}
        self.portal = self.stack.enter_context(anyio.from_thread.start_blocking_portal())
        _, self.tasks = self.portal.start_task(self._keep_tasks)
        self.stack.callback(self.portal.call, self.portal.stop, True)

    @staticmethod
    async def _keep_tasks(*, task_status: Any) -> None:
        import anyio

        async with anyio.create_task_group() as tasks:
            task_status.started(tasks)
            await anyio.sleep_forever()


_homes: dict[int, _Home] = {}  # by process, since a thread does not survive a fork
_starting = threading.Lock()


@atexit.register
def disconnect() -> None:
    """End every connection, and the servers that were started. The next use connects again."""
    with _starting:
        if home := _homes.pop(os.getpid(), None):
            home.stack.close()


def connection_to(server: Server) -> "Connection":
    if server.unset:
        raise ConfigError(server.unset)
    with _starting:
        home = _homes.get(os.getpid()) or _homes.setdefault(os.getpid(), _Home())
        if server.address not in home.connections:
            home.connections[server.address] = Connection(server, home)
        return home.connections[server.address]


class Connection:
    def __init__(self, server: Server, home: _Home) -> None:
        self._server, self._home = server, home
        self._link: Link | None = None
        self._changes = 0
        self._answers: dict[Hashable, _Answer] = {}
        self._lock = threading.Lock()

    async def ask(self, request: Request[T], *, repeatable: bool) -> T:
        """Make a request, connecting first if need be. Cancelling the caller cancels it."""
        return await asyncio.wrap_future(
            self._home.portal.start_task_soon(self._ask, request, repeatable)
        )

    async def recall(self, key: Hashable, request: Request[T], warn: Callable[[str], None]) -> T:
        """The answer to a request, as the same object while it is fresh or the server is down."""
        known = self._answers.get(key)
        if known and known.changes == self._changes and time.monotonic() < known.expires:
            return known.value  # type: ignore[no-any-return]

        async def timed(client: "Client") -> tuple[int, T]:
            with suppress(TimeoutError):
                return self._changes, await asyncio.wait_for(request(client), REQUEST_TIMEOUT)
            raise TimeoutError(f"it did not answer within {REQUEST_TIMEOUT} seconds")

        try:
            async with asyncio.timeout(PATIENCE if known else None):
                changes, value = await self.ask(timed, repeatable=True)
        except (McpError, TimeoutError) as error:
            if not known:
                raise
            why = str(error) or f"MCP server '{self._server.name}' is slow to answer."
            warn(f"{why} Its last good answer is used.")
            changes, value = self._changes, known.value
        with self._lock:
            self._answers.pop(key, None)
            self._answers[key] = _Answer(value, changes, time.monotonic() + EXPIRY)
            if len(self._answers) > MAX_REMEMBERED:
                del self._answers[next(iter(self._answers))]
        return value

    def _changed(self) -> None:
        self._changes += 1

    async def _ask(self, request: Request[T], repeatable: bool) -> T:
        with needs_extra("mcp", "MCP"):  # here, so that its slow import holds up no user's loop
            from cuecard.context.mcp.link import Link, is_lost, was_not_received

        while True:
            link = self._link
            if is_new := link is None or link.is_over:
                if link:
                    link.close()
                link = self._link = Link(self._server.address, self._changed)
                tasks: TaskGroup = self._home.tasks
                tasks.start_soon(link.hold)
            assert link is not None
            try:
                return await request(await link.client())
            except Exception as error:
                unsent = was_not_received(error)
                if is_lost(error) and (unsent or not self._server.address.url):
                    link.close()
                    if not is_new and (repeatable or unsent):
                        continue
                why = self._server.redact(link.describe(error)).rstrip(".")
                failure = McpError(f"MCP server '{self._server.name}' failed: {why}.")
                failure.maybe_ran = is_lost(error) and not unsent
                raise failure from None


async def all_pages(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    items, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await fetch(cursor=cursor)
        items += getattr(page, field)
        if not (cursor := page.next_cursor):
            return items
    raise ValueError(f"its list of {field} goes on past {MAX_PAGES} pages")


def text_of(block: Any) -> str:
    """One block of a result or a prompt. What is not text is named, not dropped."""
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    details = (getattr(inner, name, None) for name in ("uri", "mime_type"))
    return f"[{' '.join(map(str, filter(None, (block.type, *details))))}, not shown]"
