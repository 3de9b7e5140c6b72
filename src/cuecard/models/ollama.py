"""Ollama's own chat API, where it can be told not to drop what does not fit its context.

Through Chat Completions it leaves out the oldest messages and says nothing.
"""

import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import (
    ContextOverflowError,
    CuecardError,
    ModelError,
    ModelUnavailableError,
)
from cuecard.core.messages import Native, ToolCall, Usage
from cuecard.models import wire
from cuecard.models.base import Reply, Request
from cuecard.models.chat import PROBE_SECONDS, ChatModel
from cuecard.models.failures import Rejection
from cuecard.models.profiles import NO_REASONING
from cuecard.models.providers import Ollama
from cuecard.models.remote import Reader
from cuecard.models.wire import Json, present

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint, Exchange

LOAD_SECONDS = 300.0
SMALLEST_CONTEXT = 4096  # Ollama's default, for a version that does not tell
CAN_REFUSE = (0, 12, 6)  # the first version that heeds `truncate`
BYTES_PER_TOKEN = 3  # for older ones; English has about 4
_OPTIONS = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")


class OllamaModel(ChatModel):
    """`ollama:NAME`. Behind a gateway that passes on only `/v1`, it speaks Chat Completions."""

    default_provider = Ollama
    _version: tuple[int, ...] | None = None  # (): its own API is out of reach
    _is_known = False

    async def prepare(self) -> None:
        with suppress(CuecardError):  # the call says what is wrong, and is tried again
            await self._learn()

    async def _open(self, request: Request) -> tuple["Exchange", Json, Reader]:
        await self._learn()
        if not self._version:
            self._warn("is not reached through Ollama's own API, so it may drop old messages.")
        elif self._version < CAN_REFUSE:
            self._warn("is on an Ollama that can drop old messages unasked. Update it.")
        return await super()._open(request)

    async def _learn(self) -> None:
        """The size of the context is known only once the model is loaded."""
        if self._version is None:
            said = (await self._ask("/api/version", None, PROBE_SECONDS)).get("version")
            version = tuple(map(int, re.findall(r"\d{1,9}", str(said))[:3]))
            self._version = CAN_REFUSE if version == (0, 0, 0) else version  # built from source
        named = {"model": self.model_id}
        if self._is_known or not self._version:
            return
        if not (shown := await self._ask("/api/show", named, LOAD_SECONDS)):
            return  # it is not pulled yet
        if isinstance(abilities := shown.get("capabilities"), list):
            efforts = self.profile.efforts if "thinking" in abilities else NO_REASONING
            self.profile = replace(self.profile, images="vision" in abilities, efforts=efforts)
        if not shown.get("remote_host"):
            await self._ask("/api/generate", named | {"options": self._context}, LOAD_SECONDS)
            loaded = await self._ask("/api/ps", None, PROBE_SECONDS)
            self.context_window = self._loaded_size(loaded) or self.context_window
        if self._version < CAN_REFUSE:
            self.context_window = self.context_window or SMALLEST_CONTEXT
        self._is_known = True

    def _loaded_size(self, loaded: Json) -> int | None:
        names = (self.model_id.lower(), f"{self.model_id.lower()}:latest")
        with suppress(LookupError, TypeError, ValueError):
            (ours,) = [model for model in loaded["models"] if str(model["name"]).lower() in names]
            return int(ours["context_length"])
        return None

    @property
    def _context(self) -> Json:
        """A version that cannot refuse is given the size that its requests are held to."""
        is_old = self._version is not None and self._version < CAN_REFUSE
        return present(num_ctx=self.context_window if is_old else self.profile.context_window)

    @cached_property
    def _endpoint(self) -> "Endpoint":
        return self._endpoint_at("/api/chat", "/v1") if self._version else super()._endpoint

    def _named(self, error: ModelError) -> ModelError:
        if type(error) is ModelUnavailableError and not self._version:  # it may have been starting
            self._version = None
            vars(self).pop("_endpoint", None)
        elif isinstance(error, ContextOverflowError) and self.context_window:
            error.args = (
                f"{error} Ollama gives it {self.context_window:,} tokens. For more, give the "
                "model's profile a context_window, or start Ollama with OLLAMA_CONTEXT_LENGTH set.",
            )
        elif "not found" in str(error):
            error.args = (f"{error} To download it, run: ollama pull {self.model_id}",)
        return super()._named(error)

    def _begin(self, request: Request) -> tuple[Json, Reader]:
        if request.settings.tool_choice == "none":  # it has no such field
            request = replace(request, tools=())
        body, reader = super()._begin(request)
        return body, _Reader(self, request) if self._version else reader

    def _content(self, body: Json) -> bytes:
        """A Chat Completions body in Ollama's terms. Its own fields, from `extra`, pass through."""
        if not self._version:
            return super()._content(body)
        body = msgspec.json.decode(super()._content(body))
        names: dict[str, str] = {}
        body["messages"] = [_message(message, names) for message in body["messages"]]
        options = {name: body.pop(name) for name in _OPTIONS if name in body}
        options |= present(num_predict=body.pop("max_tokens", None), **self._context)
        body["options"] = options | body.get("options", {})
        if effort := body.pop("reasoning_effort", None):
            has_levels = bool(self.profile.efforts)
            body.setdefault("think", effort if has_levels else effort != "none")
        if answer := body.pop("response_format", None):
            body.setdefault("format", answer.get("json_schema", {}).get("schema", "json"))
        body.pop("stream_options", None)
        if self._version < CAN_REFUSE:
            texts = [message | {"images": None} for message in body["messages"]]
            size = len(msgspec.json.encode([texts, body.get("tools")])) // BYTES_PER_TOKEN
            if size > (body["options"].get("num_ctx") or self.context_window or SMALLEST_CONTEXT):
                raise ContextOverflowError(f"a request of about {size:,} tokens does not fit.")
        return msgspec.json.encode({"truncate": False, "shift": False, **body})


