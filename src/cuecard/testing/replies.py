"""Where a scenario's model replies come from: its script, or a live model."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import Any, Literal

from cuecard.core.errors import ConfigError
from cuecard.core.messages import ToolCall
from cuecard.core.prompts import CallRecord
from cuecard.core.state import to_text
from cuecard.models.base import Model, Reply, Request
from cuecard.testing.checks import PlayedTurn, Problem, show
from cuecard.testing.format import ScriptedCall, Turn, listed
from cuecard.testing.subject import Subject

CallModel = Callable[[Model, Request], AsyncGenerator[str | Reply, None]]


class StoppedError(ConfigError):
    """A turn cannot go on. As a `ConfigError` it is not handed to the model as a tool's result."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.got)
        self.problem = problem


class Replies:
    """Those of the live model. It serves one run of one scenario."""

    mode: Literal["live", "scripted", "replay"] = "live"

    def __init__(self, call_model: CallModel | None = None) -> None:
        self._call_model = call_model

    def begin(self, turn: Turn) -> None:
        pass

    def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        return self._call_model(model, request) if self._call_model else model.stream(request)

    def called(self, record: CallRecord) -> None:
        """A call is over, and none of its tools has run yet."""

    def hide(self, state: Mapping[str, Any]) -> None:
        """Its `temp:` values must reach no file."""

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        return iter(())


class Scripted(Replies):
    mode = "scripted"

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def begin(self, turn: Turn) -> None:
        self.turn, self.steps, self.used = turn, listed(turn.model), 0

    async def stream(self, model: Model, request: Request) -> AsyncGenerator[str | Reply, None]:
        if self.used == len(self.steps):
            got = (
                f"call {self.used + 1}, by {request.agent}. Add its reply under 'model:', "
                "or run with --live."
            )
            raise StoppedError(Problem("model", f"{self.used} model call(s)", got))
        parts = listed(self.steps[self.used])
        self.used += 1
        yield "".join([part for part in parts if isinstance(part, str)])
        calls = [part for part in parts if not isinstance(part, str)]
        yield Reply(calls=tuple([self._call(call, request) for call in calls]))

    def _call(self, call: ScriptedCall, request: Request) -> ToolCall:
        if call.call:
            return ToolCall("", call.call, to_text(call.arguments))
        routes = self.subject.routes(request.agent)
        if call.transfer not in routes:
            wanted = f"a route from {request.agent} to {call.transfer}"
            raise StoppedError(Problem("model", wanted, f"routes to {', '.join(routes) or 'none'}"))
        return ToolCall("", min(routes[call.transfer], key=request.hidden.__contains__), "{}")

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        # Otherwise a script would play on after its tool was renamed or its guard closed.
        for name, reason in played.not_started:
            if name not in listed(self.turn.expect.refused):
                got = f"{reason}\nIf that is meant, expect 'refused: {name}'."
                raise StoppedError(Problem("model", f"the call to {name} to run", got))
        if unused := self.steps[self.used :]:
            got = f"{self.used}, so this reply was not used: {show(unused[0])}"
            yield Problem("model", f"{len(self.steps)} model call(s)", got)
