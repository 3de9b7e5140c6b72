"""The beginning and the end of a turn, so that its session always continues."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ConflictError, CuecardError, SessionError
from cuecard.core.events import ApprovalEvent, HandoverEvent, NoticeEvent, OutputEvent
from cuecard.core.facts import Ending, StateChange
from cuecard.core.functions import settle
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.state import Changes
from cuecard.prompt.config import InstructionProvider, ReadonlyContext, noting_missed_deps
from cuecard.runtime.calls import abandon_calls
from cuecard.runtime.completion import storable_error
from cuecard.runtime.context import passing_context
from cuecard.runtime.invoking import Paused, as_decision, decision_key
from cuecard.runtime.loop import set_defaults, work
from cuecard.runtime.options import log
from cuecard.runtime.records import Frame, TurnRecord
from cuecard.runtime.results import TurnResult, result_of
from cuecard.runtime.run import Actor, Run, size_of
from cuecard.runtime.session import decoded
from cuecard.runtime.state import SHARED, Transaction
from cuecard.tools.base import EndSession, Escalate, Transfer


async def take_turn(run: Run, incoming: list[Message]) -> TurnResult[Any] | ApprovalEvent:
    """Take a turn, or go on with one that was paused. Gives its result, or what it waits for."""
    session, record = run.session, run.session.record
    key = run.options.get("idempotency_key") or ""
    if key and (earlier := _position_of_request(run, key)) is not None:
        if not _must_go_on(run, earlier):
            return await _repeat(run, earlier)
        await begin(run, [], start=earlier)
    else:
        _check_status(run, incoming)
        await (begin(run, incoming) if incoming else _resume(run))

    turn, actor, start = run.turn, Actor(run, run.turn.frame), len(session.messages)
    run.replacement = turn.replacement = (
        turn.replacement if run.replacement is None else run.replacement
    )
    try:
        if record.status == "human":
            run.ending = HandoverEvent(run.session.speaker, "waiting")
        else:
            record.unfinished = True
            await _work(actor)
        record.current, record.unfinished = None, False
    except Paused as paused:
        run.ending = turn.approval = paused.approval
    except BaseException as error:
        await _give_up(actor, error, start)
        raise
    await session.save(last=True)
    run.outbox.events += filter(None, [run.ending])
    await actor.flush()
    return turn.approval or result_of(run, turn.start, turn.spent, actor.answer)


async def _work(actor: Actor) -> None:
    if not (extensions := actor.extensions):
        return await work(actor)
    with ExitStack() as stack:
        context = stack.enter_context(passing_context(actor))
        for extension in extensions:
            stack.enter_context(extension.wrap_turn(context))
        try:
            return await work(actor)
        except Paused as pause:  # which is no failure for them to see
            paused = pause
    raise paused


def _check_status(run: Run, incoming: list[Message]) -> None:
    record, options = run.session.record, run.options
    name, turn = f"Session '{run.session.key.session_id}'", record.current
    if record.status == "ended" or (turn and isinstance(_outcome_of(turn), EndSession)):
        raise ConflictError(f"{name} has ended. Start a new one.")
    if (expected := options.get("expect_status")) and record.status != expected:
        holder = "a person" if record.status == "human" else "the agent"
        raise ConflictError(f"{name} is now with {holder}, so the message was not taken.")
    if incoming and options.get("approvals"):
        raise ConfigError("Give either messages or approvals: a new message denies a waiting call.")
    waiting = turn.approval if turn and incoming and options.get("keep_approval") else None
    if waiting and waiting.approver == "operator":
        raise ConflictError(f"{name} waits for an operator's approval. Try again after that.")


async def begin(run: Run, incoming: list[Message], start: int | None = None) -> None:
    session, record = run.session, run.session.record
    if incoming and record.unfinished and not (record.current and record.current.approval):
        record.overtaken.append(record.turn)
    abandon_turn(run)
    # A turn that may have changed something stays in sight, since that is the truth.
    if run.options.get("redo") and record.last_effect < record.turn:
        record.omitted.update(range(run.latest_request() or 0, len(session.messages)))
    record.turn += bool(incoming)
    if incoming and record.turn == 1:  # as from `create_session`; shared keys count once read
        found: Changes = {k: v for k, v in session.state.stored.items() if not k.startswith(SHARED)}
        if found:
            session.note(StateChange("found", *decoded(found)))
    start = len(session.messages) if start is None else start
    record.omitted -= set(range(start, len(session.messages)))  # for a request that is tried again
    previous = record.active if record.active in run.team.members else None
    record.current = turn = TurnRecord(Frame(_first_agent(run), "check"), start, previous)
    if not incoming and not run.explaining and record.stopped_at in run.team.members:
        turn.frame = Frame(record.stopped_at or "", "reason")  # its first hooks have run
    turn.stop, record.escalation = record.escalation, None
    actor = Actor(run, turn.frame)
    if incoming:
        _receive(actor, incoming, run.options.get("idempotency_key") or "")
    await _take_state(actor)


def _receive(actor: Actor, incoming: list[Message], key: str = "") -> None:
    record = actor.session.record
    last = max(i for i, message in enumerate(incoming) if isinstance(message, UserMessage))
    request = incoming[last]
    assert isinstance(request, UserMessage)
    if files := actor.run.options.get("files"):
        from cuecard.context.files import attach

        request, record.has_files = attach(request, files), True
    for message in (
        *incoming[:last],
        replace(request, turn=record.turn, key=key),
        *incoming[last + 1 :],
    ):
        actor.add(message)


async def _take_state(actor: Actor) -> None:
    """The state that came with the run, then the defaults of what is still not set."""
    session, options = actor.session, actor.run.options
    for name, value in (options.get("grants") or {}).items():
        variable = session.state.variables.get(name)
        session.state.temp[name] = variable.convert(name, value) if variable else value
    if given := options.get("state"):
        await _write(actor, partial(_set_all, given), StateChange("given"))
    if actor.team.variables.keys() - session.state.current.keys():
        await _write(actor, partial(set_defaults, actor), None)


def _set_all(values: Mapping[str, Any], state: Transaction) -> None:
    for key, value in values.items():
        state.set_copy(key, value)


async def _write(
    actor: Actor, change: Callable[[Transaction], None], by: StateChange | None
) -> None:
    if actor.run.explaining:
        change(transaction := Transaction(actor.session.state))
        transaction.finish()
        if transaction.failure:
            raise transaction.failure
    else:
        await actor.session.atomically(change, by)


def _first_agent(run: Run) -> str:
    root, active = run.team.root, run.session.record.active
    if active and active not in run.team.members:
        message = f"The active agent '{active}' no longer exists, so '{root.name}' goes on."
        run.session.record.active = None
        run.outbox.post(NoticeEvent(root.name, "agent_removed", message))
    elif active and root.agent.sticky and run.team[active].agent.sticky:
        return active
    return root.name


async def _resume(run: Run) -> None:
    turn, decisions = run.session.record.current, run.options.get("approvals") or {}
    if not decisions:
        raise ConfigError("A run needs messages, or approvals for a paused turn.")
    if not (turn and (approval := turn.approval)) or approval.call_id not in decisions:
        waiting = f"call '{turn.approval.call_id}' is" if turn and turn.approval else "no call is"
        raise SessionError(
            f"In session '{run.session.key.session_id}', {waiting} waiting for approval."
        )
    run.team[turn.frame.agent]  # raises if an edit has removed it
    decision = turn.decisions[decision_key(approval)] = as_decision(decisions[approval.call_id])
    await _take_state(Actor(run, turn.frame))
    # That the yes is used is stored before its call runs, so no crash can let it be used twice.
    turn.approval, run.approved = None, decision is True


def _position_of_request(run: Run, key: str) -> int | None:
    messages = run.session.messages
    for position in range(len(messages) - 1, -1, -1):
        if type(message := messages[position]) is UserMessage and message.key == key:
            return position
    return None


def _must_go_on(run: Run, position: int) -> bool:
    """Whether the request that stands there is the last, and failed part way."""
    record, request = run.session.record, run.session.messages[position]
    assert isinstance(request, UserMessage)
    if request.turn in record.overtaken:
        raise ConflictError(
            "This request was cut short, and its session has since moved on. It may have had "
            "effects. To ask again, use a new idempotency key."
        )
    paused = record.current and record.current.approval
    return request.turn == record.turn and record.unfinished and not paused


async def _repeat(run: Run, position: int) -> TurnResult[Any] | ApprovalEvent:
    """Give the answer that this request got, and run nothing."""
    result, turn = result_of(run, position, [], None), run.session.record.current
    if result.text:
        await run.show(result.text)
    if result.is_typed:
        run.outbox.post(OutputEvent(result.agent, result.output))
    approval = turn.approval if turn and turn.start <= position else None
    run.outbox.events += filter(None, [approval])
    await run.outbox.flush()
    return approval or result


def _outcome_of(turn: TurnRecord) -> object:
    outcomes = turn.frame.batch.outcomes.values() if turn.frame.batch else ()
    return next(iter(outcomes), turn.stop)


def abandon_turn(run: Run) -> None:
    """End a turn that was cancelled, crashed or left paused, with a result for every call."""
    record = run.session.record
    if not (turn := record.current):
        return
    abandon_calls(Actor(run, turn.frame))
    if turn.frame.stage == "check":  # no model may see a message that has not passed
        record.omitted.update(range(turn.start, len(run.session.messages)))
    match _outcome_of(turn):  # a result has already told the model that this happened
        case Transfer(to):
            record.active = to
        case EndSession():
            record.status = "ended"
        case Escalate() as escalation:
            record.escalation = escalation
    is_reasoning = turn.frame.stage in ("reason", "tools", "review")
    record.stopped_at = turn.frame.agent if is_reasoning and not _outcome_of(turn) else None
    record.current = None


async def _give_up(actor: Actor, error: BaseException, start: int) -> None:
    """Store what is true of a turn that failed or was cancelled."""
    run, session = actor.run, actor.session
    failed, agent, context = isinstance(error, Exception), session.speaker, actor.readonly_context()
    session.record.unfinished = actor.frame.stage not in ("after", "done")
    for transaction in list(session.state.transactions):
        session.finish(transaction, None if transaction.finished else StateChange("written"))
    turn_start = run.turn.start
    abandon_turn(run)
    # Only Cuecard's own errors are meant to be shown; another's text may hold a secret.
    text = storable_error(actor, error) if isinstance(error, CuecardError) else type(error).__name__
    ending = Ending("failed", text) if failed else Ending("cancelled")
    if run.unkept and not failed:
        actor.add(AssistantMessage("".join(run.unkept) + " [interrupted]", agent=agent))
    elif failed and not any(map(_is_reply, session.messages[start:])):
        # It can be sent again, and one too large cannot block the session.
        for result in session.forget_unsaved():
            session.messages.append(result)
            session.record.window.size += 0 if result.branch else size_of(result)
        if (actor.request or 0) >= len(session.messages):
            ending = replace(ending, request=context.user_content)
        elif not any(map(_is_reply, session.messages[turn_start:])):
            session.record.omitted.update(
                range(turn_start, len(session.messages))
            )  # a hook saved it
    actor.note(replace(ending, version=run.version, time=time.time()))
    try:
        # A mistake in how the run was called starts no session.
        if session.messages or session.calls or not isinstance(error, ConfigError):
            await session.save(quietly=True)
    except CuecardError as second:  # the next turn mends the session from its last save
        log.debug("The failed turn could not be stored: %s", second)
    if failed:
        await actor.flush()  # what it did before it failed
        context.agent_name = run.team.root.name
        if text := await host_text(run.team.root.agent.error_message, context):
            await run.show(text)


def _is_reply(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and not message.branch


async def host_text(text: str | InstructionProvider | None, context: ReadonlyContext) -> str:
    """The welcome or the error message."""
    with noting_missed_deps(context):
        return str(await settle(text(context)) or "") if callable(text) else text or ""
