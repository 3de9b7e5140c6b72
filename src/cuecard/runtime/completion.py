"""One model call: the cache layout, retries, the fallback model, and the call's record."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import aclosing
from hashlib import blake2b

from msgspec.structs import replace

from cuecard.core.errors import (
    LayoutRejectedError,
    LimitError,
    ModelError,
    ModelUnavailableError,
    QuotaError,
)
from cuecard.core.events import CallEvent, TextEvent, UsageEvent
from cuecard.core.messages import Message, Usage
from cuecard.core.prompts import CallRecord
from cuecard.models.base import Model, Reply, Request
from cuecard.prompt.layout import Layout, arrange
from cuecard.runtime.compose import Step
from cuecard.runtime.emitting import emit
from cuecard.runtime.options import log
from cuecard.runtime.tracing import record_usage
from cuecard.runtime.turn import Turn

FIRST_DELAY = 0.5  # seconds; it doubles with each retry
MAX_DELAY = 120.0  # a provider that asks for a longer wait counts as down
_NEW = Layout()


def model_of(turn: Turn) -> Model:
    member = turn.member
    return (
        member.fallback if member.fallback and member.model in turn.failed_models else member.model
    )


async def complete(
    turn: Turn, step: Step, messages: Sequence[Message], *, live: bool
) -> tuple[str, Reply]:
    """The model's text and the rest of its reply. If `live`, the text is shown as it comes."""
    spent, budget = turn.progress.usage, turn.policy.token_budget
    if budget is not None and spent.input + spent.output >= budget:
        raise LimitError(
            f"Session '{turn.key.session_id}' has used {spent.input + spent.output:,} tokens, and "
            f"its budget is {budget:,}. Raise token_budget, or start a new session."
        )
    model, fallback = model_of(turn), turn.member.fallback
    try:
        return await _call(turn, model, step, messages, live)
    except (ModelUnavailableError, QuotaError) as error:
        if turn.partial or fallback in (None, model):
            raise
        assert fallback is not None
        turn.failed_models.append(model)
        await turn.notice(
            "fallback", f"{fallback.name} takes over from {model.name}: {_storable(error, turn)}"
        )
        return await _call(turn, fallback, step, messages, live)


async def _call(
    turn: Turn, model: Model, step: Step, messages: Sequence[Message], live: bool
) -> tuple[str, Reply]:
    await model.prepare()
    prompt, progress = step.prompt_for(turn, model), turn.progress
    if log.isEnabledFor(logging.DEBUG):  # logs end up in files, so without one-off text
        log.debug("[PHASE:NODE_%s] llm_input\n%s", prompt.phase.upper(), prompt.redacted().text)
    slot = f"{prompt.agent}/{prompt.phase}"
    last = progress.layouts.get(slot, _NEW)
    movable = turn.policy.cache_layout and not turn.is_replaced
    placed = arrange(prompt, last, progress.size, movable=movable)
    if placed.late and not await model.takes_late_system():
        placed = arrange(prompt, last, progress.size, movable=False)
    request = Request(
        system=placed.system,
        late=placed.late,
        late_is_one_off=placed.late != placed.stored_late,
        messages=messages,
        tools=[tool.spec for tool in step.tools.values()],
        hidden=step.hidden,
        output_schema=step.schema,
        settings=step.settings,
        agent=prompt.agent,
        cache_key=blake2b(repr((turn.key, slot)).encode(), digest_size=12).hexdigest(),
        scratch=turn.scratch,
    )
    started, usage, failure = time.time(), Usage(), "cancelled"
    try:
        try:
            text, reply = await _with_retries(turn, model, request, live)
        except LayoutRejectedError:
            if not request.late or turn.partial:
                raise
            placed = arrange(prompt, last, progress.size, movable=False)
            request = replace(request, system=placed.system, late="", late_is_one_off=False)
            text, reply = await _with_retries(turn, model, request, live)
        usage, failure = reply.usage, ""
    except Exception as error:
        failure = _storable(error, turn)
        raise
    finally:
        record = CallRecord(
            progress.turn, prompt, model.name, started, placed.late, placed.head, usage, failure
        )
        turn.records.append(replace(record, prompt=prompt.redacted(), late=placed.stored_late))
        if failure and turn.tracing:
            await emit(CallEvent(prompt.agent, record))
    progress.layouts[slot] = placed.layout
    progress.usage += usage
    if turn.tracing:
        turn.events.append(CallEvent(prompt.agent, record))
    turn.events.append(UsageEvent(prompt.agent, model.name, usage))
    return text, reply


def _storable(error: Exception, turn: Turn) -> str:
    """An error for the store or the log. A provider's can quote the prompt's one-off text."""
    quotable = not (turn.suffix or turn.state.temp_reads)
    return (str(error) if quotable else "") or type(error).__name__


async def _with_retries(
    turn: Turn, model: Model, request: Request, live: bool
) -> tuple[str, Reply]:
    attempt = 0
    while True:
        try:
            with turn.tracer.model(model.name) as span:
                text, reply = await _stream(turn, model, request, live)
                record_usage(span, reply.usage)
                return text, reply
        except ModelUnavailableError as error:
            delay = error.retry_after
            if delay is None:
                delay = min(FIRST_DELAY * 2**attempt, 30) * random.uniform(0.75, 1.25)
            attempt += 1
            # Text that the user has seen cannot be taken back, so it is never streamed again.
            if turn.partial or attempt > request.settings.retries or delay > MAX_DELAY:
                raise
            await turn.notice(
                "retry", f"{_storable(error, turn)} (retry {attempt} in {delay:.1f} s)"
            )
            await asyncio.sleep(delay)


async def _stream(turn: Turn, model: Model, request: Request, live: bool) -> tuple[str, Reply]:
    agent, reply = request.agent, None
    pieces = turn.partial if live else []
    stand_in = turn.options.get("call_model")
    async with aclosing(stand_in(model, request) if stand_in else model.stream(request)) as stream:
        async for piece in stream:
            if isinstance(piece, Reply):
                reply = piece
            elif not isinstance(piece, str):
                raise ModelError(f"{model.name} yielded {piece!r:.80}, not text or a Reply.")
            elif piece:
                pieces.append(piece)
                if live:
                    await (show(turn, piece) if len(pieces) == 1 else emit(TextEvent(agent, piece)))
    if reply is None:
        raise ModelUnavailableError(f"{model.name}: the reply was cut short.")
    return "".join(pieces), reply


async def show(turn: Turn, text: str) -> None:
    """Begin a message to the user, a paragraph after the turn's last."""
    spoke, turn.has_spoken = turn.has_spoken, True
    await emit(TextEvent(turn.speaker, f"\n\n{text}" if spoke else text))
