"""Reads an SFDX project's own agent tests as scenarios.

They come as the YAML of `sf agent test`, or as `AiEvaluationDefinition` or `AiTestingDefinition`
metadata. XML is first put in the shape of the YAML, and each value keeps its line.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.parsers import expat

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import Diagnostic, FileError, place, read_text
from cuecard.core.state import to_text
from cuecard.core.yaml_reader import MAX_DEPTH, Document, Node
from cuecard.script import Project, Script, parse
from cuecard.script.evaluator import json_path
from cuecard.script.values import as_number
from cuecard.testing.case import Case
from cuecard.testing.checks import PlayedTurn
from cuecard.testing.format import (
    Expect,
    FunctionCheck,
    ReplyCheck,
    Said,
    Scenario,
    ScenarioFile,
    Turn,
    Values,
)

ACTIONS_FILES = ("cuecard-actions.py", "cuecard-actions.yaml")  # beside sfdx-project.json
_METADATA = (".aievaluationdefinition-meta.xml", ".aitestingdefinition-meta.xml")
_SPEC_KEYS = [re.compile(rf"^{key}\s*:", re.MULTILINE) for key in ("subjectName", "testCases")]
# The name in YAML of each XML element that has another, or that can repeat.
_RENAMED = {"variableName": "name", "variableValue": "value", "expectedValue": "expected"}
_REPEATED = {
    "testCase": "testCases",
    "expectation": "scorers",
    "scorer": "scorers",
    "parameter": "parameters",
    "contextVariable": "contextVariables",
    "conversationHistory": "conversationHistory",
}
_KINDS = {
    **dict.fromkeys(["expectedTopic", "topic_sequence_match", "topic_assertion"], "topic"),
    **dict.fromkeys(["expectedActions", "action_sequence_match", "actions_assertion"], "actions"),
    **dict.fromkeys(["expectedOutcome", "bot_response_rating", "output_validation"], "outcome"),
    "response_match": "outcome",
    "agent_handoff_match": "handoff",
}
_CASE_KEYS = (
    *("utterance", "inputs", "contextVariables", "conversationHistory"),
    *("expectedTopic", "expectedActions", "expectedOutcome"),
    *("customEvaluations", "metrics", "scorers"),
)
_TEXT_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "equals": operator.eq,
    "contains": operator.contains,
    "startswith": str.startswith,
    "endswith": str.endswith,
}
_NUMBER_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "equals": operator.eq,
    "greater_than": operator.gt,
    "greater_than_or_equal": operator.ge,
    "less_than": operator.lt,
    "less_than_or_equal": operator.le,
}
_COMPARISONS = {"string_comparison": _TEXT_TESTS, "numeric_comparison": _NUMBER_TESTS}
_KNOWN_HERE = re.compile(
    r"\$\.generatedData\.(?:topic|outcome|invokedActions\b.*\.(?:name|input\b.*))"
)


@dataclass(frozen=True)
class _ProjectCase(Case):
    root: Path = Path()

    def beside(self, kind: str) -> Path:
        """Outside the package folders, where a deployment would stumble on it."""
        return self.root / kind / self.path.name.removesuffix("-meta.xml")


def is_test(path: Path) -> bool:
    name = path.name.lower()
    if not name.endswith((".yaml", ".yml", *_METADATA)) or not Project.around(path):
        return False
    with suppress(ConfigError):
        return name.endswith(_METADATA) or all(key.search(read_text(path)) for key in _SPEC_KEYS)
    return False


def read(path: Path) -> list[Case]:
    """A case for each utterance, or a `FileError` with everything that is wrong in the file."""
    document = _read_xml(path) if path.suffix.lower() == ".xml" else Document.open(path)
    project, root = Project.around(path), document.root
    assert project
    bundle, script = _subject(project, root)
    served = [str(project.root / name) for name in ACTIONS_FILES if (project.root / name).is_file()]
    file = ScenarioFile(agent=str(bundle), actions=next(iter(served), None), mock_actions=True)
    # What the project gives as actions is there to stand in for the org, so it may run.
    real = [name for topic in script.topics.values() for name in topic.actions]
    cases: list[Case] = []
    for test in _items(root, "testCases"):
        for key in [key for key in test.keys if key not in _CASE_KEYS]:
            if hint := did_you_mean(key, _CASE_KEYS):
                test.keys[key].error(f"A test case has no '{key}'.{hint}")
        expect, notes = _expectations(test, script)
        for given in _items(test, "inputs") or [test]:
            if not (utterance := _text(given, "utterance")):
                given.error("This test case has no 'utterance'.")
            state, unknown = _context(given, script)
            scenario = Scenario(
                name=f"{len(cases) + 1}. {' '.join(utterance.split())[:80]}",
                state=state,
                real=real,
                history=list(_history(given)),
                turns=[Turn(user=utterance, confirm="always", expect=expect)],
            )
            unused = [f"the script has no variable for {', '.join(unknown)}"] * bool(unknown)
            case = _ProjectCase(path, file, scenario, test, _FUNCTIONS, root=project.root)
            cases.append(replace(case, notes=notes + unused))
    if not cases:
        root.error("This file has no test cases.")
    document.raise_errors()
    return cases


def _subject(project: Project, root: Node) -> tuple[Path, Script]:
    """The bundle with that name, or else the one with that `developer_name`."""
    name, bundles = _text(root, "subjectName"), project.files("agent")
    named = bundles.get(name.lower())
    for path in [named] if named else bundles.values():
        script = parse(read_text(path), place(path))
        if named or script.name.lower() == name.lower():
            return path, script
    hint = did_you_mean(name, [path.stem for path in bundles.values()])
    at, message = root["subjectName"], f"This project has no Agent Script bundle '{name}'.{hint}"
    raise FileError([Diagnostic(root.document.file, at.line, at.column, "error", message)])


def _expectations(test: Node, script: Script) -> tuple[Expect, list[str]]:
    """With notes on those that cannot be met, or that only an org can judge."""
    wanted = [(key, test[key], test) for key in test.keys if key in _KINDS]
    for scorer in _items(test, "scorers") + _items(test, "customEvaluations"):
        wanted.append((_text(scorer, "name"), scorer["expected"], scorer))
    skipped = [str(metric.value) for metric in _items(test, "metrics")]
    topic, rubrics, checks, notes = None, [], [], []
    for name, node, holder in wanted:
        kind, values = _KINDS.get(name), _values(node) if node is not holder else []
        if name in _COMPARISONS and (check := _comparison(holder, name)):
            checks.append(check)
        elif kind is None:
            skipped.append(_text(holder, "label") or name)
        elif kind == "outcome":
            rubrics += [f"The reply fits this expected outcome: {text}" for text in values]
        elif kind == "actions" and (names := _names(values)):
            notes += _lacking(names, _callable(script), "tool or action")
            checks.append(FunctionCheck("actions", {"names": names}))
        elif kind == "handoff" and values:
            blocks = {b.target.partition("://")[2]: b.name for b in script.connected.values()}
            notes += _lacking(values, [*blocks, *script.connected], "connected subagent")
            checks.append(FunctionCheck("handoff", {"name": blocks.get(values[0], values[0])}))
        elif kind == "topic" and (names := _names(values)):
            notes += _lacking(names, [*script.topics, *script.connected], "topic")
            topic = names[-1]
    reply = ReplyCheck(rubric=rubrics) if rubrics else None
    if any(check.function == "handoff" for check in checks):
        topic = None  # the turn ends in the other agent
    if not (topic or reply or checks):
        reply = ReplyCheck(matches=r"\S")
    notes += [f"not checked without an org: {', '.join(skipped)}"] * bool(skipped)
    return Expect(topic=topic, reply=reply, checks=[*checks]), notes


def _comparison(evaluation: Node, name: str) -> FunctionCheck | None:
    """`None` if it reads what only an org records, such as a latency."""
    given = {_text(each, "name"): each for each in _items(evaluation, "parameters")}
    sides = {side: _text(given.get(side, evaluation), "value") for side in ("actual", "expected")}
    paths = [s for s in sides if _text(given.get(s, evaluation), "isReference").lower() == "true"]
    test = _text(given.get("operator", evaluation), "value")
    if test not in _COMPARISONS[name]:
        evaluation.error(f"'{name}' takes an operator among {', '.join(_COMPARISONS[name])}.")
    if not all(_KNOWN_HERE.fullmatch(sides[side]) for side in paths):
        return None
    return FunctionCheck("comparison", {"kind": name, "test": test, "paths": paths, **sides})


def _callable(script: Script) -> set[str]:
    topics = script.topics.values()
    return {name for topic in topics for name in (*topic.tools, *topic.actions)}


def _lacking(names: list[str], known: Collection[str], what: str) -> list[str]:
    """As in an org, such a case fails, and the others of its file still run."""
    missing = [name for name in names if name not in known]
    return [f"the script has no {what} '{name}'.{did_you_mean(name, known)}" for name in missing]


def _context(given: Node, script: Script) -> tuple[Values, list[str]]:
    """The state, and the names that are not the script's."""
    values = {
        _text(each, "name").removeprefix("$Context."): _text(each, "value")
        for each in _items(given, "contextVariables")
    }
    state = {name: value for name, value in values.items() if name in script.variables}
    return state, [name for name in values if name not in state]


