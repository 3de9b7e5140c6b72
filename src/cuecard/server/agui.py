"""AG-UI, the event protocol of agent front ends."""

import os
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

from cuecard.core import events as ours
from cuecard.core.state import scope_of, to_json
from cuecard.runtime.options import RunOptions
from cuecard.server.refusals import Refusal
from cuecard.server.sessions import of_user
from cuecard.server.streaming import EventStream, Frames
from cuecard.server.visits import INSTRUCTORS, Events, Json, Visit, split_system
from cuecard.sessions.base import SessionKey

_ANSWER = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
}
_SPEAKERS = (*INSTRUCTORS, "user", "assistant")
_encoder = EventEncoder()


async def run_agent(visit: Visit, body: Json) -> EventStream:
    """Take a turn, in AG-UI's format.

    The body is a `RunAgentInput`, and its thread is the session.
    """
    try:
        given = ui.RunAgentInput.model_validate(body)
    except ValueError as error:
        raise Refusal(400, f"This is not a RunAgentInput: {error!s:.1000}") from None
    key = visit.key(given.thread_id)
    if any(message.role == "tool" for message in given.messages):
        visit.owner_only("send tool results")
    if given.state:
        visit.owner_only("write state")
    opening: list[ui.BaseEvent] = [
        ui.RunStartedEvent(
            thread_id=key.session_id, run_id=given.run_id, protocol_version=ui.PROTOCOL_VERSION
        )
    ]
    if not visit.customer:
        opening.append(ui.StateSnapshotEvent(snapshot=await _state(visit, key)))
    waiting = (await visit.status(key)).approval
    notices = (
        []
        if visit.customer
        else [ours.NoticeEvent("", "ignored", text) for text in _ignored(given, waiting)]
    )
    events = await _turn(visit, key, given, waiting)
    return EventStream(_Run(given).frames([*opening, *map(_custom, notices)], events), _failed)


ENDPOINTS = [of_user("POST", "/agui", "customer", run_agent, takes=Json, streams=True)]


async def _state(visit: Visit, key: SessionKey) -> Json:
    if session := await visit.session(key):
        return dict(session.state)
    store = visit.runner.session_service
    return await store.get_shared_state(app_name=key.app_name, user_id=key.user_id)


def _ignored(given: ui.RunAgentInput, waiting: ours.ApprovalEvent | None) -> Iterator[str]:
    """The protocol does not let these fail a run."""
    if given.tools or given.context:
        yield "The agent is not given a front end's tools or context. Send context as state."
    if any(not waiting or entry.interrupt_id != waiting.call_id for entry in given.resume or ()):
        yield "No call with that interrupt's id is waiting for approval."


async def _turn(
    visit: Visit, key: SessionKey, given: ui.RunAgentInput, waiting: ours.ApprovalEvent | None
) -> Events:
    spoken = [m for m in given.messages if m.role in _SPEAKERS and m.content]
    messages = [{"role": message.role, "content": _content(message.content)} for message in spoken]
    # A client echoes all the state that it was sent, and shared keys may have changed since.
    echoed = given.state if isinstance(given.state, dict) else {}
    state = {k: v for k, v in echoed.items() if scope_of(k) in ("session", "temp")}
    answers = {entry.interrupt_id: entry for entry in given.resume or ()}
    if waiting and (entry := answers.get(waiting.call_id)):
        system = [m for m in messages if m["role"] in INSTRUCTORS]
        one_off = {k: v for k, v in state.items() if scope_of(k) == "temp"}
        options = RunOptions(state=one_off, approvals={waiting.call_id: _approved(entry)})
        return visit.turn(key, visit.vet(system, options), options)
    if waiting and isinstance(asked := visit.shown(waiting), ours.ApprovalEvent):
        return _only(asked)  # the protocol keeps an interrupt open until it is answered
    if answers and not (given.messages and given.messages[-1].role == "user"):
        return _only()
    options = RunOptions(state=state)
    unseen = await visit.unseen(key, visit.vet(messages, options))
    if not split_system(unseen)[1]:
        raise Refusal(400, "messages must end with a user message.")
    last = next(message for message in reversed(spoken) if message.role == "user")
    options["idempotency_key"] = visit.retry_key(unseen[-1], last.id)
    return visit.turn(key, unseen, options)


async def _only(*events: ours.Event) -> Events:
    for event in events:
        yield event


def _approved(entry: ui.ResumeEntry) -> bool:
    if entry.status == "cancelled":
        return False
    if entry.payload not in ({"approved": True}, {"approved": False}):
        raise Refusal(400, 'The payload must be {"approved": true} or {"approved": false}.')
    return bool(entry.payload["approved"])


def _content(content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Any) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    is_pdf = part.type == "document" and part.source.mime_type == "application/pdf"
    if not (is_pdf or part.type == "image") or part.source.type not in ("data", "url"):
        # Not an error: the client sends it again with every later run of its thread.
        return {"type": "text", "text": f"[An attachment ({part.type}) that cannot be read here]"}
    prefix = f"data:{part.source.mime_type};base64," if part.source.type == "data" else ""
    url = prefix + part.source.value
    if is_pdf:
        return {"type": "file", "file": {"file_data": url}}
    return {"type": "image_url", "image_url": url}


