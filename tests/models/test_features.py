"""Files, forced calls, web search and visible reasoning, on every API."""

import json

import pytest

from cuecard import Agent, Runner
from cuecard.core.errors import ConfigError, ContentRefusedError, LayoutRejectedError
from cuecard.core.messages import AssistantMessage, Image, Pdf, ToolCall, ToolResult, UserMessage
from cuecard.models import ModelSettings
from tests.models import sdk_types
from tests.models.helpers import MODELS, ONE_PER_API, TOOLS, ask, model_at, replying, streamed, turn
from tests.models.strict import ANSWER

CHAT, RESPONSES, CLAUDE, GEMINI = ONE_PER_API
PICTURE = Image("data:image/png;base64,cG5n", "chart.png")
DOCUMENT = Pdf("data:application/pdf;base64,cGRm", "bill.pdf")
WITH_FILES = [
    UserMessage("Go"),
    AssistantMessage(calls=(ToolCall("1", "a", "{}"), ToolCall("2", "b", "{}"))),
    ToolResult("1", "a", "", images=(PICTURE,), pdfs=(DOCUMENT,)),
    ToolResult("2", "b", "Nothing"),
]


@pytest.mark.parametrize("name", [name for name in MODELS if "ollama" not in name])
async def test_files_from_tools_and_users_reach_the_model(provider, name):
    asked = UserMessage("And this?", (PICTURE,), pdfs=(DOCUMENT,))
    await ask(provider.model(name), WITH_FILES, tools=TOOLS)
    await ask(provider.model(name), [*WITH_FILES, AssistantMessage("Seen"), asked], tools=TOOLS)
    for count, seen in enumerate(provider.seen, 1):
        assert str(seen.body).count("cG5n") == str(seen.body).count("cGRm") == count


async def test_a_model_is_told_of_a_file_that_it_cannot_read(provider, caplog):
    model = provider.model("groq:openai/gpt-oss-20b")
    await ask(model, WITH_FILES, tools=TOOLS)
    result = provider.seen[0].body["messages"][3]["content"]
    assert "An image (chart.png) was left out" in result and "A PDF (bill.pdf) was left" in result
    assert "base64" not in str(provider.seen[0].body) and "cannot read PDFs" in caplog.text
    with pytest.raises(ContentRefusedError, match="cannot read PDFs"):
        await ask(model, [UserMessage("Sum this up", pdfs=(DOCUMENT,))])


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_a_pdf_at_an_address(provider, name):
    asked = [UserMessage("Read", pdfs=(Pdf("https://example.com/a.pdf"),))]
    if name == CHAT:
        with pytest.raises(ContentRefusedError, match="needs the file itself"):
            await ask(provider.model(name), asked)
    else:
        await ask(provider.model(name), asked)
        assert "https://example.com/a.pdf" in str(provider.seen[0].body)


def choice_in(body):
    return body.get("tool_choice") or body.get("toolConfig", {}).get("functionCallingConfig")


@pytest.mark.parametrize("name", [CHAT, RESPONSES, "anthropic:claude-opus-4-8", GEMINI])
@pytest.mark.parametrize(
    ("choice", "hidden", "offered"),
    [("required", "", "abc"), ("required", "c", "ab"), ("b", "", "b"), ("b", "c", "b")],
)
async def test_a_call_is_demanded_once_a_turn(provider, name, choice, hidden, offered):
    model, history, settings = provider.model(name), [], ModelSettings(tool_choice=choice)
    for _ in range(2):
        await turn(model, history, "CALL b", settings=settings, hidden=frozenset(hidden))
    assert [seen.must_call for seen in provider.seen] == [True, False] * 2
    assert provider.seen[0].tools == list(offered) and "a" in provider.seen[1].tools


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_calls_can_be_forbidden(provider, name):
    await ask(provider.model(name), tools=TOOLS, settings=ModelSettings(tool_choice="none"))
    await ask(provider.model(name), settings=ModelSettings(tool_choice="required"))
    assert provider.seen[0].tools == [] and not choice_in(provider.seen[1].body)


async def test_a_choice_that_cannot_be_sent_is_reported(provider, caplog):
    await ask(provider.model(CLAUDE), tools=TOOLS, settings=ModelSettings(tool_choice="b"))
    await ask(provider.model(CHAT), tools=TOOLS, settings=ModelSettings(tool_choice="requierd"))
    assert provider.seen[0].tools == ["b"] and not any(choice_in(s.body) for s in provider.seen)
    assert "cannot be made to call" in caplog.text and "Did you mean 'required'" in caplog.text


async def test_each_agent_of_a_turn_is_made_to_call(provider):
    handed = [AssistantMessage("", (ToolCall("1", "go", "{}"),), "desk"), ToolResult("1", "go", "")]
    fields = {"tools": TOOLS, "settings": ModelSettings(tool_choice="required")}
    for agent in ("billing", "desk"):
        await ask(provider.model(CHAT), [UserMessage("Hi"), *handed], agent=agent, **fields)
    assert [seen.must_call for seen in provider.seen] == [True, False]


@pytest.mark.parametrize("name", ONE_PER_API[2:])
async def test_reasoning_reaches_the_caller_apart_from_the_answer(provider, name):
    agent = Agent("main", model=provider.model(name), settings=ModelSettings(reasoning="low"))
    events = [event async for event in Runner(agent).stream("Hi")]
    assert [(e.agent, e.text) for e in events if e.type == "reasoning"] == [("main", "Hm")]
    assert "".join(event.content for event in events) == ANSWER


