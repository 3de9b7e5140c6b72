"""Each way that a provider says no becomes the right kind of error."""

import json
import time
import traceback
from contextlib import suppress
from email.utils import formatdate

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from cuecard.core.errors import (
    ContentRefusedError,
    ContextOverflowError,
    LayoutRejectedError,
    ModelError,
    ModelUnavailableError,
    QuotaError,
    RateLimitError,
)
from cuecard.core.messages import Image, UserMessage
from cuecard.models import ModelSettings
from tests.models.helpers import (
    KEY,
    ONE_PER_API,
    TOOLS,
    answering,
    ask,
    model_at,
    serving,
    turn,
)
from tests.models.strict import ANSWER, StrictProvider, sse

CHAT, RESPONSES, CLAUDE, GEMINI = ONE_PER_API
OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details."


async def failure(body, name=CHAT, status=200, headers=None, **fields):
    kind = "text/event-stream" if status == 200 else "application/json"
    async with answering(body, status, kind, headers) as url:
        with pytest.raises(ModelError) as raised:
            await ask(model_at(url, name), **fields)
    assert str(raised.value).startswith(f"{name}: ")
    return raised.value


def gemini_limit(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "34s"}]
    return {"message": OVER_QUOTA, "status": "RESOURCE_EXHAUSTED", "details": details}


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"code": "rate_limit_exceeded", "message": "Slow down"}, RateLimitError),
        (429, {"code": "insufficient_quota", "message": OVER_QUOTA}, QuotaError),
        (429, gemini_limit("GenerateRequestsPerMinutePerProject"), RateLimitError),
        (429, gemini_limit("GenerateRequestsPerDayPerProject"), QuotaError),
        (429, {"code": "credit_balance_exhausted"}, QuotaError),
        (429, {"code": "organization_usage_limit_exceeded"}, QuotaError),
        (400, {"message": "Please reduce the length of the messages"}, ContextOverflowError),
        (402, {"message": "Insufficient credits"}, QuotaError),
        (400, {"message": "Your credit balance is too low"}, QuotaError),
        (400, {"code": "context_length_exceeded"}, ContextOverflowError),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, ContextOverflowError),
        (400, {"message": "The input token count (9) exceeds the maximum"}, ContextOverflowError),
        (400, {"message": "This model's maximum context length is 8"}, ContextOverflowError),
        (400, {"type": "exceed_context_size_error"}, ContextOverflowError),
        (400, {"code": "content_filter", "message": "The system filtered it"}, ContentRefusedError),
        (400, {"message": "Invalid schema for function 'file_system'"}, ModelError),
        (400, {"message": "role 'system' is not supported on this model"}, LayoutRejectedError),
        (500, {"message": "Jinja Exception: System message must be first"}, LayoutRejectedError),
        (401, {"message": "Bad key"}, ModelError),
        (404, "model 'x' not found", ModelError),
        (408, None, ModelUnavailableError),
        (500, {"message": "The system had an error"}, ModelUnavailableError),
        (529, {"type": "overloaded_error"}, ModelUnavailableError),
    ],
)
async def test_statuses(status, error, kind):
    assert type(await failure(json.dumps({"error": error}), status=status, late="Late")) is kind


@pytest.mark.parametrize(
    ("status", "said", "is_content"),
    [
        (400, "You uploaded an unsupported image.", True),
        (
            400,
            "messages.0.content.0.pdf.source.base64.data: The PDF specified was not valid.",
            True,
        ),
        (400, "Unable to process input image. Please retry.", True),
        (400, "messages[1].content must be a string", True),
        (400, "unsupported content[].type", True),
        (400, "Error while downloading https://example.com/system.png", True),
        (404, "No endpoints found that support image input", True),
        (500, "image input is not supported - hint: provide the mmproj", True),
        (400, "Content Exists Risk", True),
        (400, "Output blocked by content filtering policy", True),
        (400, "Invalid schema for function 'read_image'", False),
        (400, "prompt is too long: 9 tokens, of which 5 are images", False),
        (404, "The model llama-vision does not exist", False),
        (500, "The image server had an error", False),
    ],
)
async def test_a_refusal_that_blames_the_conversation(status, said, is_content):
    asked = [UserMessage("Look", (Image("data:image/png;base64,aGk="),))]
    error = await failure(json.dumps({"error": said}), status=status, messages=asked, late="Late")
    assert isinstance(error, ContentRefusedError) is is_content


