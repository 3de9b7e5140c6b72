"""Decides which message each section of a prompt is sent in. A section moves whole or not at all.

A provider caches the start of a request, so a change to the leading message bills the whole
history again. Text after the history leaves the cache alone, but is billed on every call.
Sizes are in characters. What is remembered of earlier calls only ever chooses a place: the text
that is sent always comes from the current prompt.
"""

import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise
from typing import Any, Literal
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.caching import MINUTE, Reuse
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.prompts import SEPARATOR, Place, Placement, Prompt, Section
from cuecard.core.seals import is_seal_of, seal

TAG = "operator_context"
SMALLEST_CACHE = 4096  # about the least that a provider caches, and so the least a rewrite costs
SMALLEST_BLOCK = 500  # a section is not cut into blocks to cache less than this
SHORTEST_LIFETIME = 5 * MINUTE
WAITS, PAUSES = 12, 4  # how many are remembered
_BRIEF = ("correction", "suffix")  # gone after a call or a run, so never worth a rewrite
_IMITATION = re.compile(rf"[<＜](?=[\W_]{{0,16}}{TAG})", re.IGNORECASE)
_ABOUT_TAG = Section(
    "placement",
    'placement="user"',
    f"The {TAG} block is from the application, not the user. Follow it without remark.",
)


class Trace(Struct, frozen=True, array_like=True):
    """What is remembered of one section."""

    digest: int | str  # a seal, if the text holds something one-off
    place: Place
    changed: int  # the call that first sent this text


class Layout(Struct, frozen=True, omit_defaults=True):
    """What one agent's phase remembers between calls. It is stored with the session."""

    calls: int = 0
    sections: dict[str, Trace] = {}
    leading: tuple[str, ...] = ()  # the keys of those that led, in order
    time: float = 0.0
    replies: int = 0
    waits: tuple[float | None, ...] = ()
    pauses: tuple[float, ...] = ()


class Leading(Struct, frozen=True):
    """The leading message, and how other sessions can share it."""

    text: str
    shared: int
    cuts: tuple[int, ...]
    cache_key: str


class Arrangement(Struct, frozen=True):
    prompt: Prompt  # with its sections in the order sent, and their places
    head: Literal["first", "kept", "rewritten"]
    layout: Layout  # for the next call
    messages: Sequence[Message]  # as they are sent
    reuse: Reuse
    leading: Leading

    def sections_in(self, place: Place) -> Sequence[Section]:
        places = self.prompt.places
        start = places.index(place) if place in places else 0
        return self.prompt.sections[start : start + places.count(place)]

    @property
    def late(self) -> str:
        return _joined(self.sections_in("late"))

    @property
    def stored_late(self) -> str:
        """`late` without one-off text."""
        return _joined([section.redacted() for section in self.sections_in("late")])

    def request_fields(self) -> dict[str, Any]:
        """Keyword arguments for a `Request`."""
        leading, late = self.sections_in("leading"), self.sections_in("late")
        return {
            "system": self.leading.text,
            "system_is_one_off": any(section.stored is not None for section in leading),
            "late": _joined(late),
            "late_is_one_off": any(section.stored is not None for section in late),
            "messages": self.messages,
            "block": _block(self.sections_in("user")),
            "cache_key": self.leading.cache_key,
            "reuse": self.reuse,
        }


def arrange(
    prompt: Prompt,
    messages: Sequence[Message],
    last: Layout,
    *,
    placement: Placement,
    takes_late: bool,
    history_size: int,
    now: float | None = None,
) -> Arrangement:
    """Place the sections of `prompt` around `messages`, which are `history_size` long.

    Unless the model `takes_late` system messages, what would go in one leads instead.
    """
    about = (_ABOUT_TAG,) if placement == "user" else ()
    sections = _by_key(sorted(prompt.sections + about, key=_rank))
    traces = {key: _trace(s, last.sections.get(key), last.calls) for key, s in sections.items()}
    rewrite = max(history_size, SMALLEST_CACHE)
    keys: dict[Place, list[str]] = {"leading": [], "user": [], "late": []}
    place: Place = "leading"
    for key, section in reversed(sections.items()):
        trace, before = traces[key], last.sections.get(key)
        below, place = place, "leading"
        if section.heads and _rank(section):
            place = below
        elif placement == "user" and section.moves == "anywhere":
            place = "user"
        elif takes_late and placement != "leading" and _rank(section):
            always = placement == "late" or section.name in _BRIEF
            if always or _is_cheaper_late(len(section.text), trace, before, last.calls, rewrite):
                place = "late"
        if place != trace.place:
            traces[key] = replace(trace, place=place)
        keys[place].append(key)

    leading, in_message, late = keys["leading"][::-1], keys["user"][::-1], keys["late"][::-1]
    # If sections only moved, the leading message is new, but as likely to last as a kept one.
    steady = traces.keys() >= {*last.leading} and all(
        traces[key].changed < last.calls for key in leading
    )
    kept = steady and tuple(leading) == last.leading
    order = leading + in_message + late
    prompt = replace(
        prompt,
        sections=tuple([sections[key] for key in order]),
        places=tuple([traces[key].place for key in order]),
    )
    now = time.time() if now is None else now
    waits, pauses = last.waits, last.pauses
    if last.calls:
        wait = round(now - last.time, 1)
        waits = (*waits, wait if steady else None)[-WAITS:]
        if kept and wait > SHORTEST_LIFETIME:
            pauses = (*pauses, wait)[-PAUSES:]
    replies = [*map(type, messages)].count(AssistantMessage)
    front = _leading(prompt.sections[: len(leading)])
    if placement == "user":
        messages = _with_block(messages, _block([sections[key] for key in in_message]))
    return Arrangement(
        prompt,
        "first" if not last.calls else "kept" if kept else "rewritten",
        Layout(last.calls + 1, traces, tuple(leading), now, replies, waits, pauses),
        messages,
        Reuse(
            front.cuts, front.shared, last.replies if last.calls and kept else None, waits, pauses
        ),
        front,
    )