def _history(given: Node) -> Iterator[Said]:
    turns = _items(given, "conversationHistory")
    for turn in sorted(turns, key=lambda turn: as_number(_text(turn, "index")) or 0):
        role, message = _text(turn, "role"), _text(turn, "message")
        if role not in ("user", "agent") or not message:
            turn.error("Give this a 'message', and 'user' or 'agent' as its 'role'.")
        else:
            yield Said(**{role: message})


def _items(node: Node, key: str) -> list[Node]:
    if key not in node.keys or node[key].value == "":
        return []
    return value if isinstance(value := node[key].value, list) else [node[key]]


def _text(node: Node, key: str) -> str:
    return value.strip() if key in node.keys and isinstance(value := node[key].value, str) else ""


def _values(node: Node) -> list[str]:
    items = node.value if isinstance(node.value, list) else [node]
    for item in [item for item in items if not isinstance(item.value, str)]:
        item.error("Expected text here.")
    texts = [" ".join(item.value.split()) for item in items if isinstance(item.value, str)]
    return [text for text in texts if text not in ("", "null", "~")]


def _names(values: list[str]) -> list[str]:
    """Metadata writes several as ['a','b']."""
    return [name for value in values for name in re.findall(r"[^][,'\"\s]+", value)]


def _read_xml(path: Path) -> Document:
    document = Document("", place(path))
    parser, top = expat.ParserCreate(), Node(document, 1, 1, {})
    opened: list[tuple[Node, list[str]]] = [(top, [])]

    def refuse(problem: str, line: int = 0, column: int = 0) -> FileError:
        at = line or parser.CurrentLineNumber, (column or parser.CurrentColumnNumber) + 1
        return FileError([Diagnostic(document.file, *at, "error", problem)])

    def start(tag: str, _: object) -> None:
        if len(opened) > MAX_DEPTH:
            raise refuse(f"This is nested over {MAX_DEPTH} deep.")
        node = Node(document, parser.CurrentLineNumber, parser.CurrentColumnNumber + 1, {})
        parent, key = opened[-1][0], _REPEATED.get(tag) or _RENAMED.get(tag, tag)
        assert isinstance(parent.value, dict)
        parent.keys.setdefault(key, node)
        if tag in _REPEATED:
            siblings = parent.value.setdefault(key, replace(node, value=[], keys={})).value
            assert isinstance(siblings, list)
            siblings.append(node)
        else:
            parent.value[key] = node
        opened.append((node, []))

    def end(_: str) -> None:
        node, texts = opened.pop()
        node.value = node.value or "".join(texts)

    def doctype(*_: object) -> None:
        raise refuse("Metadata has no DOCTYPE. Take it out.")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda text: opened[-1][1].append(text)
    parser.StartDoctypeDeclHandler = doctype
    try:
        parser.Parse(read_text(path), True)
    except expat.ExpatError as error:
        problem = f"This is not valid XML: {expat.ErrorString(error.code)}."
        raise refuse(problem, error.lineno, error.offset) from None
    (document.root,) = top.keys.values()
    return document


