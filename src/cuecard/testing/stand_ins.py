"""What stands in for tools and for the person who confirms them, in one run of a scenario."""

from collections import deque
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any, NoReturn

from cuecard.core.errors import ToolError
from cuecard.core.events import ApprovalEvent
from cuecard.script import ActionTool, outputs_of
from cuecard.testing.checks import Called, PlayedTurn, Problem
from cuecard.testing.format import Mock, Mocks, Scenario, Turn, listed
from cuecard.testing.replies import Replies, StoppedError
from cuecard.testing.subject import mock_names
from cuecard.tools.base import Arguments, Tool, ToolContext


class StandIns:
    def __init__(self, scenario: Scenario, replies: Replies) -> None:
        self._scenario, self._replies = scenario, replies
        self._mocks: dict[str, deque[Mock]] = {}
        self._add_mocks(scenario.mocks)
        self.stopped: StoppedError | None = None

    def begin(self, turn: Turn, played: PlayedTurn) -> None:
        self._turn, self._played, self._asked = turn, played, 0
        self._add_mocks(turn.mocks)

    def end(self) -> Iterator[Problem]:
        if self._asked < len(answers := listed(self._turn.confirm)):
            wanted = f"{len(answers)} confirmation(s) to be asked for"
            yield Problem("confirm", wanted, str(self._asked))

    def confirm(self, approval: ApprovalEvent) -> bool:
        given, self._asked = self._turn.confirm, self._asked + 1
        if isinstance(given, bool):
            return given
        if self._asked > len(given):
            got = f"{approval.name} asks for one. Answer with 'confirm: true' or 'confirm: false'."
            self._stop(Problem("confirm", f"{len(given)} confirmation(s)", got))
        return given[self._asked - 1]

    async def call_tool(self, tool: Tool, arguments: Arguments, context: ToolContext) -> Any:
        self._note(tool, arguments, context)
        self._replies.hide(context.state)  # a tool can use up a value that a hook has just set
        try:
            if mock := self._mock_for(tool):
                return self._answer(mock, tool, context)
            return await tool.run(arguments, context)
        finally:
            self._replies.hide(context.state)

    def _note(self, tool: Tool, arguments: Arguments, context: ToolContext) -> None:
        calls, name = self._played.calls, tool.name
        if isinstance(tool, ActionTool):
            name = tool.action.name
        declared = tool.parameters.get("properties", {}).items()
        given = {k: v["default"] for k, v in declared if isinstance(v, dict) and "default" in v}
        given |= _copied(arguments)
        outer = next((c for c in calls if c.id == context.call_id.removesuffix(".1")), None)
        if outer and outer.name == name:  # a script's tool and its action are one call
            outer.arguments.update(given)
        else:
            calls.append(Called(name, given, context.call_id, tool.spec.routes))

    def _add_mocks(self, mocks: Mocks) -> None:
        for name, given in mocks.items():
            self._mocks.pop(name, None)  # the newest goes last, since an action has several names
            self._mocks[name] = deque(listed(given))

    def _mock_for(self, tool: Tool) -> Mock | None:
        """`None` if the tool itself is to run. The last of a list of mocks goes on answering."""
        if not (names := mock_names(tool)):
            return None
        for name, queue in reversed(self._mocks.items()):
            if name in names:
                return queue.popleft() if len(queue) > 1 else queue[0]
        if early := [name for turn in self._scenario.turns for name in turn.mocks if name in names]:
            got = f"a call to {early[0]}, which only a later turn mocks"
            self._stop(Problem("mocks", "a mock for this turn", got))
        if self._replies.mode == "live" and not (tool.read_only or self._is_real(names)):
            got = (
                f"a call to {tool.name}, which was not run. Give it a mock, list it under 'real', "
                "or mark the tool read_only."
            )
            self._stop(Problem("mocks", "no live call to a tool that can change things", got))
        return None

    def _is_real(self, names: Collection[str]) -> bool:
        return any(name in names for name in listed(self._scenario.real))

    def _answer(self, mock: Mock, tool: Tool, context: ToolContext) -> Any:
        context.state.update(deepcopy(mock.state))
        if mock.error:
            raise ToolError(mock.error)
        if mock.transfer:
            context.transfer(mock.transfer)
        elif mock.then:
            getattr(context, mock.then)()
        value = deepcopy(mock.returns)
        if isinstance(tool, ActionTool):
            return outputs_of(tool.action, tool.source, value, context)
        return value

    def _stop(self, problem: Problem) -> NoReturn:
        """It is kept too, since the agent's own code could catch the error."""
        self.stopped = self.stopped or StoppedError(problem)
        raise self.stopped


def _copied(arguments: Arguments) -> Arguments:
    """A tool may change the lists that it is given. Code can pass what cannot be copied."""
    try:
        return deepcopy(arguments)
    except TypeError:
        return dict(arguments)
