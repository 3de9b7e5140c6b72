"""Finds and reads scenario files, and refuses any that could pass without checking anything."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.ignored import Ignored
from cuecard.core.yaml_reader import Document, Limits, Node
from cuecard.loaders.paths import require
from cuecard.testing import ENDINGS, salesforce
from cuecard.testing.case import Case, stem_of
from cuecard.testing.checks import validator
from cuecard.testing.datasets import Row, columns_in, fill, read_rows
from cuecard.testing.format import Expect, Scenario, ScenarioFile, Turn, listed
from cuecard.testing.scoring import find_function, function_checks

# An export refers to the same prompt and tools again for each call of its session.
LIMITS = Limits(values=2_000_000, characters=2**30)
_FILLED = {"user_id", "state", "mocks", "deps", "history", "turns"}  # by a dataset's rows
_VENDORED = {"node_modules", "bower_components", "site-packages", "vendor", "vendored", "_vendor"}
_VENDORED |= {"third_party", "third-party", "thirdparty"}
_LOOKS_AROUND = re.compile(r"\$|\\[ZzbB]|\(\?[!<=]")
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
    """A scenario runs the Python beside it, so other people's are not picked up."""
    ignored = Ignored(real := root.resolve())
    for folder, folders, names in os.walk(root):
        here = real / os.path.relpath(folder, root)
        if "pyvenv.cfg" in names:
            folders.clear()
        own = [name for name in folders if name[0] != "." and name.lower() not in _VENDORED]
        folders[:] = sorted([name for name in own if not ignored(here / name, True)])
        for name in sorted(names):
            is_test = name.lower().endswith(ENDINGS) or salesforce.is_test(here / name)
            if is_test and not ignored(here / name, False):
                yield Path(folder, name)


def load_cases(paths: Sequence[str | os.PathLike[str]] = ()) -> list[Case]:
    """The scenarios in these files and folders, or in the working folder: one case for each row."""
    return [case for path in find(paths) for case in read(path) if case.scenario.turns]


def read(path: Path, *, update: bool = False) -> list[Case]:
    """The cases of a file, or a `FileError` with everything that is wrong in it."""
    if salesforce.is_test(path):
        return salesforce.read(path)
    return cases_of(Document.open(path, LIMITS), path, update=update)


def cases_of(document: Document, path: Path, *, update: bool = False) -> list[Case]:
    root = document.root
    file = _only(root, set(root.keys) - _FILLED - {"scenarios"}).read(ScenarioFile)
    several = root["scenarios"].value if "scenarios" in root.keys else []
    if not isinstance(several, list):
        root["scenarios"].error("Expected a list of scenarios.")
    document.raise_errors()
    if several and "turns" in root.keys:
        root.keys["scenarios"].error("Give 'turns' for one scenario, or 'scenarios', not both.")
    if not (several or "turns" in root.keys or file.require or file.snapshots is True):
        root.error("This file checks nothing. Give it 'turns', or 'scenarios'.")
    cases: list[Case] = []
    names: set[str | None] = {None}
    for node in [root] if "turns" in root.keys else several:
        assert isinstance(node, Node)
        head = file if node is root else _only(node, set(node.keys) - _FILLED).read(Scenario)
        if head is None:
            continue
        name = head.name or (stem_of(path) if node is root else None)
        if name in names:
            node.error("Each scenario needs a 'name' of its own.")
        names.add(name)
        cases += _cases(Case(path, file, replace(head, name=name), node))
    shared = None if file.dataset else _only(root, {"state", "deps"}).read(Scenario)
    document.raise_errors()
    given = shared or (cases[0].scenario if cases else Scenario())
    for index, each in enumerate(file.require):
        named = Scenario(name=f"never {each.never} unless {each.unless}")
        cases.append(Case(path, file, named, root["require"][index], requirement=each))
    snapshots = Case(path, file, Scenario(state=given.state, deps=given.deps), root)
    unstated = file.snapshots is msgspec.UNSET
    wanted = update or snapshots.beside("snapshots").is_dir() if unstated else file.snapshots
    return [*cases, *([snapshots] if wanted else [])]


