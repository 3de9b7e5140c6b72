"""Reports what a source cannot use, without repeating it at every turn."""

from collections.abc import Iterable

from cuecard.core.state import valid_unicode
from cuecard.tools.base import ToolContext


def report_once(context: ToolContext, code: str, problems: Iterable[str]) -> None:
    """Give each notice once in a session."""
    for problem in problems:
        text = valid_unicode(problem)
        if text not in (reported := context.notes.setdefault("reported", {})):
            reported[text] = True
            context.notice(code, text)
