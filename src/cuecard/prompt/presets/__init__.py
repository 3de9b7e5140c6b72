"""The built-in presets: the text files in this folder, and how their slots are filled.

A preset is paragraphs. One that is just a `{{slot}}`, with or without a heading, is left out
when the slot is empty. A slot may also stand within a line.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import replace

from cuecard.core.files import Location
from cuecard.core.prompts import SEPARATOR, Prompt, Section

Slots = Mapping[str, Sequence[Section]]
_Parts = list[tuple[Section | None, str]]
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


def _parse(template: Section, inline: Mapping[str, str]) -> _Parts:
    """Each stretch of the template's own text, with the slot that it heads, if any."""
    parts: list[tuple[int, str, str]] = []
    line = 1
    for paragraph in template.text.split(SEPARATOR):
        if headed := _HEADED_SLOT.fullmatch(paragraph):
            parts.append((line, headed["heading"] or "", headed["slot"]))
        elif parts and not parts[-1][2]:
            parts[-1] = parts[-1][0], parts[-1][1] + SEPARATOR + paragraph, ""
        else:
            parts.append((line, paragraph, ""))
        line += paragraph.count("\n") + 2
    file = template.source.file if isinstance(template.source, Location) else ""
    parsed: _Parts = []
    for line, text, slot in parts:
        filled = _SLOT.sub(lambda found: inline.get(found["slot"], ""), text)
        own = replace(_at("preset", file, line, filled), heads=bool(slot))
        parsed.append((own if text or not slot else None, slot))
    return parsed


@lru_cache(maxsize=1024)
def _preset(name: str, agent_name: str) -> _Parts:
    return _parse(builtin(name), {"agent_name": agent_name})


def _filled(own: Section | None, slot: str, slots: Slots) -> Sequence[Section]:
    """One part's sections: none if its slot is empty."""
    content = slots.get(slot, ())
    if not own or (slot and not content):
        return content
    moves = content[0].moves if content else own.moves
    return own if moves == own.moves else replace(own, moves=moves), *content


def fill(
    name: str, agent_name: str, slots: Slots, lasting: Sequence[Section] = ()
) -> list[Section]:
    """A preset with its slots filled. `lasting` goes ahead of memory, which tends to change."""
    sections: list[Section] = []
    for own, slot in _preset(name, agent_name):
        if slot == "memory":
            sections += lasting
        sections += _filled(own, slot, slots)
    return sections


def fill_text(template: str, values: Mapping[str, str]) -> str:
    """A preset or a user's template, filled, as plain text."""
    slots = {slot: [Section(slot, "", value)] for slot, value in values.items() if value}
    parts = [_filled(*part, slots) for part in _parse(Section("", "", template), values)]
    return SEPARATOR.join(["\n".join([section.text for section in part]) for part in parts if part])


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
