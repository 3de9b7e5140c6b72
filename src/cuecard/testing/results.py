"""What a run of scenarios found, and its forms for people and for CI."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import asdict

from cuecard.core.messages import Usage
from cuecard.core.prompts import Prompt
from cuecard.testing.checks import Exchange, PlayedTurn, Problem
from cuecard.testing.format import Turn, listed
from cuecard.testing.scoring import Score

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_LONGEST = 400  # characters of one step of a turn, where it is only background
_SHORT_PROMPT = 15  # lines; of a longer one, a failure shows only the sources


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"


@dataclass
class Failure:
    """The first turn that went wrong, or the snapshots that did."""

    problems: list[Problem]
    turn: int = 0
    steps: list[str] = field(default_factory=list)
    prompt: Prompt | None = None

    @classmethod
    def of_turn(cls, problems: list[Problem], number: int, turn: Turn, played: PlayedTurn) -> Self:
        named = [played.prompt_for(check) for check in listed(turn.expect.prompt)]
        blamed = [p for p in named if p and any(x.got.endswith(f" {p.agent}") for x in problems)]
        prompt = next(iter(blamed or played.prompts[-1:]), None)
        return cls(problems, number, played.steps, prompt and prompt.redacted())

    def lines(self) -> Iterator[str]:
        for problem in self.problems:
            yield f"{problem.where}: {f'turn {self.turn}, ' if self.turn else ''}{problem.key}"
            yield f"  expected: {problem.expected}"
            yield f"  got:      {indent(problem.got, ' ' * 12).lstrip()}"
            yield from [f"    {line}" for line in problem.diff.splitlines()]
        if not self.turn:
            if self.problems[0].key != "require":
                yield "If the change is meant, run again with --update."
            return
        yield f"What happened in turn {self.turn}:"
        yield from [f"  {_cut(' '.join(step.split()))}" for step in self.steps]
        if (prompt := self.prompt) and not any(problem.diff for problem in self.problems):
            yield f"The prompt in force, of {prompt.agent} ({prompt.phase}):"
            short = prompt.text.count("\n") < _SHORT_PROMPT
            for section in prompt.sections:
                lines = section.text.split("\n")
                size = "" if short else f", {len(lines)} line(s)"
                yield f"  [{section.name}] {section.source}{size}"
                yield from [f"  | {_cut(line)}".rstrip() for line in lines if short]
            yield f"  [tools offered] {', '.join(prompt.tools) or 'none'}"

    def to_json(self) -> dict[str, Any]:
        return {
            "turn": self.turn or None,
            "problems": [problem._asdict() for problem in self.problems],
            "happened": self.steps,
            "prompt": self.prompt and self.prompt.to_json(),
        }


class Outcome(Struct, kw_only=True):
    """One run of one case. "unavailable" means that a provider failed, which is no verdict."""

    case: str  # its id
    status: Literal["passed", "failed", "unavailable"] = "passed"
    failure: Failure | None = None
    error: str = ""  # the provider's
    retry_after: float | None = None  # seconds, if the provider said
    model: str = ""  # of the first call
    transcript: list[Exchange] = []
    scores: dict[str, Score] = {}  # by check function
    # Of the agent alone:
    model_calls: int = 0
    usage: Usage = Usage()
    cost: float | None = 0.0  # US dollars; `None` if a model has no known price
    seconds: float = 0.0
    overhead_cost: float | None = 0.0  # of the judge and the simulated user

    @property
    def replies(self) -> list[str]:
        return [exchange.reply for exchange in self.transcript]

    def explanation(self) -> str:
        return self.error or "\n".join(self.failure.lines() if self.failure else ())

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "failure": self.failure and [problem._asdict() for problem in self.failure.problems],
            "transcript": [exchange._asdict() for exchange in self.transcript],
            "scores": {name: score._asdict() for name, score in self.scores.items()},
            "usage": asdict(self.usage),
        }


def add_costs(*costs: float | None) -> float | None:
    """Unknown if any part is."""
    return None if None in costs else sum([cost or 0.0 for cost in costs])


@dataclass
class Result:
    """Of one scenario, of a file's snapshots, or of a file that cannot be used."""

    file: str
    name: str
    mode: str
    model: str = ""
    runs: int = 0
    passes: int = 0
    threshold: float = 1.0
    seconds: float = 0.0
    failure: Failure | None = None  # of the first run that failed, even if enough others passed
    error: str = ""
    notes: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # one for each run

    @property
    def status(self) -> Literal["passed", "failed", "error"]:
        if self.error:
            return "error"
        return "passed" if self.runs and self.passes / self.runs >= self.threshold else "failed"

    @property
    def rate(self) -> str:
        return f"{self.passes} of {self.runs} runs passed, {self.threshold:.0%} needed"

    @property
    def usage(self) -> Usage:
        return sum([outcome.usage for outcome in self.outcomes], Usage())

    @property
    def cost(self) -> float | None:
        return add_costs(*[outcome.cost for outcome in self.outcomes])

    def add_runs(self, outcomes: list[Outcome]) -> None:
        """It is an error if the runs that a provider failed would have decided it."""
        self.outcomes, self.runs = outcomes, len(outcomes)
        self.passes = sum([outcome.status == "passed" for outcome in outcomes])
        self.failure = next((outcome.failure for outcome in outcomes if outcome.failure), None)
        self.model = next((outcome.model for outcome in outcomes if outcome.model), self.model)
        self.seconds = sum([outcome.seconds for outcome in outcomes])
        if errors := [outcome.error for outcome in outcomes if outcome.status == "unavailable"]:
            said = f"The provider failed in {len(errors)} of {self.runs} run(s): {errors[0]}"
            if self.passes / self.runs < self.threshold <= (self.passes + len(errors)) / self.runs:
                self.error = said
            else:
                self.notes.append(said)

    def explanation(self) -> str:
        return self.error or "\n".join(self.failure.lines() if self.failure else ())

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "status": self.status,
            "failure": self.failure and self.failure.to_json(),
            "usage": asdict(self.usage),
            "cost": self.cost,
            "outcomes": [outcome.to_json() for outcome in self.outcomes],
        }


