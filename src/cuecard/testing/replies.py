"""Where a scenario's model replies come from: its script, or a live model."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ModelError
from cuecard.core.messages import ToolCall
from cuecard.core.offline import offline
from cuecard.core.prompts import Prompt
from cuecard.core.state import to_text
from cuecard.extensions.base import CallModel, ModelCall, ModelStream
from cuecard.models.base import Model, Reply, Request
from cuecard.testing.checks import PlayedTurn, Problem, show
from cuecard.testing.format import ScriptedCall, Turn, listed
from cuecard.testing.recorded import check_request, check_turn, request_of
from cuecard.testing.subject import Subject

_OWN_RUNNER = (
    "A scripted or replayed test calls none. In place of a Runner of its own, a hook or a tool can "
    "`await ctx.run(agent, ...)`, whose replies then come from 'model:' or the recording. A tool "
    'can also be mocked. At the top of a file, put the call under `if __name__ == "__main__":`.'
)


def offline_unless(live: bool, *, whole_process: bool = False) -> AbstractContextManager[None]:
    return nullcontext() if live else offline(_OWN_RUNNER, whole_process=whole_process)


class StoppedError(ConfigError):
    """A turn cannot go on. As a `ConfigError` it is not handed to the model as a tool's result."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.got)
        self.problem = problem


class FixedReply(Model):
    """Answers one call with what a script or a recording holds."""

    is_local_script = True

    def __init__(self, name: str, text: str = "", end: Reply | ModelError | None = None) -> None:
        self.name, self._text, self._end = name, text, end or Reply()

    async def stream(self, request: Request) -> AsyncGenerator[str | Reply, None]:
        if isinstance(self._end, ModelError):
            raise self._end
        yield self._text
        yield self._end


class Replies:
    """Those of the live model. It serves one run of one scenario."""

    mode: Literal["live", "scripted", "replay"] = "live"
    model: Model | None = None  # in place of every agent's own, which may need a key

    def begin(self, turn: Turn) -> None:
        pass

    def answer(self, call: ModelCall, branch: str, proceed: CallModel) -> ModelStream:
        return proceed(call)

    def hide(self, values: Mapping[str, Any]) -> None:
        """These `temp:` values must reach no file."""

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        return iter(())


class Scripted(Replies):
    mode = "scripted"
    model = FixedReply("scripted")

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def begin(self, turn: Turn) -> None:
        self._turn, self._steps = turn, listed(turn.model)
        self._unused = list(range(len(self._steps)))

    def answer(self, call: ModelCall, branch: str, proceed: CallModel) -> ModelStream:
        parts = listed(self._steps[self._take_step(call.prompt, branch)])
        text = "".join([part for part in parts if isinstance(part, str)])
        calls = [part for part in parts if isinstance(part, ScriptedCall)]
        if error := next((one.error for one in calls if one.error), None):
            return proceed(replace(call, model=FixedReply("scripted", end=ModelError(error))))
        reply = Reply(calls=tuple([self._call(one, call.prompt) for one in calls]))
        return proceed(replace(call, model=FixedReply("scripted", text, reply)))

    def _take_step(self, prompt: Prompt, branch: str) -> int:
        if not self._unused:
            count = len(self._steps)
            got = (
                f"call {count + 1}, by {prompt.agent}. Add its reply under 'model:', "
                "or run with --live."
            )
            raise StoppedError(Problem("model", f"{count} model call(s)", got))
        requests = dict(enumerate(self._turn.recorded.requests if self._turn.recorded else ()))
        # Delegates run side by side, so their calls can come in another order than they did.
        own = [i for i in self._unused if i in requests and requests[i].topic == prompt.agent]
        self._unused.remove(index := own[0] if branch and own else self._unused[0])
        if index in requests:
            now = request_of(prompt, self._subject)
            for problem in check_request(index + 1, requests[index], now):
                raise StoppedError(problem)
        return index

    def _call(self, call: ScriptedCall, prompt: Prompt) -> ToolCall:
        if call.call:
            return ToolCall("", call.call, to_text(call.arguments))
        routes = self._subject.routes(prompt.agent)
        if call.transfer not in routes:
            wanted = f"a route from {prompt.agent} to {call.transfer}"
            raise StoppedError(Problem("model", wanted, f"routes to {', '.join(routes) or 'none'}"))
        return ToolCall("", max(routes[call.transfer], key=prompt.tools.__contains__), "{}")

    def end(self, played: PlayedTurn) -> Iterator[Problem]:
        # Otherwise a script would play on after its tool was renamed or its guard closed.
        for name, reason in played.not_started:
            if name not in listed(self._turn.expect.refused):
                got = f"{reason}\nIf that is meant, expect 'refused: {name}'."
                raise StoppedError(Problem("model", f"the call to {name} to run", got))
        if self._unused:
            count, first = len(self._steps), self._steps[self._unused[0]]
            got = f"{count - len(self._unused)}, so this reply was not used: {show(first)}"
            yield Problem("model", f"{count} model call(s)", got)
        if self._turn.recorded:
            yield from check_turn(self._turn.recorded, played)
