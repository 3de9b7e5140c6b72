"""What the adapters share: the one streaming loop, and the choices that a profile decides."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, LayoutRejectedError, ModelError, ModelUnavailableError
from cuecard.core.messages import AssistantMessage, Message, ToolSpec
from cuecard.models.address import AddressedModel
from cuecard.models.base import ModelSettings, Reply, Request
from cuecard.models.failures import Rejection
from cuecard.models.profiles import Profile, profile_for
from cuecard.models.schemas import for_tool
from cuecard.models.sse import EventParser
from cuecard.models.wire import Json, merged, raw

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint, Exchange

MAX_ERROR_BYTES = 2**16
MAX_MESSAGE_CHARACTERS = 1000
_UNSET = ModelSettings()
_BRACKET = ord("[")
FORGET, _REFUSAL = "forget reasoning", "layout refusal"  # in a run's scratch

logger = logging.getLogger("cuecard")


class Reader(ABC):
    """Follows one response, event by event."""

    finished = False  # the provider has said all that it will
    headers: Mapping[str, str] | None = None  # what this one request needs besides the usual

    @abstractmethod
    def read(self, data: bytes) -> str | None:
        """Take in one event, or a whole unstreamed response, and return its text."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """What the events came to; `None` if they stopped short."""


class RemoteModel(AddressedModel):
    """A model behind HTTP."""

    provider: ClassVar[str]  # the prefix of its name
    api: ClassVar[str]  # the wire format, which providers can share
    lacks: ClassVar[tuple[str, ...]] = ()  # settings that the API does not have

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        profile: Profile | None = None,
    ) -> None:
        super().__init__(base_url, api_key, headers)
        self.model_id = name.removeprefix(f"{self.provider}:")
        if not self.model_id:
            raise ConfigError(f"'{self.provider}' names no model. Write {self.provider}:NAME.")
        self.name = f"{self.provider}:{self.model_id}"
        self.profile = profile or profile_for(self.name)
        self.context_window = self.profile.context_window
        self._late_system = self.profile.late_system
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    def _path(self) -> str:
        """What follows the base address."""

    @abstractmethod
    def _begin(self, request: Request) -> tuple[Json, Reader]:
        """The body to send, and what will read the response."""

    @abstractmethod
    def _encode(self, message: Message, native: Any) -> Raw:
        """A message's wire form, with the data of its `Native` if that is to be sent back."""

    @abstractmethod
    def _tool(self, described: Json, parameters: Json) -> Json:
        """A tool's wire form. `described` has its name and description."""

    def _enforces(self, schema: Json, tools: Sequence[ToolSpec]) -> bool:
        """Whether the API both holds an answer to this schema and shows it to the model."""
        return True

    def describe_tools(self, tools: Sequence[ToolSpec], schema: Json | None) -> str:
        if not schema or self._enforces(schema, tools):
            return ""
        shape = json.dumps(schema, ensure_ascii=False)
        return f"Give your final answer as JSON alone, with no code fence, to this schema:\n{shape}"

    async def takes_late_system(self) -> bool:
        return bool(self._late_system)

    async def stream(self, request: Request) -> AsyncGenerator[str | Reply, None]:
        try:
            exchange, reader = await self._open(request)
            with closing(exchange):
                read, feed = reader.read, EventParser().feed
                if exchange.is_json:  # some gateways answer in one piece, whatever was asked
                    if text := read(await exchange.read_all()):
                        yield text
                    reader.finished = True
                while not reader.finished:
                    piece = await exchange.read()
                    for data in feed(piece or b"\n\n"):  # the last event may lack its blank line
                        if data[0] == _BRACKET and data.strip() == b"[DONE]":  # gateways too
                            reader.finished = True
                        elif text := read(data):
                            yield text
                    if not piece:
                        break
                await exchange.drain()
            if not (reply := reader.reply()):
                raise ModelUnavailableError("the reply was cut short.")
        except Rejection as rejection:
            raise self._named(self._judged(rejection, request)) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            garbled = ModelUnavailableError(f"the server's reply makes no sense: {error}.")
            raise self._named(garbled) from None
        except ModelError as error:
            raise self._named(error) from None
        yield reply

    @cached_property
    def _endpoint(self) -> "Endpoint":
        return self._endpoint_at(self._path())

    async def _open(self, request: Request) -> tuple["Exchange", Reader]:
        while True:
            profile, settings = self.profile, self._fitted(request.settings)
            body, reader = self._begin(replace(request, settings=settings))
            content = msgspec.json.encode(merged(body, settings.extra) if settings.extra else body)
            exchange = await self._endpoint.send(content, settings.timeout, reader.headers)
            response = exchange.response
            if response.status == 200 and not exchange.is_page:
                return exchange, reader
            with closing(exchange):
                said = await exchange.read_all(MAX_ERROR_BYTES)
            if response.status == 200:
                raise ModelError("the server sent a web page, not a reply. Check the base address.")
            words = said if said and not exchange.is_page else response.reason
            rejection = Rejection(words, response.status, response.headers)
            if not self._gives_way(rejection, request, profile):
                raise rejection

    def _fitted(self, settings: ModelSettings) -> ModelSettings:
        """Settings that this model takes, so that one agent can run on any, or fall back to any."""
        for name in self.lacks if self.profile.sampling else (*self.lacks, "temperature", "top_p"):
            if getattr(settings, name) != (unset := getattr(_UNSET, name)):
                settings = replace(settings, **{name: unset})
                self._warn(f"has no setting '{name}', so it is left out.")
        if (wanted := settings.reasoning) and (
            near := self.profile.nearest_effort(wanted)
        ) != wanted:
            settings = replace(settings, reasoning=near)
            self._warn(f"has no reasoning effort '{wanted}', so it gets '{near}'.")
        return settings

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s %s", self.name, text)

    def _gives_way(self, rejection: Rejection, request: Request, used: Profile) -> bool:
        """Leave out from now on what was refused, if the call can do without it."""
        if rejection.blames_reasoning and FORGET not in request.scratch:
            request.scratch[FORGET] = True  # as after a change of account
            return any(getattr(message, "native", None) for message in request.messages)
        for quirk in rejection.blamed_quirks:
            if not getattr(used, quirk) or (quirk == "allowed_tools" and not request.hidden):
                continue
            logger.info("%s: the server refuses '%s', so it is left out.", self.name, quirk)
            self.profile = replace(self.profile, **{quirk: False})
            if quirk == "breakpoints":  # without marks, a late message would spoil such a cache
                self._late_system = False
            return True
        return False

    def _judged(self, rejection: Rejection, request: Request) -> ModelError:
        """A refused layout is given up, unless the same refusal comes without it."""
        error = rejection.to_error(late=bool(request.late))
        if isinstance(error, LayoutRejectedError):
            self._late_system, request.scratch[_REFUSAL] = False, (self.name, str(error))
        elif request.scratch.pop(_REFUSAL, None) == (self.name, str(error)):
            self._late_system = True
        return error

    def _named(self, error: ModelError) -> ModelError:
        """Say which model failed. A server's words may quote a key, or hold terminal codes."""
        text = self._without_secrets(str(error))
        if len(text) > MAX_MESSAGE_CHARACTERS:
            text = f"{text[: MAX_MESSAGE_CHARACTERS - 200]} ... {text[-200:]}"
        error.args = (f"{self.name}: {''.join(c if c.isprintable() else ' ' for c in text)}",)
        return error

    def _tools(self, request: Request) -> tuple[Sequence[ToolSpec], list[str] | None]:
        """The tools to send and, if some of those are withheld, the names of the others."""
        offered = request.offered if request.hidden else request.tools
        if len(offered) < len(request.tools) and self.profile.allowed_tools:
            return request.tools, [tool.name for tool in offered]
        return offered, None

    def _encode_tools(self, tools: Sequence[ToolSpec]) -> list[Raw]:
        """Each tool is encoded once in its life."""
        for tool in tools:
            if self.api not in tool.__dict__:
                described = {"name": tool.name, "description": tool.description}
                tool.__dict__[self.api] = raw(self._tool(described, for_tool(tool.parameters)))
        return [tool.__dict__[self.api] for tool in tools]

    def _history(self, request: Request) -> list[Raw]:
        api, form, native = self.api, self._form, self._native
        return [m.__dict__.get(api) or form(m, native(m, request)) for m in request.messages]

    def _form(self, message: Message, native: Any) -> Raw:
        """Each message is encoded once in its life, so a long history costs next to nothing."""
        key = self.api
        if isinstance(message, AssistantMessage) and message.native:
            key += " without" if native is None else " with"  # it depends on who is asking
        if (form := message.__dict__.get(key)) is None:
            form = message.__dict__[key] = self._encode(message, native)
        return form

    def _native(self, message: Message, request: Request) -> Any:
        """Reasoning goes back only to the model and the agent that did it."""
        if not isinstance(message, AssistantMessage) or not (native := message.native):
            return None
        ours = native.api == self.api and native.model == self.name
        wanted = message.agent == request.agent and FORGET not in request.scratch
        return native.data if ours and wanted else None
