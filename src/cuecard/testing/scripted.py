"""A model that gives the replies you wrote, for offline and exact tests."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Self

from msgspec.structs import replace

from cuecard.core.errors import ModelError
from cuecard.core.messages import ToolCall, Usage
from cuecard.core.prompts import estimate_tokens
from cuecard.core.state import to_text
from cuecard.models.base import Model, Reply, Request

Said = str | ToolCall | Sequence[str | ToolCall] | Exception
ScriptStep = Said | Callable[[Request], Said]


class ScriptError(ModelError, AssertionError):
    """The model was called more often, or less often, than its script says."""


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A step, or part of one, that calls a tool."""
    return ToolCall("", name, to_text(arguments))


class ScriptedModel(Model):
    """Gives one step for each model call, and keeps what it was sent in `requests`.

    A step is text, a `call(...)`, a list of those, an exception to raise, or a function of the
    request that returns one of these. A call past the last step fails. So does an unused step,
    at the end of a `with` block or in `assert_done()`.
    """

    name = "scripted"
    is_local_script = True

    def __init__(self, steps: Iterable[ScriptStep] = (), *, late_system: bool = False) -> None:
        self.steps: list[ScriptStep] = [steps] if isinstance(steps, str) else list(steps)
        self.requests: list[Request] = []
        self.late_system = late_system

    async def takes_late_system(self) -> bool:
        return self.late_system

    async def stream(self, request: Request) -> AsyncGenerator[str | Reply, None]:
        self.requests.append(request)
        number = len(self.requests)
        if number > len(self.steps):
            raise ScriptError(
                f"Unexpected model call {number}, by agent '{request.agent}': "
                f"the script has {len(self.steps)} step(s)."
            )
        step = self.steps[number - 1]
        said = step(request) if callable(step) else step
        if isinstance(said, Exception):
            raise said
        parts = [said] if isinstance(said, str | ToolCall) else said
        text = "".join(part for part in parts if isinstance(part, str))
        for word in re.findall(r"\s*\S+|\s+", text):
            yield word
        calls = [part for part in parts if isinstance(part, ToolCall)]
        yield Reply(
            calls=tuple(replace(c, id=c.id or f"call_{number}_{i}") for i, c in enumerate(calls)),
            usage=Usage(estimate_tokens(request.system + request.late), estimate_tokens(text)),
        )

    def assert_done(self) -> None:
        if unused := self.steps[len(self.requests) :]:
            raise ScriptError(
                f"{len(unused)} scripted step(s) were never used, from {unused[0]!r}."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.assert_done()
