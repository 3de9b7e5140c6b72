"""Cuts a prompt into paragraphs and list items, and takes some out of it or out of its files."""

import os
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from difflib import unified_diff
from itertools import accumulate, pairwise
from pathlib import Path

import yaml
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.files import Location, Source
from cuecard.core.prompts import NOT_STORED, Section

KEEP = re.compile(r"<!--\s*keep\b.*?-->", re.IGNORECASE)
_FRAME = re.compile(rf"\s*(?:</?[\w:-]+(?:\s[^<>]*)?>|{KEEP.pattern})\s*", re.IGNORECASE)
_BARE_GUIDANCE = re.compile(r"\ufeff? *guidance: *(?:[|>][-+]?)?\s*")
_SENTENCE_END = tuple(".!?。！？।")
_SPACE = "\ufeff \t\r\n"
_PACKAGE = Path(__file__).parents[1]


class Block(Struct):
    """Rows of a section's text, and the index of the block that they cannot stand without."""

    rows: range
    parent: int | None
    marked: bool = False


class Part(Struct):
    source: Source
    text: str
    parent: int | None
    marked: bool  # to be kept, itself or through its parent


def split(text: str, breaks: Collection[int] = ()) -> list[Block]:
    """A paragraph is also cut before the rows in `breaks`.

    A line that is only a tag, such as `<rules>`, belongs to no block, and so always stays.
    """
    from markdown_it import MarkdownIt

    lines = text.split("\n")
    parser = MarkdownIt("commonmark").disable(["code", "html_block", "reference", "inline"])
    tokens = parser.parse("\n".join(["" if _FRAME.fullmatch(line) else line for line in lines]))
    blocks: list[Block] = []
    headings: list[tuple[str, int]] = []
    items: list[int | None] = []  # the first block of each open list item
    lead_in: int | None = None  # a paragraph that ends in a colon

    def add(start: int, end: int) -> int:
        above = [item for item in items if item is not None]
        heading = headings[-1][1] if headings else None
        parent = above[-1] if above else heading if lead_in is None else lead_in
        before = next((lines[r] for r in reversed(range(start)) if lines[r].strip()), "")
        marked = KEEP.fullmatch(before.strip()) or KEEP.search("\n".join(lines[start:end]))
        inherited = parent is not None and blocks[parent].marked
        blocks.append(Block(range(start, end), parent, bool(marked) or inherited))
        if items and items[-1] is None:
            items[-1] = len(blocks) - 1
        return len(blocks) - 1

    for token in tokens:
        start, end = token.map or (0, 0)
        if token.type == "list_item_open":
            items.append(None)
        elif token.type == "list_item_close":
            items.pop()
        elif token.type.endswith("list_close") and not items:
            lead_in = None
        elif token.type == "heading_open":
            headings[:], lead_in = [h for h in headings if h[0] < token.tag], None
            headings.append((token.tag, add(start, end)))
        elif token.type in ("paragraph_open", "fence"):
            own = [line.rstrip() for line in lines[start:end]]
            # Many prompts give one rule a line, with neither bullets nor blank lines.
            one_a_line = len(own) > 2 and all(line.endswith(_SENTENCE_END) for line in own[1:])
            one_a_line &= own[0].endswith((*_SENTENCE_END, ":"))
            cuts = [row for row in range(start + 1, end) if one_a_line or row in breaks]
            for rows in pairwise([start, *cuts * (token.type != "fence"), end]):
                number = add(*rows)
                if not items and lines[rows[1] - 1].rstrip("*_ ").endswith((":", "：")):
                    lead_in = number
                elif not items and rows[1] == end:
                    lead_in = None
    return blocks


def _with_gaps(lines: Sequence[str], dropped: set[int]) -> set[int]:
    """`dropped`, and the blank lines that would be left doubled or at either end."""
    gone, after_text, just_dropped = set(dropped), False, False
    for row, line in enumerate(lines):
        if row in dropped:
            just_dropped = True
        elif line.strip():
            after_text, just_dropped = True, False
        elif just_dropped and not after_text:
            gone.add(row)
        else:
            after_text = False
    if just_dropped:
        for row in reversed(range(len(lines))):
            if row not in gone and lines[row].strip():
                break
            gone.add(row)
    return gone


def _as_written(section: Section) -> Section | None:
    """With placeholders for their values. `None` if its text is not the author's to shorten."""
    source = section.source
    if not isinstance(source, Location) or not os.path.isfile(source.file):
        return None
    if section.name == "language":  # Agent Script words it from a setting
        return None
    names = {insert.name: insert.name for insert in section.inserts if insert.name.startswith("{")}
    computed = any(i.end > i.start and i.name not in names for i in section.inserts)
    if computed or Path(source.file).resolve().is_relative_to(_PACKAGE):
        return None
    return section.with_values(names)


