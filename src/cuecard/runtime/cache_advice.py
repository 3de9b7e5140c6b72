"""Says why model calls missed the provider's cache, what that cost, and which edit would save it.

It works from the records of calls, so it serves a stored session and a running program alike.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.caching import HOUR, MINUTE, cache_rules
from cuecard.core.files import Location, Source
from cuecard.core.offline import is_offline
from cuecard.core.prices import cost_of_miss
from cuecard.core.prompts import CallRecord, Insert, Place, Section, estimate_tokens

if TYPE_CHECKING:
    from cuecard.sessions.base import SessionKey, SessionService

WORTH_SHARING = 256  # tokens; less shared text than this is not worth an edit
WORTH_A_NOTICE = 10_000  # tokens that one cause has wasted, in more than one call
OTHER_SESSIONS = 5  # that a stored session is compared with
WATCHED_SESSIONS = 128
_CLOCK = re.compile(r"(?:^|[\W_])(?:now|time|timestamp|datetime|clock)\??\}$")

Cause = Literal[
    "changed",  # text in the leading message, during a session
    "differs",  # text in the leading message, between sessions
    "moved",  # a section left the leading message or went back to it
    "tools",
    "model",
    "agent",
    "history",
    "pause",
    "minimum",
]
_Slot = tuple[str, str, str]


class Advice(Struct, frozen=True):
    """One cause of missed cache, over all the calls that it affected."""

    cause: Cause
    problem: str
    edit: str = ""  # empty where there is nothing to do
    name: str = ""  # of the placeholder, function or section at fault
    source: Source = ""
    calls: tuple[int, ...] = ()  # their places in the session, from 1
    tokens: int = 0  # about how many were billed in full that the cache could have given
    cost: float | None = None  # what that added in US dollars, where the price is known

    def __str__(self) -> str:
        place = f"{self.source}: " if self.source else ""
        calls = f"{len(self.calls)} call{'s' * (len(self.calls) != 1)}"
        price = f" (${self.cost:.{2 if self.cost >= 1 else 4}f})" if self.cost else ""
        waste = f"About {self.tokens:,} tokens missed the cache in {calls}{price}."
        return place + " ".join(filter(None, [self.problem, waste * bool(self.tokens), self.edit]))

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__struct_fields__}
        return fields | {"source": str(self.source), "calls": list(self.calls), "text": str(self)}


class _Miss(Struct, frozen=True):
    """Advice for one call. Its price and its line are looked up only when it is shown."""

    advice: Advice
    call: CallRecord
    section: Section | None = None  # that holds the text at fault
    resent: int = 0  # tokens that the edit would have billed in full on every call

    @property
    def key(self) -> tuple[object, ...]:
        advice = self.advice
        return advice.cause, advice.name, advice.source, advice.edit, self.call.prompt.agent

    def edit_pays(self, wasted: int, calls: Counter[str]) -> bool:
        """Whether the edit costs less than `wasted`, over so many `calls` of each agent."""
        return not self.resent or self.resent * calls[self.call.prompt.agent] < wasted


def advise(calls: Sequence[CallRecord], others: Sequence[CallRecord] = ()) -> list[Advice]:
    """What a session's `calls` lost, dearest first. `others` are calls of other sessions."""
    found: dict[tuple[object, ...], list[_Miss]] = {}
    latest: dict[_Slot, CallRecord] = {}
    speaker: dict[str, CallRecord] = {}  # the latest call of each branch
    counts: Counter[str] = Counter()
    for number, call in enumerate(calls, 1):
        if not _could_be_cached(call):
            continue
        counts[call.prompt.agent] += 1
        if last := latest.get(_slot(call)):
            misses = list(_within_session(last, call))
        else:
            misses = [*_first_call(speaker.get(call.branch), call), *_between(others, call)]
        for miss in misses:
            numbered = replace(miss, advice=replace(miss.advice, calls=(number,)))
            found.setdefault(miss.key, []).append(numbered)
        latest[_slot(call)] = speaker[call.branch] = call
    summed = [_summed(misses, counts) for misses in found.values()]
    return sorted(summed, key=lambda advice: -advice.tokens)


