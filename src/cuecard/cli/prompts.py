"""Draws a prompt by section, and a session's calls by what changed."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import TextIO

import click

from cuecard.cli.terminal import count, inert, one_line, styled, usage_text, wrap
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.prompt.changes import CallChanges, Line

# The author's own words stand out, and a kind of section has the same colour in every prompt.
_COLOURS = {
    "preset": "blue",
    "instruction": "green",
    "replace": "green",
    "guidance": "cyan",
    "suffix": "magenta",
}
_OTHERS = ("yellow", "bright_cyan", "bright_red", "bright_magenta", "bright_yellow", "bright_blue")
_VERDICTS = {"agent": "new prefix", "tools": "cache in doubt", "unseen": "cache in doubt"}
_MOST_CHANGES = 12  # lines shown for one call


def draw_prompt(prompt: Prompt, stream: TextIO, title: str = "") -> str:
    """Away from a terminal, the text has no margin and is not wrapped, so that it can be copied."""
    sizes: Counter[str] = Counter()
    for section in prompt.sections:
        sizes[section.name] += section.tokens
    others = cycle(_OTHERS)
    colours = {name: _COLOURS.get(name) or next(others) for name in sizes}
    framed = stream.isatty()
    width = max(30, min(shutil.get_terminal_size().columns, 120)) if framed else 80
    about = [f"{prompt.phase} phase", f"about {count(sizes.total(), 'token')}", title]
    lines = [styled(prompt.agent, bold=True) + styled(f"  {_joined(about)}", dim=True)]
    if framed and sizes.total():
        lines += _shares(sizes, colours, width)
    for section in prompt.sections:
        lines += "", *_section(section, colours[section.name], width, framed)
    if not prompt.sections:
        lines += "", styled("The model gets no system prompt.", dim=True)
    tools = wrap(inert(", ".join(prompt.tools)) or "none", width - 7)
    lines += "", styled("tools  ", bold=True) + "\n       ".join(tools)
    return "\n".join(lines)


def _joined(parts: Sequence[str]) -> str:
    return " · ".join(filter(None, parts))


def _shares(sizes: Counter[str], colours: dict[str, str], width: int) -> Iterator[str]:
    bar, done, drawn, total = "", 0, 0, sizes.total()
    for name, size in sizes.items():
        done += size
        end = round(done * width / total)
        bar, drawn = bar + click.style("━" * (end - drawn), fg=colours[name]), end
    yield bar
    legend = ""
    for name, size in sizes.items():
        entry = styled("■", fg=colours[name]) + styled(f" {name} {size / total:.0%}  ", dim=True)
        if legend and len(click.unstyle(legend + entry)) > width:
            yield legend
            legend = ""
        legend += entry
    yield legend


def _section(section: Section, colour: str, width: int, framed: bool) -> Iterator[str]:
    name, source, size = section.name, str(section.source), count(section.tokens, "token")
    below = framed and len(f"╭─ {name}  {source}   {size}") > width  # too narrow for one row
    beside = "" if below else source
    rule = "─" * max(1, width - len(f"╭─ {name}  {beside}  {size}"))
    yield (
        styled("╭─ " if framed else "── ", fg=colour)
        + styled(f"{name}  ", fg=colour, bold=True)
        + f"{inert(beside)} "
        + styled(f"{rule} {size}", dim=True)
    )
    if not framed:
        yield inert(section.text)
        return
    for row in wrap(inert(source), width - 2) * below:
        yield styled("│ ", fg=colour) + styled(row, dim=True)
    for line in inert(section.text).split("\n"):
        for row in wrap(line, width - 2):
            yield click.style(f"│ {row}", fg=colour)


def draw_calls(calls: Sequence[tuple[CallRecord, CallChanges]]) -> str:
    lines: list[str] = []
    for call, review in calls:
        prompt = call.prompt
        who = prompt.agent if prompt.phase == "reason" else f"{prompt.agent}/{prompt.phase}"
        usage = "" if call.error else usage_text(call.usage, [cost_of(call.model, call.usage)])
        title = styled(f"call {review.call} · turn {call.turn} · {who}", bold=True)
        lines += "", title + styled(f"  {_joined([call.model, usage])}", dim=True)
        lines += [f"  {line}" for line in _call(call, review)]
    return "\n".join(lines)


def _call(call: CallRecord, review: CallChanges) -> Iterator[str]:
    if call.error:
        yield styled(f"failed: {one_line(call.error, 200)}", fg="red")
    late, added = {line.text for line in review.late}, {change.text for change in review.changes}
    rows: list[tuple[Line, str]] = [(c, "+" if c.kind == "added" else "-") for c in review.changes]
    rows += [(line, "=") for line in review.late if line.text not in added]
    for line, mark in rows[:_MOST_CHANGES]:
        yield _line(line, mark, "sent late" * (mark != "-" and line.text in late))
    if more := len(rows[_MOST_CHANGES:]):
        yield styled(f"… and {count(more, 'more line')}, which --json shows", dim=True)
    if review.tools_removed:
        yield styled(f"- tools: {', '.join(review.tools_removed)}", fg="red")
    if review.tools_added:
        yield styled(f"+ tools: {', '.join(review.tools_added)}", fg="green")
    if broke := review.broke:
        label = _VERDICTS.get(broke.cause, "cache broken")
        yield f"{styled(label + ':', fg='yellow', bold=True)} {inert(broke.message)}"
        if broke.line:
            yield _line(broke.line, "!")
    elif review.against:
        same = "" if review.changes else f": the same prompt as call {review.against}"
        yield styled(f"cache kept{same}", dim=True)
    else:
        yield styled("first call", dim=True)


def _line(line: Line, mark: str, remark: str = "") -> str:
    colour = {"+": "green", "-": "red", "=": "cyan"}.get(mark, "yellow")
    about = styled(f"  {_joined([line.source, remark])}", dim=True)
    return styled(f"{mark} {line.text}", fg=colour) + about
