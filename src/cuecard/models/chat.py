"""Chat Completions, in the many dialects that servers speak."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cuecard.core.errors import CuecardError, ModelError, ModelUnavailableError
from cuecard.core.messages import (
    AssistantMessage,
    Image,
    Message,
    Native,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.core.prompts import SEPARATOR
from cuecard.models import media, schemas, wire
from cuecard.models.base import Reply, Request
from cuecard.models.failures import Rejection, declined
from cuecard.models.openai import OpenAIModel
from cuecard.models.providers import OpenAIChat, OpenRouter, Provider
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, present, raw

if TYPE_CHECKING:
    from cuecard.models.transport import Exchange

PROBE_SECONDS = 5.0
_PROBE = [
    {"role": role, "content": f"cuecard-probe-{number}"}
    for number, role in enumerate(["system", "user", "assistant", "user", "system"])
]
_OPENING, _SILENCE = UserMessage(wire.OPENING), AssistantMessage()
_UNSIGNED = {"google": {"thought_signature": wire.UNSIGNED}}
_REASONING_FIELDS = ("reasoning", "reasoning_content")


class ChatModel(OpenAIModel):
    """`openai-chat:NAME`, and any server that speaks the same API."""

    api = "chat"
    default_provider: ClassVar[type[Provider]] = OpenAIChat
    _text_type = "text"
    _props: Json = {}  # noqa: RUF012  # what llama.cpp says of itself

    async def prepare(self) -> None:
        """llama.cpp tells what only its own settings decide."""
        if self.context_window is None and (props := await self._ask_engine("/props", None)):
            with suppress(LookupError, TypeError, ValueError):
                self.context_window = int(props["default_generation_settings"]["n_ctx"]) or None
                self._props = props
                sees = bool(props["modalities"]["vision"]) and self.profile.images
                self.profile = replace(self.profile, images=sees, pdfs=False)

    async def _open(self, request: Request) -> tuple["Exchange", Json, Reader]:
        """A chat template can drop a late message or the tools, and llama.cpp does not say so."""
        if request.late and self._late_system is None:
            probe = {"model": self.model_id, "messages": _PROBE}
            if text := str((await self._ask_engine("/apply-template", probe)).get("prompt", "")):
                first, *_, user, late = (text.find(message["content"]) for message in _PROBE)
                self._late_system = None if 0 <= first < user < late else False
        abilities = self._props.get("chat_template_caps")
        if request.tools and isinstance(abilities, dict) and not abilities.get("supports_tools"):
            self._warn("has a chat template without tools, so it may never see them.")
        return await super()._open(request)

    @cached_property
    def _asked(self) -> set[str]:
        return set()

    async def _ask_engine(self, path: str, body: Json | None) -> Json:
        """What llama.cpp answers at one of its own paths; nothing from another server, or twice."""
        provider, answer = self.provider, {}
        may_be_it = isinstance(provider, OpenAIChat) and provider.base_url != provider.default_url
        if may_be_it and path not in self._asked:
            with suppress(CuecardError):
                answer = await self._ask(path, body, PROBE_SECONDS)
            self._asked.add(path)
        return answer

    async def _ask(self, path: str, body: Json | None, timeout: float) -> Json:
        """The object at a path beside `/v1`; an empty one if the server has none there."""
        content = None if body is None else msgspec.json.encode(body)
        exchange = await self._endpoint_at(path, "/v1").send(content, timeout)
        with closing(exchange), suppress(ValueError, RecursionError):
            if exchange.response.status == 200:
                return msgspec.json.decode(await exchange.read_all(2**22), type=Json)
        return {}

    def _named(self, error: ModelError) -> ModelError:
        if type(error) is ModelUnavailableError:  # it may have been starting when it was asked
            self._asked.clear()
        return super()._named(error)

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        profile, settings = self.profile, request.settings
        body = present(
            model=self.model_id,
            messages=self._messages(request),
            stream=True,
            stream_options={"include_usage": True} if profile.stream_usage else None,
            temperature=settings.temperature,
            top_p=settings.top_p,
            seed=settings.seed,
            stop=settings.stop or None,
            reasoning_effort=settings.reasoning,
            web_search_options={} if settings.web_search else None,
            **{profile.max_tokens_field: settings.max_tokens},
            **self._cache_fields(request),
            **self._tool_fields(request),
        )
        if "tools" in body and profile.tools_stop_reasoning:
            if settings.reasoning not in (None, "none"):
                self._warn(f"takes tools only with reasoning off. Use openai:{self.model_id}.")
            body["reasoning_effort"] = "none"
        # A server that holds every token to a schema leaves the model no way to call a tool.
        if request.output_schema and (profile.schema_with_tools or "tools" not in body):
            answer = schemas.for_openai(request.output_schema, profile.strict_schema)
            shaped = {"type": "json_schema", "json_schema": answer}
            body["response_format"] = shaped if profile.json_schema else {"type": "json_object"}
        return body, _Reader(self, request)

    def _tool_fields(self, request: Request) -> Json:
        tools, allowed = self._tools(request)
        choice: Any = request.settings.tool_choice
        if choice not in (None, "none", "required"):
            if self._props:  # llama.cpp takes no name, and would go on as if nothing was asked
                tools, choice = [tool for tool in tools if tool.name == choice], "required"
            else:
                choice = {"type": "function", "function": {"name": choice}}
        elif allowed is not None and choice != "none":
            named = [{"type": "function", "function": {"name": name}} for name in allowed]
            among = {"mode": choice or "auto", "tools": named}
            choice = {"type": "allowed_tools", "allowed_tools": among} if allowed else "none"
        return {"tools": self._encode_tools(tools), "tool_choice": choice} if tools else {}

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        profile = self.profile
        held = profile.json_schema and (profile.schema_with_tools or not tools)
        return profile.strict_schema and held

    def _fetches(self, file: media.Media) -> bool:
        is_known_there = isinstance(file, Image) or isinstance(self.provider, OpenRouter)
        return is_known_there and self.profile.media_urls

    def _stays_in_result(self, file: media.Media) -> bool:
        return False

    def _mark(self) -> Json:
        claude = "claude" in self.model_id
        return {"cache_control": {"type": "ephemeral"}} if claude else super()._mark()

    def _messages(self, request: Request) -> list[Raw]:
        if self.profile.alternating:
            request = _alternating(block_in_question(request))
        return super()._messages(request)

    def _tool(self, described: Json, parameters: Json) -> Json:
        return {"type": "function", "function": described | {"parameters": parameters}}

    def _given(self, message: Message) -> Json:
        text = message.text or wire.NOTHING
        if isinstance(message, ToolResult):
            return {"role": "tool", "tool_call_id": self._id(message.call_id), "content": text}
        parts = [_file(file) for file in media.media_of(message)]
        if parts and message.text:
            parts.append(self._text(text))
        return {"role": "user", "content": parts or text}

    @cached_property
    def _dialect(self) -> str:
        profile = self.profile
        return f"chat {profile.short_ids} {profile.signed_calls} {profile.reasoning_field}"

    def _encode(self, message: Message, native: Any) -> Raw:
        if not isinstance(message, AssistantMessage):
            return raw(self._given(message))
        kept: Json = dict(native or {})
        calls = [self._call(call) for call in message.calls]
        if calls and self.profile.signed_calls:
            calls[0]["extra_content"] = _UNSIGNED
        for call, extra in zip(calls, kept.pop("extra_content", ()), strict=False):
            call |= present(extra_content=extra)
        if (field := self.profile.reasoning_field) is not None:
            thought = "".join([kept.pop(name, "") for name in _REASONING_FIELDS])
            # DeepSeek wants its field with every call, even if there was no reasoning.
            if field and (thought or (calls and field == "reasoning_content")):
                kept[field] = thought
        text = message.text if calls else message.text or wire.NOTHING
        return raw(present(role="assistant", content=text, tool_calls=calls or None) | kept)

    def _call(self, call: ToolCall) -> Json:
        written = wire.arguments_text(call.arguments)
        function = {"name": wire.tool_name(call.name), "arguments": written}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        if self.profile.short_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return sha256(given.encode(errors="replace")).hexdigest()[:9]
        return wire.safe_id(given)


class OpenRouterModel(ChatModel):
    """`openrouter:MAKER/NAME`."""

    default_provider = OpenRouter


def _file(file: media.Media) -> Json:
    if isinstance(file, Image):
        return {"type": "image_url", "image_url": {"url": file.url}}
    return {"type": "file", "file": {"filename": media.file_name(file), "file_data": file.url}}


def block_in_question(request: Request) -> Request:
    """The user cannot speak right after a tool, so a tagged block joins their latest message."""
    if not request.block or request.messages[-1].text != request.block:
        return request
    messages = list(request.messages[:-1])
    for at, message in reversed(list(enumerate(messages))):
        if isinstance(message, UserMessage):
            messages[at] = replace(message, text=message.text + SEPARATOR + request.block)
            return replace(request, messages=messages, block="")
    return request


def _alternating(request: Request) -> Request:
    """Many chat templates raise an error unless the user starts and the two take turns."""
    result: list[Message] = []
    for message in wire.in_call_order(request.messages):
        if type(message) is UserMessage and result and type(result[-1]) is ToolResult:
            result.append(_SILENCE)  # the turn was stopped before the model could speak
        if not result or type(message) is not type(result[-1]) or isinstance(message, ToolResult):
            result.append(message)
            continue
        last = result.pop()
        joined = replace(message, text="\n\n".join(filter(None, [last.text, message.text])))
        if isinstance(last, UserMessage) and isinstance(joined, UserMessage):
            files = {"images": last.images + joined.images, "pdfs": last.pdfs + joined.pdfs}
            joined = replace(joined, **files)
        result.append(joined)
    if result and isinstance(result[0], AssistantMessage):
        result.insert(0, _OPENING)
    return replace(request, messages=result)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | list[Any] | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Annotation(Struct, gc=False):
    url_citation: Json | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    annotations: list[_Annotation] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    message: _Delta | None = None
    error: Any = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: "_Chunk | None" = None
    error: Any = None
    message: Any = None  # of an error that has no wrapper, as vLLM's


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode  # a count may come as 12.0


class _OpenCall(Struct):
    id: str
    name: str = ""
    pieces: list[str] = []
    extra_content: Json | None = None

    @property
    def arguments(self) -> str:
        """Some servers send all that they have so far each time, or `{}` to hold the place."""
        joined = "".join(self.pieces)
        if len(self.pieces) < 2 or wire.is_object(joined):
            return joined
        *before, last = self.pieces
        if last in ("{}", earlier := "".join(before)) and wire.is_object(earlier):
            return earlier
        return last if wire.is_object(last) and all(map(last.startswith, before)) else joined

    @property
    def is_whole(self) -> bool:
        return wire.is_object(self.arguments)


class _Reader(Reader):
    def __init__(self, model: ChatModel, request: Request) -> None:
        super().__init__(model, request)
        self._calls: list[_OpenCall] = []
        self._by_index: dict[int | None, _OpenCall] = {}
        self._pieces: dict[str, list[str]] = {}  # of the refusal and the reasoning
        self._details: list[Json] = []
        self._usage = _Usage()
        self._finish = ""
        self._has_begun = self._has_deltas = False
        self._ends_with_usage = False

    def read(self, data: bytes) -> str | None:
        chunk = _decode(data)
        if chunk.error or (chunk.message and not chunk.choices):
            raise Rejection(chunk.error or data)
        if chunk.usage or chunk.x_groq:
            self._usage = chunk.usage or (chunk.x_groq and chunk.x_groq.usage) or self._usage
        if not chunk.choices:
            self._ends_with_usage = self._has_begun and chunk.usage is not None
            return None
        choice, self._has_begun, self._ends_with_usage = chunk.choices[0], True, False
        if choice.finish_reason:
            self._finish = choice.finish_reason.lower()
            if self._finish in ("error", "abort", "insufficient_system_resource", "network_error"):
                raise Rejection(choice.error or f"the reply ended with '{self._finish}'")
        if (delta := choice.delta) and (delta.content or delta.tool_calls):
            self._has_deltas = True
        elif choice.message and not self._has_deltas:  # after deltas, it only repeats them
            delta = choice.message
        if not delta:
            return None
        for call in delta.tool_calls or ():
            self._add_call(call)
        if delta.refusal or delta.reasoning or delta.reasoning_content or delta.reasoning_details:
            self._add_unshown(delta)
        if delta.annotations:
            for page in filter(None, [note.url_citation for note in delta.annotations]):
                self._cite(page.get("url"), page.get("title"), page.get("content"))
        content = delta.content
        return self._text_of(content) if isinstance(content, list) else content

    def _text_of(self, content: list[_Part]) -> str:
        for part in content:  # Mistral's reasoning
            thought = part.thinking
            self._think(self._text_of(thought) if isinstance(thought, list) else thought)
        return "".join([part.text or "" for part in content])

    def _add_call(self, piece: _Call) -> None:
        """Servers leave out ids and indexes, give all calls the same, and repeat themselves."""
        function, given = piece.function or _Function(), str(piece.id or "")
        name, more = function.name or "", function.arguments or ""
        more = more if isinstance(more, str) else wire.json_text(more)
        call = self._by_index.get(piece.index)
        if given and call and given != call.id:
            call = next((each for each in self._calls if each.id == given and not name), call)
        elif not (call or given or name) and self._calls and not self._calls[-1].is_whole:
            call = self._calls[-1]
        if call is None or (name and call.name and self._is_another(call, given, name, more)):
            call = _OpenCall(given)
            self._calls.append(call)
        self._by_index[piece.index] = call
        call.id = call.id or given
        call.name += "" if name == call.name else name
        call.extra_content = piece.extra_content or call.extra_content
        if more:
            if call.pieces == ["{}"]:  # it only held the place
                call.pieces.clear()
            call.pieces.append(more)

    def _is_another(self, call: _OpenCall, given: str, name: str, more: str) -> bool:
        """Whether a piece with a name begins a new call, although it stands where `call` did."""
        if given and (given, name) == (call.id, call.name):
            differs = wire.is_object(more) and len({more, call.arguments, "{}"}) == 3
            return differs and call.is_whole
        if call.is_whole:
            return True
        if name != call.name:  # a name may itself come in pieces
            goes_on = any(tool.name.startswith(call.name + name) for tool in self._request.tools)
            return bool(given and call.id) or not goes_on
        return bool(given and call.id) and (not call.pieces or more.lstrip()[:1] in ("", "{"))

    def _add_unshown(self, delta: _Delta) -> None:
        for field in ("refusal", *_REASONING_FIELDS):
            if piece := getattr(delta, field):
                self._pieces.setdefault(field, []).append(piece)
        details = delta.reasoning_details or ()
        self._details += details
        shown = "".join([str(part.get("text") or part.get("summary") or "") for part in details])
        self._think(delta.reasoning or delta.reasoning_content or shown)

    def reply(self) -> Reply | None:
        if not (self._finish or (self.finished and self._has_begun) or self._ends_with_usage):
            return None
        data: Json = {field: "".join(pieces) for field, pieces in self._pieces.items()}
        if "refusal" in data or self._finish.startswith(("content_filter", "sensitive", "safety")):
            raise declined(data.get("refusal", self._finish))
        if self._details:
            data = {"reasoning_details": _joined(self._details)}
        self._calls = [call for call in self._calls if call.name or call.pieces]
        if any(extras := [call.extra_content for call in self._calls]):
            data["extra_content"] = extras
        calls = [
            ToolCall(call.id or wire.new_id(), call.name, call.arguments or "{}")
            for call in self._calls
        ]
        return Reply(
            calls=tuple(calls),
            usage=self._tokens(),
            native=Native("chat", self._model, data) if data else None,
            truncated=self._is_cut_off(),
        )

    def _tokens(self) -> Usage:
        usage = self._usage
        sent, cache = usage.prompt_tokens or 0, usage.prompt_tokens_details or _Details()
        # Gemini and xAI count reasoning only in the total.
        made = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - sent)
        read = cache.cached_tokens or usage.prompt_cache_hit_tokens or 0
        return self._usage_of(sent, made, read, cache.cache_write_tokens or 0)

    def _is_cut_off(self) -> bool:
        """With a call under way, some servers give "tool_calls" as the reason, or none."""
        if re.search("length|max_tokens|context", self._finish):
            return True
        if self._finish == "stop" and not self._calls:
            return False
        last = self._calls[-1] if self._calls and not self._finish else None
        is_partial = last is not None and bool(last.pieces) and not last.is_whole
        return is_partial or self._reached_limit(self._usage.completion_tokens or 0)


def _joined(details: list[Json]) -> list[Json]:
    """OpenRouter streams each block of reasoning in pieces, and wants it back whole."""
    blocks = []
    for (kind, _), group in groupby(details, lambda piece: (piece.get("type"), piece.get("index"))):
        pieces = list(group)
        if kind not in ("reasoning.text", "reasoning.summary"):
            blocks += pieces
            continue
        field = kind.removeprefix("reasoning.")
        block = {k: v for piece in pieces for k, v in piece.items() if v not in (None, "")}
        blocks.append(block | {field: "".join([str(piece.get(field) or "") for piece in pieces])})
    return blocks
