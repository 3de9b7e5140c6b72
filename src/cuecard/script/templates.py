"""Reads text with `{!...}` placeholders, after a `|` or in quotes."""

import re

from cuecard.script.expressions import Tokens, unquote
from cuecard.script.indentation import Line, width
from cuecard.script.source import Mistake, Source
from cuecard.script.tree import Expression, Text

_ROW = re.compile(r"([^\S\n]*+)(.*+)\n?")
_INDENTS = re.compile(r"\n([^\S\n]*+)\S")


def read_template(source: Source, line: Line, pipe: int) -> Text:
    """What follows the `|` at `pipe`, without the margin that its lines share."""
    text = source.text
    margins = [w for w in map(width, _INDENTS.findall(text, pipe, line.end)) if w > line.indent]
    parts: list[str | Expression] = []
    position = pipe + 1
    while position < line.end and (row := _ROW.match(text, position, line.end)):
        if position == pipe + 1:
            if row[2]:
                margins.append(line.indent + row.start(2) - line.start)
            margin = min(margins, default=0)
        elif row[2] and width(row[1]) <= line.indent:  # a comment
            position = row.end()
            continue
        elif parts:
            parts.append("\n")
        if position > pipe + 1 and row[2]:
            parts.append(" " * (width(row[1]) - margin))
        position = row.end()
        if row[2]:
            with source:
                position = _read_row(text, row.start(2), line.end, parts) + 1
    return Text(_joined(parts), pipe)


def read_quoted(source: Source, literal: str, at: int) -> Text:
    text = unquote(literal)
    parts: list[str | Expression] = []
    position = 0
    try:
        while (opening := text.find("{!", position)) >= 0:
            parts.append(text[position:opening])
            position = _read_placeholder(Tokens(text, opening + 2, len(text), at + 1), parts)
    except Mistake as mistake:
        # Salesforce reads no placeholder in quotes, so there this file is valid.
        source.warning(mistake.at, f"This text is sent as it is written. {mistake.message}")
        return Text((text,), at)
    return Text(_joined([*parts, text[position:]]), at)


def _read_row(text: str, position: int, limit: int, parts: list[str | Expression]) -> int:
    """Gives the end of the row, which a placeholder may have carried onto a later line."""
    end = -1
    while True:
        if end < position and (end := text.find("\n", position, limit)) < 0:
            end = limit
        if (opening := text.find("{!", position, end)) < 0:
            parts.append(text[position:end].rstrip())
            return end
        parts.append(text[position:opening])
        tokens = Tokens(text, opening + 2, limit)
        try:
            position = _read_placeholder(tokens, parts)
        except Mistake as mistake:
            if mistake.at < end:
                raise
            raise Mistake(opening, "This placeholder is not closed. End it with '}'.") from None


def _read_placeholder(tokens: Tokens, parts: list[str | Expression]) -> int:
    parts.append(tokens.expression())
    if tokens.token != "}":
        raise tokens.expected("'}' to close the placeholder")
    return tokens.next


def _joined(parts: list[str | Expression]) -> tuple[str | Expression, ...]:
    joined: list[str | Expression] = []
    run: list[str] = []
    for part in parts:
        if isinstance(part, str):
            run.append(part)
        else:
            joined += ["".join(run), part]
            run = []
    return tuple([part for part in [*joined, "".join(run)] if part != ""])