def claude_says(stop, *blocks):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 10}}}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
    return [*events, end, {"type": "message_stop"}]


def gemini_says(*parts, **more):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5}
    return [{"candidates": [{"content": {"parts": parts}, **more}], "usageMetadata": usage}]


PAGE = {"url": "https://example.com/cup", "title": "The cup"}
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
CITED = {
    "type": "web_search_result_location",
    "cited_text": "Spain",
    "encrypted_index": "x",
    **PAGE,
}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
ITEMS = [
    {"type": "reasoning", "id": "r", "encrypted_content": "x", "summary": []},
    {"type": "web_search_call", "id": "s1", "status": "completed", "action": {"type": "search"}},
    {"type": "message", "id": "m", "content": [{"text": "Spain.", "annotations": [PAGE, PAGE]}]},
]
SEARCHES = {
    "openrouter:a/b": [
        {"choices": [{"delta": {"reasoning": "Hm"}}]},
        {"choices": [{"delta": {"content": "Spain.", "annotations": [{"url_citation": PAGE}]}}]},
        "[DONE]",
    ],
    RESPONSES: [
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
        {"type": "response.completed", "response": {"status": "completed", "output": ITEMS}},
    ],
    CLAUDE: claude_says(
        "end_turn",
        [{"type": "thinking"}, {"thinking": "Hm"}, {"signature": "x"}],
        [SEARCH, {"partial_json": '{"query": "cup"}'}],
        [FOUND],
        [{"type": "text"}, {"citation": CITED}, {"text": "Spain."}],
    ),
    GEMINI: gemini_says(
        {"text": "Hm", "thought": True},
        {"toolCall": {"id": "s1"}, "thoughtSignature": "eA=="},
        {"text": "Spain."},
        finishReason="STOP",
        groundingMetadata={"groundingChunks": [{"web": {"uri": PAGE["url"], "title": "The cup"}}]},
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
async def test_web_search_stands_beside_the_tools_and_cites(name):
    def lookup(key: str) -> str:
        return key

    server, bodies = replying(SEARCHES[name])
    async with server as url:
        model, settings = model_at(url, name), ModelSettings(web_search=True, reasoning="low")
        runner = Runner(Agent("main", tools=[lookup], model=model, settings=settings))
        events = [event async for event in runner.stream("Who won?", session_id="s")]
        assert await runner.run("Sure?", session_id="s") == "Spain."
    assert [{"url": e.url, "title": e.title} for e in events if e.type == "citation"] == [PAGE]
    assert [event.text for event in events if event.type == "reasoning"] == ["Hm"]
    tools = json.dumps([bodies[0]["tools"], bodies[0].get("plugins")])
    assert "lookup" in tools and any(word in tools for word in ("web_search", "Search", '"web"'))
    if model.api != "chat":
        assert "s1" in str(bodies[1])
        sdk_types.check(model.api, bodies[1])


@pytest.mark.parametrize("name", ["groq:m", "gemini:gemini-2.5-pro"])
async def test_a_search_that_cannot_be_had_is_an_error(provider, name):
    with pytest.raises(ConfigError, match="search"):
        await ask(provider.model(name), tools=TOOLS, settings=ModelSettings(web_search=True))


PAUSED = {
    CLAUDE: claude_says("pause_turn", [{"type": "text"}, {"text": "One "}], [SEARCH]),
    GEMINI: gemini_says({"text": "One "}, finishReason="CONTINUATION", continuationToken="s1"),
}
ENDED = {
    CLAUDE: claude_says("end_turn", [FOUND], [{"type": "text"}, {"text": "two"}]),
    GEMINI: gemini_says({"text": "two"}, finishReason="STOP"),
}


@pytest.mark.parametrize("name", PAUSED)
async def test_a_paused_reply_is_continued(name):
    server, bodies = replying(PAUSED[name], PAUSED[name], ENDED[name])
    async with server as url:
        text, reply = await ask(model_at(url, name))
    assert (text, reply.truncated, reply.usage.output) == ("One One two", False, 15)
    assert [str(body).count("'s1'") for body in bodies] == [0, 1, 2 if name == CLAUDE else 1]
    server, bodies = replying(PAUSED[name])
    async with server as url:
        assert (await streamed(model_at(url, name)))[-1].truncated and len(bodies) == 11


@pytest.mark.parametrize("name", [GEMINI, "anthropic:claude-sonnet-5", "ollama:x", "groq:gpt-oss"])
async def test_a_late_message_is_not_sent_where_it_would_be_lost(provider, name):
    with pytest.raises(LayoutRejectedError):
        await ask(provider.model(name), late="Late")
    assert not provider.seen


@pytest.mark.parametrize("name", [RESPONSES, CLAUDE])
async def test_writes_with_the_longer_lifetime_are_counted(provider, name):
    replies = [
        (await ask(provider.model(name), settings=ModelSettings(cache=cache)))[1]
        for cache in ("long", "short")
    ]
    assert [reply.usage.cache_write_long for reply in replies] == [30, 0]


async def test_a_tagged_block_after_a_tool_joins_the_question(provider):
    block = UserMessage("<block>", origin="runtime")
    history = [*WITH_FILES[:2], ToolResult("1", "a", "A"), WITH_FILES[3], block]
    await ask(provider.model("openai-chat:unknown"), history, block="<block>")
    assert provider.seen[0].user_texts == ["Go\n\n<block>"]
