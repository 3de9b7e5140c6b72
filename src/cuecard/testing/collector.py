"""A scenario file as pytest tests: one for each scenario, and one for its snapshots."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from cuecard.core.errors import CuecardError
from cuecard.testing import files
from cuecard.testing.case import Case
from cuecard.testing.suite import Suite

_SUITE = pytest.StashKey[tuple[Suite, asyncio.Runner]]()


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = files.read(self.path, update=self.config.getoption("cuecard_update"))
        except CuecardError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            yield ScenarioItem.from_parent(self, name=case.name, case=case)


class ScenarioItem(pytest.Item):
    def __init__(self, *, case: Case, **given: Any) -> None:
        super().__init__(**given)
        self.case = case

    def runtest(self) -> None:
        config, option = self.config, self.config.getoption
        if _SUITE not in config.stash:  # one loop for all, which keeps their connections open
            suite = Suite(mode=option("cuecard_mode"), update=option("cuecard_update"))
            config.stash[_SUITE] = suite, asyncio.Runner(loop_factory=asyncio.new_event_loop)
            config.add_cleanup(config.stash[_SUITE][1].close)
        suite, loop = config.stash[_SUITE]
        result = loop.run(suite.run_case(self.case))
        if result.status != "passed":
            pytest.fail(result.explanation(), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.fail.Exception):
            return excinfo.value.msg
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.case.node.line - 1, self.name
