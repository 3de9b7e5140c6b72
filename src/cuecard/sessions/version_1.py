"""Rewrites what the first release stored. It works on plain JSON, so no later type can break it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from msgspec.json import decode, encode

from cuecard.sessions.base import HASH_BYTES, digest
from cuecard.sessions.database import Damaged, Database, Row

_LABEL = re.compile(
    r'(?:\A|\n\n)\[Attached (?:image "(?P<image>[^\n]{1,200})"\]'
    r'|file "(?P<large>[^\n]{1,200})", too large to show: search it\]'
    r'|file "(?P<name>[^\n]{1,200})"\]\n(?P<fence>`{3,}+)\n(?P<text>.{0,16000}?)\n(?P=fence))'
    r"(?=\n\n\[Attached |\Z)",
    re.DOTALL,
)


def _pages(db: Database, query: str, size: int) -> Iterator[list[Row]]:
    """The rows of a table of messages or calls. `query` ends within its WHERE."""
    query += " (session, position) > (?, ?) ORDER BY session, position LIMIT ?"
    last: Row = (-1, -1)
    while rows := db.run(query, *last, size):
        yield rows
        last = rows[-1][:2]


def split_prompts(db: Database) -> None:
    """A call's prompt and late message were a tree of chunks. They become a list of parts."""

    @lru_cache(20_000)
    def chunk(name: bytes) -> bytes:
        for (body,) in db.run("SELECT body FROM cuecard_chunks WHERE hash = ?", name):
            return bytes(body)
        raise Damaged("a part of a prompt is missing")

    @lru_cache(1000)
    def store_parts(roots: bytes) -> tuple[bytes, ...]:
        prompt, late = decode(_join(roots, chunk))
        bodies = [encode(part) for part in (prompt | {"sections": []}, late, *prompt["sections"])]
        rows = [(digest(body), body) for body in bodies]
        db.upsert("cuecard_parts", "hash", "", rows)
        return tuple([name for name, _ in rows])

    query = "SELECT session, position, turn, body, parts FROM cuecard_calls WHERE"
    for page in _pages(db, query, 1000):
        calls = [(row[:-1], store_parts(row[-1])) for row in page]
        rows = [(*row, b"".join(names), "") for row, names in calls]
        db.upsert("cuecard_calls", "session, position", "parts", rows)
        uses = {(row[0], name) for row, names in calls for name in names}
        db.upsert("cuecard_uses", "session, part", "", uses)


def _join(names: bytes, chunk: Callable[[bytes], bytes]) -> bytes:
    """A chunk's first byte says what follows: `t` for text, `n` for the names of other chunks."""
    level = [chunk(names[at : at + HASH_BYTES]) for at in range(0, len(names), HASH_BYTES)]
    joined = b"".join([body[1:] for body in level])
    return _join(joined, chunk) if level[0].startswith(b"n") else joined


def split_attachments(db: Database) -> None:
    """Attached files were written into the user's text. They become parts of the message."""
    query = "SELECT id FROM cuecard_sessions WHERE " + db.CONTAINS.format("progress")
    for (session,) in db.run(query, b'"has_files":true'):
        messages = f"SELECT session, position, body FROM cuecard_messages WHERE session = {session}"
        for page in _pages(db, f"{messages} AND", 100):
            rows = [(*at, encode(_with_parts(decode(body)))) for *at, body in page]
            db.upsert("cuecard_messages", "session, position", "body", set(rows) - set(page))


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "user" or message.get("origin") == "runtime":
        return message
    text, images, large = message["text"], message.get("images", []), message.get("files", [])
    named: list[dict[str, Any]] = []
    files: list[dict[str, Any]] = []
    # From the end, where the labels were added. The first thing that is no label is the user's.
    for label in reversed(list(_LABEL.finditer(text))):
        if label.end() != len(text):
            break
        if label["name"]:
            files.insert(0, {"name": label["name"], "text": label["text"], "inline": True})
        elif label["image"] and images:
            named.insert(0, images.pop() | {"name": label["image"]})
        elif large and label["large"] == large[-1]["name"]:
            files.insert(0, large.pop())
        else:
            break
        text = text[: label.start()]
    parts = {"images": images + named, "files": large + files}
    return message | {"text": text} | {name: found for name, found in parts.items() if found}
