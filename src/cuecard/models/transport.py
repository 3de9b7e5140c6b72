"""HTTP for every provider: one shared client per event loop, and limits on a response."""

import asyncio
import atexit
import os
import ssl
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache
from io import BytesIO
from ipaddress import ip_address
from math import inf
from time import monotonic
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from cuecard.core.errors import ConfigError, ModelError, ModelUnavailableError

MAX_BYTES = 128 * 2**20  # of one response; the longest real ones are about a third of this
MAX_SECONDS = 2 * 3600.0
LARGE_BYTES = 2**20  # aiohttp wants a larger body as a file, to write it in pieces
CONNECT_SECONDS = 10.0
DRAIN_SECONDS = 0.5
_OWN_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR")

_Keeper = AsyncGenerator[aiohttp.ClientSession, None]
_clients: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, _Keeper]] = {}
_answered: set[str] = set()  # the servers to which a connection may have been kept


async def _keep_client(loop: asyncio.AbstractEventLoop) -> _Keeper:
    """A generator, because `asyncio.run` closes those before it ends: nobody else has to."""
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        ) as client:
            yield client
    finally:
        _clients.pop(loop, None)


async def _new_client(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    _close_abandoned(exiting=False)
    keeper = _keep_client(loop)
    client = await anext(keeper)
    _clients[loop] = client, keeper
    return client


@atexit.register
def _close_abandoned(exiting: bool = True) -> None:
    """Close the clients of loops that were run by hand and never shut down."""
    for loop, (_, keeper) in _clients.copy().items():
        with suppress(RuntimeError, TimeoutError):
            if loop.is_closed():
                list(keeper.aclose().__await__())  # with its loop gone, it has nothing to wait for
            elif exiting and loop.is_running():
                asyncio.run_coroutine_threadsafe(keeper.aclose(), loop).result(DRAIN_SECONDS)
            elif exiting:
                loop.run_until_complete(keeper.aclose())


class Endpoint:
    """An address with its proxy, worked out once. `authorize` gives each request its headers."""

    def __init__(
        self, url: str, authorize: Callable[[str, bytes | None], Awaitable[dict[str, str]]]
    ) -> None:
        self.url = URL(url)
        self._authorize = authorize
        self.is_local = _is_loopback(self.url.host or "")
        self.proxy = None if self.is_local else _proxy_for(self.url)
        self.place = str(self.url.origin())  # for messages: a path or a query can hold a key
        self.has_answered = False
        is_secure = "https" in (self.url.scheme, self.proxy and self.proxy.scheme)
        self.trust = _trust(*map(os.environ.get, _OWN_AUTHORITIES)) if is_secure else True

    async def send(
        self, body: bytes | None, timeout: float, headers: Mapping[str, str] | None = None
    ) -> "Exchange":
        """POST, or with no body GET. The caller closes what it gets."""
        proof = await self._authorize(str(self.url), body)
        headers = {"content-type": "application/json", **proof, **(headers or {})}
        # A kept connection can be closed just as it is used again. llama.cpp does so often.
        may_repeat = self.place in _answered
        while True:
            exchange = Exchange(self, timeout)
            try:
                await exchange.start(body, headers)
            except (aiohttp.ClientError, OSError) as error:
                if not (may_repeat and _hung_up(error)):
                    raise exchange.failure(error) from None
                may_repeat = False
            else:
                self.has_answered = True
                _answered.add(self.place)
                return exchange


@cache
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    """The operating system's certificate authorities, and those that the environment adds."""
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if file or folder:
        try:
            context.load_verify_locations(file or None, folder or None)
        except OSError as error:
            raise ConfigError(
                f"SSL_CERT_FILE names {file}, which cannot be used: {error}"
            ) from None
    if sys.platform in ("darwin", "win32"):  # the system itself checks each certificate
        return context
    # Elsewhere truststore would load every authority again for each connection, which takes as
    # much CPU as ten turns. So keep the plain context that it has loaded them into.
    return context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost").context


def _hung_up(error: Exception) -> bool:
    kinds = aiohttp.ServerDisconnectedError | aiohttp.ClientOSError | ConnectionError
    return isinstance(error, kinds) and not isinstance(error, aiohttp.ClientConnectorError)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host).is_loopback
    return False


