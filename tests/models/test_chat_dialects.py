"""Servers that speak Chat Completions in their own way."""

import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from cuecard.core.errors import ModelUnavailableError
from cuecard.core.messages import (
    AssistantMessage,
    Image,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.models import ModelSettings
from cuecard.models.think_tags import TAGS, ThinkTags
from tests.models.helpers import TOOLS, answering, ask, model_at, replying, serving, streamed
from tests.models.strict import sse


async def read(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    async with answering(sse([*chunks, {"choices": [{"finish_reason": "stop"}]}])) as url:
        return await ask(model_at(url, "openai-chat:m"), tools=TOOLS)


def call(name=None, arguments=None, **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [call("a", "{}", id="1", index=0), call("b", '{"k":1}', id="2", index=0)],
        [call("a", ""), call("b", '{"k"'), call(None, ":1}")],
        [call("a", {}, id="1"), call("b", {"k": 1}, id="2")],
        [call("a", "{}", index=0), call("b", '{"k":1}', index=0)],
        [call("a", "{}", id="1"), call("b", '{"k":1}', id="1")],
        [call("a", id=1), call("b", "{}", id=2), call(None, '{"k":1}')],
        [call("a", id="1"), call("b", '{"k":1}', id="2"), call("b", '{"k":1}', id="2")],
        [call("a", index=0), call("b", '{"k"', index=1, id="2"), call("", ":1}", index=1, id="3")],
        [call("a", index=1), call("b", '{"k"', id="2", index=5), call("b", ":1}", id="2", index=5)],
        [call("a", "", index=0), call("b", '{"k":1}', index=0)],
        [call("a", [], id="1"), call("b", '{"k"', id="2"), call(None, '{"k":1}')],
        [call("a", "null", id="1"), call("b", '{"k":1}', id="2"), call(None, "{}")],
        [call("a", id="1"), call("b", '{"k"', id="2"), call("b", ":1}", id="3")],
        [call("a", "{}", index=0), call("b", '{"k"', index=1), call(None, ":1}", index=2)],
        [
            call("a", "{", id="1"),
            call("b", '{"k":1', id="2"),
            *[call(None, "}", id=n) for n in "12"],
        ],
        [call("functions.a", id="1"), call("b<|channel|>commentary", '{"k":1}', id="2")],
        [call("a", "{}", index=0), call("b", '{"k":1}', index=1), call("", "", index=2, id="")],
    ],
)
async def test_calls(deltas):
    _, reply = await read(*deltas)
    assert [(call.name, call.arguments) for call in reply.calls] == [("a", "{}"), ("b", '{"k":1}')]


async def test_reasoning_is_kept_whole_and_out_of_the_answer():
    pieces = [{"text": "Let "}, {"text": "me"}, {"signature": "sig"}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **p}]} for p in pieces]
    text, reply = await read(*deltas, {"content": [{"type": "text", "text": "Hi"}]})
    whole = {"type": "reasoning.text", "index": 0, "text": "Let me", "signature": "sig"}
    assert (text, reply.native.data) == ("Hi", {"reasoning_details": [whole]})
    text, reply = await read({"reasoning_content": "Let "}, {"reasoning_content": "me"})
    assert (text, reply.native.data) == ("", {"reasoning_content": "Let me"})


async def test_calls_of_one_tool_with_no_ids_stay_apart():
    _, reply = await read(call("a", '{"k":1}', index=0), call("a", '{"k":1}', index=0))
    assert len({call.id for call in reply.calls}) == 2 and all(call.id for call in reply.calls)


@pytest.mark.parametrize(
    ("delta", "finish", "tokens", "truncated"),
    [
        ({"content": "Hi"}, None, 1, False),
        (call("a", '{"k":1}'), None, 1, False),
        (call("a", '{"k":'), None, 1, True),
        (call("a", '{"k":'), "tool_calls", 1, False),
        (call("a", ""), "tool_calls", 8, True),
        ({"content": "Hi"}, "stop", 8, False),
        ({"content": "Hi"}, "model_length", 1, True),
        ({"content": "Hi"}, "MAX_TOKENS", 1, True),
    ],
)
async def test_whether_a_reply_was_cut_off(delta, finish, tokens, truncated):
    choice = {"delta": delta, "finish_reason": finish}
    chunk = {"choices": [choice], "usage": {"completion_tokens": tokens}}
    async with answering(sse([chunk, "[DONE]"])) as url:
        _, reply = await ask(model_at(url, "groq:m"), settings=ModelSettings(max_tokens=8))
    assert reply.truncated is truncated