async def advise_stored(
    store: "SessionService", key: "SessionKey", calls: Sequence[CallRecord]
) -> list[Advice]:
    """`advise` on a stored session's `calls`, against the app's most recent other sessions."""
    others: list[CallRecord] = []
    for info in await store.list_sessions(app_name=key.app_name, limit=OTHER_SESSIONS + 1):
        if (info.user_id, info.id) != (key.user_id, key.session_id):
            others += await store.get_calls(**info.ids, turn=1, limit=4)
    return advise(calls, others)


def advise_template(instruction: Section, changing: Collection[str] = ()) -> list[Advice]:
    """What an instruction's placeholders will cost, as far as its text alone can tell.

    `instruction` is unfilled. `changing` names the inserts that are known to change in a session.
    """
    if instruction.tokens < WORTH_SHARING:
        return []
    found: dict[str, Advice] = {}
    for insert in instruction.inserts:
        name, rest = insert.name, estimate_tokens(instruction.text[insert.end :])
        edit = _move(instruction, name)
        if name in changing or name.startswith("{temp:") or _CLOCK.search(name):
            cause: Cause = "changed"
            problem = f"Whenever {name} changes, the whole conversation misses the cache."
            edit += ' Unless the model obeys a late system message, also set placement="user".'
        elif rest >= WORTH_SHARING and not name.startswith("{app:"):
            cause = "differs"
            problem = (
                f"If {name} differs between sessions, they cannot share the cache for the "
                f"{rest:,} tokens after it."
            )
        else:
            continue
        found.setdefault(name, Advice(cause, problem, edit, name, insert.source))
    return list(found.values())


class WasteWatcher:
    """Follows a running program's calls, and speaks once for each agent that wastes its cache."""

    def __init__(self) -> None:
        self._latest: dict[tuple[object, _Slot], CallRecord] = {}
        self._first: dict[tuple[str, str], CallRecord] = {}  # of the newest session
        self._misses: dict[tuple[object, ...], Advice] = {}
        self._calls: Counter[str] = Counter()  # of each agent
        self._told: set[str] = set()

    def observe(self, session: object, call: CallRecord) -> str | None:
        """Take in a call as it is stored. Gives the notice, if this is the time for it."""
        agent = call.prompt.agent
        if agent in self._told or is_offline() or not _could_be_cached(call):
            return None
        self._calls[agent] += 1
        last = self._latest.pop((session, _slot(call)), None)
        self._latest[session, _slot(call)] = call
        if len(self._latest) > WATCHED_SESSIONS:
            del self._latest[next(iter(self._latest))]
        misses: list[_Miss] = []
        if call.head == "first":
            other = self._first.get((agent, call.prompt.phase))
            self._first[agent, call.prompt.phase] = call
            misses += _between([other] if other else [], call)
        elif last and (call.head == "rewritten" or last.prompt.specs != call.prompt.specs):
            misses += _within_session(last, call)
        for miss in misses:
            if miss.advice.edit and miss.advice.tokens and miss.advice.cause != "pause":
                total = self._misses.get(miss.key) or replace(miss.advice, tokens=0)
                tokens, calls = total.tokens + miss.advice.tokens, (*total.calls, 0)
                total = self._misses[miss.key] = replace(total, tokens=tokens, calls=calls)
                is_real = tokens >= WORTH_A_NOTICE and len(calls) > 1
                if is_real and miss.edit_pays(tokens, self._calls):
                    self._told.add(agent)
                    return str(_summed([replace(miss, advice=total)], self._calls))
        return None


def _slot(call: CallRecord) -> _Slot:
    return call.prompt.agent, call.prompt.phase, call.branch


def _could_be_cached(call: CallRecord) -> bool:
    """A model that promises no lifetime caches by itself, whatever the setting."""
    is_off = call.prompt.settings.get("cache") == "off" and cache_rules(call.model).lifetime
    return not (call.error or is_off)


