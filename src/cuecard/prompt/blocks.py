"""Cuts a rendered prompt into the smallest pieces that can move and keep their meaning."""

import os
import re
from collections.abc import Iterator
from hashlib import blake2b
from zlib import crc32

from msgspec import Struct

from cuecard.core.prompts import SEPARATOR, Section
from cuecard.prompt.outline import MARKUP, Outline

_SALT = os.urandom(16)  # a stored hash of a `temp:` value must not let anyone guess it
_FENCE = re.compile(r'`{3,}(?=[^`]*$)|~{3,}|"""$')
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_SENTENCE_ENDS = tuple(".!?。！？।")
_DEPENDENT = ("Otherwise", "Else", "However", "Unless", "Except", "But ", "Then ")
_UNFINISHED = re.compile(  # how the line of a wrapped sentence often ends
    r"(?:[,，、;]|\w (?:an?|the|your|to|of|for|with|from|by|in|at|as|than|and|or|not|is|are))$"
)
_JOINED = 12  # lines of prose or of a tagged block, at most


class Block(Struct, gc=False):
    """A line, or lines that make sense only together."""

    gap: str  # the line breaks and blank lines before it
    text: str
    under: tuple[str, ...]  # its headings, tags and lead-ins, outermost first
    key: int  # a hash of `text` and `under`, so a changed heading takes its lines along
    one_off: bool = False


def split_all(sections: tuple[Section, ...]) -> tuple[list[Block], list[str]]:
    """The blocks of a prompt, and the space before each and after the last."""
    blocks: list[Block] = []
    gaps = [""]
    heading = ""
    for number, section in enumerate(sections):
        own, spaces = _split(section, heading)
        blocks += own
        gaps[-1] += SEPARATOR + spaces[0] if number else spaces[0]
        gaps += spaces[1:]
        alone = len(own) == 1 and section.stored is None  # then it heads the next section
        heading = own[0].text if alone and own[0].text.startswith("#") else ""
    return blocks, gaps


def _split(section: Section, heading: str) -> tuple[list[Block], list[str]]:
    known: tuple[str, list[Block], list[str]] | None = section.__dict__.get("blocks")
    if known and known[0] == heading:
        return known[1:]
    if section.name == "suffix":
        # Eight bits tell a changed suffix from the same one after a restart, and little else.
        key = 1 + crc32(section.text.encode()) % 256
        return [Block(SEPARATOR, section.text, (), key, one_off=True)], ["", ""]
    outline, gaps = Outline(heading), []
    blocks: list[Block] = []
    for gap, text in _pieces(section):
        gaps.append(gap)
        if text:
            under, seed = outline.place(text)
            gap = gap if blocks else SEPARATOR
            blocks.append(Block(gap, text, under, crc32(text.encode(), seed)))
    if section.stored is not None:
        public = {line.strip() for line in f"{heading}\n{section.stored}".split("\n")}
        for block in blocks:
            whole = "\n".join([*block.under, block.text])
            if any(line.strip() not in public for line in whole.split("\n")):
                salted = blake2b(whole.encode(), key=_SALT, digest_size=4)
                block.key, block.one_off = int.from_bytes(salted.digest()), True
    section.__dict__["blocks"] = heading, blocks, gaps
    return blocks, gaps


def _pieces(section: Section) -> Iterator[tuple[str, str]]:
    """Each block's text with the space before it, and last the space at the end with no text."""
    lines = section.text.split("\n")
    spans = sorted(section.values, reverse=True)
    held: list[str] = []
    gap, start, closes_at = "", 0, -1
    for number, line in enumerate(lines):
        text, in_value = line.strip(), False
        if spans:
            while spans and spans[-1][1] <= start:
                spans.pop()
            in_value, start = bool(spans) and spans[-1][0] < start, start + len(line) + 1
        if held and (number <= closes_at or in_value or (text and _continues(held, text))):
            held.append(line)
        else:
            if held:
                yield gap, "\n".join(held)
                gap = "\n"
            held = [line] if text else []
            if not text:
                gap += line + "\n"
        if number > closes_at and text.startswith(("`", "~", '"', "<")) and not in_value:
            closes_at = _end_of_enclosure(lines, number)
    if held:
        yield gap, "\n".join(held)
    yield "" if held else gap[:-1], ""


def _end_of_enclosure(lines: list[str], first: int) -> int:
    """The line that closes a fence, or a short tagged block, which opens at `first`."""
    opening = lines[first].strip()
    if fence := _FENCE.match(opening):
        for number in range(first + 1, len(lines)):
            if (line := lines[number].strip()).startswith(fence[0]) and len(set(line)) == 1:
                return number
        return len(lines)
    if (markup := MARKUP.match(opening)) and markup["tag"]:
        near = [line.strip() for line in lines[first : first + _JOINED]]
        if (closing := f"</{markup['tag']}>") in near:
            return first + near.index(closing)
    return first


def _continues(held: list[str], line: str) -> bool:
    """Whether `line` needs the lines before it, or they need it."""
    last = held[-1].rstrip()
    led = held[0].endswith(":") or last.endswith(":")
    if last.endswith(_SENTENCE_ENDS) and not led:
        return line.startswith(_DEPENDENT) and len(held) < _JOINED
    if line[0] == "|" and last.lstrip().startswith("|"):
        return True
    first = MARKUP.match("\n".join(held[:2]).lstrip())
    if len(held) >= _JOINED or (first and first.lastgroup != "item"):
        return False
    if _UNDERLINE.fullmatch(line):
        return len(held) == 1
    if markup := MARKUP.match(line):
        return last.endswith(":") and markup.lastgroup == "tag"
    if led:
        return True
    if last.rstrip("\"')*_”").endswith((*_SENTENCE_ENDS, "```", ">", "|")) or last == '"""':
        return line.startswith(_DEPENDENT)
    goes_on = line[0].islower() or line[0].isdigit() or line[0] in "$€£\"'("
    return goes_on or bool(_UNFINISHED.search(last[-8:]))
