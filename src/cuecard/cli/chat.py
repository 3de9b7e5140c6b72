"""`cuecard chat`: reads a line, and takes a turn or obeys a /command."""

import asyncio
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

import click

from cuecard.cli.attach import Attachable, conversation_for
from cuecard.cli.conversation import LocalConversation
from cuecard.cli.interrupts import CtrlC
from cuecard.cli.options import Options, read_state, shared_options
from cuecard.cli.stdin import read_line
from cuecard.cli.terminal import (
    echo,
    inert,
    note,
    one_line,
    report,
    state_lines,
    styled,
    usage_text,
    warn,
    wrap,
)
from cuecard.cli.view import View, checklist
from cuecard.core.errors import did_you_mean
from cuecard.core.messages import Usage, UserMessage
from cuecard.core.prices import cost_of

COMMANDS = {
    "/attach": "/attach FILE sends that file with your next message.",
    "/retry": "Ask again, without the last answer.",
    "/model": "Show the model. /model NAME changes it from the next turn on.",
    "/clear": "Start a new session. The old one stays stored.",
    "/prompt": "Show the prompt of the next model call. /prompt NAME shows that agent's.",
    "/state": "Show the state. /state KEY=VALUE sets a key.",
    "/status": "Show the session, its active agent, its plan and its tokens.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Alt-Enter starts a new line. Ctrl-C cancels a turn. Start with a space to send a /word."


@click.command("chat", cls=Attachable)
@shared_options()
def command(options: Options) -> None:
    """Talk with an agent. Type /help for the commands.

    With piped input, each line is one message.
    """
    Chat(options.view(conversation_for(options), chatting=True)).run()


class Chat:
    def __init__(self, view: View) -> None:
        self.view, self.conversation = view, view.conversation
        self._interactive = bool(sys.stdin and sys.stdin.isatty())
        self._last = ""  # the latest message, which is not stored if its turn failed at once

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
        from cuecard.cli.editor import Editor

        here = self.conversation
        earlier = loop.run(here.recall()) if isinstance(here, LocalConversation) else ()
        editor = Editor(COMMANDS, earlier)
        # The price list takes 0.2 s to load, which passes unnoticed while the user types.
        threading.Thread(target=cost_of, args=("openai:", Usage()), daemon=True).start()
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
                self._last = line
                await self.view.take_turn(line)
            return
        handlers: dict[str, Callable[[str], Awaitable[str]]] = {
            "/attach": self._attach,
            "/file": self._attach,
            "/retry": self._retry,
            "/model": self._model,
            "/clear": self._clear,
            "/prompt": self._prompt,
            "/state": self._state,
            "/status": self._status,
            "/help": self._help,
        }
        name = found[1].lower()
        if name in ("/exit", "/quit"):
            self.view.ended = True
        elif name not in handlers:
            hint = did_you_mean(name, COMMANDS) or " /help lists them."
            note(f"There is no command {name}.{hint}")
        elif said := await handlers[name]((found[2] or "").strip()):
            echo(said, err=True)

    async def _attach(self, given: str) -> str:
        from cuecard.context.files import attach

        paths = [given] * bool(given)
        if not os.path.exists(os.path.expanduser(given)):
            with suppress(ValueError):  # quoted, as when files are dropped on the window
                words = shlex.split(given)
                if all(os.path.exists(os.path.expanduser(word)) for word in words):
                    paths = words
        if not paths:
            return COMMANDS["/attach"]
        attach(UserMessage(""), paths)  # refuses now what would make the next turn fail
        self.conversation.attach(paths)
        return styled(f"{', '.join(paths)} will go with your next message.", dim=True)

    async def _retry(self, _: str) -> str:
        if not (text := self._last or await self.conversation.last_message()):
            return "There is no message to send again."
        note(f"› {one_line(text)}")
        await self.view.take_turn(text, again=True)
        return ""

    async def _model(self, name: str) -> str:
        return inert(await self.conversation.use_model(name))

    async def _clear(self, _: str) -> str:
        self.conversation.restart()
        self.view.approvals.always.clear()
        self._last = ""
        await self._greet()
        return ""

    async def _prompt(self, agent: str) -> str:
        from cuecard.cli.draw_prompt import draw_prompt

        prompt = await self.conversation.explain(agent=agent or None)
        return draw_prompt(prompt, sys.stderr, "" if agent else "next call", messages=False)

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
