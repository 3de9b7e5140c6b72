"""Real traffic, replayed over HTTP whole and in random pieces, against a plainer reading of it."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from cuecard.core.errors import ModelError, ModelUnavailableError, RateLimitError
from cuecard.core.messages import AssistantMessage, ToolResult, UserMessage
from tests.models import sdk_types
from tests.models.helpers import answering, ask, model_at, serving

APIS = {
    "openai-responses": "openai:gpt-5.5",
    "anthropic": "anthropic:claude-x",
    "gemini": "gemini:g",
}


@pytest.fixture(params=[*APIS, "openai-chat", "openrouter", "ollama", "zai", "crusoe"])
def recordings(request, conformance):
    files = sorted((conformance / "providers/recordings" / request.param).glob("*.json"))
    found = [i["response"] for f in files for i in json.loads(f.read_bytes())["interactions"]]
    assert found
    return APIS.get(request.param, "openai-chat:m"), found


def events_of(body):
    if body.startswith("{"):
        return [json.loads(body)]
    return [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]


def read_chat(events):
    text, calls = "", {}
    for choice in (choice for event in events for choice in event["choices"]):
        delta = choice.get("delta") or choice.get("message") or {}
        text += delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            known = calls.setdefault(call["index"], [call["function"].get("name"), ""])
            known[1] += call["function"].get("arguments", "")
    usage = [event["usage"] for event in events if event.get("usage")][-1]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    calls = [(name, json.loads(written)) for name, written in calls.values()]
    return text, calls, (usage["total_tokens"], usage["prompt_tokens"], cached)


def read_responses(events):
    from openai.types.responses import Response

    response = Response.construct(**events[-1].get("response", events[-1]))
    calls = [
        (i.name, json.loads(i.arguments)) for i in response.output if i.type == "function_call"
    ]
    usage = response.usage
    tokens = usage.total_tokens, usage.input_tokens, usage.input_tokens_details.cached_tokens
    return response.output_text, calls, tokens


def read_anthropic(events):
    blocks = events[0].get("content", [])
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() & {"text", "partial_json"}:
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    calls = [
        (block["name"], json.loads(block.get("partial_json") or "null") or block["input"])
        for block in blocks
        if block["type"] == "tool_use"
    ]
    usage = [event["usage"] for event in events if "usage" in event][-1]
    sent = sum(count for key, count in usage.items() if key.endswith("input_tokens"))
    tokens = sent + usage["output_tokens"], sent, usage["cache_read_input_tokens"]
    return "".join(block.get("text", "") for block in blocks), calls, tokens


def read_gemini(events):
    from google.genai.types import GenerateContentResponse

    chunks = [GenerateContentResponse.model_validate_json(json.dumps(event)) for event in events]
    calls = [(call.name, call.args) for chunk in chunks for call in chunk.function_calls or ()]
    usage = chunks[-1].usage_metadata
    tokens = (
        usage.total_token_count,
        usage.prompt_token_count,
        usage.cached_content_token_count or 0,
    )
    return "".join(chunk.text or "" for chunk in chunks), calls, tokens


def replaying(recorded, chance, requests):
    async def handler(request):
        requests.append(await request.json())
        response = web.StreamResponse(status=recorded["status"], headers=recorded["headers"])
        await response.prepare(request)
        body = recorded["body"].encode()
        cuts = sorted(chance.sample(range(len(body)), 60)) if chance else []
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            await response.write(body[start:end])
            await asyncio.sleep(0)
        return response

    return serving(handler)


@pytest.mark.parametrize("seed", [None, 1, 2])
async def test_every_recording(recordings, seed):
    name, responses = recordings
    for recorded in responses:
        events, requests = events_of(recorded["body"]), []
        async with replaying(recorded, seed and random.Random(seed), requests) as url:
            model = model_at(url, name)
            if error := events[-1].get("error"):
                with pytest.raises(ModelError) as raised:
                    await ask(model)
                assert raised.type is (RateLimitError if recorded["status"] == 429 else ModelError)
                assert error["message"][:40] in str(raised.value)
                continue
            text, reply = await ask(model)
            calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
            tokens = (
                reply.usage.input + reply.usage.output,
                reply.usage.input,
                reply.usage.cache_read,
            )
            assert (text, calls, tokens) == globals()[f"read_{model.api}"](events)

            said = AssistantMessage(text, reply.calls, native=reply.native)
            results = [ToolResult(call.id, call.name, "done") for call in reply.calls]
            await ask(model, [UserMessage("Hi"), said, *(results or [UserMessage("More")])])
            sent = json.dumps(requests[-1])
            assert all(secret in sent for secret in reasoning_in(events))
            if model.api != "chat":  # reasoning in Chat is an extension that OpenAI's types lack
                sdk_types.check(model.api, requests[-1])


def reasoning_in(value):
    """Every signature or encrypted block that has to go back."""
    if isinstance(value, dict):
        if value.get("type") in ("response.output_item.added", "response.completed"):
            return  # these hold other encryptions of what `output_item.done` gives
        for key in value.keys() & {"signature", "thoughtSignature", "encrypted_content", "data"}:
            yield value[key] or ""
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from reasoning_in(inner)


async def test_a_stream_cut_short_is_never_a_short_answer(recordings):
    name, responses = recordings
    for recorded in responses:
        body = recorded["body"]
        if recorded["status"] != 200 or "error" in events_of(body)[-1]:
            continue
        marks = ('"finish_reason":"', "finishReason", "message_stop", "response.completed")
        end = min([body.find(mark) for mark in marks if mark in body] or [len(body) - 1])
        for cut in (0, end, *random.Random(0).sample(range(end), 4)):
            kind = recorded["headers"]["content-type"].partition(";")[0]
            async with answering(body[:cut], kind=kind) as url:
                with pytest.raises(ModelUnavailableError):
                    await ask(model_at(url, name))
