"""Draws all that one model call is given, in the order in which it is sent."""

import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from typing import TextIO

import click

from cuecard.cli.terminal import count, dotted, inert, one_line, styled, wrap
from cuecard.core.files import Location
from cuecard.core.messages import AssistantMessage, Message, ToolResult
from cuecard.core.prompts import Prompt, Section, estimate_tokens
from cuecard.prompt.contents import inline, schema_sections, tokens_of, tool_section
from cuecard.prompt.headings import headings
from cuecard.prompt.literals import with_lines

# The author's own words stand out, and a kind of section has the same colour in every prompt.
_COLOURS = {
    "preset": "blue",
    "instruction": "green",
    "replace": "green",
    "guidance": "cyan",
    "suffix": "magenta",
    "tool": "yellow",
    "messages": "white",
}
_OTHERS = ("bright_cyan", "bright_red", "bright_magenta", "bright_yellow", "bright_blue")
_TITLES = {
    "leading": "System message",
    "user": "In a tagged block that ends the messages",
    "late": "System message after the messages",
}
_Box = tuple[Section, int]  # with its tokens


def draw_prompt(prompt: Prompt, stream: TextIO, title: str = "", *, messages: bool = True) -> str:
    """Away from a terminal, lines are not wrapped."""
    prompt = with_lines(prompt)
    placed: dict[str, list[_Box]] = {place: [] for place in _TITLES}
    for index, section in enumerate(prompt.sections):
        placed[prompt.place_of(index)].append((section, section.tokens))
    said = [_message_section(message) for message in prompt.messages] if messages else []
    groups = {
        _TITLES["leading"]: placed["leading"],
        "Tools": [(tool_section(spec), tokens_of(spec)) for spec in prompt.specs],
        "The answer's schema": [
            (s, estimate_tokens(inline(prompt.output_schema))) for s in schema_sections(prompt)
        ],
        "Messages": [(section, section.tokens) for section in said],
        _TITLES["user"]: placed["user"],
        _TITLES["late"]: placed["late"],
    }
    sizes: Counter[str] = Counter()
    for group, boxes in groups.items():
        for section, tokens in boxes:
            sizes["messages" if group == "Messages" else section.name] += tokens
    if said:  # which hold that block
        sizes["messages"] -= sum([tokens for _, tokens in placed["user"]])
    others = cycle(_OTHERS)
    colours = {name: _COLOURS.get(name) or next(others) for name in sizes}
    framed = stream.isatty()
    width = max(30, min(shutil.get_terminal_size().columns, 120)) if framed else 80

    about = dotted(f"{prompt.phase} phase", f"about {count(sizes.total(), 'token')}", title)
    lines = [styled(prompt.agent, bold=True) + styled(f"  {about}", dim=True)]
    if framed and sizes.total():
        lines += _shares(sizes, colours, width)
    if not prompt.sections:
        lines += "", styled("The model gets no system prompt.", dim=True)
    for group, boxes in groups.items():
        lines += ["", styled(group, bold=True)] * bool(boxes)
        for section, tokens in boxes:
            colour = colours.get(section.name) if group != "Messages" else None
            lines += _box(section, tokens, colour, width, framed)
            lines += _outline(section, width) if group != "Messages" else ()
    settings = [f"{name}={inline(value)}" for name, value in prompt.settings.items()]
    facts = {
        "tools": ", ".join(prompt.tools) or "none",
        "model": prompt.model or "none is named, so the environment chooses",
        "settings": ", ".join(settings) or "the defaults",
    }
    lines.append("")
    for name, text in facts.items():
        lines.append(
            styled(f"{name:10}", bold=True) + f"\n{'':10}".join(wrap(inert(text), width - 10))
        )
    return "\n".join(lines)


def _message_section(message: Message) -> Section:
    if isinstance(message, AssistantMessage):
        calls = [f"→ {call.name} {call.arguments}" for call in message.calls]
        return Section("assistant", message.agent, "\n".join(filter(None, [message.text, *calls])))
    parts = [f"[image] {image.name}".rstrip() for image in message.images]
    parts += [f"[PDF] {pdf.name}".rstrip() for pdf in message.pdfs]
    text = "\n".join([message.text, *parts])
    if isinstance(message, ToolResult):
        return Section("result", message.name, text)
    return Section("user", "written by Cuecard" * (message.origin == "runtime"), text)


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


def _box(
    section: Section, tokens: int, colour: str | None, width: int, framed: bool
) -> Iterator[str]:
    """A section, with the number of each line in its file where that is known."""
    name, source, size = section.name, str(section.source), count(tokens, "token")
    below = framed and len(f"╭─ {name}  {source}   {size}") > width  # too narrow for one row
    beside = "" if below else source
    rule = "─" * max(1, width - len(f"╭─ {name}  {beside}  {size}"))
    yield (
        styled("╭─ " if framed else "── ", fg=colour)
        + styled(f"{name}  ", fg=colour, bold=True)
        + f"{inert(beside)} "
        + styled(f"{rule} {size}", dim=True)
    )
    edge = styled("│ ", fg=colour) if framed else ""
    for row in wrap(inert(source), width - 2) * below:
        yield edge + styled(row, dim=True)
    numbers = section.lines if isinstance(section.source, Location) else ()
    digits = len(str(max(numbers, default=0)))
    for index, line in enumerate(section.text.split("\n")):
        number = f"{numbers[index]:>{digits}}  " if index < len(numbers) else ""
        line = inert(line.removesuffix("\r"))
        for row in wrap(line, width - 2 - len(number)) if framed else [line]:
            yield edge + click.style(number, dim=True) + click.style(row, fg=colour)
            number = " " * len(number)


def _outline(section: Section, width: int) -> Iterator[str]:
    if found := headings(section):
        yield styled("   tokens  share  heading", dim=True)
    for heading in found:
        size = f"{heading.tokens:>9,}{heading.tokens / section.tokens:>7.0%}  "
        text = "  " * heading.depth + one_line(heading.text, max(10, width // 2))
        yield size + text + styled(f"  {heading.source}", dim=True)
