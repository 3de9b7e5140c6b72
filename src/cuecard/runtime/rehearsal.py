"""Takes the first steps of a turn on a copy of its session, for `explain`. Nothing is stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import SessionError
from cuecard.core.messages import Message, UserMessage
from cuecard.core.prompts import Prompt
from cuecard.extensions.base import ModelCall, ModelStream
from cuecard.models.base import Model, Request
from cuecard.runtime.completion import lay_out
from cuecard.runtime.compose import Composed, compose
from cuecard.runtime.history import history
from cuecard.runtime.lifecycle import begin
from cuecard.runtime.loop import enter, follow
from cuecard.runtime.run import Actor, Run
from cuecard.tools.base import Transfer


class Snapshot(Struct, frozen=True):
    """Stands where a lease would."""

    messages: Sequence[Message]
    state: Mapping[str, bytes]
    progress: bytes

    async def save(self, *_: Any, **__: Any) -> None:
        raise SessionError("A snapshot of a session cannot be saved.")


class _Unchosen(Model):
    """For an agent that leaves its model to the keys in the environment, which may be missing."""

    name = ""

    def stream(self, request: Request) -> ModelStream:
        raise NotImplementedError


async def stand_by(run: Run, incoming: list[Message], agent: str | None) -> Actor:
    run.explaining = True
    incoming = incoming or [UserMessage("")] * bool(run.options.get("files"))
    await begin(run, incoming)
    run.session.record.turn += not incoming
    frame = run.turn.frame
    frame.pass_to(run.team[agent].name if agent else frame.agent)
    return Actor(run, frame)


async def next_composed(actor: Actor, phase: str, *, stay: bool) -> Composed:
    """What the next model call is given. With `stay`, this agent's, wherever its hooks would go."""
    frame = actor.frame
    while True:
        if frame.stage == "enter":
            outcome = await enter(actor)
            if outcome and (stay or not isinstance(outcome, Transfer)):
                outcome, frame.stage = None, "reason"
        else:
            frame.phase = phase
            if isinstance(composed := await compose(actor, stay=stay), Composed):
                return composed
            outcome = composed
        if outcome:
            await follow(actor, outcome)


async def next_prompt(actor: Actor, phase: str, *, stay: bool) -> Prompt:
    composed = await next_composed(actor, phase, stay=stay)
    is_named = actor.run.options.get("model") or actor.member.named_model
    model = actor.model if is_named else _Unchosen()
    placed = await lay_out(
        actor, ModelCall(model, composed.prompt, history(actor), (), actor.settings)
    )
    return replace(
        placed.prompt,
        messages=tuple(placed.messages),
        skipped=tuple(dict.fromkeys(actor.run.skipped)),
    )
