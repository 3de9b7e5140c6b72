# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "praisonai==4.7.19", "praisonaiagents==1.7.17", "psycopg2-binary==2.9.13",
# ]
# ///
"""PraisonAI Agents on its `db` adapters, the persistence that it recommends."""

from peers import praison
from praisonaiagents import MemoryConfig, db
from workload import POSTGRES, REPLY, STORE, past_turn

store = db(database_url=STORE) if POSTGRES else db.SQLiteDB(path=STORE)


class Chat(praison.Chat):
    def __init__(self, session_id: str) -> None:
        super().__init__(session_id, MemoryConfig(db=store, session_id=session_id))
        self.session_id = session_id

    async def fill(self, keys: list[str]) -> None:
        store.on_agent_start("support", self.session_id)
        for key in keys:
            asked, called, result, _ = past_turn(key)
            store.on_user_message(self.session_id, asked["content"])
            store.on_assistant_message(self.session_id, "", tool_calls=called["tool_calls"])
            store.on_tool_message(self.session_id, result["content"], result["tool_call_id"])
            store.on_agent_message(self.session_id, REPLY)