async def test_a_broken_template_is_not_retried():
    assert type(await failure('{"error": "Jinja Exception"}', status=500)) is ModelError


async def test_a_model_that_rejected_the_layout_takes_it_no_more():
    async with answering('{"error": "Unexpected role system"}', 400) as url:
        model = model_at(url, CHAT)
        with pytest.raises(ModelError):
            await ask(model)
        assert await model.takes_late_system()
        with pytest.raises(LayoutRejectedError):
            await ask(model, late="Late")
        assert not await model.takes_late_system()


async def test_a_refusal_that_outlasts_the_rewrite_does_not_cost_other_sessions_the_layout():
    async with answering('{"error": "Cannot fetch https://example.com/system.png"}', 400) as url:
        model, scratch = model_at(url, CHAT), {}
        with pytest.raises(LayoutRejectedError):
            await ask(model, late="Late", scratch=scratch)
        with pytest.raises(ModelError, match="Cannot fetch"):
            await ask(model, scratch=scratch)
        assert await model.takes_late_system()


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        ({"retry-after": "nan"}, None),
        ({}, None),
    ],
)
async def test_retry_after(headers, delay):
    assert (await failure("", status=503, headers=headers)).retry_after == delay


async def test_other_ways_to_say_when_to_retry():
    later = {"retry-after": formatdate(time.time() + 3600, usegmt=True)}
    assert 3000 < (await failure("", status=429, headers=later)).retry_after <= 3600
    body = json.dumps([{"error": gemini_limit("PerMinute")}])
    assert (await failure(body, GEMINI, 429)).retry_after == 34
    assert type(await failure("", status=500, headers={"x-should-retry": "false"})) is ModelError


def failed(code):
    return {"type": "response.failed", "response": {"status": "failed", "error": {"code": code}}}


def stopped(reason):
    return [{"type": "message_delta", "delta": {"stop_reason": reason}}, {"type": "message_stop"}]


def incomplete(reason):
    response = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return {"type": "response.incomplete", "response": response}


@pytest.mark.parametrize(
    ("name", "events", "kind"),
    [
        (CHAT, [{"error": {"code": 502, "message": "Gone"}}], ModelUnavailableError),
        (CHAT, [{"choices": [{"finish_reason": "error"}]}], ModelUnavailableError),
        (CHAT, [{"choices": [{"delta": {"content": "Hi"}}]}], ModelUnavailableError),
        (CHAT, [{"choices": [{"finish_reason": "content_filter"}]}], ContentRefusedError),
        (
            CHAT,
            [{"choices": [{"delta": {"refusal": "No"}, "finish_reason": "stop"}]}],
            ContentRefusedError,
        ),
        (RESPONSES, [{"type": "error", "code": "rate_limit_exceeded"}], RateLimitError),
        (RESPONSES, [{"type": "error", "error": {"code": "insufficient_quota"}}], QuotaError),
        (RESPONSES, [failed("server_error")], ModelUnavailableError),
        (RESPONSES, [failed("context_length_exceeded")], ContextOverflowError),
        (RESPONSES, [incomplete("content_filter")], ContentRefusedError),
        (CLAUDE, [{"type": "error", "error": {"type": "overloaded_error"}}], ModelUnavailableError),
        (CLAUDE, [{"type": "error", "error": {"type": "invalid_request_error"}}], ModelError),
        (CHAT, [{"error": {"code": "429"}}], RateLimitError),
        (CLAUDE, stopped("schema_enforcement_failed"), ModelUnavailableError),
        (CLAUDE, stopped("refusal"), ContentRefusedError),
        (CLAUDE, stopped("model_context_window_exceeded"), ContextOverflowError),
        (GEMINI, [{"error": {"code": 503}}], ModelUnavailableError),
        (GEMINI, [{"promptFeedback": {"blockReason": "SAFETY"}}], ContentRefusedError),
        (GEMINI, [{"candidates": [{"finishReason": "RECITATION"}]}], ContentRefusedError),
        (GEMINI, [{"candidates": [{"finishReason": "MALFORMED_RESPONSE"}]}], ModelUnavailableError),
    ],
)
async def test_failures_inside_a_stream(name, events, kind):
    assert type(await failure(sse(events), name)) is kind


