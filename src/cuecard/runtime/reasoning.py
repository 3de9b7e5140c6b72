"""An agent's model calls, and what becomes of their replies."""

import os
import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import (
    AnswerError,
    ContentRefusedError,
    ContextOverflowError,
    LimitError,
    ModelError,
)
from cuecard.core.events import OutputEvent, ToolCallEvent
from cuecard.core.facts import Draft
from cuecard.core.functions import locate, settle
from cuecard.core.messages import AssistantMessage, ToolCall, ToolResult, UserMessage
from cuecard.core.prompts import NOT_STORED, Section
from cuecard.extensions.base import Extension, ModelCall, Retry, overriding
from cuecard.models.base import Reply
from cuecard.runtime import compaction, refusals
from cuecard.runtime.calls import CUT_OFF, answer_with
from cuecard.runtime.completion import complete
from cuecard.runtime.compose import Composed, compose
from cuecard.runtime.context import RunContext, passing_context
from cuecard.runtime.history import history
from cuecard.runtime.hooks import run_hook
from cuecard.runtime.records import Batch, Rejected
from cuecard.runtime.run import Actor
from cuecard.tools.base import Outcome

MAX_REJECTIONS = 3
NO_NEW_MESSAGE = "[no new message from the user]"
TURNED_DOWN = "[That answer was not accepted, and the user has not seen it. Give a better one.]"


def reviewers_of(actor: Actor) -> list[Any]:
    own = [e.review for e in overriding(actor.extensions, Extension.review)]
    return [*filter(None, [actor.member.agent.check_answer]), *own]


def call_for(actor: Actor, composed: Composed) -> ModelCall:
    messages = history(actor)
    if not messages or isinstance(messages[-1], AssistantMessage):  # or it would be continued
        actor.add(UserMessage(NO_NEW_MESSAGE, origin="runtime"))
        messages = history(actor)
    specs = [tool.spec for tool in composed.tools.values()]
    return ModelCall(actor.model, composed.prompt, messages, specs, actor.settings)


async def reason(actor: Actor) -> Outcome | None:
    """Make one model call. Its reply leads to the stage "tools", "review" or "after"."""
    run, frame = actor.run, actor.frame
    if not isinstance(composed := await compose(actor), Composed):
        return composed
    run.turn.steps += 1
    if run.turn.steps > run.policy.max_steps:
        raise LimitError(
            f"Agent '{frame.agent}' made {run.policy.max_steps} model calls in one turn without "
            "finishing. If the task needs more, raise max_steps."
        )
    parts, is_typed = composed.parts, composed.prompt.output_schema is not None
    unchecked = not (frame.branch or parts.quiet or parts.working or reviewers_of(actor))
    live, previews = unchecked and not is_typed, unchecked and is_typed and run.outbox.listens

    text, reply = await _ask(actor, composed, live, previews)
    if not (text.strip() or reply.calls or reply.truncated or parts.working or reviewers_of(actor)):
        text, reply = await _ask_again(actor, composed, live, previews, reply)
    message = AssistantMessage(text, _unique(actor, reply.calls), frame.agent, reply.native, live)
    if reply.truncated:
        code = "cut_off" if message.calls or frame.branch or parts.working else "truncated"
        await actor.notice(code, "The reply stopped at the model's limit on output tokens.")
    if message.calls:
        hidden = tuple(sorted(composed.tools.keys() - {*composed.prompt.tools}))
        batch = Batch(len(actor.session.messages), [call.id for call in message.calls], hidden)
        frame.stage, frame.batch, actor.tools = "tools", batch, composed.tools
        _keep(actor, message)
        for call in message.calls:
            run.outbox.post(ToolCallEvent(frame.agent, call.id, call.name, call.arguments))
        if reply.truncated:
            await answer_with(actor, message.calls[-1], "not_started", CUT_OFF)
    elif live:
        _keep(actor, message)
        frame.stage, frame.reply, actor.answer = "after", message, (text,)
    elif not _is_early(actor, message):
        frame.stage, frame.reply = "review", message
    return None


def _keep(actor: Actor, message: AssistantMessage) -> None:
    actor.add(message)
    if not actor.caller:
        actor.run.unkept = []


def _is_early(actor: Actor, message: AssistantMessage) -> bool:
    with passing_context(actor) as context:
        verdicts = (e.before_answer(context, message.text) for e in actor.extensions)
        if (verdict := next(filter(None, verdicts), None)) and verdict.keep:
            actor.add(message)
        elif verdict:
            actor.note(Draft(message.text))
    return verdict is not None


async def _ask(actor: Actor, composed: Composed, live: bool, previews: bool) -> tuple[str, Reply]:
    """Call the model, on less of the history if it cannot take all of it."""
    record, withheld = actor.session.record, list[int]()
    if compaction.is_nearly_full(actor, composed.prompt):
        await compaction.compact(actor, overflowed=False)
    try:
        while True:
            call = call_for(actor, composed)
            try:
                said = await complete(actor, call, live=live, previews=previews)
                break
            except ContextOverflowError:
                if (live and actor.run.unkept) or not await compaction.compact(
                    actor, overflowed=True
                ):
                    raise
            except ContentRefusedError:
                if live and actor.run.unkept:
                    raise
                if (position := await refusals.find_refused(actor, call)) is None:
                    raise
                withheld.append(position)
                record.withheld.add(position)
    except BaseException:
        record.withheld -= {*withheld}  # it did not help
        raise
    if not actor.caller:
        record.accepted = len(actor.session.messages)
    for position in withheld:
        what = refusals.describe(actor, position)
        await actor.notice("withheld", f"The provider refuses {what}, so it is no longer sent.")
    return said


