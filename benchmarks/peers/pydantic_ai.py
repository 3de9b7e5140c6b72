# /// script
# requires-python = ">=3.11"
# dependencies = ["pydantic-ai-slim[openai]==2.85.0", "openai==3.77.0"]
# ///
"""Pydantic AI: static instructions, plus a dynamic one that reads the run's deps."""

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from workload import API_KEY, BASE_URL, DYNAMIC, MODEL, STATIC, TOOLS, Emit, State

model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=BASE_URL, api_key=API_KEY))
agent = Agent(model, deps_type=dict, instructions=STATIC, tools=TOOLS)


@agent.instructions
async def dynamic(context: RunContext[State]) -> str:
    return DYNAMIC.format_map(context.deps)


class Chat:
    def __init__(self, session_id: str) -> None:
        self.history: list[ModelMessage] = []

    async def turn(self, text: str, state: State, emit: Emit) -> None:
        async with agent.run_stream(text, deps=state, message_history=self.history) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                emit(delta)
        self.history = result.all_messages()
