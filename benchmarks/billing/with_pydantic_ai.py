# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "pydantic-ai-slim[openai,anthropic,google]==2.85.0",
#     "openai==3.77.0", "anthropic==2.25.0", "google-genai==3.12.0",
# ]
# ///
"""Pydantic AI. Every form but the plain one turns on its `cache` setting."""

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from .rules import LONG
from .workloads import MODELS, POLICY, TOOLS, now

FORMS = ["plain", "cached", "append", "state"]


def value() -> str:
    return now.value


def start(form, name, url, long):
    if form == "plain" and long:
        return None
    kind, provider, url = {
        "openai": (OpenAIResponsesModel, OpenAIProvider, f"{url}/v1"),
        "anthropic": (AnthropicModel, AnthropicProvider, url),
        "google": (GoogleModel, GoogleProvider, url),
    }[MODELS[name]]
    model = kind(name, provider=provider(base_url=url, api_key="none"))
    settings = {} if form == "plain" else {"cache": LONG[MODELS[name]] if long else True}
    agent = Agent(model, instructions=POLICY, tools=TOOLS, model_settings=settings)
    if form == "state":
        agent.state(authority="user")(value)
    elif form == "append":
        agent.instructions(name="value", on_change="append")(value)
    else:
        agent.instructions(value)

    def open_session():
        history = []

        async def turn(text):
            history[:] = (await agent.run(text, message_history=history)).all_messages()

        return turn

    return open_session
