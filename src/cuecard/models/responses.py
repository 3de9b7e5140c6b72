"""OpenAI's Responses API, used statelessly: the provider stores nothing."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from cuecard.core.messages import Message, ToolCall, ToolResult, Usage, UserMessage
from cuecard.models import schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.openai import OpenAIModel
from cuecard.models.outline import CALL, Outline, filled, plain
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, present, raw


class ResponsesModel(OpenAIModel):
    """`openai:NAME`."""

    provider = "openai"
    api = "responses"
    lacks = ("seed", "stop")
    _text_type = "input_text"

    def _path(self) -> str:
        return "/responses"

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        profile, settings = self.profile, request.settings
        body: Json = {"model": self.model_id, "input": self._messages(request)}
        body |= present(
            stream=True,
            store=False,
            temperature=settings.temperature,
            top_p=settings.top_p,
            max_output_tokens=settings.max_tokens,
            reasoning=settings.reasoning and {"effort": settings.reasoning},
            **self._cache_fields(request),
        )
        if profile.reasons or settings.reasoning:
            body["include"] = ["reasoning.encrypted_content"]
        tools, allowed = self._tools(request)
        if tools:
            body["tools"] = self._encode_tools(tools)
        if allowed is not None:
            named = [{"type": "function", "name": name} for name in allowed]
            choice = {"type": "allowed_tools", "mode": "auto", "tools": named}
            body["tool_choice"] = choice if allowed else "none"
        if request.output_schema:
            answer = schemas.for_openai(request.output_schema, profile.strict_schema)
            body["text"] = {"format": {"type": "json_schema", **answer}}
        return body, _Reader(self.name)

    def _tool(self, described: Json, parameters: Json) -> Json:
        """Not strict, which would make every parameter required."""
        return {"type": "function", **described, "parameters": parameters, "strict": False}

    def _given(self, message: Message) -> Json:
        if isinstance(message, ToolResult):
            call_id = wire.safe_id(message.call_id)
            return {"type": "function_call_output", "call_id": call_id, "output": message.text}
        images = message.images if isinstance(message, UserMessage) else ()
        parts = [{"type": "input_image", "image_url": i.url, "detail": "auto"} for i in images]
        if parts and message.text:
            parts.append({"type": "input_text", "text": message.text})
        return {"role": "user", "content": parts or message.text}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, UserMessage | ToolResult):
            return raw(self._given(message))
        items: list[Json] = []
        for part, fields in filled(message, native) or plain(message):
            if isinstance(part, ToolCall):
                call = {"call_id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                call["arguments"] = wire.arguments_text(part.arguments)
                items.append({"type": "function_call", **fields, **call})
            elif part is None:
                items.append(fields)
            elif "id" in fields:
                content = [{"type": "output_text", "text": part, "annotations": []}]
                said = {"type": "message", "role": "assistant", "status": "completed"}
                items.append({**said, **fields, "content": content})
            else:
                items.append({"role": "assistant", "content": part, **fields})
        return wire.several(items)


class _Content(Struct):
    text: str = ""
    refusal: str = ""


class _Item(Struct):
    type: str
    id: str | None = None
    call_id: str = ""
    name: str = ""
    arguments: Any = ""
    content: list[_Content] | None = None
    phase: str | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: Json | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None


_decode = msgspec.json.Decoder(_Event).decode


class _Reader(Reader):
    def __init__(self, model: str) -> None:
        self._model = model
        self._items: list[_Item] = []
        self._end: _Response | None = None
        self._streamed = False

    def read(self, data: bytes) -> str | None:
        event = _decode(data)
        if event.type == "response.output_text.delta" and isinstance(event.delta, str):
            self._streamed = True
            return event.delta
        if event.type == "response.output_item.done" and event.item:
            self._items.append(event.item)
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            return self._finish(event.response or _Response())
        elif event.type == "error":
            raise Rejection(data)
        elif not event.type:
            return self._finish(msgspec.json.decode(data, type=_Response))
        return None

    def _finish(self, response: _Response) -> str | None:
        if response.error or response.status not in ("completed", "incomplete"):
            raise Rejection(response.error or f"the response ended as '{response.status}'")
        self.finished, self._end = True, response
        self._items = self._items or response.output or []
        return None if self._streamed else "".join(map(_text_of, self._items))

    def reply(self) -> Reply | None:
        if not (end := self._end):
            return None
        refusal = "".join([part.refusal for item in self._items for part in item.content or ()])
        if refusal or (end.incomplete_details or {}).get("reason") == "content_filter":
            raise declined(refusal or "content_filter")
        usage = end.usage or _Usage()
        cache = usage.input_tokens_details or _Details()
        read, written = cache.cached_tokens or 0, cache.cache_write_tokens or 0
        calls = [item for item in self._items if item.type == "function_call"]
        return Reply(
            calls=tuple([ToolCall(c.call_id, c.name, str(c.arguments or "{}")) for c in calls]),
            usage=Usage(usage.input_tokens, usage.output_tokens, read, written),
            native=self._outline().native("responses", self._model),
            truncated=end.status == "incomplete",
        )

    def _outline(self) -> Outline:
        """Reasoning goes back only together with the ids of the items that follow it."""
        items = [i for i in self._items if i.type in ("reasoning", "message", "function_call")]
        while items and items[-1].type == "reasoning":
            items.pop()
        thoughts = [item.encrypted_content for item in items if item.type == "reasoning"]
        linked = bool(thoughts) and all(thoughts)
        outline = Outline()
        for item in items:
            fields = present(id=item.id if linked else None, phase=item.phase)
            if item.type != "reasoning":
                outline.add(len(_text_of(item)) if item.type == "message" else CALL, fields)
            elif linked:
                fields |= {"summary": item.summary or [], "type": "reasoning"}
                outline.add(None, fields | {"encrypted_content": item.encrypted_content})
        return outline


def _text_of(item: _Item) -> str:
    return "".join([part.text for part in item.content or ()]) if item.type == "message" else ""
