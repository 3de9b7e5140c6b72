"""Google's Gemini API, through `streamGenerateContent`."""

import os
from collections.abc import Sequence
from itertools import groupby
from mimetypes import guess_type
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cuecard.core.errors import ModelUnavailableError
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
from cuecard.models import schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.outline import CALL, Outline, filled, plain
from cuecard.models.remote import Reader, RemoteModel
from cuecard.models.wire import Json, present, raw

# Base64 of "skip_thought_signature_validator": Google's stand-in for a call that it did not make.
UNSIGNED = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
_FILTERED = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII")


class GeminiModel(RemoteModel):
    """`gemini:NAME`."""

    provider = "gemini"
    api = "gemini"
    default_url = "https://generativelanguage.googleapis.com"
    url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")

    async def takes_late_system(self) -> bool:
        return False  # the API has no system role

    def _path(self) -> str:
        version = "" if "/v1" in self.base_url else "/v1beta"
        model = quote(self.model_id.removeprefix("models/"))
        return f"{version}/models/{model}:streamGenerateContent?alt=sse"

    def _own_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.schema_with_tools or not tools

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        settings, turns = request.settings, wire.Turns("parts", "user", "model")
        request = replace(request, messages=wire.in_call_order(request.messages))
        previous: type | None = None
        for message, form in zip(request.messages, self._history(request), strict=True):
            kind = type(message)
            if previous is None and kind is AssistantMessage:
                turns.add("user", raw({"text": wire.OPENING}))
            # Results get a turn to themselves, with as many parts as there were calls.
            turns.add("model" if kind is AssistantMessage else "user", form, kind is not previous)
            previous = kind
        config = present(
            temperature=settings.temperature,
            topP=settings.top_p,
            maxOutputTokens=settings.max_tokens,
            seed=settings.seed,
            stopSequences=settings.stop or None,
            thinkingConfig=settings.reasoning and self._thinking(settings.reasoning),
        )
        body: Json = {"contents": turns.encoded(), "generationConfig": config}
        if request.system:
            body["systemInstruction"] = raw({"parts": [{"text": request.system}]})
        tools, allowed = self._tools(request)
        if tools:
            body["tools"] = [{"functionDeclarations": self._encode_tools(tools)}]
        if allowed is not None:
            only = {"mode": "VALIDATED", "allowedFunctionNames": allowed}
            body["toolConfig"] = {"functionCallingConfig": only if allowed else {"mode": "NONE"}}
        if (schema := request.output_schema) and self._enforces(schema, tools):
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = schemas.for_gemini(schema)
        return body, _Reader(self.name)

    def _thinking(self, effort: str) -> Json:
        if self.profile.thinking == "budget":
            return {"thinkingBudget": wire.thinking_budget(effort)}
        return {"thinkingLevel": effort.upper()}

    def _tool(self, described: Json, parameters: Json) -> Json:
        return described | {"parametersJsonSchema": schemas.for_gemini(parameters)}

    def _encode(self, message: Message, native: Any) -> Raw:
        if isinstance(message, ToolResult):
            result = {"output" if message.status == "done" else "error": message.text}
            named = {"id": wire.safe_id(message.call_id), "name": wire.tool_name(message.name)}
            return raw({"functionResponse": {**named, "response": result}})
        if isinstance(message, UserMessage):
            parts = [_image(image) for image in message.images]
            if message.text or not parts:
                parts.append({"text": message.text or wire.NOTHING})
            return wire.several(parts)
        parts, first_call = [], {"thoughtSignature": UNSIGNED}
        for part, fields in filled(message, native) or plain(message):
            if isinstance(part, ToolCall):
                named = {"id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                call = {**named, "args": wire.arguments(part.arguments)}
                parts.append({"functionCall": call, **first_call, **fields})
                first_call = {}
            else:
                parts.append(present(text=part) | fields)
        return wire.several(parts)


def _image(image: Image) -> Json:
    if inline := wire.inline_image(image.url):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    kind = guess_type(image.url.partition("?")[0])[0] or "image/jpeg"
    return {"fileData": {"mimeType": kind, "fileUri": image.url}}


class _Call(Struct):
    name: str = ""
    args: Json | None = None
    id: str | None = None


class _Part(Struct, rename="camel", gc=False):
    text: str = ""
    thought: bool = False
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None


class _Usage(Struct, rename="camel", gc=False):
    prompt_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0
    cached_content_token_count: int = 0


class _Chunk(Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Json | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _Reader(Reader):
    def __init__(self, model: str) -> None:
        self._model = model
        self._parts: list[_Part] = []
        self._usage = _Usage()
        self._finish: str | None = None

    def read(self, data: bytes) -> str | None:
        chunk = _decode(data)
        if chunk.error:
            raise Rejection(chunk.error)
        if chunk.prompt_feedback and (reason := chunk.prompt_feedback.get("blockReason")):
            raise declined(str(reason))
        self._usage = chunk.usage_metadata or self._usage
        if not chunk.candidates:
            return None
        candidate = chunk.candidates[0]
        self._finish = candidate.finish_reason or self._finish
        parts = (candidate.content and candidate.content.parts) or []
        self._parts += parts
        return "".join([part.text for part in parts if not part.thought])

    def reply(self) -> Reply | None:
        if not self._finish:
            return None
        if self._finish.removeprefix("IMAGE_") in _FILTERED:
            raise declined(self._finish)
        if self._finish not in ("STOP", "MAX_TOKENS"):  # such as a call that the model garbled
            raise ModelUnavailableError(f"the reply ended with {self._finish}.", 0)
        outline, calls = Outline(), []
        for is_plain, parts in groupby(self._parts, _is_plain_text):
            if is_plain:
                if length := sum([len(part.text) for part in parts]):
                    outline.add(length, {})
                continue
            for part in parts:
                signed = present(thoughtSignature=part.thought_signature)
                if call := part.function_call:
                    call_id = call.id or f"call_{os.urandom(8).hex()}"
                    calls.append(ToolCall(call_id, call.name, wire.json_text(call.args or {})))
                    outline.add(CALL, signed)
                elif not part.thought:
                    outline.add(len(part.text), signed)
                elif signed:
                    outline.add(None, {"text": part.text, "thought": True, **signed})
        usage = self._usage
        made = usage.candidates_token_count + usage.thoughts_token_count
        return Reply(
            calls=tuple(calls),
            usage=Usage(usage.prompt_token_count, made, usage.cached_content_token_count),
            native=outline.native("gemini", self._model),
            truncated=self._finish == "MAX_TOKENS",
        )


def _is_plain_text(part: _Part) -> bool:
    return not (part.thought or part.thought_signature or part.function_call)
