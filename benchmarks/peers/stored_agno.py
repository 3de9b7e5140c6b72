# /// script
# requires-python = ">=3.11"
# dependencies = ["agno[os,sqlite,postgres]==3.1.10", "openai==3.77.0"]
# ///
"""Agno on its own databases, with the session cache that it documents for speed, and AgentOS."""

import time
from typing import Any

from agno.db.postgres import PostgresDb
from agno.db.sqlite import SqliteDb
from agno.models.message import Message
from agno.run.agent import RunOutput, RunStatus
from agno.session import AgentSession
from peers import agno
from peers.agno import agent
from workload import POSTGRES, REPLY, STORE, past_turn

agent.id = "support"
if STORE:
    url = STORE.replace("://", "+psycopg://")
    agent.db = PostgresDb(db_url=url) if POSTGRES else SqliteDb(db_file=STORE)
    agent.cache_session = True


class Chat(agno.Chat):
    async def fill(self, keys: list[str]) -> None:
        ids = {"session_id": self.session_id, "agent_id": agent.id}
        agent.db.upsert_session(AgentSession(**ids, created_at=int(time.time())))
        for index, key in enumerate(keys):
            messages = [Message(**message) for message in past_turn(key)]
            run = RunOutput(
                **ids, run_id=key, content=REPLY, messages=messages, status=RunStatus.completed
            )
            agent.db.upsert_run(run, self.session_id, run_index=index)


def app() -> Any:
    from agno.os import AgentOS

    return AgentOS(agents=[agent], telemetry=False).get_app()
