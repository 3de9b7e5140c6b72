"""Bedrock, Vertex and Azure on loopback, signed in through their makers' own libraries.

The credentials are made up, and every look-up of instance metadata is off.
"""

import base64
import hashlib
import hmac
import json
import os
import re
import struct
import time
from urllib.parse import quote
from zlib import crc32

import pytest
from aiohttp import web

from cuecard.core.errors import (
    ConfigError,
    ContentRefusedError,
    ModelError,
    ModelUnavailableError,
    RateLimitError,
)
from cuecard.core.messages import AssistantMessage, Image, Pdf, ToolCall, ToolResult, UserMessage
from cuecard.models import AnthropicModel, ChatModel, ModelSettings, ResponsesModel, resolve_model
from cuecard.models.providers import Azure, Bedrock, Groq, Provider, Vertex
from tests.models.helpers import KEY, TOOLS, ask, serving, turn
from tests.models.strict import ANSWER, Seen, StrictProvider, sse

SECRET = "made-up-secret-access-key"


@pytest.fixture(autouse=True)
def no_ambient_credentials(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def strictly(strict, api, body, headers):
    """The events of the strict server for a request that a cloud has unwrapped."""
    seen = Seen(body, {"anthropic-version": "2023-06-01", **headers})
    strict.seen.append(seen)
    return list(getattr(strict, api)(body, seen))


def aws_frame(kind, payload, message="event"):
    fields = {":message-type": message, f":{message}-type": kind}
    head = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    start = struct.pack(">II", len(head) + len(body) + 16, len(head))
    start += struct.pack(">I", crc32(start)) + head + body
    return start + struct.pack(">I", crc32(start))


async def check_signature(request):
    """Signature Version 4, worked out from the request as it arrived."""
    pattern = r"AWS4-HMAC-SHA256 Credential=AKIDMADEUP/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    scope, signed, signature = re.fullmatch(pattern, request.headers["authorization"]).groups()
    assert scope.endswith("/eu-west-1/bedrock/aws4_request")
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";"))
    digest = hashlib.sha256(await request.read()).hexdigest()
    canonical = "\n".join(["POST", quote(request.raw_path), "", headers, signed, digest])
    key = f"AWS4{SECRET}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    hashed = hashlib.sha256(canonical.encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, hashed])
    assert hmac.digest(key, text.encode(), "sha256").hex() == signature


@pytest.fixture
async def bedrock(monkeypatch):
    """Its `answer` gives the bytes for a request's body."""

    async def handler(request):
        if not request.headers["authorization"].startswith("Bearer"):
            await check_signature(request)
        handler.requests.append((request, body := await request.json()))
        response = web.StreamResponse(
            headers={"content-type": "application/vnd.amazon.eventstream"}
        )
        stream = handler.answer(body)
        await response.prepare(request)
        for at in range(0, len(stream), 97):
            await response.write(stream[at : at + 97])
        return response

    handler.requests = []
    async with serving(handler) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", url)
        monkeypatch.setenv("AWS_REGION", "eu-west-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDMADEUP")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield handler


def claude_on_bedrock(strict):
    def answer(body):
        assert body.pop("anthropic_version") == "bedrock-2023-05-31"
        assert not body.keys() & {"model", "stream"}
        betas = {"anthropic-beta": ",".join(body.pop("anthropic_beta", []))}
        events = strictly(strict, "anthropic", body | {"model": "claude-sonnet-5-6"}, betas)
        chunks = [base64.b64encode(json.dumps(event).encode()).decode() for event in events]
        return b"".join(aws_frame("chunk", {"bytes": chunk}) for chunk in chunks)

    return answer


@pytest.mark.parametrize(
    "model_id",
    [
        "eu.anthropic.claude-sonnet-5-6-v1:0",
        "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-5-6",
    ],
)
async def test_claude_on_bedrock(bedrock, monkeypatch, model_id):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up-session")
    bedrock.answer = claude_on_bedrock(strict := StrictProvider())
    assert await turn(resolve_model(f"bedrock:{model_id}"), [], "CALL a", late="Late") == ANSWER
    request, _ = bedrock.requests[0]
    assert request.path == f"/model/{model_id}/invoke-with-response-stream"
    assert request.raw_path.count("/") == 3
    assert request.headers["x-amz-security-token"] == "made-up-session"
    assert [(s.instructions, s.reasoning) for s in strict.seen][1] == (["Be brief.", "Late"], 1)


