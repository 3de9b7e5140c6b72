"""Runs a hook as a tool is run: on a transaction, and again from its top after a pause."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from cuecard.core.errors import (
    StateConflictError,
)
from cuecard.prompt.config import noting_missed_deps
from cuecard.runtime.context import RunContext
from cuecard.runtime.invoking import note_outcome
from cuecard.runtime.replay import Invocation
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


@contextmanager
def previewing(actor: Actor) -> Iterator[None]:
    """Under `explain`, a hook may fail for want of what a skipped call would have given it."""
    skipped = len(actor.run.skipped)
    try:
        yield
    except (AttributeError, TypeError):
        if len(actor.run.skipped) == skipped:
            raise


async def _hook(
    actor: Actor, hook: Callable[[RunContext], Awaitable[T]]
) -> tuple[T, Outcome | None]:
    frame, session = actor.frame, actor.session
    if not frame.hook:
        frame.hook = f"{session.key.session_id}-hook-{session.record.hooks}"
        session.record.hooks += 1
    for runs_left in reversed(range(MAX_RUNS)):
        invocation = Invocation(actor, frame.hook)
        context = RunContext.of(invocation)
        try:
            with noting_missed_deps(context):
                value = await invocation.run(partial(hook, context))
            if not actor.run.explaining:
                await invocation.commit()
            break
        except StateConflictError:
            if invocation.replay.steps or not runs_left:  # it has had effects
                raise
        finally:
            invocation.close()
    if context.outcome:
        note_outcome(actor, frame.hook, context.outcome)
    frame.hook = ""
    return value, context.outcome
