"""Reads a chat's next message from the person at the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    PathCompleter,
    WordCompleter,
)
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from cuecard.cli.terminal import echo

_MENU_ROWS = 6


class _Commands(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._names = WordCompleter(list(commands), meta_dict=commands, sentence=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, path = document.text_before_cursor.partition(" ")
        if command == "/attach" and space:
            return PathCompleter(expanduser=True).get_completions(Document(path), event)
        return self._names.get_completions(document, event)


class Editor:
    """Line editing, history, and completion of /commands."""

    def __init__(self, commands: Mapping[str, str], earlier: Sequence[str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            [("bold ansigreen", "› ")],
            history=InMemoryHistory(earlier),  # a file would outlast deleted sessions
            completer=_Commands(commands),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text[:1] == "/"),
            key_bindings=keys,
            prompt_continuation="  ",
            reserve_space_for_menu=_MENU_ROWS,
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
