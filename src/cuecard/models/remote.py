"""What every model behind HTTP shares: its address and key, and the one streaming loop."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from cuecard.core.errors import ConfigError, LayoutRejectedError, ModelError, ModelUnavailableError
from cuecard.core.messages import AssistantMessage, Message
from cuecard.models.base import Model, Reply, Request
from cuecard.models.failures import Rejection
from cuecard.models.profiles import Profile, profile_for
from cuecard.models.sse import EventParser
from cuecard.models.wire import Json, merged

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint, Exchange

MAX_ERROR_BYTES = 2**16
MAX_MESSAGE_CHARACTERS = 1000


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


class RemoteModel(Model):
    """With a `base_url` of its own, a model gets no key from the environment."""

    provider: ClassVar[str]  # the prefix of its name
    api: ClassVar[str]  # the wire format, which providers can share
    default_url: ClassVar[str]
    url_variable: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    needs_key: ClassVar[bool] = True  # at `default_url`

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.model_id = name.removeprefix(f"{self.provider}:")
        if not self.model_id:
            raise ConfigError(f"'{self.provider}' names no model. Write {self.provider}:NAME.")
        self.name = f"{self.provider}:{self.model_id}"
        self.profile = profile or profile_for(self.name)
        self._profile_is_given = profile is not None
        self.context_window = self.profile.context_window
        self._late_system = self.profile.late_system
        self._base_url = base_url
        self._api_key = api_key
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}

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

    def _own_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    async def takes_late_system(self) -> bool:
        return bool(self._late_system)

    async def stream(self, request: Request) -> AsyncGenerator[str | Reply, None]:
        try:
            body, reader = self._begin(request)
            if request.settings.extra:
                body = merged(body, request.settings.extra)
            exchange = await self._send(
                self._endpoint, msgspec.json.encode(body), request.settings.timeout, reader.headers
            )
            try:
                read, feed = reader.read, EventParser().feed
                if not await self._is_stream(exchange):
                    if text := read(await exchange.read_all()):
                        yield text
                    reader.finished = True
                while not reader.finished:
                    piece = await exchange.read()
                    for data in feed(piece or b"\n\n"):  # the last event may lack its blank line
                        if text := read(data):
                            yield text
                    if not piece:
                        break
                await exchange.drain()
            finally:
                exchange.close()
            if not (reply := reader.reply()):
                raise ModelUnavailableError("the reply was cut short.")
        except Rejection as rejection:
            raise self._named(self._judge(rejection, request)) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            garbled = ModelUnavailableError(f"the server's reply makes no sense: {error}.")
            raise self._named(garbled) from None
        except ModelError as error:
            raise self._named(error) from None
        yield reply

    @staticmethod
    async def _send(
        to: "Endpoint", body: bytes | None, timeout: float, headers: Mapping[str, str] | None = None
    ) -> "Exchange":
        import cuecard.models.transport as transport  # aiohttp is most of a cold start

        exchange = transport.Exchange(to, timeout)
        await exchange.send(body, headers)
        return exchange

    @staticmethod
    async def _is_stream(exchange: "Exchange") -> bool:
        """Some gateways answer in one piece, whatever was asked."""
        response = exchange.response
        if response.status != 200:
            said = await exchange.read_all(MAX_ERROR_BYTES)
            raise Rejection(said or response.reason, response.status, response.headers)
        kind = response.headers.get("content-type", "")
        if "html" in kind:
            raise ModelError("the server sent a web page, not a reply. Check the base address.")
        return "json" not in kind

    def _judge(self, rejection: Rejection, request: Request) -> ModelError:
        if rejection.blames_reasoning and not request.scratch.get("forget_reasoning"):
            # As after a change of account. The session must go on, and can without it.
            request.scratch["forget_reasoning"] = True
            return ModelUnavailableError("earlier reasoning was refused, and is now left out.", 0)
        error = rejection.to_error(late=bool(request.late))
        if isinstance(error, LayoutRejectedError):
            self._late_system = False
        return error

    def _named(self, error: ModelError) -> ModelError:
        """Say which model failed. A server's words may quote a key, or hold terminal codes."""
        text, url = str(error), urlsplit(self.base_url)
        given = " ".join([*self._headers.values(), url.password or "", url.query])
        for secret in (self._key, *re.findall(r"[^\s&=]{12,}", given)):
            text = text.replace(secret, "[hidden]") if len(secret) > 7 else text
        if len(text) > MAX_MESSAGE_CHARACTERS:
            text = f"{text[: MAX_MESSAGE_CHARACTERS - 200]} ... {text[-200:]}"
        error.args = (f"{self.name}: {''.join(filter(str.isprintable, text))}",)
        return error

    def _history(self, request: Request) -> list[Raw]:
        """Each message is encoded once in its life, so a long history costs next to nothing."""
        api = self.api
        return [m.__dict__.get(api) or self._first_time(m, request) for m in request.messages]

    def _first_time(self, message: Message, request: Request) -> Raw:
        key, native = self.api, None
        if isinstance(message, AssistantMessage) and message.native:
            native = self._native(message, request)  # its form depends on who is asking
            key += " without" if native is None else " with"
        if (form := message.__dict__.get(key)) is None:
            form = message.__dict__[key] = self._encode(message, native)
        return form

    def _native(self, message: AssistantMessage, request: Request) -> Any:
        """Reasoning goes back only to the model and the agent that did it."""
        native = message.native
        ours = native and native.api == self.api and native.model == self.name
        wanted = message.agent == request.agent and "forget_reasoning" not in request.scratch
        return native.data if native and ours and wanted else None

    @cached_property
    def base_url(self) -> str:
        return (self._base_url or self._url_from_environment()).strip().rstrip("/")

    def _url_from_environment(self) -> str:
        return os.environ.get(self.url_variable, "").strip() or self.default_url

    @property
    def _key(self) -> str:
        if self._api_key is not None or self.base_url != self._url_from_environment().rstrip("/"):
            return (self._api_key or "").strip()
        return next(filter(None, (os.environ.get(v, "").strip() for v in self.key_variables)), "")

    @cached_property
    def _endpoint(self) -> "Endpoint":
        if (
            self.needs_key
            and self.base_url == self.default_url
            and not (self._key or self._headers)
        ):
            raise ConfigError(
                f"{self.name} needs an API key. Set {self.key_variables[0]}, "
                "or use the model 'local', which needs none."
            )
        return self._endpoint_at(self._path())

    def _endpoint_at(self, path: str, without: str = "") -> "Endpoint":
        from cuecard.models.transport import Endpoint

        headers = self._own_headers(self._key) | self._headers
        if not all(text.isascii() and text.isprintable() for text in (*headers, *headers.values())):
            raise ConfigError(
                f"{self.name}: the API key or a header holds a line break or a character that is "
                "not ASCII. Copy it again."
            )
        base, _, query = self.base_url.partition("?")  # Azure's has `?api-version=`
        url = base.rstrip("/").removesuffix(without) + path
        if query:
            url += ("&" if "?" in path else "?") + query
        try:
            if urlsplit(url).scheme in ("http", "https") and not urlsplit(url).username:
                return Endpoint(url, headers)
        except ValueError:
            pass
        raise ConfigError(
            f"{self.name}: {'base_url' if self._base_url else self.url_variable} must be an "
            f"address like {self.default_url}, with no user name or password."
        )
