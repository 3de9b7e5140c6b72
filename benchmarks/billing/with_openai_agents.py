# /// script
# requires-python = ">=3.11"
# dependencies = ["openai-agents[litellm]==0.30.0", "litellm==1.115.1"]
# ///
"""OpenAI Agents SDK, with LiteLLM for Claude and Gemini.

"cached" has LiteLLM mark Claude's system message and last message. "input" also moves the value
out of the instructions, into the turn's input or a tool's result whenever it has changed.
"""

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool
from agents.extensions.models.litellm_model import LitellmModel
from openai import AsyncOpenAI

from .workloads import MODELS, POLICY, TOOLS, now

FORMS = ["plain", "cached", "input"]


def start(form, name, url, long):
    provider, settings = MODELS[name], ModelSettings()
    if (form == "plain" and long) or (form == "cached" and provider != "anthropic" and not long):
        return None
    if provider == "openai":
        model = OpenAIResponsesModel(name, AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
        settings = ModelSettings(
            extra_body={"prompt_cache_options": {"ttl": "12h"}} if long else {}
        )
    elif provider == "google":
        model = LitellmModel(f"gemini/{name}", base_url=f"{url}/v1beta", api_key="none")
    else:
        model = LitellmModel(f"anthropic/{name}", base_url=url, api_key="none")
        mark = {
            "location": "message",
            "control": {"type": "ephemeral", "ttl": "1h" if long else "5m"},
        }
        points = [mark | {"role": "system"}, mark | {"index": -1}]
        if form != "plain":
            settings = ModelSettings(extra_args={"cache_control_injection_points": points})
    now.echo = form == "input"
    agent = Agent(
        name="desk",
        model=model,
        model_settings=settings,
        instructions=POLICY if form == "input" else lambda run, agent: f"{POLICY}\n{now.value}",
        tools=[function_tool(tool) for tool in TOOLS],
    )

    def open_session():
        history, sent = [], [""]

        async def turn(text):
            if form == "input" and sent != [now.value]:
                text = f"{now.value}\n\n{text}"
            items = [*history, {"role": "user", "content": text}]
            history[:] = (await Runner.run(agent, items, max_turns=50)).to_input_list()
            sent[0] = now.value

        return turn

    return open_session
