"""Turns the messages, model calls and facts of a session into the turns of a scenario."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import msgspec

from cuecard.core.facts import Decision, Draft, Ending, Fact, InnerCall, Routing, StateChange
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from cuecard.core.prompts import CallRecord
from cuecard.core.state import to_text
from cuecard.runtime.runner import HUMAN, PHASES
from cuecard.script import Action, BindingTool, ScriptAgent, samples
from cuecard.testing.format import (
    Expect,
    ExpectedCall,
    Mock,
    Recorded,
    Said,
    ScriptedCall,
    Step,
    Turn,
    Values,
)
from cuecard.testing.recorded import request_of, without_paths
from cuecard.testing.subject import Subject, is_built_in, mock_names
from cuecard.tools.base import Tool

F = TypeVar("F", bound=Fact)
_PLACE = re.compile(r"^.*?:\d+:? ")
_TEMP_MARKER = re.compile(r"\[(temp:[^\],]+), not stored\]")


@dataclass
class StoredTurn:
    """All that a session holds of one turn. Messages are by their position in the session."""

    user: UserMessage
    earlier: list[Said] = field(default_factory=list)  # messages that came with the user's
    messages: dict[int, Message] = field(default_factory=dict)
    calls: list[CallRecord] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    waiting: str = ""  # the id of a call whose approval was never answered

    @property
    def has_facts(self) -> bool:
        """The first release stored none, nor the position of a call."""
        return all(call.position for call in self.calls)

    def facts_of(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.facts if isinstance(fact, kind)]


def split_turns(
    messages: Sequence[Message], calls: Sequence[CallRecord], facts: Sequence[Fact]
) -> list[StoredTurn]:
    turns: dict[int, StoredTurn] = {}
    earlier: list[Said] = []
    turn = None
    for position, message in enumerate(messages):
        from_user = isinstance(message, UserMessage) and message.origin == "user"
        if isinstance(message, UserMessage) and message.turn and from_user and not message.branch:
            turn = turns[message.turn] = StoredTurn(message, earlier)
            earlier = []
        elif turn:
            turn.messages[position] = message
        elif message.text and not isinstance(message, ToolResult):
            earlier.append(Said(user=message.text) if from_user else Said(agent=message.text))
    for fact in facts:  # a message that got no answer is not kept among the others
        if isinstance(fact, Ending) and fact.request:
            turns.setdefault(fact.turn, StoredTurn(UserMessage(fact.request)))
    for call in calls:
        if call.turn in turns and call.prompt.phase in PHASES:  # not one that wrote a summary
            turns[call.turn].calls.append(call)
    for fact in facts:
        if fact.turn in turns:
            turns[fact.turn].facts.append(fact)
    return [turns[number] for number in sorted(turns)]


class Projection:
    """One stored turn as a turn of a scenario. `missing` says what the session did not keep."""

    def __init__(self, stored: StoredTurn, subject: Subject) -> None:
        self.stored, self.subject = stored, subject
        self.missing: list[str] = []
        self.mock_actions = False  # the session ran with --mock-actions
        said = stored.messages.values()
        self._results = {m.call_id: m for m in said if isinstance(m, ToolResult)}
        self._parents = {call.call_id: call.parent_call_id for call in stored.facts_of(InnerCall)}
        children = {call.branch for call in stored.calls}  # of `ctx.run`, which are played again
        self._inner = [call for call in stored.facts_of(InnerCall) if call.call_id not in children]
        self._tools: dict[str, Tool | None] = {}  # by the id of the model's call
        for message in [message for message in said if isinstance(message, AssistantMessage)]:
            for call in message.calls:
                listed = subject.tools.get(message.agent, ())
                self._tools[call.id] = next((t for t in listed if t.name == call.name), None)
                self._parents[call.id] = message.branch
        self._mocked = {call.call_id for call in self._inner}
        self._mocked |= {call_id for call_id, tool in self._tools.items() if _needs_mock(tool)}
        self._replies = {
            position: message
            for position, message in stored.messages.items()
            if isinstance(message, AssistantMessage) and not self._mock_around(message.branch)
        }
        self._calls = [call for call in stored.calls if not self._mock_around(call.branch)]

    def _mock_around(self, call_id: str) -> str:
        """The outermost mocked call that this one is or is part of. What is in it runs no more."""
        found = ""
        while call_id:
            found = call_id if call_id in self._mocked else found
            call_id = self._parents.get(call_id, "")
        return found

    def turn(self) -> Turn:
        user = self.stored.user
        if user.images or user.pdfs or user.files:
            self.missing.append("its attachments are left out")
        by_code = [_as_expected(call.name, call.arguments) for call in self._own_inner_calls()]
        shown = [m.text for m in self._replies.values() if m.shown and m.agent != HUMAN]
        answered = [call for call in self._model_calls() if self._is_shown(call)]
        answered = [c for c in answered if not getattr(self._tools[c.id], "delegates", False)]
        recorded = Recorded(
            requests=[request_of(call.prompt, self.subject) for call in self._answered()],
            calls=by_code if self.stored.has_facts else None,
            results=[without_paths(self._results[call.id].text) for call in answered],
            reply=None if self._error() else "\n\n".join(filter(None, shown)),
        )
        return Turn(
            user.text,
            state=self.state_given(),
            mocks=self._mocks(),
            confirm=self._answers(),
            model=list(self._script()),
            expect=self._expect(),
            recorded=recorded,
        )

    def state_given(self) -> Values:
        """A `temp:` value is never stored, so its own name stands in for it."""
        texts = [section.text for call in self._calls for section in call.prompt.sections]
        keys = [key for text in texts for key in _TEMP_MARKER.findall(text)]
        changes = [c for c in self.stored.facts_of(StateChange) if c.cause != "written"]
        return {key: f"{{{key}}}" for key in keys} | _merged(changes)

    def _answered(self) -> list[CallRecord]:
        """A call that failed or came back empty counts only if no other made up for it."""
        kept = {(draft.agent, draft.position) for draft in self.stored.facts_of(Draft)}

        def was_repeated(call: CallRecord, then: CallRecord) -> bool:
            spot = call.prompt.agent, call.position
            same = spot == (then.prompt.agent, then.position) and call.branch == then.branch
            return bool(call.error or (same and call.position and spot not in kept))

        earlier = [call for call, then in pairwise(self._calls) if not was_repeated(call, then)]
        return [*earlier, *self._calls[-1:]]

    def _script(self) -> Iterator[Step]:
        drafts, replies = self.stored.facts_of(Draft), dict(self._replies)
        for call in self._answered():
            agent = call.prompt.agent
            draft = next((d for d in drafts if (d.agent, d.position) == (agent, call.position)), 0)
            later = [
                p for p, m in replies.items() if p >= call.position and m.branch == call.branch
            ]
            if not self.stored.has_facts:
                later = [p for p in list(replies)[:1] if replies[p].agent == agent]
            if call.error:
                yield ScriptedCall(error=call.error)
            elif isinstance(draft, Draft):
                drafts.remove(draft)
                yield draft.text
            elif later and replies[later[0]].agent == agent:
                yield _as_step(replies.pop(later[0]))
            else:
                yield ""

    def _model_calls(self) -> list[ToolCall]:
        return [call for message in self._replies.values() for call in message.calls]

    def _own_inner_calls(self) -> list[InnerCall]:
        ran = [call for call in self._inner if call.status != "denied"]
        return [call for call in ran if self._mock_around(call.call_id) == call.call_id]

    def _is_shown(self, call: ToolCall) -> bool:
        tool, result = self._tools[call.id], self._results.get(call.id)
        return bool(result and result.status == "done" and not (tool and tool.spec.routes))

    def _mocks(self) -> dict[str, Any]:
        mocks: dict[str, list[Mock]] = defaultdict(list)
        for call in self._model_calls():
            tool, result = self._tools[call.id], self._results.get(call.id)
            if not result or result.status in ("denied", "not_started"):
                continue
            if call.id in self._mocked:
                mocks[call.name].append(self._mock(call.id, result.status, result.text))
            elif isinstance(tool, BindingTool) and tool.action and not self.stored.has_facts:
                shown = "{}" if result.text == "Done." else result.text.partition("\n")[0]
                mocks[tool.action.names[0]].append(self._mock(call.id, result.status, shown))
        for one in self._own_inner_calls():
            name, action = one.name, self._action_of(one)
            if _object(one.arguments) is None:
                self.missing.append(f"what {name} gave was not stored, since it used a temp: value")
                mock = Mock()
            elif action and _object(one.result) == {"mock": True} | samples(action):
                self.mock_actions = True
                continue
            else:
                mock = self._mock(one.call_id, one.status, one.result)
            # By its target, so that the scenario fails if the action is pointed elsewhere.
            mocks[action.names[0] if action else name].append(mock)
        return {name: _short(given) for name, given in mocks.items()}

    def _action_of(self, call: InnerCall) -> Action | None:
        """A script's tool calls its action under its own name."""
        parent, topic = self._tools.get(call.parent_call_id), self.subject.agents.get(call.agent)
        if isinstance(parent, BindingTool) and parent.name == call.name:
            return parent.action
        tool = topic.actions.get(call.name) if isinstance(topic, ScriptAgent) else None
        return tool.action if tool else None

    def _mock(self, call_id: str, status: str, result: str) -> Mock:
        facts = self.stored.facts_of(StateChange)
        state = _merged([fact for fact in facts if fact.call_id == call_id])
        state |= _merged([call for call in self._inner if call.call_id == call_id])
        if status != "done":
            return Mock(error=result.removeprefix("Error: ") or "It failed.", state=state)
        routes = [route for route in self.stored.facts_of(Routing) if route.call_id == call_id]
        kind, to = (routes[-1].kind, routes[-1].detail) if routes else ("", "")
        return Mock(
            returns=_value_of(result),
            state=state,
            transfer=to if kind == "transfer" else None,
            then="escalate"
            if kind == "escalate"
            else "end_session"
            if kind == "end_session"
            else None,
        )

    def _decisions(self) -> list[Decision]:
        """Those inside a mocked call are not asked for again."""
        decisions = self.stored.facts_of(Decision)
        return [
            one for one in decisions if not self._mock_around(self._parents.get(one.call_id, ""))
        ]

    def _answers(self) -> Any:
        answers: list[bool | str] = [one.approved for one in self._decisions()]
        decided = {one.call_id for one in self._decisions()}
        decided |= {self._parents.get(call_id, "") for call_id in decided}
        for call in [call for call in self._model_calls() if call.id not in decided]:
            status = self._results[call.id].status if call.id in self._results else "not_started"
            if not self.stored.has_facts:
                asked = status != "not_started" and _asks(self._tools[call.id])
                answers += [status != "denied"] * asked
            elif status == "denied":  # the next message came in place of an answer
                answers.append("wait")
        if self.stored.waiting and "wait" not in answers:
            answers.append("wait")
        return _short(answers)

    def _expect(self) -> Expect:
        stored, results = self.stored, self._results
        routes = [route for route in stored.facts_of(Routing) if not route.branch]
        speakers = [(c.position, c.prompt.agent) for c in self._calls if not c.branch]
        speakers += [(r.position, r.detail) for r in routes if r.kind == "transfer"]
        ran = [c for m in self._replies.values() for c in m.calls if not m.branch]
        ran = [
            call for call in ran if self._is_shown(call) and not is_built_in(self._tools[call.id])
        ]
        refused = [
            c.name
            for c in self._model_calls()
            if c.id in results and results[c.id].status == "not_started"
        ]
        refused += [one.name for one in self._decisions() if not one.approved]
        return Expect(
            topic=sorted(speakers, key=lambda one: one[0])[-1][1] if speakers else None,
            calls=[self._expected(call) for call in ran] or None,
            refused=list(dict.fromkeys(refused)),
            state=_merged([c for c in stored.facts_of(StateChange) if c.cause == "written"]),
            handover=any(route.kind == "escalate" for route in routes) or None,
            ended=any(route.kind == "end_session" for route in routes) or None,
            error=self._error(),
        )

    def _error(self) -> str | None:
        """Without the place that it begins with, which edits and other folders change."""
        errors = [call.error for call in self._calls[-1:]]
        errors += [ending.error for ending in self.stored.facts_of(Ending)]
        return _PLACE.sub("", next(filter(None, errors), "")).partition("\n")[0] or None

    def _expected(self, call: ToolCall) -> str | ExpectedCall:
        tool = self._tools[call.id]
        known = tool.parameters.get("properties", ()) if tool else ()
        given = (_object(call.arguments) or {}).items()
        arguments = {name: value for name, value in given if name in known and value is not None}
        return ExpectedCall(call.name, arguments) if arguments else call.name


