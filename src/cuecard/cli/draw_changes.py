"""Draws what changed: a line of a prompt, the calls of a session, and what the cache lost."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cuecard.cli.terminal import count, dotted, inert, one_line, styled, usage_text, wrap
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord
from cuecard.prompt.changes import CallChanges, Change

if TYPE_CHECKING:
    from cuecard.runtime.cache_advice import Advice

_STYLES = {"added": ("+", "green", "{+%s+}"), "removed": ("-", "red", "[-%s-]")}
_LONG = 100  # characters of a line in which the eye no longer finds a change
_AROUND = 40  # characters that are kept on each side of a change in such a line
_MOST_CHANGES = 12  # lines shown for one call


def draw_change(change: Change, remark: str = "") -> str:
    """Changed words are highlighted. With no colour, those of a long line are put in brackets."""
    mark, colour, brackets = _STYLES[change.kind]
    text, pieces, done = change.text, [], 0
    is_long = len(text) > _LONG and change.words is not None
    bracketed = is_long and (not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR")))
    for start, end in (*(change.words or ()), (len(text), len(text))):
        same, changed = text[done:start], text[start:end]
        if is_long and change.words and len(same) > 3 * _AROUND:
            same = f"{same[:_AROUND]} … {same[-_AROUND:]}"
        pieces.append(styled(same, fg=colour))
        if changed:
            pieces.append(
                styled(brackets % changed if bracketed else changed, fg=colour, reverse=True)
            )
        done = end
    about = styled(f"  {dotted(change.source, remark)}".rstrip(), dim=True)
    return styled(f"{mark} ", fg=colour) + "".join(pieces) + about


def draw_calls(calls: Sequence[tuple[CallRecord, CallChanges]], advice: "Sequence[Advice]") -> str:
    lines: list[str] = []
    for call, review in calls:
        prompt = call.prompt
        who = prompt.agent if prompt.phase == "reason" else f"{prompt.agent}/{prompt.phase}"
        usage = "" if call.error else usage_text(call.usage, [cost_of(call.model, call.usage)])
        title = styled(f"call {review.call} · turn {call.turn} · {who}", bold=True)
        lines += "", title + styled(f"  {dotted(call.model, usage)}", dim=True)
        lines += [f"  {line}" for line in _changes(review)]
        causes = [f"[{n}]" for n, one in enumerate(advice, 1) if review.call in one.calls]
        lines.append(f"  {_verdict(call, review, causes)}")
    return "\n".join(lines)


def _changes(review: CallChanges) -> Iterator[str]:
    late, changed = {line.text for line in review.late}, {c.text for c in review.changes}
    rows = [
        draw_change(change, "sent late" * (change.kind == "added" and change.text in late))
        for change in review.changes
    ]
    rows += [
        styled(f"= {line.text}", fg="cyan") + styled(f"  {line.source} · sent late", dim=True)
        for line in review.late
        if line.text not in changed
    ]
    yield from rows[:_MOST_CHANGES]
    if more := len(rows[_MOST_CHANGES:]):
        yield styled(f"… and {count(more, 'more line')}, which --json shows", dim=True)
    if review.tools_removed:
        yield styled(f"- tools: {', '.join(review.tools_removed)}", fg="red")
    if review.tools_added:
        yield styled(f"+ tools: {', '.join(review.tools_added)}", fg="green")


def _verdict(call: CallRecord, review: CallChanges, causes: list[str]) -> str:
    if call.error:
        return styled(f"failed: {one_line(call.error, 200)}", fg="red")
    if causes:
        return styled(f"cache missed: see {' '.join(causes)}", fg="yellow")
    if not review.against:
        return styled("first call", dim=True)
    if call.head == "rewritten":
        return styled("the leading message was rewritten", fg="yellow")
    same = "" if review.changes else f": the same prompt as call {review.against}"
    return styled(f"cache kept{same}", dim=True)


def draw_advice(advice: "Sequence[Advice]") -> str:
    width = max(30, min(shutil.get_terminal_size().columns, 120))
    lines = ["", styled("Cache", bold=True)] * bool(advice)
    for number, one in enumerate(advice, 1):
        text = inert(str(one))
        rows = wrap(text, width - 6) if sys.stdout.isatty() else [text]
        lines.append(styled(f"  [{number}] ", fg="yellow") + "\n      ".join(rows))
    return "\n".join(lines)
