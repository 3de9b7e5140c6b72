"""A tool changes the state, and the next model call is told the new value.

Run it with a provider's key in the environment, or with CUECARD_MODEL=local.
"""

import asyncio

from cuecard import Agent, Runner, ToolContext


def set_language(language: str, ctx: ToolContext) -> str:
    """Change the language of the conversation."""
    ctx.state["language"] = language
    return "done"


agent = Agent(
    name="assistant",
    instruction="Call the user {user_name}. Answer in {language}.",
    tools=[set_language],
)


async def main() -> None:
    runner = Runner(agent=agent)
    state = {"user_name": "Alex", "language": "English"}
    async for event in runner.stream("Please switch to French.", session_id="s1", state=state):
        print(event.content, end="", flush=True)
    print("\n\nThe next call will be told:\n")
    print((await runner.explain(session_id="s1")).text)


if __name__ == "__main__":
    asyncio.run(main())