def _needs_mock(tool: Tool | None) -> bool:
    return tool is None or (bool(mock_names(tool)) and not is_built_in(tool))


def _asks(tool: Tool | None) -> bool:
    action = tool.action if isinstance(tool, BindingTool) else None
    return bool(tool and tool.confirm) or bool(action and action.confirm)


def _merged(changes: Sequence[StateChange | InnerCall]) -> Values:
    """A scenario writes a key that is not set as null."""
    merged: Values = {}
    for change in changes:
        merged |= change.changed | dict.fromkeys(change.removed)
    return merged


def _as_step(message: AssistantMessage) -> Step:
    calls = [ScriptedCall(call.name, _object(call.arguments) or {}) for call in message.calls]
    step: Step = _short([message.text, *calls] if message.text or not calls else calls)
    return step


def _as_expected(name: str, arguments: str) -> str | ExpectedCall:
    return name if (given := _object(arguments)) is None else ExpectedCall(name, given)


def _object(text: str) -> Values | None:
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(text, type=Values)
    return None


def _value_of(text: str) -> Any:
    """What reads as this text, in JSON's types if it is JSON."""
    with suppress(ValueError, msgspec.DecodeError):
        if to_text(value := msgspec.json.decode(text)) == text:
            return value
    return text


def _short(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
