"""Reports what a source cannot use, without repeating it at every turn."""

from collections.abc import Iterable

from cuecard.tools.base import ToolContext


def report_once(context: ToolContext, code: str, problems: Iterable[str]) -> None:
    """Give each notice once in a session."""
    for problem in problems:
        text = problem.encode(errors="replace").decode()  # file names can hold lone surrogates
        if text not in (reported := context.notes.setdefault("reported", {})):
            reported[text] = True
            context.notice(code, text)
