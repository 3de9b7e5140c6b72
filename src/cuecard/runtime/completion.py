"""One model call: through the extensions, then its layout, its retries and its record."""

import asyncio
import logging
import random
import time
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from cuecard.core.errors import (
    LayoutRejectedError,
    LimitError,
    ModelError,
    ModelUnavailableError,
)
from cuecard.core.events import (
    CallEvent,
    CallStartEvent,
    Event,
    NoticeEvent,
    PartialEvent,
    TextEvent,
    UsageEvent,
)
from cuecard.core.messages import Usage
from cuecard.core.offline import refuse_if_offline
from cuecard.core.prompts import NOT_STORED, CallRecord, Prompt, Section
from cuecard.extensions.base import CallModel, Extension, ModelCall, ModelStream, overriding
from cuecard.models.base import Reply, Request
from cuecard.prompt.placement import Arrangement, Layout, arrange
from cuecard.runtime.context import passing_context
from cuecard.runtime.emitting import emit
from cuecard.runtime.options import log
from cuecard.runtime.run import Actor
from cuecard.runtime.team import shown_settings
from cuecard.tools.base import ToolContext

FIRST_DELAY = 0.5  # seconds; it doubles with each retry
MAX_DELAY = 120.0  # a provider that asks for a longer wait counts as down
_NEW = Layout()


async def complete(
    actor: Actor, call: ModelCall, *, live: bool = False, previews: bool = False
) -> tuple[str, Reply]:
    """The model's text and the rest of its reply.

    If `live`, the text is shown as it comes. With `previews`, its JSON so far is.
    """
    run, spent = actor.run, actor.session.record.usage
    if (budget := run.policy.token_budget) is not None and spent.input + spent.output >= budget:
        raise LimitError(
            f"Session '{actor.session.key.session_id}' has used {spent.input + spent.output:,} "
            f"tokens, and its budget is {budget:,}. Raise token_budget, or start a new session."
        )
    send = partial(_send, actor, live, previews)
    wrappers = overriding(actor.extensions, Extension.wrap_model)
    if not wrappers:
        return await _listen(actor, send(call), live)
    state, reads = actor.session.state, actor.session.state.temp_reads

    def innermost(changed: ModelCall) -> ModelStream:
        if state.temp_reads > reads:  # then what the extensions added must not be stored
            own = call.prompt.sections
            sections = [
                s if s in own else replace(s, stored=NOT_STORED) for s in changed.prompt.sections
            ]
            changed = replace(changed, prompt=replace(changed.prompt, sections=tuple(sections)))
        return send(changed)

    proceed: CallModel = innermost
    with passing_context(actor) as context:
        for extension in reversed(wrappers):
            proceed = partial(_wrapped, extension, context, proceed)
        return await _listen(actor, proceed(call), live)


def _wrapped(
    extension: Extension, context: ToolContext, proceed: CallModel, call: ModelCall
) -> ModelStream:
    return extension.wrap_model(context, call, proceed)


async def send_once(actor: Actor, call: ModelCall) -> tuple[str, Reply]:
    """For a call that has been through the extensions before."""
    return await _listen(actor, _send(actor, False, False, call), False)


async def _listen(actor: Actor, stream: ModelStream, live: bool) -> tuple[str, Reply]:
    run, agent, reply = actor.run, actor.frame.agent, None
    pieces = run.unkept if live else []
    shows = live and run.outbox.listens
    try:
        async with aclosing(stream):
            async for piece in stream:
                if isinstance(piece, str):
                    pieces.append(piece)
                    if shows:
                        await (
                            run.show(piece) if len(pieces) == 1 else emit(TextEvent(agent, piece))
                        )
                elif isinstance(piece, Reply):
                    reply = piece
                else:
                    await actor.tell(piece)
    except Exception:
        await actor.flush()
        raise
    if reply is None:
        raise ModelError("An extension's wrap_model ended without a Reply.")
    return "".join(pieces), reply


async def lay_out(actor: Actor, call: ModelCall) -> Arrangement:
    """The call as its model will be sent it."""
    model, prompt, run = call.model, call.prompt, actor.run
    sections = list(prompt.sections)
    if text := model.describe_tools(prompt.specs, prompt.output_schema):
        sections.append(Section("tool_format", model.name, text))
    if run.suffix and prompt.phase != "summary":  # a summary is stored, so must not hold it
        sections.append(run.suffix)
    settings = shown_settings(call.settings)
    prompt = replace(prompt, sections=tuple(sections), model=model.name, settings=settings)
    exact = actor.replacement is not None or actor.member.config.is_replacement
    placement = "leading" if exact or not run.policy.cache_layout else actor.member.placement
    is_ordered = placement == "late"  # whatever is known of the model
    if "late" in prompt.places and placement == "auto":  # a past call, as it was placed
        placement = "late"
    placed = partial(
        arrange,
        prompt,
        call.messages,
        actor.window.layouts.get(slot_of(prompt), _NEW),
        placement=placement,
        history_size=actor.window.size,
    )
    arrangement = placed(takes_late=model.name not in run.policy.refuse_late)
    if (
        "late" in arrangement.prompt.places
        and not is_ordered
        and not await model.takes_late_system()
    ):
        return placed(takes_late=False)
    return arrangement


def slot_of(prompt: Prompt) -> str:
    return f"{prompt.agent}/{prompt.phase}"


