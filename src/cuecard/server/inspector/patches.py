"""Carries an edit of a section's text back to the file that the text was written in.

Only the words that changed are replaced, so the file's own quoting, wrapping and placeholders stay.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

import cuecard
from cuecard.core.errors import ConfigError
from cuecard.core.files import Location
from cuecard.core.prompts import Section
from cuecard.evals.parts import patch
from cuecard.loaders.paths import YAML
from cuecard.prompt.literals import located

_PACKAGE = Path(cuecard.__file__).parent
_TOKEN = re.compile(r"\w+|\s+|.")
# Between two words of one line of text: spaces, a wrapped line, or the seam of two Python strings.
_GAP = r"""(?:[ \t]*["']\s*[fF]?["'][ \t]*|\s+)"""
_ESCAPE = re.compile(r"\{\{[^{}\s]+\}\}")
_OPEN_QUOTE = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|[^"'])*+(["'])""")


class _Splice(Struct, frozen=True, order=True):
    start: int
    end: int
    text: str


def diff_of(edits: Mapping[Section, str]) -> str:
    """A patch that gives each section this text. An error says why a section has none."""
    files: dict[str, str] = {}
    splices: dict[str, list[_Splice]] = {}
    for section, text in edits.items():
        section = located(section)
        at = section.source
        path = Path(getattr(at, "file", "")).resolve()
        if not (isinstance(at, Location) and path.is_file()) or path.is_relative_to(_PACKAGE):
            raise ConfigError(f"The section '{section.name}' is in no file of yours.")
        try:
            source = files.setdefault(at.file, path.read_bytes().decode())
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{at.file}: cannot be read: {error}.") from None
        written, edited = _with_placeholders(section, text)
        file = _File(at, source, written)
        splices.setdefault(at.file, []).extend(file.whole_scalar(edited) or file.splices(edited))
    return "".join(patch({f: (text, _spliced(text, splices[f])) for f, text in files.items()}))


def _spliced(text: str, splices: Iterable[_Splice]) -> str:
    for splice in sorted(splices, reverse=True):
        text = text[: splice.start] + splice.text + text[splice.end :]
    return text


def _with_placeholders(section: Section, edited: str) -> tuple[Section, str]:
    """The section and its edited text, with each value turned back into its placeholder."""
    inserts = [insert for insert in section.inserts if insert.name.startswith("{")]
    cuts = [0, *[edge for insert in inserts for edge in (insert.start, insert.end)], None]
    texts = [section.text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
    old, new = _TOKEN.findall(texts[0]), _TOKEN.findall(edited)
    values: list[tuple[str, range]] = []
    for insert, text in zip(inserts, texts[1:], strict=True):
        value = _TOKEN.findall(section.text[insert.start : insert.end])
        values.append((insert.name, range(len(old), len(old) + len(value))))
        old += value + _TOKEN.findall(text)
    steps = _steps(old, new)
    for name, at in reversed(values):
        around = [step for step in steps if step[1] <= at.start and at.stop <= step[2]]
        if kept := [step for step in around if step[0] == "equal"]:
            start = at.start + kept[0][3] - kept[0][1]
            new[start : start + len(at)] = [name]
        elif not any(step[0] == "delete" for step in around):
            raise ConfigError(
                f"The edit changes what {name} gave, which is not in the file. Leave that text as "
                "it is, and change the state."
            )
    return section.with_values({insert.name: insert.name for insert in inserts}), "".join(new)


def _steps(old: list[str], new: list[str]) -> list[tuple[str, int, int, int, int]]:
    """Only what lies between the shared ends is aligned, which keeps a long text quick."""
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    steps = SequenceMatcher(None, a, b, autojunk=len(b) > 2000).get_opcodes()
    return [
        ("equal", 0, head, 0, head),
        *[(step, i + head, j + head, k + head, m + head) for step, i, j, k, m in steps],
        ("equal", len(old) - tail, len(old), len(new) - tail, len(new)),
    ]


def _shared(old: list[str], new: list[str]) -> int:
    """How many items the two begin with."""
    return sum(takewhile(bool, map(str.__eq__, old, new)))


class _File:
    """A file, and where the rows of one section's text stand in it."""

    def __init__(self, at: Location, source: str, written: Section) -> None:
        self.at, self.source, self.written = at, source, written
        self.rows = written.text.split("\n")
        self.filled = [row for row, text in enumerate(self.rows) if text.strip()]
        self.starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        self.newline = "\r\n" if "\r\n" in source else "\n"
        self.kind = Path(at.file).suffix.lower()

    def whole_scalar(self, edited: str) -> list[_Splice]:
        """In YAML, a value written anew, if its style cannot hold the edit as it is."""
        if self.kind not in YAML or not (token := self._scalar()) or token.style in ('"', "|"):
            return []
        if token.style == ">" and edited.count("\n") == self.written.text.count("\n") == 0:
            return []
        first = 1 + len(token.value) - len(token.value.lstrip("\n"))
        at, lines = Location("the value"), tuple(range(first, first + len(self.rows)))
        inner = _File(at, token.value, replace(self.written, source=at, lines=lines))
        value = _spliced(token.value, inner.splices(edited))
        start, end = token.start_mark.index, token.end_mark.index
        if token.style != ">":
            return [_Splice(start, end, json.dumps(value, ensure_ascii=False))]
        header, _, body = self.source[start:end].rstrip().partition(self.newline)
        rows = [row and _indent(body) + row for row in value.rstrip("\n").split("\n")]
        end = start + len(self.source[start:end].rstrip())
        return [_Splice(start, end, self.newline.join(["|" + header[1:], *rows]))]

    def _scalar(self) -> Any:
        """The YAML token of the section's text."""
        start = self._find(self.filled[0]).start()
        with suppress(yaml.YAMLError):
            for token in yaml.scan(self.source):
                end = token.end_mark
                if isinstance(token, yaml.ScalarToken) and end and end.index > start:
                    return token
        return None

    def splices(self, edited: str) -> Iterator[_Splice]:
        new, filled = edited.split("\n"), self.filled
        for step, i, j, k, m in _steps(self.rows, new):
            if step == "equal":
                continue
            old, added = [row for row in range(i, j) if row in filled], new[k:m]
            # The last of the old rows takes all the new ones that are left over.
            texts = [*added[: len(old) - 1], "\n".join(added[len(old) - 1 :])][: len(added)]
            gone = [row for row in range(i, j) if row not in old[: len(texts)]]
            kept = [row for row in filled if row not in gone]
            if self.kind == ".py" and kept and j == len(self.rows) and kept[-1] < filled[-1]:
                # The quotes that close the string stay, and the line break before them goes.
                yield _Splice(self._find(kept[-1]).end(), self._find(filled[-1]).end(), "")
                gone = [row for row in gone if row < kept[-1]]
            yield from map(self._removal, gone)
            if old:
                yield from map(self._replacement, old, texts)
            elif added and i - 1 in filled:
                found = self._find(i - 1)
                yield _Splice(found.end(), found.end(), self._spelled(found, ["", *added]))
            elif added:  # at the top, or after a blank row
                found = self._find(next((row for row in filled if row >= j), filled[-1]))
                yield _Splice(found.start(), found.start(), self._spelled(found, [*added, ""]))

    def _find(self, row: int) -> re.Match[str]:
        """The row in the file, with its own indent. Each word is a group."""
        at = self.written.source_at(row)
        line = min(max(getattr(at, "line", 1), 1), len(self.starts) - 1)
        words = ["".join(map(_as_escaped, word)) for word in self.rows[row].split()]
        indent = re.escape(_indent(self.rows[row]))
        pattern = re.compile(f"(?:{indent})?" + _GAP.join([f"({word})" for word in words]))
        found = pattern.search(self.source, self.starts[line - 1])
        if not found or (self.written.lines and found.start() >= self.starts[line]):
            raise ConfigError(
                f"{at}: this text is not written there, so it has no diff: {self.rows[row]!r:.80}. "
                "The file has changed since that call, or code made the text."
            )
        return found

    def _replacement(self, row: int, text: str) -> _Splice:
        found, old = self._find(row), self.rows[row].split()
        new = list(re.finditer(r"\S+", text))
        words = [word[0] for word in new]
        most = max(0, min(len(old), len(new)) - 1)  # so that each side has a word to replace
        head = min(most, _shared(old, words))
        tail = min(most - head, _shared(old[::-1], words[::-1]))
        if "\n" in text or not new or _indent(text) != _indent(self.rows[row]):
            return _Splice(*found.span(), self._spelled(found, text.split("\n")))
        middle = text[new[head].start() : new[-1 - tail].end()]
        start, end = found.start(head + 1), found.end(len(old) - tail)
        return _Splice(start, end, self._spelled(found, [middle]))

    def _removal(self, row: int) -> _Splice:
        """Whole lines, if they hold nothing else."""
        if self.rows[row].strip():
            start, end = self._find(row).span()
        else:
            start = end = self.starts[getattr(self.written.source_at(row), "line", 1) - 1]
        before, after = self._before(start), self.source[end:].partition("\n")[0]
        if not (before.strip(" \t|") or after.strip()):
            return _Splice(start - len(before), end + len(after) + 1, "")
        if self.source.endswith("\\n", 0, start):
            return _Splice(start - 2, end, "")
        return _Splice(start, end + 2 * after.startswith("\\n"), "")

    def _before(self, position: int) -> str:
        return self.source[self.source.rfind("\n", 0, position) + 1 : position]

    def _quote(self, found: re.Match[str]) -> str:
        """The mark that a one-line string around this row is quoted with, if it is in one."""
        before = self._before(found.start())
        if self.kind in YAML:
            return '"' * bool((token := self._scalar()) and token.style == '"')
        if self.kind not in (".py", ".agent") or before.lstrip().startswith("|"):
            return ""
        opened = _OPEN_QUOTE.match(before.replace('"""', "").replace("'''", ""))
        return opened[1] if opened else ""

    def _spelled(self, found: re.Match[str], lines: list[str]) -> str:
        """These lines, as they must be written where that row is."""
        before = self._before(found.start())
        quoted = self._quote(found)
        for escaped in set(_ESCAPE.findall(self.source)):  # braces that were written to stay text
            bare = escaped[1:-1]
            if escaped in found[0] or self.source.count(bare) == self.source.count(escaped):
                lines = [line.replace(bare, escaped) for line in lines]
        if self.kind == ".py" or quoted:
            lines = [line.replace("\\", "\\\\") for line in lines]
        if quoted:
            return "\\n".join([line.replace(quoted, "\\" + quoted) for line in lines])
        if self.kind == ".py" and before.strip():  # the string opens there, so ask its last row
            before = self._before(self._find(self.filled[-1]).start())
            before = "" if before.strip() else before
        margin = re.match(r"[ \t]*(?:\| ?)?" if self.kind == ".agent" else r"[ \t]*", before)
        assert margin
        return (self.newline + margin[0]).join(lines)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _as_escaped(character: str) -> str:
    """A pattern for it, in or out of quotes."""
    doubled = character in "'{}\\"
    return r"\\?" * (character in "'\"") + re.escape(character) + "{1,2}" * doubled