@pytest.mark.parametrize(
    ("name", "events"),
    [
        (CHAT, [{"choices": [{"finish_reason": "length"}]}]),
        (RESPONSES, [incomplete("max_output_tokens")]),
        (CLAUDE, stopped("max_tokens")),
        (GEMINI, [{"candidates": [{"finishReason": "MAX_TOKENS"}]}]),
    ],
)
async def test_the_limit_on_output_is_told(name, events):
    async with answering(sse(events).rstrip()) as url:
        assert (await ask(model_at(url, name)))[1].truncated


def started(**block):
    return [{"type": "content_block_start", "content_block": block}, {"type": "message_stop"}]


def completed(**item):
    output = [{"type": "function_call", "name": "a", **item}]
    return [{"type": "response.completed", "response": {"output": output}}]


@pytest.mark.parametrize(
    ("name", "events", "truncated"),
    [
        (CLAUDE, started(type="tool_use", name="a", input={}), False),
        (CLAUDE, started(type="tool_use", name="a", partial_json='{"k'), True),
        (RESPONSES, completed(arguments={"k": 1}), False),
        (RESPONSES, completed(arguments='{"k', status="incomplete"), True),
    ],
)
async def test_a_call_with_no_id_and_no_reason_for_the_end(name, events, truncated):
    async with answering(sse(events)) as url:
        _, reply = await ask(model_at(url, name))
    assert reply.calls[0].id and reply.truncated is truncated


async def test_a_message_shows_no_key_and_no_terminal_code():
    said = f"Bad key {KEY}, or gateway-secret \x1b[2J" + "x" * 9000
    async with answering(json.dumps({"error": {"message": said}}), 401) as url:
        model = model_at(url, CHAT, headers={"x-gateway": "Token gateway-secret"})
        with pytest.raises(ModelError, match="Check the API key") as raised:
            await ask(model)
    shown = "".join(traceback.format_exception(raised.value)) + repr(model) + repr(raised.value)
    assert KEY not in shown and "gateway-secret" not in shown and "\x1b" not in shown
    assert len(str(raised.value)) < 1100


async def test_a_web_page_is_told_apart():
    async with answering("<html>Log in</html>", kind="text/html") as url:
        with pytest.raises(ModelError, match="web page"):
            await ask(model_at(url, CHAT))


def refusing(*words, saying="Invalid: {}"):
    """A gateway that refuses any request with one of these words."""
    strict, refused = StrictProvider(), []

    async def handler(request):
        text = await request.text()
        if word := next((word for word in words if word in text), None):
            refused.append(word)
            return web.json_response({"error": {"message": saying.format(word)}}, status=400)
        return await strict.handle(request)

    return serving(handler), strict, refused


async def test_a_gateway_is_spared_the_fields_that_it_refuses():
    server, strict, refused = refusing("prompt_cache_key", "allowed_tools")
    async with server as url:
        model = model_at(url, CHAT)
        for _ in range(2):
            await ask(model, tools=TOOLS, hidden=frozenset("b"), cache_key="k")
    assert refused == ["prompt_cache_key", "allowed_tools"]
    assert [seen.tools for seen in strict.seen] == [["a", "c"]] * 2


