"""Decides which lines go in the leading system message, and which after the history.

A provider caches a prefix, so a change to the leading message bills the whole history again.
A late message leaves the prefix alone but is billed on every call. Sizes are in characters.
Hashes only ever choose a line's place: what is sent always comes from the current prompt.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from cuecard.core.prompts import NOT_STORED, Prompt
from cuecard.prompt.blocks import Block, split_all

ENVELOPE = 32  # what a message costs besides its text
SMALL = 112  # a change up to this size moves at once,
SHARE = 0.25  # and so does one up to this share of what a call adds to the history


class Layout(Struct, frozen=True, omit_defaults=True):
    """What one agent's phase remembers between calls."""

    calls: int = 0
    head: list[int] = []  # the keys of the leading message's blocks
    gaps: dict[int, str] = {}  # the space before each of those, where it is not one line break
    late: dict[int, int] = {}  # a late block's key: the call that first sent it
    changed: dict[int, int] = {}  # a leading block's key: the call that last changed what follows


class Arrangement(Struct, frozen=True):
    system: str
    late: str
    stored_late: str  # `late` without one-off text
    head: Literal["first", "kept", "rewritten"]
    layout: Layout  # for the next call


def arrange(prompt: Prompt, last: Layout, history: int, *, movable: bool = True) -> Arrangement:
    """Lay out `prompt` ahead of a history of this size. Unless `movable`, all of it leads."""
    blocks, spaces = split_all(prompt.sections)
    keys = [block.key for block in blocks]
    late: dict[int, int] = {}
    changed = last.changed
    if movable and last.calls and keys != last.head:
        late, changed = _choose(blocks, last, history)
        if late and prompt.sections[-1].name == "suffix":
            late.setdefault(keys[-1], last.late.get(keys[-1], last.calls))
        if len(late) == len(set(keys)):  # nothing would be left to lead
            late = {}
    moved = [block for block in blocks if block.key in late] if late else []
    leading = [block for block in blocks if block.key not in late] if late else blocks
    head = [block.key for block in leading]
    kept = head == last.head and last.calls > 0
    # A line that comes and goes must not shift the blank lines around its place.
    gaps = last.gaps if kept else _gaps(keys, spaces, late)
    parts = ["\n"] * (2 * len(leading) + 1)
    parts[1::2] = [block.text for block in leading]
    for position, gap in gaps.items():
        parts[2 * position] = gap
    return Arrangement(
        "".join(parts),
        _trailing(moved, redact=False),
        _trailing(moved, redact=True),
        "first" if not last.calls else "kept" if kept else "rewritten",
        Layout(last.calls + 1, head, gaps, late, changed),
    )


def _choose(
    blocks: list[Block], last: Layout, history: int
) -> tuple[dict[int, int], dict[int, int]]:
    """The blocks that go late, and when each place last changed."""
    now, led = last.calls, set(last.head)
    changed = {key: call for key, call in last.changed.items() if key in led or not key}
    late: dict[int, int] = {}
    cohorts: dict[int, list[Block]] = defaultdict(list)  # by the call that first sent them
    rewrite_for: dict[int, int] = {}
    for anchor, run, rest in _runs(blocks, led):
        rewrite = history + rest
        if new := [block for block in run if block.key not in last.late]:
            rent = _rent(new)
            if rent <= max(SMALL, SHARE * history / (now + 1)) or (
                anchor in changed and rent * (now - changed[anchor]) < rewrite
            ):
                late |= {block.key: now for block in new}
            changed[anchor] = now
        for block in run:
            if (since := last.late.get(block.key)) is not None:
                cohorts[since].append(block)
                rewrite_for.setdefault(since, rewrite)
    # The older half goes back together, or lines that arrive one by one would never pay for it.
    quiet = [since for since in cohorts if 2 * (now - since) >= now - min(cohorts)]
    paid = sum([(_rent(cohorts[since]) - ENVELOPE) * (now - since) for since in quiet])
    if quiet and paid + ENVELOPE * (now - min(quiet)) >= max([rewrite_for[s] for s in quiet]):
        for since in quiet:
            del cohorts[since]
    late |= {block.key: since for since, cohort in cohorts.items() for block in cohort}
    _keep_together(blocks, led, late, now)
    return late, changed


def _runs(blocks: list[Block], led: set[int]) -> Iterator[tuple[int, list[Block], int]]:
    """Each stretch that did not lead last time, the key before it, and the size from it on."""
    loose = [i for i, block in enumerate(blocks) if block.key not in led]
    if not loose:
        return
    rest = sum([len(block.text) for block in blocks[loose[0] :]])
    start = loose[0]
    for i, following in zip(loose, [*loose[1:], len(blocks) + 1], strict=True):
        if following != i + 1:
            yield blocks[start - 1].key if start else 0, blocks[start : i + 1], rest
            rest -= sum([len(block.text) for block in blocks[start:following]])
            start = following


def _rent(blocks: list[Block]) -> int:
    label = sum(map(len, blocks[0].under))
    return ENVELOPE + label + sum([len(block.text) for block in blocks])


def _keep_together(blocks: list[Block], led: set[int], late: dict[int, int], now: int) -> None:
    """No line leads while its heading is late, and no lead-in while all that follows it is."""
    moved = {block.text.lstrip() for block in blocks if block.key in late}
    for block in blocks:
        if block.key not in led and block.under and not moved.isdisjoint(block.under):
            late.setdefault(block.key, now)
    lead_ins = {b.under[-1] for b in blocks if b.key in late and b.under and b.under[-1][-1] == ":"}
    for index, block in enumerate(blocks if lead_ins else ()):
        if (text := block.text.lstrip()) in lead_ins:
            end = index + 1
            while end < len(blocks) and text in blocks[end].under:
                end += 1
            if end > index + 1 and all(other.key in late for other in blocks[index + 1 : end]):
                late.setdefault(block.key, now)


def _gaps(keys: list[int], spaces: list[str], late: dict[int, int]) -> dict[int, str]:
    """The space between the leading blocks. The widest stands for the lines that left."""
    if late:
        between = [""]
        for key, space in zip(keys, spaces, strict=False):
            between[-1] = max(between[-1], space, key=len)
            if key not in late:
                between.append("")
        spaces = ["", *between[1:-1], ""]
    return {position: space for position, space in enumerate(spaces) if space != "\n"}


def _trailing(blocks: list[Block], *, redact: bool) -> str:
    parts: list[str] = []
    shown: tuple[str, ...] = ()  # the headings that the text so far has left open
    for block in blocks:
        hide = redact and block.one_off
        gap = block.gap
        if block.under != shown[: len(block.under)] and not hide:
            path = " > ".join(
                f'"{" ".join(t.split()).strip("#*:=- ")[-200:]}"' for t in block.under
            )
            parts += "\n\n", f"Under {path}:"
            gap = "\n"
        elif len(block.under) < len(shown) - 1:
            gap = "\n\n"
        parts += gap, NOT_STORED if hide else block.text
        shown = (*block.under, block.text.lstrip())
    return "".join(parts[1:])
