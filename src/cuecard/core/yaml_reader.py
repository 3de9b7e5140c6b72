"""Strict YAML: every value keeps its place, and is read as the type that is wanted of it.

    document = Document.open(path)
    scenario = document.read(Scenario)                # a msgspec type; raises a FileError
    document.root["turns"][0].where                   # "file:line"
    document.root["turns"][0].error("...")            # raised by document.raise_errors()

Where no type is given, only what JSON would call a number or a boolean is one, so `no`, `007`
and dates stay text.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

import msgspec
import yaml

from cuecard.core.errors import did_you_mean
from cuecard.core.files import Diagnostic, FileError, Location, place, read_text

T = TypeVar("T")
MAX_DEPTH = 64
MAX_DIAGNOSTICS = 200
_TOO_DEEP = f"This is nested over {MAX_DEPTH} deep."
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_OPENING = re.compile(
    r"""(?:[&!]\S*\s+)*(?:[|>].*|["'])?"""
)  # what comes before a text's first letter
_ESCAPE = re.compile(r"\\(?:x..|u.{4}|U.{8}|.|$)")
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LISTS = (list, tuple, set, frozenset, Sequence)
_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


class Limits(NamedTuple):
    """Of a document, once its aliases are expanded."""

    values: int
    characters: int


_USUAL = Limits(500_000, 64 * 2**20)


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
    span: tuple[int, int] = (0, 0)  # of a text, in the document's
    known_lines: tuple[int, ...] = ()  # of a text that was not read as YAML

    def __getitem__(self, key: str | int) -> "Node":
        if isinstance(self.value, dict):
            return self.value.get(str(key), self)
        return self.value[key] if isinstance(self.value, list) and isinstance(key, int) else self

    @property
    def where(self) -> str:
        return str(self.location)

    def get(self, key: str) -> "Node | None":
        """What a mapping holds under `key`, unless that is nothing."""
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return None if found is None or (found.value in _NULLS and not found.style) else found

    @property
    def location(self) -> Location:
        """The text of a block begins below its `|`."""
        return Location(self.document.file, self.line + (self.style in ("|", ">")))

    @property
    def lines(self) -> tuple[int, ...]:
        """For each line of a text, the line of the file on which it begins."""
        if self.known_lines:
            return self.known_lines
        written = self.document.text[slice(*self.span)]
        opening = _OPENING.match(written)
        assert opening and isinstance(self.value, str)
        first, rows = self.line + opening[0].count("\n"), written[opening.end() :].split("\n")
        if self.style == "'":
            rows = [row.replace("''", "'") for row in rows]
        elif self.style == '"':
            rows = [_ESCAPE.sub(_unescaped, row) for row in rows]
        # Folding and indentation change only blanks, so the other characters are counted.
        ends, count, last = list(accumulate(map(_letters, rows))), 0, self.location.line - 1
        lines = []
        for row in self.value.split("\n"):
            found = first + min(bisect_right(ends, count), len(rows) - 1)
            last = found if row.strip() else min(last + 1, found)
            lines.append(last)
            count += _letters(row)
        return tuple(lines)

    def like(self, value: Any) -> "Node":
        """Plain data, and the nodes in it, as if it were written here."""
        if isinstance(value, Node):
            return value
        made = Node(self.document, self.line, self.column, "")
        if isinstance(value, dict):
            made.value = {key: self.like(item) for key, item in value.items() if item is not None}
            made.keys = {key: self.keys.get(key, item) for key, item in made.value.items()}
        elif isinstance(value, list):
            made.value = [self.like(item) for item in value]
        elif isinstance(value, str):
            made.value, made.style = value, "'"
            made.known_lines = (self.line,) * (value.count("\n") + 1)
        else:
            made.value = msgspec.json.encode(value).decode()
        return made

    def read(self, kind: Any = Any) -> Any:
        """As much of it as fits `kind`. What does not is reported, and left out or `None`."""
        return _convert(self, kind)

    def error(self, message: str) -> None:
        self.document.report(self.line, self.column, "error", message)

    def warning(self, message: str) -> None:
        self.document.report(self.line, self.column, "warning", message)


class Document:
    """One YAML document. If it cannot be parsed at all, that is a `FileError` at once."""

    def __init__(self, text: str, file: str, first_line: int = 1, limits: Limits = _USUAL) -> None:
        text = "\n" * (first_line - 1) + text
        self.file, self.text, self._limits = file, text, limits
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
    def open(cls, path: str | os.PathLike[str], limits: Limits = _USUAL) -> "Document":
        return cls(read_text(path), place(path), limits=limits)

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
        span = event.start_mark.index, event.end_mark.index
        values, characters, height = self._values, self._characters, 0
        self._count(node, (1, len(getattr(event, "value", "")), 0), depth)
        if isinstance(event, yaml.ScalarEvent):
            node.value, node.style = event.value, event.style or ("'" if event.tag else "")
            node.span = span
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
        values, characters = self._limits
        if self._values > values or self._characters > characters:
            limits = f"{values:,} values or {characters // 2**20:,} MiB"
            problem = f"The file is over the limit of {limits}, with its aliases expanded."
            raise self._fatal(node.line, node.column, problem)


def _letters(text: str) -> int:
    return len("".join(text.split()))


def _unescaped(escape: re.Match[str]) -> str:
    """A blank for an escape that stands for one, and a letter for any other."""
    name = escape[0][1:]
    is_blank = chr(int(name[1:], 16)).isspace() if name[1:] else name in "ntrvfNLP_ \t"
    return " " if is_blank else "x"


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


def _convert(node: Node, kind: Any) -> Any:
    options = _options(kind)
    if isinstance(node.value, str):
        return _scalar(node, node.value, options)
    for option in options:
        base, inner = _unwrap(option)
        if isinstance(node.value, list) and (base is Any or base in _LISTS):
            items = [_convert(item, inner[0] if inner else Any) for item in node.value]
            return items if base in (Any, Sequence) else base(items)
        if isinstance(node.value, dict) and base in (Any, dict, Mapping):
            return {key: _convert(v, inner[1] if inner else Any) for key, v in node.value.items()}
        if isinstance(node.value, dict) and _is_struct(base):
            return _struct(node, node.value, base)
    found = "a list" if isinstance(node.value, list) else "a mapping"
    hint = " If it is text, quote it." if any(_unwrap(o)[0] is str for o in options) else ""
    node.error(f"Expected {_wanted(options)}, not {found}.{hint}")
    return None


@cache
def _options(kind: Any) -> list[Any]:
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    if get_origin(bare) in (Union, UnionType):
        return [option for member in get_args(bare) for option in _options(member)]
    return [kind]


@cache
def _unwrap(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return get_origin(bare) or bare, get_args(bare)


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _readings(text: str) -> list[Any]:
    """What a bare word can mean, the likeliest first."""
    if text in _NULLS:
        return [None, text] if text else [None]
    if (switch := _SWITCHES.get(text.lower())) is not None:
        return [switch, text] if text.lower() in ("true", "false") else [text, switch]
    if text[0] in "-+.0123456789":
        with suppress(ValueError):
            return [msgspec.json.decode(text, type=int | float), text]
        with suppress(ValueError):
            return [text, float(text)]  # such as .5, where only a number will do
    return [text]


def _scalar(node: Node, text: str, options: list[Any]) -> Any:
    limit = ""
    for reading in [text] if node.style else _readings(text):
        for option in options:
            try:
                return msgspec.convert(reading, option)
            except msgspec.ValidationError as error:
                if type(reading) is _unwrap(option)[0] or " >" in str(error) or " <" in str(error):
                    limit = f" {error}."
    choices = [str(c) for o in options if _unwrap(o)[0] is Literal for c in _unwrap(o)[1]]
    found = repr(text if len(text) <= 60 else text[:60] + "...") if text else "nothing"
    hint = did_you_mean(text[:100], choices)
    if node.style and text and type(_readings(text)[0]) in (bool, int, float):
        hint = " Remove the quotes." * bool({bool, int, float} & {_unwrap(o)[0] for o in options})
    node.error(
        f"{found} does not fit.{limit}"
        if limit
        else f"Expected {_wanted(options)}, not {found}.{hint}"
    )
    return None


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}


def _struct(node: Node, given: dict[str, Node], kind: type[msgspec.Struct]) -> Any:
    fields = _fields(kind)
    values: dict[str, Any] = {}
    for key, child in given.items():
        if not (field := fields.get(key)):
            hint = did_you_mean(key[:100], fields) or f" The keys are: {', '.join(fields)}."
            node.keys[key].error(f"Unknown key '{key[:100]}'.{hint}")
        elif child.value in _NULLS and not (child.style or field.required):
            if field.type is Any:
                values[field.name] = None
        else:
            reported = len(node.document.diagnostics)
            value = _convert(child, field.type)
            if value is not None or len(node.document.diagnostics) == reported:
                values[field.name] = value
    missing = [key for key, field in fields.items() if field.required and field.name not in values]
    for key in missing:
        if key not in given:
            node.error(f"The key '{key}' is missing.")
    try:
        return None if missing else kind(**values)
    except (TypeError, ValueError) as error:  # from its __post_init__
        node.error(str(error))
        return None


def _wanted(options: list[Any]) -> str:
    names: list[str] = []
    for base, inner in map(_unwrap, options):
        if base is Literal:
            names += map(repr, inner)
        elif base in _LISTS:
            names.append("a list")
        elif base in (dict, Mapping) or _is_struct(base):
            names.append("a mapping")
        elif base not in (NoneType, msgspec.UnsetType):
            names.append(_NAMES.get(base) or f"a {base.__name__}")
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last
