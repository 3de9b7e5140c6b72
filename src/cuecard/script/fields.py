"""Reads `key: value` lines, and the plain values that they hold."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct

from cuecard.script.expressions import Tokens, unquote
from cuecard.script.indentation import STRING, Line
from cuecard.script.source import Source, quote
from cuecard.script.templates import read_quoted, read_template
from cuecard.script.tree import Constant, Reference, Text

_KEY = re.compile(rf"(\w++|{STRING})(?:[^\S\n]++(\w++|{STRING}))?[^\S\n]*+(:?)")


class Field(Struct, frozen=True):
    """`key name: value`, where the value starts at `value_at`."""

    source: Source
    line: Line
    key: str
    name: str
    value_at: int

    @property
    def at(self) -> int:
        return self.line.start

    def tokens(self) -> Tokens:
        return Tokens(self.source.text, self.value_at, self.line.end)

    def entries(self) -> Iterator["Field"]:
        """The lines of a block whose keys are the author's own names."""
        with self.source:
            if (tokens := self.tokens()).kind != "end":
                raise tokens.expected(f"an indented block under '{self.key}:'")
        return read_fields(self.source, self.line.children)

    def block(self, keys: "Keys") -> dict[str, "Field"]:
        return keys.pick(self.entries())

    def text(self) -> Text:
        with self.source:
            tokens = self.tokens()
            if tokens.token == "->" or tokens.kind == "end":
                tokens.take("->")
                tokens.finish()
                return self._text_below()
            if tokens.token.startswith("|"):
                return read_template(self.source, self.line, tokens.at)
            if tokens.kind != "string":
                raise tokens.expected("text in double quotes, or after a '|'")
            text = read_quoted(self.source, tokens.token, tokens.at)
            tokens.advance()
            finish(self.source, self.line, tokens)
            return text
        return Text((), self.at)

    def _text_below(self) -> Text:
        texts = [Field(self.source, c, self.key, "", c.start).text() for c in self.line.children]
        return Text(tuple([part for text in texts for part in ("\n", *text.parts)][1:]), self.at)

    def string(self) -> str:
        """Text that is the same for every call, so that a placeholder stands for its name."""
        parts = self.text().parts
        if len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        if any(not isinstance(p, str) and getattr(p, "namespace", "") != "actions" for p in parts):
            self.source.warning(
                self.at, f"No value is filled into '{self.key}'. Put it in the instructions."
            )
        names = [part.name if isinstance(part, Reference) else part for part in parts]
        return "".join([name if isinstance(name, str) else "..." for name in names])

    def constant(self, kinds: tuple[type, ...], what: str) -> Any:
        with self.source:
            tokens = self.tokens()
            wrong = tokens.expected(what)
            value = tokens.expression()
            if not isinstance(value, Constant) or type(value.value) not in kinds:
                raise wrong
            finish(self.source, self.line, tokens)
            return value.value
        return None

    def flag(self) -> bool:
        return bool(self.constant((bool,), "True or False"))


class Keys:
    """The keys of one kind of block: those that Cuecard reads, and those of Salesforce alone.

    A `quiet` key only matters to deployment or display; an `ignored` one would change behaviour.
    """

    def __init__(self, read: str, quiet: str = "", ignored: str = "", strict: bool = True) -> None:
        self._read, self._quiet = set(read.split()), set(quiet.split())
        self._ignored = set(ignored.split())
        self._strict = strict

    def pick(self, fields: Iterator[Field]) -> dict[str, Field]:
        return {field.key: field for field in fields if self.reads(field)}

    def reads(self, field: Field) -> bool:
        source, key = field.source, field.key
        if key in self._read:
            return True
        if key in self._ignored:
            source.warning(field.at, f"'{key}' needs Salesforce, and is ignored.")
        elif key not in self._quiet:
            hint = source.suggest(key, self._read | self._quiet | self._ignored)
            if self._strict or hint:
                hint = hint or f" Expected one of: {', '.join(sorted(self._read))}."
                source.error(field.at, f"{quote(key)} does not belong here.{hint}")
            else:
                source.warning(field.at, f"{quote(key)} is not known, and is ignored.")
        return False


def read_fields(source: Source, lines: list[Line], named: Collection[str] = ()) -> Iterator[Field]:
    """Each key once. Only those in `named` take a name, as in `topic billing:`."""
    seen: dict[tuple[str, str], int] = {}
    for line in lines:
        found = _KEY.match(source.text, line.start, line.end)
        if not found:
            written = quote(source.text[line.start : line.end])
            source.syntax_error(line.start, f"Expected 'key: value', but found {written}.")
            continue
        key, name = _plain(found[1]), _plain(found[2] or "")
        if not found[3]:
            source.syntax_error(found.end(), f"Expected ':' after {quote(found[0].rstrip())}.")
        elif name and key not in named:
            hint = source.suggest(key, named) or " Join the words with '_'."
            source.syntax_error(line.start, f"{quote(found[0])} is not a key.{hint}")
        if (first := seen.setdefault((key, name), line.start)) != line.start:
            source.error(line.start, repeated(source, name or key, first))
        else:
            yield Field(source, line, key, name, found.end())


def repeated(source: Source, name: str, first: int) -> str:
    return f"{quote(name)} is already on line {source.line(first)}. Remove or rename one."


def finish(source: Source, line: Line, tokens: Tokens) -> None:
    """Nothing may follow, on this line or under it."""
    tokens.finish()
    if line.children:
        message = f"Nothing can be indented under line {source.line(line.start)}. Move this left."
        source.syntax_error(line.children[0].start, message)


def string_of(fields: dict[str, Field], key: str) -> str:
    return fields[key].string() if key in fields else ""


def flag_of(fields: dict[str, Field], key: str, default: bool = False) -> bool:
    return fields[key].flag() if key in fields else default


def _plain(name: str) -> str:
    return unquote(name) if name.startswith('"') else name
