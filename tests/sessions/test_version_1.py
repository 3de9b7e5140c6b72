"""Stores written by the first release stay usable. The dumps are frozen: never regenerate them."""

import sqlite3
from contextlib import closing
from pathlib import Path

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
from tests.sessions.helpers import IDS, KEY, record, say, sql

MESSAGES = [
    UserMessage("Où est\0 42?", (Image("https://a/b"),), (Attachment("f", "x"),), turn=1, key="k"),
    AssistantMessage("", (ToolCall("c", "find", "{}"),), "a", Native("x", "m", {"s": 1}), False),
    ToolResult("c", "find", "Lost.", "failed", branch="b"),
    UserMessage("A summary.", origin="runtime"),
]
# Long enough to be kept as a tree of chunks.
PROMPT = Prompt(
    (Section("rules", "AGENTS.md:1", "Be kind.\n" * 5000, values=((0, 8),)),), ("find",)
)
CALLS = [
    CallRecord(1, PROMPT, "m", 2.5, "It is noon.", "kept", Usage(4, 3, 2, 1), "cut"),
    record(1),
]


async def test_a_version_1_store_is_read_continued_and_deleted(connect, location):
    if "://" in location:
        sql(location, Path(__file__).with_name("version_1.postgres.sql").read_text("utf-8"))
    else:
        Path(location).parent.mkdir()
        with closing(sqlite3.connect(location)) as db:
            db.executescript(Path(__file__).with_name("version_1.sqlite.sql").read_text("utf-8"))
    store = connect(location)
    session = await store.get_session(**IDS)
    assert (session.title, session.turns, session.progress) == ("Où est\0 42?", 1, b'{"a":1}')
    assert session.state == {"order": 42, "user:name": "Ada", "app:open": True}
    assert session.messages == MESSAGES
    assert await store.get_calls(**IDS) == CALLS
    assert (await store.get_session(app_name="app", session_id="s2")).user_id is None

    await say(store, key=KEY)
    assert (await store.get_session(**IDS)).messages[:-2] == MESSAGES
    assert await store.delete_sessions(app_name="app") == 2
    assert sql(location, "SELECT * FROM cuecard_parts") == []