def _proxy_for(url: URL) -> URL | None:
    host = url.host
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{url.port}"):
        return None
    with suppress(ValueError):
        address = URL(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme in ("http", "https"):
            return address
    raise ConfigError(
        f"The proxy that the environment names for {host} is not an http:// or https:// address. "
        f"Set {url.scheme.upper()}_PROXY to one, or add the host to NO_PROXY."
    )


class Exchange:
    """One request and its response. Closing it before the end drops the connection."""

    response: aiohttp.ClientResponse

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._started = monotonic()
        self._waiting_since = 0.0  # zero while the caller, not the provider, is taking its time
        self._size = 0
        self._watchdog: asyncio.TimerHandle | None = None

    async def start(self, body: bytes | None, headers: Mapping[str, str]) -> None:
        to, known = self._endpoint, _clients.get(self._loop)
        client = known[0] if known else await _new_client(self._loop)
        async with asyncio.timeout(self._timeout):
            self.response = await client.request(
                "GET" if body is None else "POST",
                to.url,
                data=BytesIO(body) if body and len(body) > LARGE_BYTES else body,
                headers=headers,
                ssl=to.trust,
                proxy=to.proxy,
                allow_redirects=False,  # a redirect would take the key somewhere else
            )
        self.content_type = kind = self.response.headers.get("content-type", "")
        self.is_json, self.is_page = "json" in kind and "ndjson" not in kind, "html" in kind

    async def read(self) -> bytes:
        """The next bytes of the response; none at its end."""
        if self._watchdog is None and not self.response.content.is_eof():
            self._watchdog = self._loop.call_later(self._timeout, self._check)
        self._waiting_since = now = monotonic()
        try:
            piece = await self.response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self.failure(error) from None
        self._waiting_since = 0.0
        self._size += len(piece)
        if self._size > MAX_BYTES or now - self._started > MAX_SECONDS + self._timeout:
            raise ModelError(
                f"the reply went past {MAX_BYTES // 2**20} MiB or {MAX_SECONDS / 3600:g} hours "
                "without ending. Set max_tokens, or check the server."
            )
        return piece

    async def read_all(self, limit: int = MAX_BYTES) -> bytes:
        body = bytearray()
        while len(body) < limit and (piece := await self.read()):
            body += piece
        return bytes(body)

    async def drain(self) -> None:
        """Wait a moment for the end of a finished response, so that its connection is kept."""
        if not self.response.content.is_eof():
            with suppress(ModelError, TimeoutError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await self.read_all()

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self.response.close()  # a connection that was read to its end is back in the pool already

    def _check(self) -> None:
        """Wakes once per timeout, which is far cheaper than moving a timer for every chunk."""
        silence = monotonic() - self._waiting_since if self._waiting_since else 0.0
        if silence >= self._timeout:
            self.response.content.set_exception(TimeoutError())
        else:
            self._watchdog = self._loop.call_later(self._timeout - silence, self._check)

    def failure(self, error: Exception) -> ModelError:
        """Never the error's own text or chain, which can show the request's headers."""
        place, proxy = self._endpoint.place, self._endpoint.proxy
        if proxy:
            place += f" through the proxy {proxy.origin()}"
        if isinstance(error, aiohttp.ClientSSLError):
            return ModelError(
                f"no secure connection to {place}: {error.__cause__}. "
                "Add a private certificate authority to the system's store, or set SSL_CERT_FILE."
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind = ModelUnavailableError if error.status >= 500 else ModelError
            return kind(f"cannot reach {place}, which answered HTTP {error.status}.")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            # Waiting does not start a server on this machine, but a fallback model can take over.
            not_started = self._endpoint.is_local and not self._endpoint.has_answered
            return ModelUnavailableError(
                f"cannot connect to {place}. Check the address, and that the server is running.",
                retry_after=inf if not_started else None,
            )
        if isinstance(error, TimeoutError):
            return ModelUnavailableError(f"{place} sent nothing for {self._timeout:g} seconds.")
        return ModelUnavailableError(f"the connection to {place} broke ({type(error).__name__}).")
