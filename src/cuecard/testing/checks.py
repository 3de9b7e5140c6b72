"""Compares what a turn did with what it was expected to do."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from cuecard.core.errors import ConfigError, did_you_mean, needs_extra
from cuecard.core.messages import Todo, Usage
from cuecard.core.prompts import Prompt
from cuecard.core.state import to_json, to_text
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


@dataclass(slots=True)
class Called:
    """A call that ran, or that a mock answered. Its arguments are as the tool got them."""

    name: str
    arguments: Values
    id: str = ""
    routes: bool = False  # it only hands the conversation to another agent
    delegates: bool = False

    def __str__(self) -> str:
        return f"{self.name} {show(self.arguments)}" if self.arguments else self.name


class Exchange(NamedTuple):
    user: str
    reply: str


@dataclass(slots=True, kw_only=True)
class PlayedTurn:
    """What one turn of a scenario did. With a simulated user it spans several messages."""

    user: str = ""  # the last message
    reply: str = ""  # to that message
    output: Any = None  # the validated answer, if the agent has an `output_type`
    replies: list[str] = field(default_factory=list)  # one for each message
    transcript: list[Exchange] = field(default_factory=list)  # earlier turns too
    row: Values = field(default_factory=dict)  # of the dataset
    topic: str = ""
    state: Values = field(default_factory=dict)
    calls: list[Called] = field(default_factory=list)
    calls_by_code: list[Called] = field(default_factory=list)  # of hooks, scripts and tools
    results: list[str] = field(default_factory=list)  # those that a model was given
    refused: list[str] = field(default_factory=list)
    not_started: list[tuple[str, str]] = field(default_factory=list)  # of those, and the reason
    plan: tuple[Todo, ...] = ()
    prompts: list[Prompt] = field(default_factory=list)
    handover: bool = False
    ended: bool = False
    error: str = ""
    usage: Usage = Usage()  # noqa: RUF009 - it is frozen
    cost: float | None = 0.0  # US dollars; `None` if a model has no known price
    seconds: float = 0.0
    steps: list[str] = field(default_factory=list)  # what happened, in words

    def prompt_for(self, check: PromptCheck) -> Prompt | None:
        for prompt in reversed(self.prompts):
            if check.topic in (None, prompt.agent) and check.phase in (None, prompt.phase):
                return prompt
        return None


def as_json(value: Any) -> Any:
    """In JSON's own types. What has no JSON form becomes text."""
    try:
        return msgspec.json.decode(to_json(value))
    except (TypeError, ValueError):
        return to_text(value)


def show(value: Any) -> str:
    return msgspec.json.format(to_json(as_json(value)), indent=0).decode()


def check(expect: Expect, turn: PlayedTurn) -> Iterator[Problem]:
    """Every expectation that does not hold, but for rubrics, functions and limits."""
    if expect.error and _plain(expect.error) not in _plain(turn.error):
        wanted = f"an error with {show(expect.error)}"
        yield Problem("expect.error", wanted, turn.error or "no error")
    if expect.topic and expect.topic != turn.topic:
        yield Problem("expect.topic", expect.topic, turn.topic)
    yield from _calls(expect, turn)
    for key, value in expect.state.items():
        if not same(value, turn.state.get(key)):
            unset = f"{key} is not set.{did_you_mean(key, turn.state)}"
            got = f"{key} = {show(turn.state[key])}" if key in turn.state else unset
            yield Problem("expect.state", f"{key} = {show(value)}", got)
    if expect.plan is not None:
        yield from _plan(expect.plan, turn.plan)
    if expect.reply:
        yield from _reply(expect.reply, turn.reply, turn.replies)
    for wanted_prompt in listed(expect.prompt):
        yield from _prompt(wanted_prompt, turn)
    for key in ("handover", "ended"):
        if getattr(expect, key) not in (None, getattr(turn, key)):
            yield Problem(f"expect.{key}", show(getattr(expect, key)), show(getattr(turn, key)))


