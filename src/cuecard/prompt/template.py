"""Placeholders in an author's instruction. Inserted values are never scanned again."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from cuecard.core.errors import MissingStateError, did_you_mean
from cuecard.core.files import Source
from cuecard.core.prompts import Insert, Section, not_stored
from cuecard.core.state import to_text

_LETTER = r"[^\0-/:-@\[-^`{-\x7f]"  # not \w, which lacks the marks of Hindi and Thai
_KEY = rf"(?:app:|user:|temp:)?[^\W\d]{_LETTER}*+(?:\.{_LETTER}++)*+"
_PLACEHOLDER = re.compile(
    rf"\$\{{+|\{{(?P<escaped>\{{{_KEY}\??\}})\}}|\{{(?P<key>{_KEY})(?P<optional>\?)?\}}"
)
# As other frameworks allow a placeholder to be written, and as code is: `import { name } from`.
_SPACED = re.compile(
    r"\{(?<![${]\{)(?<!import \{)(?<!const \{)(?<!let \{)"  # brace first: `re` skips to it
    rf"\{{?(?= |{_KEY}\?? ) *+"
    rf"(?P<key>{_KEY})(?P<optional>\?)? *+\}}\}}?"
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
        written = Section(name, source, text, lines=lines)
        inserts: list[Insert] = []
        pieces: list[str] = []
        end = row = dropped = 0
        for match in _PLACEHOLDER.finditer(text):
            if not re.sub(r"[{}?:.]", "", match[0]).isidentifier():
                continue
            row += text.count("\n", end, match.start())
            pieces += text[end : match.start()], match["escaped"] or match[0]
            start, end = match.span()
            if match["key"]:
                self.placeholders.append(Placeholder(match["key"], bool(match["optional"]), start))
                at = written.source_at(row)
                inserts.append(Insert(start - dropped, end - dropped, match[0], at))
            else:
                dropped += 2  # an escape's outer braces
        # With each placeholder standing for itself.
        self.unfilled = replace(written, text="".join(pieces) + text[end:], inserts=tuple(inserts))
        self._spaced = [*{found[0]: found for found in _SPACED.finditer(text)}.values()][:100]
        self._last: tuple[dict[str, str], Section] = ({}, self.unfilled)

    def render(self, state: Mapping[str, Any], others: Iterable[object] = ()) -> Section:
        """If a key is missing, the error also names those that the `others` of its prompt lack."""
        values: dict[str, str] = {}
        for (key, optional, _), insert in self._slots():
            if (value := _look_up(state, key)) is _MISSING and not optional:
                raise MissingStateError(_how_to_set([self, *others], state))
            values[insert.name] = "" if value is _MISSING else to_text(value)
        for found in self._spaced:
            if found["optional"] or found["key"].partition(".")[0] in state:
                meant = f"{{{found['key']}{found['optional'] or ''}}}"
                _warn_once(str(self.source), found[0], meant)
        # The same Section again is quicker to compare and to store.
        if (last := self._last)[0] != values:
            last = self._last = (values, self._filled(values))
        return last[1]

    def _slots(self) -> Iterable[tuple[Placeholder, Insert]]:
        return zip(self.placeholders, self.unfilled.inserts, strict=True)

    def missing(self, state: Mapping[str, Any]) -> list[tuple[str, Source]]:
        return [
            (key, insert.source)
            for (key, optional, _), insert in self._slots()
            if not optional and _look_up(state, key) is _MISSING
        ]

    def _filled(self, values: dict[str, str]) -> Section:
        section = self.unfilled.with_values(values)
        one_off = [name for name, value in values.items() if value and name.startswith("{temp:")]
        marked = one_off and section.with_values({name: not_stored(name) for name in one_off})
        return replace(section, stored=marked.text if marked else None)


@lru_cache(maxsize=1024)
def _warn_once(source: str, written: str, meant: str) -> None:
    logging.getLogger("cuecard").warning(
        "%s: %s is sent as it is. To fill it from the state, write %s.", source, written, meant
    )


def _how_to_set(texts: Iterable[object], state: Mapping[str, Any]) -> str:
    missing = [pair for text in texts if isinstance(text, Template) for pair in text.missing(state)]
    keys = list(dict(missing))
    hints = "".join(did_you_mean(key, state) for key in keys[:10] if "." not in key)
    key, source = missing[0]
    return (
        f"{source} needs state that is not set: {', '.join(keys)}.{hints}\n"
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


class HasState(Protocol):
    """Such as a `ReadonlyContext`."""

    @property
    def state(self) -> Mapping[str, Any]: ...


async def inject_session_state(template: str, context: HasState) -> str:
    """Fill the placeholders of `template`, for use inside an instruction function."""
    return Template(template, "The template").render(context.state).text
