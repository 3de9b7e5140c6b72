"""What a run of scenarios found, and its forms for people and for CI."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Literal, NamedTuple, Self

from cuecard.core.prompts import Prompt
from cuecard.testing.checks import Problem, Seen, show
from cuecard.testing.format import Turn, listed

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_LONGEST = 400  # characters of one step of a turn, where it is only background


@dataclass
class Failure:
    """The first turn that went wrong, or the snapshots that did."""

    problems: list[Problem]
    turn: int = 0
    story: list[str] = field(default_factory=list)
    prompt: Prompt | None = None

    @classmethod
    def of_turn(cls, problems: list[Problem], number: int, turn: Turn, seen: Seen) -> Self:
        story = [f"user says {show(turn.user)}", *seen.story]
        story += [f"{seen.topic} says {show(seen.reply)}"] if seen.reply else []
        named = [seen.prompt_for(check) for check in listed(turn.expect.prompt)]
        blamed = [p for p in named if p and any(x.got.endswith(f" {p.agent}") for x in problems)]
        prompt = next(iter(blamed or seen.prompts[-1:]), None)
        return cls(problems, number, story, prompt and prompt.redacted())

    def lines(self) -> Iterator[str]:
        for problem in self.problems:
            yield f"{problem.where}: {f'turn {self.turn}, ' if self.turn else ''}{problem.key}"
            yield f"  expected: {problem.expected}"
            yield f"  got:      {indent(problem.got, ' ' * 12).lstrip()}"
            yield from [f"    {line}" for line in problem.diff.splitlines()]
        if not self.turn:
            yield "If the change is meant, run again with --update."
            return
        yield f"What happened in turn {self.turn}:"
        for step in self.story:
            line = " ".join(step.split())
            yield f"  {line[:_LONGEST]}{'…' * (len(line) > _LONGEST)}"
        if prompt := self.prompt:
            yield f"The prompt in force, of {prompt.agent} ({prompt.phase}):"
            for section in prompt.sections:
                yield f"  [{section.name}] {section.source}"
                yield from [f"  | {line}".rstrip() for line in section.text.split("\n")]
            yield f"  [tools offered] {', '.join(prompt.tools) or 'none'}"

    def to_json(self) -> dict[str, Any]:
        return {
            "turn": self.turn or None,
            "problems": [problem._asdict() for problem in self.problems],
            "happened": self.story,
            "prompt": self.prompt and self.prompt.to_json(),
        }


@dataclass
class Result:
    """Of one scenario, of a file's snapshots, or of a file that cannot be used."""

    file: str
    name: str
    mode: str
    runs: int = 0
    passes: int = 0
    threshold: float = 1.0
    seconds: float = 0.0
    failure: Failure | None = None  # of the first run that failed, even if enough others passed
    error: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Literal["passed", "failed", "error"]:
        if self.error:
            return "error"
        return "passed" if self.runs and self.passes / self.runs >= self.threshold else "failed"

    @property
    def rate(self) -> str:
        return f"{self.passes} of {self.runs} runs passed, {self.threshold:.0%} needed"

    def explanation(self) -> str:
        return self.error or "\n".join(self.failure.lines() if self.failure else ())

    def to_json(self) -> dict[str, Any]:
        failure = self.failure and self.failure.to_json()
        return vars(self) | {"status": self.status, "failure": failure}


class Way(NamedTuple):
    """A topic, or a `Branch` of one."""

    kind: str
    topic: str
    label: str
    source: str


@dataclass
class Coverage:
    agent: str  # its file
    ways: Sequence[Way]
    reached: set[Way] = field(default_factory=set)

    @property
    def unreached(self) -> list[Way]:
        return [way for way in self.ways if way not in self.reached]

    def counts(self) -> dict[str, tuple[int, int]]:
        """For each kind, how many were reached, and how many there are."""
        counts: dict[str, tuple[int, int]] = {}
        for way in self.ways:
            reached, total = counts.get(way.kind, (0, 0))
            counts[way.kind] = reached + (way in self.reached), total + 1
        return counts

    def to_json(self) -> dict[str, Any]:
        counts = {kind: {"reached": n, "total": of} for kind, (n, of) in self.counts().items()}
        unreached = [way._asdict() for way in self.unreached]
        return {"agent": self.agent, "counts": counts, "unreached": unreached}


@dataclass
class Report:
    results: list[Result]
    coverage: list[Coverage]
    seconds: float

    @property
    def ok(self) -> bool:
        return self.count("passed") == len(self.results)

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
