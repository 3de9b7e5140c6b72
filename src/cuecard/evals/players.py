"""Loads one version of an agent and plays cases against it, here or in a process of its own.

In one process, two versions' Python files would import each other's neighbours.
"""

import asyncio
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.files import Location, read_text
from cuecard.core.messages import Usage
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord, Prompt, estimate_tokens
from cuecard.evals.calls import Allowance, Calls, Journal, Pace
from cuecard.loaders import load_agent
from cuecard.loaders.deps import load_deps
from cuecard.models import Model, resolve_model
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.runner import Runner
from cuecard.testing import Case, Player, load_cases
from cuecard.testing.format import SimulatedUser, listed
from cuecard.testing.results import add_costs
from cuecard.testing.versions import import_from

REPLY_TOKENS = 200  # what an estimate takes a reply to be
_JUDGE_TOKENS = 100  # of the judge's or the simulated user's own prompt
_LONGEST_LINE = 2**30
_BRACES = re.compile(r"\$\{+|\{[^{}\s]+\}")  # a template leaves ${NAME} alone


class Run(Struct, kw_only=True):
    """One run of one case, as a report needs it."""

    status: Literal["passed", "failed", "unavailable"]
    model: str
    transcript: list[tuple[str, str]]  # what the user said, and the reply
    problems: list[str]  # for "unavailable", the provider's error
    scores: dict[str, float]
    prompts: list[Prompt]  # the last of each topic and phase
    usage: Usage
    cost: float | None
    seconds: float
    paid: int  # model calls made now, the judge's and the simulated user's included
    reused: int
    spent: float | None
    rate_limited: bool
    cut_short: bool  # by its allowance, so that its status means nothing


def answered(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.status != "unavailable"]


def pass_rate(runs: Sequence[Run]) -> float | None:
    passes = [run.status == "passed" for run in answered(runs)]
    return sum(passes) / len(passes) if passes else None


class Estimate(Struct, frozen=True):
    """What runs are likely to take. A tool call that no scenario scripts adds to it."""

    runs: int = 0
    calls: int = 0
    tokens: int = 0
    cost: float | None = 0.0

    def __add__(self, other: "Estimate") -> "Estimate":
        runs, calls = self.runs + other.runs, self.calls + other.calls
        return Estimate(runs, calls, self.tokens + other.tokens, add_costs(self.cost, other.cost))

    def __mul__(self, times: int) -> "Estimate":
        cost = self.cost and self.cost * times
        return Estimate(self.runs * times, self.calls * times, self.tokens * times, cost)


class Setup(Struct, kw_only=True):
    """What a version is played with. Models are names wherever this goes to another process."""

    label: str
    agent: Any  # a file, or an `Agent`
    name: str  # for an agent that is named after its file, since the model is told the name
    models: list[Any]
    judge: Any = None
    deps: Any
    per_minute: float | None
    journal: str
    working_folder: str
    copies: dict[str, str]  # as in `Checkout`


def is_plain(file: str) -> bool:
    """Whether it is only a prompt, as another framework would send it."""
    kind = Path(file).suffix.lower()
    if kind not in (".txt", ".md", ".markdown") or not os.path.isfile(file):
        return False
    return kind == ".txt" or not read_text(file).lstrip().startswith("---")


def _plain_agent(file: str, name: str, cases: Sequence[Case]) -> Agent:
    """With no preset around it. Braces that no case gives a value for stay as they are."""
    text, source = read_text(file).rstrip(), Location.of(file, 1)
    given = {key for case in cases for key in _state_keys(case)}

    def escaped(match: re.Match[str]) -> str:
        doubled = text.endswith("{", 0, match.start()) and text.startswith("}", match.end())
        for key, _, _ in Template(match[0]).placeholders:
            if doubled or given.isdisjoint([key, key.partition(".")[0]]):
                return f"{{{match[0]}}}"
        return match[0]

    lines = tuple(range(1, text.count("\n") + 2))
    template = Template(_BRACES.sub(escaped, text), source, lines=lines)
    return Agent(name, SystemPromptConfig(preset="minimal", append=template), source=source)


def _state_keys(case: Case) -> list[str]:
    return [*case.scenario.state, *[key for turn in case.scenario.turns for key in turn.state]]


