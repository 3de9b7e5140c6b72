"""Plays the turns of one scenario against the real runtime, and watches what they do."""

from collections import deque
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from copy import copy, deepcopy
from typing import Any, NoReturn

from cuecard.core import events
from cuecard.core.errors import CuecardError, ToolError
from cuecard.core.events import ApprovalEvent, Event
from cuecard.models.base import Model, Reply, Request
from cuecard.script.actions import outputs_of
from cuecard.sessions.memory import InMemorySessionService
from cuecard.testing.checks import Called, PlayedTurn, Problem, as_json
from cuecard.testing.format import Mock, Mocks, Scenario, Turn, listed
from cuecard.testing.replies import Replies, StoppedError
from cuecard.testing.subject import USER, Subject, WatchedRunner, mock_names
from cuecard.tools.base import Arguments, Tool, ToolContext

SESSION = "scenario"


class Conversation:
    def __init__(
        self,
        subject: Subject,
        runner: WatchedRunner,
        scenario: Scenario,
        replies: Replies,
        judge_model: str | Model | None = None,
    ) -> None:
        self.subject, self.scenario, self.replies = subject, scenario, replies
        self.judge_model = judge_model
        # The copy shares models and MCP servers, but no `app:` or `user:` state.
        self.runner = copy(runner)
        self.runner.session_service = InMemorySessionService()
        self.runner.user_id = scenario.user_id or USER
        self.seen = PlayedTurn()
        self.transcript: list[tuple[str, str]] = []
        self._mocks: dict[str, deque[Mock]] = {}
        self._mocked = {name for turn in scenario.turns for name in turn.mocks}
        self._stopped: StoppedError | None = None
        self._add_mocks(scenario.mocks)

    async def take(self, turn: Turn) -> list[Problem]:
        """Play one turn. `seen` then holds what it did."""
        self.seen = seen = PlayedTurn(topic=self.seen.topic, calls={})
        self._turn, self._asked = turn, 0
        self._add_mocks(turn.mocks)
        self.replies.begin(turn)
        try:
            await self._run(turn)
            return []
        except StoppedError as stopped:
            seen.reply = ""  # a stale reply, or the agent's apology for being stopped
            return [stopped.problem]

    async def _run(self, turn: Turn) -> None:
        seen, start = self.seen, self.scenario.state
        # A `temp:` value lasts one run, so that of a whole scenario is given to each turn.
        again = {key: start[key] for key in start if key.startswith("temp:")}
        state = deepcopy((again if self.transcript else start) | turn.state)
        stream = self.runner.stream(
            turn.user,
            session_id=SESSION,
            state=state,
            suffix="",  # not the developer's own, from the environment
            trace=True,
            approve=self.confirm,
            call_model=self._call_model,
            call_tool=self._call_tool,
        )
        try:
            async with aclosing(stream):
                async for event in stream:
                    self._watch(event)
        except StoppedError:
            raise
        except Exception as error:
            text = str(error) if isinstance(error, CuecardError) else repr(error)
            seen.error = " ".join([text, *getattr(error, "__notes__", ())])
        if self._stopped:
            raise self._stopped
        self.transcript.append((turn.user, seen.reply))
        runner, status = self.runner, await self.runner.status(SESSION)
        session = await runner.session_service.get_session(
            app_name=runner.app_name, user_id=runner.user_id, session_id=SESSION
        )
        seen.state = dict(session.state) if session else {}
        last = seen.prompts[-1].agent if seen.prompts else self.runner.agent.name
        seen.topic, seen.plan = status.active_agent or last, status.plan

    def _watch(self, event: Event) -> None:
        seen = self.seen
        self.subject.reach(event)
        match event:
            case events.TextEvent():
                seen.reply, seen.topic = seen.reply + event.content, event.agent
            case events.CallEvent(record=record):
                seen.prompts.append(record.prompt)
                if not record.error:
                    self.replies.called(record)
            case events.ToolCallEvent():
                arguments = "" if event.arguments == "{}" else f" {event.arguments}"
                seen.steps.append(f"{event.agent} calls {event.name}{arguments}")
            case events.ToolResultEvent():
                if event.status in ("denied", "not_started"):
                    seen.calls.pop(event.call_id, None)
                    seen.refused.append(event.name)
                if event.status == "not_started":
                    seen.not_started.append((event.name, event.result))
                if not (event.call_id in seen.calls and seen.calls[event.call_id].routes):
                    seen.steps.append(f"{event.name} gives {event.result}")
            case events.TransferEvent():
                seen.steps.append(f"{event.to} takes over")
            case events.NoticeEvent():
                seen.steps.append(event.message)
            case events.HandoverEvent():
                seen.handover = True
            case events.EndEvent():
                seen.ended = True

    def _stop(self, problem: Problem) -> NoReturn:
        """It is kept too, since the agent's own code could catch the error."""
        self._stopped = self._stopped or StoppedError(problem)
        raise self._stopped

    def confirm(self, approval: ApprovalEvent) -> bool:
        given, self._asked = self._turn.confirm, self._asked + 1
        if isinstance(given, bool):
            return given
        if self._asked > len(given):
            got = f"{approval.name} asks for one. Answer with 'confirm: true' or 'confirm: false'."
            self._stop(Problem("confirm", f"{len(given)} confirmation(s)", got))
        return given[self._asked - 1]

    def _add_mocks(self, mocks: Mocks) -> None:
        for name, given in mocks.items():
            self._mocks.pop(name, None)  # the newest goes last, since an action has several names
            self._mocks[name] = deque(listed(given))

    def mock_for(self, tool: Tool, names: Collection[str], context: ToolContext) -> Mock | None:
        """The last of a list of mocks goes on answering."""
        for name, queue in reversed(self._mocks.items()):
            if name in names:
                return queue.popleft() if len(queue) > 1 else queue[0]
        if early := self._mocked.intersection(names):
            got = f"a call to {min(early)}, which only a later turn mocks"
            self._stop(Problem("mocks", "a mock for this turn", got))
        return None

    def _call_model(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        return self.replies.stream(model, request)

    async def _call_tool(self, tool: Tool, arguments: Arguments, context: ToolContext) -> Any:
        calls, action = self.seen.calls, self.subject.actions.get(tool.source)
        name, given = action.name if action else tool.name, as_json(arguments)
        outer = calls.get(context.call_id.removesuffix(".1"))
        if outer and outer.name == name:  # a script's tool and its action are one call
            outer.arguments.update(given)
        else:
            calls[context.call_id] = Called(name, given, "", tool.spec.routes)
        names = mock_names(tool)
        try:
            if not (names and (mock := self.mock_for(tool, names, context))):
                return await tool.run(arguments, context)
            context.state.update(deepcopy(mock.state))
            if mock.error:
                raise ToolError(mock.error)
            if mock.transfer:
                context.transfer(mock.transfer)
            elif mock.then:
                getattr(context, mock.then)()
            value = deepcopy(mock.returns)
            return outputs_of(action, tool.source, value, context) if action else value
        finally:
            pass