def _only(node: Node, keys: Collection[str]) -> Node:
    if not isinstance(node.value, dict):
        return node
    return dataclasses.replace(node, value={k: v for k, v in node.value.items() if k in keys})


def _cases(head: Case) -> Iterator[Case]:
    """`head` has the keys of a scenario that no row can fill."""
    file, own, document = head.file, head.scenario, head.node.document
    templates = _only(document.root, _FILLED - {"turns"}), _only(head.node, _FILLED)
    functions: dict[str, Callable[..., Any]] = {}
    for row in _rows(head, templates):
        reported = len(document.diagnostics)
        shared_node, node = [fill(one, row) if row else one for one in templates]
        shared, filled = shared_node.read(Scenario), node.read(Scenario)
        if len(document.diagnostics) == reported:
            if all(turn.expect == Expect() and not turn.recorded for turn in filled.turns):
                node.error("This scenario expects nothing. Give one of its turns an 'expect'.")
            for index, turn in enumerate(filled.turns):
                _check_turn(turn, node["turns"][index])
                _find_functions(turn.expect, node["turns"][index], head.path.parent, functions)
        if found := document.diagnostics[reported:]:
            if row:
                empty = ", ".join([name for name, cell in row.values.items() if cell in ("", None)])
                lead = f"With the row at {row.where}" + f", which has no {empty}" * bool(empty)
                document.diagnostics[reported:] = [
                    replace(one, message=f"{lead}: {one.message}") for one in found
                ]
            return
        scenario = replace(
            own,
            user_id=filled.user_id or shared.user_id,
            state=shared.state | filled.state,
            mocks=shared.mocks | filled.mocks,
            real=[*listed(file.real), *listed(own.real)],
            threshold=own.threshold or file.threshold,
            deps=shared.deps if filled.deps is None else filled.deps,
            history=filled.history or shared.history,
            turns=filled.turns,
        )
        yield Case(head.path, file, scenario, node, functions, row)


def _rows(head: Case, templates: Sequence[Node]) -> Sequence[Row | None]:
    if not (dataset := head.scenario.dataset or head.file.dataset):
        return [None]
    at = (head.node if head.scenario.dataset else head.node.document.root)["dataset"]
    columns = dict.fromkeys([name for node in templates for name in columns_in(node)])
    if not columns:
        at.error("The scenario uses no column, so every row would be the same. Write {column}.")
        return []
    try:
        return read_rows(Path(require(str(head.path.parent / dataset))), columns)
    except ConfigError as error:
        at.error(str(error))
        return []


def _find_functions(
    expect: Expect, turn: Node, folder: Path, found: dict[str, Callable[..., Any]]
) -> None:
    for index, check in enumerate(function_checks(expect)):
        try:
            if check.function not in found:
                function = found[check.function] = find_function(check.function, folder)
                inspect.signature(function).bind("turn", **check.arguments)
        except ConfigError as error:
            turn["expect"]["checks"][index].error(str(error))
        except TypeError as error:
            turn["expect"]["checks"][index].error(
                f"A check takes the turn, and what is under 'with': {error}."
            )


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
            else:
                if re.match(pattern, "") and not _LOOKS_AROUND.search(pattern):
                    at["matches"][index].error("This matches any text, so it checks nothing.")
    if expect.reply and (schema := expect.reply.schema) is not None:
        made = validator(schema)
        for fault in validator(made.META_SCHEMA).iter_errors(schema):
            node["reply"]["schema"].error(f"This is not a JSON Schema: {fault.message}.")
        if made.VALIDATORS.keys().isdisjoint(schema):
            hint = did_you_mean(next(iter(schema), ""), made.VALIDATORS)
            node["reply"]["schema"].error(f"Any JSON fits this schema.{hint}")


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
