"""Google's Gemini API, through `streamGenerateContent`."""

from collections.abc import Sequence
from itertools import chain, groupby, repeat
from mimetypes import guess_type
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ModelUnavailableError
from cuecard.core.events import CitationEvent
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
from cuecard.models import media, schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.parts import CALL, PartOrder, parts_of
from cuecard.models.providers import Gemini
from cuecard.models.remote import Reader, RemoteModel
from cuecard.models.wire import Json, present, raw

_FILTERED = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST"),
    *("PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
)


class GeminiModel(RemoteModel):
    """`gemini:NAME`."""

    api = "gemini"
    default_provider = Gemini
    has_system_role = False

    def _stays_in_result(self, file: media.Media) -> bool:
        return self.profile.result_media and file.url.startswith("data:")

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
        if calling := _calling(settings.tool_choice, allowed):
            body["toolConfig"] = {"functionCallingConfig": calling}
        if settings.web_search:
            body.setdefault("tools", []).append({"googleSearch": {}})
        if settings.web_search and tools:
            if self.profile.thinking == "budget":
                raise ConfigError(
                    f"{self.name} cannot both search the web and call tools. Use Gemini 3 or later."
                )
            body.setdefault("toolConfig", {})["includeServerSideToolInvocations"] = True
        if (schema := request.output_schema) and self._enforces(schema, tools):
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = schemas.for_gemini(schema)
        return body, _Reader(self, request)

    def _thinking(self, effort: str) -> Json:
        shown = {"includeThoughts": True} if effort != "none" and self.profile.summaries else {}
        if self.profile.thinking == "budget":
            return {"thinkingBudget": wire.thinking_budget(effort), **shown}
        return {"thinkingLevel": effort.upper(), **shown}

    def _tool(self, described: Json, parameters: Json) -> Json:
        return described | {"parametersJsonSchema": schemas.for_gemini(parameters)}

    def _encode(self, message: Message, native: Any) -> Raw:
        parts = [_file(file) for file in media.media_of(message)]
        if isinstance(message, ToolResult):
            result = {"output" if message.status == "done" else "error": message.text}
            named = {"id": wire.safe_id(message.call_id), "name": wire.tool_name(message.name)}
            return raw({"functionResponse": present(**named, response=result, parts=parts or None)})
        if isinstance(message, UserMessage):
            if message.text or not parts:
                parts.append({"text": message.text or wire.NOTHING})
            return wire.several(parts)
        first_call = {"thoughtSignature": wire.UNSIGNED}
        for part, fields in parts_of(message, native):
            if isinstance(part, ToolCall):
                named = {"id": wire.safe_id(part.id), "name": wire.tool_name(part.name)}
                call = {**named, "args": wire.arguments(part.arguments)}
                parts.append({"functionCall": call, **first_call, **fields})
                first_call = {}
            else:
                parts.append(present(text=part) | fields)
        return wire.several(parts)


def _calling(choice: str | None, allowed: list[str] | None) -> Json | None:
    if choice == "none" or allowed == []:
        return {"mode": "NONE"}
    if choice:
        return present(
            mode="ANY", allowedFunctionNames=allowed if choice == "required" else [choice]
        )
    return {"mode": "VALIDATED", "allowedFunctionNames": allowed} if allowed else None


def _file(file: media.Media) -> Json:
    if inline := media.inline(file):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    kind = "application/pdf"
    if isinstance(file, Image):
        kind = guess_type(file.url.partition("?")[0])[0] or "image/jpeg"
    return {"fileData": {"mimeType": kind, "fileUri": file.url}}


class _Call(Struct):
    name: str = ""
    args: Json | None = None
    id: str | None = None


class _Part(Struct, rename="camel", gc=False):
    text: str = ""
    thought: bool = False
    thought_signature: str | None = None
    function_call: _Call | None = None
    tool_call: Json | None = None  # a search that the provider ran itself,
    tool_response: Json | None = None  # and what came of it


class _Content(Struct, gc=False):
    parts: list[_Part] | None = None


class _Page(Struct):
    uri: str | None = None
    title: str | None = None
    domain: str | None = None  # only from Vertex; the Gemini API gives it as the title


