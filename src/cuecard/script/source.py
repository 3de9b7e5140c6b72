"""The text of a script, places in it, and the problems found at them."""

import re
from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from types import TracebackType
from typing import Literal, get_args

from cuecard.core.errors import did_you_mean
from cuecard.core.files import Diagnostic, Location
from cuecard.core.prompts import Placement

MAX_DIAGNOSTICS = 1000  # of each severity
_COMPARISONS = 500_000  # characters of known names to compare with, for one file's suggestions

# docs/agent-script.md says what each one means.
Code = Literal[
    "syntax",
    "limit",
    "undefined",
    "unknown-key",
    "duplicate",
    "invalid-name",
    "read-only",
    "indentation",
    "no-effect",
    "no-value",
    "literal-text",
    "type-mismatch",
    "missing-input",
    "needs-org",
    "unused",
    "unreachable",
    "never-holds",
    "certain-loop",
    "org-drops",
    "org-last-guard",
    "org-reorders",
    "org-brackets",
    "org-literal",
    "org-name",
    "org-ask",
    "bare-name",
    "unsupported",
    "missing-key",
    "invalid-value",
    "invalid-target",
    "object-type",
    "missing-implementation",
    "signature",
    "unknown-action",
    "cache",
]
CODES: tuple[str, ...] = get_args(Code)

_IGNORE = re.compile(r"#[^\S\n]*+cuecard:[^\S\n]*+ignore(-file)?\[([^]\n]{0,1000}+)]")
_PLACEMENT = re.compile(r"(?im)^([^\S\n]*+)#[^\S\n]*+cuecard:[^\S\n]*+placement([^#\n]*)")
_PLACEMENTS: dict[str, Placement] = {"[auto]": "auto", "[leading]": "leading", "[late]": "late"}


class Mistake(Exception):
    """The rest of a line cannot be understood."""

    def __init__(self, at: int, message: str) -> None:
        self.at = at
        self.message = message


class Source:
    """A place is an offset into `text`. `with source:` reports a `Mistake` and goes on.

    With `deploying`, the script is part of an SFDX project, so what Salesforce rejects is an error.
    """

    def __init__(self, text: str, file: str, deploying: bool = False) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.file = file
        self.deploying = deploying
        self.for_org = deploying  # it should hold all that a deployment needs
        self.runs = True  # no error so far keeps it from running here
        self.errors: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self.skipped: dict[int, str] = {}  # by place, each block that only Salesforce can run
        self.ignored: dict[int, set[str]] = {}  # codes by line; 0 is the whole file
        self.placement: Placement | None = None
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

    def where(self, at: int) -> Location:
        return Location(self.file, self.line(at))

    def read_ignore_comments(self, statements: list[tuple[int, int]]) -> None:
        """A comment covers the statement on its line, or else the next. Spans are in order."""
        ends = [end for _, end in statements]
        covered: dict[int, set[str]] = {}  # by the statement's index, or -1 for the file
        for found in _IGNORE.finditer(self.text):
            codes = found[2].replace(",", " ").split()
            for code in [code for code in codes if code not in CODES]:
                message = f"There is no code {quote(code)}.{self.suggest(code, CODES)}"
                self.warning(found.start(2), "undefined", message)
            index = -1 if found[1] else bisect_right(ends, found.start())
            covered.setdefault(index, set()).update(codes)
        self.ignored[0] = covered.pop(-1, set())
        for index, ignored in covered.items():
            for start, end in statements[index : index + 1]:
                lines = range(self.line(start), self.line(end) + 1)
                self.ignored.update(dict.fromkeys(lines, ignored))

    def read_placement_comment(self) -> None:
        """It is a comment, since Salesforce rejects a key that it does not know."""
        for found in _PLACEMENT.finditer(self.text):
            if found[1]:  # it may be a line of a template
                message = "This has no effect here. A placement is the whole file's: unindent it."
                self.warning(found.end(1), "invalid-value", message)
            elif self.placement:
                self.warning(found.start(), "invalid-value", "Only the first placement counts.")
            elif not (placement := _PLACEMENTS.get("".join(found[2].lower().split()))):
                message = "This has no effect. Write placement[auto], [leading] or [late]."
                self.warning(found.start(2), "invalid-value", message)
            else:
                self.placement = placement

    def error(self, at: int, code: Code, message: str) -> None:
        """The script cannot run. This is never silenced."""
        self.runs = False
        self._add("error", at, code, message)

    def warning(self, at: int, code: Code, message: str) -> None:
        if not self._is_ignored(at, code):
            self._add("warning", at, code, message)

    def rejected(self, at: int, code: Code, message: str) -> None:
        """The script runs here, but Salesforce would not deploy it."""
        if not self._is_ignored(at, code):
            self._add("error" if self.deploying else "warning", at, code, message)

    def missing(self, at: int, message: str) -> None:
        """Only a deployment needs this, so a script that is not meant for one can do without."""
        if self.for_org:
            self.rejected(at, "missing-key", message)

    def syntax_error(self, at: int, message: str) -> None:
        """Nothing more is said about this line, since it would only follow from this."""
        self.error(at, "syntax", message)
        self._broken_lines.add(self.line(at))

    def suggest(self, name: str, known: Collection[str]) -> str:
        # Within a budget, or many mistakes among many names would take quadratic time.
        if self._comparisons <= 0 or len(name) > 100:
            return ""
        self._comparisons -= sum(map(len, known))
        return did_you_mean(name, known)

    def _is_ignored(self, at: int, code: Code) -> bool:
        return any(code in self.ignored.get(line, ()) for line in (0, self.line(at)))

    def _add(
        self, severity: Literal["error", "warning"], at: int, code: Code, message: str
    ) -> None:
        found = self.errors if severity == "error" else self.warnings
        if len(found) > MAX_DIAGNOSTICS or (line := self.line(at)) in self._broken_lines:
            return
        if len(found) == MAX_DIAGNOSTICS:
            code = "limit"
            message = f"There are more than {MAX_DIAGNOSTICS} {severity}s. Fix these first."
        column = at - self._line_starts[line - 1] + 1
        found.append(Diagnostic(self.file, line, column, severity, message, code))


def quote(text: str) -> str:
    """A piece of a script as a message shows it: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:60] + "...")
