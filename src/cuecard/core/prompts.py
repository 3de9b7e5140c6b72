"""A prompt as named sections, and the record of a call that sent one."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.files import Location, Source
from cuecard.core.messages import AssistantMessage, Message, ToolSpec, Usage

SEPARATOR = "\n\n"
NOT_STORED = "[one-off text, not stored]"
Span = tuple[int, int]
Place = Literal["leading", "late", "user"]  # the message that a section is sent in
Placement = Literal["auto", "leading", "late", "user"]  # an agent's rule for choosing one


def estimate_tokens(text: str) -> int:
    """About four bytes of UTF-8 a token: offline, instant and the same for every model."""
    return (len(text if text.isascii() else text.encode(errors="replace")) + 3) // 4


def not_stored(placeholder: str) -> str:
    """What is stored in place of the value of a `temp:` placeholder."""
    return f"[{placeholder.strip('{?}')}, not stored]"


class Insert(Struct, frozen=True):
    """A stretch of a section's text that a placeholder or a function gave."""

    start: int
    end: int
    name: str  # as its author wrote it, such as "{now}" or "recall()"
    source: Source


class Section(Struct, frozen=True, omit_defaults=True, dict=True):
    """A piece of a prompt, and where it came from. It reaches the model whole."""

    name: str
    source: Source
    text: str
    stored: str | None = None  # what to store in place of a text that holds something one-off
    lines: tuple[int, ...] = ()  # for each line of the text, the line of the file that gave it
    inserts: tuple[Insert, ...] = ()
    # Where it may go besides the leading message: "anywhere" includes the user's message.
    moves: Literal["never", "late", "anywhere"] = "never"
    heads: bool = False  # it is the heading of the next section, and goes wherever that does

    def source_at(self, index: int) -> Source:
        """Where the line of the text with this index came from."""
        if isinstance(self.source, Location) and index < len(self.lines):
            return Location(self.source.file, self.lines[index])
        return self.source

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text)

    def with_values(self, values: Mapping[str, str]) -> "Section":
        """With other text for the inserts of these names. Lines and inserts are kept in step."""
        pieces: list[str] = []
        inserts: list[Insert] = []
        lines = list(self.lines)
        end = shift = row = 0
        for insert in self.inserts:
            before, old = self.text[end : insert.start], self.text[insert.start : insert.end]
            new, start = values.get(insert.name, old), insert.start + shift
            pieces += before, new
            inserts.append(replace(insert, start=start, end=start + len(new)))
            row += before.count("\n")
            lines[row + 1 : row + 1 + old.count("\n")] = lines[row : row + 1] * new.count("\n")
            end, shift, row = insert.end, shift + len(new) - len(old), row + new.count("\n")
        text = "".join([*pieces, self.text[end:]])
        return replace(self, text=text, lines=tuple(lines), inserts=tuple(inserts))

    def redacted(self) -> "Section":
        """As it may be stored."""
        if self.stored is None:
            return self
        one_off = [i.name for i in self.inserts if i.name.startswith("{temp:") and i.end > i.start]
        marked = self.with_values({name: not_stored(name) for name in one_off})
        if marked.text == self.stored:
            return replace(marked, stored=None)
        return Section(self.name, self.source, self.stored, moves=self.moves)


class Prompt(Struct, frozen=True, omit_defaults=True):
    """Everything that one model call is told."""

    sections: tuple[Section, ...]
    tools: tuple[str, ...] = ()  # the names of those on offer
    agent: str = ""
    phase: str = "reason"
    specs: tuple[ToolSpec, ...] = ()  # those tools in full
    output_schema: dict[str, Any] | None = None
    model: str = ""  # empty if the keys in the environment are left to choose one
    settings: dict[str, Any] = {}  # those that differ from their defaults
    places: tuple[Place, ...] = ()  # of each section; empty if all lead
    messages: tuple[Message, ...] = ()  # from `explain` only: the history as it will be sent
    source: Source = ""  # of the agent, and so of the schema, the model and the settings
    skipped: tuple[str, ...] = ()  # from `explain` only: tools and agents that hooks would run

    def place_of(self, index: int) -> Place:
        return self.places[index] if self.places else "leading"

    @property
    def text(self) -> str:
        return SEPARATOR.join([section.text for section in self.sections])

    def redacted(self) -> "Prompt":
        return replace(self, sections=tuple([section.redacted() for section in self.sections]))

    def to_json(self) -> dict[str, object]:
        """As users see it, where a source is "file:line"."""
        sections = [
            {
                "name": s.name,
                "source": str(s.source),
                "text": s.text,
                "tokens": s.tokens,
                "place": self.place_of(index),
                "lines": [str(s.source_at(row)) for row in range(s.text.count("\n") + 1)],
            }
            for index, s in enumerate(self.sections)
        ]
        specs = [
            {
                "name": spec.name,
                "source": str(spec.source),
                "description": spec.description,
                "parameters": spec.parameters,
            }
            for spec in self.specs
        ]
        return {
            "text": self.text,
            "sections": sections,
            "tools": list(self.tools),
            "agent": self.agent,
            "phase": self.phase,
            "specs": specs,
            "output_schema": self.output_schema,
            "model": self.model,
            "settings": self.settings,
            "skipped": list(self.skipped),
            "messages": [
                replace(m, native=None) if isinstance(m, AssistantMessage) else m
                for m in self.messages
            ],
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
    version: str = ""  # a hash of the agents' unrendered prompts, tools and settings
    position: int = 0  # how many messages the session had by then
    branch: str = ""  # the call that started this delegate or child; empty for the main agent
    seconds: float = 0.0
