"""Guesses what a script's action returned, where no model saw it and so no session kept it."""

from collections.abc import Iterator, Sequence
from typing import Any

from cuecard.script.actions import samples
from cuecard.script.tree import (
    Action,
    Call,
    Constant,
    Expression,
    If,
    Operation,
    Reference,
    Script,
    Set,
)
from cuecard.testing.format import Values


def likely_outputs(
    scripts: Sequence[Script], action: Action, final: Values
) -> dict[str, list[Any]]:
    """For each: how a variable that took it ended up, what it is compared with, a sample, None."""
    topics = [topic for script in scripts for topic in script.topics.values()]
    steps = [step for topic in topics for step in topic.statements()]
    calls = [step for step in steps if isinstance(step, Call) and step.target.name == action.name]
    sets = [step for call in calls for step in call.then if isinstance(step, Set)]
    tests = [arm.test for step in steps if isinstance(step, If) for arm, _ in step.arms]
    tests += [guard.test for t in topics for tool in t.tools.values() for guard in tool.guards]
    likely = {}
    for name, sample in samples(action).items():
        takers = [step.variable for step in sets if str(step.value) == f"@outputs.{name}"]
        names = {f"@outputs.{name}", *map(str, takers)}
        compared = dict.fromkeys([value for test in tests for value in _compared(test, names)])
        likely[name] = [*[final.get(taker.name) for taker in takers[:1]], *compared, sample, None]
    return likely


def _compared(test: Expression, names: set[str]) -> Iterator[Any]:
    if isinstance(test, Operation):
        if any(isinstance(part, Reference) and str(part) in names for part in test.operands):
            constants = [part.value for part in test.operands if isinstance(part, Constant)]
            yield from constants if test.operator != "item" else ()
        for part in test.operands:
            yield from _compared(part, names)
