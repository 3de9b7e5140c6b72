"""Loads the agent again when its files change, and keeps the last good one when that fails."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import Diagnostic, Location
from cuecard.core.functions import locate
from cuecard.core.watching import INTERVAL, Watcher
from cuecard.loaders import check_file
from cuecard.loaders.deps import load_deps
from cuecard.loaders.diagnostics import diagnose
from cuecard.loaders.paths import kind_of, split_reference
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
        self.previous: Runner | None = None  # the good version before this one
        self._given_deps = deps
        self.deps: Any = None
        self.version = 1
        self.problems: list[Diagnostic] = []  # why the files as they are now cannot be used
        self._checked: list[Diagnostic] | None = None  # what `check` last found in them
        self._next_check = 0.0
        if named:
            self._watch(_sources(self.runner))

    @property
    def warnings(self) -> list[Diagnostic]:
        if self._checked is None:
            self._checked = self._check()
        return [found for found in self._checked if found.severity == "warning"]

    async def refresh(self) -> None:
        if self._given_deps is not None and self.deps is None:
            self.deps = await load_deps(self._given_deps, self.runner)
        if not (self._watcher.has_changed() or self._may_be_mended()):
            return
        self._watcher.reset()
        self._checked = None
        try:
            runner = self._load()
            deps = await load_deps(self._given_deps, runner)
        except Exception as error:
            known = error if isinstance(error, CuecardError) else ConfigError(repr(error))
            self.problems = diagnose(known, Location(self.file or ""))
            self._watch(problem.file for problem in self.problems)
            self._checked = self._check()
            if self.file and kind_of(self.file) == ".py":  # for a module that it lacks
                self._watcher.add(os.path.dirname(split_reference(self.file)[0]) or ".")
            listed = "\n".join(map(str, self.problems))
            log.warning("The edit cannot be used, so the last good version goes on.\n%s", listed)
            return
        runner.app_name = self.runner.app_name  # a renamed agent keeps its sessions
        self.previous, self.runner, self.deps = self.runner, runner, deps
        self.version, self.problems = self.version + 1, []
        self._watch(_sources(runner))

    def _may_be_mended(self) -> bool:
        """A file that is named but missing is not watched. Once it comes, `check` finds less."""
        if not self.problems or time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + INTERVAL
        was, now = (
            {(d.file, d.line) for d in found} for found in (self._checked or (), self._check())
        )
        return was != now

    def _check(self) -> list[Diagnostic]:
        """Checking a Python file would run it again."""
        runs = not self.file or kind_of(self.file) == ".py"
        return [] if runs else check_file(self.file or "").diagnostics

    def _watch(self, paths: Iterator[str]) -> None:
        for path in filter(os.path.isfile, paths):
            self._watcher.add(path)


def _sources(runner: Runner) -> Iterator[str]:
    for agent in runner.agents.values():
        for part in (agent, agent.instruction, *agent.guidance_items, *agent.tools):
            source = locate(part) if callable(part) else getattr(part, "source", "")
            if isinstance(source, Location):
                yield source.file
