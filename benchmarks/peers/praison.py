# /// script
# requires-python = ">=3.11"
# dependencies = ["praisonaiagents==1.7.17", "openai==3.77.0"]
# ///
"""PraisonAI Agents on its native OpenAI route (passing base_url would select LiteLLM).

An Agent holds one conversation and has no state placeholders, so each session
builds its own and rewrites `goal`, the field that its prompt cache is keyed on.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from praisonaiagents import Agent
from workload import INSTRUCTION, MODEL, SYNC_TOOLS, Emit, State

threads = ThreadPoolExecutor(256)  # iter_stream blocks, so each live turn needs a thread


class Chat:
    def __init__(self, session_id: str, memory: object = None) -> None:
        self.agent = Agent(
            name="support",
            role="Support agent",
            goal="Help.",
            backstory="You work for a shop.",
            llm=MODEL,  # the address and the key come from OPENAI_* variables
            tools=list(SYNC_TOOLS),
            memory=memory,
            output="silent",
            context=False,  # no token counting or compaction
            rules=False,  # no search for project rule files
        )

    async def turn(self, text: str, state: State, emit: Emit) -> None:
        def stream() -> None:
            for delta in self.agent.iter_stream(text):
                emit(delta)

        self.agent.goal = INSTRUCTION.format_map(state)
        await asyncio.get_running_loop().run_in_executor(threads, stream)
