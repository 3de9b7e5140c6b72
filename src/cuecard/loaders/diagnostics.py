"""Errors and notices as diagnostics."""

import re
from typing import Literal

from cuecard.core.errors import CuecardError
from cuecard.core.files import Diagnostic, FileError, Location, Source


def diagnose(
    problem: CuecardError | str, source: Source, severity: Literal["error", "warning"] = "error"
) -> list[Diagnostic]:
    """A message as diagnostics: at the `file:line` that it starts with, or else at `source`."""
    if isinstance(problem, FileError):
        return problem.diagnostics
    message = str(problem).removeprefix(f"{source}: ")
    if placed := re.fullmatch(r"(?s)([^\n]+?):(\d+): (.*)", message):
        return [Diagnostic(placed[1], int(placed[2]), 1, severity, placed[3])]
    at = source if isinstance(source, Location) else Location(source)
    return [Diagnostic(at.file, at.line or 1, 1, severity, message)]