@pytest.mark.parametrize(
    ("name", "word"), [(CLAUDE, "signature"), (RESPONSES, 'encrypted_content":')]
)
async def test_refused_reasoning_is_left_out(name, word):
    server, _, refused = refusing(word)
    async with server as url:
        assert await turn(model_at(url, name), [], "CALL a") == ANSWER
    assert refused == [word]


@pytest.mark.parametrize(
    "saying",
    [
        "Unsupported parameter: '{}' is not supported with this model.",
        "Unsupported value: '{}' does not support 0.2 with this model.",
        "`{}` is deprecated for this model.",
        "`{}` may only be set to 1 when thinking is enabled.",
    ],
)
async def test_a_refused_temperature_is_left_out_and_reported(caplog, saying):
    server, _, refused = refusing("temperature", saying=saying)
    async with server as url:
        model = model_at(url, "openai:gpt-5.5")
        for _ in range(2):
            assert (await ask(model, settings=ModelSettings(temperature=0.2)))[0] == ANSWER
    assert len(refused) == caplog.text.count("has no setting 'temperature'") == 1


@pytest.mark.parametrize(
    ("name", "word", "saying"),
    [
        ("groq:m", "stream_options", "Unknown field: {}"),
        ("groq:m", "json_schema", "This model does not support response format `{}`."),
        ("groq:m", '"max_tokens', "Use 'max_completion_tokens' instead."),
        (RESPONSES, '"summary":"auto', "You must be verified to generate reasoning summaries."),
    ],
)
async def test_other_fields_that_a_call_can_do_without(name, word, saying):
    server, _, refused = refusing(word, saying=saying)
    fields = {"settings": ModelSettings(max_tokens=99, reasoning="low")}
    async with server as url:
        model = model_at(url, name)
        for _ in range(2):
            assert (await ask(model, output_schema=TOOLS[0].parameters, **fields))[0] == ANSWER
    assert len(refused) == 1


async def test_a_gateway_without_claude_s_system_role_is_sent_fewer_tools():
    server, strict, _ = refusing('"role":"system"', saying='Unexpected role "system"')
    async with server as url:
        await ask(model_at(url, CLAUDE), tools=TOOLS, hidden=frozenset("b"))
    assert [tool["name"] for tool in strict.seen[0].body["tools"]] == ["a", "c"]


async def test_a_temperature_out_of_range_is_an_error():
    server, _, _ = refusing("temperature", saying="Invalid '{}': decimal above maximum value.")
    async with server as url:
        with pytest.raises(ModelError, match="above maximum"):
            await ask(model_at(url, CHAT), settings=ModelSettings(temperature=9))


async def test_a_refusal_of_the_user_s_own_field_is_shown():
    server, _, refused = refusing("prompt_cache_key")
    async with server as url:
        with pytest.raises(ModelError, match="prompt_cache_key"):
            await ask(model_at(url, CHAT), settings=ModelSettings(extra={"prompt_cache_key": "k"}))
    assert len(refused) == 2


KEYS = """type choices delta content tool_calls function index id name arguments finish_reason usage
error code message item response output status content_block text input stop_reason candidates
parts functionCall finishReason reasoning_details metadata raw"""
WORDS = """message message_stop content_block_delta tool_use text thinking response.completed
response.output_item.done completed function_call reasoning.text error stop STOP"""
nonsense = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 500) | st.sampled_from(WORDS.split()),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=12,
)


@settings(max_examples=80)
@given(st.lists(nonsense | st.text(), max_size=3), st.sampled_from([200, 200, 400]))
async def test_nonsense_raises_nothing_but_a_model_error(events, status):
    async with answering(sse(events) if status == 200 else json.dumps(events), status) as url:
        for name in ONE_PER_API:
            with suppress(ModelError):
                assert isinstance((await ask(model_at(url, name)))[0], str)


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_deep_nesting_is_an_error(name):
    await failure('data: {"error": ' + "[" * 100_000 + "\n\n", name)
    await failure("[" * 100_000, name, 400)
