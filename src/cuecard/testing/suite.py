"""Runs scenario files: scripted, live, recorded or replayed, with their snapshots."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import place
from cuecard.core.listings import Listings, using_listings
from cuecard.loaders import load_agent
from cuecard.loaders.additions import Additions
from cuecard.models import Model, resolve_model
from cuecard.testing import files, salesforce, snapshots
from cuecard.testing.case import Case
from cuecard.testing.format import Expect, ReplyCheck, listed
from cuecard.testing.player import Player
from cuecard.testing.recording import Recorder, Replayer
from cuecard.testing.replies import Replies, Scripted, offline_unless
from cuecard.testing.requirements import check_requirement, org_notes
from cuecard.testing.results import Coverage, Failure, Outcome, Report, Result
from cuecard.testing.topics import topic_prompts

Mode = Literal["offline", "live", "record", "replay"]
ModelChoice = str | Model | None
_LIMITS = ("max_tokens", "max_cost", "max_seconds")


class _Setup(NamedTuple):
    """What tells one player from another."""

    agent: str
    actions: str | None
    mock_actions: bool
    additions: Additions
    max_steps: int
    listings: Path | None  # the file whose own it uses
    model: ModelChoice


@dataclass(kw_only=True)
class Suite:
    """How to run scenarios. Offline, one with no script is replayed if it has a recording."""

    mode: Mode = "offline"
    model: ModelChoice | Sequence[str | Model] = None  # in place of every agent's own; each in turn
    judge: ModelChoice = None  # for rubrics; by default the root agent's model
    user_model: ModelChoice = None  # plays simulated users; by default the judge
    repeat: int = 1
    threshold: float | None = None  # the share of live runs that must pass
    jobs: int = 4
    update: bool = False  # rewrite snapshots
    only: str = ""  # run the scenarios whose name contains this
    on_progress: Callable[[int, int], object] = lambda done, total: None
    _players: dict[_Setup, Player] = field(default_factory=dict, init=False)
    _done: int = field(default=0, init=False)
    _total: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.is_live = self.mode in ("live", "record")
        given = self.model
        named = [given] if isinstance(given, str | Model) else given
        self._models: Sequence[ModelChoice] = named or [None]
        if self.mode == "record" and len(self._models) > 1:
            raise ConfigError("A scenario has one recording, so record with one model.")
        # Offline there is no waiting to overlap, and real tools are spared each other.
        self._slots = asyncio.Semaphore(self.jobs if self.is_live else 1)

    async def run(self, *paths: str | os.PathLike[str]) -> Report:
        """Run the files and folders given, or else those under the working folder."""
        started, results = time.perf_counter(), []
        work: list[tuple[Case, ModelChoice]] = []
        for path in files.find(paths):
            try:
                read = files.read(path, update=self.update)
                chosen = [case for case in read if self.only.casefold() in case.name.casefold()]
                for model in self._models if chosen else ():
                    with self._listings(chosen[0]):
                        await self._prepare(self._player(chosen[0], model))
                for case in chosen:
                    models = self._models if case.scenario.turns else self._models[:1]
                    work += [(case, model) for model in models]
            except CuecardError as error:
                results.append(Result(place(path), "", "file", error=str(error)))
        if not (work or results):
            raise ConfigError(f"No scenario has '{self.only}' in its name.")
        self._total += sum([self._runs(case) for case, _ in work])
        self.on_progress(self._done, self._total)
        results += await asyncio.gather(*[self.run_case(case, model) for case, model in work])
        return Report(results, self._coverage(), time.perf_counter() - started)

    async def run_case(self, case: Case, model: ModelChoice = None) -> Result:
        result = Result(place(case.path), case.name, self._mode(case), notes=list(case.notes))
        try:
            run = self._run_scenario if case.scenario.turns else self._run_snapshots
            with self._listings(case):
                player = self._player(case, model or self._models[0])
                if case.requirement:
                    check_requirement(case, player.subject.agent, result)
                else:
                    await run(case, player, result)
            result.notes += org_notes(player.subject.agent)
        except CuecardError as error:
            result.error = str(error)
        return result

    def _listings(self, case: Case) -> AbstractContextManager[Listings]:
        return using_listings({} if self.is_live else case.file.mcp_listings)

    def _player(self, case: Case, model: ModelChoice) -> Player:
        file, folder, root = case.file, case.path.parent, case.node.document.root
        if not file.agent:
            raise ConfigError(
                f"{root.where}: say which agent to test, as 'agent: agent.yaml'. If this file is "
                "only for compare and trim, name the other files to test."
            )
        actions = file.actions and os.path.abspath(folder / file.actions)
        setup = _Setup(
            _agent_file(case),
            actions,
            file.mock_actions,
            case.additions,
            file.max_steps,
            case.path if file.mcp_listings else None,
            model,
        )
        if setup not in self._players:
            try:
                with offline_unless(self.is_live, whole_process=True):
                    agent = load_agent(setup.agent, actions=actions, mock_actions=file.mock_actions)
                agent = setup.additions.applied_to(agent)
                player = Player(
                    agent,
                    model,
                    judge=self.judge,
                    user_model=self.user_model,
                    max_steps=file.max_steps,
                )
            except ConfigError as error:
                if type(error) is not ConfigError:
                    raise
                raise ConfigError(f"{root['agent'].where}: {error}") from None
            self._players[setup] = player
        return self._players[setup]

    async def _prepare(self, player: Player) -> None:
        """A missing model fails once and not in every run, and a download precedes the runs."""
        subject = player.subject
        named = player.model or subject.agent.model
        if self.is_live and (named or not all(a.model for a in subject.topics().values())):
            await resolve_model(named).prepare()

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """A turn to run the agent's code."""
        async with self._slots:
            with offline_unless(self.is_live, whole_process=True):
                yield

    def _runs(self, case: Case) -> int:
        return (self.repeat if self.is_live else 1) * bool(case.scenario.turns)

    def _mode(self, case: Case) -> str:
        if not (turns := case.scenario.turns):
            return "proof" if case.requirement else "snapshots"
        if self.mode != "offline":
            return self.mode
        scripted = any(turn.model != [] for turn in turns)
        return "replay" if not scripted and _recording(case).exists() else "scripted"

    async def _run_snapshots(self, case: Case, player: Player, result: Result) -> None:
        agent, scenario = player.subject.agent, case.scenario
        async with self._slot():
            topics = await topic_prompts(
                agent, _agent_file(case), scenario.state, scenario.deps, case.path.parent
            )
        folder = case.beside("snapshots")
        problems, result.notes = snapshots.check_snapshots(folder, topics, update=self.update)
        result.runs, result.passes = 1, int(self.update or not problems)
        if self.update:
            result.notes += [f"updated {problem.expected}" for problem in problems]
        elif problems:
            result.failure = Failure([problem._replace(where=result.file) for problem in problems])

    async def _run_scenario(self, case: Case, player: Player, result: Result) -> None:
        async with self._slot():
            await player.check(case)
        if self.is_live:
            result.threshold = self.threshold or case.scenario.threshold or 1.0
        else:
            _note_unchecked(case, result)
        sources = [_replies(case, player, result.mode) for _ in range(self._runs(case))]
        outcomes = await asyncio.gather(*[self._play(case, player, one) for one in sources])
        result.add_runs(outcomes)
        if result.status == "passed":
            kept = sources[[outcome.status for outcome in outcomes].index("passed")]
            if isinstance(kept, Recorder):
                kept.save()
                result.notes.append(f"recorded {place(kept.path)}")

    async def _play(self, case: Case, player: Player, replies: Replies) -> Outcome:
        async with self._slot():
            try:
                return await player.play(case, replies=replies)
            finally:
                self._done += 1
                self.on_progress(self._done, self._total)

    def _coverage(self) -> list[Coverage]:
        """By agent file, however its actions were bound."""
        by_file: dict[str, Coverage] = {}
        for setup, player in self._players.items():
            empty = Coverage(setup.agent, player.subject.coverage_items())
            by_file.setdefault(setup.agent, empty).reached |= player.subject.reached
        return list(by_file.values())


