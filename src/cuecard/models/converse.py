"""Amazon Bedrock's Converse API, which serves Nova, Llama, Mistral and its other models."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cuecard.core.errors import ContextOverflowError, ModelUnavailableError
from cuecard.core.messages import (
    AssistantMessage,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.models import media, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import declined
from cuecard.models.parts import CALL, PartOrder, parts_of
from cuecard.models.providers import Bedrock
from cuecard.models.remote import Reader, RemoteModel
from cuecard.models.wire import Json, present, raw


class ConverseModel(RemoteModel):
    """`bedrock:MODEL_ID`, for any model but Claude."""

    api = "converse"
    default_provider = Bedrock
    lacks = ("seed",)
    has_system_role = False

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return False

    def _stays_in_result(self, file: media.Media) -> bool:
        return self.profile.result_media and isinstance(file, Image)

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        settings, turns = request.settings, wire.Turns("content", "user", "assistant")
        tools = [] if settings.tool_choice == "none" else request.offered
        if not tools:
            request = replace(request, messages=[*map(_as_text, request.messages)])
        if request.messages and isinstance(request.messages[0], AssistantMessage):
            turns.add("user", raw({"text": wire.OPENING}))
        previous: type | None = None
        for message, form in zip(request.messages, self._history(request), strict=True):
            if previous is ToolResult and type(message) is UserMessage:  # Llama wants them apart
                turns.add("assistant", raw({"text": wire.NOTHING}))
            previous = type(message)
            turns.add("assistant" if previous is AssistantMessage else "user", form)
        body: Json = present(
            messages=turns.encoded(),
            system=[raw({"text": request.system})] if request.system.strip() else None,
            inferenceConfig=present(
                maxTokens=settings.max_tokens,
                temperature=settings.temperature,
                topP=settings.top_p,
                stopSequences=settings.stop or None,
            ),
            additionalModelRequestFields=self._thinking(settings.reasoning),
        )
        if tools:
            choice = settings.tool_choice
            forced = {"any": {}} if choice == "required" else choice and {"tool": {"name": choice}}
            body["toolConfig"] = present(tools=self._encode_tools(tools), toolChoice=forced)
        return body, _Reader(self, request)

    def _thinking(self, effort: str | None) -> Json | None:
        """Each maker has a field of its own for this."""
        if effort and "gpt-oss" in self.model_id:
            return {"reasoning_effort": effort}
        if effort and "gpt-" in self.model_id:
            return {"reasoning": {"effort": effort}}
        if effort:
            self._warn("has no setting 'reasoning'. Its own field can be given in `extra`.")
        return None

    def _tool(self, described: Json, parameters: Json) -> Json:
        filled = {name: text for name, text in described.items() if text}
        return {"toolSpec": filled | {"inputSchema": {"json": parameters}}}

    def _encode(self, message: Message, native: Any) -> Raw:
        if not isinstance(message, AssistantMessage):
            blocks = [_file(file) for file in media.media_of(message)]
            blocks.append({"text": message.text if message.text.strip() else wire.NOTHING})
            if isinstance(message, UserMessage):
                return wire.several(blocks)
            result = {"toolUseId": wire.safe_id(message.call_id), "content": blocks}
            return raw({"toolResult": result})
        blocks = []
        for part, fields in parts_of(message, native):
            if isinstance(part, ToolCall):
                call = {"toolUseId": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                blocks.append({"toolUse": {**call, "input": wire.arguments(part.arguments)}})
            elif part is None or part.strip():
                blocks.append(fields or {"text": part})
        return wire.several(blocks)


def _as_text(message: Message) -> Message:
    """Converse refuses calls and results in the history of a request that offers no tools."""
    if isinstance(message, ToolResult):
        text = f"(From the tool {message.name}, not from the user:)\n{message.text}"
        return UserMessage(text, message.images, pdfs=message.pdfs, origin="runtime")
    if isinstance(message, AssistantMessage) and message.calls:
        calls = [f"(I called {call.name} with {call.arguments}.)" for call in message.calls]
        return AssistantMessage("\n".join(filter(None, [message.text, *calls])))
    return message


def _file(file: media.Media) -> Json:
    kind, data = media.inline(file) or ("", "")
    if isinstance(file, Image):
        return {"image": {"format": kind.partition("/")[2], "source": {"bytes": data}}}
    # A name may hold few kinds of character, and no two documents may have the same.
    name = " ".join([*re.findall(r"[A-Za-z0-9]+", file.name[:100]), f"{crc32(data.encode()):x}"])
    return {"document": {"format": "pdf", "name": name, "source": {"bytes": data}}}


class _Delta(Struct, rename="camel", gc=False):
    text: str = ""
    tool_use: dict[str, str] = {}
    reasoning_content: dict[str, str] = {}


class _Block(Struct, rename="camel", gc=False):
    content_block_index: int = 0
    start: _Delta | None = None
    delta: _Delta | None = None


class _Usage(Struct, rename="camel"):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_write_input_tokens: int = 0


class _End(Struct, rename="camel"):
    stop_reason: str = ""
    usage: _Usage | None = None


class _Event(Struct, rename="camel", gc=False):
    content_block_start: _Block | None = None
    content_block_delta: _Block | None = None
    message_stop: _End | None = None
    metadata: _End | None = None


_decode = msgspec.json.Decoder(_Event).decode


class _Reader(Reader):
    def __init__(self, model: ConverseModel, request: Request) -> None:
        super().__init__(model, request)
        self._blocks: defaultdict[int, list[_Delta]] = defaultdict(list)
        self._usage = _Usage()
        self._stop = ""

    def read(self, data: bytes) -> str | None:
        event = _decode(data)
        if end := event.message_stop or event.metadata:
            self._stop, self._usage = end.stop_reason or self._stop, end.usage or self._usage
        block = event.content_block_start or event.content_block_delta
        if not (block and (delta := block.start or block.delta)):
            return None
        self._blocks[block.content_block_index].append(delta)
        self._think(delta.reasoning_content.get("text"))
        return delta.text

    def reply(self) -> Reply | None:
        if not self._stop:
            return None
        if self._stop in ("guardrail_intervened", "content_filtered"):
            raise declined(self._stop)
        if self._stop == "model_context_window_exceeded":
            raise ContextOverflowError("the context window filled up in the middle of the reply.")
        if self._stop.startswith("malformed"):
            raise ModelUnavailableError(f"the reply ended with {self._stop}.", 0)
        order, calls = PartOrder(), []
        for deltas in self._blocks.values():
            thought = _joined([delta.reasoning_content for delta in deltas])
            if call := _joined([delta.tool_use for delta in deltas]):
                call_id = call.get("toolUseId") or wire.new_id()
                calls.append(ToolCall(call_id, call.get("name", ""), call.get("input") or "{}"))
                order.add(CALL, {})
            elif "redactedContent" in thought:
                order.add(None, {"reasoningContent": thought})
            elif "signature" in thought:  # models that sign nothing refuse it when it comes back
                order.add(None, {"reasoningContent": {"reasoningText": {"text": "", **thought}}})
            else:
                order.add(sum([len(delta.text) for delta in deltas]), {})
        usage = self._usage
        read, written = usage.cache_read_input_tokens, usage.cache_write_input_tokens
        return Reply(
            calls=tuple(calls),
            usage=Usage(usage.input_tokens + read + written, usage.output_tokens, read, written),
            native=order.native("converse", self._model),
            truncated=self._stop == "max_tokens",
        )


def _joined(pieces: list[dict[str, str]]) -> dict[str, str]:
    fields = dict.fromkeys(field for piece in pieces for field in piece)
    return {field: "".join([piece.get(field, "") for piece in pieces]) for field in fields}
