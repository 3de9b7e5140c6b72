"""Where a provider is, and which key goes there."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import urlsplit

from cuecard.core.errors import ConfigError
from cuecard.models.base import Model

if TYPE_CHECKING:
    from cuecard.models.transport import Endpoint

SHORTEST_SECRET = 8  # shorter keys are stand-ins, such as "none", and would hide ordinary words


class AddressedModel(Model):
    """The environment is read at the first call. Its key goes only to the address that it names."""

    default_url: ClassVar[str]
    url_variable: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    needs_key: ClassVar[bool] = True  # at `default_url`

    def __init__(
        self, base_url: str | None, api_key: str | None, headers: Mapping[str, str] | None
    ) -> None:
        self._base_url = base_url
        self._api_key = api_key and api_key.strip()
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}

    @cached_property
    def base_url(self) -> str:
        return (self._base_url or self._url_from_environment()).strip().rstrip("/")

    def _url_from_environment(self) -> str:
        return os.environ.get(self.url_variable, "").strip() or self.default_url

    def _own_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _find_key(self) -> str:
        if self._api_key is None and self.base_url == self._url_from_environment().rstrip("/"):
            found = (os.environ.get(name, "").strip() for name in self.key_variables)
            self._api_key = next(filter(None, found), None)
        at_home = self.needs_key and self.base_url == self.default_url
        if at_home and not (self._api_key or self._headers):
            raise ConfigError(
                f"{self.name} needs an API key. Set {self.key_variables[0]}, "
                "or use the model 'local', which needs none."
            )
        return self._api_key or ""

    def _endpoint_at(self, path: str, without: str = "") -> "Endpoint":
        from cuecard.models.transport import Endpoint  # aiohttp is most of a cold start

        headers = self._own_headers(self._find_key()) | self._headers
        if not all(text.isascii() and text.isprintable() for text in (*headers, *headers.values())):
            raise ConfigError(
                f"{self.name}: the API key or a header holds a line break or a character that is "
                "not ASCII. Copy it again."
            )
        base, _, query = self.base_url.partition("?")  # Azure's can end with `?api-version=`
        url = base.rstrip("/").removesuffix(without) + path
        if query:
            url += ("&" if "?" in path else "?") + query
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc:
                return Endpoint(url, headers)
        except ValueError:
            pass
        raise ConfigError(
            f"{self.name}: {'base_url' if self._base_url else self.url_variable} must be an "
            f"address like {self.default_url}, with no user name or password."
        )

    def _without_secrets(self, text: str) -> str:
        given = " ".join([*self._headers.values(), self.base_url.partition("?")[2]])
        for secret in (self._api_key or "", *re.findall(r"[^\s&=]+", given)):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text