async def test_a_bedrock_key_needs_no_signature(bedrock, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    bedrock.answer = claude_on_bedrock(StrictProvider())
    await ask(resolve_model("bedrock:anthropic.claude-sonnet-5-6"))
    assert bedrock.requests[0][0].headers["authorization"] == f"Bearer {KEY}"


@pytest.fixture(scope="module")
def check_converse():
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("bedrock-runtime").shape_for("ConverseStreamRequest")

    def check(body):
        validate_parameters({"modelId": "m", **body}, shape)
        roles = "".join(message["role"][0] for message in body["messages"])
        assert re.fullmatch("u(au)*", roles)
        assert "toolConfig" in body or "toolUseId" not in str(body)

    return check


def conversing(check, stop="tool_use"):
    def answer(body):
        check(body)
        call = {"toolUse": {"toolUseId": "t1", "name": "a"}}
        deltas = [
            (0, {"reasoningContent": {"text": "Hm"}}),
            (0, {"reasoningContent": {"signature": "signed"}}),
            (1, {"text": "Hel"}),
            (1, {"text": "lo"}),
            (2, {"toolUse": {"input": '{"key"'}}),
            (2, {"toolUse": {"input": ':"k"}'}}),
        ]
        events = [("contentBlockDelta", {"contentBlockIndex": i, "delta": d}) for i, d in deltas]
        events.insert(4, ("contentBlockStart", {"contentBlockIndex": 2, "start": call}))
        usage = {"inputTokens": 4, "outputTokens": 9, "cacheReadInputTokens": 6}
        events += [("messageStop", {"stopReason": stop}), ("metadata", {"usage": usage})]
        return b"".join(aws_frame(*event) for event in events)

    return answer


async def test_other_models_on_bedrock_use_converse(bedrock, check_converse):
    bedrock.answer, model = (
        conversing(check_converse),
        resolve_model("bedrock:amazon.nova-pro-v1:0"),
    )
    settings = ModelSettings(tool_choice="a", max_tokens=99, temperature=0.5, stop=("END",))
    text, reply = await ask(model, tools=TOOLS, settings=settings)
    assert (text, reply.calls) == ("Hello", (ToolCall("t1", "a", '{"key":"k"}'),))
    assert (reply.usage.input, reply.usage.cache_read, reply.truncated) == (10, 6, False)
    pdf = Pdf("data:application/pdf;base64,cGRm", "März (1).pdf")
    history = [
        UserMessage("Hi", pdfs=(pdf,)),
        AssistantMessage(text, reply.calls, native=reply.native),
        ToolResult("t1", "a", "Found", images=(Image("data:image/png;base64,cG5n"),)),
    ]
    await ask(model, history, tools=TOOLS)
    await ask(model, [*history, UserMessage("Sum up")])
    first, second, third = (body for _, body in bedrock.requests)
    assert bedrock.requests[0][0].path == "/model/amazon.nova-pro-v1:0/converse-stream"
    assert first["toolConfig"]["toolChoice"] == {"tool": {"name": "a"}}
    assert all(part in str(second) for part in ("signed", "cGRm", "cG5n"))
    assert "Found" in str(third)


async def test_how_a_converse_reply_can_end(bedrock, check_converse):
    model = resolve_model("bedrock:meta.llama4-scout")
    bedrock.answer = conversing(check_converse, "max_tokens")
    assert (await ask(model))[1].truncated
    whole = conversing(check_converse)
    for answer, kind in [
        (conversing(check_converse, "guardrail_intervened"), ContentRefusedError),
        (
            lambda _: aws_frame("throttlingException", {"message": "No"}, "exception"),
            RateLimitError,
        ),
        (lambda _: aws_frame("validationException", {"message": "No"}, "exception"), ModelError),
        (lambda body: whole(body)[:300], ModelUnavailableError),
        (lambda body: whole(body).replace(b"Hel", b"Hal"), ModelUnavailableError),
    ]:
        bedrock.answer = answer
        with pytest.raises(ModelError) as raised:
            await ask(model)
        assert raised.type is kind


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("AWS_REGION", "Set AWS_REGION"), ("AWS_ACCESS_KEY_ID", "aws configure")],
)
async def test_bedrock_says_what_it_lacks(bedrock, monkeypatch, missing, advice):
    monkeypatch.delenv(missing)
    with pytest.raises(ConfigError, match=advice):
        await ask(resolve_model("bedrock:anthropic.claude-sonnet-5-6"))
    with pytest.raises(ConfigError, match="nobody"):
        await ask(AnthropicModel("claude", provider=Bedrock(aws_profile="nobody")))
    assert not bedrock.requests


