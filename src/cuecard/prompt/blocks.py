"""Cuts a rendered section into the smallest pieces that can move and keep their meaning."""

import os
import re
from collections.abc import Iterator
from hashlib import blake2b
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


class _Outline:
    """What the next line stands under: headings and tags, then lead-ins and indentation."""

    def __init__(self, heading: str) -> None:
        self._open: list[tuple[str, int | str, str]] = []  # kind, level or tag name, line
        self._last: tuple[int, str] | None = None  # the line before, and its indentation
        self._lead_in = False  # whether the innermost scope ends at a dedent or a plain line
        self.under: tuple[str, ...] = ()
        self.seed = 0
        if heading:
            self.place(heading)

    def place(self, text: str) -> tuple[tuple[str, ...], int]:
        """The headings of this block with their hash. Blocks are given in order."""
        line = text.lstrip()
        indent = len(text) - len(line)
        markup = _MARKUP.match(line)
        last, self._last = self._last, (indent, line)
        if not (markup or indent or self._lead_in):  # plain prose, by far the most common
            return self.under, self.seed
        kind = markup.lastgroup if markup else None
        listed = kind in ("item", "fence")
        while self._open and self._ends(self._open[-1], indent, listed, markup):
            self._open.pop()
        if last and kind != "heading":
            if indent > last[0]:
                self._push("indent", last[0], last[1])
            elif listed and indent == last[0] and last[1].endswith(":"):
                self._push("list", indent, last[1])
        placed = self._refresh()
        if markup and kind in ("heading", "tag"):
            self._push(kind, markup["tag"] or len(markup["heading"]), line)
            self._last = None
        elif markup and kind == "close":
            names = [level for _, level, _ in self._open]
            if markup["close"] in names:
                del self._open[names.index(markup["close"]) :]
        else:
            return placed
        self._refresh()
        return placed

    @staticmethod
    def _ends(
        scope: tuple[str, int | str, str], indent: int, listed: bool, markup: re.Match[str] | None
    ) -> bool:
        kind, level, _ = scope
        if isinstance(level, str):
            return False
        if markup and markup["heading"]:
            return kind != "heading" or level >= len(markup["heading"])
        if kind == "heading":
            return False
        return indent < level or (indent == level and not (kind == "list" and listed))

    def _push(self, kind: str, level: int | str, text: str) -> None:
        if len(self._open) < _MAX_DEPTH:
            self._open.append((kind, level, text.partition("\n")[0]))

    def _refresh(self) -> tuple[tuple[str, ...], int]:
        under = tuple([line for _, _, line in self._open])
        if under != self.under:
            self.under, self.seed = under, crc32("\n".join(under).encode())
        self._lead_in = bool(self._open) and self._open[-1][0] in ("indent", "list")
        return self.under, self.seed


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
