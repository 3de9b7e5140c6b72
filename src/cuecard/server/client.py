"""Finds a running server and calls it, with the standard library: `--attach` must start fast."""

import asyncio
import os
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.state import to_json
from cuecard.models.sse import EventParser
from cuecard.server.discovery import TOKEN_VARIABLE, Note, checked_token, notes, proof

SILENCE_SECONDS = 120.0  # a server that is at work sends a sign of life far more often


class ServerError(CuecardError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """It follows no redirect and uses no proxy, so the token goes to `url` and nowhere else."""

    def __init__(self, url: str, token: str = "", timeout: float = SILENCE_SECONDS) -> None:
        self.url, self._address, self._timeout = url, urlsplit(url), timeout
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self._connection() as connection:
            return msgspec.json.decode(self._send(connection, method, path, body).read())

    async def stream(self, path: str, body: object) -> AsyncGenerator[dict[str, Any], None]:
        """The events of a turn. Closing this hangs up, which cancels the turn."""
        with self._connection() as connection:
            line = connection.sock
            try:
                response = await asyncio.to_thread(self._send, connection, "POST", path, body)
                parser = EventParser()
                while piece := await asyncio.to_thread(response.read1):
                    for event in map(msgspec.json.decode, parser.feed(piece)):
                        if event["type"] == "error":
                            raise ServerError(event["error"]["message"])
                        if event["type"] == "done":
                            return
                        yield event
                raise HTTPException("it hung up before the turn was done")
            finally:
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)  # also wakes the thread that reads

    @contextmanager
    def _connection(self) -> Iterator[HTTPConnection]:
        kind = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        try:
            with closing(kind(self._address.netloc, timeout=self._timeout)) as connection:
                connection.connect()
                yield connection
        except (OSError, HTTPException, msgspec.DecodeError, UnicodeError) as error:
            raise ServerError(
                f"No answer from {self.url}: {error}. Check that `cuecard serve` runs there."
            ) from None

    def _send(self, to: HTTPConnection, method: str, path: str, body: object) -> HTTPResponse:
        data = None if body is None else to_json(body)
        with suppress(ConnectionError):  # a refusal can come before all of a large body has gone
            to.request(method, self._address.path + path, data, self._headers)
        if (response := to.getresponse()).status == 200:
            return response
        message = f"{self.url} answered HTTP {response.status}, unlike a Cuecard server."
        with suppress(msgspec.DecodeError, LookupError, TypeError):
            message = msgspec.json.decode(response.read())["error"]["message"]
        if response.status == 401:
            message = f"{self.url} did not accept the token. Set {TOKEN_VARIABLE} to its token."
        raise ServerError(message, response.status)


def connect(given: str) -> Client:
    """The server at this address or link, or with none, the one that runs on this machine."""
    if not given:
        running = [note for note in notes() if _is_running(note)]
        if not running:
            raise ConfigError(
                "No server is running here. Start `cuecard serve FILE`, or give a URL."
            )
        if len(running) > 1:
            urls = ", ".join(sorted(note.url for note in running))
            raise ConfigError(f"Several servers are running: {urls}. Say which, as --attach URL.")
        return Client(running[0].url, running[0].token)
    url, _, fragment = given.partition("#")
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    if not _is_address(url):
        raise ConfigError("That is not a server's address. Write it as http://127.0.0.1:8000.")
    token = parse_qs(fragment).get("token", [""])[0]
    for note in () if token else notes():
        if note.url == url.replace("//localhost:", "//127.0.0.1:", 1) and _is_running(note):
            return Client(note.url, note.token)
    return Client(url, checked_token(token or os.environ.get(TOKEN_VARIABLE, "")))


def _is_address(url: str) -> bool:
    with suppress(ValueError):  # as for a port out of range, which a socket would wrap around
        address = urlsplit(url)
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    return False


def _is_running(note: Note) -> bool:
    """Whether the process that wrote the note still has its port. No token is sent to ask."""
    challenge = os.urandom(16).hex()
    with suppress(ServerError):
        answer = Client(note.url, timeout=5).call("GET", f"/health?challenge={challenge}")
        return isinstance(answer, dict) and answer.get("proof") == proof(note.secret, challenge)
    return False
