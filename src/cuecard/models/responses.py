"""OpenAI's Responses API, used statelessly: the provider stores nothing."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from cuecard.core.messages import Image, Message, ToolCall, ToolResult, ToolSpec, UserMessage
from cuecard.models import media, schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.openai import OpenAIModel
from cuecard.models.parts import CALL, PartOrder, parts_of
from cuecard.models.providers import OpenAI
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, present, raw


class ResponsesModel(OpenAIModel):
    """`openai:NAME`."""

    api = "responses"
    default_provider = OpenAI
    lacks = ("seed", "stop")
    _text_type = "input_text"

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.strict_schema

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        profile, settings = self.profile, request.settings
        body: Json = {"model": self.model_id, "input": self._messages(request)}
        body |= present(
            stream=True,
            store=False,
            temperature=settings.temperature,
            top_p=settings.top_p,
            max_output_tokens=settings.max_tokens,
            **self._cache_fields(request),
            **self._tool_fields(request),
        )
        if effort := settings.reasoning:
            shown = effort != "none" and profile.summaries
            body["reasoning"] = present(effort=effort, summary="auto" if shown else None)
        if profile.reasons or settings.reasoning:
            body["include"] = ["reasoning.encrypted_content"]
        if request.output_schema:
            answer = schemas.for_openai(request.output_schema, profile.strict_schema)
            body["text"] = {"format": {"type": "json_schema", **answer}}
        return body, _Reader(self, request)

    def _tool_fields(self, request: Request) -> Json:
        tools, allowed = self._tools(request)
        search = [{"type": "web_search"}] if request.settings.web_search else []
        choice: Any = request.settings.tool_choice
        if choice not in (None, "none", "required"):
            choice = {"type": "function", "name": choice}
        elif allowed is not None and choice != "none":
            among = [{"type": "function", "name": name} for name in allowed] + search
            chosen = {"type": "allowed_tools", "mode": choice or "auto", "tools": among}
            choice = chosen if among else "none"
        sent = [*self._encode_tools(tools), *search]
        return {"tools": sent, "tool_choice": choice} if sent else {}

    def _tool(self, described: Json, parameters: Json) -> Json:
        """Not strict, which would make every parameter required."""
        return {"type": "function", **described, "parameters": parameters, "strict": False}

    def _given(self, message: Message) -> Json:
        parts = [_file(file) for file in media.media_of(message)]
        if parts and message.text:
            parts.append(self._text(message.text))
        if isinstance(message, ToolResult):
            result = {"call_id": wire.safe_id(message.call_id), "output": parts or message.text}
            return {"type": "function_call_output", **result}
        return {"role": "user", "content": parts or message.text}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, UserMessage | ToolResult):
            return raw(self._given(message))
        items: list[Json] = []
        for part, fields in parts_of(message, native):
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
                items.append({"type": "message", "role": "assistant", "content": part, **fields})
        return wire.several(items)


def _file(file: media.Media) -> Json:
    if isinstance(file, Image):
        return {"type": "input_image", "image_url": file.url, "detail": "auto"}
    if file.url.startswith("data:"):
        return {"type": "input_file", "filename": media.file_name(file), "file_data": file.url}
    return {"type": "input_file", "file_url": file.url}


class _Content(Struct):
    text: str = ""
    refusal: str = ""
    annotations: list[Json] | None = None


class _Item(Struct):
    type: str
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: Any = ""
    content: list[_Content] | None = None
    phase: str | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None
    action: Json | None = None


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
_KEPT = ("reasoning", "message", "function_call", "web_search_call")


class _Reader(Reader):
    def __init__(self, model: ResponsesModel, request: Request) -> None:
        super().__init__(model, request)
        self._items: list[_Item] = []
        self._end: _Response | None = None
        self._has_spoken = self._has_thought = False

    def read(self, data: bytes) -> str | None:
        event = _decode(data)
        if event.type == "response.output_text.delta" and isinstance(event.delta, str):
            self._has_spoken = True
            return event.delta
        if event.type in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._has_thought = True
            self._think(event.delta)
        elif event.type == "response.reasoning_summary_part.added" and self._has_thought:
            self._think("\n\n")
        elif event.type == "response.output_item.done" and event.item:
            self._add(event.item)
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            response = event.response or _Response()
            response.status = response.status or event.type.removeprefix("response.")
            return self._finish(response)
        elif event.type == "error":
            raise Rejection(data)
        elif not event.type:
            return self._finish(msgspec.json.decode(data, type=_Response))
        return None

    def _add(self, item: _Item) -> None:
        self._items.append(item)
        if item.type == "reasoning" and not self._has_thought:
            texts = [str(part.get("text", "")) for part in item.summary or ()]
            self._think("\n\n".join(texts or [part.text for part in item.content or ()]))
        for part in item.content or ():
            for page in part.annotations or ():
                self._cite(page.get("url"), page.get("title"))

    def _finish(self, response: _Response) -> str | None:
        if response.error or response.status not in ("completed", "incomplete"):
            raise Rejection(response.error or f"the response ended as '{response.status}'")
        self.finished, self._end = True, response
        for item in (response.output or [])[len(self._items) :]:
            self._add(item)
        return None if self._has_spoken else "".join(map(_text_of, self._items))

    def reply(self) -> Reply | None:
        if not (end := self._end):
            return None
        refusal = "".join([part.refusal for item in self._items for part in item.content or ()])
        if refusal or (end.incomplete_details or {}).get("reason") == "content_filter":
            raise declined(refusal or "content_filter")
        usage = end.usage or _Usage()
        cache = usage.input_tokens_details or _Details()
        read, written = cache.cached_tokens or 0, cache.cache_write_tokens or 0
        statuses = [end.status, *[item.status for item in self._items]]
        return Reply(
            calls=tuple([_call(item) for item in self._items if item.type == "function_call"]),
            usage=self._usage_of(usage.input_tokens, usage.output_tokens, read, written),
            native=self._order().native("responses", self._model),
            truncated="incomplete" in statuses or self._reached_limit(usage.output_tokens),
        )

    def _order(self) -> PartOrder:
        """Reasoning goes back only together with the ids of the items that follow it."""
        items = [item for item in self._items if item.type in _KEPT]
        while items and items[-1].type == "reasoning":
            items.pop()
        thoughts = [item.encrypted_content for item in items if item.type == "reasoning"]
        linked = bool(thoughts) and all(thoughts)
        order = PartOrder()
        for item in items:
            fields = present(id=item.id if linked else None, phase=item.phase)
            if item.type in ("message", "function_call"):
                order.add(len(_text_of(item)) if item.type == "message" else CALL, fields)
            elif linked and item.type == "reasoning":
                fields |= {"summary": item.summary or [], "type": "reasoning"}
                order.add(None, fields | {"encrypted_content": item.encrypted_content})
            elif linked:
                order.add(
                    None, fields | present(type=item.type, status=item.status, action=item.action)
                )
        return order


def _call(item: _Item) -> ToolCall:
    given = item.arguments or "{}"
    written = given if isinstance(given, str) else wire.json_text(given)
    return ToolCall(item.call_id or wire.new_id(), item.name, written)


def _text_of(item: _Item) -> str:
    return "".join([part.text for part in item.content or ()]) if item.type == "message" else ""
