"""Agent Script: `.agent` files parsed, checked and compiled to ordinary Agents.

`parse` and `check` load nothing of the runtime, so that checking a file starts at once.
"""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cuecard.core.files import FileError, place, read_text
from cuecard.core.lazy import lazy_names
from cuecard.script.checker import check_script
from cuecard.script.checking import check, check_bound, check_file
from cuecard.script.evaluator import ScriptError
from cuecard.script.findings import Gate, Proof, gates, prove
from cuecard.script.mocks import samples
from cuecard.script.org import differences
from cuecard.script.parser import parse
from cuecard.script.project import Project
from cuecard.script.tree import Action, Script

if TYPE_CHECKING:
    from cuecard.runtime.agent import Agent
    from cuecard.script.actions import outputs_of
    from cuecard.script.compiled import ActionTool, BindingTool, ScriptAgent

__all__ = [
    "Action",
    "ActionTool",
    "BindingTool",
    "Gate",
    "Project",
    "Proof",
    "Script",
    "ScriptAgent",
    "ScriptError",
    "check",
    "check_bound",
    "check_file",
    "differences",
    "gates",
    "load_script",
    "outputs_of",
    "parse",
    "prove",
    "samples",
]
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {"actions": "outputs_of", "compiled": "ActionTool BindingTool ScriptAgent"},
    )


def load_script(
    path: str | os.PathLike[str],
    *,
    actions: Mapping[str, Any] | None = None,
    mock_actions: bool = False,
    connected: "Mapping[str, Agent] | None" = None,
) -> "Agent":
    """The agent that a script describes, or a `FileError` with all of its errors.

    `actions` maps a target (`flow://X`), its bare name or an action's name to a function, a `Tool`
    or a dict of canned outputs. `mock_actions` fills the others with sample outputs. `connected`
    maps the names of `connected_subagent` blocks to agents.
    """
    script = parse(read_text(path), place(path))
    check_script(script)
    if not script.ok:
        raise FileError([found for found in script.diagnostics if found.severity == "error"])
    check_bound([script], actions or {})
    for found in [found for found in script.diagnostics if found.code == "unknown-action"]:
        logging.getLogger("cuecard").warning("%s:%s: %s", found.file, found.line, found.message)
    from cuecard.script.compiler import compile_script

    return compile_script(script, actions or {}, mock_actions, connected or {})
