"""Loads the agent again when its files change, and keeps the last good one when that fails."""

import os
import re
from collections.abc import Callable, Iterator

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import Diagnostic
from cuecard.core.functions import source_of
from cuecard.loaders.checking import diagnose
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
    ) -> None:
        self._load, self.file, self.actions = load, file, actions
        named = [split_reference(os.path.expanduser(n))[0] for n in (file, actions) if n and watch]
        self._stamps = {path: _stamp(path) for path in named}
        self.runner = load()
        self.version = 1
        self.problems: list[Diagnostic] = []  # why the files as they are now cannot be used
        if named:
            self._watch(_sources(self.runner))

    def refresh(self) -> None:
        if (stamps := {path: _stamp(path) for path in self._stamps}) == self._stamps:
            return
        self._stamps = stamps
        try:
            runner = self._load()
        except Exception as error:
            known = error if isinstance(error, CuecardError) else ConfigError(repr(error))
            self.problems = diagnose(known, self.file or "")
            self._watch(problem.file for problem in self.problems)
            listed = "\n".join(map(str, self.problems))
            log.warning("The edit cannot be used, so the last good version goes on.\n%s", listed)
            return
        runner.app_name = self.runner.app_name  # a renamed agent keeps its sessions
        self.runner, self.version, self.problems = runner, self.version + 1, []
        self._watch(_sources(runner))

    def _watch(self, paths: Iterator[str]) -> None:
        self._stamps = {path: _stamp(path) for path in paths if os.path.isfile(path)} | self._stamps


def _sources(runner: Runner) -> Iterator[str]:
    for agent in runner.agents.values():
        for part in (agent, agent.instruction, *agent.tools):
            source = source_of(part) if callable(part) else getattr(part, "source", "")
            yield re.sub(r":\d+$", "", source)


def _stamp(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size, found.st_ino
