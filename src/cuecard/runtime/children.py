"""Delegates and child turns: agents that work for another, within its turn."""

import asyncio
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import (
    LimitError,
)
from cuecard.core.messages import AssistantMessage, Message, UserMessage
from cuecard.runtime.records import Frame, Window
from cuecard.runtime.run import Actor
from cuecard.runtime.team import Team
from cuecard.runtime.variables import joined_variables

MAX_DEPTH = 8


async def work_below(
    caller: Actor,
    call_id: str,
    agent: str,
    messages: list[Message],
    team: Team | None = None,
    deps: Any = None,
    alone: asyncio.Lock | None = None,
) -> Actor:
    """Run a delegate, or with a `team` of its own a child turn, or go on with one that paused."""
    chain = [*[above.frame.agent for above in caller.lineage], agent]
    if len(chain) > MAX_DEPTH + 1:
        raise LimitError(f"Delegation went more than {MAX_DEPTH} deep: {' -> '.join(chain)}.")
    session, children = caller.session, caller.frame.children
    if is_new := call_id not in children:
        frame = children[call_id] = Frame(agent, "check" if team else "enter", call_id)
        if team or not caller.frame.batch:
            frame.window = Window(len(session.messages))
        else:
            frame.window, frame.sees = (
                replace(caller.window, layouts={}),
                caller.frame.batch.position,
            )
        frame.request = len(session.messages) + len(messages) - 1 if messages else None
        session.record.branched = True
    actor = Actor(caller.run, children[call_id], caller, team=team, deps=deps)
    if team and team.variables:  # also when it goes on after a pause
        state = actor.session.state
        state.variables = {**joined_variables(state.variables, team.variables), **state.variables}
    actor.alone = alone or actor.alone
    for message in messages if is_new else ():
        is_reply = isinstance(message, AssistantMessage)  # in a history that code gave it
        actor.add(replace(message, shown=False) if is_reply else message)
    await caller.run.work(actor)
    return actor


def answer_of(actor: Actor) -> Any:
    assert actor.frame.reply
    if actor.answer:
        return actor.answer[0]
    shape, text = actor.member.output, actor.frame.reply.text
    return shape.parse(text) if shape else text


def request_from(caller: str, text: str) -> list[Message]:
    return [UserMessage(f"[request from {caller}]\n{text}", origin="runtime")] if text else []