def _agent_file(case: Case) -> str:
    return place(os.path.abspath(case.path.parent / (case.file.agent or "")))


def _replies(case: Case, player: Player, mode: str) -> Replies:
    if mode in ("live", "scripted"):
        return Replies() if mode == "live" else Scripted(player.subject)
    folder = Path(os.path.abspath(_agent_file(case))).parent
    kind = Recorder if mode == "record" else Replayer
    return kind(_recording(case), folder, player.subject.models)


def _recording(case: Case) -> Path:
    return case.beside("recordings") / f"{snapshots.file_name(case.key)}.json"


def _note_unchecked(case: Case, result: Result) -> None:
    """Say what only a live model can show, and refuse a scenario that expects nothing else."""
    expects, scripted = [turn.expect for turn in case.scenario.turns], result.mode == "scripted"
    if scripted and salesforce.is_test(case.path):  # its format has no place for replies
        raise ConfigError(
            f"{case.where}: this test needs a model. Run with --live, or once with --record."
        )
    keys = _LIMITS if scripted else _LIMITS[2:]
    if limits := [key for key in keys if any(getattr(expect, key) for expect in expects)]:
        result.notes.append(f"{', '.join(limits)} not checked, since the model is not live")
    left = [replace(expect, **dict.fromkeys(keys)) for expect in expects]
    if scripted and (count := sum([len(listed(e.reply and e.reply.rubric)) for e in expects])):
        result.notes.append(f"{count} rubric(s) not judged, since the replies are scripted")
        left = [replace(e, reply=e.reply and replace(e.reply, rubric=[])) for e in left]
    if any(turn.recorded for turn in case.scenario.turns):
        return
    if all(expect in (Expect(), Expect(reply=ReplyCheck())) for expect in left):
        raise ConfigError(
            f"{case.where}: only a rubric or a limit is expected, and that needs a live model. "
            "Expect something else too, or run with --live."
        )
