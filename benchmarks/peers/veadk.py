# /// script
# requires-python = ">=3.11"
# dependencies = ["veadk-python==1.1.19"]
# ///
"""VeADK, which wraps Google ADK and LiteLLM. An explicit key stops its cloud key look-up."""

from google.adk.sessions import InMemorySessionService
from peers._adk import AdkChat
from veadk import Agent, Runner
from workload import API_KEY, BASE_URL, INSTRUCTION, MODEL, TOOLS

agent = Agent(
    name="support",
    model_provider="openai",
    model_name=MODEL,
    model_api_base=BASE_URL,
    model_api_key=API_KEY,
    tools=list(TOOLS),
    instruction=INSTRUCTION,
)


class Chat(AdkChat):
    runner = Runner(
        agent=agent,
        app_name="bench",
        session_service=InMemorySessionService(),
        auto_create_session=True,
    )
