"""`cuecard run`: one prompt, one answer."""

import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cuecard.cli.attach import Attachable, conversation_for
from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import warn
from cuecard.core.errors import ConfigError

if TYPE_CHECKING:
    from cuecard.cli.conversation import Conversation

PATIENCE = 3  # seconds to wait for the first byte of a pipe that nobody asked us to read


@click.command("run", cls=Attachable)
@click.argument("prompt", nargs=-1)
@shared_options()
def command(prompt: Sequence[str], options: Options) -> None:
    """Answer one prompt.

    Piped input is added after PROMPT. Add - to wait for input that is slow to start.

    \b
      cuecard run "Say hello" --model local
      git diff | cuecard run "Review this" --agent reviewer.md
    """
    text = read_prompt(prompt)
    print_answer(conversation_for(options), text, options)


def print_answer(conversation: "Conversation", text: str, options: Options) -> None:
    """Take one turn and print it, as `--json` and `--yes` say."""
    import asyncio

    from cuecard.cli.view import open_view

    view = open_view(conversation, yes=options.yes, json=options.json, chatting=False)
    try:
        asyncio.run(view.take_turn(text))
    except asyncio.CancelledError:  # Ctrl-C at a question
        raise KeyboardInterrupt from None


def read_prompt(words: Sequence[str]) -> str:
    """The words of the command line, then what was piped in."""
    said = " ".join([word for word in words if word != "-"])
    piped = ""
    if sys.stdin and ("-" in words or not sys.stdin.isatty()):
        piped = _read_input(patient="-" in words or not said.strip())
    if text := "\n\n".join([part for part in (said, piped.rstrip("\n")) if part.strip()]):
        return text
    raise click.UsageError("Give a prompt, or pipe one in.")


def _read_input(*, patient: bool) -> str:
    from cuecard.core.files import MAX_FILE_BYTES

    # A thread, since only POSIX can poll a pipe; unbuffered, so that it holds no lock at exit.
    first: list[bytes] = []
    stream = sys.stdin.buffer

    def read_first() -> None:
        try:
            first.append(getattr(stream, "raw", stream).read(1) or b"")
        except OSError:  # as under nohup, which makes it unreadable on purpose
            first.append(b"")

    reader = threading.Thread(target=read_first, daemon=True)
    reader.start()
    reader.join(None if patient else PATIENCE)
    if not first:
        warn(f"Nothing came on standard input in {PATIENCE} s, so it is ignored. Add - to wait.")
        return ""
    data = first[0] and first[0] + stream.read(MAX_FILE_BYTES)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"Standard input is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError("Standard input is not UTF-8 text.") from None
