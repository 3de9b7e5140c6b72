"""Amazon Bedrock: requests signed by botocore, and replies in AWS's binary event stream."""

import asyncio
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import msgspec

from cuecard.core.errors import ConfigError, ModelUnavailableError, needs_extra
from cuecard.models.failures import Rejection
from cuecard.models.providers.base import ApiKey, Provider, bearer, variable
from cuecard.models.wire import Json


class Bedrock(Provider):
    """`bedrock:MODEL_ID`. With no API key it signs with the credentials that the AWS CLI finds."""

    prefix = "bedrock"
    url_variable = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
    key_variables = ("AWS_BEARER_TOKEN_BEDROCK",)
    needs_key = False

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        region: str | None = None,
        aws_profile: str | None = None,
    ) -> None:
        super().__init__(base_url=base_url, api_key="" if aws_profile else api_key, headers=headers)
        self._region = region or ""
        self._aws_profile = aws_profile
        self._session: Any = None

    @classmethod
    def api_for(cls, model_id: str) -> str:
        """Claude keeps its own format, which has all its features. Converse serves the rest."""
        return "anthropic" if "claude" in model_id.lower() else "converse"

    async def prepare(self) -> None:
        if self._session is None:
            await asyncio.to_thread(self._read_configuration)

    def path(self, api: str, model_id: str) -> str:
        if api not in ("anthropic", "converse"):
            return "/openai/v1" + super().path(api, model_id)
        action = "invoke-with-response-stream" if api == "anthropic" else "converse-stream"
        return f"/model/{quote(model_id, safe=':')}/{action}"

    async def authorize(self, api: str, url: str, body: bytes | None) -> dict[str, str]:
        if self._key:
            return await super().authorize(api, url, body)
        return await asyncio.to_thread(self._signed, url, body)

    def frame(self, api: str, body: Json, headers: dict[str, str]) -> None:
        if api == "anthropic":
            for name in ("model", "stream"):
                body.pop(name, None)
            body.setdefault("anthropic_version", "bedrock-2023-05-31")
            if betas := headers.pop("anthropic-beta", self.headers.get("anthropic-beta")):
                body["anthropic_beta"] = [*body.get("anthropic_beta", ()), *betas.split(",")]

    def event_parser(self, content_type: str) -> Callable[[bytes], list[bytes]]:
        if "amazon.eventstream" in content_type:
            return _EventStream().feed
        return super().event_parser(content_type)

    def _read_configuration(self) -> None:
        with needs_extra("bedrock", "Amazon Bedrock"):
            from botocore.session import Session

        session = Session(profile=self._aws_profile)
        with _explained():
            region = self._region or variable("AWS_REGION") or session.get_config_variable("region")
        if not region:
            raise ConfigError("Amazon Bedrock needs a region. Set AWS_REGION, such as us-east-1.")
        self._region, self._session = region, session

    def _url_from_environment(self) -> str:
        if self._session is None:
            self._read_configuration()
        named = variable(self.url_variable, "AWS_ENDPOINT_URL")
        return named or f"https://bedrock-runtime.{self._region}.amazonaws.com"

    def _key_header(self, api: str, key: str) -> dict[str, str]:
        return bearer(key)

    def _signed(self, url: str, body: bytes | None) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        with _explained():
            found = self._session.get_credentials()
            credentials = found and found.get_frozen_credentials()  # renewed if about to expire
            request = AWSRequest("POST", url, data=body)
            SigV4Auth(credentials, "bedrock", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


@contextmanager
def _explained() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(
            f"Cannot sign in to AWS: {str(error).rstrip('.')}. Run 'aws configure' or "
            f"'aws sso login', or set {Bedrock.key_variables[0]}."
        ) from None


class _Chunk(msgspec.Struct):
    bytes: str


class _EventStream:
    """Gives a chunk as the model's own JSON, and any other event as `{its type: its JSON}`."""

    @cached_property
    def _buffer(self) -> Any:
        from botocore.eventstream import EventStreamBuffer

        return EventStreamBuffer()

    def feed(self, piece: bytes) -> list[bytes]:
        from botocore.eventstream import ParserError

        self._buffer.add_data(piece)
        try:
            return [_event(message.headers, message.payload) for message in self._buffer]
        except (ParserError, ValueError) as error:
            raise ModelUnavailableError(f"the server's reply makes no sense: {error}.") from None


def _event(headers: Json, payload: bytes) -> bytes:
    if headers.get(":message-type") != "event":
        kind = headers.get(":exception-type") or headers.get(":error-code")
        said = headers.get(":error-message") or Rejection(payload).fields.get("message")
        raise Rejection({"type": kind, "message": said or kind})
    if (kind := headers.get(":event-type")) == "chunk":
        return b64decode(msgspec.json.decode(payload, type=_Chunk).bytes) or b"{}"
    return msgspec.json.encode({str(kind): msgspec.Raw(payload)})