def same(a: Any, b: Any) -> bool:
    """Equal as JSON is: 1 is 1.0, but not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def as_called(given: Any) -> list[Called]:
    return [
        Called(c.name, c.arguments) if isinstance(c, ExpectedCall) else Called(c, {})
        for c in listed(given)
    ]


def _fits(wanted: Called, call: Called, *, partly: bool = False) -> bool:
    return wanted.name == call.name and all(
        _means(item, call.arguments.get(key), partly) for key, item in wanted.arguments.items()
    )


def _means(written: Any, value: Any, partly: bool) -> bool:
    """Whether YAML stands for an argument, which can be of a type that YAML has no form for.

    With `partly`, some of a mapping's keys are enough, as some of an object's fields always are.
    """
    if isinstance(written, dict) and isinstance(value, Mapping):
        named = {to_text(key): item for key, item in value.items()}
        has_keys = written.keys() == named.keys() or (partly and written.keys() <= named.keys())
        return has_keys and all(_means(item, named[key], partly) for key, item in written.items())
    if isinstance(written, dict):  # some fields of an object
        fields = as_json(value)
        return isinstance(fields, dict) and all(
            _means(item, getattr(value, key, fields.get(key)), partly)
            for key, item in written.items()
        )
    if isinstance(written, list) and isinstance(value, list | tuple):
        return len(written) == len(value) and all(
            _means(a, b, partly) for a, b in zip(written, value, strict=True)
        )
    if isinstance(value, str) and isinstance(written, int | float):
        return value == to_text(written)
    if isinstance(written, bool) or (isinstance(value, bool) and not isinstance(written, str)):
        return written is value
    with suppress(msgspec.ValidationError, TypeError):
        if msgspec.convert(written, type(value), strict=False) == value:
            return True
    return same(written, as_json(value))


def check_limits(expect: Expect, turn: PlayedTurn, *, timed: bool) -> Iterator[Problem]:
    """Raises if a limit cannot be measured, since it could then never be passed."""
    tokens = turn.usage.input + turn.usage.output
    if (expect.max_tokens or expect.max_cost) and turn.prompts and not (tokens or turn.error):
        raise ConfigError(
            "No tokens were reported for this turn, so 'max_tokens' and 'max_cost' cannot be "
            "checked. If it is replayed, record it again."
        )
    if expect.max_tokens and tokens > expect.max_tokens:
        got = f"{tokens:,} ({turn.usage.input:,} in, {turn.usage.output:,} out)"
        yield Problem("expect.max_tokens", f"at most {expect.max_tokens:,} tokens", got)
    if expect.max_cost and turn.cost is None:
        raise ConfigError(
            "The model has no known price, so 'max_cost' cannot be checked. Install the 'prices' "
            "extra, or use 'max_tokens'."
        )
    if expect.max_cost and turn.cost and turn.cost > expect.max_cost:
        yield Problem("expect.max_cost", f"at most ${expect.max_cost:g}", f"${turn.cost:.6f}")
    if timed and expect.max_seconds and turn.seconds > expect.max_seconds:
        wanted = f"at most {expect.max_seconds:g} s"
        yield Problem("expect.max_seconds", wanted, f"{turn.seconds:.3f} s")


def _calls(expect: Expect, turn: PlayedTurn) -> Iterator[Problem]:
    calls = turn.calls

    def got() -> str:
        return ", ".join(map(str, calls)) or "no call"

    wanted, rest = as_called(expect.calls), iter(calls)
    if not all(any(_fits(one, call) for call in rest) for one in wanted):
        yield Problem("expect.calls", ", then ".join(map(str, wanted)), got())
    if expect.calls == [] and not all(call.routes for call in calls):
        yield Problem("expect.calls", "no call", got())
    for one in as_called(expect.not_called):
        if any(_fits(one, call, partly=True) for call in calls):
            yield Problem("expect.not_called", f"no call to {one}", got())
    for name in listed(expect.refused):
        if name not in turn.refused:
            yield Problem("expect.refused", f"a call to {name} that is not run", got())


def _plan(given: list[str | PlanItem], plan: tuple[Todo, ...]) -> Iterator[Problem]:
    wanted = [PlanItem(title=item) if isinstance(item, str) else item for item in given]
    if len(wanted) != len(plan) or not all(
        _plain(item.title or "") in _plain(todo.title) and item.status in (None, todo.status)
        for item, todo in zip(wanted, plan, strict=True)
    ):
        got = [PlanItem(title=todo.title, status=todo.status) for todo in plan]
        yield Problem("expect.plan", show(given), show(got) if got else "no plan")


def _text(key: str, wanted: TextCheck, text: str, got: str, whole: str) -> Iterator[Problem]:
    """What is excluded must be nowhere in `whole`, which can be more than `text`."""
    plain = _plain(text)
    for part in listed(wanted.contains):
        if _plain(part) not in plain:
            yield Problem(f"{key}.contains", show(part), got)
    for part in listed(wanted.excludes):
        if _plain(part) in _plain(whole):
            line = next((x for x in whole.splitlines() if _plain(part) in _plain(x)), None)
            yield Problem(f"{key}.excludes", f"no {show(part)}", show(line) if line else got)
    for pattern in listed(wanted.matches):
        if not re.search(pattern, text):
            yield Problem(f"{key}.matches", f"a match for {pattern}", got)


def _reply(wanted: ReplyCheck, reply: str, replies: list[str]) -> Iterator[Problem]:
    got = reply.strip() if "\n" in reply.strip() else show(reply) if reply else "no reply"
    yield from _text("expect.reply", wanted, reply, got, "\n".join(replies))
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


def _prompt(wanted: PromptCheck, turn: PlayedTurn) -> Iterator[Problem]:
    if not (prompt := turn.prompt_for(wanted)):
        where = "".join(f" in {name}" for name in (wanted.topic, wanted.phase) if name)
        made = ", ".join([f"{prompt.agent} ({prompt.phase})" for prompt in turn.prompts])
        yield Problem("expect.prompt", f"a model call{where}", f"calls in {made or 'no topic'}")
        return
    absent = f"not in the prompt of {prompt.agent}"
    for problem in _text("expect.prompt", wanted, prompt.text, absent, prompt.text):
        lines = prompt.text.splitlines() if problem.key.endswith("contains") else []
        nearest = get_close_matches(problem.expected, lines, n=1, cutoff=0.5)
        yield problem._replace(diff="".join(f"The nearest line is: {line}" for line in nearest))
    offered = ", ".join(prompt.tools) or "no tools"
    for name in listed(wanted.offers):
        if name not in prompt.tools:
            yield Problem("expect.prompt.offers", f"{name} among the tools", offered)
    for name in listed(wanted.withholds):
        if name in prompt.tools:
            yield Problem("expect.prompt.withholds", f"no {name} among the tools", offered)
