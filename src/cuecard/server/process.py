"""Runs a server as a process: its socket, its note for `--attach`, and draining on a signal."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from cuecard.core.errors import ConfigError
from cuecard.server.app import Server
from cuecard.server.discovery import Note, announced

BACKLOG = 4096
KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, or it would reuse closed ones


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The listening socket, and the address at which this machine reaches it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(code) if (code := error.errno or 0) > 0 else "the name is unknown"
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a reply's second write waits for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port, *_ = listener.getsockname()
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return listener, f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def web_server(app: Server, drain: int | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain,
    )
    return uvicorn.Server(config)


def run(app: Server, host: str, port: int, drain: int, ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, then give turns under way `drain` seconds to finish."""
    _allow_many_files()
    listener, url = listen(host, port)
    server = web_server(app, drain)
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
    # uvicorn raises a signal again once it has drained, which would skip all cleaning up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)

    async def serve() -> None:
        await app.prepare()
        with announced(Note(url, app.token, app.secret)):
            ready(url)
            await server.serve([listener])
        # Each cancelled turn ends an approved call, stores how far it got, and tells its client.
        while server.server_state.tasks and not server.force_exit:
            await asyncio.sleep(0.02)

    with listener:
        asyncio.run(serve())


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """Turns that outlast the drain are counted in one line, and need no traceback each."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _allow_many_files() -> None:
    """Each streaming turn holds two sockets, and the usual soft limit is 1,024 or less."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
