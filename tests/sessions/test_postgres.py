"""The PostgreSQL store when the database is wrong, gone or restarted."""

import asyncio
import traceback

import psycopg
import pytest

from cuecard import Agent, Runner
from cuecard.core.errors import SessionError
from cuecard.core.messages import UserMessage
from cuecard.sessions import tables
from cuecard.sessions.pipeline import Pipeline
from cuecard.testing import ScriptedModel, call
from tests.sessions.helpers import KEY, lines, say, sql, texts
from tests.sessions.postgres import PASSWORD


async def test_many_turns_share_two_connections(connect, url):
    store, together = connect(url), asyncio.Barrier(201)

    async def turn(n):
        async with store.lease(KEY._replace(session_id=str(n))) as lease:
            await lease.save([UserMessage("Hello")], {}, [], b"")
            await together.wait()
            await together.wait()

    turns = asyncio.gather(*map(turn, range(200)))
    await together.wait()
    assert len(await store.list_sessions()) == 200
    ours = "application_name = 'cuecard' AND datname = current_database()"
    assert sql(url, f"SELECT state FROM pg_stat_activity WHERE {ours}") == [("idle",)] * 2
    await together.wait()
    await turns


async def test_a_turn_with_a_tool_call_takes_four_round_trips(connect, url, monkeypatch):
    def look_up() -> str:
        """Look the order up."""
        return "found"

    model = ScriptedModel([call("look_up"), "Found."] * 2)
    agent = Agent("desk", "Ticket {n}.", tools=[look_up], model=model)
    runner, trips, run = Runner(agent, session_service=connect(url)), [], Pipeline._run_waiting
    await runner.run("Hello", session_id="s", state={"n": 1})
    monkeypatch.setattr(Pipeline, "_run_waiting", lambda self: trips.append(run(self)))
    assert await runner.run("Again", session_id="s", state={"n": 2}) == "Found."
    await runner.session_service.close()
    assert len(trips) == 4


async def test_a_claim_whose_reply_was_lost_with_its_connection_holds(connect, url, monkeypatch):
    await say(store := connect(url))
    database, lost = store._writer._database, []

    def claim(db, claims, real=tables.claim):
        result = real(db, claims)
        if not lost:
            lost.append(database.close())
            raise psycopg.OperationalError("the connection is lost")
        return result

    monkeypatch.setattr(tables, "claim", claim)
    async with store.lease(KEY) as lease:
        with pytest.raises(SessionError, match="still busy"):
            await say(connect(url, wait=0.1))
        await lease.save([UserMessage("kept")], {}, [], b"")
    assert (await texts(store))[-1] == "kept"


async def test_a_result_too_many_costs_the_connection_and_no_turn(connect, url):
    await say(store := connect(url))
    async with store.lease(KEY) as lease:
        # Such as the error of a cancel that comes between two statements.
        await store._writer.submit(
            lambda db, _: [db._pipeline._pq.send_query_params(b"SELECT 1", ())]
        )
        await lease.save([UserMessage("once")], {}, [], b"")
    await say(store)
    assert (await texts(store))[2:] == ["once", "Hello", "re: Hello"]


async def test_statements_planned_on_small_tables_do_not_read_large_ones(connect, url):
    async def turns(names):
        keys = [KEY._replace(session_id=str(name)) for name in names]
        await asyncio.gather(*[say(store, key=k, state={"a": b"1", "b": None}) for k in keys])

    store = connect(url)
    await turns("a")
    sql(url, "ANALYZE")
    for start in range(0, 600, 3):
        await turns(range(start, start + 3))
    await store.close()
    ours = "application_name = 'cuecard' AND datname = current_database()"
    while sql(url, f"SELECT 1 FROM pg_stat_activity WHERE {ours}"):
        await asyncio.sleep(0.01)  # a connection reports its counts as it ends
    counts = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables"
    assert 600 <= max(sql(url, counts))[0] < 600 * 10  # a scan each time would read 600 * 100


