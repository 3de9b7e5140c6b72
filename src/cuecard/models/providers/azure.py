"""Azure OpenAI and Microsoft Foundry, with a key or a Microsoft Entra identity."""

import asyncio
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from cuecard.core.errors import ConfigError, needs_extra
from cuecard.models.providers.base import ApiKey, Provider, bearer

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

SCOPE = "https://ai.azure.com/.default"
_ONLY_CHAT = r"deepseek|llama|stral|grok|phi-|kimi|qwen|cohere|gpt-oss"


class Azure(Provider):
    """`azure:DEPLOYMENT`. With no key it signs in with `credential`, or Azure's default one."""

    prefix = "azure"
    url_variable = "AZURE_OPENAI_ENDPOINT"
    key_variables = ("AZURE_OPENAI_API_KEY",)
    needs_key = False

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        credential: "TokenCredential | None" = None,
    ) -> None:
        super().__init__(base_url=base_url, api_key="" if credential else api_key, headers=headers)
        self._credential = credential

    @classmethod
    def api_for(cls, model_id: str) -> str:
        if "claude" in model_id.lower():
            return "anthropic"
        return "chat" if re.search(_ONLY_CHAT, model_id.lower()) else "responses"

    @cached_property
    def base_url(self) -> str:
        """The resource's own address. The portal shows it with and without a path."""
        return _resource(self._base_url or self._url_from_environment())

    async def prepare(self) -> None:
        if not self.base_url:
            raise ConfigError(
                f"Azure needs the address of your resource. Set {self.url_variable}, "
                "such as https://my-resource.openai.azure.com."
            )

    def path(self, api: str, model_id: str) -> str:
        return ("/anthropic" if api == "anthropic" else "/openai/v1") + super().path(api, model_id)

    async def authorize(self, api: str, url: str, body: bytes | None) -> dict[str, str]:
        if self._key or self.headers.keys() & {"api-key", "x-api-key", "authorization"}:
            return await super().authorize(api, url, body)
        return bearer(await asyncio.to_thread(self._token))

    def _url_from_environment(self) -> str:
        return _resource(super()._url_from_environment())

    def _key_header(self, api: str, key: str) -> dict[str, str]:
        if callable(self._key):  # as from azure.identity.get_bearer_token_provider
            return bearer(key)
        return {"x-api-key" if api == "anthropic" else "api-key": key}

    @cached_property
    def _tokens(self) -> Callable[[], str]:
        """It keeps a token until that is about to expire."""
        with needs_extra("azure", f"Azure without {self.key_variables[0]}"):
            from azure.identity import DefaultAzureCredential, get_bearer_token_provider

        return get_bearer_token_provider(self._credential or DefaultAzureCredential(), SCOPE)

    def _token(self) -> str:
        tokens = self._tokens
        from azure.core.exceptions import AzureError

        try:
            return tokens()
        except AzureError as error:
            raise ConfigError(
                f"Cannot sign in to Azure. Run 'az login', or set {self.key_variables[0]}. {error}"
            ) from None


def _resource(url: str) -> str:
    return re.sub(r"(?<=[^/])/(openai|anthropic)([/?].*)?$", "", url.strip()).rstrip("/")