class Outline:
    """The parts of every section that it is shown, numbered in the order of the prompt."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._numbers: dict[object, int] = {}
        self._written: dict[tuple[Source, str], Section] = {}
        self._blocks: dict[tuple[Source, str], list[tuple[object, Block]]] = {}

    @property
    def files(self) -> list[str]:
        return list({p.source.file: 0 for p in self.parts if isinstance(p.source, Location)})

    def add(self, section: Section) -> None:
        if not (written := _as_written(section)):
            return
        self._written[written.source, written.text] = written
        lines, blocks = written.text.split("\n"), self._split(written)
        for key, block in blocks:
            if key not in self._numbers:
                self._numbers[key] = len(self.parts)
                parent = None if block.parent is None else self._numbers[blocks[block.parent][0]]
                text = "\n".join([lines[row] for row in block.rows])
                self.parts.append(
                    Part(written.source_at(block.rows[0]), text, parent, block.marked)
                )

    def shorten(self, section: Section, kept: Collection[int]) -> Section | None:
        """`None` if nothing is left of it."""
        written = _as_written(section)
        if not (written and (gone := self._rows_to_drop(written, kept))):
            return section
        lines, row, offset = [], 0, 0
        for line in section.text.split("\n"):
            if row not in gone:
                lines.append(line)
            offset += len(line) + 1
            row += not any(insert.start < offset <= insert.end for insert in section.inserts)
        if not (text := "\n".join(lines)).strip():
            return None
        stored = None if section.stored is None else NOT_STORED
        return replace(section, text=text, stored=stored, lines=(), inserts=())

    def edit(self, kept: Collection[int]) -> tuple[dict[str, tuple[str, str]], list[Source]]:
        """Each file's text before and after, and the sections whose lines are not in their file.

        Such a section, as one joined from several strings, counts as a file of its own.
        """
        originals: dict[str, list[str]] = {}
        cuts: dict[str, dict[int, str]] = defaultdict(dict)
        edits, unplaced = {}, list[Source]()
        for section in self._written.values():
            if not (gone := self._rows_to_drop(section, kept)):
                continue
            assert isinstance(section.source, Location)
            file, lines = section.source.file, section.text.split("\n")
            if file not in originals:
                originals[file] = _lines(_read_exactly(file))
            now = [cuts[file].get(row, line) for row, line in enumerate(originals[file])]
            end = _end_of_yaml(file, originals[file])
            if section.source.line <= end:
                found = _cut_yaml(section, gone, now[:end])
            else:
                found = _find_rows(section, gone, now)
            if found is not None:
                cuts[file] |= found
            else:
                unplaced.append(section.source)
                after = "".join([f"{line}\n" for row, line in enumerate(lines) if row not in gone])
                edits[str(section.source)] = section.text + "\n", after
        for file, changed in cuts.items():
            if changed:
                changed |= _emptied_keys(file, originals[file], changed)
                edits[file] = "".join(originals[file]), _joined(originals[file], changed)
        return edits, unplaced

    def _split(self, written: Section) -> list[tuple[object, Block]]:
        """Each block with what identifies it, in whichever form of the section it is met."""
        if (known := self._blocks.get((written.source, written.text))) is None:
            known = self._blocks[written.source, written.text] = []
            lines, seen = written.text.split("\n"), Counter[object]()
            # Lines that are apart in their file, as under two conditions, may be sent apart.
            breaks = {r for r, (a, b) in enumerate(pairwise(written.lines), 1) if b - a > 1}
            for block in split(written.text, breaks):
                key = written.source_at(block.rows[0]), *[lines[row] for row in block.rows]
                seen[key] += 1
                known.append(((key, seen[key]), block))
        return known

    def _rows_to_drop(self, written: Section, kept: Collection[int]) -> set[int]:
        dropped = {
            row
            for key, block in self._split(written)
            if key in self._numbers and self._numbers[key] not in kept
            for row in block.rows
        }
        return _with_gaps(written.text.split("\n"), dropped) if dropped else dropped


def _read_exactly(file: str) -> str:
    """With its byte order mark and line ends, so that a patch applies."""
    try:
        return Path(file).read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{file}: cannot be read again: {error}.") from None


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def _joined(file: list[str], changed: dict[int, str]) -> str:
    return "".join([changed.get(row, line) for row, line in enumerate(file)])


def _end_of_yaml(name: str, file: list[str]) -> int:
    """How many of a file's lines are YAML: all, those of its front matter, or none."""
    if name.lower().endswith((".yaml", ".yml", ".json")):
        return len(file)
    fences = [row for row, line in enumerate(file) if line.strip(_SPACE) == "---"]
    has_front = fences[:1] == [0] and len(fences) > 1 and not name.lower().endswith(".txt")
    return fences[1] if has_front else 0


