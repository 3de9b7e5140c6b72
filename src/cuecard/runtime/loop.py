"""The one loop. It moves an agent's frame from stage to stage until that is done.

    check -> enter -> reason <-> tools
                        `-> review -> after -> done

Any stage can end in an outcome: a transfer, an escalation or the session's end. Delegates and
child turns run this same loop on frames of their own. The frames are stored, so a turn that a
confirmation paused can go on in another process.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import takewhile
from zlib import crc32

from cuecard.core.errors import ConfigError, InputRefusedError, LimitError
from cuecard.core.events import EndEvent, HandoverEvent, TransferEvent
from cuecard.core.facts import Ending, StateChange
from cuecard.core.functions import locate, settle
from cuecard.core.messages import AssistantMessage, ToolResult, UserMessage
from cuecard.core.prompts import SEPARATOR
from cuecard.runtime.agent import Hook, InputCheck
from cuecard.runtime.calls import abandon_calls, serve_calls
from cuecard.runtime.compose import tools_of
from cuecard.runtime.context import RunContext, passing_context
from cuecard.runtime.hooks import previewing, run_hook
from cuecard.runtime.invoking import Paused
from cuecard.runtime.reasoning import reason, review
from cuecard.runtime.records import Stage
from cuecard.runtime.run import Actor
from cuecard.runtime.state import Transaction
from cuecard.tools.base import (
    Delegate,
    EndSession,
    Escalate,
    Outcome,
    ToolInterruptedError,
    Transfer,
)

MAX_TRANSFERS = 1000  # in one turn
MAX_REPEATS = 3  # entries into one agent, with the state unchanged


async def work(actor: Actor) -> None:
    """Run an agent until it has answered, or has ended the turn."""
    frame = actor.frame
    while frame.stage != "done":
        asked = None if actor.caller or frame.stage == "tools" else actor.run.turn.stop
        outcome = asked or await _STAGES[frame.stage](actor)
        await actor.flush()
        if outcome:
            await follow(actor, outcome)


async def work_for_caller(actor: Actor) -> None:
    """Run a delegate or a child turn. Its frame stays only if it pauses."""
    assert actor.caller
    paused = False
    try:
        if actor.frame.stage == "check":
            set_defaults(actor, defaults := Transaction(actor.session.state))
            defaults.finish()
        await work(actor)
    except Paused:
        paused = True
        raise
    finally:
        if not paused:
            abandon_calls(actor)
            del actor.caller.frame.children[actor.frame.branch]


def set_defaults(actor: Actor, state: Transaction) -> None:
    """Give each of the team's variables that is not set its default."""
    if own := state.set_defaults(actor.team.variables):  # which an export could not make again
        actor.session.note(StateChange("found", own))


def _checks_due(actor: Actor) -> dict[str, InputCheck]:
    """Those of the agent and of all above it, the root's first. A delegate has none."""
    frame, agents = actor.frame, [member.agent for member in reversed(actor.member.lineage)]
    due = {a.name: a.check_input for a in agents if a.check_input and a.name not in frame.checked}
    return {} if frame.sees or actor.run.explaining else due


def _pass_to(actor: Actor, agent: str) -> None:
    actor.frame.pass_to(agent)
    actor.one_off_feedback = None
    if _checks_due(actor):
        actor.frame.stage = "check"


async def _check(actor: Actor) -> Outcome | None:
    frame, session = actor.frame, actor.session
    words = outcome = None
    if checks := _checks_due(actor):
        check_all = partial(_first_refusal, checks.values(), _request_text(actor))
        words, outcome = await run_hook(actor, check_all)
        frame.checked += checks
    frame.stage = "enter"
    if words is None:
        return outcome
    if actor.caller and actor.member.output:
        raise InputRefusedError(words)
    frame.stage, frame.reply = "done", AssistantMessage(words, agent=frame.agent)
    actor.answer = (words,)
    if actor.caller:
        return None
    actor.add(frame.reply)
    session.record.refused.add(actor.run.turn.start)
    session.record.omitted.update(range(actor.run.turn.start, len(session.messages)))
    actor.note(Ending("refused"))
    await actor.run.show(words)
    return None if isinstance(outcome, Transfer) else outcome


