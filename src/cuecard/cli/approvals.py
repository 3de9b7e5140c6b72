"""Decides the calls that need a yes: by `--yes`, by an earlier "always", or by asking."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import msgspec

from cuecard.cli.terminal import echo, note, one_line, quoted, warn
from cuecard.core.events import ApprovalEvent
from cuecard.tools.base import Denial

# What an "always" covers: every call for which this gives the same words.
Scope = Callable[[ApprovalEvent], str]


class Approvals:
    def __init__(self, *, yes: bool, scope: Scope | None = None) -> None:
        self.always: set[str] = set()
        self._yes, self._scope = yes, scope or (lambda approval: approval.name)
        self._one_at_a_time = asyncio.Lock()

    async def decide(
        self, approval: ApprovalEvent, terminal: Callable[[], AbstractContextManager[object]]
    ) -> bool | Denial:
        """`terminal` clears the way for a question."""
        async with self._one_at_a_time:
            scope = self._scope(approval)
            allowed = self._yes or scope in self.always
            if allowed or not sys.stderr.isatty():
                if approval.preview:
                    with terminal():
                        echo(quoted(approval.preview), err=True)
                if not allowed:
                    warn(
                        f"'{approval.name}' needs approval and there is no terminal to ask on. "
                        "Use --yes."
                    )
                return allowed
            with terminal():
                answer = await _ask(approval, scope)
            if answer.lower() in ("a", "always"):
                self.always.add(scope)
            elif answer.lower() in ("", "n", "no"):
                return False
            elif answer.lower() not in ("y", "yes"):
                return Denial(answer)
            return True


async def _ask(approval: ApprovalEvent, scope: str) -> str:
    """Shows all that the call would do, uncut."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input import create_input
    from prompt_toolkit.input.typeahead import clear_typeahead
    from prompt_toolkit.output import create_output

    echo(quoted(approval.preview or msgspec.json.format(approval.arguments)), err=True)
    what = "exactly this" if scope == approval.preview else one_line(scope)
    note(f"  a: always allow {what}\n  Or say what to do instead.")
    keys = create_input(always_prefer_tty=True)  # standard input may be a pipe
    with keys.raw_mode():  # what was typed before the question is no answer to it
        keys.read_keys()
    clear_typeahead(keys)
    session: PromptSession[str] = PromptSession(input=keys, output=create_output(sys.stderr))
    question = [("bold", f"  Run {approval.name}? [y/N] ")]
    try:
        return (await session.prompt_async(list(question), handle_sigint=False)).strip()
    except EOFError:
        return ""
    except KeyboardInterrupt:
        raise asyncio.CancelledError from None
