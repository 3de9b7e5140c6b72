"""Finds the lines of Python source that a section's text was written on.

A string does not know where it was written, so this reads the file. Only what shows a prompt calls
it, and a run never pays for it.
"""

import ast
import os
import re
import warnings
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.files import Location, read_text
from cuecard.core.prompts import Prompt, Section

# Not `tokenize`, which takes f-strings apart in some versions of Python and not in others.
_STRING = re.compile(
    r"#[^\n]*|(?:\b(?P<prefix>[rRfFuU]{1,2}))?(?P<quote>\"\"\"|'''|\"|')"
    r"(?P<body>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)",
    re.DOTALL,
)
_JOINS = re.compile(r"(?:[\s\\+]|#[^\n]*)*+")
_IMPORT = re.compile(r"^(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., ]*)", re.MULTILINE)
_TRIED = 10  # equal lines on each side of where one is expected
_START = 8  # letters before its first `{` by which a line of an f-string is known


def with_lines(prompt: Prompt) -> Prompt:
    return replace(prompt, sections=tuple(map(located, prompt.sections)))


def located(section: Section) -> Section:
    """With the `lines` of the string literals that gave its text, as far as they can be found."""
    at = section.source
    if section.lines or not (isinstance(at, Location) and at.file.endswith(".py")):
        return section
    unfilled = section.with_values({insert.name: insert.name for insert in section.inserts})
    file, source = at.file, _read(at.file)
    texts, found = _find(_parsed(source), unfilled.text, at.line)
    if 2 * sum(map(bool, found)) < sum(map(bool, texts)):  # as after `from prompts import POLICY`
        for other in filter(os.path.isfile, _imported(at.file, source)):
            _, there = _find(_parsed(_read(other)), unfilled.text, 1)
            if sum(map(bool, there)) > sum(map(bool, found)):
                file, found = other, there
    if not (first := next(filter(None, found), 0)):
        return section
    lines, last = [], first
    for text, line in zip(texts, found, strict=True):
        last = line or (at.line if text and file == at.file else last)
        lines.append(last)
    rows, row, end = [], 0, 0
    for insert in unfilled.inserts:
        row, end = row + unfilled.text.count("\n", end, insert.start), insert.start
        rows.append(row)
    values = [section.text[insert.start : insert.end] for insert in section.inserts]
    inserts = [
        replace(insert, source=Location(file, lines[row]))
        for insert, row in zip(section.inserts, rows, strict=True)
    ]
    for row, value in reversed(list(zip(rows, values, strict=True))):
        lines[row:row] = [lines[row]] * value.count("\n")
    return replace(
        section, source=Location(file, first), lines=tuple(lines), inserts=tuple(inserts)
    )


def _plain(line: str) -> str:
    """Without what escaping, `dedent` or `strip` may have changed."""
    return line.replace("{", "").replace("}", "").strip()


class _Literals:
    """Each line of text in the string literals of one file."""

    def __init__(self, source: str) -> None:
        written = [(text, line) for text, line in _lines_of_text(source) if text.strip()]
        self._texts = [_plain(text) for text, _ in written]
        self._lines = [line for _, line in written]
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._starts: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for index, (text, _) in enumerate(written):
            self._whole[self._texts[index]].append(index)
            if "{" in text and len(start := text.partition("{")[0].strip()) >= _START:
                self._starts[start[:_START]].append((start, index))

    def find(self, texts: list[str], near: int) -> list[int]:
        """The line of each text, or 0. Of equal ones, it takes that whose neighbours fit too."""
        wanted = [text for text in texts if text]
        found: list[int] = []
        after = None
        for position, text in enumerate(wanted):
            if after is not None and self._texts[after : after + 1] == [text]:
                index: int | None = after
            else:
                starts = self._starts.get(text[:_START], ())
                fits = self._whole.get(text) or [i for s, i in starts if text.startswith(s)]
                at = bisect(fits, near, key=self._lines.__getitem__)
                fits = fits[max(0, at - _TRIED) : at + _TRIED]
                ahead = wanted[position : position + 20]
                ranked = [(-self._run(i, ahead), abs(self._lines[i] - near), i) for i in fits]
                index = min(ranked)[2] if ranked else None
            found.append(0 if index is None else self._lines[index])
            if index is not None:
                after, near = index + 1, self._lines[index]
        remaining = iter(found)
        return [next(remaining) if text else 0 for text in texts]

    def _run(self, index: int, texts: list[str]) -> int:
        return sum(map(str.__eq__, self._texts[index : index + len(texts)], texts))


@lru_cache(maxsize=64)
def _find(literals: _Literals, text: str, near: int) -> tuple[list[str], list[int]]:
    """Each line of a text, and where it stands. A session's calls ask for the same text in turn."""
    texts = [_plain(line) for line in text.split("\n")]
    return texts, literals.find(texts, near)


def _lines_of_text(source: str) -> Iterator[tuple[str, int]]:
    """Each line of each string's value, and where it begins. Adjacent literals are one string."""
    text, begins, line, end = "", 0, 1, 0
    for match in _STRING.finditer(source):
        if not match["quote"]:
            continue
        if not _JOINS.fullmatch(source, end, match.start()):
            yield text, begins
            text = ""
        line += source.count("\n", end, match.start())
        for row in re.findall(r".*\n|.+", match["body"]):
            for piece in re.findall(r".*\n|.+", _value(row, match)):
                begins = begins if text.strip() else line
                text += piece
                if piece.endswith("\n"):
                    yield text, begins
                    text = ""
            line += row.endswith("\n")
        end = match.end()
    yield text, begins


def _value(row: str, literal: re.Match[str]) -> str:
    if "\\" in row and "r" not in (literal["prefix"] or "").lower():
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(literal["quote"] + row + literal["quote"]))
    return row


def _read(file: str) -> str:
    with suppress(ConfigError):  # a stored call may name a file that is gone
        return read_text(file) if os.path.isfile(file) else ""
    return ""


_parsed = lru_cache(maxsize=32)(_Literals)


@lru_cache(maxsize=32)
def _imported(file: str, source: str) -> list[str]:
    """Where the modules that a file imports would be, if they are beside or below it."""
    found = []
    for package, names in _IMPORT.findall(source):
        for name in (package, *[f"{package}.{name}" for name in re.findall(r"[\w.]+", names)]):
            parts = name.strip(".").split(".")
            for below in (parts, parts[1:]):  # the first may be the file's own package
                if any(below):
                    found.append(f"{Path(file).parent.joinpath(*below)}.py")
    return list(dict.fromkeys(found))
