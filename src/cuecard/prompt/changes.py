"""Compares prompts line by line, and says for each call of a session what its cache cost."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from cuecard.core.prompts import NOT_STORED, CallRecord, Prompt

_MAX_ALIGNED = 2000  # lines; aligning takes quadratic time at worst


class Line(Struct, frozen=True):
    text: str
    section: str
    source: str


class Change(Line, frozen=True):
    kind: Literal["added", "removed"]


class CacheBreak(Struct, frozen=True):
    """Why a call could not reuse all that the provider had cached."""

    cause: Literal["model", "tools", "agent", "changed", "moved_late", "moved_back", "unseen"]
    message: str
    line: Line | None = None  # the first that differs in the leading message


class CallChanges(Struct, frozen=True):
    """One call, against the last that the same agent made in the same phase."""

    call: int  # its place among the calls, from 1
    against: int | None
    changes: list[Change]
    tools_added: list[str]
    tools_removed: list[str]
    late: list[Line]  # sent after the history
    broke: CacheBreak | None


def lines_of(prompt: Prompt) -> list[Line]:
    """Those that are not blank."""
    return [
        Line(text, section.name, str(section.source_at(index)))
        for section in prompt.sections
        for index, text in enumerate(section.text.split("\n"))
        if text.strip()
    ]


def compare(before: Prompt, after: Prompt) -> list[Change]:
    """The lines that were removed and added, in the order of the text."""
    return [] if before.sections == after.sections else _changes(lines_of(before), lines_of(after))


def _changes(old: list[Line], new: list[Line]) -> list[Change]:
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    was, now = [line.text for line in old], [line.text for line in new]
    if len(was) + len(now) <= _MAX_ALIGNED:
        steps = SequenceMatcher(None, was, now).get_opcodes()
        hunks = [(old[i:j], new[k:m]) for step, i, j, k, m in steps if step != "equal"]
    else:
        both = set(was) & set(now)
        if [text for text in was if text in both] != [text for text in now if text in both]:
            both = set()  # lines were reordered or repeated
        hunks = [([x for x in old if x.text not in both], [x for x in new if x.text not in both])]
    changes = []
    for removed, added in hunks:
        changes += [Change(line.text, line.section, line.source, "removed") for line in removed]
        changes += [Change(line.text, line.section, line.source, "added") for line in added]
    return changes


def _shared(old: list[Line], new: list[Line]) -> int:
    """How many lines the two begin with."""
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a.text != b.text)
    return next(differing, min(len(old), len(new)))


def review(calls: Sequence[CallRecord]) -> list[CallChanges]:
    """For each of a session's calls: what changed, what went late, and what broke the cache."""
    latest: dict[tuple[str, str], int] = {}
    reviewed = []
    for number, call in enumerate(calls, 1):
        slot = call.prompt.agent, call.prompt.phase
        against = latest.get(slot)
        last = calls[against - 1] if against else call
        broke = _break(last, call) if against else None
        if latest and not against:
            broke = CacheBreak("agent", "Another agent or phase begins, with a prompt of its own.")
        was, now = last.prompt.tools, call.prompt.tools
        reviewed.append(
            CallChanges(
                number,
                against,
                compare(last.prompt, call.prompt),
                sorted({*now} - {*was}),
                sorted({*was} - {*now}),
                _placed(call)[1] if call.late else [],
                broke,
            )
        )
        if not call.error:  # the layout forgets a failed call, too
            latest[slot] = number
    return reviewed


def _placed(call: CallRecord) -> tuple[list[Line], list[Line]]:
    """The lines of the leading message, and those of the late one."""
    sent_late = {text.strip() for text in call.late.split("\n")}
    leading: list[Line] = []
    late: list[Line] = []
    lines = lines_of(call.prompt)
    # A late line with a `temp:` value is stored as a bare marker, so these are told by their count.
    one_off = [line for line in lines if "not stored]" in line.text]
    if call.late.count(NOT_STORED) >= len(one_off):
        sent_late.update([line.text.strip() for line in one_off])
    for line in lines:
        (late if line.text.strip() in sent_late else leading).append(line)
    return leading, late


def _break(last: CallRecord, call: CallRecord) -> CacheBreak | None:
    if last.model != call.model:
        return CacheBreak("model", f"The model changed from {last.model} to {call.model}.")
    if call.head == "rewritten":
        return _rewrite(last, call)
    if last.prompt.tools != call.prompt.tools:
        message = "The tools on offer changed. Only some providers can hide one for free."
        return CacheBreak("tools", message)
    return None


def _rewrite(last: CallRecord, call: CallRecord) -> CacheBreak:
    (led, was_late), (leads, is_late) = _placed(last), _placed(call)
    start = _shared(led, leads)
    if start == len(led) == len(leads):
        message = "The leading message may differ in one-off text, which is not stored."
        return CacheBreak("unseen", message)
    old, new = next(zip_longest(led[start:], leads[start:]))
    if new and new.text not in {line.text for line in led}:
        if new.text in {line.text for line in was_late}:
            return CacheBreak("moved_back", "A line went quiet and moved back to the front.", new)
        return CacheBreak("changed", "A line changed in the leading message.", new)
    old = old or new
    if old.source in {line.source for line in is_late}:
        return CacheBreak("moved_late", "A line left the leading message, to be sent late.", old)
    return CacheBreak("changed", "A line left its place in the leading message.", old)
