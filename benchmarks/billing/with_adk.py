# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "google-adk[openai]==2.17.1", "openai==3.77.0", "anthropic==2.25.0", "google-genai==3.12.0",
# ]
# ///
"""Google ADK: `static_instruction`, and a `ContextCacheConfig` for Claude.

On Gemini that config would make explicit caches, which cost more than the ideal implicit one here.
"""

from uuid import uuid4

from anthropic import AsyncAnthropic
from google.adk.agents import LlmAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.apps import App
from google.adk.integrations.openai import OpenAIResponsesLlm
from google.adk.models.anthropic_llm import AnthropicLlm
from google.adk.models.google_llm import Gemini
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from .workloads import MODELS, POLICY, TOOLS, now

FORMS = ["plain", "cached", "static"]


def start(form, name, url, long):
    claude = MODELS[name] == "anthropic"
    if (form == "plain" and long) or (not claude and (long or form == "cached")):
        return None
    if claude:
        model = AnthropicLlm(model=name, client=AsyncAnthropic(base_url=url, api_key="none"))
    elif MODELS[name] == "openai":
        model = OpenAIResponsesLlm(model=name, base_url=f"{url}/v1", api_key="none")
    else:
        model = Gemini(model=name, base_url=url)
    prompt = {"instruction": lambda _: f"{POLICY}\n{now.value}"}
    if form == "static":
        prompt = {"static_instruction": POLICY, "instruction": lambda _: now.value}
    cache = ContextCacheConfig(ttl_seconds=3600 if long else 300)
    app = App(
        name="bill",
        root_agent=LlmAgent(name="desk", model=model, tools=list(TOOLS), **prompt),
        context_cache_config=cache if claude and form != "plain" else None,
    )
    runner = Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)

    def open_session():
        session = uuid4().hex

        async def turn(text):
            message = types.Content(role="user", parts=[types.Part(text=text)])
            async for _ in runner.run_async(user_id="u", session_id=session, new_message=message):
                pass

        return turn

    return open_session
