"""Runs a hook as a tool is run: on a transaction, and again from its top after a pause."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from cuecard.core.errors import (
    StateConflictError,
)
from cuecard.runtime.context import Invocation, RunContext
from cuecard.runtime.invoking import Paused, note_outcome
from cuecard.runtime.run import Actor
from cuecard.tools.base import (
    Outcome,
)

T = TypeVar("T")
MAX_RUNS = 100  # while other sessions keep changing the state that it changes


async def run_hook(
    actor: Actor, hook: Callable[[RunContext], Awaitable[T]]
) -> tuple[T, Outcome | None]:
    """What a hook returned, and what it asked to happen next."""
    done = await actor.watch(_hook(actor, hook))
    await actor.flush()
    return done


async def _hook(
    actor: Actor, hook: Callable[[RunContext], Awaitable[T]]
) -> tuple[T, Outcome | None]:
    frame, session = actor.frame, actor.session
    if not frame.hook:
        frame.hook = f"{session.key.session_id}-hook-{session.record.hooks}"
        session.record.hooks += 1
    for runs_left in reversed(range(MAX_RUNS)):
        invocation = Invocation(actor, frame.hook)
        context = invocation.context()
        try:
            value = await invocation.run(partial(hook, context))
            if actor.run.explaining:
                invocation.state.finish()
            else:
                await session.commit(invocation.state, invocation.author)
            break
        except Paused:
            await session.commit(invocation.state, invocation.author, invocation.keep_for_replay)
            raise
        except StateConflictError as conflict:
            invocation.state.fail(conflict)
            if invocation.replay.steps or not runs_left:  # it has had effects
                raise
        finally:
            if not invocation.state.finished:
                session.finish(invocation.state, invocation.author)
    if context.outcome:
        note_outcome(actor, frame.hook, context.outcome)
    frame.hook = ""
    return value, context.outcome
