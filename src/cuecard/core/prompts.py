"""A prompt as named sections, and the record of a call that sent one."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.messages import Usage

SEPARATOR = "\n\n"
NOT_STORED = "[one-off text, not stored]"
Span = tuple[int, int]


def estimate_tokens(text: str) -> int:
    """About four bytes of UTF-8 a token: offline, instant and the same for every model."""
    return (len(text.encode(errors="replace")) + 3) // 4


class Section(Struct, frozen=True, omit_defaults=True, dict=True):
    """A piece of a prompt, and where it came from: `file:line`, or a short description."""

    name: str
    source: str
    text: str
    stored: str | None = None  # what to store in place of a text that holds something one-off
    values: tuple[Span, ...] = ()  # inserted values of several lines, which are never split

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text)

    def redacted(self) -> "Section":
        return self if self.stored is None else Section(self.name, self.source, self.stored)


class Prompt(Struct, frozen=True, omit_defaults=True):
    """Everything that one model call is told."""

    sections: tuple[Section, ...]
    tools: tuple[str, ...] = ()  # the names of those on offer
    agent: str = ""
    phase: str = "reason"

    @property
    def text(self) -> str:
        return SEPARATOR.join([section.text for section in self.sections])

    def redacted(self) -> "Prompt":
        return replace(self, sections=tuple([section.redacted() for section in self.sections]))

    def to_json(self) -> dict[str, object]:
        sections = [
            {"name": s.name, "source": s.source, "text": s.text, "tokens": s.tokens}
            for s in self.sections
        ]
        return {
            "text": self.text,
            "sections": sections,
            "tools": list(self.tools),
            "agent": self.agent,
            "phase": self.phase,
        }


class CallRecord(Struct, frozen=True, omit_defaults=True):
    """One model call of a session. Stored records hold no suffix and no `temp:` value."""

    turn: int  # from 1
    prompt: Prompt
    model: str
    time: float  # seconds since the epoch
    late: str = ""  # the system message after the history; its lines were not in the leading one
    head: Literal["first", "kept", "rewritten"] = "first"  # the leading message, against the last
    usage: Usage = Usage()
    error: str = ""
