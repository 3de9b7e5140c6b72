"""One thing to run: a scenario, a row of its dataset, a requirement, or a file's snapshots."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from cuecard.core.files import read_text
from cuecard.core.yaml_reader import Node
from cuecard.loaders.additions import Additions
from cuecard.testing.datasets import Row
from cuecard.testing.format import Requirement, Scenario, ScenarioFile, Values, listed


@dataclass(frozen=True)
class Case:
    """A scenario, or one row of its dataset. With no turns, the snapshots of its file."""

    path: Path
    file: ScenarioFile
    scenario: Scenario  # with what the file shares, and the row filled in
    node: Node
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # its checks
    dataset_row: Row | None = None
    requirement: Requirement | None = None
    notes: Sequence[str] = ()  # to show beside its result

    @property
    def name(self) -> str:
        name = self.scenario.name or "prompt snapshots"
        return f"{name} [{self.dataset_row.label}]" if self.dataset_row else name

    @property
    def key(self) -> str:
        """Its name in its file, which stays the same when rows are added or sorted."""
        return f"{self.scenario.name} [{self.dataset_row.id}]" if self.dataset_row else self.name

    @cached_property
    def id(self) -> str:
        return f"{self.node.document.file.replace(os.sep, '/')}::{self.key}"

    @cached_property
    def digest(self) -> str:
        """Changes with anything that the case says, the files of its checks included."""
        code = [_code_of(function) for function in self.functions.values()]
        said = msgspec.json.encode([self.scenario, self.row, code], order="sorted")
        return blake2b(said, digest_size=12).hexdigest()

    @property
    def row(self) -> Values:
        return self.dataset_row.values if self.dataset_row else {}

    @property
    def where(self) -> str:
        return self.dataset_row.where if self.dataset_row else str(self.node.where)

    @property
    def additions(self) -> Additions:
        """What its file adds to the agent, with whole paths."""
        keys = {name: getattr(self.file, name) for name in Additions.__struct_fields__}
        keys |= {name: tuple(listed(keys[name])) for name in ("skills", "rules")}
        return Additions(**keys).with_paths(lambda path: os.path.abspath(self.path.parent / path))

    def beside(self, kind: str) -> Path:
        """The folder for this file's snapshots or recordings."""
        return self.path.parent / kind / stem_of(self.path)

    def place_of(self, turn: int, key: str) -> str:
        node = self.node["turns"][turn - 1]
        *parents, last = key.split(".")
        for name in parents:
            node = node[name]
        where = str(node.keys.get(last, node).where)
        return f"{where}, with {self.dataset_row.where}" if self.dataset_row else where


@cache
def _code_of(function: Callable[..., Any]) -> str:
    module = inspect.getmodule(function)
    return read_text(module.__file__) if module and module.__file__ else ""


def stem_of(path: Path) -> str:
    return re.sub(r"\.scenario$", "", path.stem, flags=re.IGNORECASE)
