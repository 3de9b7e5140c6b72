"""Nests the lines of a script by their indentation."""

import re

from msgspec import Struct

from cuecard.script.source import Source

MAX_NESTING = 50
STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'

_CONTENT = re.compile(r"^((?:[^\S\n]|[\ufeff\u200b\u2060])*+)[^\s#].*+", re.MULTILINE)
_ANY_LINE = re.compile(r"^([^\S\n]*+)(\S).*+", re.MULTILINE)
_TEMPLATE = re.compile(r"(?:\w++\s*+:\s*+(?:->\s*+)?)?\|")
_COMPLETE = re.compile(rf'(?:[^"#(\[{{\\]++|{STRING})*+(?:#.*+)?')
_MARK = re.compile(r'\\.|\\$|["#()\[\]{}]')


class Line(Struct):
    """From `start` to `end`: one line, with those that continue it or its template."""

    start: int
    end: int
    indent: int
    children: list["Line"] = []


def width(indentation: str) -> int:
    return len(indentation) + 2 * indentation.count("\t")  # a tab is three spaces to Salesforce


def nest_lines(source: Source) -> Line:
    """The line that stands for the whole file."""
    text = source.text
    root = Line(0, 0, -1)
    parents = [root]  # the last line of each open level
    spans, misaligned, pasted = [], [], []
    position = 0
    while found := _CONTENT.search(text, position):
        line = Line(found.end(1), found.end(), width(found[1]))
        if found[1].strip(" \t"):
            pasted.append(line.start)
        if _TEMPLATE.match(text, line.start, line.end):
            _take_template(text, line)
        elif not _COMPLETE.fullmatch(text, line.start, line.end):
            _take_continuation(text, line)
        position = line.end
        spans.append((line.start, line.end))

        level = line.indent
        if level <= parents[-1].indent:
            while len(parents) > 2 and parents[-1].indent > line.indent:
                parents.pop()
            level = parents.pop().indent
            if level != line.indent:
                misaligned.append(line.start)
                line.indent = level
        if len(parents) > MAX_NESTING:
            source.syntax_error(line.start, f"Blocks nest more than {MAX_NESTING} deep.")
            continue
        parents[-1].children.append(line)
        parents.append(line)
    source.read_ignore_comments(spans)
    source.read_placement_comment()
    for at in pasted[:1]:
        message = (
            "Salesforce rejects an indent with a no-break or invisible space, as text from a web "
            f"page may have. Retype it with plain spaces. Lines that have one: {len(pasted)}."
        )
        source.rejected(at, "indentation", message)
    for at in misaligned:
        message = "This line does not line up with any block above. Indent it as its own."
        source.warning(at, "indentation", message)
    return root


def _take_template(text: str, line: Line) -> None:
    for found in _ANY_LINE.finditer(text, line.end):
        if width(found[1]) > line.indent:
            line.end = found.end()
        elif found[2] != "#":
            return


def _take_continuation(text: str, line: Line) -> None:
    """Takes in the deeper lines that an open bracket, an open quote or a backslash asks for."""
    start, brackets, quoted = line.start, 0, False
    while True:
        backslash = False
        for mark in _MARK.findall(text, start, line.end):
            if mark == '"':
                quoted = not quoted
            elif quoted:
                continue
            elif mark == "#":
                break
            elif mark == "\\":
                backslash = True
            else:
                brackets += (mark in "([{") - (mark in ")]}")
        following = _ANY_LINE.search(text, line.end)
        if not following or not (quoted or backslash or brackets > 0):
            return
        if not (backslash or width(following[1]) > line.indent or following[2] in ")]}#"):
            return
        start, line.end = following.span()
