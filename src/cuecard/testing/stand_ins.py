"""What stands in for the model, the tools and the person who confirms, in one run of a case."""

from collections import deque
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any, Literal, NoReturn

from cuecard.core.errors import ToolError
from cuecard.core.events import ApprovalEvent
from cuecard.extensions.base import CallModel, CallTool, Extension, ModelCall, ModelStream
from cuecard.script import ActionTool, outputs_of
from cuecard.testing.checks import Called, PlayedTurn, Problem
from cuecard.testing.format import Mock, Mocks, Scenario, Turn, listed
from cuecard.testing.replies import Replies, StoppedError
from cuecard.testing.subject import mock_names
from cuecard.tools.base import Arguments, Tool, ToolContext


class StandIns(Extension):
    def __init__(self, scenario: Scenario, replies: Replies) -> None:
        self._scenario, self._replies = scenario, replies
        self._mocks: dict[str, deque[Mock]] = {}
        self._add_mocks(scenario.mocks)
        # Nobody chose which tools a live model calls, or an edited agent in a recorded turn.
        self._is_guarded = replies.mode == "live" or any(turn.recorded for turn in scenario.turns)
        self.stopped: StoppedError | None = None

    def begin(self, turn: Turn, played: PlayedTurn) -> None:
        self._turn, self._played, self._asked = turn, played, 0
        self._add_mocks(turn.mocks)

    def end(self) -> Iterator[Problem]:
        answers = listed(self._turn.confirm)
        if self._asked < len(answers) and answers != ["always"]:
            wanted = f"{len(answers)} confirmation(s) to be asked for"
            yield Problem("confirm", wanted, str(self._asked))

    def confirm(self, approval: ApprovalEvent) -> bool | Literal["wait"]:
        given, self._asked = self._turn.confirm, self._asked + 1
        if not isinstance(given, list):
            return True if given == "always" else given
        if self._asked > len(given):
            got = f"{approval.name} asks for one. Answer with 'confirm: true' or 'confirm: false'."
            self._stop(Problem("confirm", f"{len(given)} confirmation(s)", got))
        return given[self._asked - 1]

    def wrap_model(self, ctx: ToolContext, call: ModelCall, proceed: CallModel) -> ModelStream:
        self._replies.hide(ctx.one_off_values())
        try:
            return self._replies.answer(call, ctx.branch, proceed)
        except StoppedError as stopped:
            self._stop(stopped.problem)

    async def wrap_tool(
        self, ctx: ToolContext, tool: Tool, arguments: Arguments, proceed: CallTool
    ) -> Any:
        self._note(tool, _copied(arguments), ctx)
        self._replies.hide(ctx.one_off_values())  # a tool can use up one that a hook has just set
        try:
            if mock := self._mock_for(tool):
                return self._answer(mock, tool, ctx)
            return await proceed(tool, arguments, ctx)
        finally:
            self._replies.hide(ctx.one_off_values())

    def _note(self, tool: Tool, arguments: Arguments, ctx: ToolContext) -> None:
        calls, name = self._played.calls, tool.name
        if ctx.parent_call_id:
            self._played.calls_by_code.append(Called(name, arguments))
        if isinstance(tool, ActionTool):
            name = tool.action.name
        declared = tool.parameters.get("properties", {}).items()
        given = {k: v["default"] for k, v in declared if isinstance(v, dict) and "default" in v}
        outer = calls[-1] if calls and calls[-1].id == ctx.parent_call_id else None
        if outer and outer.name == name:  # a script's tool and its action are one call
            calls[-1] = Called(name, outer.arguments | arguments, ctx.call_id)
        else:
            calls.append(
                Called(name, given | arguments, ctx.call_id, tool.spec.routes, tool.delegates)
            )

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
        if self._is_guarded and not (tool.read_only or self._is_real(names)):
            got = (
                f"a call to {tool.name}, which was not run. Give it a mock, list it under 'real', "
                "or mark the tool read_only."
            )
            self._stop(Problem("mocks", "no call to a tool that can change things", got))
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
