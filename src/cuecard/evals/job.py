"""What `compare` and `trim` share: the cases, the versions, and the limits on running them."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, cast

from msgspec import Struct

from cuecard.core.errors import ConfigError, LimitError, ModelError
from cuecard.evals.calls import Allowance, Journal, Pace, digest
from cuecard.evals.players import Estimate, LocalPlayer, ProcessPlayer, Run, Setup, is_plain
from cuecard.evals.results import counted
from cuecard.loaders.python import split_reference
from cuecard.models import Model
from cuecard.runtime.agent import Agent
from cuecard.testing import Case, load_cases
from cuecard.testing.format import SimulatedUser
from cuecard.testing.results import add_costs
from cuecard.testing.versions import Checkout, Version, checked_out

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
    on_inputs: Callable[[list[str]], object] = lambda files: None  # as they become known

    def __post_init__(self) -> None:
        if isinstance(self.on, str | os.PathLike):
            self.on = [self.on]
        for name in ("repeat", "jobs", "budget", "max_calls", "rpm"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"{name} must be more than 0, not {value!r}.")
        if self.cache not in ("resume", "keep", "fresh"):
            raise ConfigError(f"cache is 'resume', 'keep' or 'fresh', not {self.cache!r}.")


def _needs_judge(case: Case) -> bool:
    return any(
        isinstance(turn.user, SimulatedUser) or (turn.expect.reply and turn.expect.reply.rubric)
        for turn in case.scenario.turns
    )


def _files_of(cases: Sequence[Case]) -> set[str]:
    files = {str(case.path) for case in cases}
    named = {(case.path, case.scenario.dataset or case.file.dataset) for case in cases}
    return files | {str(path.parent / dataset) for path, dataset in named if dataset}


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
        settings.on_inputs([*map(str, self._files()), *_files_of(self.cases)])
        # A fixed order that is as good as random: a dataset is often sorted by its label.
        self.order = sorted(range(len(self.cases)), key=lambda i: digest(self.cases[i].key))
        self.players: list[AnyPlayer] = []
        self.progress, self.complete = Progress(), False
        self._path = Journal.path_for(command, *map(os.fsencode, versions))
        self._exits = AsyncExitStack()
        self._slots = asyncio.Semaphore(settings.jobs)
        self._underway: dict[asyncio.Task[Run], Allowance] = {}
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
        judge = self.settings.judge or await self.players[0].first_model()
        judges = await asyncio.gather(*[player.use_judge(judge) for player in self.players])
        if len(set(judges)) > 1 and any(map(_needs_judge, self.cases)):
            raise ConfigError(
                "Each version would be judged by its own model, since a model that is made in "
                "Python cannot go to another process. Name one for all with --judge."
            )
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
            tries = 0
            while tries < _TRIES:
                allowance = await self._make_room()
                playing = partial(player.play, model, case, attempt, allowance, **options)
                self._underway[task := asyncio.create_task(self._run(playing))] = allowance
                run = await asyncio.shield(task)
                if run.cut_short:
                    continue  # from its saved replies, if there is enough left
                if not (run.status == "unavailable" and run.rate_limited):
                    break
                tries += 1
        self.progress.runs += 1
        self.settings.on_progress(self.progress)
        self._watch_provider((player, model), case, run)
        return run

    async def _make_room(self) -> Allowance:
        """What is left is shared out, so that the runs under way cannot pass a limit together."""
        while self._underway and (len(self._underway) >= self._width or self._over_budget()):
            await asyncio.wait(self._underway, return_when=asyncio.FIRST_COMPLETED)
        if self._closed:
            raise asyncio.CancelledError
        if limit := self._over_budget():
            raise BudgetError(f"The next run could go over the limit of {limit}.")
        (calls, dollars), shares = self._left(), self._width - len(self._underway)
        return Allowance(
            max(calls // shares, self._most_calls) if self.settings.max_calls else 0,
            max(dollars / shares, self._dearest) if self.settings.budget else 0.0,
        )

    def _left(self) -> tuple[int, float]:
        """The calls and dollars that are neither spent nor promised to a run."""
        calls = self.progress.calls + sum([one.calls for one in self._underway.values()])
        spent = sum([one.dollars for one in self._underway.values()], self.progress.spent or 0.0)
        return (self.settings.max_calls or 0) - calls, (self.settings.budget or 0.0) - spent

    def _over_budget(self) -> str | None:
        calls, dollars = self._left()
        if (budget := self.settings.budget) and dollars <= self._dearest:
            return f"${budget:g}"
        if (max_calls := self.settings.max_calls) and calls < self._most_calls:
            return f"{max_calls:,} calls"
        return None

    async def _run(self, playing: Callable[[], Awaitable[Run]]) -> Run:
        try:
            run, progress = await playing(), self.progress
        finally:
            del self._underway[cast("asyncio.Task[Run]", asyncio.current_task())]
        if run.paid and not progress.calls:
            self._width, self._dearest = self.settings.jobs, 0.0
        progress.calls += run.paid
        progress.reused += run.reused
        progress.spent = add_costs(progress.spent, run.spent)
        if self.settings.budget and run.spent is None:
            raise ConfigError("A model that was called has no known price. Use --max-calls.")
        more = 2 if run.cut_short else 1  # it takes more than it was allowed
        self._dearest = max(self._dearest, (run.spent or 0.0) * more)
        self._most_calls = max(self._most_calls, run.paid * more)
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

    def _is_a_version(self, reference: str, folder: Path) -> bool:
        """One Python file can hold several agents, as in `shop.py:desk`."""
        file, name = split_reference(reference)
        ours = [split_reference(v.file) for v in self.versions.values() if isinstance(v, Version)]
        return any(
            Path(own).resolve() == (folder / file).resolve()
            and (name == own_name or not (name and own_name))
            for own, own_name in ours
        )

    def _choose_cases(self) -> list[Case]:
        """A folder may hold other agents' scenarios too. They are used only if ours has none."""
        assert not isinstance(self.settings.on, str | os.PathLike)
        if not (cases := load_cases(self.settings.on)):
            raise ConfigError("The scenario files have no turns to play.")
        named = {Path(path).resolve() for path in self.settings.on}
        ours, others = set(), set()
        for path, agent in {case.path: case.file.agent for case in cases}.items():
            if agent and self._is_a_version(agent, path.parent):
                ours.add(path)
            elif agent and path.resolve() not in named:
                others.add(path)
        if not (ours and others):
            return cases
        self.notes.append(f"Left out {counted(len(others), 'scenario file')} of another agent.")
        return [case for case in cases if case.path not in others]

    async def _start_players(self, journal: Journal, exits: AsyncExitStack) -> None:
        settings, places = self.settings, dict[str, Checkout | Agent]()
        for label, version in self.versions.items():
            if isinstance(version, Agent):
                places[label] = version
            else:
                place = exits.enter_context(checked_out(version))
                whole = os.path.join(place.folder or "", place.file)
                places[label] = Checkout(whole) if is_plain(whole) else place
        apart = self._set_apart(places)
        per_minute = settings.rpm and settings.rpm / (len(apart) + (len(apart) < len(places)))
        pace, files = Pace(per_minute), self._files()
        named = self.cases[0].file.agent
        name = Path(split_reference(named)[0]).stem if named else files[0].stem if files else ""
        for label, one in places.items():
            agent, folder, copies = (one, None, {}) if isinstance(one, Agent) else one
            setup = Setup(
                label=label,
                agent=agent,
                name=name,
                models=self.models,
                deps=settings.deps,
                per_minute=per_minute,
                journal=str(self._path.resolve()),
                working_folder=os.getcwd(),
                copies=copies,
            )
            if label in apart:
                self.players.append(child := await ProcessPlayer.start(setup, self.cases, folder))
                exits.push_async_callback(child.close)
            else:
                self.players.append(LocalPlayer(setup, self.cases, journal, pace))

    def _set_apart(self, places: dict[str, Checkout | Agent]) -> list[str]:
        """The versions that need a process: a revision's, and those beyond the first folder."""
        apart, home = [], None
        for label, place in places.items():
            if isinstance(place, Checkout) and (place.folder or not is_plain(place.file)):
                beside = Path(split_reference(place.file)[0]).resolve().parent
                if place.folder or beside != (home := home or beside):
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
