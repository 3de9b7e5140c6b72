"""What `compare` and `trim` share: the cases, the versions, and the limits on running them."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct

from cuecard.core.errors import ConfigError, LimitError, ModelError
from cuecard.evals.calls import Journal, Pace, digest
from cuecard.evals.players import Estimate, LocalPlayer, ProcessPlayer, Run, Setup, is_plain
from cuecard.evals.results import counted
from cuecard.loaders.python import split_reference
from cuecard.models import Model
from cuecard.runtime.agent import Agent
from cuecard.testing import Case, load_cases
from cuecard.testing.results import add_costs
from cuecard.testing.versions import Version, checked_out

PathLike = str | os.PathLike[str]
AnyPlayer = LocalPlayer | ProcessPlayer

_GRACE = 10  # seconds for the runs under way, which are paid for, to finish after Ctrl-C
_TRIES = 3  # of a run that a rate limit ended
_CALM_RUNS = 20  # without a rate limit, after which one more may run at once
_MOST_FAILING = 25  # cases in a row that a provider fails; half as many if it has never answered


class Progress(Struct):
    runs: int = 0
    calls: int = 0  # that were paid for, the judge's and the simulated user's included
    reused: int = 0  # saved replies that stood in for calls
    spent: float | None = 0.0  # US dollars; `None` if a model has no known price


class BudgetError(LimitError):
    """The next run could go over the budget."""


@dataclass(kw_only=True)
class Settings:
    """The keyword arguments that `compare` and `trim` both take."""

    on: PathLike | Sequence[PathLike] = ()  # scenario files or folders; else the working folder
    repeat: int = 1
    judge: str | Model | None = None  # for rubrics and simulated users
    deps: Any = None  # an object, or what `--deps` takes
    jobs: int = 4
    budget: float | None = None  # US dollars
    max_calls: int | None = None
    rpm: float | None = None  # the most calls a minute to each model
    # "resume": replies are saved until a run is complete. "keep": after it too. "fresh": as
    # "resume", but those saved so far are deleted first.
    cache: Literal["resume", "keep", "fresh"] = "resume"
    on_estimate: Callable[[Estimate], object] = lambda estimate: None  # before any call
    on_progress: Callable[[Progress], object] = lambda progress: None
    on_notice: Callable[[str], object] = lambda text: None

    def __post_init__(self) -> None:
        if isinstance(self.on, str | os.PathLike):
            self.on = [self.on]
        for name in ("repeat", "jobs", "budget", "max_calls", "rpm"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"{name} must be more than 0, not {value!r}.")
        if self.cache not in ("resume", "keep", "fresh"):
            raise ConfigError(f"cache is 'resume', 'keep' or 'fresh', not {self.cache!r}.")


class Job:
    """Use it with `async with`. Set `complete` once its saved replies are no longer needed."""

    def __init__(
        self,
        command: str,
        versions: dict[str, Version | Agent],  # by label
        models: Sequence[str | Model | None],
        settings: Settings,
    ) -> None:
        self.versions, self.models, self.settings = versions, list(models), settings
        self.notes: list[str] = []
        self.cases = self._choose_cases()
        # A fixed order that is as good as random: a dataset is often sorted by its label.
        self.order = sorted(range(len(self.cases)), key=lambda i: digest(self.cases[i].key))
        self.players: list[AnyPlayer] = []
        self.progress, self.complete = Progress(), False
        self._path = Journal.path_for(command, *map(os.fsencode, versions))
        self._exits = AsyncExitStack()
        self._slots, self._underway = asyncio.Semaphore(settings.jobs), set[asyncio.Task[Run]]()
        # Under a budget one run goes alone, to show what a run really takes.
        self._width = 1 if settings.budget or settings.max_calls else settings.jobs
        self._calm, self._closed = 0, False
        self._dearest, self._most_calls = 0.0, 1  # of one run
        self._failing: dict[object, set[int]] = defaultdict(set)
        self._answered: set[object] = set()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as exits:
            if self.settings.cache == "fresh":
                self._path.unlink(missing_ok=True)
            journal = Journal(self._path)
            exits.callback(self._tidy)
            exits.callback(journal.close)
            await self._start_players(journal, exits)
            if journal:
                self.settings.on_notice(f"{len(journal):,} saved replies will be used if they fit.")
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        async with self._exits:
            try:
                if self._underway:
                    self.settings.on_notice("Letting the runs under way finish. Ctrl-C ends them.")
                    await asyncio.wait(self._underway, timeout=_GRACE)
            finally:
                for task in self._underway:
                    task.cancel()

    async def announce(self, rounds: int) -> None:
        """Check the cases, and say what it costs to play each so often on every version."""
        # One judge for all, or a difference between judges would pass for one between versions.
        if judge := self.settings.judge or await self.players[0].first_model():
            await asyncio.gather(*[player.use_judge(judge) for player in self.players])
        estimates = await asyncio.gather(
            *[player.estimate(m) for player in self.players for m in range(len(self.models))]
        )
        first, *others = await asyncio.gather(*[player.mistakes() for player in self.players])
        for case, mistake in first.items():
            if all(case in other for other in others):  # else a version may lack it on purpose
                raise ConfigError(mistake)
        total = sum(estimates, Estimate())
        if self.settings.budget and total.cost is None:
            raise ConfigError(
                "A model here has no known price, so a budget in dollars cannot be kept. Install "
                "the 'prices' extra, or limit the calls with --max-calls."
            )
        self.settings.on_estimate(total * rounds)
        self._dearest = (total.cost or 0.0) / total.runs
        for player in self.players:
            await player.prepare()

    async def play(
        self, player: AnyPlayer, model: int, case: int, attempt: object, **options: Any
    ) -> Run:
        """One run, when the limits allow it. `BudgetError` or `ModelError` ends the job."""
        async with self._slots:
            for _ in range(_TRIES):
                await self._make_room()
                task = asyncio.create_task(self._run(player, model, case, attempt, options))
                self._underway.add(task)
                task.add_done_callback(self._underway.discard)
                run = await asyncio.shield(task)
                if not (run.status == "unavailable" and run.rate_limited):
                    break
        self.progress.runs += 1
        self.settings.on_progress(self.progress)
        self._watch_provider((player, model), case, run)
        return run

    async def _make_room(self) -> None:
        while self._underway and (len(self._underway) >= self._width or self._over_budget()):
            await asyncio.wait(self._underway, return_when=asyncio.FIRST_COMPLETED)
        if self._closed:
            raise asyncio.CancelledError
        if limit := self._over_budget():
            raise BudgetError(f"The next run could go over the limit of {limit}.")

    def _over_budget(self) -> str | None:
        budget, max_calls = self.settings.budget, self.settings.max_calls
        runs = len(self._underway) + 1
        if budget and (self.progress.spent or 0.0) + runs * self._dearest > budget:
            return f"${budget:g}"
        if max_calls and self.progress.calls + runs * self._most_calls > max_calls:
            return f"{max_calls:,} calls"
        return None

    async def _run(
        self, player: AnyPlayer, model: int, case: int, attempt: object, options: dict[str, Any]
    ) -> Run:
        run, progress = await player.play(model, case, attempt, **options), self.progress
        if run.paid and not progress.calls:
            self._width, self._dearest = self.settings.jobs, 0.0
        progress.calls += run.paid
        progress.reused += run.reused
        progress.spent = add_costs(progress.spent, run.spent)
        if self.settings.budget and run.spent is None:
            raise ConfigError("A model that was called has no known price. Use --max-calls.")
        self._dearest = max(self._dearest, run.spent or 0.0)
        self._most_calls = max(self._most_calls, run.paid)
        self._calm = 0 if run.rate_limited else self._calm + 1
        if run.rate_limited:
            self._width = max(self._width // 2, 1)
        elif self._calm % _CALM_RUNS == 0 and progress.calls:
            self._width = min(self._width + 1, self.settings.jobs)
        return run

    def _watch_provider(self, variant: object, case: int, run: Run) -> None:
        if run.status != "unavailable":
            self._answered.add(variant)
            self._failing.pop(variant, None)
            return
        self._failing[variant].add(case)
        failing = len(self._failing[variant])
        if failing >= _MOST_FAILING // (1 if variant in self._answered else 2):
            raise ModelError(f"The provider failed on {failing} cases in a row: {run.problems[0]}")

    def _files(self) -> list[Path]:
        versions = [v for v in self.versions.values() if isinstance(v, Version)]
        return [Path(split_reference(version.file)[0]).resolve() for version in versions]

    def _choose_cases(self) -> list[Case]:
        """A folder may hold other agents' scenarios too. They are used only if ours has none."""
        assert not isinstance(self.settings.on, str | os.PathLike)
        if not (cases := load_cases(self.settings.on)):
            raise ConfigError("The scenario files have no turns to play.")
        named, files = {Path(path).resolve() for path in self.settings.on}, self._files()
        ours, others = set(), set()
        for path, agent in {case.path: case.file.agent for case in cases}.items():
            if agent and (path.parent / split_reference(agent)[0]).resolve() in files:
                ours.add(path)
            elif agent and path.resolve() not in named:
                others.add(path)
        if not (ours and others):
            return cases
        self.notes.append(f"Left out {counted(len(others), 'scenario file')} of another agent.")
        return [case for case in cases if case.path not in others]

    async def _start_players(self, journal: Journal, exits: AsyncExitStack) -> None:
        settings, places = self.settings, dict[str, tuple[str | Agent, Path | None]]()
        for label, version in self.versions.items():
            if isinstance(version, Agent):
                places[label] = version, None
            else:
                file, folder = exits.enter_context(checked_out(version))
                whole = os.path.join(folder or "", file)
                places[label] = (whole, None) if is_plain(whole) else (file, folder)
        apart = self._set_apart(places)
        per_minute = settings.rpm and settings.rpm / (len(apart) + (len(apart) < len(places)))
        pace, files = Pace(per_minute), self._files()
        named = self.cases[0].file.agent
        name = Path(split_reference(named)[0]).stem if named else files[0].stem if files else ""
        for label, (agent, folder) in places.items():
            setup = Setup(
                label=label,
                agent=agent,
                name=name,
                models=self.models,
                deps=settings.deps,
                per_minute=per_minute,
                journal=str(self._path.resolve()),
                working_folder=os.getcwd(),
            )
            if label in apart:
                self.players.append(child := await ProcessPlayer.start(setup, self.cases, folder))
                exits.push_async_callback(child.close)
            else:
                self.players.append(LocalPlayer(setup, self.cases, journal, pace))

    def _set_apart(self, places: dict[str, tuple[str | Agent, Path | None]]) -> list[str]:
        """The versions that need a process: a revision's, and those beyond the first folder."""
        apart, home = [], None
        for label, (agent, folder) in places.items():
            if isinstance(agent, str) and (folder or not is_plain(agent)):
                beside = Path(split_reference(agent)[0]).resolve().parent
                if folder or beside != (home := home or beside):
                    apart.append(label)
        given = [*self.models, self.settings.judge, self.settings.deps]
        if apart and not all(isinstance(value, str | dict | None) for value in given):
            raise ConfigError(
                f"{apart[0]} runs in a process of its own, so that its Python files stay apart "
                "from the other version's. Name the models and deps, or give versions as Agents."
            )
        return apart

    def _tidy(self) -> None:
        if (self.complete and self.settings.cache != "keep") or not self._path.stat().st_size:
            self._path.unlink(missing_ok=True)
