"""Runs scenario files: scripted, live, recorded or replayed, with their snapshots."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import place
from cuecard.loaders import load_agent
from cuecard.models import Model, resolve_model
from cuecard.testing import files, snapshots
from cuecard.testing.conversation import Conversation
from cuecard.testing.files import Case
from cuecard.testing.format import Expect, ReplyCheck, listed
from cuecard.testing.recording import Recorder, Replayer
from cuecard.testing.replies import Replies, Scripted
from cuecard.testing.results import Coverage, Failure, Report, Result
from cuecard.testing.subject import Subject

Mode = Literal["offline", "live", "record", "replay"]


@dataclass(kw_only=True)
class Suite:
    """How to run scenarios. Offline, one with no script is replayed if it has a recording."""

    mode: Mode = "offline"
    model: str | Model | None = None  # in place of every agent's own
    judge: str | Model | None = None  # for rubrics; by default the root agent's model
    repeat: int = 1
    threshold: float | None = None  # the share of live runs that must pass
    jobs: int = 4
    update: bool = False  # rewrite snapshots
    only: str = ""  # run the scenarios whose name contains this
    on_progress: Callable[[int, int], object] = lambda done, total: None
    _subjects: dict[object, Subject] = field(default_factory=dict, init=False)
    _done: int = field(default=0, init=False)
    _total: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.is_live = self.mode in ("live", "record")
        # Offline there is no waiting to overlap, and real tools are spared each other.
        self._slots = asyncio.Semaphore(self.jobs if self.is_live else 1)

    async def run(self, *paths: str | os.PathLike[str]) -> Report:
        """Run the files and folders given, or else those under the working folder."""
        started, cases, results = time.perf_counter(), list[Case](), []
        for path in files.find(paths):
            try:
                read = files.read(path, update=self.update)
                chosen = [case for case in read if self.only.casefold() in case.name.casefold()]
                if chosen:
                    await self._prepare(self._subject(chosen[0]))
                cases += chosen
            except CuecardError as error:
                results.append(Result(place(path), "", "file", error=str(error)))
        if not (cases or results):
            raise ConfigError(f"No scenario has '{self.only}' in its name.")
        self._total += sum([self._runs(case) for case in cases])
        self.on_progress(self._done, self._total)
        results += await asyncio.gather(*map(self.run_case, cases))
        return Report(results, self._coverage(), time.perf_counter() - started)

    async def run_case(self, case: Case) -> Result:
        result = Result(place(case.path), case.name, self._mode(case))
        try:
            if case.scenario.turns:
                await self._run_scenario(case, result)
            else:
                await self._run_snapshots(case, result)
        except CuecardError as error:
            result.error = str(error)
        return result

    def _subject(self, case: Case) -> Subject:
        file, folder = case.file, case.path.parent
        agent, actions = [
            name and os.path.abspath(folder / name) for name in (file.agent, file.actions)
        ]
        key = agent, actions, file.mock_actions
        if key not in self._subjects:
            assert agent is not None
            try:
                loaded = load_agent(place(agent), actions=actions, mock_actions=file.mock_actions)
                self._subjects[key] = Subject(loaded, place(agent), self.model)
            except ConfigError as error:
                if type(error) is not ConfigError:
                    raise
                raise ConfigError(f"{case.node.document.root['agent'].where}: {error}") from None
        return self._subjects[key]

    async def _prepare(self, subject: Subject) -> None:
        """A missing model fails once and not in every run, and a download precedes the runs."""
        named = self.model or subject.agent.model
        if self.is_live and (named or not all(a.model for a in subject.topics().values())):
            await resolve_model(named).prepare()

    def _runs(self, case: Case) -> int:
        return (self.repeat if self.is_live else 1) * bool(case.scenario.turns)

    def _mode(self, case: Case) -> str:
        if not (turns := case.scenario.turns):
            return "snapshots"
        if self.mode != "offline":
            return self.mode
        scripted = any(turn.model != [] for turn in turns)
        return "replay" if not scripted and _recording(case).exists() else "scripted"

    async def _run_snapshots(self, case: Case, result: Result) -> None:
        subject = self._subject(case)
        async with self._slots:
            prompts = await subject.prompts(case.scenario.state)
        texts = {
            (topic, phase): snapshots.as_text([*prompt.sections, *subject.conditions(topic)])
            for (topic, phase), prompt in prompts.items()
        }
        problems = list(snapshots.compare(case.beside("snapshots"), texts, update=self.update))
        result.runs, result.passes = 1, int(self.update or not problems)
        if self.update:
            result.notes += [f"updated {problem.expected}" for problem in problems]
        elif problems:
            result.failure = Failure([problem._replace(where=result.file) for problem in problems])

    async def _run_scenario(self, case: Case, result: Result) -> None:
        subject, scenario = self._subject(case), case.scenario
        async with self._slots:
            await subject.list_tools()
        files.check_names(case, subject)
        if self.is_live:
            result.threshold = self.threshold or scenario.threshold or 1.0
        sources = [self._replies(case, subject, result.mode) for _ in range(self._runs(case))]
        if not sources[0].judges:
            _note_rubrics(case, result)
        failures = await asyncio.gather(*[self._play(case, r, result) for r in sources])
        result.runs, result.passes = len(failures), failures.count(None)
        result.failure = next(filter(None, failures), None)
        if result.status == "passed" and isinstance(
            kept := sources[failures.index(None)], Recorder
        ):
            kept.save()
            result.notes.append(f"recorded {place(kept.path)}")

    def _replies(self, case: Case, subject: Subject, mode: str) -> Replies:
        if mode == "record":
            return Recorder(_recording(case), subject.folder)
        if mode == "replay":
            return Replayer(_recording(case), subject.folder, subject.no_model)
        return Replies() if mode == "live" else Scripted(subject)

    async def _play(self, case: Case, replies: Replies, result: Result) -> Failure | None:
        subject = self._subject(case)
        runner = subject.live if self.is_live else subject.offline
        judge = (
            self.judge or self.model or subject.agent.model if self.is_live else subject.no_model
        )
        async with self._slots:
            started = time.perf_counter()
            talk = Conversation(subject, runner, case.scenario, replies, judge)
            try:
                for number, turn in enumerate(case.scenario.turns, 1):
                    if problems := await talk.take(turn):
                        placed = [p._replace(where=case.where(number, p.key)) for p in problems]
                        return Failure.of_turn(placed, number, turn, talk.seen)
                return None
            finally:
                subject.no_model.context_window = None  # which a replay sets
                result.seconds += time.perf_counter() - started
                self._done += 1
                self.on_progress(self._done, self._total)

    def _coverage(self) -> list[Coverage]:
        """By agent file, however its actions were bound."""
        by_file: dict[str, Coverage] = {}
        for subject in self._subjects.values():
            coverage = by_file.setdefault(subject.file, Coverage(subject.file, subject.ways()))
            coverage.reached |= subject.reached
        return list(by_file.values())


def _recording(case: Case) -> Path:
    return case.beside("recordings") / f"{snapshots.file_name(case.name)}.json"


def _only_rubrics(expect: Expect) -> bool:
    return expect == Expect(reply=expect.reply and ReplyCheck(rubric=expect.reply.rubric))


def _note_rubrics(case: Case, result: Result) -> None:
    turns = case.scenario.turns
    count = sum([len(listed(t.expect.reply.rubric)) for t in turns if t.expect.reply])
    if count:
        result.notes.append(f"{count} rubric(s) not judged, since the replies are scripted")
    if all(_only_rubrics(turn.expect) for turn in turns):
        raise ConfigError(
            f"{case.node.where}: only a rubric is expected, and scripted replies are not judged. "
            "Expect something else too, or run with --live or --record."
        )
