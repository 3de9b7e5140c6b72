"""The SQLite store's files, and what can go wrong with them."""

import asyncio
import os
import random
import re
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from cuecard.core.errors import SessionError
from cuecard.core.messages import UserMessage
from cuecard.sessions import SqliteSessionService, home
from tests.sessions.helpers import IDS, KEY, say, sql, texts

posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions, limits or fork")
PREAMBLE = """
import asyncio, os, sys
from cuecard.core.errors import SessionError
from cuecard.sessions import SqliteSessionService
from tests.sessions.helpers import KEY, say, texts
store = SqliteSessionService(sys.argv[1])
def attempt(work):
    try:
        print(asyncio.run(work), flush=True)
    except SessionError as error:
        print(error, flush=True)
"""


def run(path, script):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script), path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


async def test_the_default_is_in_the_home_folder(connect):
    await say(connect(None))
    assert (Path(os.environ["CUECARD_HOME"]) / "sessions.db").is_file()


def test_home_falls_back_on_the_platform(monkeypatch):
    monkeypatch.delenv("CUECARD_HOME")
    assert home().name == "cuecard"
    assert SqliteSessionService().path == (home() / "sessions.db").resolve()


async def test_reading_and_deleting_create_nothing(connect, path):
    store = connect(path)
    assert await store.list_sessions() == []
    assert await store.delete_sessions(user_id="ada") == 0
    assert not path.parent.exists()
    await say(connect(path))
    assert len(await store.list_sessions()) == 1


@posix
async def test_only_the_owner_can_read(connect, tmp_path):
    await say(connect(tmp_path / "a" / "b" / "s.db"))
    (tmp_path / "empty.db").touch(0o644)
    await say(connect(tmp_path / "empty.db"))
    made = list(tmp_path.rglob("*"))
    assert {"s.db-wal", "s.db-shm"} < {file.name for file in made}
    assert [file for file in made if file.stat().st_mode & 0o077] == []


@posix
async def test_a_link_to_the_store_shares_its_leases(connect, path, tmp_path):
    async with connect(path).lease(KEY):
        (tmp_path / "link.db").symlink_to(path)
        with pytest.raises(SessionError, match="still busy"):
            await say(connect(tmp_path / "link.db", wait=0))


async def test_deleted_text_is_in_no_file(connect, path):
    store, chance = connect(path), random.Random(0)
    users = [f"<user {n}>" for n in range(200)]

    async def talk(user):
        for _ in range(chance.randrange(1, 8)):
            text, prompt = (user * chance.randrange(1, chance.choice([4, 200])) for _ in range(2))
            await say(store, text, KEY._replace(user_id=user), {"user:a": b'"%a"' % user}, prompt)

    def found():
        stored = b"".join(file.read_bytes() for file in path.parent.glob("*.db*") if file.is_file())
        return {name.decode() for name in re.findall(rb"<user \d+>", stored)}

    await asyncio.gather(*map(talk, users))
    chance.shuffle(users)
    await store.delete_sessions(user_id=users.pop())
    assert found() == set(users)
    for _ in range(120):  # enough for SQLite to move rows between pages
        await store.delete_sessions(user_id=users.pop())
    await store.close()
    assert found() == set(users)


async def test_a_locked_file_blocks_neither_the_loop_nor_reading(connect, path):
    await say(store := connect(path))
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(say(store))
        with pytest.raises(SessionError, match="keeps it locked"):
            await say(connect(path, patience=0.1))
        assert len(await texts(store)) == 2
        assert not waiting.done()
    await waiting
    assert len(await texts(store)) == 4


async def test_a_lease_that_could_not_be_given_up_is_freed_later(connect, path):
    store = connect(path, patience=0.05)
    async with store.lease(KEY._replace(session_id="keeps the connection open")):
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            async with store.lease(KEY):
                other.execute("BEGIN IMMEDIATE")
            with pytest.raises(SessionError, match="locked"):
                await say(store)
        await say(connect(path, wait=20))
    assert len(await texts(store)) == 2


async def test_a_wrong_path_or_file_is_left_alone(connect, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 100)
    for path, reason in [
        (notes, "not a SQLite file"),
        (tmp_path, "cannot be opened"),
        (notes / "s.db", "Check its folder"),
    ]:
        with pytest.raises(SessionError, match=reason) as raised:
            await say(connect(path))
        assert str(path) in str(raised.value)
    assert notes.read_text() == "Not a database. " * 100


async def test_a_damaged_file(connect, path):
    await say(store := connect(path))
    await store.close()
    damaged = path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff")
    path.write_bytes(damaged)
    for use in [say(store), store.get_session(**IDS)]:
        with pytest.raises(SessionError, match=r"damaged.*backup"):
            await use
    await store.close()
    assert path.read_bytes() == damaged


async def test_a_full_database_loses_nothing_and_recovers(connect, path):
    await say(store := connect(path))

    async def limit(pages):
        await store._writer.submit(lambda db, _: db.run(f"PRAGMA max_page_count = {pages}"))

    async with store.lease(KEY) as lease:
        await limit(1)
        with pytest.raises(SessionError, match="disk is full"):
            await lease.save([UserMessage("x" * 100_000)], {}, [], b"")
        await limit(10**6)
        await lease.save([UserMessage("fits")], {}, [], b"")
    assert await texts(store) == ["Hello", "re: Hello", "fits"]


@posix
def test_a_write_that_the_system_refuses_loses_nothing(path):
    script = """
        import resource
        asyncio.run(say(store, "a"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        attempt(say(store, "x" * 2**21))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        asyncio.run(say(store, "b"))
        attempt(texts(store))
    """
    error, stored = run(path, script)
    assert "free space" in error
    assert stored == str(["a", "re: a", "b", "re: b"])
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


@posix
def test_a_read_only_store():
    script = """
        import tempfile
        asyncio.run(store.close())  # imports all that is needed while the files can be read
        if os.geteuid() == 0:  # root can write to anything
            os.seteuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            store = SqliteSessionService(f"{folder}/s.db")
            asyncio.run(say(store))
            asyncio.run(store.close())
            store.path.chmod(0o400)
            attempt(say(store))
            attempt(texts(store))
            asyncio.run(store.close())
    """
    error, stored = run("unused", script)
    assert "read-only" in error
    assert stored == str(["Hello", "re: Hello"])


@posix
def test_a_forked_process_works_unless_forked_during_a_turn(path):
    script = """
        def in_child(text):
            if not os.fork():
                attempt(say(store, text, KEY._replace(session_id="child")))
                os._exit(0)
            os.wait()
        asyncio.run(say(store))
        in_child("between turns")
        async def turn():
            async with store.lease(KEY):
                await asyncio.to_thread(in_child, "during a turn")
        asyncio.run(turn())
        attempt(texts(store, KEY._replace(session_id="child")))
    """
    _, error, stored = run(path, script)
    assert "'spawn'" in error
    assert stored == str(["between turns", "re: between turns"])


async def test_the_files_of_dead_processes_are_cleared_away(connect, path):
    run(path, "asyncio.run(say(store)); os._exit(0)")
    [left] = Path(f"{path}-holders").iterdir()
    await say(store := connect(path), key=KEY._replace(session_id="s2"))
    assert not left.exists()
    await store.close()
    assert list(left.parent.iterdir()) == []
