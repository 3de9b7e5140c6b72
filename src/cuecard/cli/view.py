"""Shows a turn as plain text or JSON: the answer on standard output, the rest on standard error."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, redirect_stdout

import click

from cuecard.cli.approvals import Approvals
from cuecard.cli.conversation import Conversation
from cuecard.cli.interrupts import ending_on_signals
from cuecard.cli.terminal import (
    describe,
    echo,
    inert,
    note,
    one_line,
    styled,
    usage_text,
    warn,
    warned,
)
from cuecard.core import events
from cuecard.core.messages import Todo, Usage
from cuecard.core.state import to_json
from cuecard.tools.base import Denial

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

    def __init__(self, conversation: Conversation, approvals: Approvals, *, chatting: bool) -> None:
        self.conversation, self.approvals, self.chatting = conversation, approvals, chatting
        self.out = sys.stdout
        self.speaker = conversation.name
        self.ended = False
        self.calls: list[events.UsageEvent] = []
        self._on_terminal = self.out.isatty()
        self._last = "\n"  # the end of the answer so far
        self._thought = ""  # the unfinished line of the model's reasoning
        self._cited: dict[str, str] = {}  # titles, by address

    async def take_turn(self, text: str, *, again: bool = False) -> None:
        warned.clear()
        self.calls, self._cited = [], {}
        # Tools may print, but only the answer goes to standard output.
        with ending_on_signals(), self.during_turn(), redirect_stdout(sys.stderr):
            turn = self.conversation.stream(text, self.approve, again=again)
            async with aclosing(turn) as stream:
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
            self.end_thought()
            self.end_answer()
        for number, (url, title) in enumerate(self._cited.items(), 1):
            note(f"[{number}] {one_line(title)}".rstrip() + f" {' '.join(url.split())}")
        if self.calls and (self.chatting or sys.stderr.isatty()):
            session = "" if self.chatting else f" · session {self.conversation.session_id}"
            note(usage_text(self.usage, [call.cost for call in self.calls]) + session)

    def show(self, event: events.Event) -> None:
        quiet = self.conversation.quiet_tools
        if not isinstance(event, events.ReasoningEvent):
            self.end_thought()
        match event:
            case events.ReasoningEvent(text=text):
                self.think(text)
            case events.CitationEvent(url=url, title=title):
                self._cited.setdefault(url, title)
            case events.ProgressEvent(text=text):
                self.progress(text)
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

    def think(self, text: str) -> None:
        *lines, self._thought = (self._thought + text).split("\n")
        for line in filter(str.strip, lines):
            self.aside(styled(f"┊ {line}", dim=True, italic=True))

    def end_thought(self) -> None:
        if self._thought:
            self.think("\n")

    def progress(self, text: str) -> None:
        self.aside(styled(f"  … {one_line(text)}", dim=True))

    def plan(self, items: Sequence[Todo]) -> None:
        self.aside(f"{styled('Plan', bold=True)}\n{checklist(items)}")

    async def approve(self, approval: events.ApprovalEvent) -> bool | Denial:
        return await self.approvals.decide(approval, self.interruption)

    @contextmanager
    def interruption(self) -> Iterator[None]:
        """Leaves the terminal to others for a while."""
        if self._on_terminal:
            self.end_answer()
        yield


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
