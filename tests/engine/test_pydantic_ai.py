"""The prompt inside Pydantic AI's own loop."""

from dataclasses import replace

import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel as AnyModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from cuecard import Agent, tool
from cuecard.core.errors import ConfigError
from cuecard.engine.pydantic_ai import CuecardPrompt
from tests.models.helpers import KEY

DESK = Agent("desk", "Refund up to $50.", guidance=["I am Ada.", "It is {now}."])


def find(key: str) -> str:
    """Find an order."""
    return "Packed."


async def converse(provider, name):
    async with anthropic.AsyncAnthropic(base_url=provider.url, api_key=KEY) as client:
        agent = pydantic_ai.Agent(
            AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client)),
            instructions="Theirs.",
            tools=[find],
            capabilities=[CuecardPrompt(DESK, state=lambda ctx: {"now": ctx.deps})],
            model_settings={"cache": True, "max_tokens": 1000},
        )
        stored = b"[]"
        for minute, text in enumerate(["Hello", "And?", "CALL find", "Bye"]):
            history = ModelMessagesTypeAdapter.validate_json(stored)
            result = await agent.run(text, deps=f"9:0{minute}", message_history=history)
            stored = result.all_messages_json()


@pytest.mark.parametrize(("name", "lost"), [("claude-opus-4-8", 0), ("claude-sonnet-5-6", 1)])
async def test_a_clock_goes_late_and_only_the_current_one_is_seen(provider, name, lost):
    await converse(provider, name)
    assert provider.seen[-1].reasoning == 4 - lost
    leading = provider.seen[1].instructions[0]
    assert "Refund up to $50." in leading and "Theirs." in leading and "It is" not in leading
    assert [seen.instructions for seen in provider.seen[1:]] == [
        [leading, f"It is 9:0{minute}."] for minute in (1, 2, 2, 3)
    ]


async def test_all_leads_on_a_model_that_takes_no_late_message(provider):
    await converse(provider, "claude-haiku-4-5")
    [leading] = provider.seen[-1].instructions
    assert leading.endswith("It is 9:03.") and leading.count("It is") == 1


async def test_the_agent_s_tools_must_be_there_and_its_guards_hold():
    guarded = tool(when=lambda ctx: ctx.deps)(find)
    prompt, model = CuecardPrompt(Agent("desk", tools=[guarded])), AnyModel(call_tools=[])
    for is_open in (True, False):
        await pydantic_ai.Agent(model, tools=[find], capabilities=[prompt]).run("Hi", deps=is_open)
        assert len(model.last_model_request_parameters.function_tools) == is_open

    with pytest.raises(ConfigError, match="lacks: find"):
        await pydantic_ai.Agent(model, capabilities=[prompt]).run("Hi", deps=True)


def test_a_tagged_block_is_refused():
    with pytest.raises(ConfigError, match="Choose another placement"):
        CuecardPrompt(replace(DESK, placement="user"))


async def test_on_openai_too(provider):
    async with openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key=KEY) as client:
        model = OpenAIChatModel("gpt-4.1", provider=OpenAIProvider(openai_client=client))
        prompt = CuecardPrompt(DESK, state=lambda ctx: {"now": ctx.deps})
        agent, history = pydantic_ai.Agent(model, capabilities=[prompt]), []
        for now in ("9:00", "9:01", "9:02"):
            history = (await agent.run("Hello", deps=now, message_history=history)).all_messages()
    *leading, late = provider.seen[2].instructions
    assert (leading, late) == (provider.seen[1].instructions[:-1], "It is 9:02.")
    assert provider.seen[2].body["messages"][-1] == {"role": "system", "content": late}
