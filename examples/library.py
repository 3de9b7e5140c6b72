"""Typed dependencies and a typed answer: python examples/library.py"""

import sqlite3
from dataclasses import dataclass
from typing import Literal

from cuecard import Agent, Retry, Runner, ToolContext, tool


@dataclass
class Visit:
    reader: str
    db: sqlite3.Connection

    def loans(self) -> dict[str, int]:
        query = "SELECT title, renewals FROM loans WHERE reader = ?"
        return dict(self.db.execute(query, [self.reader]))


@dataclass
class Decision:
    reply: str
    action: Literal["renew", "none"]
    title: str | None
    """Of the book to renew."""


@tool(read_only=True)
async def list_loans(ctx: ToolContext[Visit]) -> dict[str, int]:
    """The reader's books, and how often each has been renewed."""
    return ctx.deps.loans()


def who_is_asking(ctx: ToolContext[Visit]) -> str:
    return f"The reader is {ctx.deps.reader}."


def may_renew(ctx: ToolContext[Visit], decision: Decision) -> Retry | None:
    renewable = [title for title, renewals in ctx.deps.loans().items() if renewals < 2]
    if decision.action == "renew" and decision.title not in renewable:
        return Retry(f"Only these can be renewed: {renewable}.")
    return None


librarian = Agent(
    "librarian",
    "Answer for a library's loans desk. A book can be renewed twice.",
    guidance=who_is_asking,
    tools=[list_loans],
    deps_type=Visit,
    output_type=Decision,
    check_answer=may_renew,
)


def sample_visit() -> Visit:
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.execute("CREATE TABLE loans (reader, title, renewals)")
    db.executemany("INSERT INTO loans VALUES ('Ada', ?, ?)", [("Emma", 0), ("Ulysses", 2)])
    return Visit("Ada", db)


if __name__ == "__main__":
    decision = Runner(librarian).run_sync("Can I keep Emma for longer?", deps=sample_visit())
    print(decision.action, decision.title, decision.reply)