def _request_text(actor: Actor) -> str:
    """With the user messages that came together with it, and have had no answer either."""
    start = actor.window.start if actor.caller else actor.run.turn.start
    before = reversed(actor.session.messages[start : (actor.request or 0) + 1])
    texts = [m.text for m in takewhile(lambda m: isinstance(m, UserMessage), before)]
    return SEPARATOR.join(reversed(texts))


async def _first_refusal(
    checks: Iterable[InputCheck], text: str, context: RunContext
) -> str | None:
    for check in checks:
        verdict: object = await settle(check(context, text))
        if isinstance(verdict, str):
            return verdict
        if verdict not in (None, True):
            raise ConfigError(
                f"{locate(check)}: check_input returned {verdict!r:.80}. Return None to accept "
                "the message, or the words to refuse it with."
            )
    return None


async def _outcome_of(actor: Actor, hook: Hook | None) -> Outcome | None:
    async def run(context: RunContext) -> None:
        with previewing(actor):
            await settle(hook and hook(context))

    return (await run_hook(actor, run))[1] if hook else None


async def enter(actor: Actor) -> Outcome | None:
    agent = actor.member.agent
    if outcome := await _outcome_of(actor, agent.before_reasoning):
        return outcome
    if agent.entry:
        _pass_to(actor, agent.entry)
    else:
        actor.frame.stage = "reason"
    return None


async def _tools(actor: Actor) -> Outcome | None:
    frame, tools = actor.frame, actor.tools or await tools_of(actor)  # none after a pause
    batch, actor.tools = frame.batch, None
    assert batch
    await serve_calls(actor, tools)
    asked, *later = actor.session.messages[batch.position :]
    assert isinstance(asked, AssistantMessage)
    outcomes = [batch.outcomes[call.id] for call in asked.calls if call.id in batch.outcomes]
    if extensions := actor.extensions:
        results = [m for m in later if isinstance(m, ToolResult) and m.branch == frame.branch]
        with passing_context(actor) as context:
            context.outcome = outcomes[0] if outcomes else None
            for extension in extensions:
                extension.after_calls(context, results)
    await actor.flush()
    frame.stage, frame.batch = "reason", None
    return outcomes[0] if outcomes else None


async def _after(actor: Actor) -> Outcome | None:
    if not actor.caller:
        actor.session.record.active = actor.frame.agent
    if outcome := await _outcome_of(actor, actor.member.agent.after_reasoning):
        return outcome
    actor.frame.stage = "done"
    return None


_STAGES: dict[Stage, Callable[[Actor], Awaitable[Outcome | None]]] = {
    "check": _check,
    "enter": enter,
    "reason": reason,
    "tools": _tools,
    "review": review,
    "after": _after,
}


async def follow(actor: Actor, outcome: Outcome) -> None:
    run, frame, record = actor.run, actor.frame, actor.session.record
    match outcome:
        case Transfer(to):
            _check_route(actor, to)
            before = frame.agent
            _pass_to(actor, to)
            if not actor.caller:
                record.active = to
            await actor.tell(TransferEvent(before, to))
        case Delegate(to):
            raise ConfigError(f"Only a tool can delegate. From a hook, use ctx.run to ask '{to}'.")
        case _ if actor.caller:  # it is for the agent that talks to the user to end the turn
            run.turn.stop = run.turn.stop or outcome
            raise ToolInterruptedError(f"Interrupted: '{frame.agent}' ended the turn.")
        case Escalate(why):
            run.turn.stop, handler = (
                outcome,
                run.policy.on_escalate if run.options.get("keep", True) else None,
            )
            context = actor.readonly_context()
            taken = handler is not None and await settle(handler(context, why)) is not False
            frame.stage, run.turn.stop = "done", None
            record.status = "human" if taken else record.status
            run.ending = HandoverEvent(frame.agent, "accepted" if taken else "unavailable", why)
        case EndSession():
            frame.stage, record.status, run.ending = "done", "ended", EndEvent(frame.agent)


def _check_route(actor: Actor, to: str) -> None:
    route, values = actor.run.turn.route, actor.session.state.current
    state = crc32(repr((actor.frame.branch, sorted(values.items()))).encode())
    route.append((actor.team[to].name, state))
    if route.count((to, state)) > MAX_REPEATS or len(route) > MAX_TRANSFERS:
        names = [name for name, _ in route]
        start = max((i for i, name in enumerate(names[:-1]) if name == to), default=0)
        circle = " -> ".join(names[start:])
        raise LimitError(f"The turn goes in circles, after {len(route):,} transfers: {circle}.")
