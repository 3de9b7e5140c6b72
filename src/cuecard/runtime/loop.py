"""The one loop. It moves the top frame from stage to stage until no frame is left.

    enter -> reason <-> tools
               `-> after

Any stage can end in an outcome: a transfer, a delegation, an escalation or the session's end.
The frames are stored, so a turn that a confirmation paused can go on in another process.
"""

from cuecard.core.errors import ContextOverflowError, LimitError
from cuecard.core.events import EndEvent, HandoverEvent, PhaseEvent, ToolResultEvent, TransferEvent
from cuecard.core.functions import settle
from cuecard.core.messages import ToolStatus, UserMessage
from cuecard.runtime import planning
from cuecard.runtime.calls import abandon_calls, add_result, serve_calls
from cuecard.runtime.compose import gather
from cuecard.runtime.emitting import emit
from cuecard.runtime.invoking import run_hook
from cuecard.runtime.progress import Frame
from cuecard.runtime.reasoning import advance_phase, reason
from cuecard.runtime.turn import Turn
from cuecard.tools.base import Delegate, EndSession, Escalate, Outcome, Transfer

MAX_ENTRIES = 100  # of agents, in one turn
MAX_REPEATS = 3  # of one agent, with the state unchanged
MAX_DEPTH = 8  # of delegation


async def run_loop(turn: Turn) -> None:
    while turn.progress.frames:
        try:
            outcome = await _STAGES[turn.frame.stage](turn)
        except ContextOverflowError as error:
            if not turn.frame.branch:
                raise
            await _return(turn, "interrupted", f"Interrupted: {error} It may have had effects.")
            continue
        await turn.flush()
        if outcome:
            await follow(turn, outcome)


async def enter(turn: Turn) -> Outcome | None:
    agent = turn.member.agent
    if turn.progress.escalation:
        return turn.progress.escalation
    if agent.before_reasoning and (outcome := (await run_hook(turn, agent.before_reasoning))[1]):
        return outcome
    if agent.entry:
        turn.frame.agent = agent.entry
        return None
    turn.frame.stage = "reason"
    if agent.staged:
        await emit(PhaseEvent(agent.name, "reason"))
    return None


async def _tools(turn: Turn) -> Outcome | None:
    frame = turn.frame
    if turn.tools is None:  # after a pause or a delegation
        _, turn.tools = await gather(turn)
    tools, turn.tools = turn.tools, None
    if delegation := await serve_calls(turn, tools):
        return delegation
    planning.after_calls(turn)
    frame.stage = "reason"
    if turn.member.agent.staged and not frame.outcome:
        await advance_phase(turn)
    return frame.outcome


async def _after(turn: Turn) -> Outcome | None:
    frame, progress = turn.frame, turn.progress
    if not frame.branch:
        progress.active = frame.agent
    if (hook := turn.member.agent.after_reasoning) and (outcome := (await run_hook(turn, hook))[1]):
        return outcome
    await _return(turn, "done", frame.answer)
    return None


async def _return(turn: Turn, status: ToolStatus, text: str) -> None:
    """End the top frame. A delegate's caller gets `text` as the result of its call."""
    frame = turn.progress.frames.pop()
    if turn.progress.frames:
        caller = turn.frame
        call = next(call for call in turn.open_calls(caller) if call.id == frame.branch)
        text = add_result(turn, caller, call, status, text)
        turn.events.append(TransferEvent(frame.agent, caller.agent, "return"))
        turn.events.append(ToolResultEvent(caller.agent, call.id, call.name, text, status))
        await turn.save()  # before it is shown, as for any other result


_STAGES = {"enter": enter, "reason": reason, "tools": _tools, "after": _after}


async def follow(turn: Turn, outcome: Outcome) -> None:
    frame, progress = turn.frame, turn.progress
    match outcome:
        case Transfer(to):
            frame.outcome = None
            _check_route(turn, to)
            progress.frames[-1] = Frame(to, branch=frame.branch)
            if not frame.branch:
                progress.active = to
            turn.correction = turn.feedback = None
            await emit(TransferEvent(frame.agent, to))
        case Delegate(to, request):
            if len(progress.frames) > MAX_DEPTH:
                chain = " -> ".join([f.agent for f in progress.frames])
                raise LimitError(f"Delegation went more than {MAX_DEPTH} deep: {chain} -> {to}.")
            call_id = turn.open_calls(frame)[0].id
            progress.frames.append(Frame(turn.team[to].name, branch=call_id))
            progress.branched = True
            if request:
                text = f"[request from {frame.agent}]\n{request}"
                turn.add(UserMessage(text, origin="runtime", branch=call_id))
            await emit(TransferEvent(frame.agent, to, "delegate"))
        case Escalate(why):
            frame.outcome = progress.escalation = None
            handler = turn.policy.on_escalate
            context = turn.readonly_context(frame.agent)
            taken = handler is not None and await settle(handler(context, why)) is not False
            abandon_calls(turn)
            if taken:
                progress.status = "human"
            turn.ending = HandoverEvent(frame.agent, "accepted" if taken else "unavailable", why)
        case EndSession():
            abandon_calls(turn)
            progress.status = "ended"
            turn.ending = EndEvent(frame.agent)


def _check_route(turn: Turn, to: str) -> None:
    state = hash(frozenset(turn.state.encoded().items()))
    turn.route.append((turn.team[to].name, state))
    if turn.route.count((to, state)) > MAX_REPEATS or len(turn.route) > MAX_ENTRIES:
        names = [name for name, _ in turn.route]
        start = max((i for i, name in enumerate(names[:-1]) if name == to), default=0)
        raise LimitError(f"The turn goes in circles: {' -> '.join(names[start:])}.")