def _summed(misses: list[_Miss], calls: Counter[str]) -> Advice:
    first, section = misses[0].advice, misses[0].section
    tokens = sum([miss.advice.tokens for miss in misses])
    if section:
        from cuecard.prompt.literals import located

        inserts = located(section).inserts
        source = next((insert.source for insert in inserts if insert.name == first.name), None)
        first = replace(first, source=source or first.source)
    costs = [cost_of_miss(m.call.model, m.advice.tokens, m.call.usage) for m in misses]
    return replace(
        first,
        calls=tuple([number for miss in misses for number in miss.advice.calls]),
        edit=first.edit if misses[0].edit_pays(tokens, calls) else "",
        tokens=tokens,
        cost=None if None in costs else sum(filter(None, costs)),
    )


def _placed(call: CallRecord, place: Place) -> list[Section]:
    sections = call.prompt.sections
    places = call.prompt.places or ("leading",) * len(sections)
    return [section for section, at in zip(sections, places, strict=True) if at == place]


def _size(call: CallRecord) -> int:
    """The tokens of a call that a cache could hold."""
    leading = sum([section.tokens for section in _placed(call, "leading")])
    after = sum([section.tokens for section in call.prompt.sections]) - leading
    return max(call.usage.input - after, leading)


def _lost(last: CallRecord, call: CallRecord) -> int:
    """The tokens that `call` repeats from `last`, and that the provider did not read back."""
    return max(0, min(_size(last), _size(call)) - call.usage.cache_read)


def _too_short(call: CallRecord) -> Iterator[_Miss]:
    minimum = cache_rules(call.model).minimum
    if _size(call) < minimum and not call.usage.cache_read:
        problem = f"The request is shorter than the {minimum:,} tokens that {call.model} caches."
        yield _Miss(Advice("minimum", problem), call)


def _first_call(before: CallRecord | None, call: CallRecord) -> Iterator[_Miss]:
    yield from _too_short(call)
    if before:
        own = sum([section.tokens for section in _placed(before, "leading")])
        history = min(_size(before) - own, _lost(before, call))
        problem = "Another agent or phase took over, with a prompt and a cache of its own."
        yield _Miss(Advice("agent", problem, tokens=history), call)


def _within_session(last: CallRecord, call: CallRecord) -> Iterator[_Miss]:
    """Each reason why `call` could not read what `last` left. The first one bears the cost."""
    lost = _lost(last, call)
    misses = list(_too_short(last))
    if last.model != call.model:
        problem = f"The model changed from {last.model} to {call.model}, which has its own cache."
        misses.append(_Miss(Advice("model", problem), call))
    missed = lost > _size(last) // 10  # a provider caches in steps, and can hide a tool for free
    if missed and (tools := _changed_tools(last, call)):
        misses.append(_Miss(tools, call))
    restarts = call.head == "first"  # after a summary, or after a call of the first release
    if restarts and last.version:
        misses.append(_Miss(Advice("history", "The history was summarised."), call))
    elif call.head == "rewritten" or (restarts and last.prompt.text != call.prompt.text):
        misses.append(_rewrite(last, call))
    if missed and (pause := _pause(last, call)):
        misses.append(_Miss(pause, call))
    for miss in misses:
        if miss.advice.cause != "minimum" or not call.usage.cache_read:
            yield replace(miss, call=call, advice=replace(miss.advice, tokens=lost))
            lost = 0


def _changed_tools(last: CallRecord, call: CallRecord) -> Advice | None:
    old, new = ({spec.name: spec for spec in c.prompt.specs} for c in (last, call))
    names = {*last.prompt.tools} ^ {*call.prompt.tools}
    names |= {name for name in old.keys() & new.keys() if old[name] != new[name]}
    if not names:
        return None
    name = min(names)
    spec = new.get(name) or old.get(name)
    problem = f"The tools on offer changed ({', '.join(sorted(names))}), and they come first."
    edit = "Offer the same tools all through a session, and let a tool refuse when it must not run."
    return Advice("tools", problem, edit, name, spec.source if spec else "")


