"""A research loop: search side by side, look for gaps, and go again. It needs a web search.

cuecard chat --agent examples/research.py:analyst
"""

import asyncio
from dataclasses import dataclass

from cuecard import Agent, Extension, ModelCall, ModelSettings, ToolContext, tool
from cuecard.core.events import CitationEvent
from cuecard.extensions.base import CallModel, ModelStream

MAX_ROUNDS = 3


@dataclass
class Gaps:
    questions: list[str]
    """What is still to be found out. Empty if the notes are enough."""


class KeepSources(Extension):
    """Takes the pages from the provider's citations, so that no model has to copy an address."""

    async def wrap_model(
        self, ctx: ToolContext, call: ModelCall, proceed: CallModel
    ) -> ModelStream:
        pages = []
        async for piece in proceed(call):
            if isinstance(piece, CitationEvent):
                page = {"url": piece.url, "title": piece.title, "about": piece.claim or piece.quote}
                pages.append(page)
            yield piece
        await ctx.update("sources", lambda known: known + pages, default=[])


searcher = Agent(
    "searcher",
    "Answer from the web in a few lines.",
    settings=ModelSettings(web_search=True),
    extensions=[KeepSources()],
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
    return {"notes": notes, "sources": ctx.state.get("sources", []), "open_questions": questions}


analyst = Agent(
    "analyst",
    "Agree on a few questions with the user, and then research them. Write a short report from "
    "the notes alone, with their sources, and say what is still open.",
    tools=[research],
)
