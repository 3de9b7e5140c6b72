"""The chat loop: reads a line, and takes a turn or obeys a /command."""

import asyncio
import re
import shutil
import sys
from collections.abc import Awaitable, Callable

import click

from cuecard.cli.conversation import LocalConversation
from cuecard.cli.interrupts import CtrlC
from cuecard.cli.options import read_state
from cuecard.cli.piped import read_line
from cuecard.cli.terminal import (
    echo,
    inert,
    note,
    report,
    state_lines,
    styled,
    usage_text,
    warn,
    wrap,
)
from cuecard.cli.view import View, checklist
from cuecard.core.errors import did_you_mean

COMMANDS = {
    "/prompt": "Show the prompt of the next model call. /prompt NAME shows that agent's.",
    "/state": "Show the state. /state KEY=VALUE sets a key.",
    "/status": "Show the session, its active agent, its plan and its tokens.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Alt-Enter starts a new line. Ctrl-C cancels a turn. Start with a space to send a /word."


class Chat:
    def __init__(self, view: View) -> None:
        self.view, self.conversation = view, view.conversation
        self._interactive = bool(sys.stdin and sys.stdin.isatty())

    def run(self) -> None:
        """With piped input, it exits with 1 if any turn failed."""
        failed, ctrl_c = False, CtrlC()
        # One loop for all turns keeps connections warm.
        with asyncio.Runner() as loop:
            loop.run(self._greet())
            read = self._reader(loop)
            if self._interactive:
                ctrl_c.take_over()
            while not self.view.ended and (line := read()) is not None:
                try:
                    loop.run(ctrl_c.cancels(self._handle(line)))
                except (KeyboardInterrupt, asyncio.CancelledError):
                    if not self._interactive:
                        raise KeyboardInterrupt from None
                    note("\nCancelled.")
                except BrokenPipeError:
                    raise
                except Exception as error:
                    report(error)
                    failed = True
            if self._interactive and loop.run(self.conversation.status()).usage.input:
                note(f"To come back, add --session {self.conversation.session_id}")
        if failed and not self._interactive:
            sys.exit(1)

    def _reader(self, loop: asyncio.Runner) -> Callable[[], str | None]:
        if not self._interactive:
            return read_line
        from cuecard.cli.asking import Editor

        here = self.conversation
        earlier = loop.run(here.recall()) if isinstance(here, LocalConversation) else ()
        editor = Editor(COMMANDS, earlier)
        return lambda: loop.run(editor.read())

    async def _greet(self) -> None:
        conversation = self.conversation
        status = await conversation.status()
        resumed = status.active_agent is not None
        if self._interactive:
            session = f"{'back in ' * resumed}session {conversation.session_id}"
            active = f" with {status.active_agent}" * (
                status.active_agent not in (None, conversation.name)
            )
            about = styled(f"  {session}{active} · /help · Ctrl-D leaves", dim=True)
            echo(styled(conversation.name, bold=True) + about, err=True)
        if not resumed and (welcome := await conversation.welcome()):
            self.view.welcome(welcome)

    async def _handle(self, line: str) -> None:
        if not (found := re.fullmatch(r"(?s)(/[a-zA-Z]+)(?:\s+(.*))?", line)):
            if line.strip():
                await self.view.take_turn(line)
            return
        handlers: dict[str, Callable[[str], Awaitable[str]]] = {
            "/prompt": self._prompt,
            "/state": self._state,
            "/status": self._status,
            "/help": self._help,
        }
        name = found[1].lower()
        if name in ("/exit", "/quit"):
            self.view.ended = True
        elif name in handlers:
            echo(await handlers[name](found[2] or ""), err=True)
        else:
            hint = did_you_mean(name, COMMANDS) or " /help lists them."
            note(f"There is no command {name}.{hint}")

    async def _prompt(self, agent: str) -> str:
        from cuecard.cli.prompts import draw_prompt

        prompt = await self.conversation.explain(agent=agent.strip() or None)
        return draw_prompt(prompt, sys.stderr, "" if agent else "next call")

    async def _state(self, pair: str) -> str:
        try:
            self.conversation.set_state(read_state([pair] if pair else []))
        except click.BadParameter as error:
            warn(error.message)
        return state_lines(await self.conversation.state()) or "The state is empty."

    async def _status(self, _: str) -> str:
        status = await self.conversation.status()
        agent = status.active_agent or self.conversation.name
        line = f"session {self.conversation.session_id} · {agent} · {usage_text(status.usage)}"
        return f"{inert(line)}\n{checklist(status.plan)}".rstrip()

    async def _help(self, _: str) -> str:
        width = max(30, shutil.get_terminal_size().columns)
        lines = [
            styled(name.ljust(9), bold=True) + f"\n{'':9}".join(wrap(text, width - 9))
            for name, text in COMMANDS.items()
        ]
        return "\n".join([*lines, styled("\n".join(wrap(_KEYS, width)), dim=True)])