async def _ask_again(
    actor: Actor, composed: Composed, live: bool, previews: bool, empty: Reply
) -> tuple[str, Reply]:
    """After an empty reply. That is an answer only if a script gave it, or words came before."""
    name, turn = actor.model.name, actor.session.messages[actor.run.turn.start :]
    await actor.notice("empty_reply", f"{name} gave an empty reply.")
    spoke = any(isinstance(m, AssistantMessage) and m.shown and m.text.strip() for m in turn)
    if actor.model.is_local_script or (live and spoke):
        return "", empty
    actor.run.unkept.clear()
    text, reply = await _ask(actor, composed, live, previews)
    if not (text.strip() or reply.calls):
        raise ModelError(f"{name} gave an empty reply twice.")
    return text, reply


def _unique(actor: Actor, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Some servers give no id, or the same one every time."""
    if not calls:
        return calls
    messages, wanted = actor.session.messages, {call.id for call in calls}
    taken = {m.call_id for m in messages if type(m) is ToolResult and m.call_id in wanted}
    replies = [m for m in messages[actor.run.turn.start :] if type(m) is AssistantMessage]
    taken |= {call.id for reply in replies for call in reply.calls}
    unique = []
    for call in calls:
        is_free = call.id and call.id not in taken
        unique.append(call if is_free else replace(call, id=f"call_{os.urandom(12).hex()}"))
        taken.add(call.id)
    return tuple(unique)


async def review(actor: Actor) -> Outcome | None:
    """Check an answer that the user has not seen, then show it or ask again."""
    frame, shape = actor.frame, actor.member.output
    assert frame.reply
    draft, frame.feedback, actor.one_off_feedback = frame.reply, None, None
    value = text = draft.text
    if shape:
        try:
            value = shape.parse(text)
        except (ValueError, RecursionError) as error:
            # The error quotes the model, so it is no system text.
            note = f"[the answer does not match its JSON schema: {error}]"
            _turn_down(actor, draft, note, f"its output_type: {error}")
            return None
        text = _without_fence(text)
    if reviewers := reviewers_of(actor):
        before = shape and shape.dump(value)
        (value, feedback), outcome = await run_hook(actor, partial(_judge, actor, reviewers, value))
        if outcome:
            actor.note(Draft(draft.text))
            return outcome
        if feedback:
            if feedback.stored is None:
                frame.feedback = feedback
            else:
                actor.one_off_feedback = feedback
            _turn_down(actor, draft, TURNED_DOWN, "check_answer")
            return None
        if (after := shape.dump(value) if shape else value) != before:
            text = after
    native = draft.native if text == draft.text else None
    frame.reply = replace(draft, text=text, native=native, shown=not frame.branch)
    frame.stage, frame.rejected, frame.rejections, actor.answer = "after", None, 0, (value,)
    actor.add(frame.reply)
    if not frame.branch:
        await actor.flush()
        if text:
            await actor.run.show(text)
        if shape:
            await actor.tell(OutputEvent(frame.agent, value))
    return None


def _without_fence(text: str) -> str:
    fenced = re.match(r"\s*```\w*\n", text)
    return text[fenced.end() :].rstrip().removesuffix("```").rstrip() if fenced else text


async def _judge(
    actor: Actor, reviewers: list[Any], value: Any, context: RunContext
) -> tuple[Any, Section | None]:
    """The answer as the reviewers leave it, or the feedback of the first to turn it down."""
    state, shape = actor.session.state, actor.member.output
    for reviewer in reviewers:
        reads = state.temp_reads
        verdict = await settle(reviewer(context, value))
        if context.outcome:
            break
        if isinstance(verdict, Retry):
            stored = NOT_STORED if state.temp_reads > reads else None
            return value, Section(
                "correction", locate(reviewer), verdict.feedback, stored, moves="late"
            )
        if verdict is None:
            continue
        try:
            if not shape and not isinstance(verdict, str):
                raise ValueError("it is not text")
            value = shape.parse(shape.dump(verdict)) if shape else verdict
        except (ValueError, TypeError) as error:
            raise AnswerError(
                f"{locate(reviewer)}: check_answer returned {verdict!r:.80}, but {error}. Return "
                "None to accept the answer, another to replace it, or Retry(feedback)."
            ) from None
    return value, None


def _turn_down(actor: Actor, draft: AssistantMessage, note: str, by: str) -> None:
    frame = actor.frame
    actor.note(Draft(draft.text))
    frame.rejections += 1
    if frame.rejections >= MAX_REJECTIONS:
        raise AnswerError(
            f"Agent '{frame.agent}' gave {MAX_REJECTIONS} answers that did not pass {by}"
        )
    frame.stage, frame.reply = "reason", None
    frame.rejected = Rejected(len(actor.session.messages), draft.text, note)
