"""The turn loop shared by the adapters that are built on Google ADK."""

from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import Runner
from google.genai import types
from workload import Emit, State

STREAMING = RunConfig(streaming_mode=StreamingMode.SSE)


class AdkChat:
    runner: Runner

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id

    async def turn(self, text: str, state: State, emit: Emit) -> None:
        async for event in self.runner.run_async(
            user_id="user",
            session_id=self.session_id,
            new_message=types.Content(role="user", parts=[types.Part(text=text)]),
            state_delta=state,
            run_config=STREAMING,
        ):
            if event.partial and event.content:
                for part in event.content.parts or ():
                    if part.text:
                        emit(part.text)