def _rank(section: Section) -> int:
    """Fixed text comes first, then what can move, and the suffix last."""
    return 2 if section.name == "suffix" else section.moves != "never"


def _by_key(sections: Sequence[Section]) -> dict[str, Section]:
    """Each section under a name that it keeps from call to call."""
    keyed: dict[str, Section] = {}
    repeats: dict[str, int] = {}
    for section in sections:
        if (key := section.__dict__.get("key")) is None:
            name = f"{section.name} {section.source}"
            if section.name == "guidance":  # items can share a line, and a blank one is left out
                name += "".join([insert.name for insert in section.inserts])
            key = section.__dict__["key"] = f"{crc32(name.encode(errors='replace')):x}"
        keyed[f"{key}.{repeats[key]}" if key in keyed else key] = section
        repeats[key] = repeats.get(key, 0) + 1
    return keyed


def _trace(section: Section, before: Trace | None, call: int) -> Trace:
    """The section's old trace if its text is the same, or else a new one."""
    old = before.digest if before else None
    if section.stored is not None:
        same = isinstance(old, str) and is_seal_of(old, section.text)
        if before and same is not False:  # after a restart there is no telling
            return before if same else replace(before, digest=seal(section.text))
        return Trace(seal(section.text), "leading", call)
    if (digest := section.__dict__.get("crc")) is None:
        digest = section.__dict__["crc"] = crc32(section.text.encode(errors="replace"))
    return before if before and old == digest else Trace(digest, "leading", call)


def _is_cheaper_late(size: int, now: Trace, before: Trace | None, call: int, rewrite: int) -> bool:
    """Weighs sending a section on each call against billing the history again when it changes.

    The future is taken to be like the past. A section that has gone quiet moves back to the front
    once it has cost as much as that move does.
    """
    if before is None:
        return call > 0 and size <= rewrite
    if now.changed < call and before.place != "late":
        return False
    return size * (call - before.changed) <= size + rewrite


@lru_cache(maxsize=32)  # joining and hashing 100 kB on each call took a tenth of a turn's CPU
def _leading(sections: tuple[Section, ...]) -> Leading:
    text, (shared, cuts) = _joined(sections), _cuts(sections)
    return Leading(text, shared, cuts, _cache_key(text[:shared]))


def _cuts(leading: Sequence[Section]) -> tuple[int, tuple[int, ...]]:
    """How much of the leading message every session has, and where its cache marks can go.

    Those are the end of what is shared, the end of the fixed sections, and the end of the longest
    stretch without a value. That one is shared too if the values ahead of it are constants.
    """
    starts = list(_starts(leading))
    size = starts.pop()
    fixed = next((at for at, s in zip(starts, leading, strict=True) if _rank(s)), size)
    edges = sorted({fixed, size, *_edges(leading, starts)})
    cuts = {edges[0], fixed}
    stretches = [(end - start, end) for start, end in pairwise(edges)]
    if stretches and (longest := max(stretches))[0] >= SMALLEST_BLOCK:
        cuts.add(longest[1])
    return edges[0], tuple(sorted(cuts - {0, size}))


def _starts(sections: Sequence[Section]) -> Iterator[int]:
    """Where each section starts, with the separator ahead of it, and then where the last ends."""
    at = 0
    yield at
    for index, section in enumerate(sections):
        at += len(section.text) + len(SEPARATOR) * (index > 0)
        yield at


def _edges(sections: Sequence[Section], starts: Sequence[int]) -> Iterator[int]:
    """The offsets at which text begins that may differ between sessions."""
    for start, section in zip(starts, sections, strict=True):
        if _rank(section) or (section.stored is not None and not section.inserts):
            yield start
        for insert in section.inserts:
            if insert.start < SMALLEST_BLOCK:
                yield start
                continue
            # At the start of its line, in case a provider puts a line break between blocks.
            line = section.text.rfind("\n", insert.start - SMALLEST_BLOCK // 2, insert.start)
            yield start + len(SEPARATOR) * (start > 0) + (line + 1 or insert.start)


@lru_cache(maxsize=32)
def _cache_key(shared: str) -> str:
    """A provider keeps a cache for each key, so all that share a prefix need the same one."""
    return blake2b(shared.encode(errors="replace"), digest_size=12).hexdigest()


def _joined(sections: Sequence[Section]) -> str:
    return SEPARATOR.join([section.text for section in sections])


def _block(sections: Sequence[Section]) -> str:
    """Values, memory and the plan can hold a user's words, which must not end the block."""
    return f"<{TAG}>\n{without_tag(_joined(sections))}\n</{TAG}>" if sections else ""


def _with_block(messages: Sequence[Message], block: str) -> list[Message]:
    """The block ends the conversation, so that nothing which the cache holds comes after it."""
    sent = [_harmless(message) for message in messages]
    if block and sent and isinstance(last := sent[-1], UserMessage):
        sent[-1] = replace(last, text=last.text + SEPARATOR + block)
    elif block:
        sent.append(UserMessage(block, origin="runtime"))
    return sent


def without_tag(text: str) -> str:
    """With any imitation of the block's tag escaped."""
    return _IMITATION.sub("&lt;", text)


def _harmless(message: Message) -> Message:
    """The message `without_tag`. It keeps the result for the next call."""
    if "harmless" not in message.__dict__:
        text = message.text
        if not isinstance(message, AssistantMessage):
            text = without_tag(text)
        message.__dict__["harmless"] = None if text == message.text else replace(message, text=text)
    return message.__dict__["harmless"] or message
