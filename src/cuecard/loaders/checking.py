"""Checks an agent file of any kind. For a script, nothing of the runtime is imported."""

from msgspec import Struct

from cuecard.core.errors import CuecardError
from cuecard.core.files import Diagnostic, place
from cuecard.loaders.diagnostics import diagnose


class Report(Struct, frozen=True):
    file: str
    ok: bool  # it has no errors, though it may have warnings
    topics: list[str]  # a script's topics, or the names of the agents
    diagnostics: list[Diagnostic]


def check(path: str, run_python: bool) -> Report:
    try:
        if path.lower().endswith(".agent"):
            from cuecard import script

            checked = script.check_file(path)
            topics, found = list(checked.topics), checked.diagnostics
        else:
            from cuecard.loaders.inspection import inspect_file

            topics, found = inspect_file(path, run_python)
    except CuecardError as error:
        topics, found = [], diagnose(error, place(path))
    ok = all(diagnostic.severity != "error" for diagnostic in found)
    return Report(path, ok, topics, found)
