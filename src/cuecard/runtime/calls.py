"""Serves the tool calls of one reply, and gives each a truthful result."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from cuecard.core.errors import (
    ConfigError,
    ContextOverflowError,
    SessionError,
    StateError,
    did_you_mean,
)
from cuecard.core.events import BranchEvent, ToolResultEvent, TransferEvent
from cuecard.core.functions import settle
from cuecard.core.messages import AssistantMessage, ToolCall, ToolResult, ToolStatus
from cuecard.core.state import valid_unicode
from cuecard.runtime.children import request_from, work_below
from cuecard.runtime.context import RunContext, passing_context
from cuecard.runtime.emitting import contained, unwrapped
from cuecard.runtime.invoking import (
    INTERRUPTED,
    Paused,
    confirm,
    describe_failure,
    invoke,
    note_outcome,
)
from cuecard.runtime.records import Batch, Frame
from cuecard.runtime.replay import Invocation
from cuecard.runtime.run import Actor
from cuecard.runtime.team import route_branch
from cuecard.tools.base import (
    Arguments,
    Delegate,
    Tool,
    ToolContext,
    ToolInterruptedError,
    ToolOutput,
)
from cuecard.tools.results import output_of

MAX_RESULT = 200_000  # characters of a result that are kept
NOT_STARTED = "Not started: the turn stopped before this call ran. It had no effect."
UNAVAILABLE = "Not run: '{}' is not available now."
MOVED_ON = "Denied: the conversation moved on instead."
CUT_OFF = "Not run: the call was cut off by the limit on output. Make it again, or a shorter one."


async def serve_calls(actor: Actor, tools: Mapping[str, Tool]) -> None:
    """Run the open calls, side by side where they allow it."""
    for group in _groups(actor, tools):
        await actor.watch(_serve_group(actor, group, tools))
        await actor.flush()


def _batch(actor: Actor) -> Batch:
    assert actor.frame.batch
    return actor.frame.batch


def _unanswered(actor: Actor) -> list[ToolCall]:
    batch = _batch(actor)
    asked = actor.session.messages[batch.position]
    assert isinstance(asked, AssistantMessage)
    waiting = {*batch.open} - batch.finished.keys()
    return [call for call in asked.calls if call.id in waiting]


def _groups(actor: Actor, tools: Mapping[str, Tool]) -> Iterator[list[ToolCall]]:
    group: list[ToolCall] = []
    for call in _unanswered(actor):
        tool = tools.get(call.name)
        if tool and (tool.sequential or tool.confirm or tool.spec.routes):
            yield from filter(None, (group, [call]))
            group = []
        else:
            group.append(call)
    if group:
        yield group


async def _serve_group(actor: Actor, calls: list[ToolCall], tools: Mapping[str, Tool]) -> None:
    batch, frame = _batch(actor), actor.frame
    jobs = []
    for call in calls:
        if call.id in frame.children:
            jobs.append(partial(_delegate, actor, call, Delegate(frame.children[call.id].agent)))
        elif call.id in frame.replays and call.name in tools:
            arguments = tools[call.name].parse(call.arguments.strip() or "{}")
            jobs.append(partial(_run, actor, call, tools[call.name], arguments))
        elif call.id in batch.running:
            jobs.append(partial(answer_with, actor, call, "interrupted", INTERRUPTED))
        elif isinstance(admitted := await _admit(actor, call, tools), dict):
            batch.running.append(call.id)
            jobs.append(partial(_run, actor, call, tools[call.name], admitted))
        else:
            jobs.append(partial(answer_with, actor, call, *admitted))
    await actor.session.save(refresh=True)  # a call is stored before it runs
    if len(jobs) == 1:
        await jobs[0]()
        return
    tasks = [asyncio.create_task(contained(_until_paused(job))) for job in jobs]
    try:
        for finished in asyncio.as_completed(tasks):
            unwrapped(await finished)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:  # the others ask again when this one has its answer
        if paused := unwrapped(task.result()):
            raise paused


async def _until_paused(job: Callable[[], Awaitable[None]]) -> Paused | None:
    try:
        await job()
    except Paused as paused:
        return paused
    return None


async def _admit(
    actor: Actor, call: ToolCall, tools: Mapping[str, Tool]
) -> Arguments | tuple[ToolStatus, str]:
    """The call's arguments if it may run, and otherwise its result."""
    batch = _batch(actor)
    if (tool := tools.get(call.name)) is None:
        hint = did_you_mean(call.name, tools.keys() - set(batch.hidden))
        return "not_started", f"Not run: there is no tool '{call.name}'.{hint}"
    if tool.name in batch.hidden or (
        tool.when and not await settle(tool.when(actor.readonly_context()))
    ):
        return "not_started", UNAVAILABLE.format(tool.name)
    if batch.outcomes and tool.target is not None:
        return "not_started", "Not run: the conversation is already being handed over."
    try:
        arguments = tool.parse(call.arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        return "not_started", f"Not run: invalid arguments. {error}"
    if extensions := actor.extensions:
        with passing_context(actor, call.id) as context:
            for extension in extensions:
                if reason := extension.hold(context, tool, arguments):
                    return "not_started", f"Not run: {reason}"
    try:
        await confirm(actor, tool, arguments, call.id)
    except (ConfigError, SessionError):
        raise
    except Exception as error:
        return describe_failure(error, tool)
    return arguments


async def answer_with(actor: Actor, call: ToolCall, status: ToolStatus, text: str) -> None:
    set_result(actor, call, status, ToolOutput(text))
    await _deliver(actor)


async def _run(actor: Actor, call: ToolCall, tool: Tool, arguments: Arguments) -> None:
    invocation, batch = Invocation(actor, call.id), _batch(actor)
    context = RunContext.of(invocation, tool.name)
    try:
        async with actor.alone if tool.sequential else nullcontext():
            status, output = await _perform(invocation, tool, arguments, context)
        outcome = context.outcome if status == "done" else None

        def record() -> None:
            if not isinstance(outcome, Delegate):
                set_result(actor, call, status, output)
                batch.outcomes |= {call.id: outcome} if outcome else {}

        await invocation.commit(record)
    except StateError as error:  # its writes do not stand, so it is not done
        if error is not invocation.state.failure:
            raise
        batch.outcomes.pop(call.id, None)
        return await answer_with(actor, call, *describe_failure(error, tool))
    if outcome:
        note_outcome(actor, call.id, outcome)
        if branch := route_branch(actor.frame.agent, tool):
            actor.run.outbox.post(BranchEvent(actor.frame.agent, branch))
    if not isinstance(outcome, Delegate):
        return await _deliver(actor)
    actor.run.outbox.post(TransferEvent(actor.frame.agent, outcome.to, "delegate"))
    return await _delegate(actor, call, outcome)


async def _perform(
    invocation: Invocation, tool: Tool, arguments: Arguments, context: ToolContext
) -> tuple[ToolStatus, ToolOutput]:
    actor = invocation.actor
    try:
        if tool.when:  # again, on the very values that the call will read
            view = context.session
            seen = replace(actor.readonly_context(), state=view.state, session=view)
            if not await settle(tool.when(seen)):
                return "not_started", ToolOutput(UNAVAILABLE.format(tool.name))
        return "done", output_of(
            await invocation.run(partial(invoke, actor, tool, arguments, context))
        )
    except (ConfigError, SessionError):  # nothing that a model could mend, or should read
        raise
    except Exception as error:
        status, text = describe_failure(error, tool)
        return status, ToolOutput(text)


async def _delegate(actor: Actor, call: ToolCall, task: Delegate) -> None:
    """The delegate's answer is the call's result."""
    caller, agent = actor.frame.agent, actor.team[task.to].name
    status: ToolStatus = "interrupted"
    try:
        delegate = await work_below(actor, call.id, agent, request_from(caller, task.request))
        assert delegate.frame.reply
        status, agent, text = "done", delegate.frame.agent, delegate.frame.reply.text
    except ContextOverflowError as error:
        text = f"Interrupted: {error.storable or error} It may have had effects."
    except ToolInterruptedError as error:
        text = str(error)
    actor.run.outbox.post(TransferEvent(agent, caller, "return"))
    await answer_with(actor, call, status, text)


def set_result(actor: Actor, call: ToolCall, status: ToolStatus, output: ToolOutput) -> None:
    text = output.text
    if (extra := len(text) - MAX_RESULT) > 0:
        text = f"{text[:MAX_RESULT]}\n[{extra:,} more characters were cut]"
    text = valid_unicode(text)
    result = ToolResult(
        call.id, call.name, text, status, output.images, output.pdfs, branch=actor.frame.branch
    )
    _batch(actor).finished[call.id] = result


def _file_results(actor: Actor) -> list[ToolResult]:
    """Results enter the history in the order of their calls, whichever finished first."""
    batch, filed = _batch(actor), []
    while batch.open and batch.open[0] in batch.finished:
        filed.append(batch.finished.pop(batch.open.pop(0)))
        actor.add(filed[-1])
    return filed


async def _deliver(actor: Actor) -> None:
    """A result is stored before it is shown."""
    filed: list[ToolResult] = []
    await actor.session.save(first=lambda: filed.extend(_file_results(actor)))
    for r in filed:
        actor.run.outbox.post(
            ToolResultEvent(actor.frame.agent, r.call_id, r.name, r.text, r.status)
        )


def abandon_calls(actor: Actor) -> None:
    """Give a result to each call that a cancel, a crash, a failure or a pause has left open."""
    frame = actor.frame
    for child in frame.children.values():
        abandon_calls(Actor(actor.run, child, actor))
    if frame.batch:
        for call in _unanswered(actor):
            if _only_waited(actor, frame, call):
                set_result(actor, call, "denied", ToolOutput(MOVED_ON))
            elif call.id in frame.batch.running:
                set_result(actor, call, "interrupted", ToolOutput(INTERRUPTED))
            else:
                set_result(actor, call, "not_started", ToolOutput(NOT_STARTED))
        _file_results(actor)
    frame.children, frame.replays = {}, {}


def _only_waited(actor: Actor, frame: Frame, call: ToolCall) -> bool:
    """A call that waits for a yes has done nothing, nor has one whose first step waits."""
    approval, replay = actor.run.turn.approval, frame.replays.get(call.id)
    if not approval:
        return False
    first_step = (
        approval.parent_call_id == call.id and replay is not None and len(replay.steps) == 1
    )
    return approval.call_id == call.id or first_step
