"""Stores written by the first release stay usable. The dumps are frozen: never regenerate them."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from cuecard import Agent, Runner, tool
from cuecard.core.errors import SessionError
from cuecard.core.messages import (
    AssistantMessage,
    Attachment,
    Image,
    Native,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.testing import ScriptedModel
from tests.sessions.helpers import IDS, KEY, record, say, sql

MESSAGES = [
    UserMessage("Où est\0 42?", (Image("https://a/b"),), (Attachment("f", "x"),), turn=1, key="k"),
    AssistantMessage("", (ToolCall("c", "find", "{}"),), "a", Native("x", "m", {"s": 1}), False),
    ToolResult("c", "find", "Lost.", "failed", branch="b"),
    UserMessage("A summary.", origin="runtime"),
]
# Long enough to be kept as a tree of chunks.
PROMPT = Prompt((Section("rules", "AGENTS.md:1", "Be kind.\n" * 5000),), ("find",))
CALLS = [
    CallRecord(1, PROMPT, "m", 2.5, "It is noon.", "kept", Usage(4, 3, 2, 1), "cut"),
    record(1),
]


@tool(confirm=True)
def pay(amount: int, ctx):
    """Pay."""
    ctx.state["user:paid"] = amount
    return f"paid {amount}"


def restore(dump, location):
    """`version_1_turns` is what a runner of that release stored; `version_1`, odd values."""
    if "://" in location:
        sql(location, Path(__file__).with_name(f"{dump}.postgres.sql").read_text("utf-8"))
    else:
        Path(location).parent.mkdir()
        with closing(sqlite3.connect(location)) as db:
            db.executescript(Path(__file__).with_name(f"{dump}.sqlite.sql").read_text("utf-8"))


async def test_a_version_1_store_is_read_continued_and_deleted(connect, location):
    restore("version_1", location)
    store = connect(location)
    session = await store.get_session(**IDS)
    assert (session.title, session.turns, session.progress) == ("Où est\0 42?", 1, b'{"a":1}')
    assert session.state == {"order": 42, "user:name": "Ada", "app:open": True}
    assert session.messages == MESSAGES
    for call, expected in zip(await store.get_calls(**IDS), CALLS, strict=True):
        sections = tuple(Section(s.name, s.source, s.text) for s in call.prompt.sections)
        assert replace(call, prompt=replace(call.prompt, sections=sections)) == expected
    assert (await store.get_session(app_name="app", session_id="s2")).user_id is None

    await say(store, key=KEY)
    assert (await store.get_session(**IDS)).messages[:-2] == MESSAGES
    assert await store.delete_sessions(app_name="app") == 2
    assert sql(location, "SELECT * FROM cuecard_parts") == []


async def test_attached_files_become_parts_of_their_message(connect, location):
    restore("version_1_turns", location)
    store, ada = connect(location), {"app_name": "desk", "user_id": "ada"}
    first, _, second, _ = (await store.get_session(**ada, session_id="files")).messages
    assert first.text == 'See these\n\n[Attached file "mine"]'
    assert [image.name for image in first.images] == ["cat.png"]
    assert first.files == (
        Attachment("notes.md", 'Use\n```\ncode\n```\n\n[Attached image "fake"]', inline=True),
        Attachment("big.txt", "z" * 16001),
        Attachment("empty", "", inline=True),
    )
    assert (second.text, second.files) == ("", (Attachment("only.txt", "Only this.", True),))
    typed = (await store.get_session(**ada, session_id="typed")).messages[0]
    assert (typed.text, typed.files) == ('I typed\n\n[Attached file "a"]\n```\nb\n```', ())
    calls = await store.get_calls(**ada, session_id="files")
    told = [section.text for call in calls for section in call.prompt.sections[3:4]]
    assert told == ["Be kind.\nIt is noon.", "Be kind.\nIt is one."]


async def test_a_paused_turn_goes_on(connect, location):
    restore("version_1_turns", location)
    agent, model = Agent("desk", "Be kind.", tools=[pay]), ScriptedModel(["Paid."])
    runner = Runner(agent, user_id="ada", session_service=connect(location), model=model)
    approval = (await runner.status("paused")).approval
    assert await runner.run(session_id="paused", approvals={approval.call_id: True}) == "Paid."
    assert "10 euros" in model.requests[0].messages[0].text
    shared = await runner.session_service.get_shared_state(app_name="desk", user_id="ada")
    assert shared == {"user:paid": 10}


async def test_a_migration_that_fails_changes_nothing(connect, location):
    restore("version_1_turns", location)
    sql(location, "DELETE FROM cuecard_chunks")
    with pytest.raises(SessionError, match="damaged"):
        await connect(location).list_sessions()
    assert sql(location, "SELECT count(*) FROM cuecard_migrations") == [(1,)]
    assert sql(location, "SELECT count(chunks) FROM cuecard_calls") == [(4,)]
