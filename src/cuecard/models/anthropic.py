"""Requests to Anthropic's Messages API."""

from collections.abc import Collection, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Raw

from cuecard.core.messages import (
    AssistantMessage,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from cuecard.models import schemas, wire
from cuecard.models.anthropic_reader import AnthropicReader
from cuecard.models.base import Request
from cuecard.models.outline import filled, plain
from cuecard.models.remote import Reader, RemoteModel
from cuecard.models.wire import Json, present, raw

CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"


class AnthropicModel(RemoteModel):
    """`anthropic:NAME`."""

    provider = "anthropic"
    api = "anthropic"
    default_url = "https://api.anthropic.com"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY",)
    lacks = ("seed",)

    def _path(self) -> str:
        return "/messages" if self.base_url.endswith("/v1") else "/v1/messages"

    def _own_headers(self, key: str) -> dict[str, str]:
        return present(**{"anthropic-version": "2023-06-01", "x-api-key": key or None})

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.strict_schema and schemas.for_claude(schema) is not None

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        settings, marking = request.settings, self.profile.breakpoints
        sent, allowed = self._tools(request) if self._late_system else (request.offered, None)
        tools = self._encode_tools(sent)
        system = [raw({"type": "text", "text": request.system})] if request.system.strip() else []
        hidden = sorted({tool.name for tool in sent} - set(allowed)) if allowed is not None else []

        transcript = _Transcript(self, request, b"".join([*tools, b"\n", *system]))
        binding = transcript.finish(hidden)
        for blocks in (tools, system):  # a mark on each, so that a rewrite keeps the tools cached
            if blocks and marking:
                blocks[-1] = _marked(blocks[-1])
        body = present(
            model=self.model_id,
            max_tokens=settings.max_tokens or self.profile.max_tokens,
            stream=True,
            tools=tools or None,
            system=system or None,
            messages=transcript.turns.encoded(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop or None,
        )
        body |= self._thinking(settings.reasoning, body["max_tokens"], transcript.may_think)
        if (schema := request.output_schema) and self._enforces(schema, sent):
            body.setdefault("output_config", {})["format"] = schemas.for_claude(schema)
        reader = AnthropicReader(self.name, binding)
        if transcript.betas:
            betas = [*sorted(transcript.betas), self._headers.get("anthropic-beta")]
            reader.headers = {"anthropic-beta": ",".join(filter(None, betas))}
        return body, reader

    def _thinking(self, effort: str | None, max_tokens: int, may_think: bool) -> Json:
        if not effort:
            return {}
        if effort != "none" and self.profile.thinking == "effort":
            return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        if effort == "none" or not may_think:
            return {"thinking": {"type": "disabled"}}
        budget = max(1024, min(wire.thinking_budget(effort), max_tokens * 3 // 4))
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _tool(self, described: Json, parameters: Json) -> Json:
        return described | {"input_schema": parameters}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, ToolResult):
            result = present(
                type="tool_result",
                tool_use_id=wire.safe_id(message.call_id),
                content=message.text if message.text.strip() else wire.NOTHING,
                is_error=message.status != "done" or None,
            )
            return raw(result)
        if isinstance(message, UserMessage):
            blocks = [_image(image) for image in message.images]
            if text := message.text if message.text.strip() else "" if blocks else wire.NOTHING:
                blocks.append({"type": "text", "text": text})
            return wire.several(blocks)
        blocks = []
        for part, fields in filled(message, native) or plain(message):
            if isinstance(part, ToolCall):
                call = {"id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                blocks.append({"type": "tool_use", **call, "input": wire.arguments(part.arguments)})
            elif part is None:
                blocks.append(fields)
            elif part.strip():
                blocks.append({"type": "text", "text": part})
        return wire.several(blocks)


class _Transcript:
    """The `messages` of one request.

    Newer models sign their thinking together with all that came before it. So thinking goes back
    only where a digest shows the same prefix, and with the system messages that it followed,
    which `clear_at` keeps out of the model's sight.
    """

    def __init__(self, model: AnthropicModel, request: Request, head: bytes) -> None:
        self.turns = wire.Turns("content")
        self.betas: set[str] = set()
        self.may_think = True  # with a budget, thinking cannot start in the middle of a turn
        self._model, self._request = model, request
        self._bound = model.profile.bound_thinking
        self._digest = sha256(head)
        self._hidden: Collection[str] = ()
        self._add_history()

    def _add_history(self) -> None:
        model, messages = self._model, self._request.messages
        marks = wire.lasting_ends(messages) if model.profile.breakpoints else ()
        if messages and isinstance(messages[0], AssistantMessage):
            self.turns.add("user", raw({"type": "text", "text": wire.OPENING}))
        previous: Message | None = None
        for at, message in enumerate(messages):
            role, native = "user", None
            if isinstance(message, AssistantMessage):
                role = "assistant"
                if message.native and self.turns.role == "user":
                    native = self._replay(message)
                if not isinstance(previous, ToolResult):
                    self.may_think = native is not None
            elif isinstance(message, UserMessage) and not isinstance(previous, ToolResult):
                self.may_think = True
            form = model._form(message, native)
            if self._bound:
                self._digest.update(role.encode() + form)
            self.turns.add(role, _marked(form) if at in marks else form)
            previous = message

    def _replay(self, message: AssistantMessage) -> Json | None:
        native: Json | None = self._model._native(message, self._request)
        if native is None or not self._bound:
            return native
        prefix, hidden = self._digest.hexdigest(), native.get("hidden", ())
        late = native.get("late", self._request.scratch.get(f"late after {prefix}"))
        if native.get("prefix") != prefix or late is None or not filled(message, native):
            return None
        if (late or hidden) and not self._model._late_system:
            return None
        if hidden and not self._model.profile.allowed_tools:
            return None
        self._add_notes(late, hidden)
        return native

    def finish(self, hidden: list[str]) -> Json:
        """Add this call's system messages, and return what sending its thinking back will take."""
        request, prefix = self._request, self._digest.hexdigest()
        self._add_notes(request.late, hidden)
        if not self._bound:
            return {}
        if request.late and request.late_is_one_off:
            request.scratch[f"late after {prefix}"] = request.late
            return {"prefix": prefix, "hidden": hidden}
        return {"prefix": prefix, "hidden": hidden, "late": request.late}

    def _add_notes(self, late: str, hidden: Collection[str]) -> None:
        notes: list[Json] = []
        if changed := sorted({*hidden} ^ {*self._hidden}):
            self._hidden = hidden
            self.betas.add(TOOL_CHANGES)
            notes.append({"content": [_tool_change(name, name in hidden) for name in changed]})
        if late:
            notes.append({"content": [{"type": "text", "text": late}]})
        if late and self._bound:
            self.betas.add(CLEAR_AT)
            notes[-1]["clear_at"] = "next_user_message"
        for note in notes:
            form = raw({"role": "system", **note})
            self._digest.update(memoryview(form))
            self.turns.add_whole(form)


def _marked(blocks: Raw) -> Raw:
    """With a cache mark on the last block, put in before its closing brace."""
    return Raw(bytes(blocks)[:-1] + b',"cache_control":{"type":"ephemeral"}}')


def _tool_change(name: str, removed: bool) -> Json:
    kind = "tool_removal" if removed else "tool_addition"
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def _image(image: Image) -> Json:
    source = {"type": "url", "url": image.url}
    if inline := wire.inline_image(image.url):
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "image", "source": source}
