"""Loads any kind of agent file, and the files that it names."""

import os
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from cuecard.core.errors import ConfigError
from cuecard.core.files import Diagnostic, place
from cuecard.loaders.paths import DECLARATIVE, kind_of, require, split_reference
from cuecard.loaders.python import find_object, import_file
from cuecard.runtime.agent import Agent
from cuecard.tools.base import Tool

PathLike = str | os.PathLike[str]


class Loader:
    """One load. A file that is named twice gives the same agent."""

    def __init__(
        self,
        actions: Mapping[str, Any] | PathLike | None = None,
        mock_actions: bool = False,
        connected: Mapping[str, Agent] | None = None,
        *,
        runs_python: bool = True,  # or else Python files are only read
    ) -> None:
        self.runs_python = runs_python
        self._actions, self._mock_actions, self._connected = actions, mock_actions, connected
        self.warnings: list[Diagnostic] = []
        self.partial: Agent | None = None  # what could be built of the last file, errors or not
        self.depth = 0  # of the agent that is being built, across files
        self._agents: dict[str, Agent | ConfigError] = {}
        self._open: list[str] = []
        self._has_script = False

    def load(self, path: str, *, adk: bool = False) -> Agent:
        path = os.path.expanduser(path)
        key = os.path.realpath(path)
        if key in self._open:
            chain = " -> ".join(map(place, [*self._open, key]))
            raise ConfigError(f"Agent files name each other without end: {chain}.")
        if key not in self._agents:
            self._open.append(key)
            try:
                self._agents[key] = self._load(path, adk)
            except ConfigError as error:
                self._agents[key] = error
            self._open.pop()
        if isinstance(agent := self._agents[key], ConfigError):
            raise agent
        if self._actions and not (self._open or self._has_script):
            raise ConfigError(f"{path}: has no script, so it has no actions to bind.")
        return agent

    def _load(self, path: str, adk: bool) -> Agent:
        file, name = split_reference(path)
        require(file)
        if (kind := kind_of(file)) == ".py":
            if not self.runs_python:
                from cuecard.loaders.unrun import agent_in

                return agent_in(file, name)
            return _python_agent(file, name)
        if kind == ".agent":
            from cuecard.script import load_script

            self._has_script = True
            return load_script(
                file,
                actions=self._bound,
                mock_actions=self._mock_actions,
                connected=self._connected,
            )
        if kind in DECLARATIVE:
            from cuecard.loaders.declarative import build

            return build(file, self, adk=adk)
        raise ConfigError(
            f"{path}: is no agent file. Give .yaml, .md, .txt, .agent, or file.py:name."
        )

    @cached_property
    def _bound(self) -> Mapping[str, Any] | None:
        given = self._actions
        return read_actions(given) if isinstance(given, str | os.PathLike) else given


def read_actions(path: PathLike) -> dict[str, Any]:
    """The functions of a Python file with its `ACTIONS` mapping, or a YAML file's outputs."""
    file = require(os.path.expanduser(path))
    if kind_of(file) != ".py":
        from cuecard.core.yaml_reader import Document

        return Document.open(file).read(dict[str, dict[str, Any]])
    names = vars(import_file(file))
    functions = {name: value for name, value in names.items() if _is_action(name, value)}
    if not isinstance(named := names.get("ACTIONS", {}), Mapping):
        raise ConfigError(f"{file}: ACTIONS must map names to functions.")
    return {**functions, **named}


def _is_action(name: str, value: object) -> bool:
    """Not what the file imports from Python itself: an action `remove` is not `os.remove`."""
    if name.startswith("_") or isinstance(value, type):
        return False
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    own = package not in sys.stdlib_module_names or isinstance(value, partial)
    return isinstance(value, Tool) or (callable(value) and own)


def _python_agent(file: str, name: str) -> Agent:
    if name:
        found = find_object(file, name)
        if not isinstance(found, Agent):
            raise ConfigError(f"{file}: '{name}' is a {type(found).__name__}, not an Agent.")
        return found
    agents = {n: value for n, value in vars(import_file(file)).items() if isinstance(value, Agent)}
    if only := agents.get("root_agent") or agents.get("agent"):
        return only
    if len(agents) == 1:
        return next(iter(agents.values()))
    if not agents:
        raise ConfigError(f"{file}: defines no Agent.")
    raise ConfigError(f"{file}: say which agent, as {file}:NAME. It has {', '.join(agents)}.")
