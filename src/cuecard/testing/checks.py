"""Compares what a turn did with what it was expected to do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from cuecard.core.errors import did_you_mean, needs_extra
from cuecard.core.messages import Todo
from cuecard.core.prompts import Prompt
from cuecard.core.state import to_json
from cuecard.testing.format import (
    Expect,
    ExpectedCall,
    PlanItem,
    PromptCheck,
    ReplyCheck,
    TextCheck,
    Values,
    listed,
)


class Problem(NamedTuple):
    key: str  # of the turn, such as "expect.reply.contains"
    expected: str
    got: str
    diff: str = ""
    where: str = ""  # `file:line` of the key


class Called(NamedTuple):
    name: str
    arguments: Values
    routes: bool = False

    def __str__(self) -> str:
        return f"{self.name} {show(self.arguments)}" if self.arguments else self.name


@dataclass(slots=True)
class Seen:
    """What one turn did."""

    state: Values
    topic: str = ""
    reply: str = ""
    calls: dict[str, Called] = field(default_factory=dict)  # by call id
    refused: list[str] = field(default_factory=list)
    not_started: list[tuple[str, str]] = field(default_factory=list)  # of those, and the reason
    plan: tuple[Todo, ...] = ()
    prompts: list[Prompt] = field(default_factory=list)
    handover: bool = False
    ended: bool = False
    error: str = ""
    story: list[str] = field(default_factory=list)

    def prompt_for(self, check: PromptCheck) -> Prompt | None:
        for prompt in reversed(self.prompts):
            if check.topic in (None, prompt.agent) and check.phase in (None, prompt.phase):
                return prompt
        return None


def show(value: Any) -> str:
    return msgspec.json.format(to_json(value), indent=0).decode()


def check(expect: Expect, seen: Seen) -> Iterator[Problem]:
    """Every expectation that does not hold, but for rubrics, which need a model."""
    if expect.error and _plain(expect.error) not in _plain(seen.error):
        wanted = f"an error with {show(expect.error)}"
        yield Problem("expect.error", wanted, seen.error or "no error")
    if expect.topic and expect.topic != seen.topic:
        yield Problem("expect.topic", expect.topic, seen.topic)
    yield from _calls(expect, seen)
    for key, value in expect.state.items():
        if not same(value, seen.state.get(key)):
            unset = f"{key} is not set.{did_you_mean(key, seen.state)}"
            got = f"{key} = {show(seen.state[key])}" if key in seen.state else unset
            yield Problem("expect.state", f"{key} = {show(value)}", got)
    if expect.plan is not None:
        yield from _plan(expect.plan, seen.plan)
    if expect.reply:
        yield from _reply(expect.reply, seen.reply)
    for wanted_prompt in listed(expect.prompt):
        yield from _prompt(wanted_prompt, seen)
    for key in ("handover", "ended"):
        if getattr(expect, key) not in (None, getattr(seen, key)):
            yield Problem(f"expect.{key}", show(getattr(expect, key)), show(getattr(seen, key)))


def same(a: Any, b: Any) -> bool:
    """Equal as JSON is: 1 is 1.0, but not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def as_called(given: Any) -> list[Called]:
    return [
        Called(c.name, c.arguments) if isinstance(c, ExpectedCall) else Called(c, {})
        for c in listed(given)
    ]


def _fits(wanted: Called, call: Called) -> bool:
    arguments = wanted.arguments.items()
    return wanted.name == call.name and all(same(v, call.arguments.get(k)) for k, v in arguments)


def _calls(expect: Expect, seen: Seen) -> Iterator[Problem]:
    calls = list(seen.calls.values())

    def got() -> str:
        return ", ".join(map(str, calls)) or "no call"

    wanted, rest = as_called(expect.calls), iter(calls)
    if not all(any(_fits(one, call) for call in rest) for one in wanted):
        yield Problem("expect.calls", ", then ".join(map(str, wanted)), got())
    if expect.calls == [] and not all(call.routes for call in calls):
        yield Problem("expect.calls", "no call", got())
    for one in as_called(expect.not_called):
        if any(_fits(one, call) for call in calls):
            yield Problem("expect.not_called", f"no call to {one}", got())
    for name in listed(expect.refused):
        if name not in seen.refused:
            yield Problem("expect.refused", f"a call to {name} that is not run", got())


def _plan(given: list[str | PlanItem], plan: tuple[Todo, ...]) -> Iterator[Problem]:
    wanted = [PlanItem(title=item) if isinstance(item, str) else item for item in given]
    if len(wanted) != len(plan) or not all(
        _plain(item.title or "") in _plain(todo.title) and item.status in (None, todo.status)
        for item, todo in zip(wanted, plan, strict=True)
    ):
        got = [PlanItem(title=todo.title, status=todo.status) for todo in plan]
        yield Problem("expect.plan", show(given), show(got) if got else "no plan")


def _text(key: str, wanted: TextCheck, text: str, got: str) -> Iterator[Problem]:
    plain = _plain(text)
    for part in listed(wanted.contains):
        if _plain(part) not in plain:
            yield Problem(f"{key}.contains", show(part), got)
    for part in listed(wanted.excludes):
        if _plain(part) in plain:
            line = next((x for x in text.splitlines() if _plain(part) in _plain(x)), None)
            yield Problem(f"{key}.excludes", f"no {show(part)}", show(line) if line else got)
    for pattern in listed(wanted.matches):
        if not re.search(pattern, text):
            yield Problem(f"{key}.matches", f"a match for {pattern}", got)


def _reply(wanted: ReplyCheck, reply: str) -> Iterator[Problem]:
    got = reply.strip() if "\n" in reply.strip() else show(reply) if reply else "no reply"
    yield from _text("expect.reply", wanted, reply, got)
    if wanted.equals is not None and wanted.equals.strip() != reply.strip():
        yield Problem("expect.reply.equals", show(wanted.equals), got)
    if wanted.schema is not None:
        try:
            error = next(validator(wanted.schema).iter_errors(msgspec.json.decode(reply)), None)
            fault = f"{error.json_path}: {error.message}" if error else ""
        except msgspec.DecodeError:
            fault = f"{got}, which is not JSON"
        except Exception as failure:  # such as a $ref that leads nowhere
            fault = f"a schema that cannot be applied: {failure}"
        if fault:
            yield Problem("expect.reply.schema", f"JSON that fits {show(wanted.schema)}", fault)


def validator(schema: Values) -> Any:
    with needs_extra("schema", "Checking a reply against a JSON Schema"):
        from jsonschema.validators import validator_for
        from referencing import Registry
    return validator_for(schema)(schema, registry=Registry())  # empty, so that $ref fetches nothing


def _prompt(wanted: PromptCheck, seen: Seen) -> Iterator[Problem]:
    if not (prompt := seen.prompt_for(wanted)):
        where = "".join(f" in {name}" for name in (wanted.topic, wanted.phase) if name)
        made = ", ".join([f"{prompt.agent} ({prompt.phase})" for prompt in seen.prompts])
        yield Problem("expect.prompt", f"a model call{where}", f"calls in {made or 'no topic'}")
        return
    yield from _text("expect.prompt", wanted, prompt.text, f"not in the prompt of {prompt.agent}")
    offered = ", ".join(prompt.tools) or "no tools"
    for name in listed(wanted.offers):
        if name not in prompt.tools:
            yield Problem("expect.prompt.offers", f"{name} among the tools", offered)
    for name in listed(wanted.withholds):
        if name in prompt.tools:
            yield Problem("expect.prompt.withholds", f"no {name} among the tools", offered)
