"""Finds and reads scenario files, and refuses any that could pass without checking anything."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.loaders.document import Document, Node
from cuecard.loaders.loading import require
from cuecard.testing.checks import as_called, validator
from cuecard.testing.format import Expect, Scenario, ScenarioFile, Turn, listed
from cuecard.testing.plugin import ENDINGS
from cuecard.testing.subject import Subject

_FREE = ("state", "with", "schema")  # under these, the keys are the user's own
_MAY_BE_EMPTY = ("calls", "plan")


def scenario_schema() -> dict[str, Any]:
    """The JSON Schema of a scenario file."""
    schema = msgspec.json.schema(ScenarioFile)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def find(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The files named, and the scenario files in the folders named."""
    found: list[Path] = []
    for path in [Path(require(os.fspath(given))) for given in paths or ["."]]:
        below = list(_below(path)) if path.is_dir() else [path]
        if not below:
            raise ConfigError(
                f"There is no *{ENDINGS[0]} file in {path.resolve()}. Name a file, or write a "
                "first one with 'cuecard init'."
            )
        found += below
    return list({path.resolve(): path for path in found}.values())


def _below(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        foreign = "pyvenv.cfg" in names
        folders[:] = sorted(
            f for f in folders if not (foreign or f[0] == "." or f == "node_modules")
        )
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(ENDINGS))


@dataclass(frozen=True)
class Case:
    """A scenario of a file, or with no turns the snapshots of that file."""

    path: Path
    file: ScenarioFile
    scenario: Scenario
    node: Node

    @property
    def name(self) -> str:
        return self.scenario.name or "prompt snapshots"

    def beside(self, kind: str) -> Path:
        """The folder for this file's snapshots or recordings."""
        return self.path.parent / kind / _stem(self.path)

    def where(self, turn: int, key: str) -> str:
        node = self.node["turns"][turn - 1]
        *parents, last = key.split(".")
        for name in parents:
            node = node[name]
        return node.keys.get(last, node).where


def _stem(path: Path) -> str:
    return re.sub(r"\.scenario$", "", path.stem, flags=re.IGNORECASE)


def read(path: Path, *, update: bool = False) -> list[Case]:
    """The cases of a file, or a `FileError` with everything that is wrong in it."""
    document = Document.open(path)
    file, root = document.read(ScenarioFile), document.root
    if file.turns and file.scenarios:
        root.keys["scenarios"].error("Give 'turns' for one scenario, or 'scenarios', not both.")
    if not (file.turns or file.scenarios or file.snapshots is True):
        root.error("This file checks nothing. Give it 'turns', or 'scenarios'.")
    own = [(s, root["scenarios"][index]) for index, s in enumerate(file.scenarios)]
    if file.turns:
        own = [(Scenario(name=file.name or _stem(path), turns=file.turns), root)]
    cases: dict[str, Case] = {}
    for scenario, node in own:
        if not scenario.name or scenario.name in cases:
            node.error("Each scenario needs a 'name' of its own.")
        if all(turn.expect == Expect() for turn in scenario.turns):
            node.error("This scenario expects nothing. Give one of its turns an 'expect'.")
        for index, turn in enumerate(scenario.turns):
            _check_turn(turn, node["turns"][index])
        shared = replace(
            scenario,
            user_id=scenario.user_id or file.user_id,
            state=file.state | scenario.state,
            mocks=file.mocks | scenario.mocks,
            threshold=scenario.threshold or file.threshold,
        )
        cases[scenario.name or ""] = Case(path, file, shared, node)
    document.raise_errors()
    snapshots = Case(path, file, Scenario(state=file.state), root)
    unstated = file.snapshots is msgspec.UNSET
    wanted = update or snapshots.beside("snapshots").is_dir() if unstated else file.snapshots
    return [*cases.values(), *([snapshots] if wanted else [])]


def _check_turn(turn: Turn, node: Node) -> None:
    if "expect" not in node.keys:
        return
    expect, node = turn.expect, node["expect"]
    _refuse_blanks(node, "expect")
    for key in expect.state:
        if key.startswith("temp:"):
            node["state"][key].error("A 'temp:' value is gone once its turn is over.")
    checks = [(check, node["prompt"][index]) for index, check in enumerate(listed(expect.prompt))]
    for check, at in checks:
        if not at.keys.keys() - {"topic", "phase"} and check.topic:
            at.error("This only chooses a prompt. Add what it 'contains', 'excludes' or 'offers'.")
    for check, at in [*checks, *([(expect.reply, node["reply"])] if expect.reply else [])]:
        for index, pattern in enumerate(listed(check.matches)):
            try:
                re.compile(pattern)
            except re.error as error:
                at["matches"][index].error(f"This is not a regular expression: {error}.")
    if expect.reply and (schema := expect.reply.schema) is not None:
        made = validator(schema)
        for fault in validator(made.META_SCHEMA).iter_errors(schema):
            node["reply"]["schema"].error(f"This is not a JSON Schema: {fault.message}.")


def _refuse_blanks(node: Node, key: str) -> None:
    value = node.value
    if isinstance(value, str):
        blank = not value.strip() or (value.lower() in ("null", "~") and not node.style)
        blank = blank and not (key == "equals" and node.style)
    else:
        blank = not value and not (key in _MAY_BE_EMPTY and value == []) and key != "with"
    if blank:
        node.error(f"'{key}' is empty, so it checks nothing.")
    elif isinstance(value, list):
        for item in value:
            _refuse_blanks(item, key)
    elif isinstance(value, dict) and key not in _FREE:
        for name, child in value.items():
            _refuse_blanks(child, name)


def check_names(case: Case, subject: Subject) -> None:
    """A misspelt mock would run the real tool, and a misspelt `not_called` could never fail."""
    called, mocked = subject.callable, subject.mockable
    document, turns = case.node.document, case.scenario.turns
    document.diagnostics.clear()  # those of the file's other scenarios

    def require_known(name: str, known: Collection[str], what: str, node: Node) -> None:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has: {', '.join(sorted(known)) or 'none'}."
            node.error(f"The agent has no {what} '{name}'.{hint}")

    nodes = [case.node["turns"][index] for index in range(len(turns))]
    for holder in [document.root, case.node, *nodes]:
        for name, key in holder["mocks"].keys.items() if "mocks" in holder.keys else ():
            require_known(name, mocked, "tool or action to mock as", key)
            outputs, given = mocked.get(name), holder["mocks"][name]
            for mock in given.value if isinstance(given.value, list) else [given]:
                for output, at in mock["returns"].keys.items() if "returns" in mock.keys else ():
                    require_known(output, outputs or [output], f"output of {name} called", at)
    for turn, node in zip(turns, nodes, strict=True):
        for index, call in enumerate(as_called(turn.expect.not_called)):
            at = node["expect"]["not_called"][index]
            require_known(call.name, called, "tool", at)
            for name in call.arguments if call.name in called else ():
                require_known(name, called[call.name], f"argument of {call.name} called", at)
        for index, check in enumerate(listed(turn.expect.prompt)):
            for name in listed(check.withholds):
                require_known(name, called, "tool", node["expect"]["prompt"][index]["withholds"])
    document.raise_errors()