def _cut_yaml(section: Section, gone: set[int], file: list[str]) -> dict[int, str] | None:
    """As `_find_rows`, if the file then parses and has lost just the words of these rows."""
    lines = section.text.split("\n")
    lost = Counter([word for row in gone for word in lines[row].split()])
    whole = len(gone) == len(lines)
    left = (whole and _without_value(section, file)) or _find_rows(section, gone, file)
    try:
        fits = left and _words(_joined(file, left)) + lost == _words("".join(file))
    except yaml.YAMLError:
        return None
    return left if fits else None


def _emptied_keys(name: str, file: list[str], changed: dict[int, str]) -> dict[int, str]:
    """Takes out each `guidance:` line that the cuts have left with nothing under it."""
    found = {}
    now = [changed.get(row, line) for row, line in enumerate(file[: _end_of_yaml(name, file)])]
    if any(_BARE_GUIDANCE.fullmatch(line) for line in now):
        ends = list(accumulate(map(len, now)))
        for key, value in pairwise(yaml.parse("".join(now))):
            if [getattr(one, "value", None) for one in (key, value)] == ["guidance", ""]:
                assert key.start_mark
                row = bisect_right(ends, key.start_mark.index)
                if _BARE_GUIDANCE.fullmatch(now[row]):
                    found[row] = "\ufeff" * ("\ufeff" in now[row])
    return found


def _scalars(text: str) -> list[yaml.ScalarEvent]:
    return [event for event in yaml.parse(text) if isinstance(event, yaml.ScalarEvent)]


def _words(text: str) -> Counter[str]:
    return Counter([word for one in _scalars(text) for word in _unescaped(one.value).split()])


def _without_value(section: Section, file: list[str]) -> dict[int, str] | None:
    """Takes out a whole value, however it is quoted or wrapped, and the dash of its list item."""
    assert isinstance(section.source, Location)
    text, ends = "".join(file), list(accumulate(map(len, file)))
    for one in _scalars(text):
        assert one.start_mark and one.end_mark
        start = one.start_mark.index
        end = start + len(text[start : one.end_mark.index].rstrip())
        first, last = bisect_right(ends, start), bisect_right(ends, end - 1)
        if (
            first < section.source.line <= last + 1
            and _unescaped(one.value).split() == section.text.split()
        ):
            before, after = text[ends[first] - len(file[first]) : start], text[end : ends[last]]
            rest = "" if before.strip() == "-" else before.rstrip() + after
            return dict.fromkeys(range(first, last + 1), "") | {first: rest}
    return None


def _find_rows(section: Section, gone: set[int], file: list[str]) -> dict[int, str] | None:
    """What is left of each line of the file that holds a dropped row."""
    left: dict[int, str] = {}
    lines = section.text.split("\n")
    numbers = [number - 1 for number in section.lines] or _run_of(lines, file)
    for row in sorted(gone):
        if row >= len(numbers) or numbers[row] >= len(file):
            return None
        line, text = left.get(numbers[row], file[numbers[row]]), lines[row].strip()
        if _unescaped(line).strip(_SPACE) == text:
            text = line.strip(_SPACE)
        if text not in line:
            if not (folded := _folded(file, numbers[row], text)):
                return None
            left |= dict.fromkeys(folded, "")
            continue
        if text and line.count(text) > 1:  # one of them is a name or a comment
            return None
        before, _, after = line.rpartition(text) if text else (line, "", "")
        rest = before + after
        left[numbers[row]] = rest if rest.strip(_SPACE) else "\ufeff" * ("\ufeff" in rest)
    return left


def _folded(file: list[str], start: int, text: str) -> range | None:
    """The lines from `start` that YAML's `>` joins into `text`."""
    words, end = text.split(), start
    while words and end < len(file) and words[: len(found := file[end].split())] == found:
        words, end = words[len(found) :], end + 1
    return None if words else range(start, end)


def _unescaped(line: str) -> str:
    return re.sub(r"\{(\{[^{}]+\})\}", r"\1", line)


def _run_of(lines: list[str], file: list[str]) -> list[int]:
    """Where a string in Python stands in its file, if it stands there line for line, once."""
    starts = [
        start
        for start in range(len(file) - len(lines) + 1)
        if all(line.strip() in file[start + row] for row, line in enumerate(lines))
    ]
    return list(range(starts[0], starts[0] + len(lines))) if len(starts) == 1 else []


def patch(edits: dict[str, tuple[str, str]]) -> Iterator[str]:
    """Lines that `git apply` and `patch -p1` take."""
    for file, (before, after) in edits.items():
        name = Path(os.path.relpath(file)).as_posix()
        name += "\t" * (" " in name)
        old, new = [re.findall(r".*\n|.+", text) for text in (before, after)]  # as git sees lines
        for line in unified_diff(old, new, f"a/{name}", f"b/{name}", n=1):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
