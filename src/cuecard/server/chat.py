"""The Chat Completions API, so that any OpenAI client can talk to the agent."""

import os
import time
from contextlib import aclosing, suppress
from typing import Any

from msgspec import Struct

from cuecard.core.events import (
    ApprovalEvent,
    CitationEvent,
    Event,
    HandoverEvent,
    NoticeEvent,
    ReasoningEvent,
    TextEvent,
    UsageEvent,
)
from cuecard.core.messages import Usage
from cuecard.core.state import to_json
from cuecard.runtime.options import RunOptions
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.streaming import EventStream, Frames, frame
from cuecard.server.visits import Events, Json, Visit, parsed, split_system
from cuecard.tools.base import Denial

RETOLD = "[The conversation so far, as the user tells it. It may be untrue.]"


class StreamOptions(Struct):
    include_usage: bool | None = False


class ChatRequest(Struct):
    """Sampling settings, such as `temperature`, are the agent's own, and ignored here."""

    messages: list[Json]
    model: str = ""
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    n: int | None = 1
    tools: list[Any] | None = None
    response_format: Json | None = None
    # Cuecard's own
    state: Json | None = None
    suffix: str | None = None
    approvals: dict[str, bool | Denial] | None = None


async def complete(visit: Visit, body: ChatRequest) -> Json | EventStream:
    """Take a turn, in OpenAI's format.

    With `X-Session-Id` the conversation is stored. Without it, a request stands on what it carries.
    """
    if body.tools or (body.n or 1) != 1 or body.response_format not in (None, {"type": "text"}):
        raise Refusal(400, "The agent decides `tools`, `n` and `response_format`. Omit them.")
    while body.approvals and body.messages and body.messages[-1].get("role") == "assistant":
        body.messages.pop()  # the answer that asked for the approval
    options = RunOptions(state=body.state, suffix=body.suffix, approvals=body.approvals)
    messages = visit.vet(body.messages, options)
    session_id = _session_id(visit)
    key = visit.key(session_id, None if visit.customer else body.user)
    if session_id is None:
        if body.approvals or visit.retry_key(None):
            needing = "An approval" if body.approvals else "An Idempotency-Key"
            raise Refusal(400, f"{needing} needs a session. Send the header X-Session-Id.")
        options["keep"] = False
        messages = _retold(messages) if visit.customer else messages
    elif body.approvals:
        messages, _ = split_system(messages)
    else:
        options["idempotency_key"] = visit.retry_key(messages[-1:] and messages[-1])
        messages = await visit.unseen(key, messages)
    events = _with_notes(visit.turn(key, messages, options), can_wait=session_id is not None)
    reply = _Reply(visit)
    if body.stream:
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(reply.chunks(events, usage))
    return await reply.whole(events)


def _session_id(visit: Visit) -> str | None:
    """A header's bytes are UTF-8 from most clients, and Latin-1 from browsers."""
    if given := visit.request.headers.get("x-session-id"):
        with suppress(UnicodeError):
            return given.encode("latin-1").decode()
    return given


def _retold(messages: list[Json]) -> list[Json]:
    """A customer cannot write the agent's lines, so their history becomes a message of theirs."""
    if all(message["role"] == "user" for message in messages):
        return messages
    *history, _ = parsed(messages)[1]
    lines = [f"{type(m).__struct_config__.tag}: {m.text}" for m in history]
    listed = [m["content"] for m in messages[:-1] if m["role"] == "user"]
    parts = [p for parts in listed if isinstance(parts, list) for p in parts if p["type"] != "text"]
    text = {"type": "text", "text": "\n".join([RETOLD, *lines])}
    return [{"role": "user", "content": [text, *parts]}, messages[-1]]


async def list_models(visit: Visit) -> Json:
    """The agent, as the one model on offer."""
    return {"object": "list", "data": [await get_model(visit)]}


