"""Agent files, turned into ordinary Agents. Each kind imports only what it needs."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuecard.loaders.checking import Report
    from cuecard.runtime.agent import Agent

PathLike = str | os.PathLike[str]


def load_agent(
    path: PathLike,
    *,
    actions: Mapping[str, Any] | PathLike | None = None,
    mock_actions: bool = False,
    connected: "Mapping[str, Agent] | None" = None,
) -> "Agent":
    """The agent in a `.yaml`, `.md`, `.txt` or `.agent` file, or at `file.py:name`.

    The rest is for scripts. `actions` binds their actions: a mapping, a Python file, or a YAML
    file of canned outputs. `mock_actions` gives the others sample outputs. `connected` names the
    agents of their `connected_subagent` blocks.
    """
    from cuecard.loaders.loading import Loader

    loader = Loader(actions, mock_actions, connected)
    agent = loader.load(os.fspath(path))
    for found in loader.warnings:
        logging.getLogger("cuecard").warning("%s:%s: %s", found.file, found.line, found.message)
    return agent


def check_file(path: PathLike, *, run_python: bool = False) -> "Report":
    """All that is wrong in an agent file. No model is called and no server is started.

    The Python files that it names are only read, unless `run_python` is true or it is one itself.
    """
    from cuecard.loaders.checking import check

    return check(os.fspath(path), run_python)


def agent_schema() -> dict[str, Any]:
    """The JSON Schema of a YAML agent file, and of a Markdown one's front matter."""
    import msgspec

    from cuecard.loaders.format import AgentFile

    schema = msgspec.json.schema(AgentFile)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
