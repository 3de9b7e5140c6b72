"""Asks the person at the terminal whether a tool call may run."""

import asyncio
import sys

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from cuecard.cli.terminal import echo, styled
from cuecard.core.events import ApprovalEvent

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


async def ask_approval(approval: ApprovalEvent) -> bool:
    """Shows all that the call would do, uncut. Anything but a yes is a no."""
    details = approval.preview or msgspec.json.format(approval.arguments)
    is_diff = "\n@@" in details
    for line in details.rstrip("\n").split("\n"):
        colour = _DIFF_COLOURS.get(line[:1]) if is_diff else None
        echo(styled("  │ ", fg="yellow") + styled(line, fg=colour), err=True)
    keys = create_input(always_prefer_tty=True)  # standard input may be a pipe
    with keys.raw_mode():  # what was typed before the question is no answer to it
        keys.read_keys()
    clear_typeahead(keys)
    session: PromptSession[str] = PromptSession(input=keys, output=create_output(sys.stderr))
    try:
        answer = await session.prompt_async([("bold", f"  Run {approval.name}? [y/N] ")])
    except EOFError:
        return False
    except KeyboardInterrupt:
        raise asyncio.CancelledError from None
    return answer.strip().lower() in ("y", "yes")
