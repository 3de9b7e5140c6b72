"""The package's entry points, and the two ways in which prompts share their text."""

import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import sessions
from cuecard.core.errors import SessionError
from cuecard.sessions import chunks
from cuecard.sessions.memory import share
from tests.sessions.helpers import KEY, lines, say

runs = st.tuples(st.text("ab\\n, \0é", max_size=9), st.integers(0, 3000))
documents = st.lists(runs, max_size=8).map(lambda parts: "".join(t * n for t, n in parts))


def test_importing_loads_no_database():
    script = "import sys, cuecard.sessions as s; s.open_store('memory'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sqlite3", "psycopg", "platformdirs"} & set(loaded)


def test_open_store(tmp_path):
    assert isinstance(sessions.open_store("memory"), sessions.InMemorySessionService)
    assert sessions.open_store(None).path == sessions.home().resolve() / "sessions.db"
    assert sessions.open_store(str(tmp_path / "a.db")).path == tmp_path / "a.db"
    assert isinstance(sessions.open_store("postgres:///a"), sessions.PostgresSessionService)
    with pytest.raises(SessionError, match="'mysql://'") as raised:
        sessions.open_store("mysql://ada:secret@127.0.0.1/a")
    assert "secret" not in str(raised.value)


@given(documents)
def test_chunks_give_their_text_back(text):
    bodies = {}
    names = chunks.cut(text.encode(), bodies)
    assert chunks.join(names, bodies) == text.encode()
    assert len(names) <= chunks.MAX_ROOTS
    assert all(len(body) <= 2 * chunks.MAX_CHUNK_BYTES + 1 for body in bodies.values())


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 2000), documents), max_size=6))
def test_shared_pieces_give_their_text_back(edits):
    text, pieces = "\n".join(lines(80)), ()
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
        pieces = share(text, pieces)
        assert "".join(pieces) == text


async def test_memory_keeps_no_copy_of_the_prompt_for_each_call():
    store, prompt = sessions.InMemorySessionService(), lines(10_000)
    await say(store, prompt="\n".join(prompt), late="\n".join(prompt))
    tracemalloc.start()
    for n in range(20):
        prompt.insert(n * 457, f"new {n}")
        prompt[-1] = f"time {n}"
        key = KEY._replace(session_id=str(n % 5))
        await say(store, key=key, prompt="\n".join(prompt), late="\n".join(prompt))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20 * 2_000_000 * 0.03
