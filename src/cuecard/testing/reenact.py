"""Plays a stored conversation again, to learn the script and the mocks that reproduce it.

A session keeps neither dropped drafts nor what a script's `run` returned, so these are worked out
while the real agent is led through its own history. None of the user's tools runs.
"""

import os
from collections import deque
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

import cuecard.context
import cuecard.runtime
from cuecard.core.events import ApprovalEvent
from cuecard.core.messages import AssistantMessage, Message, ToolResult
from cuecard.core.state import to_text
from cuecard.models.base import Model, Reply, Request
from cuecard.runtime.runner import HUMAN
from cuecard.script.tree import Action
from cuecard.testing.format import Expect, ExpectedCall, Mock, Scenario, ScriptedCall, Turn, Values
from cuecard.testing.old_conversation import Conversation
from cuecard.testing.outputs import likely_outputs
from cuecard.testing.replies import Replies
from cuecard.testing.subject import Subject
from cuecard.tools.base import Tool, ToolContext

_BUILT_IN = (*cuecard.runtime.__path__, *cuecard.context.__path__)


class Clues(NamedTuple):
    """What is known or guessed of a turn, besides its messages."""

    ending: Literal["escalate", "end_session"] | None  # if a tool call closed it
    declined: Collection[str]  # the actions under `run` that the user refused
    guess: int  # which of their likely values to give the outputs that no model saw


class _History(Replies):
    def __init__(self, messages: Sequence[Message] = ()) -> None:
        said = [m for m in messages if isinstance(m, AssistantMessage) and m.agent != HUMAN]
        self.left, self.steps = deque(said), list[Any]()
        self.results = {m.call_id: m for m in messages if isinstance(m, ToolResult)}
        self.last_call = said[-1].calls[-1].id if said and said[-1].calls else None
        self.transfers = {  # the calls after which another agent spoke
            before.calls[-1].id: after.agent
            for before, after in pairwise(said)
            if before.calls and before.branch == after.branch and before.agent != after.agent
        }

    async def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        # A reply that was never stored was a draft, like that of a router which chose nothing.
        stored = self.left and self.left[0].agent in ("", request.agent)
        message = self.left.popleft() if stored else AssistantMessage()
        calls = [ScriptedCall(c.name, _object(c.arguments)) for c in message.calls]
        self.steps.append(_short([message.text, *calls] if message.text or not calls else calls))
        yield message.text
        pairs = zip(message.calls, calls, strict=True)
        yield Reply(calls=tuple([replace(c, arguments=to_text(s.arguments)) for c, s in pairs]))


class Reenactment(Conversation):
    def __init__(self, subject: Subject, start: Values, final: Values, setter: str) -> None:
        """The mock of the tool `setter` sets the keys of `final` that `start` lacks."""
        super().__init__(subject, subject.offline, Scenario(state=start), _History())
        self.final = final
        self._effects = {setter: {key: final[key] for key in final if key not in start}}

    async def repeat(self, user: str, messages: Sequence[Message], clues: Clues) -> Turn | None:
        """The turn as a scenario has it, or `None` if it did not go as it once did."""
        self.replies = self._history = history = _History(messages)
        self._clues = clues
        self._given: dict[str, list[Mock]] = {}
        self._answers: list[bool] = []
        await self.take(Turn(user))
        seen, results = self.seen, history.results.values()
        refused = [r.name for r in results if r.status == "not_started"]
        if seen.error or history.left or any(name not in refused for name, _ in seen.not_started):
            return None
        calls = [
            ExpectedCall(call.name, call.arguments) if call.arguments else call.name
            for call_id, call in seen.calls.items()
            if call_id in history.results and not call.routes and call.name != "manage_todo_list"
        ]
        expect = Expect(
            topic=seen.topic,
            calls=calls or None,
            refused=list(dict.fromkeys(seen.refused)),
            handover=seen.handover or None,
            ended=seen.ended or None,
        )
        mocks = {name: _short(given) for name, given in self._given.items()}
        confirm = _short(self._answers)
        return Turn(user, mocks=mocks, confirm=confirm, model=history.steps, expect=expect)

    def confirm(self, approval: ApprovalEvent) -> bool:
        result = self._result(approval.call_id)
        refused = result and result.status in ("denied", "not_started")
        self._answers.append(not (refused or approval.name in self._clues.declined))
        return self._answers[-1]

    def _result(self, call_id: str) -> ToolResult | None:
        results = self._history.results  # a script's tool calls its action first
        return results.get(call_id) or results.get(call_id.removesuffix(".1"))

    def mock_for(self, tool: Tool, names: Collection[str], context: ToolContext) -> Mock | None:
        if tool.read_only and os.path.abspath(tool.source).startswith(_BUILT_IN):
            return None  # the plan and loaded skills are part of the prompt
        action, result = self.subject.actions.get(tool.source), self._result(context.call_id)
        text = result.text if result else ""
        if result and result.status != "done":
            mock = Mock(error=text.removeprefix("Error: ") or "It failed.")
        elif action:
            mock = Mock(returns=self._outputs(action, _object(text.partition("\n")[0])))
        else:
            value = decoded if to_text(decoded := _object(text)) == text else text
            mock = Mock(
                returns=value,
                state=self._effects.pop(tool.name, {}),
                transfer=self._history.transfers.get(context.call_id),
                then=self._clues.ending if context.call_id == self._history.last_call else None,
            )
        self._given.setdefault(action.name if action else tool.name, []).append(mock)
        return mock

    def _outputs(self, action: Action, shown: Values) -> Values:
        likely = likely_outputs(self.subject.scripts, action, self.final)
        guessed = {name: values[self._clues.guess % len(values)] for name, values in likely.items()}
        return {name: shown.get(name, value) for name, value in guessed.items()} or shown


def _object(text: str) -> Values:
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(text, type=Values)
    return {}


def _short(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
