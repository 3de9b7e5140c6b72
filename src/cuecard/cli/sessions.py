"""`cuecard sessions`: what the store holds."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import click
from msgspec.structs import asdict

from cuecard.cli.commands import LazyGroup
from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import count, echo, inert, note, one_line, print_json, state_lines, styled
from cuecard.core.messages import AssistantMessage, Message, UserMessage

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_app_option = click.option("--app", metavar="NAME", help="Only those of the agent with this name.")


@click.group("sessions", cls=LazyGroup)
def command() -> None:
    """List, show, export and delete stored sessions."""


@command.command("list")
@_app_option
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the latest N.")
@shared_options("user", "store", "json")
def list_sessions(app: str | None, limit: int | None, options: Options) -> None:
    """List sessions, the latest first."""
    store = options.sessions
    found = asyncio.run(store.list_sessions(app_name=app, user_id=options.user, limit=limit))
    if options.json:
        return print_json(found)
    if not found:
        return note("There are no sessions.")
    rows = [["ID", "AGENT", "USER", "TURNS", "LAST USED", "FIRST MESSAGE"]]
    for info in found:
        cells = [
            info.id,
            info.app_name,
            info.user_id or "-",
            str(info.turns),
            _when(info.updated_at),
        ]
        rows.append([*[one_line(cell, 300) for cell in cells], one_line(info.title, 48)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return echo("\n".join([styled(header, bold=True), *lines]))


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


@command.command()
@click.argument("session_id", metavar="ID")
@_app_option
@shared_options("user", "store", "json")
def show(session_id: str, app: str | None, options: Options) -> None:
    """Show a session's conversation and state."""
    options = replace(options, session=session_id)
    info = options.stored_session(app)
    session = asyncio.run(options.sessions.get_session(**info.ids))
    state, messages = (session.state, session.messages) if session else ({}, ())
    if options.json:
        return print_json(asdict(info) | {"state": state, "messages": messages})
    about = [info.app_name, info.user_id, count(info.turns, "turn"), _when(info.updated_at)]
    lines = [styled(info.id, bold=True) + styled(f"  {' · '.join(filter(None, about))}", dim=True)]
    lines += [line for message in messages for line in _message(message)]
    if state:
        lines += "", styled("state", bold=True), state_lines(state)
    return echo("\n".join(lines))


def _message(message: Message) -> Iterator[str]:
    if isinstance(message, UserMessage) and message.origin == "user":
        yield (
            "\n" + styled("you", fg="green", bold=True) + styled(f"  turn {message.turn}", dim=True)
        )
        yield inert(message.text)
    elif isinstance(message, AssistantMessage):
        if message.text:
            yield "\n" + styled(message.agent or "assistant", fg="magenta", bold=True)
            yield (
                inert(message.text)
                if message.shown
                else styled(f"(not shown) {message.text}", dim=True)
            )
        for call in message.calls:
            yield styled(f"→ {call.name} ", fg="cyan") + styled(one_line(call.arguments), dim=True)
    else:
        yield styled(f"  {one_line(message.text)}", dim=True)


def _age(_context: click.Context, _option: click.Parameter, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,5})\s*([smhdw])", text)):
        raise click.BadParameter(
            f"{text!r} is not an age such as 30d. The units are s, m, h, d, w."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--older-than", metavar="AGE", callback=_age, help="Unused for this long: 12h, 30d.")
@_app_option
@shared_options("user", "store", "json")
def delete(
    ids: Sequence[str], older_than: timedelta | None, app: str | None, options: Options
) -> None:
    """Delete sessions, with their stored prompts.

    They must match all that is given. --user alone also deletes that user's user: state.
    """
    store, user = options.sessions, options.user
    if "" in (*ids, app, user) or (ids and older_than is not None):
        raise click.UsageError("Give IDs or --older-than, and nothing that is empty.")
    if ids:  # all are found before any is deleted
        found = [replace(options, session=one).stored_session(app) for one in dict.fromkeys(ids)]
        deleted = sum([asyncio.run(store.delete_session(**info.ids)) for info in found])
    elif app or user or older_than is not None:
        deleted = asyncio.run(
            store.delete_sessions(app_name=app, user_id=user, older_than=older_than)
        )
    else:
        raise click.UsageError("Say which: IDs, --user, --app or --older-than.")
    asyncio.run(store.close())  # which finishes rewriting the file; an exit would wait only briefly
    if options.json:
        return print_json({"deleted": deleted})
    return echo(f"Deleted {count(deleted, 'session')}.")


command.add_command(click.Command("export", short_help="Turn a session into a test scenario."))
