"""`cuecard sessions`: what the store holds."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import click
from msgspec.structs import asdict

from cuecard.cli.commands import LazyGroup
from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import count, echo, inert, note, one_line, print_json, state_lines, styled
from cuecard.core.messages import AssistantMessage, Message, UserMessage

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _age(_context: click.Context, _option: click.Parameter, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,5})\s*([smhdw])", text)):
        raise click.BadParameter(
            f"{text!r} is not an age such as 30d. The units are s, m, h, d, w."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone()
    with suppress(click.BadParameter, OverflowError):
        return datetime.now().astimezone() - (_age(context, option, text) or timedelta())
    raise click.BadParameter(f"{text!r} is not a time. Write 12h, 30d or 2026-05-31T14:00.")


_app_option = click.option("--app", metavar="NAME", help="Only those of the agent with this name.")
_since_option = click.option(
    "--since", metavar="WHEN", callback=_moment, help="From this age or time on: 12h, 2026-05-31."
)
_until_option = click.option("--until", metavar="WHEN", callback=_moment, help="Before this one.")


@click.group("sessions", cls=LazyGroup)
def command() -> None:
    """List, show, sum up, export and delete stored sessions."""


@command.command("list")
@_app_option
@_since_option
@_until_option
@click.option("--text", metavar="WORDS", help="Only those with this in a message, in any case.")
@click.option("--version", metavar="HASH", help="Only those that used this version of the prompt.")
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the latest N.")
@click.option("--after", metavar="CURSOR", help="Go on from the `cursor` of a session in --json.")
@shared_options("user", "store", "json")
def list_sessions(app: str | None, options: Options, **filters: Any) -> None:
    """List sessions, the latest first. Times are those of their last use."""
    store = options.sessions
    found = asyncio.run(store.list_sessions(app_name=app, user_id=options.user, **filters))
    if options.json:
        return print_json([asdict(info) | {"cursor": info.cursor} for info in found])
    if not found:
        return note("No session matches." if any(filters.values()) else "There are no sessions.")
    rows = [
        [i.id, i.app_name, i.user_id, str(i.turns), _when(i.updated_at), one_line(i.title, 48)]
        for i in found
    ]
    return _print_table(["ID", "AGENT", "USER", "TURNS", "LAST USED", "FIRST MESSAGE"], rows)


@command.command()
@_app_option
@_since_option
@_until_option
@shared_options("user", "store", "json")
def summary(app: str | None, options: Options, **times: datetime | None) -> None:
    """Sum up turns, errors, tokens and cost for each version of a prompt."""
    store = options.sessions
    totals = asyncio.run(store.summarize_versions(app_name=app, user_id=options.user, **times))
    if options.json:
        return print_json([asdict(t) | {"cached_share": t.usage.cached_share} for t in totals])
    if not totals:
        return note("There are no turns to sum up.")
    rows = [
        [
            *(t.app_name, t.version, _when(t.first_used), f"{t.sessions:,}", f"{t.turns:,}"),
            f"{t.errors:,} ({t.errors / t.turns:.1%})",
            *(f"{t.usage.input:,}", f"{t.usage.cached_share:.0%}", f"{t.usage.output:,}"),
            None if t.cost is None else f"${t.cost:,.4f}",
        ]
        for t in totals
    ]
    header = ["AGENT", "VERSION", "FIRST USED", "SESSIONS", "TURNS", "ERRORS"]
    return _print_table([*header, "TOKENS IN", "CACHED", "OUT", "COST"], rows)


def _print_table(header: list[str], rows: Sequence[Sequence[str | None]]) -> None:
    cells = [header, *[[one_line(cell or "-", 300) for cell in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first, *lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    echo("\n".join([styled(first, bold=True), *lines]))


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


@command.command()
@click.argument("session_id", metavar="ID")
@_app_option
@shared_options("user", "store", "json")
def show(session_id: str, app: str | None, options: Options) -> None:
    """Show a session's conversation and state, and what it lost of the provider's cache."""
    from cuecard.cli.draw_changes import draw_advice
    from cuecard.runtime.cache_advice import advise_stored
    from cuecard.sessions import SessionKey

    options = replace(options, session=session_id)
    info = options.stored_session(app)
    store = options.sessions
    session = asyncio.run(store.get_session(**info.ids))
    calls = asyncio.run(store.get_calls(**info.ids))
    advice = asyncio.run(advise_stored(store, SessionKey(**info.ids), calls))
    versions = list(dict.fromkeys([call.version for call in calls if call.version]))
    state, messages = (session.state, session.messages) if session else ({}, ())
    if options.json:
        more = {"versions": versions, "cache": [each.to_json() for each in advice]}
        return print_json(asdict(info) | {"state": state, "messages": messages} | more)
    about = [info.app_name, info.user_id, count(info.turns, "turn"), _when(info.updated_at)]
    about += [f"version {version}" for version in versions]
    lines = [styled(info.id, bold=True) + styled(f"  {' · '.join(filter(None, about))}", dim=True)]
    lines += [line for message in messages for line in _message(message)]
    if state:
        lines += "", styled("state", bold=True), state_lines(state)
    if advice:
        lines.append(draw_advice(advice))
    return echo("\n".join(lines))


def _message(message: Message) -> Iterator[str]:
    if isinstance(message, UserMessage) and message.origin == "user":
        yield (
            "\n" + styled("you", fg="green", bold=True) + styled(f"  turn {message.turn}", dim=True)
        )
        yield inert(message.text)
        for files in (message.files, message.images, message.pdfs):
            yield from [styled(f"attached {one_line(file.name)}", dim=True) for file in files]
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