def _actions(turn: PlayedTurn, names: list[str]) -> tuple[bool, str]:
    """As in the org, other calls may come between and around these, in any order."""
    called = [call.name for call in turn.calls]
    missing = [name for name in names if name not in called]
    return not missing, f"no call to {', '.join(missing)}, among {', '.join(called) or 'none'}"


def _handoff(turn: PlayedTurn, name: str) -> tuple[bool, str]:
    return any(prompt.agent == name for prompt in turn.prompts), f"'{name}' did not take over"


def _compare(turn: PlayedTurn, kind: str, test: str, paths: list[str], **sides: str) -> Any:
    made = [call for call in turn.calls if not call.routes]
    # A tool that has another name than its action is listed too, just before that action.
    actions = [c for c in made if not any(other.id.startswith(f"{c.id}.") for other in made)]
    calls = [{"function": {"name": call.name, "input": call.arguments}} for call in actions]
    data = {
        "generatedData": {"topic": turn.topic, "outcome": turn.reply, "invokedActions": [calls]}
    }
    found = {
        side: json_path(data, sides[side]) if side in paths else [sides[side]] for side in sides
    }
    if empty := [sides[side] for side in sides if not found[side]]:
        return False, f"nothing is at {empty[0]}"
    read = to_text if kind == "string_comparison" else as_number
    actual, expected = read(found["actual"][0]), read(found["expected"][0])
    passed = None not in (actual, expected) and _COMPARISONS[kind][test](actual, expected)
    return passed, f"{found['actual'][0]!r} {test} {found['expected'][0]!r} is false"


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "actions": _actions,
    "handoff": _handoff,
    "comparison": _compare,
}
