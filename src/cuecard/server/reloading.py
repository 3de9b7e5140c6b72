"""Loads the agent again when its files change, and keeps the last good one when that fails."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import Diagnostic, Location
from cuecard.core.functions import locate
from cuecard.core.watching import Watcher
from cuecard.loaders.deps import load_deps
from cuecard.loaders.diagnostics import diagnose
from cuecard.loaders.python import split_reference
from cuecard.runtime.options import log
from cuecard.runtime.runner import Runner


class Reloader:
    """Watches `file` and `actions`, and the files of the agents, instructions and tools in them.

    It looks when a request comes, so it needs no task and is never behind.
    """

    def __init__(
        self,
        load: Callable[[], Runner],
        file: str | None = None,
        actions: str | None = None,
        *,
        watch: bool = True,
        deps: str | None = None,  # as --deps takes them; built again with each version
    ) -> None:
        self._load, self.file, self.actions = load, file, actions
        named = [split_reference(os.path.expanduser(n))[0] for n in (file, actions) if n and watch]
        self._watcher = Watcher()
        for path in named:  # before they are read, so that no edit falls between
            self._watcher.add(path)
        self.runner = load()
        self._given_deps = deps
        self.deps: Any = None
        self.version = 1
        self.problems: list[Diagnostic] = []  # why the files as they are now cannot be used
        if named:
            self._watch(_sources(self.runner))

    async def refresh(self) -> None:
        if self._given_deps is not None and self.deps is None:
            self.deps = await load_deps(self._given_deps, self.runner)
        if not self._watcher.has_changed():
            return
        self._watcher.reset()
        try:
            runner = self._load()
            deps = await load_deps(self._given_deps, runner)
        except Exception as error:
            known = error if isinstance(error, CuecardError) else ConfigError(repr(error))
            self.problems = diagnose(known, Location(self.file or ""))
            self._watch(problem.file for problem in self.problems)
            listed = "\n".join(map(str, self.problems))
            log.warning("The edit cannot be used, so the last good version goes on.\n%s", listed)
            return
        runner.app_name = self.runner.app_name  # a renamed agent keeps its sessions
        self.runner, self.deps, self.version, self.problems = runner, deps, self.version + 1, []
        self._watch(_sources(runner))

    def _watch(self, paths: Iterator[str]) -> None:
        for path in filter(os.path.isfile, paths):
            self._watcher.add(path)


def _sources(runner: Runner) -> Iterator[str]:
    for agent in runner.agents.values():
        for part in (agent, agent.instruction, *agent.guidance_items, *agent.tools):
            source = locate(part) if callable(part) else getattr(part, "source", "")
            if isinstance(source, Location):
                yield source.file
