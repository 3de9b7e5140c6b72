"""One life of a connection to an MCP server, from its handshake to its end."""

import asyncio
import logging
import math
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from cuecard.context.mcp.config import Address
from cuecard.context.mcp.oauth import auth_for
from cuecard.core.files import MAX_FILE_BYTES

CONNECT_TIMEOUT = 60  # seconds; `npx` may have to download the server first
_LISTEN_TIMEOUT = 3
_CHANGES = types.ToolListChangedNotification | types.PromptListChangedNotification
_SIGN_IN = 'Sign in with `cuecard mcp --login URL`, or give it a valid token in "headers"'
_LAST_WORDS = 600  # bytes of a failed server's standard error

logging.getLogger("mcp").addHandler(logging.NullHandler())  # or it prints tracebacks


class _RefusedError(httpx2.RequestError):
    """The request was turned away before it ran."""


class Link:
    """The SDK's client must be opened and closed by one task, which is `hold`."""

    def __init__(self, address: Address, on_change: Callable[[], None]) -> None:
        self._address, self._on_change = address, on_change
        self._settled, self._scope = asyncio.Event(), anyio.CancelScope()
        self._client: Client | None = None
        self._failure = f"it did not answer within {CONNECT_TIMEOUT} seconds"
        self._pipe: Any = None
        self._stderr: IO[str] | None = None

    @property
    def is_over(self) -> bool:
        exited = self._pipe is not None and not self._pipe.statistics().open_send_streams
        return self._scope.cancel_called or (exited and self._settled.is_set())

    def close(self) -> None:
        self._scope.cancel()

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise ConnectionRefusedError(self._failure)
        return self._client

    async def hold(self) -> None:
        self._scope.deadline = anyio.current_time() + CONNECT_TIMEOUT
        with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as self._stderr:
            try:
                with self._scope:
                    transport = self._transport(self._stderr)
                    # A result that fails its schema would read as a call that did not run.
                    async with Client(
                        transport,
                        message_handler=self._hear,
                        cache=None,
                        validate_tool_results=False,
                    ) as client:
                        await self._listen(client)
            except Exception as error:
                self._failure = self.describe(error)
            finally:
                self._client = None
                self.close()
                self._settled.set()

    @asynccontextmanager
    async def _transport(self, stderr: Any) -> AsyncIterator[Any]:
        address = self._address
        if address.url:
            timeout = httpx2.Timeout(CONNECT_TIMEOUT, read=None)  # a tool has its own
            auth = auth_for(address)
            hooks = {"response": [_check_status] if auth else [_check_status, _check_token]}
            async with (
                httpx2.AsyncClient(
                    headers=address.headers, auth=auth, timeout=timeout, event_hooks=hooks
                ) as http,
                streamable_http_client(
                    address.url,
                    http_client=http,
                    max_sse_event_size=MAX_FILE_BYTES,  # one screenshot can pass the SDK's 1 MiB
                    keep_open_on_network_error=True,
                ) as streams,
            ):
                yield streams
            return
        # The SDK passes on only PATH, HOME and the like, so no key reaches the server unasked.
        command, *args = address.argv
        program = StdioServerParameters(
            command=command, args=args, env=dict(address.env), cwd=address.cwd
        )
        async with stdio_client(program, stderr) as streams:
            self._pipe = streams[0]
            yield streams

    async def _listen(self, client: Client) -> None:
        """Servers before protocol 2026-07-28 announce changes unasked; later ones need this."""
        # A proxy that buffers streams must not hold up every request.
        asyncio.get_running_loop().call_later(_LISTEN_TIMEOUT, self._open_for_requests, client)
        while True:
            try:
                async with client.listen(
                    tools_list_changed=True, prompts_list_changed=True
                ) as changes:
                    self._on_change()  # whatever changed while nobody listened
                    self._open_for_requests(client)
                    async for _ in changes:
                        self._on_change()
            except ConnectionClosedError:
                raise
            except SubscriptionLost:
                pass
            except (ListenNotSupportedError, MCPError):
                self._open_for_requests(client)
                await anyio.sleep_forever()
            await anyio.sleep(1)

    def _open_for_requests(self, client: Client) -> None:
        if not self._settled.is_set():
            self._client, self._scope.deadline = client, math.inf
            self._on_change()
            self._settled.set()

    async def _hear(self, message: object) -> None:
        if isinstance(message, _CHANGES):
            self._on_change()

    def describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if AuthorizationRequiredError in (type(error), type(error.__cause__)):
            return f"it wants authorization. {_SIGN_IN}"
        text = (str(error.__cause__ or "") or str(error) or type(error).__name__).rstrip(".")
        if is_lost(error) and self._stderr and not self._stderr.closed:
            with suppress(OSError):
                self._stderr.seek(max(0, os.fstat(self._stderr.fileno()).st_size - _LAST_WORDS))
                text += f". Its last words: {said}" if (said := self._stderr.read().strip()) else ""
        return text


async def _check_status(response: httpx2.Response) -> None:
    """The SDK gives every HTTP error the same words, and knows a lost session only by a 404."""
    if response.request.method != "POST":
        return
    status = f"HTTP {response.status_code} {response.reason_phrase}"
    if response.status_code == 400 and "mcp-session-id" in response.request.headers:
        response.status_code = 404  # many servers say 400, and would be lost for good
    elif response.status_code in (429, 503):
        raise _RefusedError(status)
    elif response.status_code in (502, 504):  # a gateway gave up, but the server may have gone on
        raise httpx2.RequestError(status)


async def _check_token(response: httpx2.Response) -> None:
    if response.request.method == "POST" and response.status_code == 401:
        raise _RefusedError(f"HTTP 401 Unauthorized. {_SIGN_IN}")


def is_lost(error: BaseException) -> bool:
    refused = isinstance(error.__cause__, _RefusedError | OAuthError)
    return isinstance(error, ConnectionClosedError | SessionNotFoundError) and not refused


def was_not_received(error: BaseException) -> bool:
    return isinstance(error, SessionNotFoundError | ConnectionRefusedError) or isinstance(
        error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout
    )
