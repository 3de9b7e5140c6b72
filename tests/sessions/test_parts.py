"""The package's entry points, and what the memory store keeps."""

import subprocess
import sys
import tracemalloc

import pytest

from cuecard import sessions
from cuecard.core.errors import SessionError
from tests.sessions.helpers import KEY, lines, say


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


async def test_memory_keeps_no_copy_of_an_unchanged_prompt_and_none_after_deletion():
    store, prompt = sessions.InMemorySessionService(), lines(10_000)
    tracemalloc.start()
    for _ in range(20):
        await say(store, prompt="\n".join(prompt), late="\n".join(prompt), state={"a": b"1"})
    kept, _ = tracemalloc.get_traced_memory()
    await store.delete_session(**KEY._asdict())
    left, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2_000_000 < kept < 2_200_000
    assert left < 20_000
