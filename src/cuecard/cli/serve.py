"""`cuecard serve`: an agent behind HTTP, with the inspector."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import echo, inert, note, warn
from cuecard.core.errors import needs_extra

if TYPE_CHECKING:
    from cuecard.prompt.config import ReadonlyContext


class _Log(logging.Handler):
    """Every record, with its time. The terminal's own handler says a thing once, and keeps it."""

    def emit(self, record: logging.LogRecord) -> None:
        echo(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {inert(self.format(record))}", err=True)


@click.command("serve")
@click.argument("file", required=False, type=click.Path(readable=False))
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), help="8000 by default; 0 for any."
)
@click.option("--host", default="127.0.0.1", help="The address to listen on. Loopback by default.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="A name it is reached by.")
@click.option("--allow-origin", metavar="URL", multiple=True, help="A site that may call it.")
@click.option("--authenticate", metavar="FILE.py:NAME", help="A function that admits customers.")
@click.option("--look-up", metavar="FILE.py:NAME", help="A function that finds a customer by id.")
@click.option("--handover", is_flag=True, help="A person takes sessions over, in the inspector.")
@click.option(
    "--allow-system-message", is_flag=True, help="Let a request's replace the agent's prompt."
)
@click.option("--reload/--no-reload", default=True, help="Follow edits to FILE. On by default.")
@click.option(
    "--drain", default=30, type=click.IntRange(0), help="Seconds for turns to finish at shutdown."
)
@shared_options(without=("state", "session", "resume", "user", "files", "yes", "json"))
def command(
    file: str | None,
    port: int,
    host: str,
    allow_host: Sequence[str],
    allow_origin: Sequence[str],
    authenticate: str | None,
    look_up: str | None,
    handover: bool,
    allow_system_message: bool,
    reload: bool,
    drain: int,
    options: Options,
) -> None:
    """Serve an agent over HTTP, with the inspector.

    Prints the inspector's link. Every request needs the token: CUECARD_TOKEN, or else a new one,
    which is part of the link.
    """
    with needs_extra("server", "cuecard serve"):
        from cuecard.server import process
        from cuecard.server.app import Server
        from cuecard.server.discovery import TOKEN_VARIABLE
        from cuecard.server.reloading import Reloader

    if file and options.agent:
        raise click.UsageError("Give FILE or --agent, not both.")
    options = replace(options, agent=file or options.agent)
    load = partial(options.runner, on_escalate=_call_a_person if handover else None)
    server = Server(
        Reloader(load, options.agent, options.actions, watch=reload, deps=options.deps),
        authenticate=_function("--authenticate", authenticate),
        look_up=_function("--look-up", look_up),
        allowed_origins=allow_origin,
        allowed_hosts=[host, *allow_host],
        allow_system_message=allow_system_message,
    )

    def ready(url: str) -> None:
        # A token that was given lasts, so it stays out of whatever log this output goes to.
        given = os.environ.get(TOKEN_VARIABLE, "").strip()
        echo(f"{url}/" if given else f"{url}/#token={server.token}")
        note(f"Open the link for the inspector. OpenAI clients use {url}/v1. Ctrl-C stops.")
        if host not in ("127.0.0.1", "::1", "localhost"):
            warn(f"Listening on {host} without TLS. Put a proxy that has it in front.")

    logging.getLogger("cuecard").handlers = [_Log()]
    process.run(server, host, port, drain, ready)


def _function(flag: str, reference: str | None) -> Any:
    from cuecard.loaders.python import find_object, split_reference

    if not reference:
        return None
    path, name = split_reference(reference)
    if not (name and callable(found := find_object(path, name))):
        raise click.UsageError(f"Give {flag} a function, as FILE.py:NAME.")
    return found


def _call_a_person(context: "ReadonlyContext", reason: str) -> None:
    whose = f" of {context.user_id!r}" if context.user_id else ""
    logging.getLogger("cuecard").warning(
        "Session %r%s waits for a person.", context.session.id, whose
    )