def request_for(actor: Actor, call: ModelCall, placed: Arrangement) -> Request:
    return Request(
        **placed.request_fields(),
        tools=call.tools,
        hidden=frozenset({tool.name for tool in call.tools} - {*call.prompt.tools}),
        output_schema=call.prompt.output_schema,
        settings=call.settings,
        agent=call.prompt.agent,
        scratch=actor.run.scratch,
    )


async def _send(actor: Actor, live: bool, previews: bool, call: ModelCall) -> ModelStream:
    """Text that is not `live` comes in one piece at the end, so that a failed try leaves none."""
    run, model, agent = actor.run, call.model, call.prompt.agent
    if not model.is_local_script:
        refuse_if_offline(agent, call.prompt.source)
    await model.prepare()
    placed = await lay_out(actor, call)
    if log.isEnabledFor(logging.DEBUG):  # logs end up in files, so without one-off text
        prompt = placed.prompt.redacted()
        log.debug("[PHASE:NODE_%s] llm_input\n%s", prompt.phase.upper(), prompt.text)
    started, retries, reply, failure = time.time(), 0, None, "cancelled"
    has_spoken = False
    try:
        if run.outbox.traces:
            yield CallStartEvent(agent, _record_of(actor, placed, started))
        while not reply:
            request = request_for(actor, call, placed)
            held, preview = [], _Preview(agent, call.prompt) if previews else None
            try:
                async with aclosing(model.stream(request)) as stream:
                    async for piece in stream:
                        if isinstance(piece, str):
                            if live and piece:
                                has_spoken = True
                                yield piece
                                continue
                            held.append(piece)
                            if preview and (event := preview.after(held)):
                                yield event
                        elif isinstance(piece, Reply):
                            reply = piece
                        elif isinstance(piece, Event):
                            yield piece
                        else:
                            raise ModelError(
                                f"{model.name} yielded {piece!r:.80}, not text or a Reply."
                            )
                if not reply:
                    raise ModelUnavailableError(f"{model.name}: the reply was cut short.")
            except LayoutRejectedError:
                if not request.late or has_spoken:
                    raise
                run.policy.refuse_late.add(model.name)
                placed = await lay_out(actor, call)
                text = (
                    f"{model.name} refuses a system message after the history, so all of it leads."
                )
                yield NoticeEvent(agent, "placement", text)
            except ModelUnavailableError as error:
                reply, retries = None, retries + 1
                delay = _delay(error, retries)
                # Text that the user has seen cannot be taken back, so it is never streamed again.
                if has_spoken or retries > call.settings.retries or delay > MAX_DELAY:
                    raise
                text = f"{storable_error(actor, error)} (retry {retries} in {delay:.1f} s)"
                yield NoticeEvent(agent, "retry", text)
                await asyncio.sleep(delay)
        failure = ""
    except Exception as error:
        failure = storable_error(actor, error)
        if isinstance(error, ModelError):
            error.storable = failure
        raise
    finally:
        _record(actor, placed, started, reply.usage if reply else Usage(), failure)
    if text := "".join(held):
        yield text
    yield reply


def _delay(error: ModelUnavailableError, retries: int) -> float:
    if error.retry_after is not None:
        return error.retry_after
    return min(FIRST_DELAY * 2.0 ** (retries - 1), 30) * random.uniform(0.75, 1.25)


def _record_of(actor: Actor, placed: Arrangement, started: float) -> CallRecord:
    session, prompt = actor.session, placed.prompt
    return CallRecord(
        *(session.record.turn, prompt, prompt.model, started, placed.late, placed.head),
        version=actor.run.version,
        position=len(session.messages),
        branch=actor.frame.branch,
    )


def _record(actor: Actor, placed: Arrangement, started: float, usage: Usage, failure: str) -> None:
    run, session, prompt = actor.run, actor.session, placed.prompt
    seconds = round(time.time() - started, 4)
    record = replace(
        _record_of(actor, placed, started), usage=usage, error=failure, seconds=seconds
    )
    session.calls.append(replace(record, prompt=prompt.redacted(), late=placed.stored_late))
    if run.outbox.traces:
        run.outbox.post(CallEvent(prompt.agent, record))
    if not failure:
        actor.window.layouts[slot_of(prompt)] = placed.layout
        session.record.usage += usage
        run.turn.spent.append((record.model, usage))
        run.outbox.post(UsageEvent(prompt.agent, record.model, usage))
        if not run.explaining and (
            advice := run.policy.waste.observe(session.key, session.calls[-1])
        ):
            run.outbox.post(NoticeEvent(prompt.agent, "cache_waste", advice))


def storable_error(actor: Actor, error: BaseException) -> str:
    """An error for the store or the log. A provider's can quote the prompt's one-off text."""
    quotable = not (actor.run.suffix or actor.session.state.temp_reads)
    return (str(error) if quotable else "") or type(error).__name__


class _Preview:
    """Reads a typed answer while it streams."""

    def __init__(self, agent: str, prompt: Prompt) -> None:
        self._agent, self._size, self._due, self._last = agent, 0, 0, object()
        self._is_wrapped = [*(prompt.output_schema or {}).get("properties", ())] == ["value"]

    def after(self, pieces: list[str]) -> PartialEvent | None:
        from jiter import from_json

        self._size += len(pieces[-1])
        if self._size < self._due:
            return None
        self._due = self._size + self._size // 32  # so that the cost grows as the answer does
        with suppress(ValueError):
            text = "".join(pieces)
            value = from_json(text[text.index("{") :].encode(), partial_mode="trailing-strings")
            value = value.get("value") if self._is_wrapped else value
            if value and value != self._last:
                self._last = value
                return PartialEvent(self._agent, value)
        return None
