"""The built-in presets: the text files in this folder, and how their slots are filled.

A preset is paragraphs. One that is just a `{{slot}}`, with or without a heading, is left out
when the slot is empty. A slot may also stand within a line.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import replace

from cuecard.core.files import Location
from cuecard.core.prompts import SEPARATOR, Prompt, Section

Slots = Mapping[str, Sequence[Section]]
_SLOT = re.compile(r"\{\{ ?(?P<slot>\w+)(?P<optional>\?)? ?\}\}")
_HEADED_SLOT = re.compile(rf"(?:(?P<heading>#.*|.*:)\n)?{_SLOT.pattern}")


@cache
def builtin(name: str) -> Section:
    """One file of this folder, with its slots unfilled."""
    text = Path(__file__).with_name(f"{name}.md").read_text(encoding="utf-8").strip()
    return _at(name, f"cuecard/prompt/presets/{name}.md", 1, text)


def _at(name: str, file: str, line: int, text: str) -> Section:
    lines = tuple(range(line, line + text.count("\n") + 1))
    return Section(name, Location(file, line), text, lines=lines)


@lru_cache(maxsize=256)
def _parse(template: str, file: str) -> list[tuple[Section | None, str]]:
    """Each stretch of the template's own text, with the slot that it heads, if any."""
    parts: list[tuple[int, str, str]] = []
    line = 1
    for paragraph in template.split(SEPARATOR):
        if headed := _HEADED_SLOT.fullmatch(paragraph):
            parts.append((line, headed["heading"] or "", headed["slot"]))
        elif parts and not parts[-1][2]:
            parts[-1] = parts[-1][0], parts[-1][1] + SEPARATOR + paragraph, ""
        else:
            parts.append((line, paragraph, ""))
        line += paragraph.count("\n") + 2
    return [
        (_at("preset", file, line, text) if text or not slot else None, slot)
        for line, text, slot in parts
    ]


def _fill(template: str, file: str, slots: Slots) -> Iterator[tuple[str, list[Section]]]:
    """Each part's slot, and its sections: none if the slot is empty."""

    def inline(found: re.Match[str]) -> str:
        return SEPARATOR.join([section.text for section in slots.get(found["slot"], ())])

    for own, slot in _parse(template, file):
        content = list(slots.get(slot, ()))
        if own and (content or not slot):
            moves = content[0].moves if content else "never"
            text = _SLOT.sub(inline, own.text)
            content.insert(0, replace(own, text=text, moves=moves, heads=bool(slot)))
        yield slot, content


def fill(
    name: str, agent_name: str, slots: Slots, lasting: Sequence[Section] = ()
) -> list[Section]:
    """A preset with its slots filled. `lasting` goes ahead of memory, which tends to change."""
    preset = builtin(name)
    assert isinstance(preset.source, Location)
    slots = {**slots, "agent_name": [Section("preset", "", agent_name)]}
    sections: list[Section] = []
    for slot, content in _fill(preset.text, preset.source.file, slots):
        sections += [*lasting, *content] if slot == "memory" else content
    return sections


def fill_text(template: str, values: Mapping[str, str]) -> str:
    """A preset or a user's template, filled, as plain text."""
    slots = {slot: [Section(slot, "", value)] for slot, value in values.items() if value}
    parts = [content for _, content in _fill(template, "", slots) if content]
    return SEPARATOR.join(["\n".join([section.text for section in part]) for part in parts])


def slots_in(template: str) -> dict[str, bool]:
    """Each slot of a template, and whether it is written as optional: `{{name?}}`."""
    return {name: bool(optional) for name, optional in _SLOT.findall(template)}


def build_system_prompt(extra: str = "", planning: bool = False, name: str = "Agent") -> str:
    """The default prompt as text, with `extra` as it is."""
    slots = {
        "planning": [builtin("planning")] if planning else [],
        "user_instructions": [Section("instruction", "extra", extra)] if extra.strip() else [],
    }
    return Prompt(tuple(fill("reason", name, slots))).text
