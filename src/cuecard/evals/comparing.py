"""`compare`: plays versions of an agent on the same cases, and sums up how they differ."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import unified_diff
from functools import lru_cache
from textwrap import shorten
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError, ModelError
from cuecard.evals import verdicts
from cuecard.evals.comparison import CaseChange, Comparison, Pair, Side
from cuecard.evals.job import BudgetError, Job, PathLike, Settings
from cuecard.evals.players import Run, answered, pass_rate
from cuecard.evals.results import Variant, counted, names_of
from cuecard.evals.verdicts import PairedTest
from cuecard.models import Model
from cuecard.runtime.agent import Agent
from cuecard.testing.versions import Version, locate


class Cell(NamedTuple):
    """One version on one model, by their indexes."""

    version: int
    model: int


class Scoreboard(Struct):
    """Runs end in any order, but the tests take cases in the job's, so speed cannot bias them."""

    order: list[int]
    tests: dict[tuple[Cell, Cell], PairedTest]
    per_case: int  # runs
    runs: dict[int, dict[Cell, list[Run]]] = {}
    counted: int = 0

    def add(self, case: int, cell: Cell, run: Run) -> None:
        self.runs.setdefault(case, {}).setdefault(cell, []).append(run)
        while self.counted < len(self.order):
            cells = self.runs.get(self.order[self.counted], {})
            if sum(map(len, cells.values())) < self.per_case:
                return
            self.counted += 1
            for (old, new), test in self.tests.items():
                before, after = pass_rate(cells[old]), pass_rate(cells[new])
                if before is not None and after is not None:
                    test.add(after - before)

    @property
    def sure(self) -> bool:
        return all(test.sure for test in self.tests.values())

    @property
    def complete(self) -> bool:
        return self.counted == len(self.order)

    def of(self, cell: Cell) -> dict[int, list[Run]]:
        return {case: self.runs[case][cell] for case in sorted(self.order[: self.counted])}


async def compare(
    old: PathLike | Agent,
    *new: PathLike | Agent,
    models: str | Model | Sequence[str | Model] = (),
    stop_early: bool = True,
    **settings: Any,
) -> Comparison:
    """Compare each of `new` with `old` on each model, or with no `new`, each model with the first.

    A version is an `Agent`, an agent file, a plain .md or .txt prompt, or `REVISION:FILE` in git.
    `old` can be a bare revision. `settings` are those of `Settings`, such as `on` and `repeat`.
    """
    chosen: list[Any] = [models] if isinstance(models, str | Model) else list(models) or [None]
    if not new and len(chosen) < 2:
        raise ConfigError("Give two versions to compare, or one version and two models.")
    cells = [Cell(v, m) for m in range(len(chosen)) for v in range(len(new) + 1)]
    pairs = [(Cell(0, cell.model), cell) for cell in cells if cell.version]
    pairs = pairs or [(cells[0], cell) for cell in cells[1:]]
    given = Settings(**settings)
    async with Job("compare", _versions(old, new), chosen, given) as job:
        await job.announce(given.repeat)
        tests = {pair: PairedTest(len(pairs), given.repeat) for pair in pairs}
        board = Scoreboard(job.order, tests, len(cells) * given.repeat)
        stopped = await _play(job, board, cells, stop_early)
        comparison = _sum_up(job, board, cells, stopped)
        job.complete = comparison.finished and not any(v.unavailable for v in comparison.variants)
        return comparison


def _versions(old: PathLike | Agent, new: Sequence[PathLike | Agent]) -> dict[str, Version | Agent]:
    files = [locate(os.fspath(one)) for one in new if not isinstance(one, Agent)]
    versions: dict[str, Version | Agent] = {}
    for number, given in enumerate([old, *new], 1):
        label = given.name if isinstance(given, Agent) else os.fspath(given)
        like = files[0] if files and number == 1 else None
        version = given if isinstance(given, Agent) else locate(label, like)
        versions[f"{label} ({number})" if label in versions else label] = version
    return versions


async def _play(job: Job, board: Scoreboard, cells: list[Cell], stop_early: bool) -> str:
    """Gives what ended it before a verdict, if anything did."""
    stopped: list[BudgetError | ModelError] = []
    turns = range(job.settings.repeat)
    waiting = ((case, cell, turn) for case in job.order for turn in turns for cell in cells)

    async def lane() -> None:
        while not (stopped or (stop_early and board.sure)) and (task := next(waiting, None)):
            case, cell, turn = task
            try:
                run = await job.play(job.players[cell.version], cell.model, case, turn)
            except (BudgetError, ModelError) as error:
                stopped.append(error)
            else:
                board.add(case, cell, run)

    await asyncio.gather(*[lane() for _ in range(job.settings.jobs)])
    if not all(test.differences for test in board.tests.values()):
        if stopped:
            raise stopped[0]
        failures = _problems(board, cells, "unavailable")
        raise ModelError(f"No case was answered for both versions: {failures.most_common(1)[0][0]}")
    return str(stopped[0]) if stopped and not board.sure else ""


