"""Cuts a rendered section into the smallest pieces that can move and keep their meaning."""

import os
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Literal, NamedTuple
from zlib import crc32

from msgspec import Struct

from cuecard.core.prompts import Section

_SALT = os.urandom(16)  # a stored hash of one-off text must not let anyone guess that text
_MARKUP = re.compile(
    r"(?P<heading>#{1,6})\s|(?P<item>[-*+•|>]|\d+[.)])|<(?P<tag>[\w-]+)(?:\s[^<>]*)?(?<!/)>$"
    r"|</(?P<close>[\w-]+)>$|(?P<fence>`{3,}(?=[^`]*$)|~{3,})"
)
_MAX_DEPTH = 12


class Block(Struct, gc=False):
    """A line, a fenced block, or the lines that one inserted value spans."""

    gap: str  # the line breaks before it
    text: str
    under: tuple[str, ...]  # its headings, tags and lead-ins, outermost first
    key: int  # a hash of `text` and `under`, so a changed heading takes its lines along
    one_off: bool = False


class _Scope(NamedTuple):
    kind: Literal["heading", "tag", "list", "indent"]
    line: str
    level: int = 0  # of a heading, or the indentation of a lead-in
    tag: str = ""


class _Outline:
    """What the next line stands under: headings and tags, then lead-ins and indentation."""

    def __init__(self, heading: str) -> None:
        self._open: list[_Scope] = []
        self._placed: tuple[tuple[str, ...], int] = (), 0
        self._line = ""  # the one before, unless that was a heading or a tag
        self._indent = 0
        self._kind: str | None = None
        if heading:
            self.place(heading)

    def place(self, text: str) -> tuple[tuple[str, ...], int]:
        """What this block stands under, with a hash of that. Blocks are given in order."""
        line = text.lstrip()
        indent = len(text) - len(line)
        markup = None if line[:1].isalpha() else _MARKUP.match(line)
        kind = markup.lastgroup if markup else None
        if self._line and kind == self._kind and indent == self._indent:  # a sibling: most are
            self._line = line
            return self._placed
        depth = len(markup["heading"] or "") if markup else 0
        listed = kind in ("item", "fence")
        while self._open and _ends(self._open[-1], depth, indent, listed):
            self._open.pop()
        if self._line and not depth:
            if indent > self._indent:
                self._push(_Scope("indent", self._line, self._indent))
            elif listed and (indent, self._kind) == (self._indent, None) and self._line[-1] == ":":
                self._push(_Scope("list", self._line, indent))
        under = tuple([scope.line.partition("\n")[0] for scope in self._open])
        self._placed = under, crc32("\n".join(under).encode())
        self._line, self._indent, self._kind = line if listed or not kind else "", indent, kind
        if depth:
            self._push(_Scope("heading", line, depth))
        elif markup and kind == "tag":
            self._push(_Scope("tag", line, tag=markup["tag"]))
        elif markup and markup["close"] in (tags := [scope.tag for scope in self._open]):
            del self._open[tags.index(markup["close"]) :]
        return self._placed

    def _push(self, scope: _Scope) -> None:
        if len(self._open) < _MAX_DEPTH:
            self._open.append(scope)


def _ends(scope: _Scope, depth: int, indent: int, listed: bool) -> bool:
    """Whether a line ends `scope`. `depth` is its level if it is a heading."""
    if scope.kind == "tag":
        return False
    if scope.kind == "heading":
        return 0 < depth <= scope.level
    if depth or indent < scope.level:
        return True
    return indent == scope.level and not (scope.kind == "list" and listed)


def _pieces(section: Section) -> Iterator[tuple[str, str]]:
    """Each block's text, with the gap before it."""
    lines = section.text.split("\n")
    spans = sorted(section.values, reverse=True)
    plain = not (spans or "```" in section.text or "~~~" in section.text)
    gap, fence, end = "\n\n", "", -1
    held: list[str] = []
    for line in lines:
        if not held and (not line or line.isspace()):
            end += len(line) + 1
            gap = "\n\n"
            continue
        if not plain:
            end += len(line) + 1
            held.append(line)
            while spans and spans[-1][1] <= end + 1:
                spans.pop()
            if fence:
                fence = (
                    "" if line.strip().startswith(fence) and len(set(line.strip())) == 1 else fence
                )
            elif markup := _MARKUP.match(line.lstrip()):
                fence = markup["fence"] or ""
            if fence or (spans and spans[-1][0] <= end):
                continue
            line, held = "\n".join(held), []
        yield gap, line
        gap = "\n"
    if held:
        yield gap, "\n".join(held)


def split(section: Section, heading: str = "") -> list[Block]:
    """The blocks of a section, which stands under `heading` if one is given."""
    known: tuple[str, list[Block]] | None = section.__dict__.get("blocks")
    if known and known[0] == heading:
        return known[1]
    outline, blocks = _Outline(heading), []
    pieces = [("\n\n", section.text)] if section.name == "suffix" else _pieces(section)
    for gap, text in pieces:
        under, seed = outline.place(text)
        blocks.append(Block(gap, text, under, crc32(text.encode(), seed)))
    if section.stored is not None:
        public = {line.strip() for line in section.stored.split("\n")} | {heading}
        for block in blocks:
            lines = [*block.under, *block.text.split("\n")]
            if any(line.strip() not in public for line in lines):
                salted = blake2b("\n".join(lines).encode(), key=_SALT, digest_size=4)
                block.key, block.one_off = int.from_bytes(salted.digest()), True
    section.__dict__["blocks"] = heading, blocks
    return blocks


def split_all(sections: tuple[Section, ...]) -> list[Block]:
    """The blocks of a prompt. A section that is only a heading heads the next one."""
    blocks: list[Block] = []
    heading = ""
    for section in sections:
        own = split(section, heading)
        blocks += own
        alone = len(own) == 1 and section.stored is None
        heading = own[0].text if alone and own[0].text.startswith("#") else ""
    return blocks
