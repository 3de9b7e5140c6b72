"""The headings of a long section, and how much text stands under each."""

import re

from msgspec import Struct

from cuecard.core.prompts import Section, estimate_tokens

LONG = 200  # tokens; a shorter section is taken in at a glance
_FENCE = re.compile(r"`{3,}(?=[^`]*$)|~{3,}")
_MARKDOWN = re.compile(r"(#{1,6})[ \t]+\S")
_OPENING_TAG = re.compile(r"<([^\W\d][\w-]*)(?: [^<>]*)?(?<!/)>")
_BOLD = re.compile(r"\*\*[^*]+\*\*:?")
_LOWEST = 7  # the rank of a line in capitals or in bold


class Heading(Struct, frozen=True):
    text: str
    source: str
    depth: int  # how many headings it stands under
    tokens: int  # with those of the headings under it


def headings(section: Section) -> list[Heading]:
    """Markdown headings, XML tags on lines of their own, and lines in capitals or in bold."""
    if section.tokens < LONG:
        return []
    lines = section.text.split("\n")
    closed = {line.strip() for line in lines if line.lstrip().startswith("</")}
    found: dict[int, tuple[int, int]] = {}  # by the row where it begins: depth, and where it ends
    above: list[tuple[int, int | str]] = []  # each open heading's row, and its rank or closing tag
    fence = ""

    def close(row: int) -> None:
        start = above.pop()[0]
        found[start] = len(above), row

    for row, line in enumerate(map(str.strip, lines)):
        if fence:
            fence = "" if line.startswith(fence) and not line.strip(fence[0]) else fence
        elif opened := _FENCE.match(line):
            fence = opened[0]
        elif line in closed and any(line == end for _, end in above[-20:]):
            while above[-1][1] != line:
                close(row)
            close(row + 1)
        elif (tag := _OPENING_TAG.fullmatch(line)) and f"</{tag[1]}>" in closed:
            above.append((row, f"</{tag[1]}>"))
        elif rank := _rank(line):
            while above and isinstance(last := above[-1][1], int) and last >= rank:
                close(row)
            above.append((row, rank))
    while above:
        close(len(lines))
    return [
        Heading(
            lines[start].strip(),
            str(section.source_at(start)),
            depth,
            estimate_tokens("\n".join(lines[start:end])),
        )
        for start, (depth, end) in sorted(found.items())
        if depth < 4
    ]


def _rank(line: str) -> int:
    if marks := _MARKDOWN.match(line):
        return len(marks[1])
    capitals = line.isupper() and line[0].isalpha() and line[-1] not in ".!,"
    return _LOWEST if 3 < len(line) <= 80 and (capitals or _BOLD.fullmatch(line)) else 0