def _sum_up(job: Job, board: Scoreboard, cells: list[Cell], stopped: str) -> Comparison:
    names = list(job.versions)
    variants = [
        Variant.of(names[c.version], job.models[c.model], board.of(c).values(), board.complete)
        for c in cells
    ]
    pairs = [
        Pair(
            old=cells.index(old),
            new=cells.index(new),
            difference=test.result(complete=board.complete),
            **_changes(job, board.of(old), board.of(new)),
        )
        for (old, new), test in board.tests.items()
    ]
    notes = list(job.notes)
    if failures := _problems(board, cells, "unavailable"):
        notes.append(
            f"Left out {counted(failures.total(), 'run')} in which the provider failed. "
            f"Run the same command again to try only those. {failures.most_common(1)[0][0]}"
        )
    for name, variant, cell in zip(names_of(variants), variants, cells, strict=True):
        if not variant.passed:
            problem = shorten(_problems(board, [cell], "failed").most_common(1)[0][0], 300)
            notes.append(f"No run of {name} passed. Its commonest problem: {problem}")
    return Comparison(
        verdict=verdicts.overall([pair.difference.verdict for pair in pairs]),
        variants=variants,
        pairs=pairs,
        cases=len(board.order),
        played=board.counted,
        repeat=job.settings.repeat,
        stopped=stopped,
        calls=job.progress.calls,
        reused=job.progress.reused,
        spent=job.progress.spent,
        notes=notes,
    )


def _problems(board: Scoreboard, cells: list[Cell], status: str) -> Counter[str]:
    runs = [run for cell in cells for runs in board.of(cell).values() for run in runs]
    return Counter([run.problems[0] for run in runs if run.status == status])


def _changes(job: Job, old: dict[int, list[Run]], new: dict[int, list[Run]]) -> dict[str, Any]:
    """A case is listed if at least half of its repeats went the other way."""
    fixed, broke, edits = list[CaseChange](), list[CaseChange](), Counter[tuple[str, ...]]()
    for index in old:
        before, after = pass_rate(old[index]), pass_rate(new[index])
        if before is None or after is None:
            continue
        changed = abs(after - before) >= 0.5
        if changed or not edits:
            was, now = _typical(old[index], before > after), _typical(new[index], after > before)
            edits[edit := _edit(was, now)] += 1
        if changed:
            case = job.cases[index]
            sides = _side(old[index], was), _side(new[index], now)
            (fixed if after > before else broke).append(
                CaseChange(case.name, case.where, *sides, edit)
            )
    for changes in (fixed, broke):
        changes.sort(key=lambda change: -change.size)
    return {"fixed": fixed, "broke": broke, "prompt_change": edits.most_common(1)[0][0]}


def _typical(runs: list[Run], passing: bool) -> Run:
    return max(answered(runs), key=lambda run: (run.status == "passed") == passing)


def _side(runs: list[Run], shown: Run) -> Side:
    passed = sum([run.status == "passed" for run in runs])
    return Side(passed, len(answered(runs)), shown.transcript, shown.problems)


def _edit(old: Run, new: Run) -> tuple[str, ...]:
    """What the two runs told the model differently."""
    return _diff(tuple(_told(old)), tuple(_told(new)))


@lru_cache(maxsize=64)
def _diff(old: tuple[str, ...], new: tuple[str, ...]) -> tuple[str, ...]:
    lines = list(unified_diff(old, new, n=0))[2:]
    return tuple([f"{line[0]} {line[1:]}" for line in lines if line[0] != "@" and line[1:].strip()])


def _told(run: Run) -> Iterator[str]:
    yield f"[model] {run.model}"
    for prompt in run.prompts:
        for section in prompt.sections:
            names = {i.name: i.name for i in section.inserts if i.name.startswith("{")}
            yield from section.with_values(names).text.split("\n")
        for spec in prompt.specs:
            yield f"[tool {spec.name}] {' '.join(spec.description.split())}"
            yield f"[tool {spec.name}] {msgspec.json.encode(spec.parameters).decode()}"
        if prompt.output_schema:
            yield f"[answer] {msgspec.json.encode(prompt.output_schema).decode()}"
        yield from [f"[setting] {name}: {value}" for name, value in prompt.settings.items()]
