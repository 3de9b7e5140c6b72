"""The strict provider, answering in one piece unless it is asked to stream."""

import json
import traceback

import pytest
from aiohttp import web

from tests.models import sdk_types
from tests.models.helpers import serving
from tests.models.strict import Seen, StrictProvider, sse


def whole_chat(events):
    message, calls = {"role": "assistant", "content": ""}, {}
    for choice in [choice for event in events[:-1] for choice in event["choices"]]:
        message["content"] += choice["delta"].get("content", "")
        for piece in choice["delta"].get("tool_calls", ()):
            begun = {"type": "function", "function": {**piece["function"], "arguments": ""}}
            call = calls.setdefault(piece["index"], {"id": piece.get("id"), **begun})
            call["function"]["arguments"] += piece["function"].get("arguments") or ""
    message |= {"tool_calls": [*calls.values()]} if calls else {}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return {"object": "chat.completion", "choices": [choice]}


def whole_response(events):
    output = [event["item"] for event in events if "item" in event]
    for item in output:
        if item["type"] == "message":
            item |= {"role": "assistant", "status": "completed"}
            item["content"][0]["annotations"] = []
    return {"object": "response", "status": "completed", "output": output}


def whole_message(events):
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in events:
        if event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            block |= {name: block.get(name, "") + text for name, text in event["delta"].items()}
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    usage = {"input_tokens": 10, "output_tokens": 9}
    return {"type": "message", "role": "assistant", "content": blocks, "usage": usage}


APIS = {
    "/v1/chat/completions": ("chat", whole_chat),
    "/v1/responses": ("responses", whole_response),
    "/v1/messages": ("anthropic", whole_message),
}


@pytest.fixture
async def provider():
    provider = StrictProvider()

    async def handle(request):
        api, whole = APIS[request.path]
        seen = Seen(await request.json(), {k.lower(): v for k, v in request.headers.items()})
        if seen.body.get("tool_choice") == {"type": "auto"}:  # the default, spelled out
            del seen.body["tool_choice"]
        seen.scripted = provider.script.pop(0) if provider.script else None
        try:
            typed = seen.body | {"stream": True}
            if seen.headers.get("anthropic-version") == "2023-06-01":
                typed.pop("temperature", None)  # which the SDK's own version refuses
            seen.headers["anthropic-version"] = "2023-06-01"
            sdk_types.check(api, typed)
            events = list(getattr(provider, api)(seen.body, seen))
        except (AssertionError, LookupError, ValueError):
            return web.json_response({"error": {"message": traceback.format_exc()}}, status=400)
        provider.seen.append(seen)
        if seen.body.get("stream"):
            return web.Response(text=sse(events), content_type="text/event-stream")
        made = {"id": "1", "model": seen.body["model"], "created": 1, "created_at": 1}
        return web.json_response(made | {"stop_reason": "end_turn"} | whole(events))

    async with serving(handle) as provider.url:
        yield provider