def _encode(*events: ui.BaseEvent) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()


def _failed(refusal: Refusal) -> bytes:
    return _encode(ui.RunErrorEvent(message=str(refusal), code=str(refusal.status)))


def _new_id() -> str:
    return os.urandom(12).hex()


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


class _Run:
    """Translates the events of one turn."""

    def __init__(self, given: ui.RunAgentInput) -> None:
        self._end = ui.RunFinishedEvent(thread_id=given.thread_id, run_id=given.run_id)
        self._message = ""  # the id of the text that is open
        self._thought = ""  # and of the reasoning
        self._calls: set[str] = set()

    async def frames(self, opening: list[ui.BaseEvent], events: Events) -> Frames:
        yield _encode(*opening)
        async with aclosing(events):
            async for event in events:
                yield _encode(*self._translate(event))
        yield _encode(*self._close_reasoning(), *self._close_text(), self._end)

    def _close_text(self) -> Iterator[ui.BaseEvent]:
        if self._message:
            yield ui.TextMessageEndEvent(message_id=self._message)
            self._message = ""

    def _close_reasoning(self) -> Iterator[ui.BaseEvent]:
        if self._thought:
            yield ui.ReasoningMessageEndEvent(message_id=self._thought)
            yield ui.ReasoningEndEvent(message_id=self._thought)
            self._thought = ""

    def _reason(self, text: str) -> Iterator[ui.BaseEvent]:
        yield from self._close_text()
        if not self._thought:
            self._thought = _new_id()
            yield ui.ReasoningStartEvent(message_id=self._thought)
            yield ui.ReasoningMessageStartEvent(message_id=self._thought, role="reasoning")
        yield ui.ReasoningMessageContentEvent(message_id=self._thought, delta=text)

    def _translate(self, event: ours.Event) -> Iterator[ui.BaseEvent]:
        if isinstance(event, ours.ReasoningEvent):
            yield from self._reason(event.text) if event.text else ()
            return
        yield from self._close_reasoning()
        if text := event.content:
            if not self._message:
                self._message, text = _new_id(), text.removeprefix("\n\n") or text
                yield ui.TextMessageStartEvent(message_id=self._message, role="assistant")
            yield ui.TextMessageContentEvent(message_id=self._message, delta=text)
            return
        if not isinstance(event, ours.CitationEvent | ours.PartialEvent):  # they come mid-text
            yield from self._close_text()
        match event:
            case ours.ToolCallEvent(call_id=call):
                self._calls.add(call)
                yield ui.ToolCallStartEvent(tool_call_id=call, tool_call_name=event.name)
                yield ui.ToolCallArgsEvent(tool_call_id=call, delta=event.arguments or "{}")
                yield ui.ToolCallEndEvent(tool_call_id=call)
            case ours.ToolResultEvent(call_id=call):
                yield ui.ToolCallResultEvent(
                    message_id=_new_id(), tool_call_id=call, content=event.result, role="tool"
                )
            case ours.StateEvent():
                # Removing what a client never had would fail, so a key is first added.
                added = event.changed | dict.fromkeys(event.removed)
                patch: list[Any] = [
                    *({"op": "add", "path": _pointer(k), "value": v} for k, v in added.items()),
                    *({"op": "remove", "path": _pointer(k)} for k in event.removed),
                ]
                yield ui.StateDeltaEvent(delta=patch)
            case ours.PlanEvent():
                yield ui.ActivitySnapshotEvent(
                    message_id=f"plan-{self._end.run_id}",
                    activity_type="plan",
                    content={"items": msgspec.to_builtins(event.items)},
                )
            case ours.ProgressEvent():
                yield ui.ActivitySnapshotEvent(
                    message_id=f"progress-{self._end.run_id}-{event.call_id}",
                    activity_type="progress",
                    content={"text": event.text},
                )
            case ours.ApprovalEvent():
                interrupts = [self._interrupt(event)]
                self._end.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
            case ours.OutputEvent():
                self._end.result = _plain(event.value)
            case _:
                yield _custom(event)

    def _interrupt(self, approval: ours.ApprovalEvent) -> ui.Interrupt:
        shown = approval.call_id in self._calls
        return ui.Interrupt(
            id=approval.call_id,
            reason="tool_call" if shown else "confirmation",
            tool_call_id=approval.call_id if shown else None,
            message=approval.preview or f"Run {approval.name} with {approval.arguments}?",
            response_schema=_ANSWER,
            metadata={"cuecard": _plain(approval)},
        )


def _custom(event: ours.Event) -> ui.BaseEvent:
    return ui.CustomEvent(name=f"cuecard.{event.type}", value=_plain(event))


def _plain(value: object) -> Any:
    return msgspec.json.decode(to_json(value))
