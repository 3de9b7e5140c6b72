# /// script
# requires-python = ">=3.11"
# dependencies = ["openai-agents[sqlalchemy]==0.30.0", "openai==3.77.0"]
# ///
"""OpenAI Agents SDK on SQLiteSession, and on SQLAlchemySession for PostgreSQL."""

from agents import Runner, SQLiteSession
from agents.extensions.memory import SQLAlchemySession
from peers.openai_agents import agent
from workload import POSTGRES, REPLY, STORE, Emit, State, past_turn


class Chat:
    def __init__(self, session_id: str) -> None:
        if POSTGRES:
            url = STORE.replace("://", "+asyncpg://")
            self.session = SQLAlchemySession.from_url(session_id, url=url, create_tables=True)
        else:
            self.session = SQLiteSession(session_id, STORE)

    async def fill(self, keys: list[str]) -> None:
        for key in keys:
            asked, called, result, _ = past_turn(key)
            call = {"call_id": result["tool_call_id"]}
            await self.session.add_items(
                [
                    asked,
                    call | {"type": "function_call", **called["tool_calls"][0]["function"]},
                    call | {"type": "function_call_output", "output": result["content"]},
                    {"role": "assistant", "content": REPLY},
                ]
            )

    async def turn(self, text: str, state: State, emit: Emit) -> None:
        result = Runner.run_streamed(agent, text, context=state, session=self.session)
        async for event in result.stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                emit(event.data.delta)
