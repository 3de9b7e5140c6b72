"""Checks an agent file of any kind. For a script, nothing of the runtime is imported."""

import re

from msgspec import Struct

from cuecard.core.errors import CuecardError
from cuecard.core.files import Diagnostic, FileError, place, read_text
from cuecard.loaders.python import split_reference


class Report(Struct, frozen=True):
    file: str
    ok: bool  # it has no errors, though it may have warnings
    topics: list[str]  # a script's topics, or the names of the agents
    diagnostics: list[Diagnostic]


def check(path: str) -> Report:
    topics: list[str] = []
    found: list[Diagnostic] = []
    try:
        if path.lower().endswith(".agent"):
            from cuecard import script

            checked = script.check(read_text(path), place(path))
            topics, found = list(checked.topics), checked.diagnostics
        else:
            from cuecard.loaders.loading import Loader

            topics = [Loader(mock_actions=True).load(path).name]
    except CuecardError as error:
        found += diagnose(error, place(split_reference(path)[0]))
    ok = all(diagnostic.severity != "error" for diagnostic in found)
    return Report(path, ok, topics, found)


def diagnose(error: CuecardError, file: str) -> list[Diagnostic]:
    if isinstance(error, FileError):
        return error.diagnostics
    if placed := re.fullmatch(r"(?s)([^\n]+?):(\d+): (.*)", str(error)):
        return [Diagnostic(placed[1], int(placed[2]), 1, "error", placed[3])]
    return [Diagnostic(file, 1, 1, "error", str(error).removeprefix(f"{file}: "))]