class CoverageItem(NamedTuple):
    """Something that a scenario can reach: a topic, or a `Branch` of one."""

    kind: str
    topic: str
    label: str
    source: str


@dataclass
class Coverage:
    agent: str  # its file
    items: Sequence[CoverageItem]
    reached: set[CoverageItem] = field(default_factory=set)

    @property
    def unreached(self) -> list[CoverageItem]:
        return [item for item in self.items if item not in self.reached]

    def counts(self) -> dict[str, tuple[int, int]]:
        """For each kind, how many were reached, and how many there are."""
        counts: dict[str, tuple[int, int]] = {}
        for item in self.items:
            reached, total = counts.get(item.kind, (0, 0))
            counts[item.kind] = reached + (item in self.reached), total + 1
        return counts

    def to_json(self) -> dict[str, Any]:
        counts = {kind: {"reached": n, "total": of} for kind, (n, of) in self.counts().items()}
        unreached = [item._asdict() for item in self.unreached]
        return {"agent": self.agent, "counts": counts, "unreached": unreached}


@dataclass
class Report:
    results: list[Result]
    coverage: list[Coverage]
    seconds: float

    @property
    def ok(self) -> bool:
        return self.count("passed") == len(self.results)

    @property
    def percent_covered(self) -> float:
        """Of all that the scenarios could reach, in every agent."""
        total = sum([len(coverage.items) for coverage in self.coverage])
        missed = sum([len(coverage.unreached) for coverage in self.coverage])
        return 100 * (total - missed) / total if total else 0.0

    def count(self, status: str) -> int:
        return sum([result.status == status for result in self.results])

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            **{status: self.count(status) for status in ("passed", "failed", "error")},
            "seconds": self.seconds,
            "results": [result.to_json() for result in self.results],
            "coverage": [coverage.to_json() for coverage in self.coverage],
        }

    def to_junit(self) -> str:
        from xml.etree.ElementTree import Element, SubElement, tostring

        counts = len(self.results), self.count("failed"), self.count("error"), f"{self.seconds:.3f}"
        totals = dict(zip(("tests", "failures", "errors", "time"), map(str, counts), strict=True))
        root = Element("testsuites", totals)
        suite = SubElement(root, "testsuite", totals, name="cuecard")
        for result in self.results:
            names = {"name": result.name or result.file, "classname": result.file}
            case = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.status != "passed":
                text = result.explanation()
                message = result.rate if result.runs > 1 else text.partition("\n")[0]
                SubElement(
                    case, "error" if result.error else "failure", message=message
                ).text = text
        xml = _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode"))
        return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'
