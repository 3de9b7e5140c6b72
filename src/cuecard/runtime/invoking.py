"""Running a user's tool or hook: its context, its confirmation, its timeout, and pausing it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from cuecard.context.base import Parts
from cuecard.core.errors import ConfigError, SessionError, ToolError
from cuecard.core.events import ApprovalEvent, ToolCallEvent, ToolResultEvent
from cuecard.core.functions import MaybeAwaitable, settle, source_of
from cuecard.core.messages import ToolStatus
from cuecard.core.state import WatchedState, to_json, to_text
from cuecard.runtime.options import log, outer_suffix
from cuecard.runtime.turn import Turn
from cuecard.tools.base import (
    Arguments,
    Outcome,
    Tool,
    ToolContext,
    ToolDeniedError,
    ToolInterruptedError,
)

T = TypeVar("T")
DENIED = "Denied: the call was not confirmed, so nothing was run."


class Paused(BaseException):
    """A call needs a confirmation that nobody is here to give. A tool must not catch this."""

    def __init__(self, approval: ApprovalEvent) -> None:
        self.approval = approval


@dataclass(kw_only=True, slots=True)
class RunContext(ToolContext):
    """A `ToolContext` inside a turn."""

    state: WatchedState
    _turn: Turn
    _calls: int = 0
    _is_hook: bool = False
    _is_inner: bool = False  # of a tool that code called
    _tool_name: str = ""

    async def call_tool(self, tool: Tool, arguments: Arguments | None = None) -> Any:
        if self.explaining:
            return None
        if not isinstance(tool, Tool):
            raise ConfigError(
                f"call_tool takes a Tool: write tool({getattr(tool, '__name__', '...')})."
            )
        turn, arguments = self._turn, arguments or {}
        self._calls += 1
        inner = context_for(turn, f"{self.call_id}.{self._calls}")
        inner.state, inner._is_inner = self.state, True
        key = f"{inner.call_id} {tool.name}"
        if key not in turn.replay.results:
            try:
                await confirm(turn, tool, arguments, inner.call_id)
                if self._is_hook:  # no save has yet said that this turn may have had effects
                    await turn.store()
                value = await invoke(turn, tool, arguments, inner)
            except (ConfigError, SessionError):
                raise
            except Exception as error:
                turn.replay.results[key] = describe_failure(error)
                self._report(inner.call_id, tool, arguments, *turn.replay.results[key])
                raise
            turn.replay.results[key] = "done", value
            self._report(inner.call_id, tool, arguments, "done", value)
            self.outcome = inner.outcome or self.outcome
        status, value = turn.replay.results[key]
        if status != "done":
            raise (ToolDeniedError if status == "denied" else ToolError)(value)
        return value

    def _report(
        self, call_id: str, tool: Tool, arguments: Arguments, status: ToolStatus, result: Any
    ) -> None:
        """Both events come once the call is over, so a call that pauses is reported once."""
        # A tool that begins by calling one of its own name only wraps it, as a script's tool does.
        wrapped = tool.name == self._tool_name and call_id == f"{self.call_id}.1"
        if not (wrapped or self._is_inner):
            self.events += [
                ToolCallEvent(self.agent_name, call_id, tool.name, _shown(arguments)),
                ToolResultEvent(self.agent_name, call_id, tool.name, _shown(result), status),
            ]

    async def find_tool(self, name: str) -> Tool | None:
        parts = Parts()
        for member in self._turn.member.lineage:
            if member.mcp:
                await member.mcp.contribute(self, parts)
        return next((tool for tool in parts.tools if tool.name == name), None)


def _shown(value: Any) -> str:
    """A value that was meant for code, which need not be valid Unicode."""
    return to_text(value).encode(errors="replace").decode()


def context_for(turn: Turn, call_id: str = "") -> RunContext:
    return RunContext(
        state=WatchedState(turn.state),
        call_id=call_id,
        explaining=turn.explaining,
        notes=turn.progress.notes,
        events=turn.events,
        _turn=turn,
        **turn.context_fields(turn.frame.agent),
    )


def decision_key(approval: ApprovalEvent) -> str:
    """A yes holds for these arguments only."""
    return f"{approval.call_id} {approval.name} {approval.arguments}"


async def confirm(turn: Turn, tool: Tool, arguments: Arguments, call_id: str) -> None:
    """Return if the call may run. Otherwise raise `ToolDeniedError`, or `Paused`."""
    if not tool.confirm:
        return
    approval = ApprovalEvent(
        turn.frame.agent,
        call_id,
        tool.name,
        to_text(arguments),
        "user" if tool.confirm == "user" else "operator",
        await settle(tool.preview(arguments)) if tool.preview else "",
    )
    key = decision_key(approval)
    if key not in turn.replay.decisions:
        if not (approve := turn.options.get("approve") or turn.policy.approve):
            raise Paused(approval)
        try:
            turn.replay.decisions[key] = await settle(approve(approval)) is True
        except Exception as error:  # the developer's to mend, not the model's
            raise ConfigError(f"{source_of(approve)}: approve raised {error!r}") from error
    if not turn.replay.decisions[key]:
        raise ToolDeniedError(DENIED)


async def invoke(turn: Turn, tool: Tool, arguments: Arguments, context: RunContext) -> Any:
    context._tool_name = tool.name
    seconds = tool.timeout or turn.policy.tool_timeout
    token = outer_suffix.set(turn.suffix)
    deadline = asyncio.timeout(None if seconds == float("inf") else seconds)
    try:
        with turn.tracer.tool(tool.name, context.call_id):
            async with deadline:
                if stand_in := turn.options.get("call_tool"):
                    return await stand_in(tool, arguments, context)
                return await tool.run(arguments, context)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ToolInterruptedError(
            f"Interrupted: no result after {seconds:g} seconds. It may have had effects."
        ) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ToolInterruptedError(  # something that the tool waited for, not the run
            "Interrupted: its work was cancelled. It may have had effects."
        ) from None
    except Paused:
        turn.replay.undo |= context.state.undo()
        raise
    finally:
        outer_suffix.reset(token)


def describe_failure(error: Exception) -> tuple[ToolStatus, str]:
    if isinstance(error, ToolDeniedError):
        return "denied", str(error)
    if isinstance(error, ToolInterruptedError):
        return "interrupted", str(error)
    if isinstance(error, ToolError):
        return "failed", f"Error: {error}"
    log.info("A tool raised an exception.", exc_info=error)
    return "failed", f"Error: {type(error).__name__}: {error}"


def storable(value: Any) -> Any:
    try:
        return msgspec.json.decode(to_json(value))
    except (TypeError, ValueError):
        return to_text(value)


async def run_hook(
    turn: Turn, hook: Callable[..., MaybeAwaitable[T]], *arguments: Any
) -> tuple[T, Outcome | None]:
    """What a hook returned, and what it asked to happen next."""
    context = context_for(turn, f"{turn.key.session_id}-hook-{turn.progress.hooks_run}")
    context._is_hook = True
    try:
        value = await settle(hook(context, *arguments))
    except Paused:
        turn.replay.undo |= context.state.undo()
        raise  # it keeps its id for its second run
    except BaseException:
        turn.progress.hooks_run += 1
        raise
    turn.progress.hooks_run += 1
    await turn.flush()
    return value, context.outcome
