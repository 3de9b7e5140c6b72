"""Reads text with `{!...}` placeholders, after a `|` or in quotes."""

import re
from bisect import bisect_left

from cuecard.script.expressions import ESCAPE, Tokens, unquote
from cuecard.script.indentation import Line, width
from cuecard.script.source import Mistake, Source
from cuecard.script.tree import Placeholder, Text

_ROW = re.compile(r"([^\S\n]*+)(.*+)\n?")
_INDENTS = re.compile(r"\n([^\S\n]*+)\S")

Parts = list[str | Placeholder]


def read_template(source: Source, line: Line, pipe: int) -> Text:
    """What follows the `|` at `pipe`, without the margin that its lines share."""
    text = source.text
    margins = [w for w in map(width, _INDENTS.findall(text, pipe, line.end)) if w > line.indent]
    parts: Parts = []
    rows = [pipe]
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
            rows.append(position)
        else:
            rows = [position]
        if position > pipe + 1 and row[2]:
            parts.append(" " * (width(row[1]) - margin))
        position = row.end()
        if row[2]:
            with source:
                position = _read_row(text, row.start(2), line.end, parts) + 1
    return Text(_joined(parts), pipe, line.end, tuple(rows))


def read_quoted(source: Source, literal: str, at: int) -> Text:
    text, end = unquote(literal), at + len(literal)
    escapes = [found.start() - n for n, found in enumerate(ESCAPE.finditer(literal[1:-1]))]

    def place(index: int) -> int:
        return at + 1 + index + bisect_left(escapes, index)

    rows = (at, *[place(found.end()) for found in re.finditer("\n", text)])
    parts: Parts = []
    position = 0
    try:
        while (opening := text.find("{!", position)) >= 0:
            parts.append(text[position:opening])
            tokens = Tokens(text, opening + 2, len(text), place)
            position = _read_placeholder(tokens, text, opening, place(opening), parts)
    except Mistake as mistake:
        # Salesforce reads no placeholder in quotes, so there this file is valid.
        message = f"This text is sent as it is written. {mistake.message}"
        source.warning(mistake.at, "literal-text", message)
        parts, position = [], 0
    return Text(_joined([*parts, text[position:]]), at, end, rows, quoted=True)


def _read_row(text: str, position: int, limit: int, parts: Parts) -> int:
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
            position = _read_placeholder(tokens, text, opening, opening, parts)
        except Mistake as mistake:
            if mistake.at < end:
                raise
            raise Mistake(opening, "This placeholder is not closed. End it with '}'.") from None


def _read_placeholder(tokens: Tokens, text: str, opening: int, at: int, parts: Parts) -> int:
    value = tokens.expression()
    if tokens.token != "}":
        raise tokens.expected("'}' to close the placeholder")
    parts.append(Placeholder(value, " ".join(text[opening : tokens.next].split()), at))
    return tokens.next


def _joined(parts: Parts) -> tuple[str | Placeholder, ...]:
    joined: Parts = []
    run: list[str] = []
    for part in parts:
        if isinstance(part, str):
            run.append(part)
        else:
            joined += ["".join(run), part]
            run = []
    return tuple([part for part in [*joined, "".join(run)] if part != ""])
