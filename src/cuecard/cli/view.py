"""Shows a turn as plain text or JSON: the answer on standard output, the rest on standard error."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, redirect_stdout

import click

from cuecard.cli.conversation import Conversation
from cuecard.cli.interrupts import ending_on_signals
from cuecard.cli.terminal import (
    describe,
    echo,
    inert,
    note,
    one_line,
    quoted,
    styled,
    usage_text,
    warn,
    warned,
)
from cuecard.core import events
from cuecard.core.messages import Todo, Usage
from cuecard.core.state import to_json

_MARKS = {"not-started": "○", "in-progress": "◐", "completed": "●", "blocked": "✗"}
_COLOURS = {"in-progress": "cyan", "completed": "green", "blocked": "red"}
_HANDOVERS = {
    "accepted": "Handed over to a human.",
    "waiting": "A human has this conversation. Your message is stored for them.",
    "unavailable": "The agent asked for a human, but nobody is here to take over.",
}


def checklist(items: Sequence[Todo]) -> str:
    return "\n".join(
        f"  {styled(_MARKS[item.status], fg=_COLOURS.get(item.status))} {one_line(item.title)}"
        + styled(f"  {one_line(item.evidence)}".rstrip(), dim=True)
        for item in items
    )


class View:
    """Takes turns, and writes them as they come."""

    def __init__(self, conversation: Conversation, *, yes: bool, chatting: bool) -> None:
        self.conversation, self.yes, self.chatting = conversation, yes, chatting
        self.out = sys.stdout
        self.speaker = conversation.name
        self.ended = False
        self.calls: list[events.UsageEvent] = []
        self._on_terminal = self.out.isatty()
        self._last = "\n"  # the end of the answer so far
        self._asking = asyncio.Lock()

    async def take_turn(self, text: str) -> None:
        warned.clear()
        self.calls = []
        # Tools may print, but only the answer goes to standard output.
        with ending_on_signals(), self.during_turn(), redirect_stdout(sys.stderr):
            async with aclosing(self.conversation.stream(text, self.approve)) as stream:
                async for event in stream:
                    if isinstance(event, events.UsageEvent):
                        self.calls.append(event)
                    elif isinstance(event, events.EndEvent):
                        self.ended = True
                    self.show(event)

    @property
    def usage(self) -> Usage:
        return sum([call.usage for call in self.calls], Usage())

    @contextmanager
    def during_turn(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.end_answer()
        if self.calls and (self.chatting or sys.stderr.isatty()):
            session = "" if self.chatting else f" · session {self.conversation.session_id}"
            note(usage_text(self.usage, [call.cost for call in self.calls]) + session)

    def show(self, event: events.Event) -> None:
        quiet = self.conversation.quiet_tools
        match event:
            case events.TextEvent(agent, text):
                if agent != self.speaker:
                    self.speaker = agent
                    self.introduce(agent)
                self.answer(text)
            case events.ToolCallEvent(name=name, arguments=arguments) if name not in quiet:
                self.aside(
                    f"{styled('→ ' + name, fg='cyan')} {styled(one_line(arguments), dim=True)}"
                )
            case events.ToolResultEvent(name=name, result=result) if name not in quiet:
                colour = None if event.status == "done" else "red"
                self.aside(styled(f"  {one_line(result) or event.status}", fg=colour, dim=True))
            case events.PlanEvent(items=items):
                self.plan(items)
            case events.PhaseEvent(phase=phase):
                self.aside(styled(f"· {phase.replace('_', ' ')}", dim=True))
            case events.HandoverEvent(status=status):
                self.aside(styled(_HANDOVERS[status], fg="yellow"))
            case events.EndEvent():
                self.aside(styled("The agent ended the session.", dim=True))
            case events.NoticeEvent(message=message):
                warn(message)

    def welcome(self, text: str) -> None:
        self.answer(text)
        self.end_answer()

    def introduce(self, agent: str) -> None:
        self.aside(styled(f"[{agent}]", fg="magenta", bold=True))

    def answer(self, text: str) -> None:
        self.out.write(inert(text) if self._on_terminal else text)
        self.out.flush()
        self._last = text[-1:] or self._last

    def end_answer(self) -> None:
        if self._last != "\n":
            self.answer("\n")

    def aside(self, line: str) -> None:
        if self._on_terminal:
            self.end_answer()
        echo(line, err=True)

    def plan(self, items: Sequence[Todo]) -> None:
        self.aside(f"{styled('Plan', bold=True)}\n{checklist(items)}")

    async def approve(self, approval: events.ApprovalEvent) -> bool:
        if approval.preview and (self.yes or not sys.stderr.isatty()):
            self.aside(quoted(approval.preview))
        if self.yes:
            return True
        if not sys.stderr.isatty():
            warn(f"'{approval.name}' needs approval and there is no terminal to ask on. Use --yes.")
            return False
        async with self._asking:
            return await self.ask(approval)

    async def ask(self, approval: events.ApprovalEvent) -> bool:
        from cuecard.cli.asking import ask_approval

        return await ask_approval(approval)


class JsonView(View):
    """One event a line, then a `result` line, or an `error` line."""

    @contextmanager
    def during_turn(self) -> Iterator[None]:
        self._text: list[str] = []
        session = {"session_id": self.conversation.session_id}
        try:
            yield
        except BaseException as error:
            message = describe(error) if isinstance(error, Exception) else "Interrupted."
            self._write({"type": "error", "message": message, **session})
            raise
        self._write({"type": "result", "text": "".join(self._text), **session, "usage": self.usage})

    def show(self, event: events.Event) -> None:
        self._text.append(event.content)
        self._write(event)

    def welcome(self, text: str) -> None:
        self._write({"type": "welcome", "text": text})

    def _write(self, value: object) -> None:
        click.echo(to_json(value).decode(), self.out)


def open_view(conversation: Conversation, *, yes: bool, json: bool, chatting: bool) -> View:
    kind = JsonView if json else View
    if not json and sys.stdout.isatty() and sys.stderr.isatty() and os.getenv("TERM") != "dumb":
        from cuecard.cli.live import LiveView

        kind = LiveView
    return kind(conversation, yes=yes, chatting=chatting)