def _pause(last: CallRecord, call: CallRecord) -> Advice | None:
    rules, wait = cache_rules(call.model), call.time - last.time
    if not 0 < rules.lifetime < wait:
        return None
    problem = (
        f"A pause was longer than the {rules.lifetime // MINUTE} minutes that the cache lives."
    )
    if wait > rules.long_lifetime or call.prompt.settings.get("cache") == "long":
        return Advice("pause", problem)
    hours = rules.long_lifetime // HOUR
    edit = (
        f'If that is usual, set cache="long" in the model\'s settings: it keeps the cache for '
        f"{hours} hour{'s' * (hours > 1)}, and doubles the price of writing to it."
    )
    return Advice("pause", problem, edit)


def _rewrite(last: CallRecord, call: CallRecord) -> _Miss:
    """Why the leading message is not the one that `last` sent."""
    led, leads = _placed(last, "leading"), _placed(call, "leading")
    old, new = next(_differing(led, leads), (None, None))
    if old and new and _same(old, new) and not _gained(new, led, leads):
        inserts = _changed_inserts(old, new)
        if not inserts and new.moves == "never":
            row = next(_differing_rows(old.text, new.text))
            problem = f"The text of the {new.name} changed, ahead of the whole conversation."
            return _Miss(Advice("changed", problem, "", new.name, new.source_at(row)), call)
        return _changed(call, new, inserts, old)
    if not (section := new if new and _gained(new, led, leads) > 0 else old):
        return _one_off(call, leads)
    if _gained(section, _placed(last, "late"), _placed(call, "late")):
        way = "back to the front" if section is new else "after the history"
        problem = f"The {section.name} moved {way}, where it now costs less."
        return _Miss(Advice("moved", problem, "", section.name, section.source), call)
    return _changed(call, section, [], how="came or went")


def _differing(
    old: Sequence[Section], new: Sequence[Section]
) -> Iterator[tuple[Section | None, Section | None]]:
    return ((a, b) for a, b in zip_longest(old, new) if not (a and b and a.text == b.text))


def _differing_rows(old: str, new: str) -> Iterator[int]:
    rows = enumerate(zip_longest(old.split("\n"), new.split("\n")))
    return (row for row, (a, b) in rows if a != b)


def _same(old: Section, new: Section) -> bool:
    comparable = type(old.source) is type(new.source)  # the first release stored places as text
    return old.name == new.name and (old.source == new.source or not comparable)


def _gained(section: Section, old: Sequence[Section], new: Sequence[Section]) -> int:
    """How many more like it are in `new`. The items of one list have one name and one line."""
    return sum([_same(section, s) for s in new]) - sum([_same(section, s) for s in old])


def _changed_inserts(old: Section, new: Section) -> list[Insert]:
    return [
        b
        for a, b in zip(old.inserts, new.inserts, strict=False)
        if a.name == b.name and old.text[a.start : a.end] != new.text[b.start : b.end]
    ]


def _one_off(call: CallRecord, leads: list[Section]) -> _Miss:
    """The stored texts are the same, so any text that is not stored may be what changed."""
    suspects = [
        (section, [insert for insert in section.inserts if insert.name.startswith("{temp:")])
        for section in leads
        if "not stored]" in section.text
    ]
    if not suspects:
        return _Miss(Advice("changed", "The leading message changed."), call)
    miss = _changed(call, *suspects[0])
    names = " or ".join([name for suspect in suspects for name in _names(*suspect)])
    return replace(miss, advice=replace(miss.advice, problem=_problem(names, "changed")))


def _names(section: Section, inserts: list[Insert]) -> list[str]:
    return list(dict.fromkeys([insert.name for insert in inserts])) or [f"the {section.name}"]


def _problem(names: str, how: str) -> str:
    subject = "T" + names[1:] if names.startswith("the ") else names
    return f"{subject} {how} in the leading message, ahead of the conversation."


