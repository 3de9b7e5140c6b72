"""Strict YAML: every value keeps its place, and is read as the type that is wanted of it.

    document = Document.open(path)
    scenario = document.read(Scenario)                # a msgspec type; raises a FileError
    document.root["turns"][0].where                   # "file:line"
    document.root["turns"][0].error("...")            # raised by document.raise_errors()

Where no type is given, only what JSON would call a number or a boolean is one, so `no`, `007`
and dates stay text.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

import yaml

from cuecard.core.files import Diagnostic, FileError, place, read_text
from cuecard.loaders.convert import convert

T = TypeVar("T")
MAX_DEPTH = 64
MAX_VALUES = 500_000  # and
MAX_CHARACTERS = 64 * 2**20  # once aliases are expanded
MAX_DIAGNOSTICS = 200
_TOO_DEEP = f"This is nested over {MAX_DEPTH} deep."
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(slots=True, eq=False)
class Node:
    """A text, a list or a mapping. What it does not hold is found as the node itself."""

    document: "Document"
    line: int
    column: int
    value: "str | list[Node] | dict[str, Node]"
    style: str = ""  # of a text: "" if bare, else its quote, "|" or ">"
    keys: "dict[str, Node]" = field(default_factory=dict)
    size: tuple[int, int, int] = (1, 0, 0)  # values, characters and depth

    def __getitem__(self, key: str | int) -> "Node":
        if isinstance(self.value, dict):
            return self.value.get(str(key), self)
        return self.value[key] if isinstance(self.value, list) and isinstance(key, int) else self

    @property
    def where(self) -> str:
        """`file:line`. The text of a block begins below its `|`."""
        return f"{self.document.file}:{self.line + (self.style in ('|', '>'))}"

    def read(self, kind: Any = Any) -> Any:
        """As much of it as fits `kind`. What does not is reported, and left out or `None`."""
        return convert(self, kind)

    def error(self, message: str) -> None:
        self.document.report(self.line, self.column, "error", message)

    def warning(self, message: str) -> None:
        self.document.report(self.line, self.column, "warning", message)


class Document:
    """One YAML document. If it cannot be parsed at all, that is a `FileError` at once."""

    def __init__(self, text: str, file: str) -> None:
        self.file, self.text = file, text
        self.diagnostics: list[Diagnostic] = []
        self._anchors: dict[str, Node] = {}
        self._values = self._characters = 0
        try:
            self.root = self._parse(yaml.parse(text, _Parser))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            at = max(text.find(chr(cast(int, error.character))), 0)
            line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
            raise self._fatal(line, column, "YAML cannot hold this control character.") from None

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Document":
        return cls(read_text(path), place(path))

    def read(self, kind: type[T]) -> T:
        value: T = self.root.read(kind)
        self.raise_errors()
        return value

    @property
    def errors(self) -> list[Diagnostic]:
        errors = dict.fromkeys(found for found in self.diagnostics if found.severity == "error")
        return sorted(errors, key=lambda found: (found.line, found.column))

    def raise_errors(self) -> None:
        if self.errors:
            raise FileError(self.errors)

    def report(
        self, line: int, column: int, severity: Literal["error", "warning"], message: str
    ) -> None:
        self.diagnostics.append(Diagnostic(self.file, line, column, severity, message))
        if len(self.diagnostics) >= MAX_DIAGNOSTICS and severity == "error":
            raise self._fatal(line, column, "There are too many errors to go on. Fix these first.")

    def _fatal(self, line: int, column: int, message: str) -> FileError:
        return FileError([*self.diagnostics, Diagnostic(self.file, line, column, "error", message)])

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> FileError:
        unclosed = "end of stream" in str(error.problem) or "expected ':'" in str(error.problem)
        mark = (unclosed and error.context_mark) or error.problem_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        if "nesting depth" in str(error.problem):  # libyaml's own limit, met while looking ahead
            return self._fatal(line + 1, column + 1, _TOO_DEEP)
        hint = "Put text that holds ': ' or starts with a symbol in quotes, or under a '|'."
        near = self.text.split("\n")[max(line - 1, 0) : line + 1]
        if any("\t" in text[: column + 1] for text in near[-1:]):
            hint = "Indent with spaces, not tabs."
        elif any("\xa0" in text for text in near):
            hint = "There is a no-break space on this line or the one above. Use a plain one."
        elif self.text.startswith("```"):
            hint = "Remove the ``` lines around it."
        problem = " ".join(filter(None, [error.problem, error.context]))
        return self._fatal(line + 1, column + 1, f"This is not valid YAML: {problem}. {hint}")

    def _parse(self, events: Iterator[Any]) -> Node:
        root = None
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, events, 1)
                if node.value == "":
                    continue
                if root:
                    raise self._fatal(node.line, 1, "A file holds one YAML document, not several.")
                root = node
        return root or Node(self, 1, 1, {})

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        node = Node(self, event.start_mark.line + 1, event.start_mark.column + 1, "")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"There is no anchor '&{event.anchor}' above. If this is text, quote it."
                raise self._fatal(node.line, node.column, problem)
            self._count(node, self._anchors[event.anchor].size, depth)
            return self._anchors[event.anchor]
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            node.error(f"The tag '{event.tag}' is not supported. If this is text, quote it.")
        values, characters, height = self._values, self._characters, 0
        self._count(node, (1, len(getattr(event, "value", "")), 0), depth)
        if isinstance(event, yaml.ScalarEvent):
            node.value, node.style = event.value, event.style or ("'" if event.tag else "")
        else:
            children = []
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                children.append(self._node(inner, events, depth + 1))
            height = 1 + max([child.size[2] for child in children], default=0)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node.value = children if is_list else _mapping(node, children)
        node.size = self._values - values, self._characters - characters, height
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, node: Node, size: tuple[int, int, int], depth: int) -> None:
        self._values += size[0]
        self._characters += size[1]
        if depth + size[2] > MAX_DEPTH:
            raise self._fatal(node.line, node.column, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS // 2**20} MiB"
            problem = f"The file is over the limit of {limits}, with its aliases expanded."
            raise self._fatal(node.line, node.column, problem)


def _mapping(node: Node, children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: list[Node] = []
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            key.error("A key must be text. If this is text that starts with '{', quote it.")
        elif key.value == "<<" and not key.style:
            merged += value.value if isinstance(value.value, list) else [value]
        elif first := node.keys.get(key.value):
            key.error(f"'{key.value}' is given twice. It is also on line {first.line}.")
        else:
            node.keys[key.value], own[key.value] = key, value
    for other in merged:
        if not isinstance(other.value, dict):
            other.error("'<<' takes a mapping, or a list of them.")
            continue
        for name, value in other.value.items():
            node.keys.setdefault(name, other.keys[name])
            own.setdefault(name, value)
    return own
