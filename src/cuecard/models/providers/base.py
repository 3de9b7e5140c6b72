"""`Provider`: where a model is served, and which credentials go there."""

import asyncio
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import quote, urlsplit

from cuecard.core.errors import ConfigError
from cuecard.models.sse import EventParser
from cuecard.models.wire import Json

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint

ApiKey = str | Callable[[], str | Awaitable[str]]
SHORTEST_SECRET = 8  # shorter keys are stand-ins, such as "none", and would hide ordinary words


class Provider:
    """A host of models. It knows nothing of messages, which are the business of an API's format.

        class Together(Provider):
            prefix = "together"
            default_url = "https://api.together.xyz/v1"
            key_variables = ("TOGETHER_API_KEY",)

        model = ChatModel("Qwen/Qwen3-32B", provider=Together())

    The environment is read at the first call. Its key goes only to the address that it names.
    `api_key` may be a function, which is called for each request.
    """

    prefix: ClassVar[str]  # of its models' names
    api: ClassVar[str] = "chat"  # the format that it is spoken to in
    default_url: ClassVar[str] = ""
    url_variable: ClassVar[str] = ""
    key_variables: ClassVar[tuple[str, ...]] = ()
    needs_key: ClassVar[bool] = True  # at `default_url`

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._base_url = base_url
        self._api_key = api_key
        self._last_sent: Mapping[str, str] = {}

    @classmethod
    def api_for(cls, model_id: str) -> str:
        return cls.api

    @cached_property
    def base_url(self) -> str:
        return (self._base_url or self._url_from_environment()).strip().rstrip("/")

    async def prepare(self) -> None:
        """Find out what `base_url` and `path` need. Awaited before each request."""

    def path(self, api: str, model_id: str) -> str:
        """What follows the base address."""
        if api == "gemini":
            version = "" if "/v1" in self.base_url else "/v1beta"
            model = quote(model_id.removeprefix("models/"))
            return f"{version}/models/{model}:streamGenerateContent?alt=sse"
        if api == "anthropic":
            return "/messages" if self.base_url.endswith("/v1") else "/v1/messages"
        return "/responses" if api == "responses" else "/chat/completions"

    async def authorize(self, api: str, url: str, body: bytes | None) -> dict[str, str]:
        """The headers that prove who sends this one request."""
        key = self._key
        key = await _called(key) if callable(key) else key
        return self._key_header(api, key.strip()) if key else {}

    def frame(self, api: str, body: Json, headers: dict[str, str]) -> None:
        """Change a request's body and headers where this host departs from the format."""
        if api == "anthropic":
            headers["anthropic-version"] = self.headers.get("anthropic-version", "2023-06-01")

    def event_parser(self, content_type: str) -> Callable[[bytes], list[bytes]]:
        """A function from a response's next bytes to the events that they complete."""
        return EventParser().feed

    def endpoint(self, model: str, api: str, path: str, without: str = "") -> "Endpoint":
        """`without` is an end of the base address that `path` takes the place of."""
        from cuecard.models.transport import Endpoint  # aiohttp is most of a cold start

        at_home = self.needs_key and self.base_url == self.default_url
        if at_home and not (self._key or self.headers):
            raise ConfigError(
                f"{model} needs an API key. Set {[*self.key_variables, 'api_key'][0]}, "
                "or use the model 'local', which needs none."
            )
        _check_headers(model, self.headers)
        base, _, query = self.base_url.partition("?")  # Azure's can end with `?api-version=`
        url = base.rstrip("/").removesuffix(without) + path
        if query:
            url += ("&" if "?" in path else "?") + query
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc:
                return Endpoint(url, partial(self._headers_for, model, api))
        except ValueError:
            pass
        raise ConfigError(
            f"{model}: {'base_url' if self._base_url else self.url_variable} must be an "
            f"address like {self.default_url or 'https://example.com'}, with no user name or "
            "password."
        )

    def without_secrets(self, text: str) -> str:
        query = (self.__dict__.get("base_url") or "").partition("?")[2]
        given = " ".join([*self._last_sent.values(), *self.headers.values(), query])
        for secret in re.findall(r"[^\s&=]+", given):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text

    def _url_from_environment(self) -> str:
        return variable(self.url_variable) or self.default_url

    @cached_property
    def _key(self) -> ApiKey:
        if self._api_key is not None:
            return self._api_key
        is_named_there = self.base_url == self._url_from_environment().rstrip("/")
        return variable(*self.key_variables) if is_named_there else ""

    def _key_header(self, api: str, key: str) -> dict[str, str]:
        header = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(api)
        return {header: key} if header else bearer(key)

    async def _headers_for(
        self, model: str, api: str, url: str, body: bytes | None
    ) -> dict[str, str]:
        self._last_sent = proof = await self.authorize(api, url, body)
        _check_headers(model, proof)
        return proof | self.headers


def variable(*names: str) -> str:
    """The value of the first of these environment variables that has one."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def bearer(token: str) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"}


async def _called(function: Callable[[], str | Awaitable[str]]) -> str:
    """In a thread, since a function that fetches a token may block."""
    key = await asyncio.to_thread(function)
    key = await key if inspect.isawaitable(key) else key
    if not isinstance(key, str):
        raise ConfigError(f"The api_key function must return text, not {type(key).__name__}.")
    return key


def _check_headers(model: str, headers: Mapping[str, str]) -> None:
    if not all(text.isascii() and text.isprintable() for text in (*headers, *headers.values())):
        raise ConfigError(
            f"{model}: the API key or a header holds a line break or a character that is "
            "not ASCII. Copy it again."
        )
