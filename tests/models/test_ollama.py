"""What the small model in `test_real_servers` cannot make Ollama do."""

import json

import pytest
from aiohttp import web

from cuecard.core.errors import ContextOverflowError, ModelUnavailableError
from cuecard.core.messages import AssistantMessage, Image, ToolResult, Usage, UserMessage
from cuecard.models import ModelSettings
from tests.models.helpers import TOOLS, ask, model_at, serving, streamed

LINES = [
    {"message": {"thinking": "Hm"}},
    {"message": {"content": "Hé"}},
    {"message": {"tool_calls": [{"function": {"name": "a", "arguments": {"key": "k"}}}]}},
    {"done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 3},
]


def ollama(bodies, version="0.24.0", lines=LINES):
    async def handler(request):
        if request.path == "/api/chat":
            bodies.append(await request.json())
            text = "\n".join(map(json.dumps, lines))
            return web.Response(text=text, content_type="application/x-ndjson")
        return web.json_response({"version": version, "capabilities": ["vision", "thinking"]})

    return serving(handler)


async def test_calls_thinking_images_and_settings():
    extra = {"keep_alive": "1h", "options": {"top_k": 3}}
    settings = ModelSettings(reasoning="low", max_tokens=9, seed=1, extra=extra)
    async with ollama(bodies := []) as url:
        model = model_at(url, "ollama:qwen3")
        thought, text, reply = await streamed(model, tools=TOOLS)
        history = [
            UserMessage("Look", (Image("data:image/png;base64,cG5n"),)),
            AssistantMessage(text, reply.calls, native=reply.native),
            ToolResult(reply.calls[0].id, "a", "Found"),
        ]
        await ask(model, history, settings=settings, output_schema=TOOLS[0].parameters)
    assert (thought.text, text, reply.usage) == ("Hm", "Hé", Usage(7, 3))
    _, asked, said, result = bodies[1].pop("messages")
    assert (asked["content"], asked["images"], result["tool_name"]) == ("Look", ["cG5n"], "a")
    assert (said["thinking"], said["tool_calls"][0]["function"]["arguments"]) == (
        "Hm",
        {"key": "k"},
    )
    assert bodies[1] == {
        "model": "qwen3",
        "stream": True,
        "truncate": False,
        "shift": False,
        "think": True,
        "keep_alive": "1h",
        "format": TOOLS[0].parameters,
        "options": {"seed": 1, "num_predict": 9, "top_k": 3},
    }


async def test_a_stream_cut_short():
    async with ollama([], lines=LINES[:-1]) as url:
        with pytest.raises(ModelUnavailableError):
            await ask(model_at(url, "ollama:m"))


async def test_an_old_version_is_not_sent_what_it_would_trim(caplog):
    async with ollama(bodies := [], "0.9.6") as url:
        await ask(model := model_at(url, "ollama:m"))
        with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
            await ask(model, "word " * 4096)
    assert [body["options"] for body in bodies] == [{"num_ctx": 4096}]
    assert "Update it" in caplog.text


async def test_a_gateway_that_hides_its_own_api_is_reported(provider, caplog):
    await ask(provider.model("ollama:m"))
    assert "may drop old messages" in caplog.text
