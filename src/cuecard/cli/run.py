"""`cuecard run`: one prompt, one answer."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cuecard.cli.attach import Attachable, conversation_for
from cuecard.cli.options import Options, shared_options
from cuecard.cli.stdin import read_all

if TYPE_CHECKING:
    from cuecard.cli.view import View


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
    print_answer(options.view(conversation_for(options), chatting=False), text)


def print_answer(view: "View", text: str) -> None:
    import asyncio

    try:
        asyncio.run(view.take_turn(text))
    except asyncio.CancelledError:  # Ctrl-C at a question
        raise KeyboardInterrupt from None


def read_prompt(words: Sequence[str]) -> str:
    """The words of the command line, then what was piped in."""
    said = " ".join([word for word in words if word != "-"])
    piped = ""
    if sys.stdin and ("-" in words or not sys.stdin.isatty()):
        piped = read_all(patient="-" in words or not said.strip())
    if text := "\n\n".join([part for part in (said, piped.rstrip("\n")) if part.strip()]):
        return text
    raise click.UsageError("Give a prompt, or pipe one in.")
