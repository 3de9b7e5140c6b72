"""Checks a scenario's names against its agent, since a misspelt one could never fail."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from cuecard.core.errors import did_you_mean
from cuecard.core.state import scope_of
from cuecard.core.yaml_reader import Node
from cuecard.script import ScriptAgent
from cuecard.testing.arguments import Schema, misfit
from cuecard.testing.case import Case
from cuecard.testing.checks import as_called
from cuecard.testing.format import listed
from cuecard.testing.subject import Subject


def check_names(case: Case, subject: Subject) -> None:
    """Raises a `FileError` with each name that the agent does not have."""
    document, turns = case.node.document, case.scenario.turns
    document.diagnostics.clear()  # those of the file's other scenarios
    others = {name: set[str]() for name in listed(case.file.other_tools)}
    called = others | subject.callable
    mocked = others | subject.mockable
    offered = [*others, *[tool.name for tools in subject.tools.values() for tool in tools]]
    nodes = [case.node["turns"][index] for index in range(len(turns))]
    for holder in [document.root, case.node, *nodes]:
        _check_variables(holder, case, subject)
        for name, key in _keys(holder, "mocks"):
            _require(name, mocked, "tool or action to mock as", key)
            for mock in _items(holder["mocks"][name]):
                _check_variables(mock, case, subject)
                for output, at in _keys(mock, "returns") if mocked.get(name) else ():
                    _require(output, mocked[name], f"output of {name} called", at)
    for name in listed(case.scenario.real):
        _require(name, mocked, "tool or action", document.root["real"])
    for turn, node in zip(turns, nodes, strict=True):
        expect = node["expect"]
        _check_variables(expect, case, subject)
        for name, key in _keys(expect, "state"):  # null also matches a key that nothing ever sets
            if turn.expect.state[name] is None and get_close_matches(
                name, subject.variables, 1, 0.85
            ):
                _require(name, subject.variables, "variable", key)
        for index, call in enumerate(as_called(turn.expect.not_called)):
            at = expect["not_called"][index]
            _require(call.name, called, "tool", at)
            for name in call.arguments if call.name in subject.callable else ():
                _require(name, called[call.name], f"argument of {call.name} called", at)
                _check_argument(at["with"][name], name, subject.parameters(call.name))
        for index, check in enumerate(listed(turn.expect.prompt)):
            for name in listed(check.withholds):
                _require(name, offered, "tool to offer as", expect["prompt"][index]["withholds"])
    document.raise_errors()


def _check_argument(node: Node, name: str, schemas: Sequence[Schema]) -> None:
    """Tools of several agents can share a name."""
    reasons = [misfit(node, one.get("properties", {}).get(name), one) for one in schemas]
    if all(reasons):
        node.error(f"No call can have this as '{name}': {reasons[0]}.")


def _keys(node: Node, key: str) -> list[tuple[str, Node]]:
    return list(node[key].keys.items()) if node[key] is not node else []


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) else [node]


def _require(name: str, known: Collection[str], what: str, node: Node) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f" It has: {', '.join(sorted(known)) or 'none'}."
        node.error(f"The agent has no {what} '{name}'.{hint}")


def _check_variables(holder: Node, case: Case, subject: Subject) -> None:
    """A script declares its variables. Only Python can use other keys, unlike any of them."""
    has_python = (case.file.actions or "").lower().endswith(".py")
    for name, key in _keys(holder, "state") if isinstance(subject.agent, ScriptAgent) else ():
        if scope_of(name) == "session" and (
            not has_python or did_you_mean(name, subject.variables)
        ):
            _require(name, subject.variables, "variable", key)
