"""The beginning and the end of a turn, so that its session always continues."""

import msgspec
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ConflictError, CuecardError, SessionError
from cuecard.core.events import HandoverEvent, OutputEvent
from cuecard.core.functions import settle
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.prompt.config import InstructionProvider
from cuecard.runtime import planning
from cuecard.runtime.calls import abandon_calls
from cuecard.runtime.completion import show
from cuecard.runtime.compose import compose, guide
from cuecard.runtime.emitting import emit
from cuecard.runtime.invoking import Paused, decision_key, storable
from cuecard.runtime.loop import enter, follow, run_loop
from cuecard.runtime.options import log
from cuecard.runtime.progress import Frame
from cuecard.runtime.turn import Turn
from cuecard.tools.base import EndSession, Transfer


async def take_turn(turn: Turn, incoming: list[Message]) -> None:
    progress = turn.progress
    if not await _begin(turn, incoming):
        return
    start = len(turn.messages)
    try:
        await run_loop(turn)
        progress.unfinished = False
    except Paused as paused:
        turn.replay.results = {k: (s, storable(v)) for k, (s, v) in turn.replay.results.items()}
        progress.approval, progress.replay = paused.approval, turn.replay
        turn.ending = paused.approval
    except BaseException as error:
        await _give_up(turn, error, start)
        raise
    await turn.save()
    if turn.ending:
        await emit(turn.ending)


async def _begin(turn: Turn, incoming: list[Message]) -> bool:
    """Set the turn up. False if that was all there is to do."""
    progress, options = turn.progress, turn.options
    key = options.get("idempotency_key") or ""
    if key and (earlier := _request_with(turn, key)):
        if earlier.turn in progress.overtaken:
            raise ConflictError(
                "This request was cut short, and its session has since moved on. It may have had "
                "effects. To ask again, use a new idempotency key."
            )
        if earlier.turn != progress.turn or progress.approval or not progress.unfinished:
            await _repeat(turn, earlier)
            return False
        incoming = []  # its first attempt failed part way: go on from there
    elif progress.status == "ended" or any(f.outcome == EndSession() for f in progress.frames):
        raise ConflictError(f"Session '{turn.key.session_id}' has ended. Start a new one.")
    elif not incoming:
        await _resume(turn)
        return True
    elif options.get("approvals"):
        raise ConfigError("Give either messages or approvals: a new message denies a waiting call.")

    if incoming and progress.unfinished and not progress.approval:
        progress.overtaken.append(progress.turn)
    abandon_calls(turn)
    merge_state(turn)
    if incoming:
        progress.turn += 1
        planning.carry_over(turn)
        receive(turn, incoming, key)
    turn.user_content = latest_request(turn)
    if progress.status == "human":
        await turn.save()
        await emit(HandoverEvent(turn.speaker, "waiting"))
        return False
    progress.frames = [Frame(await _first_agent(turn))]
    progress.unfinished = True
    return True


def receive(turn: Turn, incoming: list[Message], key: str = "") -> None:
    *earlier, last = incoming
    assert isinstance(last, UserMessage)
    if files := turn.options.get("files"):
        from cuecard.context.files import attach

        last = attach(last, files)
        turn.progress.has_files = True
    for message in (*earlier, replace(last, turn=turn.progress.turn, key=key)):
        turn.add(message)


def merge_state(turn: Turn) -> None:
    variables = turn.team.variables.items()
    turn.state.merge({name: v.default for name, v in variables if name not in turn.state})
    turn.state.merge(turn.options.get("state") or {})


def latest_request(turn: Turn) -> str:
    asked = (m for m in reversed(turn.messages) if type(m) is UserMessage and m.origin == "user")
    return next((message.text for message in asked), "")


async def _first_agent(turn: Turn) -> str:
    root, active = turn.team.root, turn.progress.active
    if active and active not in turn.team.members:
        message = f"The active agent '{active}' no longer exists, so '{root.name}' goes on."
        turn.progress.active = turn.previous_agent = None
        await turn.notice("agent_removed", message)
    elif active and root.agent.sticky and turn.team[active].agent.sticky:
        return active
    return root.name


