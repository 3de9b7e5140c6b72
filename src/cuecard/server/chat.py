"""The Chat Completions API, so that any OpenAI client can talk to the agent."""

import os
import time
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from cuecard.core.events import (
    ApprovalEvent,
    Event,
    HandoverEvent,
    NoticeEvent,
    TextEvent,
    UsageEvent,
)
from cuecard.core.messages import Usage
from cuecard.core.state import to_json
from cuecard.runtime.options import RunOptions
from cuecard.server.endpoints import Endpoint
from cuecard.server.refusals import Refusal
from cuecard.server.stateless import Transcripts
from cuecard.server.streaming import EventStream, Frames, frame
from cuecard.server.visits import Events, Json, Visit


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
    approvals: dict[str, bool] | None = None


def endpoints() -> list[Endpoint]:
    transcripts = Transcripts()

    async def complete(visit: Visit, body: ChatRequest) -> Json | EventStream:
        """Take a turn, in OpenAI's format.

        With `X-Session-Id` the conversation is stored. Without it, no session is.
        """
        if body.tools or (body.n or 1) != 1 or body.response_format not in (None, {"type": "text"}):
            raise Refusal(400, "The agent decides `tools`, `n` and `response_format`. Omit them.")
        messages = body.messages
        while body.approvals and messages and messages[-1].get("role") == "assistant":
            messages.pop()  # the answer that asked for the approval
        options = RunOptions(state=body.state, suffix=body.suffix, approvals=body.approvals)
        conversation = visit.vet(messages, options)
        system = messages[: len(messages) - len(conversation)]
        if not body.approvals:
            options["idempotency_key"] = visit.retry_key(messages[-1])
        session_id = visit.request.headers.get("x-session-id")
        key = visit.key(session_id, None if visit.customer else body.user)
        if session_id:
            unseen = system if body.approvals else await visit.unseen(key, messages)
            events = _with_notes(visit.turn(key, unseen, options))
        else:
            events = transcripts.turn(visit, key, messages, options, _with_notes)
        reply = _Reply(visit)
        if body.stream:
            usage = bool(body.stream_options and body.stream_options.include_usage)
            return EventStream(reply.chunks(events, usage))
        return await reply.whole(events)

    return [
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


async def list_models(visit: Visit) -> Json:
    """The agent, as the one model on offer."""
    return {"object": "list", "data": [await get_model(visit)]}


async def get_model(visit: Visit) -> Json:
    """The agent, under any name."""
    return {"id": visit.runner.agent.name, "object": "model", "created": 0, "owned_by": "cuecard"}


async def _with_notes(events: Events) -> Events:
    """A plain chat client shows only text, so a turn that stops to wait says so in words."""
    gap = ""
    async with aclosing(events):
        async for event in events:
            if event.content:
                gap = "\n\n"
            elif note := _note(event):
                yield TextEvent(event.agent, gap + note)
            yield event


def _note(event: Event) -> str:
    if isinstance(event, ApprovalEvent):
        return f"[Waiting for approval: {event.name} {event.arguments}]"
    if isinstance(event, HandoverEvent):
        nobody = event.status == "unavailable"
        return "[No person is available.]" if nobody else "[Waiting for a person.]"
    return ""


class _Reply:
    def __init__(self, visit: Visit) -> None:
        self._head = {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": visit.runner.agent.name,
        }
        self._usage = Usage()
        self._extra: Json = {}

    def _count(self, event: Event) -> None:
        if isinstance(event, UsageEvent):
            self._usage += event.usage
        elif isinstance(event, ApprovalEvent):
            self._extra["approval"] = event
        elif isinstance(event, NoticeEvent):
            self._extra.setdefault("notices", []).append(event)

    def _tokens(self) -> Json:
        return {
            "prompt_tokens": self._usage.input,
            "completion_tokens": self._usage.output,
            "total_tokens": self._usage.input + self._usage.output,
            "prompt_tokens_details": {"cached_tokens": self._usage.cache_read},
        }

    async def whole(self, events: Events) -> Json:
        pieces = []
        async with aclosing(events):
            async for event in events:
                pieces.append(event.content)
                self._count(event)
        message = {"role": "assistant", "content": "".join(pieces)}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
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
                    opening = b""
                else:
                    self._count(event)
        yield opening + chunk({}, "stop", **self._extra)
        if with_usage:
            yield frame(head | {"choices": [], "usage": self._tokens()})
        yield b"data: [DONE]\n\n"
