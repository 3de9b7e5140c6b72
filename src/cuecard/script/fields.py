"""Reads `key: value` lines, and the plain values that they hold."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from cuecard.script.expressions import Tokens, unquote
from cuecard.script.indentation import STRING, Line
from cuecard.script.keys import Keys, Shape
from cuecard.script.source import Source, quote
from cuecard.script.templates import read_quoted, read_template
from cuecard.script.tree import Constant, Reference, Text

_KEY = re.compile(rf"(\w++|{STRING})(?:[^\S\n]++(\w++|{STRING}))?[^\S\n]*+(:?)")
_STATEMENT = re.compile(r"(?:set|run|transition to|available when|if) ++@|with ++\w++ *+=")
_WANTED = {
    "text": "text in double quotes, or after a '|'",
    "quoted": "text in double quotes",
    "optional text": "text in double quotes, or None",
    "flag": "True or False",
    "number": "a number",
}
_VALUES = {
    kind: re.compile(rf"\s*+(?:{pattern})\s*+(?:#.*+)?")
    for kind, pattern in {
        "text": rf"{STRING}|\|[\s\S]*+",
        "quoted": STRING,
        "optional text": rf"{STRING}|\|[\s\S]*+|None",
        "flag": "True|False",
        "number": r"-?[0-9.]++",
    }.items()
}
_EMPTY = re.compile(r"\s*+empty\s*+")
_BAD_ESCAPE = re.compile(r"""(?:[^\\]++|\\["'\\nrt0])*+(?=\\)""")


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

    @property
    def end(self) -> int:
        """With all that is under it."""
        line = self.line
        while line.children:
            line = line.children[-1]
        return line.end

    @property
    def is_empty(self) -> bool:
        """It is a block with only the word `empty`."""
        return bool(_EMPTY.fullmatch(self.source.text, self.value_at, self.end))

    @property
    def written(self) -> str:
        """The value as it stands, for a key that is only checked."""
        found = _VALUES["quoted"].match(self.source.text, self.value_at, self.end)
        return unquote(Tokens(self.source.text, self.value_at, self.end).token) if found else ""

    def tokens(self) -> Tokens:
        return Tokens(self.source.text, self.value_at, self.line.end)

    def entries(self, last_wins: bool = False) -> list["Field"]:
        """The lines of a block whose keys are the author's own names."""
        with self.source:
            if (tokens := self.tokens()).kind != "end" and not self.is_empty:
                raise tokens.expected(f"an indented block under '{self.key}:'")
        if self.is_empty:
            return []
        return read_fields(self.source, self.line.children, last_wins=last_wins)

    def block(self, keys: Keys) -> dict[str, "Field"]:
        fields = pick(keys, self.entries())
        for key in [key for key in keys.needs if key not in fields]:
            self.source.missing(self.at, f"Salesforce needs a '{key}' here. Add one.")
        return fields

    def fields(self) -> Iterator["Field"]:
        """The well-formed lines under it, with nothing reported about the others."""
        for line in self.line.children:
            found = _KEY.match(self.source.text, line.start, line.end)
            if found and found[3] and not found[2]:
                yield Field(self.source, line, found[1], "", found.end())

    def check(self, shape: Shape) -> None:
        """Reports what Salesforce would reject in a value that is not read here."""
        source, at = self.source, self.tokens().at
        if isinstance(shape, Mapping):
            if self.is_empty:
                return
            if self.tokens().kind != "end":
                source.rejected(at, "invalid-value", f"'{self.key}' takes an indented block.")
            fields = {field.at: field for field in self.fields()}
            for line in self.line.children:
                if not (field := fields.get(line.start)):
                    source.rejected(line.start, "syntax", "Salesforce expects 'key: value' here.")
                elif inner := shape.get(field.key, shape.get("*")):
                    field.check(inner)
                else:
                    message = f"Salesforce has no {quote(field.key)} in '{self.key}'."
                    hint = source.suggest(field.key, shape)
                    source.rejected(line.start, "unknown-key", message + hint)
        elif isinstance(shape, tuple):
            if self.written not in shape:
                wanted = ", ".join([f'"{choice}"' for choice in shape])
                source.rejected(at, "invalid-value", f"'{self.key}' takes one of {wanted}.")
        elif shape != "any" and not _VALUES[shape].fullmatch(source.text, self.value_at, self.end):
            source.rejected(at, "invalid-value", f"'{self.key}' takes {_WANTED[shape]}.")

    def text(self) -> Text:
        with self.source:
            tokens = self.tokens()
            if tokens.token == "->" or tokens.kind == "end":
                if tokens.take("->"):
                    message = f"Salesforce rejects '->' after this '{self.key}'. Write '|'."
                    self.source.rejected(self.value_at + 1, "unsupported", message)
                elif not self.line.children:
                    message = f"'{self.key}' has no value, which Salesforce rejects. Give it text."
                    self.source.rejected(self.at, "invalid-value", message)
                tokens.finish()
                return self._text_below()
            if tokens.token.startswith("|"):
                return read_template(self.source, self.line, tokens.at)
            if tokens.kind != "string":
                raise tokens.expected("text in double quotes, or after a '|'")
            text = read_quoted(self.source, tokens.token, tokens.at)
            if bad := _BAD_ESCAPE.match(tokens.token):
                message = "Salesforce rejects this escape. For a backslash, write two."
                self.source.rejected(tokens.at + bad.end(), "unsupported", message)
            tokens.advance()
            finish(self.source, self.line, tokens)
            return text
        return Text((), self.at)

    def _text_below(self) -> Text:
        texts = [Field(self.source, c, self.key, "", c.start).text() for c in self.line.children]
        parts = tuple([part for text in texts for part in ("\n", *text.parts)][1:])
        rows = tuple([row for text in texts for row in text.rows])
        return Text(parts, self.at, self.end, rows, any(text.quoted for text in texts))

    def string(self) -> str:
        """Text that is the same for every call, so that a placeholder stands for its name."""
        pieces = []
        for part in self.text().parts:
            if isinstance(part, str):
                pieces.append(part)
                continue
            value = part.value
            pieces.append(value.name if isinstance(value, Reference) else "...")
            if not (isinstance(value, Reference) and value.namespace == "actions"):
                message = f"No value is filled into '{self.key}'. Put it in the instructions."
                self.source.warning(part.at, "literal-text", message)
        return "".join(pieces)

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
        tokens = self.tokens()
        if (quoted := tokens.token.lower()) in ('"true"', '"false"'):  # Salesforce reads these
            self.source.warning(tokens.at, "syntax", "Write True or False without quotes.")
            return quoted == '"true"'
        return bool(self.constant((bool,), "True or False"))


def pick(keys: Keys, fields: Iterable[Field]) -> dict[str, Field]:
    """The fields that belong in a block, by key."""
    return {field.key: field for field in fields if is_known(keys, field)}


def is_known(keys: Keys, field: Field) -> bool:
    source, key = field.source, field.key
    if key in keys.read:
        return True
    if key in keys.ignored:
        source.warning(field.at, "needs-org", f"'{key}' needs Salesforce, and is ignored.")
        source.skipped[field.at] = source.text[field.at : field.end]
    if key in keys.shapes:
        field.check(keys.shapes[key])
        return True
    hint = source.suggest(key, {*keys.read, *keys.shapes})
    if keys.strict or hint:
        hint = hint or f" Expected one of: {', '.join(sorted(keys.read))}."
        source.error(field.at, "unknown-key", f"{quote(key)} does not belong here.{hint}")
    else:
        source.rejected(field.at, "unknown-key", f"{quote(key)} is not known here, and is ignored.")
    return False


def read_fields(
    source: Source, lines: list[Line], named: Collection[str] = (), last_wins: bool = False
) -> list[Field]:
    """Each key once. Only those in `named` take a name, as in `topic billing:`.

    Of repeated values Salesforce keeps the first, but of repeated blocks the last.
    """
    fields: dict[tuple[str, str], Field] = {}
    for line in lines:
        if _STATEMENT.match(source.text, line.start, line.end):
            message = "A statement does nothing here. Move it under 'reasoning.instructions'."
            source.warning(line.start, "no-effect", message)
            continue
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
        field = Field(source, line, key, name, found.end())
        first = fields.get((key, name))
        replaces = not first or last_wins or field.tokens().kind == "end"
        if first:
            wins = "this one" if replaces else "that one"
            message = f"{repeated(source, name or key, first.at)} Only {wins} counts."
            source.warning(line.start, "duplicate", message)
        if replaces:
            fields[key, name] = field
    return list(fields.values())


def repeated(source: Source, name: str, first: int) -> str:
    return f"{quote(name)} is already on line {source.line(first)}."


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
