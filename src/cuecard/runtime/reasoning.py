"""One step of an agent: compose the prompt, call the model, and judge what it says."""

import os
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import AnswerError, ContextOverflowError, LimitError
from cuecard.core.events import OutputEvent, PhaseEvent, ToolCallEvent
from cuecard.core.functions import source_of
from cuecard.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from cuecard.core.prompts import NOT_STORED, Section
from cuecard.models.base import Reply
from cuecard.runtime import compaction, planning
from cuecard.runtime.agent import Retry
from cuecard.runtime.completion import complete, show
from cuecard.runtime.compose import Step, compose, guide
from cuecard.runtime.emitting import emit
from cuecard.runtime.invoking import run_hook
from cuecard.runtime.turn import Turn
from cuecard.tools.base import Outcome

MAX_REJECTIONS = 3
NO_NEW_MESSAGE = "[no new message from the user]"


async def reason(turn: Turn) -> Outcome | None:
    frame, agent = turn.frame, turn.member.agent
    turn.steps += 1
    if turn.steps > turn.policy.max_steps:
        raise LimitError(
            f"Agent '{agent.name}' made {turn.policy.max_steps} model calls in one turn without "
            "finishing. If the task needs more, raise max_steps."
        )
    guidance, outcome = await guide(turn)
    if outcome:
        return outcome
    step = await compose(turn, guidance)
    plan = planning.plan_of(turn)
    working = agent.staged and frame.phase != "response"
    unplanned = plan is not None and planning.owed_for_answer(plan) is not None and not agent.staged
    live = not (frame.branch or working or unplanned or agent.check_answer or step.schema)

    text, reply = await _complete_within_window(turn, step, live)
    message = AssistantMessage(
        text, _unique(turn, reply.calls), agent.name, reply.native, live, branch=frame.branch
    )
    if reply.truncated:
        await turn.notice("truncated", "The reply stopped at the model's limit on output tokens.")
    if message.calls:
        frame.stage, frame.asked_at = "tools", len(turn.messages)
        frame.hidden, frame.planned = tuple(step.hidden), plan is not None and plan.current
        turn.tools = step.tools
        _keep(turn, message)
        await turn.flush()
        for call in message.calls:
            await emit(ToolCallEvent(agent.name, call.id, call.name, call.arguments))
    elif live:
        _keep(turn, message)
        frame.stage, frame.answer = "after", text
    elif planning.rejects_answer(turn):
        pass
    elif working:
        _keep(turn, message)
        await advance_phase(turn, message)
    else:
        return await _judge(turn, message)
    return None


def _keep(turn: Turn, message: AssistantMessage) -> None:
    turn.add(message)
    turn.partial = []


async def advance_phase(turn: Turn, report: AssistantMessage | None = None) -> None:
    phase = planning.next_phase(turn, report)
    await turn.flush()
    if phase != turn.frame.phase:
        turn.frame.phase = phase
        await emit(PhaseEvent(turn.frame.agent, phase))


def _history(turn: Turn) -> Sequence[Message]:
    history = turn.history()
    if not history or isinstance(history[-1], AssistantMessage):  # or it would be continued
        turn.add(UserMessage(NO_NEW_MESSAGE, origin="runtime", branch=turn.frame.branch))
        return turn.history()
    return history


async def _complete_within_window(turn: Turn, step: Step, live: bool) -> tuple[str, Reply]:
    if compaction.is_nearly_full(turn, step):
        await compaction.compact(turn, overflowed=False)
    while True:
        try:
            return await complete(turn, step, _history(turn), live=live)
        except ContextOverflowError:
            if turn.partial or not await compaction.compact(turn, overflowed=True):
                raise


def _unique(turn: Turn, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Some servers give no id, or the same one every time."""
    if not calls:
        return calls
    taken = {message.call_id for message in turn.messages if type(message) is ToolResult}
    taken.update(["", *[call.id for f in turn.progress.frames for call in turn.open_calls(f)]])
    unique = []
    for call in calls:
        unique.append(
            replace(call, id=f"call_{os.urandom(12).hex()}") if call.id in taken else call
        )
        taken.add(call.id)
    return tuple(unique)


async def _judge(turn: Turn, draft: AssistantMessage) -> Outcome | None:
    """Check an answer that the user has not seen, then show it or ask again."""
    frame, member = turn.frame, turn.member
    text, turn.feedback = draft.text, None
    if check := member.agent.check_answer:
        reads = turn.state.temp_reads
        verdict, outcome = await run_hook(turn, check, text)
        if outcome:
            return outcome
        if isinstance(verdict, Retry):
            _count_rejection(turn, "check_answer")
            stored = NOT_STORED if turn.state.temp_reads > reads else None
            turn.feedback = Section("correction", source_of(check), verdict.feedback, stored)
            return None
        if not isinstance(verdict, str | None):
            raise AnswerError(
                f"{source_of(check)}: check_answer returned {verdict!r:.80}. Return None to accept "
                "the answer, text to replace it, or Retry(feedback)."
            )
        text = text if verdict is None else verdict
    value = None
    if member.output:
        text = _unfenced(text)
        try:
            value = member.output.parse(text)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            _count_rejection(turn, f"its output_type: {error}")
            turn.add(draft)  # the error quotes the model, so it is no system text
            problem = f"[the answer does not match its JSON schema: {error}]"
            turn.add(UserMessage(problem, origin="runtime", branch=frame.branch))
            return None
    turn.rejections = 0
    native = draft.native if text == draft.text else None
    turn.add(replace(draft, text=text, native=native, shown=not frame.branch))
    frame.stage, frame.answer = "after", text
    if not frame.branch:
        if text:
            await show(turn, text)
        if member.output:
            await emit(OutputEvent(frame.agent, value))
    return None


def _unfenced(text: str) -> str:
    lines = text.strip().split("\n")
    fenced = len(lines) > 2 and lines[0].startswith("```") and lines[-1] == "```"
    return "\n".join(lines[1:-1]) if fenced else text


def _count_rejection(turn: Turn, by: str) -> None:
    turn.rejections += 1
    if turn.rejections >= MAX_REJECTIONS:
        raise AnswerError(
            f"Agent '{turn.frame.agent}' gave {MAX_REJECTIONS} answers that did not pass {by}"
        )