def _changed(
    call: CallRecord,
    section: Section,
    inserts: list[Insert],
    old: Section | None = None,
    how: str = "changed",
) -> _Miss:
    names = " and ".join(_names(section, inserts))
    has_block = any(s.name == "placement" for s in call.prompt.sections)
    can_move = has_block or _takes_late(call)
    also = "" if can_move else f' On {call.model}, also set placement="user".'
    edit, resent = "", 0
    if section.name == "suffix":
        if not _takes_late(call):
            edit = f"Give its text to `guidance` as a `temp:` value, which is not stored.{also}"
    elif section.moves == "never":
        edit = (_move(section, names) + also * (not _is_script(section))) * bool(inserts)
    elif _is_script(section):
        edit = "Use a model that obeys a system message after the conversation." * bool(inserts)
    elif section.name == "guidance" and old and _common([old], [section], 0) >= WORTH_SHARING:
        edit = f"Move the fixed text of this guidance to the instruction.{also}"
    else:
        resent = section.tokens
        if _takes_late(call):
            edit = 'Set placement="late" to send it after the conversation.'
        elif section.moves == "anywhere":
            edit = 'Set placement="user" to send it after the conversation.'
        else:
            edit = 'Set placement="late", if the model obeys a late system message.'
    name, source = (
        (inserts[0].name, inserts[0].source) if inserts else (section.name, section.source)
    )
    return _Miss(Advice("changed", _problem(names, how), edit, name, source), call, section, resent)


def _takes_late(call: CallRecord) -> bool:
    from cuecard.models.profiles import profile_for

    return bool(call.late or profile_for(call.model).late_system)


def _is_script(section: Section) -> bool:
    return isinstance(section.source, Location) and section.source.file.endswith(".agent")


def _move(section: Section, name: str) -> str:
    if _is_script(section):
        return f"Move the passage with {name} to the end of the topic's reasoning instructions."
    if name.startswith("{"):
        return f"Move the passage with {name} from the instruction to `guidance`."
    return f"Keep the fixed text in the instruction, and return the rest of {name} from `guidance`."


def _between(others: Sequence[CallRecord], call: CallRecord) -> Iterator[_Miss]:
    """Text that a first call shares with another session's, but only after text that differs."""
    leads = _placed(call, "leading")
    for other in others:
        alike = (_slot(other)[:2], other.version) == (_slot(call)[:2], call.version)
        led = _placed(other, "leading")
        old, new = next(_differing(led, leads), (None, None)) if alike else (None, None)
        if not (old and new and _same(old, new) and (inserts := _changed_inserts(old, new))):
            continue
        name, source = inserts[0].name, inserts[0].source
        ours, theirs = leads[leads.index(new) :], led[led.index(old) :]
        is_placeholder = name.startswith("{")  # or else a function, with fixed text of its own
        size = sum([s.tokens for s in ours[1:]]) + estimate_tokens(
            new.text[inserts[0].end if is_placeholder else 0 :]
        )
        if (
            size < WORTH_SHARING
            or (tokens := _common(theirs, ours, inserts[0].start)) < WORTH_SHARING
        ):
            continue
        if call.usage.cache_read < _size(call) - tokens // 2:
            where = "ahead of" if is_placeholder else "and is cached as one with"
            problem = f"{name} differs between sessions, {where} text that they share."
            edit = _move(new, name)
            if new.moves != "never" and not _is_script(new):
                edit = "Move the text that they share to the instruction."
            # Sessions that are further apart than the cache lives had nothing to lose.
            tokens *= not 0 < cache_rules(call.model).lifetime < abs(call.time - other.time)
            yield _Miss(Advice("differs", problem, edit, name, source, tokens=tokens), call, new)
            return


def _common(theirs: Sequence[Section], ours: Sequence[Section], start: int) -> int:
    """The tokens of `ours`, from `start` in the first of them on, that are in `theirs` too."""
    known = set(_passages(theirs, 0))
    return estimate_tokens("\n".join([text for text in _passages(ours, start) if text in known]))


def _passages(sections: Sequence[Section], start: int) -> Iterator[str]:
    """Their lines from `start` in the first one on, cut at each insert."""
    for section in sections:
        edges = [at for insert in section.inserts for at in (insert.start, insert.end)]
        for begin, end in pairwise([0, *edges, len(section.text)]):
            if section is not sections[0] or begin >= start:
                yield from section.text[begin:end].split("\n")
