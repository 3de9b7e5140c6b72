# /// script
# requires-python = ">=3.11"
# dependencies = ["google-adk[openai,db]==2.17.1", "openai==3.77.0", "asyncpg==0.32.0"]
# ///
"""Google ADK on the services that its session URIs select, and the app of `adk api_server`."""

from typing import Any

from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai.types import Content, Part
from peers._adk import AdkChat
from peers.adk import agent
from workload import POSTGRES, REPLY, STORE, past_turn

if POSTGRES:
    service = DatabaseSessionService(STORE.replace("://", "+asyncpg://"))
else:
    service = SqliteSessionService(STORE)


class Chat(AdkChat):
    runner = Runner(
        app_name="bench", agent=agent, session_service=service, auto_create_session=True
    )

    async def fill(self, keys: list[str]) -> None:
        ids = {"app_name": "bench", "user_id": "user", "session_id": self.session_id}
        session, events = await service.create_session(**ids), []
        for key in keys:
            asked, _, result, _ = past_turn(key)
            call = {"id": result["tool_call_id"], "name": "find_order"}
            found = {"result": result["content"]}
            for author, role, part in (
                ("user", "user", Part(text=asked["content"])),
                ("support", "model", Part(function_call=call | {"args": {"key": key, "limit": 3}})),
                ("support", "user", Part(function_response=call | {"response": found})),
                ("support", "model", Part(text=REPLY)),
            ):
                content = Content(role=role, parts=[part])
                events.append(Event(invocation_id=key, author=author, content=content))
        await service.append_events(session, events)


def app() -> Any:
    from google.adk.cli.fast_api import get_fast_api_app
    from google.adk.cli.utils.base_agent_loader import BaseAgentLoader

    class Loader(BaseAgentLoader):
        def load_agent(self, agent_name: str) -> Any:
            return agent

        def list_agents(self) -> list[str]:
            return ["bench"]

    return get_fast_api_app(
        agents_dir=".",
        agent_loader=Loader(),
        use_local_storage=False,
        auto_create_session=True,
        web=False,
    )
