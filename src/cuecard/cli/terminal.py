"""Messages on standard error. Whatever text they quote cannot drive the terminal."""

import errno
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from cuecard.core.errors import CuecardError

if TYPE_CHECKING:
    from cuecard.core.files import Diagnostic
    from cuecard.core.messages import Usage

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff]")
_WIDEST_LINE = 160
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
warned: set[str] = set()  # a notice is both logged and an event; each turn clears this


def inert(text: str) -> str:
    """`text` with each control character as a visible symbol, such as ␛."""
    return _CONTROLS.sub(
        lambda found: chr(0x2400 + ord(found[0])) if found[0] < " " else "\ufffd",
        text.replace("\r\n", "\n"),
    )


def one_line(text: str, width: int = 100) -> str:
    line = " ".join(text[: width * 4].split())
    return inert(line if len(line) <= width else line[: width - 1] + "…")


def _cells(text: str) -> str:
    """`text` with a NUL after each letter that takes two columns."""
    from unicodedata import east_asian_width

    return "".join([letter + "\0" * (east_asian_width(letter) in "WF") for letter in text])


def wrap(line: str, width: int) -> list[str]:
    """The rows of an inert line, each at most `width` columns wide."""
    import textwrap

    cells = line if line.isascii() else _cells(line)
    spare = "\0" in cells  # a row can end between a letter and its NUL
    rows = textwrap.wrap(cells, width - spare, break_on_hyphens=False)
    return [row.replace("\0", "") for row in rows] or [""]


def styled(text: str, **style: Any) -> str:
    """Inert text in a `click.style`, which `echo` drops where there is no terminal."""
    return click.style(inert(text), **style)


def usage_text(usage: "Usage", costs: Sequence[float | None] = ()) -> str:
    """The cost is given only if that of every call is known."""
    known = [cost for cost in costs if cost is not None]
    cost = f" · ${sum(known):.4f}" if known and len(known) == len(costs) else ""
    return f"{usage.input:,} in ({usage.cached_share:.0%} cached) · {usage.output:,} out{cost}"


def dotted(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def state_lines(state: Mapping[str, Any]) -> str:
    from cuecard.core.state import to_json

    pairs = [(styled(key, fg="cyan"), to_json(state[key]).decode()) for key in sorted(state)]
    return "\n".join([f"{key} = {inert(value)}" for key, value in pairs])


def echo(line: str = "", *, err: bool = False) -> None:
    # The stream is looked up now, since a live display stands in for it.
    stream = sys.stderr if err else sys.stdout
    click.echo(line, stream, color=False if os.environ.get("NO_COLOR") else None)


def note(text: str) -> None:
    echo(styled(text, dim=True), err=True)


def warn(message: str) -> None:
    if message not in warned:
        warned.add(message)
        echo(f"{styled('warning:', fg='yellow', bold=True)} {inert(message)}", err=True)


def print_json(value: object) -> None:
    import msgspec

    from cuecard.core.state import to_json

    click.echo(msgspec.json.format(to_json(value)).decode())


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        if error and not logging.getLogger("cuecard").isEnabledFor(logging.DEBUG):
            from cuecard.loaders.python import blame

            file, line, message = blame(error)
            cause = f"{file}:{line}: " * bool(file) + message
            warn("\n  ".join([record.getMessage(), cause, *getattr(error, "__notes__", ())]))
        else:
            (warn if record.levelno >= logging.WARNING else note)(self.format(record))


_handler = _Log()


def start_logging(*, debug: bool) -> None:
    log = logging.getLogger("cuecard")
    log.setLevel(logging.DEBUG if debug else logging.WARNING)
    log.addHandler(_handler)


def print_diagnostics(diagnostics: "list[Diagnostic]", *, err: bool = False) -> None:
    """Each problem, with the line that it is on."""
    from cuecard.core.files import read_text

    sources: dict[str, list[str]] = {}
    for found in diagnostics:
        if found.file not in sources:
            try:
                sources[found.file] = read_text(found.file).split("\n")
            except CuecardError:
                sources[found.file] = []
        colour = "red" if found.severity == "error" else "yellow"
        where = styled(f"{found.file}:{found.line}:{found.column}:", bold=True)
        severity = styled(f"{found.severity}:", fg=colour, bold=True)
        code = styled(f" [{found.code}]", dim=True) * bool(found.code)
        lines = [f"{where} {severity} {inert(found.message)}{code}"]
        for line in filter(str.strip, sources[found.file][found.line - 1 : found.line]):
            start = max(0, found.column - _WIDEST_LINE // 2)
            line = line[start : start + _WIDEST_LINE].expandtabs(1)
            before = line[: found.column - 1 - start]
            lines += (
                styled(f"{found.line:>5} | ", dim=True) + inert(line),
                styled("      | ", dim=True)
                + " " * len(_cells(before))
                + styled("^", fg=colour, bold=True),
            )
        echo("\n".join(lines), err=err)


def describe(error: BaseException) -> str:
    """One message for any failure: the cause, its place in the user's code, and its notes."""
    from cuecard.loaders.python import blame

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    file, line, message = blame(error)
    if isinstance(error, UnicodeEncodeError) and not file:
        message = "A file's name or an environment variable is not UTF-8 text. Rename or unset it."
    elif isinstance(error, OSError) and error.errno == errno.ENOSPC and not file:
        message = f"{error.filename or 'The output'} cannot be written: the disk is full."
    elif not isinstance(error, CuecardError):
        message = f"{file}:{line}: {message}" if file else message
        message += "\n  Run again with --debug to see the traceback."
    return "\n  ".join([message, *getattr(error, "__notes__", ())])


def report(error: BaseException) -> None:
    from cuecard.core.files import FileError

    if logging.getLogger("cuecard").isEnabledFor(logging.DEBUG):
        from traceback import format_exception

        note("".join(format_exception(error)))
    if isinstance(error, FileError):
        print_diagnostics(error.diagnostics, err=True)
    else:
        echo(f"{styled('error:', fg='red', bold=True)} {inert(describe(error))}", err=True)


def quoted(details: str) -> str:
    """What a call would do, behind a bar, and in colour if it is a diff."""
    colours = _DIFF_COLOURS if "\n@@" in details else {}
    return "\n".join(
        styled("  │ ", fg="yellow") + styled(line, fg=colours.get(line[:1]))
        for line in details.rstrip("\n").split("\n")
    )