class _Source(Struct):
    web: _Page | None = None


class _Segment(Struct):
    text: str | None = None


class _Support(Struct, rename="camel"):
    segment: _Segment | None = None
    grounding_chunk_indices: list[int] | None = None
    confidence_scores: list[float] | None = None


class _Grounding(Struct, rename="camel"):
    grounding_chunks: list[_Source] | None = None
    grounding_supports: list[_Support] | None = None


class _Candidate(Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    continuation_token: str | None = None
    grounding_metadata: _Grounding | None = None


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
    def __init__(self, model: GeminiModel, request: Request) -> None:
        super().__init__(model, request)
        self._spent = Usage()  # before the reply was paused
        self._token: str | None = None
        self._parts: list[_Part] = []
        self._usage = _Usage()
        self._finish: str | None = None
        self._sources: list[_Source] = []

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
        self._token = candidate.continuation_token or self._token
        self._think("".join([part.text for part in parts if part.thought]))
        if grounding := candidate.grounding_metadata:
            self._ground(grounding)
        return "".join([part.text for part in parts if not part.thought])

    def _ground(self, grounding: _Grounding) -> None:
        """Cite a page for each claim that it supports, or once if it supports none.

        A stream gives each source once, and its indices count through all that it has given.
        """
        known, new = len(self._sources), grounding.grounding_chunks or []
        self._sources += new[known:] if new[:known] == self._sources else new
        claims: list[tuple[int, str, float | None]] = []
        for support in grounding.grounding_supports or ():
            claim = (support.segment and support.segment.text) or ""
            scores = chain(support.confidence_scores or (), repeat(None))
            claims += zip(support.grounding_chunk_indices or (), repeat(claim), scores)
        unclaimed = set(range(known, len(self._sources))) - {index for index, _, _ in claims}
        for index, claim, confidence in [*claims, *[(i, "", None) for i in sorted(unclaimed)]]:
            page = self._sources[index].web if 0 <= index < len(self._sources) else None
            if page and page.uri and (page.uri, claim) not in self._cited:
                self._cited.add((page.uri, claim))
                about = page.uri, page.title or "", "", page.domain or "", claim, confidence
                self.events.append(CitationEvent(self._request.agent, *about))

    def continuation(self, body: Json) -> Json | None:
        if not (self._finish == "CONTINUATION" and (token := self._token)):
            return None
        self._spent, self._usage = self._tokens(), _Usage()
        self._finish, self._token, self.finished = None, None, False
        return body | {"continuationToken": token}

    def _tokens(self) -> Usage:
        usage = self._usage
        made = usage.candidates_token_count + usage.thoughts_token_count
        return self._spent + Usage(usage.prompt_token_count, made, usage.cached_content_token_count)

    def reply(self) -> Reply | None:
        if not self._finish:
            return None
        if self._finish.removeprefix("IMAGE_") in _FILTERED:
            raise declined(self._finish)
        if self._finish not in ("STOP", "MAX_TOKENS", "CONTINUATION"):  # such as a garbled call
            raise ModelUnavailableError(f"the reply ended with {self._finish}.", 0)
        order, calls = PartOrder(), []
        for is_plain, parts in groupby(self._parts, _is_plain_text):
            if is_plain:
                if length := sum([len(part.text) for part in parts]):
                    order.add(length, {})
                continue
            for part in parts:
                signed = present(thoughtSignature=part.thought_signature)
                if call := part.function_call:
                    call_id = call.id or wire.new_id()
                    calls.append(ToolCall(call_id, call.name, wire.json_text(call.args or {})))
                    order.add(CALL, signed)
                elif searched := present(toolCall=part.tool_call, toolResponse=part.tool_response):
                    order.add(None, searched | signed)
                elif not part.thought:
                    order.add(len(part.text), signed)
                elif signed:
                    order.add(None, {"text": part.text, "thought": True, **signed})
        return Reply(
            calls=tuple(calls),
            usage=self._tokens(),
            native=order.native("gemini", self._model),
            truncated=self._finish != "STOP",
        )


def _is_plain_text(part: _Part) -> bool:
    is_tool = part.function_call or part.tool_call or part.tool_response
    return not (part.thought or part.thought_signature or is_tool)
