"""A research loop: search side by side, look for gaps, and go again. It needs a web search.

cuecard chat --agent examples/research.py:analyst
"""

import asyncio
from dataclasses import dataclass

from cuecard import Agent, ModelSettings, ToolContext, tool

MAX_ROUNDS = 3


@dataclass
class Gaps:
    questions: list[str]
    """What is still to be found out. Empty if the notes are enough."""


searcher = Agent(
    "searcher",
    "Answer from the web in a few lines, with the address of each source.",
    settings=ModelSettings(web_search=True),
)
critic = Agent("critic", "What do these notes leave open about the topic?", output_type=Gaps)


@tool(read_only=True)
async def research(topic: str, questions: list[str], ctx: ToolContext) -> dict[str, object]:
    """Look into a topic, beginning with these questions."""
    notes: list[str] = []
    for _ in range(MAX_ROUNDS):
        ctx.progress(f"Searching: {'; '.join(questions)}")
        notes += await asyncio.gather(*[ctx.run(searcher, question) for question in questions])
        questions = (await ctx.run(critic, {"topic": topic, "notes": notes})).questions
        if not questions:
            break
    ctx.state["open_questions"] = questions
    return {"notes": notes, "open_questions": questions}


analyst = Agent(
    "analyst",
    "Agree on a few questions with the user, and then research them. Write a short report from "
    "the notes alone, with their sources, and say what is still open.",
    tools=[research],
)