@pytest.mark.parametrize(
    "counts",
    [
        {"usage": {"completion_tokens": 2, "total_tokens": 15, "prompt_cache_hit_tokens": 4}},
        {
            "x_groq": {
                "usage": {"completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
            }
        },
    ],
)
async def test_usage(counts):
    counts.get("x_groq", counts)["usage"]["prompt_tokens"] = 10
    async with answering(sse([{"choices": [{"finish_reason": "stop"}], **counts}])) as url:
        assert (await ask(model_at(url, "groq:m")))[1].usage == Usage(10, 5, 4)


def split(text, cuts, unopened=False):
    tags, edges = ThinkTags(unopened), sorted(cuts)
    pieces = [text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True)]
    parts = [*map(tags.feed, pieces), tags.finish()]
    return tuple("".join(part) for part in zip(*parts, strict=True))


words = st.lists(st.sampled_from(["a", " ", "\n", "<", "</", "think", "[", "<think", "é"])).map(
    "".join
)
cuts = st.lists(st.integers(0, 60))


@given(st.sampled_from(list(TAGS)), words, words, cuts)
def test_think_tags_wherever_the_stream_is_cut(tag, thought, answer, cuts):
    assert split(f"\n{tag}{thought}{TAGS[tag]}\n{answer}", cuts) == (thought, answer.lstrip())
    assert split(f"{tag}{thought}", cuts) == (thought, "")
    assert split(f"{thought}</think>{answer}", cuts, unopened=True) == (thought, answer.lstrip())
    assert split(answer, cuts) == split(answer, cuts, unopened=True) == ("", answer)
    quoting = f"Write {tag}{thought}{TAGS[tag]}"
    assert split(quoting, cuts) == ("", quoting)


@pytest.mark.parametrize(
    ("name", "deltas"),
    [
        ("m", [{"content": "<thi"}, {"content": "nk>Hm</think>\n\nHi"}]),
        ("deepseek-r1", [{"content": "Hm</th"}, {"content": "ink>Hi"}]),
        ("deepseek-r1", [{"reasoning_content": "Hm"}, {"content": "Hi"}]),
        ("m", [{"content": [{"thinking": [{"text": "Hm"}]}, {"text": "Hi"}]}]),
    ],
)
async def test_reasoning_is_an_event(name, deltas):
    async with answering(sse([*({"choices": [{"delta": d}]} for d in deltas), "[DONE]"])) as url:
        thought, text, _ = await streamed(model_at(url, f"openai-chat:{name}"))
    assert (thought.text, text) == ("Hm", "Hi")


async def sent_back(name, delta, **fields):
    """The body of the request that follows a reply with one call."""
    server, bodies = replying([{"choices": [{"delta": delta}]}, "[DONE]"])
    async with server as url:
        _, reply = await ask(model := model_at(url, name))
        said = AssistantMessage("", reply.calls, native=reply.native)
        await ask(
            model, [UserMessage("Hi"), said, ToolResult(reply.calls[0].id, "a", "A")], **fields
        )
    return bodies[-1]


@pytest.mark.parametrize(
    ("name", "given", "returned"),
    [
        ("openai-chat:m", {"reasoning": "Hm"}, {"reasoning": "Hm"}),
        ("groq:m", {"reasoning_content": "Hm"}, {"reasoning": "Hm"}),
        ("deepseek:m", {"reasoning_content": "Hm"}, {"reasoning_content": "Hm"}),
        ("deepseek:m", {}, {"reasoning_content": ""}),
        ("mistral:m", {"reasoning_content": "Hm"}, {}),
    ],
)
async def test_reasoning_goes_back_in_the_host_s_own_field(name, given, returned):
    said = (await sent_back(name, call("a") | given))["messages"][2]
    assert {key: value for key, value in said.items() if "reason" in key} == returned


async def test_gemini_s_signature_goes_back_or_else_a_stand_in():
    signed = {"google": {"thought_signature": "signed"}}
    body = await sent_back("openai-chat:any", call("a", extra_content=signed))
    assert body["messages"][2]["tool_calls"][0]["extra_content"] == signed
    body = await sent_back("openai-chat:gemini-3.8-flash", call("a"))
    assert body["messages"][2]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


