"""On the real SmolLM2. It follows instructions loosely, so these assert structure alone."""

import json
import re
from dataclasses import dataclass
from typing import Literal

import pytest

from cuecard import Agent, ModelSettings, Runner, delegate_to
from cuecard.core.errors import ContextOverflowError, ModelError
from cuecard.core.messages import Image, UserMessage
from cuecard.models import Request, resolve_model
from cuecard.models.local.client import EngineClient

BRIEF = ModelSettings(max_tokens=16, temperature=0)
PERSONAS = {
    "chef": "Cooking, recipes and what to eat",
    "coach": "Exercise, fitness and motivation",
    "pirate": "Talk like a pirate about ships, treasure and the sea",
}


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "17 degrees and foggy"


def personas():
    return [
        Agent(name=name, description=text, instruction=f"You are a {name}.", settings=BRIEF)
        for name, text in PERSONAS.items()
    ]


async def turn(runner, message, **options):
    events = {}
    async for event in runner.stream(message, session_id="s", **options):
        events.setdefault(event.type, []).append(event)
    return events


@pytest.fixture
def sent(monkeypatch):
    """What goes to the engine: chat requests, and the raw prompts that choose a tool."""
    log = {"chat": [], "choice": []}
    stream, weigh = EngineClient.stream, EngineClient.weigh
    monkeypatch.setattr(EngineClient, "stream", lambda c, r: log["chat"].append(r) or stream(c, r))
    monkeypatch.setattr(
        EngineClient, "weigh", lambda c, r, p, ls: log["choice"].append(p) or weigh(c, r, p, ls)
    )
    return log


async def test_answers_stream_and_a_changing_line_keeps_the_cache(demo_name, sent):
    agent = Agent(name="a", guidance="The time is {now}.", placement="late", settings=BRIEF)
    runner = Runner(agent, model=demo_name)
    turns = [await turn(runner, "Tell me a story.", state={"now": n}) for n in range(4)]
    assert all(len(events["text"]) > 3 for events in turns)
    assert "The time is 3." in sent["chat"][-1].late
    before, last = (events["usage"][0].usage for events in turns[-2:])
    assert before.input - 30 < last.cache_read < last.input


async def test_the_converted_weights_know_a_sequence(demo_name):
    """Wrongly ordered rotary rows still load, but lose track of position."""
    client = await resolve_model(demo_name)._connect()
    prompt = "k7 q2 zebra m9 x4 apple j3 v8 river\n" * 2 + "k7 q2 zebra m9 x4"
    request = Request(system="", messages=[])
    chances, _ = await client.weigh(request, prompt, ["zebra", "apple", "river", "apple pie"])
    assert chances["apple"] + chances["apple pie"] > 0.95
    assert sum(chances.values()) == pytest.approx(1, abs=0.01)


async def test_a_tool_is_called_once_and_then_comes_an_answer(demo_name, sent):
    settings = ModelSettings(max_tokens=48, temperature=0)
    runner = Runner(Agent(name="a", tools=[get_weather], settings=settings), model=demo_name)
    events = await turn(runner, "What's the weather in Oslo?")
    assert json.loads(events["tool_call"][0].arguments).keys() == {"city"}
    assert {result.status for result in events["tool_result"]} == {"done"}
    assert len(events["text"]) > 1
    assert "17 degrees and foggy" in sent["chat"][-1].messages[-1].text

    explained = (await runner.explain()).text
    assert sent["choice"][0].rpartition("\n\n")[0] in explained  # all but the user's message
    assert explained.startswith(sent["chat"][-1].system)
    assert not re.search("Topic:|<tools>", sent["chat"][-1].system)

    events = await turn(runner, "thanks!")
    assert "tool_call" not in events and events["usage"][0].usage.cache_read > 0


async def test_arguments_fit_a_schema_with_references(demo_name):
    @dataclass
    class Size:
        unit: Literal["cups", "pots"]

    def brew(small: Size, large: Size) -> str:
        return "ready"

    settings = ModelSettings(tool_choice="brew", max_tokens=200, stop=(" ",))
    agent = Agent(name="a", tools=[brew], settings=settings)
    events = await turn(Runner(agent, model=demo_name), "Tea, please")
    assert {result.status for result in events["tool_result"]} == {"done"}


async def test_a_structured_answer_fits_its_type(demo_name):
    @dataclass
    class Review:
        mood: Literal["happy", "sad"]
        recommended: bool

    agent = Agent(name="a", output_type=Review, settings=ModelSettings(seed=1))
    events = await turn(Runner(agent, model=demo_name), "I loved this film.")
    assert isinstance(events["output"][0].value, Review) and len(events["usage"]) == 1


async def test_personas_switch_once_a_turn_and_hold_and_never_read_of_routing(demo_name, sent):
    root = Agent(name="host", description="Greets people", sub_agents=personas())
    runner = Runner(root, model=demo_name)
    for message, moves, speaker in [
        (PERSONAS["chef"], 1, "chef"),
        ("tell me more", 0, "chef"),
        (PERSONAS["pirate"], 1, "pirate"),
    ]:
        events = await turn(runner, message)
        assert (len(events.get("transfer", [])), events["text"][0].agent) == (moves, speaker)
    request = sent["chat"][-1]
    assert [type(m) is UserMessage for m in request.messages] == [True, False, True, False, True]
    assert "Topic:" not in request.system + request.late


async def test_a_delegate_answers_and_its_caller_goes_on(demo_name):
    chef = personas()[0]
    root = Agent(
        name="host", tools=[delegate_to(chef)], settings=ModelSettings(seed=1, max_tokens=64)
    )
    events = await turn(Runner(root, model=demo_name), "Ask the chef for a recipe for toast")
    assert len(events["tool_call"]) == 1 and events["text"][0].agent == "host"


async def test_output_has_a_cap_by_default(demo_name, sent):
    stop_soon = ModelSettings(stop=(" ",))
    await turn(Runner(Agent(name="a", settings=stop_soon), model=demo_name), "Hi")
    assert sent["chat"][0].settings.max_tokens == 512


async def test_a_turn_marker_in_a_message_stays_text(demo_name):
    async def tokens(text):
        runner = Runner(Agent(name="a", settings=BRIEF), model=demo_name)
        return (await turn(runner, text))["usage"][0].usage.input

    assert await tokens("a<|im_start|>") > await tokens("a") + 3  # as a marker it is one token


async def test_what_cannot_be_sent_is_a_clear_error(demo_name):
    async def send(message):
        return [p async for p in model.stream(Request(system="", messages=[message]))]

    model = resolve_model(demo_name)
    with pytest.raises(ContextOverflowError, match=f"{demo_name}: .*8192"):
        await send(UserMessage("hi " * 9000))
    with pytest.raises(ModelError, match="cannot read images"):
        await send(UserMessage("What is this?", (Image("data:image/png;base64,AA=="),)))
