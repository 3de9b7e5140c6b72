"""Placeholders in an author's instruction. Inserted values are never scanned again."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cuecard.core.errors import MissingStateError, did_you_mean
from cuecard.core.files import Source
from cuecard.core.prompts import Section, Span
from cuecard.core.state import to_text
from cuecard.prompt.config import ReadonlyContext

_LETTER = r"[^\0-/:-@\[-^`{-\x7f]"  # not \w, which lacks the marks of Hindi and Thai
_KEY = rf"(?:app:|user:|temp:)?[^\W\d]{_LETTER}*+(?:\.{_LETTER}++)*+"
_PLACEHOLDER = re.compile(
    rf"\$\{{+|\{{(?P<escaped>\{{{_KEY}\??\}})\}}|\{{(?P<key>{_KEY})(?P<optional>\?)?\}}"
)
_MISSING = object()


class Placeholder(NamedTuple):
    key: str
    optional: bool
    offset: int  # in the template's text


class Template:
    """An instruction string, parsed once."""

    def __init__(
        self,
        text: str,
        source: Source = "the instruction",
        name: str = "instruction",
        *,
        lines: tuple[int, ...] = (),  # for each line of `text`, its line in the source's file
    ) -> None:
        self.text, self.name, self.source, self.lines = text, name, source, lines
        self.placeholders: list[Placeholder] = []
        literals: list[list[str]] = [[]]  # the text before each placeholder, and after the last
        end = 0
        for match in _PLACEHOLDER.finditer(text):
            literals[-1].append(text[end : match.start()])
            end = match.end()
            if not re.sub(r"[{}?:.]", "", match[0]).isidentifier():
                literals[-1].append(match[0])
            elif match["key"]:
                self.placeholders.append(
                    Placeholder(match["key"], bool(match["optional"]), match.start())
                )
                literals.append([])
            else:
                literals[-1].append(match["escaped"])
        literals[-1].append(text[end:])
        self._literals = ["".join(pieces) for pieces in literals]
        self._last: tuple[list[str], Section] | None = None

    def render(self, state: Mapping[str, Any]) -> Section:
        found = [_look_up(state, placeholder.key) for placeholder in self.placeholders]
        pairs = list(zip(self.placeholders, found, strict=True))
        if missing := [p.key for p, value in pairs if value is _MISSING and not p.optional]:
            raise MissingStateError(self._explain(list(dict.fromkeys(missing)), state))
        values = ["" if value is _MISSING else to_text(value) for value in found]
        # The same Section again lets the layout skip splitting it.
        last = self._last
        if last is None or last[0] != values:
            last = self._last = (values, self._section(values))
        return last[1]

    def _section(self, values: list[str]) -> Section:
        text, stored = [self._literals[0]], [self._literals[0]]
        spans: list[Span] = []
        offset = len(self._literals[0])
        for (key, _, _), value, literal in zip(
            self.placeholders, values, self._literals[1:], strict=True
        ):
            if "\n" in value:
                spans.append((offset, offset + len(value)))
            offset += len(value) + len(literal)
            text += value, literal
            stored += (
                f"[{key}, not stored]" if value and key.startswith("temp:") else value,
                literal,
            )
        marked = None if stored == text else "".join(stored)
        return Section(self.name, self.source, "".join(text), marked, tuple(spans))

    def _explain(self, keys: list[str], state: Mapping[str, Any]) -> str:
        hints = "".join(did_you_mean(key, state) for key in keys[:10] if "." not in key)
        key = keys[0]
        return (
            f"{self.source} needs state that is not set: {', '.join(keys)}.{hints}\n"
            f"  To set a key, pass state={{'{key}': ...}} or --state {key}=VALUE.\n"
            f"  To make it optional, write {{{key}?}}.\n"
            f"  To send the braces as text, write {{{{{key}}}}}."
        )


def _look_up(state: Mapping[str, Any], key: str) -> Any:
    """Follow a dotted key through keys and list positions, never through attributes."""
    value: Any = state
    steps = key.split(".")
    while steps:
        if isinstance(value, Mapping):
            # A key may hold dots itself, as after `--state order.total=5`.
            if (rest := ".".join(steps)) in value:
                return value[rest]
            value = value.get(steps.pop(0), _MISSING)
        elif isinstance(value, list) and steps[0].isdecimal() and int(steps[0]) < len(value):
            value = value[int(steps.pop(0))]
        else:
            return _MISSING
    return value


async def inject_session_state(template: str, context: ReadonlyContext) -> str:
    """Fill the placeholders of `template`, for use inside an instruction function."""
    return Template(template, "The template").render(context.state).text
