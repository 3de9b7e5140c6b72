"""Reads from the person at the terminal: a message, or a yes or a no."""

import asyncio
import sys
from collections.abc import Mapping, Sequence

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from cuecard.cli.terminal import echo, quoted
from cuecard.core.events import ApprovalEvent


class Editor:
    """Line editing, history, and completion of /commands."""

    def __init__(self, commands: Mapping[str, str], earlier: Sequence[str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            [("bold ansigreen", "› ")],
            history=InMemoryHistory(earlier),  # a file would outlast deleted sessions
            completer=WordCompleter(list(commands), meta_dict=commands, sentence=True),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text[:1] == "/"),
            key_bindings=keys,
            prompt_continuation="  ",
            reserve_space_for_menu=len(commands) + 1,
            output=create_output(sys.stderr),
        )

    async def read(self) -> str | None:
        """The next message, or `None` to leave. Ctrl-C drops what was typed."""
        echo(err=True)
        try:
            return await self._session.prompt_async(handle_sigint=False)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None


async def ask_approval(approval: ApprovalEvent) -> bool:
    """Shows all that the call would do, uncut. Anything but a yes is a no."""
    echo(quoted(approval.preview or msgspec.json.format(approval.arguments)), err=True)
    keys = create_input(always_prefer_tty=True)  # standard input may be a pipe
    with keys.raw_mode():  # what was typed before the question is no answer to it
        keys.read_keys()
    clear_typeahead(keys)
    session: PromptSession[str] = PromptSession(input=keys, output=create_output(sys.stderr))
    try:
        answer = await session.prompt_async(
            [("bold", f"  Run {approval.name}? [y/N] ")], handle_sigint=False
        )
    except EOFError:
        return False
    except KeyboardInterrupt:
        raise asyncio.CancelledError from None
    return answer.strip().lower() in ("y", "yes")
