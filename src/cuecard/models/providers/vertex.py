"""Google Cloud's Vertex AI, signed in through google-auth."""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from cuecard.core.errors import ConfigError, ModelUnavailableError, needs_extra
from cuecard.models.providers.base import ApiKey, Provider, bearer, variable
from cuecard.models.wire import Json

SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Vertex(Provider):
    """`vertex:NAME`. It signs in with `credentials`, or Application Default Credentials.

    An `api_key` is an access token, which then takes their place.
    """

    prefix = "vertex"
    url_variable = "GOOGLE_VERTEX_BASE_URL"
    needs_key = False

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        project: str | None = None,
        location: str | None = None,
        credentials: Any = None,
    ) -> None:
        super().__init__(base_url=base_url, api_key=api_key, headers=headers)
        self._project = project
        self._location = location
        self._credentials = credentials
        self._renewing = threading.Lock()

    @classmethod
    def api_for(cls, model_id: str) -> str:
        """Open models are named MAKER/NAME there, and speak Chat Completions."""
        if model_id.lower().startswith("claude"):
            return "anthropic"
        return "chat" if "/" in model_id.removeprefix("models/") else "gemini"

    async def prepare(self) -> None:
        self._project = self._project or variable("GOOGLE_CLOUD_PROJECT")
        if self._credentials is None and not self._api_key:
            await asyncio.to_thread(self._find_credentials)
        self._project = self._project or getattr(self._credentials, "project_id", None)
        if not self._project:
            raise ConfigError("Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT.")

    def path(self, api: str, model_id: str) -> str:
        version = "" if "/v1" in self.base_url else "/v1beta1" if api == "gemini" else "/v1"
        place = f"{version}/projects/{self._project}/locations/{self._region}"
        model = quote(model_id.removeprefix("models/"), safe="@")
        if api == "gemini":
            return f"{place}/publishers/google/models/{model}:streamGenerateContent?alt=sse"
        if api == "anthropic":
            return f"{place}/publishers/anthropic/models/{model}:streamRawPredict"
        return f"{place}/endpoints/openapi{super().path(api, model_id)}"

    async def authorize(self, api: str, url: str, body: bytes | None) -> dict[str, str]:
        if self._key:
            return await super().authorize(api, url, body)
        if not self._credentials.valid:
            await asyncio.to_thread(self._renew)
        headers: dict[str, str] = {}
        self._credentials.apply(headers)
        return headers

    def frame(self, api: str, body: Json, headers: dict[str, str]) -> None:
        if api == "anthropic":
            body.pop("model", None)
            body.setdefault("anthropic_version", "vertex-2023-10-16")
        elif api == "gemini":  # only the Gemini API has this field
            body.get("toolConfig", {}).pop("includeServerSideToolInvocations", None)

    @property
    def _region(self) -> str:
        return self._location or variable("GOOGLE_CLOUD_LOCATION") or "global"

    def _url_from_environment(self) -> str:
        region = self._region
        host = "aiplatform" if region == "global" else f"{region}-aiplatform"
        host = f"aiplatform.{region}.rep" if region in ("us", "eu") else host
        return variable(self.url_variable) or f"https://{host}.googleapis.com"

    def _key_header(self, api: str, key: str) -> dict[str, str]:
        return bearer(key)

    def _find_credentials(self) -> None:
        with _explained():
            from google.auth import default

            credentials, project = default(scopes=[SCOPE])
        self._project, self._credentials = self._project or project, credentials

    def _renew(self) -> None:
        with self._renewing, _explained():
            from google.auth.credentials import with_scopes_if_required
            from google.auth.transport.requests import Request

            if not self._credentials.valid:
                scoped = with_scopes_if_required(self._credentials, [SCOPE])  # type: ignore[no-untyped-call]
                scoped.refresh(Request())
                self._credentials = scoped


@contextmanager
def _explained() -> Iterator[None]:
    with needs_extra("vertex", "Vertex AI"):
        import requests  # noqa: F401
        from google.auth.exceptions import GoogleAuthError, TransportError

    try:
        yield
    except TransportError:
        raise ModelUnavailableError("cannot reach Google's service for signing in.") from None
    except GoogleAuthError as error:
        raise ConfigError(
            f"Cannot sign in to Google Cloud: {str(error.args[0]).rstrip('.')}. Run 'gcloud auth "
            "application-default login', or set GOOGLE_APPLICATION_CREDENTIALS."
        ) from None