async def _resume(turn: Turn) -> None:
    progress = turn.progress
    approval, decisions = progress.approval, turn.options.get("approvals") or {}
    if not decisions:
        raise ConfigError("A run needs messages, or approvals for a paused turn.")
    if not approval or approval.call_id not in decisions or not progress.replay:
        waiting = f"call '{approval.call_id}' is" if approval else "no call is"
        raise SessionError(f"In session '{turn.key.session_id}', {waiting} waiting for approval.")
    for frame in progress.frames:
        turn.team[frame.agent]  # raises if an edit has removed it
    turn.replay = progress.replay
    turn.replay.decisions[decision_key(approval)] = decisions[approval.call_id] is True
    for name, value in turn.replay.undo.items():
        if value is None:
            turn.state.pop(name, None)
        else:
            turn.state[name] = msgspec.json.decode(value)
    turn.replay.undo = {}
    merge_state(turn)
    turn.user_content = latest_request(turn)
    progress.approval = progress.replay = None
    await turn.store()  # so that no crash can let one yes be used twice


def _request_with(turn: Turn, key: str) -> UserMessage | None:
    return next(
        (m for m in reversed(turn.messages) if type(m) is UserMessage and m.key == key), None
    )


async def _repeat(turn: Turn, request: UserMessage) -> None:
    """Give the answer that `request` got, and run nothing."""
    for message in turn.messages[turn.messages.index(request) + 1 :]:
        if isinstance(message, UserMessage) and message.origin == "user":
            return
        if isinstance(message, AssistantMessage) and message.shown and message.text:
            await show(turn, message.text)
            if (member := turn.team.members.get(message.agent)) and member.output:
                await emit(OutputEvent(member.name, member.output.parse(message.text)))
    if turn.progress.approval:
        await emit(turn.progress.approval)


async def _give_up(turn: Turn, error: BaseException, start: int) -> None:
    """Store what is true of a turn that failed or was cancelled."""
    failed = isinstance(error, Exception)
    agent = turn.speaker
    turn.progress.unfinished = [frame.stage for frame in turn.progress.frames] != ["after"]
    abandon_calls(turn)
    if turn.partial and not failed:
        turn.add(AssistantMessage("".join(turn.partial) + " [interrupted]", agent=agent))
    elif failed and not any(isinstance(m, AssistantMessage) for m in turn.messages[start:]):
        turn.forget_unsaved()  # it can be sent again, and one too large cannot block the session
    try:
        if turn.messages or turn.records:  # else there is no session worth keeping
            await turn.store()
    except CuecardError as second:  # the next turn mends the session from its last save
        log.debug("The failed turn could not be stored: %s", second)
    if failed:
        await turn.flush()  # what it did before it failed
        if text := await host_text(turn, turn.team.root.agent.error_message):
            await show(turn, text)


async def host_text(turn: Turn, text: str | InstructionProvider | None) -> str:
    """The welcome or the error message."""
    if callable(text):
        return str(await settle(text(turn.readonly_context(turn.team.root.name))) or "")
    return text or ""


async def rehearse(turn: Turn, incoming: list[Message], agent: str | None, phase: str) -> Prompt:
    """The prompt of the next model call, by the steps of a real turn. Nothing is stored."""
    turn.explaining = True
    abandon_calls(turn)
    merge_state(turn)
    if incoming or turn.options.get("files"):
        receive(turn, incoming or [UserMessage("")])
    planning.carry_over(turn)
    turn.user_content = latest_request(turn)
    turn.progress.frames = [Frame(turn.team[agent].name if agent else await _first_agent(turn))]
    while True:
        if turn.frame.stage == "enter":
            outcome = await enter(turn)
            if outcome and (agent or not isinstance(outcome, Transfer)):
                outcome, turn.frame.stage = None, "reason"
        else:
            guidance, outcome = await guide(turn)
            if agent or not isinstance(outcome, Transfer):
                break
        if outcome:
            await follow(turn, outcome)
    turn.frame.phase = phase
    step = await compose(turn, guidance)
    return step.prompt_for(turn, turn.member.model if turn.member.named_model else None)
