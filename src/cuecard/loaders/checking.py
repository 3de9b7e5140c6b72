"""Checks an agent file of any kind. For a script, nothing of the runtime is imported."""

import os
import re
from typing import Literal

from msgspec import Struct

from cuecard.core.errors import CuecardError
from cuecard.core.files import Diagnostic, FileError, place, read_text


class Report(Struct, frozen=True):
    file: str
    ok: bool  # it has no errors, though it may have warnings
    topics: list[str]  # a script's topics, or the names of the agents
    diagnostics: list[Diagnostic]


def check(path: str) -> Report:
    try:
        if path.lower().endswith(".agent"):
            from cuecard import script

            checked = script.check(read_text(os.path.expanduser(path)), place(path))
            topics, found = list(checked.topics), checked.diagnostics
        else:
            from cuecard.loaders.inspection import inspect_file

            topics, found = inspect_file(path)
    except CuecardError as error:
        topics, found = [], diagnose(error, place(path))
    ok = all(diagnostic.severity != "error" for diagnostic in found)
    return Report(path, ok, topics, found)


def diagnose(
    problem: CuecardError | str, source: str, severity: Literal["error", "warning"] = "error"
) -> list[Diagnostic]:
    """A message as diagnostics: at the `file:line` that it starts with, or else at `source`."""
    if isinstance(problem, FileError):
        return problem.diagnostics
    message = str(problem).removeprefix(f"{source}: ")
    if placed := re.fullmatch(r"(?s)([^\n]+?):(\d+): (.*)", message):
        return [Diagnostic(placed[1], int(placed[2]), 1, severity, placed[3])]
    file, line = file_and_line(source)
    return [Diagnostic(file, line, 1, severity, message)]


def file_and_line(source: str) -> tuple[str, int]:
    file, _, line = source.rpartition(":")
    return (file, int(line)) if file and line.isdecimal() else (source, 1)
