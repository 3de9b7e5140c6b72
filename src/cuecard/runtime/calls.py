"""Serves the tool calls of one assistant message, and gives each a truthful result."""

import asyncio
from collections.abc import Iterator, Mapping

import msgspec

from cuecard.core.errors import ConfigError, SessionError, did_you_mean
from cuecard.core.events import BranchEvent, ToolResultEvent
from cuecard.core.functions import settle
from cuecard.core.messages import ToolCall, ToolResult, ToolStatus
from cuecard.core.state import to_text
from cuecard.runtime import planning
from cuecard.runtime.invoking import (
    Paused,
    RunContext,
    confirm,
    context_for,
    describe_failure,
    invoke,
)
from cuecard.runtime.progress import Frame
from cuecard.runtime.team import route_branch
from cuecard.runtime.turn import Turn
from cuecard.tools.base import Arguments, Delegate, EndSession, Escalate, Tool, Transfer

MAX_RESULT = 200_000  # characters of a result that are kept
INTERRUPTED = "Interrupted: the call was started but did not finish. It may have had effects."
NOT_STARTED = "Not started: the turn stopped before this call ran. It had no effect."


class _Job(msgspec.Struct):
    call: ToolCall
    tool: Tool | None
    context: RunContext
    arguments: Arguments | None = None  # set once it may run
    result: tuple[ToolStatus, str] | None = None
    paused: Paused | None = None


async def serve_calls(turn: Turn, tools: Mapping[str, Tool]) -> Delegate | None:
    """Run the open calls, side by side where they allow it. A delegation interrupts them."""
    frame = turn.frame
    for group in _groups(turn, tools):
        try:
            for job in group:
                await _admit(turn, job, tools)
            if jobs := [job for job in group if job.result is None]:
                turn.progress.running += [job.call.id for job in jobs]
                await turn.save()  # a call is stored before it runs
                await _run_all(turn, jobs)
        finally:
            delegation = _record(turn, frame, group)
        for job in group:
            if job.result:
                status, text = job.result
                turn.events.append(
                    ToolResultEvent(frame.agent, job.call.id, job.call.name, text, status)
                )
        await turn.save()  # and its result before that is shown
        if paused := next((job.paused for job in group if job.paused), None):
            raise paused
        if delegation:
            return delegation
    return None


def _groups(turn: Turn, tools: Mapping[str, Tool]) -> Iterator[list[_Job]]:
    group: list[_Job] = []
    for call in turn.open_calls(turn.frame):
        job = _Job(call, tools.get(call.name), context_for(turn, call.id))
        if job.tool and (job.tool.sequential or job.tool.confirm or job.tool.target):
            yield from filter(None, (group, [job]))
            group = []
        else:
            group.append(job)
    if group:
        yield group


async def _admit(turn: Turn, job: _Job, tools: Mapping[str, Tool]) -> None:
    """Set the job's arguments if it may run, and otherwise its result."""
    tool, frame = job.tool, turn.frame
    if tool is None:
        hint = did_you_mean(job.call.name, tools.keys() - set(frame.hidden))
        job.result = "not_started", f"Not run: there is no tool '{job.call.name}'.{hint}"
        return
    if reason := await _refusal(turn, tool):
        job.result = "not_started", f"Not run: {reason}"
        return
    try:
        arguments = tool.parse(job.call.arguments.strip() or "{}")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        job.result = "not_started", f"Not run: invalid arguments. {error}"
        return
    for source in turn.member.sources:
        if reason := source.hold(job.context, tool, arguments):
            job.result = "not_started", f"Not run: {reason}"
            return
    try:
        await confirm(turn, tool, arguments, job.call.id)
    except (ConfigError, SessionError):
        raise
    except Exception as error:
        job.result = describe_failure(error)
    job.arguments = arguments


async def _refusal(turn: Turn, tool: Tool) -> str | None:
    frame = turn.frame
    if reason := planning.refusal(turn, tool):
        return reason
    # An earlier call of the batch may have changed what the guard reads.
    if tool.name in frame.hidden or (
        tool.when and not await settle(tool.when(turn.readonly_context(frame.agent)))
    ):
        return f"'{tool.name}' is not available now."
    if frame.outcome and tool.target is not None:
        return "the conversation is already being handed over."
    return None


async def _run_all(turn: Turn, jobs: list[_Job]) -> None:
    if len(jobs) == 1:
        await _run(turn, jobs[0])
        return
    tasks = [asyncio.create_task(_run(turn, job)) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def _run(turn: Turn, job: _Job) -> None:
    assert job.tool is not None
    assert job.arguments is not None
    try:
        job.result = "done", to_text(await invoke(turn, job.tool, job.arguments, job.context))
    except Paused as paused:
        job.paused = paused
    except (ConfigError, SessionError):  # nothing that a model could mend, or should read
        job.result = "interrupted", INTERRUPTED
        raise
    except Exception as error:
        job.result = describe_failure(error)


def _record(turn: Turn, frame: Frame, group: list[_Job]) -> Delegate | None:
    """Put the results in the history, in the order of the calls."""
    for job in group:
        if job.result is None:
            continue
        status, text = job.result
        outcome = job.context.outcome if status == "done" else None
        if outcome and job.tool and (branch := route_branch(frame.agent, job.tool)):
            turn.events.append(BranchEvent(frame.agent, branch))
        if isinstance(outcome, Delegate):  # its result is the delegate's answer
            job.result = None
            return outcome
        frame.outcome = frame.outcome or outcome
        job.result = status, add_result(turn, frame, job.call, status, text)
    return None


def add_result(turn: Turn, frame: Frame, call: ToolCall, status: ToolStatus, text: str) -> str:
    if (extra := len(text) - MAX_RESULT) > 0:
        text = f"{text[:MAX_RESULT]}\n[{extra:,} more characters were cut]"
    text = text.encode(errors="replace").decode()  # file names can hold lone surrogates
    turn.add(ToolResult(call.id, call.name, text, status, branch=frame.branch))
    if call.id in turn.progress.running:
        turn.progress.running.remove(call.id)
    return text


def abandon_calls(turn: Turn) -> None:
    """End a turn that was cancelled, crashed or left paused, with a result for every call."""
    progress = turn.progress
    # A call that waits for a yes has done nothing, nor has one whose first inner call waits.
    asked = progress.approval.call_id if progress.approval else None
    for frame in reversed(progress.frames):
        for call in turn.open_calls(frame):
            if asked in (call.id, f"{call.id}.1"):
                add_result(
                    turn, frame, call, "denied", "Denied: the conversation moved on instead."
                )
            elif call.id in progress.running:
                add_result(turn, frame, call, "interrupted", INTERRUPTED)
            else:
                add_result(turn, frame, call, "not_started", NOT_STARTED)
        match frame.outcome:  # a result has already told the model that this happened
            case Transfer(to) if not frame.branch:
                progress.active = to
            case EndSession():
                progress.status = "ended"
            case Escalate() as escalation:
                progress.escalation = escalation
    if progress.frames:
        progress.hooks_run += 1  # the id of a hook that was under way is not used again
    progress.frames, progress.running, progress.approval, progress.replay = [], [], None, None