async def test_a_save_larger_than_the_sockets_hold_is_whole(connect, url):
    store, large = connect(url), "\n".join(lines(1000)) * 100
    async with store.lease(KEY) as lease:
        messages = [UserMessage(large), *[UserMessage(str(n)) for n in range(3000)]]
        shared = await lease.save(
            messages, {"app:a": b'"%s"' % (b"x" * 10**7)}, [], b"", refresh=True
        )
    assert len(shared["app:a"]) == 10**7 + 2
    assert (await connect(url).get_session(**KEY._asdict())).messages == messages


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_two_servers_carry_on_through_a_restart(connect, postgres, url, mode):
    servers, restarted, prompt = [connect(url), connect(url)], False, "\n".join(lines(200))

    async def talk(n):
        key, said, last = KEY._replace(session_id=str(n)), [], False
        while not last:
            last, text = restarted, str(len(said))
            state = {"app:hot": text.encode(), f"user:{n}": text.encode()}
            await say(servers[(n + len(said) // 2) % 2], text, key, state, f"{prompt} {text}")
            said += [text, f"re: {text}"]
        assert await texts(servers[0], key) == said

    await say(servers[0])
    await say(servers[1])
    await asyncio.gather(*map(texts, servers))
    talking = asyncio.gather(*map(talk, range(20)))
    await asyncio.sleep(0.2)
    await asyncio.to_thread(postgres.restart, mode)
    restarted = True
    await talking


async def test_a_turn_that_outlives_a_restart_has_its_lease_again(connect, postgres, url):
    store = connect(url)
    await say(store)
    async with store.lease(KEY) as lease:
        postgres.restart()
        await lease.save([UserMessage("after")], {}, [], b"")
        with pytest.raises(SessionError, match="still busy"):
            await say(connect(url, wait=0))
    assert (await texts(store))[-1] == "after"


@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_behind_a_pooler_no_turn_is_lost(connect, postgres, url, mode):
    with postgres.pooled(url, mode) as pooled:
        one, other = connect(pooled), connect(pooled)
        async with one.lease(KEY) as lease:
            with pytest.raises(SessionError, match="still busy"):
                await say(connect(pooled, wait=0.1))
            await lease.save([UserMessage("kept")], {}, [], b"")
            open_ones = "FROM pg_stat_activity WHERE state = 'idle in transaction'"
            assert set(sql(url, f"SELECT backend_xid, backend_xmin {open_ones}")) == {(None, None)}
            sql(url, f"SELECT pg_terminate_backend(pid, 5000) {open_ones}")
            await lease.save([UserMessage("kept too")], {}, [], b"")
            with pytest.raises(SessionError, match="still busy"):
                await say(connect(pooled, wait=0.1))
            await one.close()  # to others, the same as its death
            await say(other)
        await asyncio.gather(*[say(store) for store in [one, other] * 10])
        assert (await texts(one))[:3] == ["kept", "kept too", "Hello"]
        assert len(await texts(one)) == 44
        assert sql(pooled, "SHOW lock_timeout") == [("0",)]


async def test_a_pooler_without_transactions_is_refused_at_once(connect, postgres, url):
    with postgres.pooled(url, "statement") as pooled, pytest.raises(SessionError, match="pooling"):
        await say(connect(pooled))


async def test_an_outage_is_an_error_and_then_over(connect, postgres, url):
    await say(store := connect(url, patience=0.2))
    postgres.stop()
    for use in [say(store), connect(url).list_sessions()]:
        with pytest.raises(SessionError, match=f"127.0.0.1:{postgres.port}.* is running"):
            await use
    postgres.start()
    await say(store)
    assert len(await texts(store)) == 4


async def test_errors_never_show_the_password(connect, url):
    for wrong, reason in [
        (url.replace(PASSWORD, f"{PASSWORD}x"), "authentication failed"),
        (url + "x", "does not exist"),
        (url + "?nonsense=1", "not valid"),
        (url.replace(PASSWORD, f"a@{PASSWORD}"), "not valid"),
        (url.replace(PASSWORD, f"{PASSWORD}/a"), "not valid"),
        (url.replace(PASSWORD, f"{PASSWORD}%zz"), "not valid"),
        (url + "?options=-cdefault_transaction_read_only%3Don", "read-only"),
    ]:
        with pytest.raises(SessionError, match=reason) as raised:
            await say(connect(wrong))
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
