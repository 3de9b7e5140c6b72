"""Compares prompts line by line, and word by word within an edited line."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.prompts import CallRecord, Prompt, Section, Span
from cuecard.prompt.contents import contents
from cuecard.prompt.literals import located

_MAX_ALIGNED = 2000  # lines or words; aligning takes quadratic time at worst
_NEAR = 8  # added lines among which a removed line's new form is looked for
_ALIKE = 0.4  # the share of words that make two lines forms of one
# With the space before it. Scripts that write no spaces go letter by letter.
_WORD = re.compile(r"\s*+(?:[^\W\u0e00-\u0eff\u3040-\u9fff]++|\S)|\s+")


class Line(Struct, frozen=True):
    text: str
    section: str
    source: str


class Change(Line, frozen=True):
    kind: Literal["added", "removed"]
    words: tuple[Span, ...] | None = None  # the parts that differ, if the line was only edited


class CallChanges(Struct, frozen=True):
    """One call, against the last that the same agent made in the same phase."""

    call: int  # its place among the calls, from 1
    against: int | None
    changes: list[Change]
    tools_added: list[str]
    tools_removed: list[str]
    late: list[Line]  # sent after the history


def lines_of(sections: Iterable[Section]) -> list[Line]:
    """Those that are not blank, each with its own source."""
    return [_line(*row) for row in _rows(sections)]


def _rows(sections: Iterable[Section]) -> list[tuple[str, Section, int]]:
    return [
        (text, section, row)
        for section in sections
        for row, text in enumerate(section.text.split("\n"))
        if text.strip()
    ]


def _line(text: str, section: Section, row: int) -> Line:
    return Line(text, section.name, str(section.source_at(row)))


def compare(before: Prompt, after: Prompt) -> list[Change]:
    """The lines that were removed and added: in sections, tools, schema, model and settings."""
    # Parts that are the same are left out, which keeps a long session with a long prompt quick.
    same = {*before.sections} & {*after.sections}
    order = [[s for s in prompt.sections if s in same] for prompt in (before, after)]
    names_only = any(prompt.tools and not prompt.specs for prompt in (before, after))  # version 1
    old, new = (
        replace(
            prompt,
            sections=tuple([s for s in prompt.sections if s not in same or order[0] != order[1]]),
            specs=() if names_only or before.specs == after.specs else prompt.specs,
        )
        for prompt in (before, after)
    )
    return compare_sections(contents(old), contents(new))


def compare_sections(before: Sequence[Section], after: Sequence[Section]) -> list[Change]:
    old, new = _rows(before), _rows(after)
    changes = []
    for removed, added in _differing([x[0] for x in old], [x[0] for x in new]):
        changes += _marked([_line(*old[i]) for i in removed], [_line(*new[i]) for i in added])
    return changes


def _differing(old: list[str], new: list[str]) -> list[tuple[range, range]]:
    """For each stretch that differs, its positions in the two lists."""
    found, todo = [], [(range(len(old)), range(len(new)))]
    while todo:
        was, now = todo.pop()
        start = _shared(old[was.start : was.stop], new[now.start : now.stop])
        was, now = was[start:], now[start:]
        end = _shared(old[was.start : was.stop][::-1], new[now.start : now.stop][::-1])
        was, now = was[: len(was) - end], now[: len(now) - end]
        a, b = old[was.start : was.stop], new[now.start : now.stop]
        if len(a) + len(b) <= _MAX_ALIGNED:
            steps = SequenceMatcher(None, a, b).get_opcodes()
            found += [(was[i:j], now[k:m]) for step, i, j, k, m in steps if step != "equal"]
        elif anchor := _anchor(a, b):
            i, k = anchor
            todo += (was[i + 1 :], now[k + 1 :]), (was[:i], now[:k])
        else:
            found.append((was, now))
    return found


def _anchor(old: list[str], new: list[str]) -> tuple[int, int] | None:
    """Where to cut two long lists in two: at the middle one of the items that each has once."""
    in_old, in_new = Counter(old), Counter(new)
    once = [i for i, item in enumerate(old) if in_old[item] == in_new[item] == 1]
    return (middle := once[len(once) // 2], new.index(old[middle])) if once else None


def _shared(old: Sequence[object], new: Sequence[object]) -> int:
    """How many items the two begin with."""
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _marked(removed: list[Line], added: list[Line]) -> list[Change]:
    """One stretch of changes. An edited line is followed by its new form, with the words marked."""
    old, new = ([_WORD.findall(line.text) for line in lines] for lines in (removed, added))
    changes: list[Change] = []
    done = 0
    for line, words in zip(removed, old, strict=True):
        near = range(done, min(done + _NEAR, len(added)))
        likeness = {index: _likeness(words, new[index]) for index in near}
        at = max(likeness, key=likeness.__getitem__, default=None)
        if at is None or likeness[at] < _ALIKE:
            changes.append(_change(line, "removed"))
            continue
        stretches = _differing(words, new[at])
        changes += [_change(other, "added") for other in added[done:at]]
        changes += (
            _change(line, "removed", _spans(words, [was for was, _ in stretches])),
            _change(added[at], "added", _spans(new[at], [now for _, now in stretches])),
        )
        done = at + 1
    return changes + [_change(line, "added") for line in added[done:]]


def _change(
    line: Line, kind: Literal["added", "removed"], words: tuple[Span, ...] | None = None
) -> Change:
    return Change(line.text, line.section, line.source, kind, words)


def _likeness(old: list[str], new: list[str]) -> float:
    was, now = ({word.strip() for word in words} for words in (old, new))
    return 2 * len(was & now) / (len(was) + len(now))


def _spans(words: list[str], stretches: list[range]) -> tuple[Span, ...]:
    """Where these words stand in their line. Neighbours make one span, without the outer spaces."""
    starts = [0, *accumulate(map(len, words))]
    spans: list[Span] = []
    last = -2
    for index in chain.from_iterable(stretches):
        word = words[index]
        start = (
            spans.pop()[0] if index == last + 1 else starts[index + 1] - len(word.lstrip() or word)
        )
        spans.append((start, starts[index + 1]))
        last = index
    return tuple(spans)


def review(calls: Sequence[CallRecord]) -> list[CallChanges]:
    """For each of a session's calls: what changed, and what was sent after the history."""
    latest: dict[tuple[str, str], int] = {}
    reviewed = []
    for number, call in enumerate(calls, 1):
        slot = call.prompt.agent, call.prompt.phase
        against = latest.get(slot)
        last = calls[against - 1] if against else call
        was, now = (replace(one.prompt, model=one.model) for one in (last, call))
        reviewed.append(
            CallChanges(
                number,
                against,
                compare(was, now),
                sorted({*now.tools} - {*was.tools}),
                sorted({*was.tools} - {*now.tools}),
                _late(call),
            )
        )
        if not call.error:  # the cache holds nothing of a failed call
            latest[slot] = number
    return reviewed


def _late(call: CallRecord) -> list[Line]:
    prompt = call.prompt
    if call.late and not prompt.places:  # version 1 moved single lines
        sent = {text.strip() for text in call.late.split("\n")}
        return [line for line in lines_of(prompt.sections) if line.text.strip() in sent]
    moved = [s for index, s in enumerate(prompt.sections) if prompt.place_of(index) != "leading"]
    return lines_of(map(located, moved))
