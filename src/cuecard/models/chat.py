"""Requests to Chat Completions: OpenAI, vLLM, llama.cpp, Ollama, OpenRouter and gateways."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cuecard.core.errors import CuecardError, ModelError, ModelUnavailableError
from cuecard.core.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from cuecard.models import schemas, wire
from cuecard.models.base import Request
from cuecard.models.chat_reader import ChatReader
from cuecard.models.openai import OpenAIModel
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, present, raw

PROBE_SECONDS = 5.0
_PROBE = [
    {"role": role, "content": f"cuecard-probe-{number}"}
    for number, role in enumerate(["system", "user", "assistant", "user", "system"])
]
_OPENING, _SILENCE = UserMessage(wire.OPENING), AssistantMessage()


class ChatModel(OpenAIModel):
    """`openai-chat:NAME`, and any server that speaks the same API."""

    provider = "openai-chat"
    api = "chat"
    _text_type = "text"
    _may_be_llama_cpp = True

    async def prepare(self) -> None:
        """llama.cpp tells the size of its context, which only its own settings decide."""
        if self.context_window is None and (props := await self._ask_engine("/props", None)):
            with suppress(LookupError, TypeError, ValueError):
                self.context_window = int(props["default_generation_settings"]["n_ctx"]) or None

    async def takes_late_system(self) -> bool:
        if self._late_system is None:
            probe = {"model": self.model_id, "messages": _PROBE}
            if text := str((await self._ask_engine("/apply-template", probe)).get("prompt", "")):
                first, *_, user, late = (text.find(message["content"]) for message in _PROBE)
                self._late_system = 0 <= first < user < late
        return bool(self._late_system)

    @cached_property
    def _asked(self) -> set[str]:
        return set()

    async def _ask_engine(self, path: str, body: Json | None) -> Json:
        """What llama.cpp answers at one of its own paths; nothing from another server, or twice."""
        if path in self._asked or not self._may_be_llama_cpp or self.base_url == self.default_url:
            return {}
        answer: Json = {}
        with suppress(CuecardError, ValueError, RecursionError):
            content = None if body is None else msgspec.json.encode(body)
            exchange = await self._endpoint_at(path, "/v1").send(content, PROBE_SECONDS)
            with closing(exchange):
                if exchange.response.status == 200:
                    answer = msgspec.json.decode(await exchange.read_all(2**20), type=Json)
        self._asked.add(path)
        return answer

    def _named(self, error: ModelError) -> ModelError:
        if type(error) is ModelUnavailableError:  # it may have been starting when it was asked
            self._asked.clear()
        return super()._named(error)

    def _path(self) -> str:
        return "/chat/completions"

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        profile, settings = self.profile, request.settings
        body: Json = {
            "model": self.model_id,
            "messages": self._messages(request),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        effort = settings.reasoning
        tools, allowed = self._tools(request)
        if tools:
            body["tools"] = self._encode_tools(tools)
            effort = effort or ("none" if profile.tools_stop_reasoning else None)
        if allowed is not None:
            named = [{"type": "function", "function": {"name": name}} for name in allowed]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": named}}
            body["tool_choice"] = choice if allowed else "none"
        # A server that holds every token to a schema leaves the model no way to call a tool.
        if request.output_schema and (profile.schema_with_tools or not tools):
            answer = schemas.for_openai(request.output_schema, profile.strict_schema)
            body["response_format"] = {"type": "json_schema", "json_schema": answer}
        body |= present(
            temperature=settings.temperature,
            top_p=settings.top_p,
            seed=settings.seed,
            stop=settings.stop or None,
            reasoning_effort=effort,
            **{profile.max_tokens_field: settings.max_tokens},
            **self._cache_fields(request),
        )
        return body, ChatReader(self.name)

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        return self.profile.strict_schema and (self.profile.schema_with_tools or not tools)

    def _messages(self, request: Request) -> list[Raw]:
        if self.profile.alternating:
            request = replace(request, messages=_alternating(request))
        return super()._messages(request)

    def _tool(self, described: Json, parameters: Json) -> Json:
        return {"type": "function", "function": described | {"parameters": parameters}}

    def _given(self, message: Message) -> Json:
        if isinstance(message, ToolResult):
            text = message.text or wire.NOTHING
            return {"role": "tool", "tool_call_id": wire.safe_id(message.call_id), "content": text}
        images = message.images if isinstance(message, UserMessage) else ()
        parts: list[Json] = [{"type": "image_url", "image_url": {"url": i.url}} for i in images]
        if parts and message.text:
            parts.append({"type": "text", "text": message.text})
        return {"role": "user", "content": parts or message.text or wire.NOTHING}

    def _encode(self, message: Message, native: Any) -> Raw:
        if not isinstance(message, AssistantMessage):
            return raw(self._given(message))
        calls = [_call(call) for call in message.calls] or None
        text = message.text if calls else message.text or wire.NOTHING
        return raw(present(role="assistant", content=text, tool_calls=calls) | (native or {}))


class OllamaModel(ChatModel):
    """`ollama:NAME`."""

    provider = "ollama"
    default_url = "http://127.0.0.1:11434/v1"
    url_variable = "OLLAMA_HOST"
    key_variables = ("OLLAMA_API_KEY",)
    needs_key = False
    _may_be_llama_cpp = False

    def _url_from_environment(self) -> str:
        """Ollama lets its variable leave out the scheme, the port and the path."""
        url = super()._url_from_environment().rstrip("/").removesuffix("/v1")
        if "://" not in url:
            url = f"http://{url}" if ":" in url.rpartition("]")[2] else f"http://{url}:11434"
        return url.replace("//0.0.0.0", "//127.0.0.1").replace("//:", "//127.0.0.1:") + "/v1"


class OpenRouterModel(ChatModel):
    """`openrouter:MAKER/NAME`."""

    provider = "openrouter"
    default_url = "https://openrouter.ai/api/v1"
    url_variable = "OPENROUTER_BASE_URL"
    key_variables = ("OPENROUTER_API_KEY",)
    _may_be_llama_cpp = False

    def _mark(self) -> Json:
        claude = self.model_id.startswith("anthropic/")
        return {"cache_control": {"type": "ephemeral"}} if claude else super()._mark()


def _call(call: ToolCall) -> Json:
    function = {"name": wire.tool_name(call.name), "arguments": wire.arguments_text(call.arguments)}
    return {"id": wire.safe_id(call.id), "type": "function", "function": function}


def _alternating(request: Request) -> list[Message]:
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
            joined = replace(joined, images=last.images + joined.images)
        result.append(joined)
    return [_OPENING, *result] if result and isinstance(result[0], AssistantMessage) else result
