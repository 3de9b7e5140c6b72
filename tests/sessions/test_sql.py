"""What SQLite and PostgreSQL add: other processes, crashes, the cache, and the size on disk."""

import asyncio
import itertools
import random
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from cuecard.core.errors import SessionError, StaleStateError
from cuecard.core.facts import Draft
from cuecard.core.messages import UserMessage
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import schema, tables, worker
from cuecard.sessions import sql as sql_store
from tests.sessions.helpers import IDS, KEY, lines, record, say, sql, texts

TABLES = "sessions", "leases", "messages", "calls", "state", "facts", "parts", "uses"


@pytest.fixture
async def start():
    """Starts `tests.sessions.process`, and kills what is left after the test."""
    started = []

    async def start(*arguments):
        command = sys.executable, "-W", "error", "-m", "tests.sessions.process", *arguments
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        root = Path(__file__).parents[2]
        started.append(await asyncio.create_subprocess_exec(*command, cwd=root, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def counted(store):
    """The turns of `process.count`, checked to be whole and in order."""
    session = await store.get_session(**IDS)
    numbers = [int(message.text.split()[0]) for message in session.messages]
    assert numbers == list(range(1, session.state["count"] + 1))
    assert [call.turn for call in await store.get_calls(**IDS)] == numbers
    return [message.text for message in session.messages]


async def test_processes_that_start_together_take_turns_and_exit_quietly(store, location, start):
    processes = [await start("count", location, "15") for _ in range(4)]
    for process in processes:
        _, errors = await process.communicate()
        assert (process.returncode, errors.decode()) == (0, "")
    assert len(await counted(store)) == 60
    assert len(await store.get_shared_state(app_name="app")) == 4


async def test_kills_lose_and_double_nothing(store, location, start):
    chance, acknowledged = random.Random(0), []

    async def run_and_kill():
        for _ in range(3):
            process = await start("count", location, "100000")
            first = await process.stdout.readline()
            await asyncio.sleep(chance.uniform(0, 0.05))
            process.kill()
            rest, errors = await process.communicate()
            assert not errors
            acknowledged.extend((first + rest).decode().splitlines())

    await asyncio.gather(run_and_kill(), run_and_kill())
    assert len(acknowledged) >= 6
    assert set(acknowledged) <= set(await counted(store))


async def test_a_killed_process_frees_its_session(connect, location, start):
    process = await start("hold", location)
    assert await process.stdout.readline()
    with pytest.raises(SessionError, match="still busy"):
        await say(connect(location, wait=0.05))
    process.kill()
    await process.wait()
    # PostgreSQL needs a moment to see the closed socket. SQLite needs none.
    await say(store := connect(location, wait=10 if "://" in location else 0))
    assert await texts(store) == ["held", "Hello", "re: Hello"]


async def test_a_cancelled_wait_for_another_process_leaves_nothing_behind(connect, location):
    one, other = connect(location), connect(location)
    async with one.lease(KEY):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(say(other), 0.05)
    await say(one)
    await say(other)
    assert len(await texts(one)) == 4


async def test_a_save_finishes_despite_cancellation(store):
    async with store.lease(KEY) as lease:
        task = asyncio.create_task(lease.save([UserMessage("kept")], {}, [], b""))
        await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert await texts(store) == ["kept"]
    async with store.lease(KEY) as lease:
        assert list(lease.messages) == [UserMessage("kept")]


async def test_a_turn_that_was_taken_over_cannot_write(connect, location):
    one, other = connect(location), connect(location)
    async with one.lease(KEY) as lease:
        await one.close()  # to others, the same as its death
        await say(other)
        with pytest.raises(SessionError, match="taken over"):
            await lease.save([UserMessage("stale")], {"app:a": b"1"}, [], b"")
    assert await texts(one) == ["Hello", "re: Hello"]
    assert await one.get_shared_state(app_name="app") == {}


async def test_a_save_that_fails_midway_stores_nothing_and_spares_its_batch(store, location):
    await say(store)
    sql(location, "CREATE UNIQUE INDEX once ON cuecard_state (value)")

    async def write(name, state):
        async with store.lease(KEY._replace(session_id=name)) as lease:
            await together.wait()
            await lease.save([UserMessage(name)], state, [record(1, name)], b"")

    together = asyncio.Barrier(10)
    writes = [write(f"n{n}", {"a": b"%d" % n, "b": b"%d" % -n}) for n in range(10)]
    failure, *others = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(failure, SessionError)
    assert others == [None] * 9
    assert sql(location, "SELECT count(*) FROM cuecard_messages") == [(2 + 9,)]


async def test_an_idle_store_lets_go_but_a_long_turn_keeps_its_lease(
    connect, location, monkeypatch
):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.005)
    store = connect(location)
    async with store.lease(KEY):
        with pytest.raises(SessionError, match="still busy"):
            await say(connect(location, wait=0.1))
    while store._writer in worker._running:
        await asyncio.sleep(0.005)
    await say(store)
    assert len(await texts(store)) == 2


async def test_history_is_read_once_and_follows_other_processes(connect, location):
    one, other = connect(location), connect(location)

    async def history():
        async with one.lease(KEY) as lease:
            return list(lease.messages)

    await say(other, "a")
    first = await history()
    await say(one, "b")
    await say(other, "c")
    later = await history()
    assert [m.text for m in later[::2]] == ["a", "b", "c"]
    assert later[0] is first[0]
    assert (await history())[-1] is later[-1]

    await other.delete_session(**IDS)
    for text in "xbc":  # the same length and the same end
        await say(other, text)
    assert [m.text for m in (await history())[::2]] == ["x", "b", "c"]

    sql(location, "DELETE FROM cuecard_messages WHERE position >= 4")  # as a restore would
    sql(location, "UPDATE cuecard_sessions SET messages = 4")
    await say(other, "d")
    assert [m.text for m in (await history())[::2]] == ["x", "b", "d"]


async def test_the_cache_is_bounded(store, monkeypatch):
    monkeypatch.setattr(sql_store, "CACHE_BYTES", 50_000)
    async with store.lease(KEY) as lease:
        await lease.save([message := UserMessage("old")], {}, [], b"")
    for n in range(5):
        await say(store, "x" * 10_000, KEY._replace(session_id=str(n)))
    async with store.lease(KEY) as lease:
        assert lease.messages[0] == message
        assert lease.messages[0] is not message


async def test_an_unchanged_section_is_stored_once_and_hashed_once(store, location, monkeypatch):
    policy, hashed, digest = Section("policy", "", "\n".join(lines(1000))), [], tables.digest
    monkeypatch.setattr(tables, "digest", lambda data: hashed.append(len(data)) or digest(data))
    for n in range(10):
        call = CallRecord(1, Prompt((policy, Section("time", "", f"It is {n}."))), "m", 0.0)
        async with store.lease(KEY._replace(session_id=str(n % 3))) as lease:
            await lease.save([], {}, [call], b"")
    [(size,)] = sql(location, "SELECT sum(length(body)) FROM cuecard_parts")
    assert 100_000 < size < 105_000
    assert sum(hashed) < 105_000


async def test_deleting_removes_what_no_other_session_uses(store, location):
    shared, bob = "\n".join(lines(2000)), KEY._replace(user_id="bob")
    await say(store, state={"a": b"1", "user:b": b"2"}, prompt=shared, late="Ada is private")
    async with store.lease(KEY) as lease:
        await lease.save([], {}, [], b"", facts=[Draft("private")])
    await say(store, key=bob, prompt=shared)
    await store.delete_sessions(user_id="ada")
    assert not any(b"private" in c for (c,) in sql(location, "SELECT body FROM cuecard_parts"))
    assert await store.get_calls(**bob._asdict()) == [record(1, shared)]
    await store.delete_sessions(user_id="bob")
    assert not any(sql(location, f"SELECT * FROM cuecard_{table}") for table in TABLES)


async def test_a_user_deleted_by_another_process_stays_deleted(connect, location):
    one, other = connect(location), connect(location)
    async with one.lease(KEY) as lease:
        await other.delete_sessions(user_id="ada")
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save([UserMessage("first")], {"user:a": b"1"}, [], b"")
    assert await other.get_shared_state(app_name="app", user_id="ada") == {}


async def test_processes_lose_no_update_of_a_shared_key(store, location, start):
    processes = [await start("add", location, "40") for _ in range(3)]
    for process in processes:
        assert (await process.communicate())[1] == b""
    shared = await store.get_shared_state(app_name="app", user_id="ada")
    assert shared == {"app:count": 120, "user:count": 120}


async def test_one_of_several_servers_sets_an_absent_key(connect, location):
    servers, together = [connect(location) for _ in range(4)], asyncio.Barrier(4)

    async def take(n):
        won = 0
        async with servers[n].lease(KEY._replace(session_id=str(n))) as lease:
            for name in [f"app:{seat}" for seat in range(25)]:
                await together.wait()
                with suppress(StaleStateError):
                    await lease.save([], {name: b"%d" % n}, [], b"", expected={name: None})
                    won += 1
        return won

    assert sum(await asyncio.gather(*map(take, range(4)))) == 25


class LostReply(Exception):
    pass


@pytest.fixture
def lose_replies(store, monkeypatch):
    """From then on, every other commit of the writer succeeds and then seems to have failed."""

    def begin():
        database, commits = store._writer._database, itertools.count()
        run = database.run

        def run_and_lose(statement, *parameters):
            rows = run(statement, *parameters)
            if statement == "COMMIT" and next(commits) % 2 == 0:
                raise LostReply
            return rows

        monkeypatch.setattr(database, "run", run_and_lose)
        monkeypatch.setattr(database, "is_passing", lambda error: isinstance(error, LostReply))
        return commits

    return begin


async def test_a_lost_reply_changes_no_verdict(store, lose_replies):
    async with store.lease(KEY._replace(session_id="s2")) as other, store.lease(KEY) as lease:
        commits = lose_replies()
        gate = threading.Event()  # so that the two saves share one transaction
        store._writer.submit(lambda db, _: [gate.wait()])
        await asyncio.sleep(0.01)
        tries = [
            writer.save([UserMessage(text)], {"app:n": b"1"}, [], b"", **options)
            for writer, text, options in [
                (other, "stale", {"expected": {"app:n": b"7"}}),
                (lease, "kept", {"expected": {"app:n": None}, "refresh": True}),
            ]
        ]
        results = asyncio.gather(*tries, return_exceptions=True)
        await asyncio.sleep(0)
        gate.set()
        refused, shared = await results
        assert next(commits) == 2
    assert (refused.current, shared) == ({"app:n": b"1"}, {"app:n": b"1"})
    assert [info.id for info in await store.list_sessions()] == ["s1"]
    assert await texts(store) == ["kept"]


async def test_a_cancellation_outlasts_a_stale_save(store):
    async def save_twice(lease):
        with pytest.raises(StaleStateError):
            await lease.save([UserMessage("no")], {}, [], b"", expected={"app:a": b"1"})
        await lease.save([UserMessage("merged")], {}, [], b"")

    async with store.lease(KEY) as lease:
        task = asyncio.create_task(save_twice(lease))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    assert await texts(store) == ["merged"]


async def test_a_save_repeated_after_a_lost_reply_is_stored_once(store, lose_replies):
    await say(store, key=KEY._replace(session_id="creates the tables"))
    lose_replies()
    await say(store, "a")
    await say(store, "b")
    assert await texts(store) == ["a", "re: a", "b", "re: b"]
    assert [call.turn for call in await store.get_calls(**IDS)] == [1, 2]


async def test_a_last_save_frees_the_session_and_outlasts_a_lost_reply(
    store, connect, location, lose_replies
):
    async with store.lease(KEY) as lease:
        commits = lose_replies()
        await lease.save([UserMessage("once")], {}, [], b"", last=True)
        assert next(commits) == 2
        await say(connect(location, wait=0))
    assert await texts(store) == ["once", "Hello", "re: Hello"]


async def test_a_last_save_is_known_to_be_stored_though_the_session_has_gone_on(
    store, connect, location, lose_replies, monkeypatch
):
    def go_on(error):
        asyncio.run(say(connect(location)))
        return True

    async with store.lease(KEY) as lease:
        lose_replies()
        monkeypatch.setattr(store._writer._database, "is_passing", go_on)
        await lease.save([UserMessage("once")], {}, [record(1, "its own")], b"", last=True)
    assert await texts(store) == ["once", "Hello", "re: Hello"]


async def test_one_lost_lease_costs_its_batch_one_more_transaction(store, monkeypatch):
    begun, database = [], store._writer._database
    async with AsyncExitStack() as stack:
        keys = [KEY._replace(session_id=str(n)) for n in range(20)]
        leases = [await stack.enter_async_context(store.lease(key)) for key in keys]
        await store.delete_session(**keys[7]._asdict())
        gate = threading.Event()
        store._writer.submit(lambda db, _: [gate.wait()])
        await asyncio.sleep(0.01)
        monkeypatch.setattr(database, "begin", lambda m, real=database.begin: begun.append(real(m)))
        saves = [lease.save([UserMessage("Hello")], {}, [], b"") for lease in leases]
        results = asyncio.gather(*saves, return_exceptions=True)
        await asyncio.sleep(0)
        gate.set()
        assert [n for n, result in enumerate(await results) if result] == [7]
        assert len(begun) == 2
    assert len(await store.list_sessions()) == 19


async def test_a_large_section_is_sent_once_and_waiting_reads_no_state(
    connect, location, monkeypatch
):
    policy, store, sent = "\n".join(lines(1000)), connect(location, wait=0.05), []
    await say(other := connect(location), prompt=policy)
    database = store._writer._database
    monkeypatch.setattr(database, "send", lambda *s, real=database.send: sent.append(s) or real(*s))
    await say(store, key=KEY._replace(session_id="s2"), prompt=policy)
    assert len(repr(sent)) < 10_000
    assert await store.get_calls(**IDS | {"session_id": "s2"}) == [record(1, policy)]
    sent.clear()
    async with other.lease(KEY):
        with pytest.raises(SessionError, match="still busy"):
            await say(store)
    assert sum("FROM cuecard_state" in statement for statement, *_ in sent) == 1


async def test_what_is_not_unicode_is_refused(store):
    with pytest.raises(SessionError, match="valid Unicode"):
        await say(store, "\udc80")
    await say(store)


async def test_missing_or_changed_rows_are_damage(connect, location):
    await say(connect(location))
    store = connect(location)
    sql(location, "UPDATE cuecard_parts SET body = hash")
    with pytest.raises(SessionError, match=r"damaged.*prompt"):
        await store.get_calls(**IDS)
    sql(location, "UPDATE cuecard_messages SET body = substr(body, 1, 9)")
    with pytest.raises(SessionError, match="damaged"):
        await store.get_session(**IDS)
    sql(location, "DELETE FROM cuecard_messages WHERE position = 0")
    with pytest.raises(SessionError, match=r"damaged.*missing"):
        await say(store)


@pytest.mark.parametrize(
    "change",
    [
        "SELECT 1",
        *(f"ALTER TABLE cuecard_{t} ADD COLUMN more TEXT" for t in ("sessions", "leases")),
    ],
)
async def test_a_newer_release_migrates_and_an_older_one_refuses(
    connect, location, monkeypatch, change
):
    await say(running := connect(location))
    with monkeypatch.context() as newer:
        notes = "CREATE TABLE cuecard_notes (note TEXT)"
        newer.setitem(schema.MIGRATIONS, "notes", lambda db: db.run(notes) + db.run(change))
        both = await asyncio.gather(*[connect(location).get_calls(**IDS) for _ in range(2)])
        assert both == [[record(1)]] * 2
        assert sql(location, "SELECT * FROM cuecard_notes") == []
    for use in [say(running), say(connect(location)), connect(location).list_sessions()]:
        with pytest.raises(SessionError, match="newer release"):
            await use


async def test_a_database_that_freezes_is_an_error_not_a_hang(connect, location, monkeypatch):
    monkeypatch.setattr(worker, "MIN_STALL_SECONDS", 0)
    save, thaw = tables.save, threading.Event()
    await say(connect(location))
    async with (store := connect(location, patience=0.5)).lease(KEY) as lease:
        with monkeypatch.context() as frozen:
            frozen.setattr(tables, "save", lambda db, saves: thaw.wait() and save(db, saves))
            with pytest.raises(SessionError, match="does not answer"):
                await lease.save([UserMessage("in doubt")], {}, [], b"")
        thaw.set()
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save([UserMessage("in doubt")], {}, [], b"")
    async with store.lease(KEY) as lease:
        assert [m.text for m in lease.messages] == ["Hello", "re: Hello", "in doubt"]