class LocalPlayer:
    """Models and cases are given by their index."""

    def __init__(self, setup: Setup, cases: Sequence[Case], journal: Journal, pace: Pace) -> None:
        self.setup, self.cases, self.journal, self.pace = setup, cases, journal, pace
        self._agents: dict[object, Agent] = {}
        self._players: dict[object, Player] = {}

    async def first_model(self) -> str | Model:
        own = _first_model(self._agent(self.cases[0]))
        return self.setup.models[0] or own or resolve_model(None).name

    async def use_judge(self, judge: str | Model | None) -> str:
        """Gives its name. With `None`, the version judges itself."""
        self.setup.judge = judge or await self.first_model()
        return resolve_model(self.setup.judge).name

    async def estimate(self, model: int) -> Estimate:
        """For one run of each case. It also loads everything, so that a mistake costs nothing."""
        for case in self.cases:
            self._player(model, case)
        agent = self._agent(self.cases[0])
        chosen = resolve_model(self.setup.models[model] or _first_model(agent))
        runner, fixed, self._deps = Runner(agent, model=chosen), 0, self.setup.deps
        if isinstance(self._deps, str | dict):
            self._deps = await load_deps(self._deps, runner, self.setup.working_folder)
        with suppress(Exception):  # as for missing state, which the runs will report
            state = self.cases[0].scenario.state
            prompt = await runner.explain(state=state, suffix="", deps=self._deps)
            fixed = estimate_tokens(prompt.text) + len(msgspec.json.encode(prompt.specs)) // 4
        reply = min(REPLY_TOKENS, (agent.settings and agent.settings.max_tokens) or REPLY_TOKENS)
        own, others = list[int](), list[int]()  # the input tokens of each call
        for case in self.cases:
            history = 0
            for turn in case.scenario.turns:
                simulated = isinstance(turn.user, SimulatedUser)
                for _ in range(turn.user.max_turns if isinstance(turn.user, SimulatedUser) else 1):
                    history += estimate_tokens(str(turn.user))
                    own += [fixed + history] * max(len(listed(turn.model)), 1)
                    others += [_JUDGE_TOKENS + history] * simulated
                    history += reply
                rubrics = listed(turn.expect.reply and turn.expect.reply.rubric)
                others += [_JUDGE_TOKENS + history] * len(rubrics)
        total = Estimate(len(self.cases))
        judge = resolve_model(self.setup.judge or chosen)
        for inputs, name in ((own, chosen.name), (others, judge.name)):
            if inputs:
                usage = Usage(sum(inputs) // len(inputs), reply)
                total += Estimate(0, 1, usage.input + reply, cost_of(name, usage)) * len(inputs)
        return total

    async def prepare(self) -> None:
        """Loading a model is not part of the first run's time."""
        for model in self.setup.models:
            await resolve_model(model or _first_model(self._agent(self.cases[0]))).prepare()

    async def mistakes(self) -> dict[int, str]:
        """By case, the names that it uses and this version lacks. One row stands for a dataset."""
        found = {}
        for index in {(c.path, c.scenario.name): i for i, c in enumerate(self.cases)}.values():
            try:
                await self._player(0, self.cases[index]).check(self.cases[index])
            except ConfigError as error:
                found[index] = str(error)
        return found

    async def play(
        self, model: int, index: int, attempt: object, allowance: Allowance, **options: Any
    ) -> Run:
        """Runs that differ in `attempt` never share a saved reply."""
        case, prompts = self.cases[index], dict[tuple[str, str], Prompt]()
        one_off = any(key.startswith("temp:") for key in _state_keys(case))
        name = self.setup.label, model, case.key, case.digest, attempt
        calls = Calls(name, None if one_off else self.journal, self.pace, Allowance(*allowance))

        def on_call(record: CallRecord) -> None:
            prompts[record.prompt.agent, record.prompt.phase] = record.prompt.redacted()

        if self.setup.deps is not None:
            options["deps"] = self._deps
        outcome = await self._player(model, case).play(
            case, call_model=calls.stream, clock=calls.clock, on_call=on_call, **options
        )
        if calls.misconfigured:
            raise calls.misconfigured
        problems = [
            f"{problem.key}: expected {problem.expected}"
            + f", got {problem.got}" * (problem.got not in outcome.replies)
            for problem in (outcome.failure.problems if outcome.failure else ())
        ]
        cost = add_costs(outcome.cost, outcome.overhead_cost)
        return Run(
            status=outcome.status,
            model=outcome.model,
            transcript=[(user, reply) for user, reply in outcome.transcript],
            problems=[outcome.error] if outcome.error else problems,
            scores={check: score.value for check, score in outcome.scores.items()},
            prompts=list(prompts.values()),
            usage=outcome.usage,
            cost=outcome.cost,
            seconds=outcome.seconds,
            paid=calls.paid,
            reused=calls.reused,
            spent=cost and max(cost - calls.reused_cost, 0.0),
            rate_limited=calls.rate_limited,
            cut_short=calls.cut_short,
        )

    def _player(self, model: int, case: Case) -> Player:
        agent, additions, setup = self._agent(case), case.additions, self.setup
        if (key := (model, agent, additions, case.file.max_steps)) not in self._players:
            agent = additions.with_paths(self._own).applied_to(agent)
            self._players[key] = Player(
                agent, setup.models[model], judge=setup.judge, max_steps=case.file.max_steps
            )
        return self._players[key]

    def _own(self, path: str | Path) -> str:
        """In a revision's copy, that revision's file."""
        own = os.path.relpath(path, self.setup.working_folder)
        return own if os.path.exists(own) else os.path.abspath(path)

    def _agent(self, case: Case) -> Agent:
        file, name = self.setup.agent, self.setup.name
        if isinstance(file, Agent):
            return file
        actions = case.file.actions and self._own(case.path.parent / case.file.actions)
        key = actions, case.file.mock_actions
        if key not in self._agents:
            if is_plain(file):
                agent = _plain_agent(file, name, self.cases)
            else:
                agent = load_agent(file, actions=actions, mock_actions=case.file.mock_actions)
                if agent.name == Path(file).stem and type(agent) is Agent and not agent.sub_agents:
                    agent = replace(agent, name=name)
            self._agents[key] = agent
        return self._agents[key]


def _first_model(agent: Agent) -> str | Model | None:
    return agent.model or next(filter(None, map(_first_model, agent.sub_agents)), None)


class ProcessPlayer:
    """A `LocalPlayer` in a child process, which reads requests and writes answers as JSON lines."""

    def __init__(self, setup: Setup, process: asyncio.subprocess.Process) -> None:
        self.setup, self._process = setup, process
        self._numbers, self._waiting = count(), dict[int, asyncio.Future[msgspec.Raw]]()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, setup: Setup, cases: Sequence[Case], folder: Path | None) -> Self:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-B", "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=folder,
            limit=_LONGEST_LINE,
            start_new_session=True,  # Ctrl-C is for the parent, which lets runs finish
        )
        player = cls(setup, process)
        player._send([setup, list(dict.fromkeys([os.path.abspath(case.path) for case in cases]))])
        return player

    async def first_model(self) -> str | None:
        return msgspec.json.decode(await self._ask("first_model"), type=str | None)

    async def use_judge(self, judge: str | Model | None) -> str:
        answer = await self._ask("use_judge", judge if isinstance(judge, str) else None)
        return msgspec.json.decode(answer, type=str)

    async def estimate(self, model: int) -> Estimate:
        return msgspec.json.decode(await self._ask("estimate", model), type=Estimate)

    async def prepare(self) -> None:
        await self._ask("prepare")

    async def mistakes(self) -> dict[int, str]:
        return msgspec.json.decode(await self._ask("mistakes"), type=dict[int, str])

    async def play(self, model: int, index: int, attempt: object, allowance: Allowance) -> Run:
        answer = await self._ask("play", model, index, attempt, allowance)
        return msgspec.json.decode(answer, type=Run)

    async def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), 5)
        except TimeoutError:
            self._process.kill()
        await self._reader

    def _send(self, message: object) -> None:
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def _ask(self, method: str, *arguments: object) -> msgspec.Raw:
        number, answer = next(self._numbers), asyncio.Future[msgspec.Raw]()
        self._waiting[number] = answer
        self._send([number, method, arguments])
        either: list[asyncio.Future[Any]] = [answer, self._reader]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ConfigError(f"{self.setup.label}: its process ended before its runs did.")
        return answer.result()

    async def _read(self) -> None:
        assert self._process.stdout
        async for line in self._process.stdout:
            number, error, value = msgspec.json.decode(line, type=tuple[int, str, msgspec.Raw])
            if error:
                self._waiting.pop(number).set_exception(ConfigError(f"{self.setup.label}: {error}"))
            else:
                self._waiting.pop(number).set_result(value)


async def _serve() -> None:
    # The agent's own Python may print, or read.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    setup, paths = msgspec.json.decode(requests.readline(), type=tuple[Setup, list[str]])
    import_from(setup.copies)
    sys.path.append(str(Path(setup.agent).resolve().parent))  # ahead of the checks' folders
    journal, tasks = Journal(Path(setup.journal)), set()
    player = LocalPlayer(setup, load_cases(paths), journal, Pace(setup.per_minute))

    async def answer(number: int, method: str, arguments: list[Any]) -> None:
        try:
            said = [number, "", await getattr(player, method)(*arguments)]
        except Exception as error:
            said = [number, str(error) if isinstance(error, CuecardError) else repr(error), None]
        answers.write(msgspec.json.encode(said, enc_hook=lambda model: None) + b"\n")
        answers.flush()

    while line := await asyncio.to_thread(requests.readline):
        tasks.add(task := asyncio.create_task(answer(*msgspec.json.decode(line))))
        task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    asyncio.run(_serve())
