"""Responses from Anthropic's Messages API."""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from cuecard.core.errors import ContextOverflowError, ModelUnavailableError
from cuecard.core.messages import ToolCall, Usage
from cuecard.models import wire
from cuecard.models.base import Reply
from cuecard.models.failures import Rejection, declined
from cuecard.models.outline import CALL, Outline
from cuecard.models.remote import Reader
from cuecard.models.wire import Json


class _Delta(Struct, gc=False):
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    stop_reason: str | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Event(Struct, gc=False):
    """An event, or a whole message."""

    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Json | None = None
    message: "_Event | str | None" = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class AnthropicReader(Reader):
    def __init__(self, model: str, binding: Json) -> None:
        self._model = model
        self._binding = binding
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[int, list[_Delta]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._stop: str | None = None

    def read(self, data: bytes) -> str | None:
        event = _decode(data)
        if event.type == "content_block_delta" and event.delta:
            self._deltas[event.index].append(event.delta)
            return event.delta.text
        if event.error or event.type == "error":
            raise Rejection(data)
        if usage := event.message.usage if isinstance(event.message, _Event) else event.usage:
            self._counts |= wire.present(**msgspec.structs.asdict(usage))  # they are running totals
        self._stop = (event.delta or event).stop_reason or self._stop
        self.finished = self.finished or event.type in ("message_stop", "message")
        started = dict(enumerate(event.content or ()))
        if event.content_block:
            started[event.index] = event.content_block
        self._blocks |= started
        return "".join([str(block.get("text") or "") for block in started.values()])

    def reply(self) -> Reply | None:
        if not (self.finished and self._stop):
            return None
        if self._stop == "refusal":
            raise declined("refusal")
        if self._stop == "model_context_window_exceeded":
            raise ContextOverflowError("the context window filled up in the middle of the reply.")
        if self._stop in ("server_timeout", "schema_enforcement_failed"):
            raise ModelUnavailableError(f"the reply ended with {self._stop}.")
        outline, calls = Outline(), []
        for index, start in self._blocks.items():
            block, kind = self._whole(start, self._deltas[index]), start.get("type")
            if kind == "text":
                outline.add(len(str(block.get("text") or "")), {})
            elif kind == "tool_use":
                written = block.get("partial_json") or wire.json_text(block.get("input", {}))
                calls.append(
                    ToolCall(str(block.get("id", "")), str(block.get("name", "")), written)
                )
                outline.add(CALL, {})
            elif kind != "thinking" or block.get("signature"):
                if written := block.pop("partial_json", ""):  # a tool that the provider ran itself
                    block["input"] = wire.arguments(written)
                outline.add(None, block)
        counts = self._counts
        read, cached = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
        sent = counts["input_tokens"] + read + cached
        return Reply(
            calls=tuple(calls),
            usage=Usage(sent, counts["output_tokens"], read, cached),
            native=outline.native("anthropic", self._model, **self._binding),
            truncated=self._stop in ("max_tokens", "pause_turn"),
        )

    @staticmethod
    def _whole(block: Json, deltas: list[_Delta]) -> Json:
        for field in ("text", "thinking", "signature", "partial_json"):
            if rest := "".join([getattr(delta, field) for delta in deltas]):
                block[field] = f"{block.get(field) or ''}{rest}"
        return block
