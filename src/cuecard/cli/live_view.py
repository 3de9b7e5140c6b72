"""Shows a turn on a terminal: rendered Markdown, with the plan and a spinner kept below it."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.control import Control
from rich.live import Live
from rich.segment import ControlType, Segment, SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from cuecard.cli.approvals import Approvals
from cuecard.cli.conversation import Conversation
from cuecard.cli.markdown import Blocks, render
from cuecard.cli.terminal import inert, one_line, styled
from cuecard.cli.view import View, checklist
from cuecard.core.events import (
    Event,
    ProgressEvent,
    ReasoningEvent,
    TextEvent,
    ToolResultEvent,
    UsageEvent,
)
from cuecard.core.messages import Todo

_HINT = "Working… Ctrl-C cancels"
_BEGINNINGS = TextEvent, ReasoningEvent, ProgressEvent, UsageEvent
_GATHER = 0.03  # seconds for which finished blocks wait, since each print redraws the live area


def _around_current(plan: Sequence[Todo], rows: int) -> Sequence[Todo]:
    """As much of a plan as fits: rows that scroll off the screen could not be erased."""
    current = next((n for n, item in enumerate(plan) if item.status == "in-progress"), len(plan))
    start = max(0, min(current - rows // 2, len(plan) - rows))
    return plan[start : start + rows]


class _Interrupting:
    """A stream that clears the live area before anyone writes, as a progress bar or a tool does."""

    def __init__(self, stream: TextIO, clear: Callable[[], None]) -> None:
        self._stream, self._clear = stream, clear

    def write(self, text: str) -> int:
        self._clear()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LiveView(View):
    def __init__(self, conversation: Conversation, approvals: Approvals, *, chatting: bool) -> None:
        super().__init__(conversation, approvals, chatting=chatting)
        self._console, self._blocks = Console(file=self.out), Blocks()
        self._plan: Sequence[Todo] = ()
        self._finished: list[str] = []  # blocks that are not printed yet
        self._gap = False  # whether a blank line is due before the next block
        self._has_begun = self._hinted = False  # whether a model has answered; `_HINT` is showing
        self._interrupted = False
        self._spinner = Spinner("dots", Text(_HINT, style="dim"), style="cyan")
        self._live = self._new_live()

    def _new_live(self) -> Live:
        return Live(
            console=self._console,
            get_renderable=self._draw,
            refresh_per_second=12,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def _draw(self) -> RenderableType:
        below: list[RenderableType] = [self._spinner]
        if plan := _around_current(self._plan, max(1, self._console.height - 4)):
            below.insert(0, Text.from_ansi(checklist(plan), no_wrap=True))
        room = max(1, self._console.height - len(plan) - 3)
        lines = render(self._console, self._blocks.tail())
        lines = [[], *lines] if lines and self._gap else lines
        return Group(SegmentLines(lines[-room:], new_lines=True), *below)

    @contextmanager
    def during_turn(self) -> Iterator[None]:
        self._plan, self._gap = (), False
        self._status(_HINT)
        self.speaker = "" if self.chatting else self.speaker
        stream = cast(TextIO, _Interrupting(sys.stderr, self._clear))
        with redirect_stderr(stream), super().during_turn():
            try:
                if self._has_begun:
                    self._live.start()
                else:  # a local model may yet be fetched, by a process that draws its own bar
                    self._console.print(_HINT, style="dim", end="\r", highlight=False)
                    self._hinted = True
                yield
            finally:
                self._clear()
                self.end_answer()
                if self._plan:
                    super().plan(self._plan)

    def _clear(self) -> None:
        if self._live.is_started:
            self._live.stop()
            self._live = self._new_live()  # the old one would erase its last height again
        if self._hinted:
            self._hinted = False
            self._console.control(Control((ControlType.ERASE_IN_LINE, 0)))

    def show(self, event: Event) -> None:
        if not self._has_begun and isinstance(event, _BEGINNINGS):
            self._has_begun = True
            self._clear()
        if isinstance(event, ToolResultEvent):
            self._status(_HINT)
        super().show(event)
        if self._has_begun and not self._interrupted:
            self._live.start()

    def introduce(self, agent: str) -> None:
        self.aside(styled(agent, fg="magenta", bold=True))

    def answer(self, text: str) -> None:
        if blocks := self._blocks.feed(inert(text.replace("\r", ""))):
            if not self._finished:
                asyncio.get_running_loop().call_later(_GATHER, self._print)
            self._finished += blocks

    def end_answer(self) -> None:
        self._finished.append(self._blocks.finish())
        self._print()

    def _print(self) -> None:
        blocks, self._finished = self._finished, []
        lines: list[list[Segment]] = []
        for block in filter(str.strip, blocks):
            if rendered := render(self._console, block):
                lines += [[]] * self._gap + rendered
                self._gap = True
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True), crop=False)

    def think(self, text: str) -> None:
        super().think(text)
        self._status(self._thought[-max(1, self._console.width - 4) :] or _HINT)

    def progress(self, text: str) -> None:
        self._status(text)

    def _status(self, text: str) -> None:
        line = one_line(text, max(10, self._console.width - 3))
        self._spinner.update(text=Text(line, style="dim", no_wrap=True))

    def aside(self, line: str) -> None:
        super().aside(line)
        self._gap = False

    def plan(self, items: Sequence[Todo]) -> None:
        self._plan = items

    @contextmanager
    def interruption(self) -> Iterator[None]:
        self.end_answer()
        self._clear()
        self._interrupted = True
        try:
            yield
        finally:
            self._interrupted = False
        self._live.start()