def _message(message: Json, names: dict[str, str]) -> Json:
    """`names` gathers the tool of each call, since Ollama's templates name it in the result."""
    if isinstance(parts := message["content"], list):
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        message["images"] = [url.partition(",")[2] for url in urls]
        message["content"] = "".join([part.get("text", "") for part in parts])
    for call in message.get("tool_calls", ()):
        names[call["id"]] = call["function"]["name"]
        call["function"]["arguments"] = wire.arguments(call["function"]["arguments"])
    thinking = message.pop("reasoning", None)
    return message | present(
        thinking=thinking, tool_name=names.get(message.get("tool_call_id", ""))
    )


class _Function(Struct):
    name: str = ""
    arguments: Json | None = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct, frozen=True, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Chunk(Struct, gc=False):
    message: _Message = _Message()
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _Reader(Reader):
    def __init__(self, model: OllamaModel, request: Request) -> None:
        super().__init__(model, request)
        self._calls: list[ToolCall] = []
        self._thoughts: list[str] = []
        self._last = _Chunk()

    def read(self, data: bytes) -> str | None:
        self._last = chunk = _decode(data)
        if chunk.error:
            raise Rejection(chunk.error)
        self.finished = chunk.done
        for call in chunk.message.tool_calls or ():
            written = wire.json_text(call.function.arguments or {})
            self._calls.append(ToolCall(call.id or wire.new_id(), call.function.name, written))
        self._thoughts.append(chunk.message.thinking)
        self._think(chunk.message.thinking)
        return chunk.message.content

    def reply(self) -> Reply | None:
        if not (last := self._last).done:
            return None
        thought = "".join(self._thoughts)
        return Reply(
            calls=tuple(self._calls),
            usage=Usage(last.prompt_eval_count, last.eval_count),
            native=Native("chat", self._model, {"reasoning": thought}) if thought else None,
            truncated=last.done_reason == "length",
        )
