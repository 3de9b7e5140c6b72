"""Every request passes its maker's types and rules, and says what it was meant to."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuecard.core.messages import (
    AssistantMessage,
    Attachment,
    Image,
    Native,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from cuecard.models import ModelSettings
from cuecard.tools.shapes import shape_of
from tests.models import sdk_types
from tests.models.helpers import MODELS, ONE_PER_API, TOOLS, ask, strict_provider, turn
from tests.models.strict import ANSWER, ARGUMENTS

every_model = pytest.mark.parametrize("name", MODELS)
every_api = pytest.mark.parametrize("name", ONE_PER_API)


@every_model
async def test_text_parallel_calls_and_usage(provider, name):
    text, reply = await ask(provider.model(name), "CALL a b", tools=TOOLS, cache_key="k" * 99)
    assert text == ANSWER
    assert [(c.name, c.arguments) for c in reply.calls] == [("a", ARGUMENTS), ("b", ARGUMENTS)]
    assert len({call.id for call in reply.calls}) == 2
    assert reply.usage == Usage(100, 9, 60, 0 if "gemini" in name else 30)
    assert provider.seen[0].instructions == ["Be brief."]
    assert ("prompt_cache_key" in provider.seen[0].body) == (name[:6] == "openai" and "gpt" in name)


@pytest.mark.parametrize("name", ONE_PER_API[1:])
async def test_reasoning_goes_back_only_to_its_own_agent_and_model(provider, name):
    model, history = provider.model(name), []
    await turn(model, history, "CALL a b")
    await turn(model, history, "Thanks")
    assert [seen.reasoning for seen in provider.seen] == [0, 1, 2]
    await turn(model, history.copy(), "Next", agent="other")
    await turn(provider.model(name + "-next"), history.copy(), "Next")
    assert [seen.reasoning for seen in provider.seen[3:]] == [0, 0]


@pytest.mark.parametrize("name", ONE_PER_API[1:])
async def test_reasoning_survives_a_new_call_id_but_not_a_lost_call(provider, name):
    model = provider.model(name)
    text, reply = await ask(model, "CALL a")
    renamed = (ToolCall("new", "a", ARGUMENTS),)
    said = AssistantMessage(text, renamed, native=reply.native)
    await ask(model, [UserMessage("CALL a"), said, ToolResult("new", "a", "done")])
    said = AssistantMessage(text, native=reply.native)
    await ask(model, [UserMessage("CALL a"), said, UserMessage("Well?")])
    assert [seen.reasoning for seen in provider.seen] == [0, 1, 0]


async def test_one_history_goes_to_every_model_in_turn(provider):
    history = []
    for name in MODELS * 2:
        assert await turn(provider.model(name), history, "CALL a b") == ANSWER
    assert len(provider.seen[-1].user_texts) == 2 * len(MODELS)


texts = st.sampled_from(["", " \n", "Hello", 'a "quote" \x00 é', "lone \udc80"])
calls = st.lists(
    st.tuples(
        st.sampled_from(["call_1", "functions.a:0", "x" * 90, "é"]),
        st.sampled_from(["a", "gone", "no such.tool", "", "7"]),
        st.sampled_from(["", "{}", "[1]", '{"key": ', "null", '{"key": "\udc80"}', ARGUMENTS]),
    ),
    max_size=3,
)


@st.composite
def histories(draw):
    history = []
    for _ in range(draw(st.integers(0, 5))):
        if draw(st.booleans()):
            history.append(UserMessage(draw(texts)))
            continue
        made = [
            ToolCall(f"{i}{len(history)}{n}", *rest) for n, (i, *rest) in enumerate(draw(calls))
        ]
        native = draw(st.sampled_from([None, Native("elsewhere", "other", [1])]))
        history.append(AssistantMessage(draw(texts), tuple(made), native=native))
        status = draw(st.sampled_from(["done", "interrupted"]))
        history += [ToolResult(call.id, call.name, draw(texts), status) for call in made]
    if not history or isinstance(history[-1], AssistantMessage):
        history.append(UserMessage(draw(texts)))
    return history


@settings(max_examples=30)
@given(histories(), texts, st.sampled_from([(), TOOLS]))
async def test_any_history_is_accepted(history, system, tools):
    async with strict_provider() as provider:
        for name in MODELS:
            model = provider.model(name)
            late = "Late \udc80" if system and await model.takes_late_system() else ""
            assert (await ask(model, history, system=system, late=late, tools=tools))[0] == ANSWER


@every_model
async def test_a_hidden_tool_is_not_on_offer(provider, name):
    model, history = provider.model(name), []
    for hidden in ["b", "", "bc", "c", "abc", ""]:
        await turn(model, history, "CALL a", hidden=frozenset(hidden))
        for seen in provider.seen[-2:]:
            assert seen.tools == [tool for tool in "abc" if tool not in hidden]
    if name in ONE_PER_API:
        assert len({json.dumps(seen.body["tools"]) for seen in provider.seen}) == 1
        assert provider.seen[-1].reasoning == (0 if "chat" in name else 11)


@every_api
async def test_images_are_sent_and_files_are_not(provider, name):
    images = (Image("data:image/png;base64,aGk="), Image("https://example.com/a.webp?size=2"))
    message = UserMessage("Look", images, (Attachment("big.txt", "not for sending"),))
    await ask(provider.model(name), [UserMessage("", images[:1]), message])
    sent = json.dumps(provider.seen[0].body)
    assert sent.count("aGk=") == sent.count("image/png") == 2
    assert images[1].url in sent and "not for sending" not in sent


@pytest.mark.parametrize(
    "name", ["openai-chat:gpt-5.5", *ONE_PER_API[1:], "anthropic:claude-haiku-4-5", "ollama:x"]
)
async def test_settings_are_sent(provider, name):
    chosen = ModelSettings(max_tokens=4321, reasoning="low", stop=("END",), seed=77)
    await ask(provider.model(name), settings=chosen)
    sent = json.dumps(provider.seen[0].body)
    assert "4321" in sent
    assert ("2048" if "haiku" in name else '"low"') in sent.lower()
    assert ("END" in sent) != name.startswith("openai:")
    assert ("77" in sent) != name.startswith(("openai:", "anthropic"))


async def test_a_setting_that_an_api_lacks_is_reported_once(provider, caplog):
    model = provider.model("openai:gpt-4.1")
    for _ in range(2):
        await ask(model, settings=ModelSettings(seed=0, temperature=0, top_p=0.5))
    assert caplog.messages == ["openai:gpt-4.1 has no setting 'seed', so it is left out."]
    assert (provider.seen[0].body["temperature"], provider.seen[0].body["top_p"]) == (0, 0.5)


@pytest.mark.parametrize(
    ("name", "wanted", "sent"),
    [
        ("openai:gpt-6.1-sol", "none", '"effort": "low"'),
        ("openai:gpt-5-mini", "none", '"effort": "minimal"'),
        ("openai:gpt-5.5", "minimal", '"effort": "low"'),
        ("anthropic:claude-sonnet-5-6", "none", '"effort": "low"'),
        ("anthropic:claude-opus-4-8", "minimal", '"effort": "low"'),
        ("openai-chat:gpt-5.6-sol", "max", '"xhigh"'),
        ("openai:gpt-5.5", "max", '"xhigh"'),
        ("openai:gpt-5.4-pro", "low", '"medium"'),
        ("openai:gpt-5-pro", "low", '"high"'),
        ("anthropic:claude-sonnet-4-6", "xhigh", '"max"'),
        ("gemini:gemma-4-31b-it", "low", '"HIGH"'),
        ("gemini:gemini-flash-latest", "none", '"LOW"'),
        ("gemini:gemini-3.5-flash", "none", '"MINIMAL"'),
        ("gemini:gemini-3.8-flash", "max", '"HIGH"'),
        ("gemini:gemini-2.5-pro", "none", '"thinkingBudget": 1024'),
    ],
)
async def test_an_effort_that_a_model_lacks_becomes_the_nearest(
    provider, caplog, name, wanted, sent
):
    await ask(provider.model(name), settings=ModelSettings(reasoning=wanted))
    assert sent in json.dumps(provider.seen[0].body)
    assert f"has no reasoning effort '{wanted}'" in caplog.text


@pytest.mark.parametrize("name", ["openai:gpt-6.1-sol", "anthropic:claude-sonnet-5-6"])
async def test_a_model_that_refuses_a_temperature_is_sent_none(provider, caplog, name):
    await ask(provider.model(name), settings=ModelSettings(temperature=0, top_p=0.5))
    assert not provider.seen[0].body.keys() & {"temperature", "top_p"}
    assert "has no setting 'temperature'" in caplog.text


@pytest.mark.parametrize("name", ["openai:gpt-4.1", "openai-chat:gpt-5.4", "openai-chat:gpt-6-sol"])
async def test_an_effort_that_would_be_refused_is_not_sent(provider, caplog, name):
    await ask(provider.model(name), tools=TOOLS, settings=ModelSettings(reasoning="high"))
    assert "high" not in str(provider.seen[0].body) and "reasoning" in caplog.text


async def test_extra_is_merged_object_by_object(provider):
    extra = {"generationConfig": {"topK": 3}, "systemInstruction": None}
    await ask(provider.model(ONE_PER_API[3]), settings=ModelSettings(seed=1, extra=extra))
    assert provider.seen[0].body["generationConfig"] == {"seed": 1, "topK": 3}
    assert provider.seen[0].instructions == []


async def test_a_thinking_budget_waits_for_the_next_turn(provider):
    model, low = provider.model("anthropic:claude-haiku-4-5"), ModelSettings(reasoning="low")
    foreign = [AssistantMessage(calls=(ToolCall("1", "a", "{}"),)), ToolResult("1", "a", "done")]
    await ask(model, [UserMessage("Go"), *foreign], settings=low)
    await turn(model, [], "CALL a", settings=low)
    kinds = [seen.body["thinking"]["type"] for seen in provider.seen]
    assert kinds == ["disabled", "enabled", "enabled"]


@dataclass
class Place:
    city: str
    kind: Literal["town", "port"] = "town"


@dataclass
class Trip:
    stops: list[Place]
    note: str | None = None


@dataclass
class Scores:
    by_name: dict[str, int]
    anything: Any


@dataclass
class Tree:
    children: list["Tree"] = field(default_factory=list)


@every_model
@pytest.mark.parametrize("tools", [(), TOOLS])
async def test_a_schema_is_enforced_or_else_described(provider, name, tools):
    model = provider.model(name)
    for kind, word in [(Trip, "city"), (Scores, "by_name"), (Tree, "children")]:
        schema = shape_of(kind).schema
        await ask(model, output_schema=schema, tools=tools)
        sent = json.dumps(provider.seen[-1].body)
        assert word in sent + model.describe_tools(tools, schema)
        if kind is Scores:
            assert '"additionalProperties": false' not in sent  # it would allow only {}
        if kind is Trip and name in ONE_PER_API:
            assert word in sent and ("gemini" in name or '"additionalProperties": false' in sent)
            assert not model.describe_tools(tools, schema)


async def test_an_unknown_server_is_not_held_to_a_schema_while_it_may_call_tools(provider):
    model, schema = provider.model("ollama:x"), shape_of(Trip).schema
    await ask(model, output_schema=schema, tools=TOOLS)
    await ask(model, output_schema=schema)
    assert ["response_format" in seen.body for seen in provider.seen] == [False, True]


async def test_a_request_of_several_megabytes(provider, recwarn):
    await ask(provider.model(ONE_PER_API[0]), "x" * 2**22)
    assert len(provider.seen[0].asked) == 2**22
    assert not [w for w in recwarn if "large body" in str(w.message)]


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
def test_the_check_against_sdk_types_can_fail(api):
    history = {"responses": "input", "gemini": "contents"}.get(api, "messages")
    part = {"role": "user", **({"parts": []} if api == "gemini" else {"content": "Hi"})}
    base = {} if api == "gemini" else {"model": "m", "stream": True}
    base |= {"max_tokens": 1} if api == "anthropic" else {}
    sdk_types.check(api, {**base, history: [part]})
    with pytest.raises((AssertionError, ValueError)):
        sdk_types.check(api, {**base, history: [{**part, "colour": "red"}]})