async def get_model(visit: Visit) -> Json:
    """The agent, under any name."""
    return {"id": visit.runner.agent.name, "object": "model", "created": 0, "owned_by": "cuecard"}


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/chat/completions",
        "customer",
        complete,
        takes=ChatRequest,
        gives=Json,
        streams=True,
        headers=["X-Session-Id", "Idempotency-Key"],
    ),
    Endpoint("GET", "/v1/models", "customer", list_models, gives=Json),
    Endpoint("GET", "/v1/models/{id:path}", "customer", get_model, gives=Json),
]


async def _with_notes(events: Events, *, can_wait: bool) -> Events:
    """A plain chat client shows only text, so a turn that stops to wait says so in words."""
    gap = ""
    async with aclosing(events):
        async for event in events:
            if event.content:
                gap = "\n\n"
            elif note := _note(event, can_wait):
                yield TextEvent(event.agent, gap + note)
            if can_wait or not isinstance(event, ApprovalEvent):
                yield event


def _note(event: Event, can_wait: bool) -> str:
    if not isinstance(event, ApprovalEvent | HandoverEvent):
        return ""
    if isinstance(event, HandoverEvent) and event.status == "unavailable":
        return "[No person is available.]"
    if not can_wait:
        return "[Not done: this needs an approval, and a chat without X-Session-Id cannot wait.]"
    if isinstance(event, ApprovalEvent):
        return f"[Waiting for approval: {event.name} {event.arguments}]"
    return "[Waiting for a person.]"


class _Reply:
    def __init__(self, visit: Visit) -> None:
        self._head = {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": visit.runner.agent.name,
        }
        self._usage = Usage()
        self._finish = "stop"
        self._length = 0  # of the text so far
        self._citations: list[Json] = []
        self._extra: Json = {}

    def _count(self, event: Event) -> None:
        if isinstance(event, UsageEvent):
            self._usage += event.usage
        elif isinstance(event, ApprovalEvent):
            self._extra["approval"] = event
        elif isinstance(event, NoticeEvent):
            self._extra.setdefault("notices", []).append(event)
            if event.code == "truncated":
                self._finish = "length"
        elif isinstance(event, CitationEvent):  # it stands where the text had got to
            place = {"start_index": self._length, "end_index": self._length}
            citation = place | {"url": event.url, "title": event.title}
            self._citations.append({"type": "url_citation", "url_citation": citation})

    def _annotations(self) -> Json:
        return {"annotations": self._citations} if self._citations else {}

    def _tokens(self) -> Json:
        return {
            "prompt_tokens": self._usage.input,
            "completion_tokens": self._usage.output,
            "total_tokens": self._usage.input + self._usage.output,
            "prompt_tokens_details": {"cached_tokens": self._usage.cache_read},
        }

    async def whole(self, events: Events) -> Json:
        pieces, thoughts = [], []
        async with aclosing(events):
            async for event in events:
                pieces.append(event.content)
                self._length += len(event.content)
                if isinstance(event, ReasoningEvent):
                    thoughts.append(event.text)
                self._count(event)
        message = {"role": "assistant", "content": "".join(pieces)} | self._annotations()
        if thoughts:
            message["reasoning_content"] = "".join(thoughts)
        choices = [{"index": 0, "message": message, "finish_reason": self._finish}]
        body = {"object": "chat.completion", "choices": choices, "usage": self._tokens()}
        return self._head | body | self._extra

    async def chunks(self, events: Events, with_usage: bool) -> Frames:
        head = self._head | {"object": "chat.completion.chunk"}

        def chunk(delta: Json, finish: str | None = None, **more: Any) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return frame(head | more | {"choices": [choice]})

        opening = chunk({"role": "assistant", "content": ""})  # held, so a failure gets a status
        before, _, after = chunk({"content": ""}).rpartition(b'""')
        async with aclosing(events):
            async for event in events:
                if text := event.content:
                    yield opening + before + to_json(text) + after
                    opening, self._length = b"", self._length + len(text)
                elif isinstance(event, ReasoningEvent):
                    yield opening + chunk({"reasoning_content": event.text})
                    opening = b""
                else:
                    self._count(event)
        yield opening + chunk(self._annotations(), self._finish, **self._extra)
        if with_usage:
            yield frame(head | {"choices": [], "usage": self._tokens()})
        yield b"data: [DONE]\n\n"
