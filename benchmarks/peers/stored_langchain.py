# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "langchain==1.7.1", "langchain-openai==1.8.11", "openai==3.77.0", "psycopg[binary]==3.3.11",
#     "langgraph-checkpoint-sqlite==3.2.0", "langgraph-checkpoint-postgres==3.3.1",
# ]
# ///
"""LangChain's create_agent on LangGraph's checkpointers, with their default durability."""

from contextlib import AsyncExitStack

from langchain_core.messages import AIMessageChunk
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from peers.langchain import agent
from workload import POSTGRES, STORE, Emit, State, past_turn

stack = AsyncExitStack()
close = stack.aclose


async def start() -> None:
    saver = AsyncPostgresSaver if POSTGRES else AsyncSqliteSaver
    agent.checkpointer = await stack.enter_async_context(saver.from_conn_string(STORE))
    await agent.checkpointer.setup()


class Chat:
    def __init__(self, session_id: str) -> None:
        self.config = {"configurable": {"thread_id": session_id}}

    async def fill(self, keys: list[str]) -> None:
        messages = [message for key in keys for message in past_turn(key)]
        await agent.aupdate_state(self.config, {"messages": messages}, as_node="model")

    async def turn(self, text: str, state: State, emit: Emit) -> None:
        inputs = {"messages": [{"role": "user", "content": text}]}
        stream = agent.astream(inputs, self.config, context=state, stream_mode="messages")
        async for message, _ in stream:
            if isinstance(message, AIMessageChunk) and message.content:
                emit(message.content)
