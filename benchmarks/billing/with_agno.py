# /// script
# requires-python = ">=3.11"
# dependencies = ["agno==3.1.10", "openai==3.77.0", "anthropic==2.25.0", "google-genai==3.12.0"]
# ///
"""Agno. "cached" sets `cache_system_prompt` for Claude, and "dependencies" also has the value
added to the user's message. Agno builds the prompt once a turn, so in the first two forms the
model does not see what a tool changes until the next turn.
"""

from uuid import uuid4

from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.anthropic import Claude
from agno.models.google import Gemini
from agno.models.openai import OpenAIResponses

from .workloads import MODELS, POLICY, TOOLS, now

FORMS = ["plain", "cached", "dependencies"]


def start(form, name, url, long):
    claude = MODELS[name] == "anthropic"
    if (form == "plain" and long) or (not claude and (long or form == "cached")):
        return None
    if claude:
        caching = {"cache_system_prompt": form != "plain", "extended_cache_time": long}
        model = Claude(id=name, api_key="none", client_params={"base_url": url}, **caching)
    elif MODELS[name] == "openai":
        model = OpenAIResponses(id=name, base_url=f"{url}/v1", api_key="none", store=False)
    else:
        options = {"http_options": {"base_url": url}}
        model = Gemini(id=name, api_key="none", client_params=options)
    now.echo = apart = form == "dependencies"
    agent = Agent(
        model=model,
        instructions=POLICY if apart else lambda: f"{POLICY}\n{now.value}",
        add_dependencies_to_context=apart,
        tools=list(TOOLS),
        db=InMemoryDb(),
        add_history_to_context=True,
        num_history_runs=10_000,  # the default sends only the last three turns
        telemetry=False,
    )

    def open_session():
        session = uuid4().hex

        async def turn(text):
            given = {"value": now.value} if apart else None
            await agent.arun(text, session_id=session, dependencies=given)

        return turn

    return open_session
