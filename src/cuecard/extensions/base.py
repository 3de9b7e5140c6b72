"""The protocol between the loop and all that adds to it."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec import Struct

from cuecard.core.events import Event
from cuecard.core.files import Location
from cuecard.core.messages import Message, ToolResult, ToolSpec
from cuecard.core.prompts import Prompt, Section
from cuecard.models.base import Model, ModelSettings, Reply
from cuecard.tools.base import Arguments, Tool, ToolContext


class Parts(Struct):
    """What extensions add to one model call. Reuse `Section` and `Tool` objects between calls."""

    rules: list[Section] = []  # the same for a whole session; they follow the instruction
    context: list[Section] = []  # what changes during a session; these may be sent late
    skills: list[Section] = []  # for the preset's {{skills}} slot
    planning: list[Section] = []  # for its {{planning}} slot
    tools: list[Tool] = []
    hidden: set[str] = set()  # the names of tools to withhold from this call,
    only: set[str] | None = None  # or of the only ones to offer
    preset: str = ""  # in place of "reason", for an agent that has chosen none
    phased: bool = False  # the turn has phases, and a chosen preset holds only in its own
    quiet: bool = False  # the reply is not streamed, since `before_answer` may turn it down
    working: bool = False  # nor is it held to the answer's schema

    def add(self, name: str, text: str, *, changes: bool = False) -> None:
        """Add a section whose source is the line that calls this."""
        caller = sys._getframe(1)  # noqa: SLF001
        source = Location.of(caller.f_code.co_filename, caller.f_lineno)
        (self.context if changes else self.rules).append(Section(name, source, text))


class ModelCall(Struct, frozen=True):
    """A model call before it is laid out for its model. Change one with `msgspec.structs.replace`.

    What is stored is the call as the last extension passed it on.
    """

    model: Model
    prompt: Prompt  # its sections, the answer's schema and the names of the tools on offer
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]  # all of the agent's, so that withholding one can spare the cache
    settings: ModelSettings


class Retry(Struct, frozen=True):
    """From `check_answer` or `review`: ask again, with the answer in sight and this feedback."""

    feedback: str


class NotYet(Struct, frozen=True):
    """From `before_answer`: the reply is no answer, and the model goes on."""

    keep: bool = False  # it stays in the history as working text, which the user never sees


ModelStream = AsyncGenerator[str | Event | Reply, None]  # pieces of text and events, then a `Reply`
CallModel = Callable[[ModelCall], ModelStream]
CallTool = Callable[[Tool, Arguments, ToolContext], Awaitable[Any]]


class Extension:
    """Override what you need. One serves many sessions at once, so it remembers in `ctx.stored`.

    class Audit(Extension):
        async def wrap_tool(self, ctx, tool, arguments, proceed):
            log.info("%s calls %s", ctx.user_id, tool.name)
            return await proceed(tool, arguments, ctx)
    """

    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        """Add sections and tools for the next model call. `explain` calls this too."""

    def wrap_model(self, ctx: ToolContext, call: ModelCall, proceed: CallModel) -> ModelStream:
        """Watch, change or stand in for a model call, its retries included."""
        return proceed(call)

    def hold(self, ctx: ToolContext, tool: Tool, arguments: Arguments) -> str | None:
        """See a model's call before anyone is asked to confirm it. To stop it, return why."""
        return None

    async def wrap_tool(
        self, ctx: ToolContext, tool: Tool, arguments: Arguments, proceed: CallTool
    ) -> Any:
        """Watch, change or stand in for a tool call, whether a model or code made it."""
        return await proceed(tool, arguments, ctx)

    def after_calls(self, ctx: ToolContext, results: Sequence[ToolResult]) -> None:
        """See the results of all the calls of one reply."""

    def before_answer(self, ctx: ToolContext, text: str) -> NotYet | None:
        """See a reply in words that was not streamed, before it is taken for the answer."""
        return None

    async def review(self, ctx: ToolContext, answer: Any) -> Any:
        """Like `check_answer`. An extension that overrides this holds each answer back."""
        return None

    def fingerprint(self) -> tuple[str, ...]:
        """The texts that it adds, before any value is filled in, for the prompt's version."""
        return ()

    def wrap_turn(self, ctx: ToolContext) -> AbstractContextManager[object]:
        """Entered around the whole of a run that begins with this extension in force."""
        return nullcontext()


def overriding(extensions: Sequence[Extension], method: Callable[..., Any]) -> list[Extension]:
    """Those that have their own `method`, such as `Extension.review`."""
    return [each for each in extensions if getattr(type(each), method.__name__) is not method]
