"""Shows a turn on a terminal: rendered Markdown, with the plan and a spinner kept below it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.control import Control
from rich.live import Live
from rich.segment import ControlType, SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from cuecard.cli.conversation import Conversation
from cuecard.cli.markdown import Blocks, render
from cuecard.cli.terminal import inert, styled
from cuecard.cli.view import View, checklist
from cuecard.core.events import ApprovalEvent, Event, TextEvent, UsageEvent
from cuecard.core.messages import Todo

_HINT = "Working… Ctrl-C cancels"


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
    def __init__(self, conversation: Conversation, *, yes: bool, chatting: bool) -> None:
        super().__init__(conversation, yes=yes, chatting=chatting)
        self._console, self._blocks = Console(file=self.out), Blocks()
        self._plan: Sequence[Todo] = ()
        self._gap = False  # whether a blank line is due before the next block
        self._has_begun = self._hinted = False  # whether a model has answered; `_HINT` is showing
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
                self.end_answer()
                self._clear()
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
        if not self._has_begun and isinstance(event, TextEvent | UsageEvent):
            self._has_begun = True
            self._clear()
        super().show(event)
        if self._has_begun:
            self._live.start()

    def introduce(self, agent: str) -> None:
        self.aside(styled(agent, fg="magenta", bold=True))

    def answer(self, text: str) -> None:
        for block in self._blocks.feed(inert(text.replace("\r", ""))):
            self._print(block)

    def end_answer(self) -> None:
        self._print(self._blocks.finish())

    def _print(self, block: str) -> None:
        if lines := render(self._console, block):
            self._console.print(SegmentLines([[]] * self._gap + lines, new_lines=True))
            self._gap = True

    def aside(self, line: str) -> None:
        super().aside(line)
        self._gap = False

    def plan(self, items: Sequence[Todo]) -> None:
        self._plan = items

    async def ask(self, approval: ApprovalEvent) -> bool:
        self.end_answer()
        self._clear()
        answer = await super().ask(approval)
        self._live.start()
        return answer
