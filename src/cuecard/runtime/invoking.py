"""Running a tool: its confirmation, its extensions, its timeout, and what a failure tells."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from cuecard.core.errors import (
    ConfigError,
    ModelError,
    StateConflictError,
    StateError,
    ToolError,
)
from cuecard.core.events import (
    ApprovalEvent,
)
from cuecard.core.facts import Decision, Routing
from cuecard.core.functions import locate, settle
from cuecard.core.messages import ToolStatus
from cuecard.core.state import to_text
from cuecard.extensions.base import CallTool, Extension, overriding
from cuecard.runtime.options import log, outer_suffix
from cuecard.runtime.run import Actor
from cuecard.tools.base import (
    Arguments,
    Delegate,
    Denial,
    Escalate,
    Outcome,
    Tool,
    ToolContext,
    ToolDeniedError,
    ToolInterruptedError,
    Transfer,
)

INTERRUPTED = "Interrupted: the call was started but did not finish. It may have had effects."
DENIED = "Denied: the call was not confirmed, so nothing was run."
_deadlines: ContextVar[tuple[asyncio.Timeout, ...]] = ContextVar("deadlines", default=())


class Paused(BaseException):
    """A call needs a confirmation that nobody is here to give. A tool must not catch this."""

    def __init__(self, approval: ApprovalEvent) -> None:
        self.approval = approval


async def confirm(
    actor: Actor, tool: Tool, arguments: Arguments, call_id: str, parent: str = ""
) -> None:
    """Return if the call may run. Otherwise raise `ToolDeniedError`, or `Paused`."""
    who = await settle(tool.confirm(arguments)) if callable(tool.confirm) else tool.confirm
    if not who:
        return
    approval = ApprovalEvent(
        actor.frame.agent,
        call_id,
        tool.name,
        to_text(actor.session.state.masked(arguments) if parent else arguments),  # it is stored
        "user" if who == "user" else "operator",
        actor.session.state.masked(await settle(tool.preview(arguments))) if tool.preview else "",
        parent,
    )
    run = actor.run
    decision = run.turn.decisions.pop(decision_key(approval), None)
    if decision is None:
        if not (approve := run.options.get("approve") or run.policy.approve):
            raise Paused(approval)
        async with _clocks_stopped(), run.asking:
            await run.outbox.drained()
            try:
                decision = as_decision(await settle(approve(approval)))
            except Exception as error:  # the developer's to mend, not the model's
                raise ConfigError(f"{locate(approve)}: approve raised {error!r}") from error
    actor.note(Decision(call_id, tool.name, decision is True))
    if isinstance(decision, Denial) and decision.reason:
        raise ToolDeniedError(f"{DENIED} The reason given: {decision.reason}")
    if decision is not True:
        raise ToolDeniedError(DENIED)


@asynccontextmanager
async def _clocks_stopped() -> AsyncIterator[None]:
    """The time that a person takes does not count against the tools that wait for them."""
    loop = asyncio.get_running_loop()
    left = [
        (each, when - loop.time())
        for each in _deadlines.get()
        if (when := each.when()) and not each.expired()
    ]
    for deadline, _ in left:
        deadline.reschedule(None)
    try:
        yield
    finally:
        for deadline, seconds in left:
            with suppress(RuntimeError):  # that tool has ended
                deadline.reschedule(loop.time() + seconds)


def decision_key(approval: ApprovalEvent) -> str:
    """A yes holds for these arguments only."""
    return f"{approval.call_id} {approval.name} {approval.arguments}"


def as_decision(given: object) -> bool | Denial:
    return given if isinstance(given, Denial) else given is True


async def invoke(actor: Actor, tool: Tool, arguments: Arguments, context: ToolContext) -> Any:
    proceed: CallTool = _run_tool
    for extension in reversed(overriding(actor.extensions, Extension.wrap_tool)):
        proceed = partial(_wrapped, extension, proceed)
    seconds = tool.timeout or actor.run.policy.tool_timeout
    token = outer_suffix.set(actor.run.suffix)
    deadline = asyncio.timeout(None if seconds == float("inf") else seconds)
    clocks = _deadlines.set((*_deadlines.get(), deadline))
    if not tool.read_only and tool.target is None:
        actor.session.record.last_effect = actor.session.record.turn
    try:
        async with deadline:
            return await proceed(tool, arguments, context)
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
    finally:
        outer_suffix.reset(token)
        _deadlines.reset(clocks)


def _run_tool(tool: Tool, arguments: Arguments, context: ToolContext) -> Awaitable[Any]:
    return tool.run(arguments, context)


def _wrapped(
    extension: Extension, proceed: CallTool, tool: Tool, arguments: Arguments, context: ToolContext
) -> Awaitable[Any]:
    return extension.wrap_tool(context, tool, arguments, proceed)


def status_of(error: Exception) -> ToolStatus:
    if isinstance(error, ToolDeniedError):
        return "denied"
    return "interrupted" if isinstance(error, ToolInterruptedError) else "failed"


def told_of(error: Exception) -> str:
    return f"the tool failed with {type(error).__name__}."


def describe_failure(error: Exception, tool: Tool) -> tuple[ToolStatus, str]:
    """What the model is told. The text of an unexpected exception may hold a secret."""
    if (status := status_of(error)) != "failed":
        return status, str(error)
    if isinstance(error, ToolError):
        return status, f"Error: {error}"
    if isinstance(error, StateConflictError):
        undone = (
            "This call's changes to the state were not kept, but it may have had other effects."
        )
        return status, f"Error: {error} {undone}"
    if isinstance(error, StateError):
        return status, f"Error: {error}"
    if isinstance(error, ModelError):  # of a child turn; its text may quote the suffix
        log.error("The tool '%s' (%s) failed: %s", tool.name, tool.source, error.storable or error)
    elif not getattr(error, "is_logged", False):  # once, though it passes through several tools
        log.error("The tool '%s' (%s) raised an exception.", tool.name, tool.source, exc_info=error)
        with suppress(AttributeError):
            error.is_logged = True  # type: ignore[attr-defined]
    return status, f"Error: {told_of(error)}"


def note_outcome(actor: Actor, call_id: str, outcome: Outcome) -> None:
    match outcome:
        case Transfer(to):
            actor.note(Routing(call_id, "transfer", to))
        case Delegate(to):
            actor.note(Routing(call_id, "delegate", to))
        case Escalate(reason):
            actor.note(Routing(call_id, "escalate", reason))
        case _:
            actor.note(Routing(call_id, "end_session"))
