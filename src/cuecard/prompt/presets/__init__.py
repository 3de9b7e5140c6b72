"""The built-in presets: the text files in this folder, and how their slots are filled.

A preset is paragraphs. One that ends in a `{{slot}}` line is left out, heading and all,
when the slot is empty.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from cuecard.core.prompts import SEPARATOR, Prompt, Section

Slots = Mapping[str, Sequence[Section]]
_SLOT = re.compile(r"^\{\{(\w+)\}\}\Z", re.MULTILINE)
_ANY_SLOT = re.compile(r"\{\{ ?(\w+)(\?)? ?\}\}")
_HEADED_SLOT = re.compile(rf"(?:#.*\n|.*:\n)?{_ANY_SLOT.pattern}")


@cache
def builtin(name: str) -> Section:
    """One file of this folder, with its slots unfilled."""
    text = Path(__file__).with_name(f"{name}.md").read_text(encoding="utf-8")
    return Section(name, f"cuecard/prompt/presets/{name}.md", text.strip())


@lru_cache(maxsize=1024)
def _parts(name: str, agent_name: str) -> list[tuple[Section | None, str]]:
    """Each stretch of the preset's own text, with the slot that it heads, if any."""
    file, line = builtin(name), 1
    parts: list[tuple[Section | None, str]] = []
    for paragraph in file.text.split(SEPARATOR):
        slot = _SLOT.search(paragraph)
        text = paragraph[: slot.start()].rstrip() if slot else paragraph
        text, source = text.replace("{{agent_name}}", agent_name), f"{file.source}:{line}"
        if not slot and parts and not parts[-1][1] and (before := parts[-1][0]):
            parts[-1] = (Section("preset", before.source, before.text + SEPARATOR + text), "")
        else:
            parts.append(
                (Section("preset", source, text) if text else None, slot[1] if slot else "")
            )
        line += paragraph.count("\n") + 2
    return parts


def fill(
    name: str, agent_name: str, slots: Slots, lasting: Sequence[Section] = ()
) -> list[Section]:
    """A preset with its slots filled. `lasting` goes ahead of memory, which tends to change."""
    sections: list[Section] = []
    for own, slot in _parts(name, agent_name):
        if slot == "memory":
            sections += lasting
        content = slots.get(slot, ())
        if own and (content or not slot):
            sections.append(own)
        sections += content
    return sections


def slots_in(template: str) -> dict[str, bool]:
    """Each slot of a template, and whether it is written as optional: `{{name?}}`."""
    return {name: bool(optional) for name, optional in _ANY_SLOT.findall(template)}


def fill_text(template: str, values: Mapping[str, str]) -> str:
    """A preset or a user's template as plain text. Here a slot may also stand within a line."""
    kept = [
        paragraph
        for paragraph in template.split(SEPARATOR)
        if not (slot := _HEADED_SLOT.fullmatch(paragraph)) or values.get(slot[1])
    ]
    return _ANY_SLOT.sub(lambda slot: values.get(slot[1], ""), SEPARATOR.join(kept))


def build_system_prompt(extra: str = "", planning: bool = False, name: str = "Agent") -> str:
    """The default prompt as text, with `extra` as it is."""
    slots = {
        "planning": [builtin("planning")] if planning else [],
        "user_instructions": [Section("instruction", "extra", extra)] if extra.strip() else [],
    }
    return Prompt(tuple(fill("reason", name, slots))).text