async def test_mistral():
    body = await sent_back("mistral:any", call("a"), settings=ModelSettings(seed=7))
    _, _, said, result = body["messages"]
    assert said["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == 9 and result["tool_call_id"].isalnum()
    assert body["random_seed"] == 7 and not body.keys() & {"seed", "stream_options"}


async def test_deepseek_is_asked_for_json_and_shown_the_schema(provider):
    model, schema = provider.model("deepseek:deepseek-chat"), TOOLS[0].parameters
    await ask(model, output_schema=schema)
    assert provider.seen[0].body["response_format"] == {"type": "json_object"}
    assert "JSON" in model.describe_tools((), schema)


@pytest.mark.parametrize(
    "written", ['{"name": "a", "arguments": {"k":1}}', '<function=a>{"k":1}</function>', "Sorry"]
)
async def test_a_call_that_groq_refuses_goes_to_the_loop(written):
    error = {"error": {"code": "tool_use_failed", "failed_generation": written}}
    for body, status in [(json.dumps(error), 400), (sse([error]), 200)]:
        async with answering(body, status) as url:
            if written == "Sorry":
                with pytest.raises(ModelUnavailableError):
                    await ask(model_at(url, "groq:m"))
            else:
                (made,) = (await ask(model_at(url, "groq:m")))[1].calls
                assert made == ToolCall(made.id, "a", '{"k":1}')


SAID = {"choices": [{"delta": {"content": "Hi"}}]}
WHOLE = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
COUNTED = {"choices": [], "usage": {"prompt_tokens": 3.0, "completion_tokens": 1.0}}


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (json.dumps(WHOLE), "text/event-stream"),
        (events(SAID, WHOLE), "application/json"),
        (events({"choices": [{"delta": {}, **WHOLE["choices"][0]}]}), "text/event-stream"),
        (events(SAID, COUNTED), "text/event-stream"),
    ],
)
async def test_a_reply_is_read_once_however_it_is_framed(body, kind):
    async with answering(body, kind=kind) as url:
        assert (await ask(model_at(url, "openai-chat:m")))[0] == "Hi"


@pytest.mark.parametrize(
    "failure",
    [
        'data: {"object": "error", "message": "Out of memory", "code": 500}',
        'error: {"message": "Out of memory", "code": 500}',
    ],
)
async def test_half_a_reply_and_an_error_is_no_answer(failure):
    async with answering(f"{events(SAID)}{failure}\n\ndata: [DONE]\n\n") as url:
        with pytest.raises(ModelUnavailableError, match="Out of memory"):
            await ask(model_at(url, "openai-chat:m"))


@pytest.mark.parametrize("text", ["</think>\n\nHi", "<think>a</think>\n<think>b</think> Hi"])
async def test_what_is_left_of_think_tags(text):
    assert (await read(*[{"content": letter} for letter in text]))[0] == "Hi"


async def test_a_parameter_that_claude_would_refuse_has_a_stand_in():
    keys = {"größe": {}, "$top": {}, "top": {}, "名前": {"description": "Whose."}}
    tools = [ToolSpec("a", "", {"type": "object", "properties": keys, "required": ["größe"]})]
    given = call("a", '{"grosse":1.10,"top_2":2,"top":3,"value":"Ada"}', id="1")
    server, bodies = replying([{"choices": [{"delta": given, "finish_reason": "tool_calls"}]}])
    async with server as url:
        _, reply = await ask(model_at(url, "openrouter:anthropic/claude-sonnet-4.6"), tools=tools)
    sent = bodies[0]["tools"][0]["function"]["parameters"]
    assert (list(sent["properties"]), sent["required"]) == (
        ["grosse", "top_2", "top", "value"],
        ["grosse"],
    )
    assert sent["properties"]["value"]["description"] == "(名前) Whose."
    assert reply.calls[0].arguments == '{"größe":1.10,"$top":2,"top":3,"名前":"Ada"}'


@pytest.mark.parametrize(
    ("words", "sees"), [("m is not a multimodal model", False), ("Invalid image data", True)]
)
async def test_a_results_text_is_sent_when_its_image_is_refused(words, sees):
    bodies = []

    async def handler(request):
        bodies.append(await request.text())
        if "image_url" in bodies[-1]:
            return web.json_response({"error": {"message": words}}, status=400)
        return web.json_response(WHOLE)

    result = ToolResult("1", "a", "Total: 30", images=(Image("data:image/png;base64,AAAA"),))
    history = [UserMessage("Hi"), AssistantMessage("", (ToolCall("1", "a", "{}"),)), result]
    async with serving(handler) as url:
        model = model_at(url, "openai-chat:m")
        await ask(model, history)
        await ask(model, [*history, AssistantMessage("30"), UserMessage("Thanks")])
    assert len(bodies) == 3 and model.profile.images is sees
    assert all("Total: 30" in body and "was left out" in body for body in bodies[1:])