@pytest.fixture
async def vertex(monkeypatch, tmp_path):
    """A service account whose tokens come from the same server, and last `lifetime` seconds."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    strict = StrictProvider()
    strict.paths, strict.tokens, strict.lifetime = [], 0, 3600

    async def handler(request):
        if request.path == "/token":
            if not strict.lifetime:
                return web.json_response({"error": "invalid_grant"}, status=400)
            strict.tokens += 1
            token = {"access_token": f"token-{strict.tokens}", "expires_in": strict.lifetime}
            return web.json_response(token)
        assert request.headers["authorization"] == f"Bearer token-{strict.tokens}"
        strict.paths.append(request.path_qs)
        body, api = await request.json(), "chat" if "openapi" in request.path else "gemini"
        if "anthropic" in request.path:
            assert body.pop("anthropic_version") == "vertex-2023-10-16" and "model" not in body
            body, api = body | {"model": "claude-haiku-4-5"}, "anthropic"
        return web.Response(text=sse(strictly(strict, api, body, {})))

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    async with serving(handler) as url:
        account = {"type": "service_account", "project_id": "shop", "token_uri": f"{url}/token"}
        account |= {"client_email": "robot@example.com", "private_key": pem.decode()}
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", url)
        yield strict


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("gemini-3.8-flash", "google/models/gemini-3.8-flash:streamGenerateContent?alt=sse"),
        (
            "claude-haiku-4-5@20251001",
            "anthropic/models/claude-haiku-4-5@20251001:streamRawPredict",
        ),
        ("meta/llama-4-scout-maas", "endpoints/openapi/chat/completions"),
    ],
)
async def test_vertex(vertex, name, path):
    assert await turn(resolve_model(f"vertex:{name}"), [], "CALL a") == ANSWER
    assert "/projects/shop/locations/global/" in vertex.paths[0] and vertex.paths[0].endswith(path)
    assert vertex.tokens == 1


async def test_vertex_renews_a_token_and_says_when_it_cannot(vertex):
    model, vertex.lifetime = resolve_model("vertex:gemini-3.8-flash"), 1
    await turn(model, [], "CALL a")
    assert vertex.tokens == 2
    vertex.lifetime = 0
    with pytest.raises(ConfigError, match=r"invalid_grant.*gcloud auth"):
        await ask(model)


@pytest.mark.parametrize(
    ("location", "host"),
    [
        (None, "aiplatform"),
        ("europe-west4", "europe-west4-aiplatform"),
        ("eu", "aiplatform.eu.rep"),
    ],
)
def test_vertex_addresses(location, host):
    assert Vertex(location=location).base_url == f"https://{host}.googleapis.com"


@pytest.fixture
async def azure():
    strict = StrictProvider()

    async def handler(request):
        path = re.fullmatch(r"/openai(/v1/(responses|chat/.*))|/anthropic(/v1/.*)", request.path)
        return await strict.handle(request.clone(rel_url=path[1] or path[3]))

    async with serving(handler) as strict.url:
        yield strict
    assert not strict.faults


@pytest.mark.parametrize("end", ["", "/", "/openai/v1/"])
@pytest.mark.parametrize("name", ["gpt-6.1-sol", "my-bot", "DeepSeek-V3", "claude-sonnet-5-6"])
async def test_azure_with_a_key(azure, monkeypatch, name, end):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", azure.url + end)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    assert (await ask(resolve_model(f"azure:{name}")))[0] == ANSWER
    assert azure.seen[0].headers["x-api-key" if "claude" in name else "api-key"] == KEY


async def test_azure_with_an_identity(azure, monkeypatch):
    from azure.core.credentials import AccessToken

    class Credential:
        calls = 0

        def get_token(self, scope, **_):
            self.calls += 1
            return AccessToken(f"{scope}#{self.calls}", int(time.time()) + 3600 * (self.calls > 1))

    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", azure.url)
    model = ResponsesModel("gpt-4.1", provider=Azure(credential=Credential()))
    for _ in range(3):
        await ask(model)
    sent = [seen.headers["authorization"] for seen in azure.seen]
    assert sent == [f"Bearer https://ai.azure.com/.default#{n}" for n in (1, 2, 2)]
    with pytest.raises(ConfigError, match="az login"):
        await ask(resolve_model("azure:gpt-4.1"))


async def test_azure_needs_an_address():
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        await ask(resolve_model("azure:gpt-4.1"))


async def test_a_key_that_is_a_function_is_asked_for_each_request(provider):
    keys = iter(["first", "second", "third"])

    async def later():
        return next(keys)

    for key in (lambda: next(keys), later):
        model = provider.model("groq:m", api_key=key)
        await ask(model)
    await ask(model)
    assert [s.headers["authorization"][7:] for s in provider.seen] == ["first", "second", "third"]


async def test_a_provider_of_one_s_own(monkeypatch):
    strict = StrictProvider()
    async with serving(strict.handle) as url:

        class Home(Provider):
            prefix, default_url, key_variables = "home", f"{url}/v1", ("HOME_KEY",)

        with pytest.raises(ConfigError, match=r"home:m needs an API key\. Set HOME_KEY"):
            await ask(ChatModel("m", provider=Home()))
        monkeypatch.setenv("HOME_KEY", KEY)
        await ask(ChatModel("m", provider=Home()))
    assert strict.seen[0].headers["authorization"] == f"Bearer {KEY}"
    for wrong in ({"provider": "groq"}, {"provider": Groq(), "api_key": KEY}):
        with pytest.raises(ConfigError, match="provider"):
            ChatModel("m", **wrong)
