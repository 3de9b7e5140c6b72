"""The text of a script, places in it, and the problems found at them."""

from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from types import TracebackType
from typing import Literal

from cuecard.core.errors import did_you_mean
from cuecard.core.files import Diagnostic

MAX_DIAGNOSTICS = 1000  # of each severity
_COMPARISONS = 500_000  # characters of known names to compare with, for one file's suggestions


class Mistake(Exception):
    """The rest of a line cannot be understood."""

    def __init__(self, at: int, message: str) -> None:
        self.at = at
        self.message = message


class Source:
    """A place is an offset into `text`. `with source:` reports a `Mistake` and goes on."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.file = file
        self.errors: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self._broken_lines: set[int] = set()
        self._comparisons = _COMPARISONS

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(error, Mistake):
            self.syntax_error(error.at, error.message)
        return isinstance(error, Mistake)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate([len(line) + 1 for line in self.text.split("\n")])]

    def line(self, at: int) -> int:
        return bisect_right(self._line_starts, at)

    def where(self, at: int) -> str:
        return f"{self.file}:{self.line(at)}"

    def error(self, at: int, message: str) -> None:
        self._add(self.errors, "error", at, message)

    def warning(self, at: int, message: str) -> None:
        self._add(self.warnings, "warning", at, message)

    def syntax_error(self, at: int, message: str) -> None:
        """Nothing more is said about this line, since it would only follow from this."""
        self.error(at, message)
        self._broken_lines.add(self.line(at))

    def suggest(self, name: str, known: Collection[str]) -> str:
        # Within a budget, or many mistakes among many names would take quadratic time.
        if self._comparisons <= 0 or len(name) > 100:
            return ""
        self._comparisons -= sum(map(len, known))
        return did_you_mean(name, known)

    def _add(
        self, found: list[Diagnostic], severity: Literal["error", "warning"], at: int, message: str
    ) -> None:
        if len(found) > MAX_DIAGNOSTICS or (line := self.line(at)) in self._broken_lines:
            return
        if len(found) == MAX_DIAGNOSTICS:
            message = f"There are more than {MAX_DIAGNOSTICS} {severity}s. Fix these first."
        column = at - self._line_starts[line - 1] + 1
        found.append(Diagnostic(self.file, line, column, severity, message))


def quote(text: str) -> str:
    """A piece of a script as a message shows it: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:60] + "...")
