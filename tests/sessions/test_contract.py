"""What every store promises."""

import asyncio
import time
from datetime import datetime, timedelta

import pytest
from msgspec.structs import replace

from cuecard.core.errors import SessionError, StaleStateError
from cuecard.core.facts import Draft, Ending, StateChange
from cuecard.core.files import Location
from cuecard.core.messages import (
    AssistantMessage,
    Attachment,
    Image,
    Native,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import SessionKey
from tests.sessions.helpers import IDS, KEY, lines, record, say, share, texts

pytestmark = pytest.mark.parametrize("location", ["memory", "sqlite", "postgres"], indirect=True)
ODD = "a\0b\r\n'\"\\n %s ? {} 你好 שלום 🎉\ufeff"


async def test_an_empty_store_reads_as_empty(store):
    assert await store.list_sessions() == []
    assert await store.get_session(**IDS) is None
    assert await store.get_calls(**IDS) == []
    assert await store.get_shared_state(app_name="app", user_id="ada") == {}
    assert await store.delete_sessions(user_id="ada") == 0
    assert not await store.delete_session(**IDS)


async def test_everything_survives_a_round_trip(store):
    messages = [
        UserMessage(ODD, (Image("https://a/b"),), (Attachment("f", ODD),), turn=1, key="k"),
        AssistantMessage("", (ToolCall("c", "t", ODD),), "a", Native("x", "m", {"s": [1]}), False),
        ToolResult("c", "t", ODD, "interrupted", branch="b"),
    ]
    sections = (Section("a", Location("f", 1), ODD * 500, lines=(1, 2)), Section("a", "", ""))
    prompt = Prompt(sections, ("t",), "a", "review", (ToolSpec("t", ODD, {"a": [1]}),), {"b": 2})
    calls = [CallRecord(1, prompt, "m", 2.5, ODD, "kept", Usage(1, 2, 3, 4), ODD), record(2)]
    async with store.lease(KEY) as lease:
        await lease.save(messages, {"名": b'"\\u0000"'}, calls, b'{"p":1}')
    session = await store.get_session(**IDS)
    assert (session.messages, session.state) == (messages, {"名": "\0"})
    assert session.progress == b'{"p":1}'
    assert session.title.startswith("a\0b")
    assert await store.get_calls(**IDS) == calls
    assert await store.get_calls(**IDS, turn=2) == calls[1:]
    async with store.lease(KEY) as lease:
        assert (list(lease.messages), lease.progress) == (messages, b'{"p":1}')
        assert lease.state == {"名": b'"\\u0000"'}


async def test_a_session_begins_with_its_first_save(store):
    async with store.lease(KEY) as lease:
        assert (list(lease.messages), lease.state, lease.progress) == ([], {}, b"")
    assert await store.list_sessions() == []


async def test_a_lease_shows_the_start_of_the_turn(store):
    await say(store, "one", state={"n": b"1"})
    async with store.lease(KEY) as lease:
        await lease.save([UserMessage("two")], {"n": b"2"}, [], b"new")
        assert [m.text for m in reversed(lease.messages)] == ["re: one", "one"]
        assert lease.messages[1:] == [lease.messages[-1]] == [AssistantMessage("re: one")]
        assert (lease.state, lease.progress) == ({"n": b"1"}, b"{}")


async def test_title_turns_and_times(store):
    start = time.time()
    async with store.lease(KEY) as lease:
        await lease.save([UserMessage("summary", origin="runtime", turn=3)], {}, [], b"")
        await lease.save([UserMessage("\n Where is\nmy order" + "?" * 200, turn=1)], {}, [], b"")
        assert (await store.get_session(**IDS)).turns == 3
        await lease.save([UserMessage("Another")], {}, [record(7)], b"")
    [info] = await store.list_sessions()
    assert (info.title, info.turns) == ("Where is my order".ljust(80, "?"), 7)
    assert start <= info.created_at <= info.updated_at <= time.time()


async def test_create(store):
    made = await store.create_session(**IDS, state={"a": [1], "user:b": None})
    assert (made.id, made.state, made.turns) == ("s1", {"a": [1], "user:b": None}, 0)
    assert made == await store.get_session(**IDS)
    async with store.lease(KEY):
        with pytest.raises(SessionError, match="exists already"):
            await store.create_session(**IDS)
    first, second = [await store.create_session(app_name="app") for _ in range(2)]
    assert first.id != second.id
    assert first.user_id is None


async def test_only_one_of_two_creations_wins(store):
    tries = [store.create_session(**IDS, state={"n": n}) for n in range(2)]
    won, refused = await asyncio.gather(*tries, return_exceptions=True)
    assert isinstance(refused, SessionError)
    assert won.state == (await store.get_session(**IDS)).state == {"n": 0}


@pytest.mark.parametrize(
    ("state", "reason"),
    [({"temp:a": 1}, "one run"), ({"user:a": 1}, "no user_id"), ({"a": object()}, "JSON")],
)
async def test_create_refuses_state_that_cannot_last(store, state, reason):
    with pytest.raises(SessionError, match=reason):
        await store.create_session(app_name="app", state={"app:fine": 1} | state)
    assert await store.list_sessions() == []
    assert await store.get_shared_state(app_name="app") == {}


async def test_a_refused_save_stores_nothing(store):
    await say(store)
    async with store.lease(KEY) as lease:
        with pytest.raises(SessionError, match="State key"):
            await lease.save([UserMessage("no")], {"app:a": b"1", "\0": b"2"}, [record(2)], b"x")
    session = await store.get_session(**IDS)
    assert (len(session.messages), session.state, session.progress) == (2, {}, b"{}")


async def test_scopes(store):
    await say(store, state={"own": b"1", "user:u": b"2", "app:a": b"3", "app:gone": b"4"})
    await say(store, key=KEY._replace(session_id="s2"), state={"app:gone": None})
    for key, expected in {
        KEY: {"own", "user:u", "app:a"},
        KEY._replace(session_id="s2"): {"user:u", "app:a"},
        KEY._replace(user_id="bob"): {"app:a"},
        KEY._replace(user_id=None): {"app:a"},
        KEY._replace(app_name="other"): set(),
    }.items():
        async with store.lease(key) as lease:
            assert set(lease.state) == expected
    assert await store.get_shared_state(app_name="app", user_id="ada") == {"user:u": 2, "app:a": 3}


async def test_shared_state_can_be_written_without_a_session(store):
    ada = {"app_name": "app", "user_id": "ada"}
    await share(store, {"app:a": b"1", "user:u": b"2", "user:x": b"3"}, **ada)
    await share(store, {"user:x": None}, **ada)
    assert await store.get_shared_state(**ada) == {"app:a": 1, "user:u": 2}
    assert await store.get_shared_state(app_name="app", user_id="bob") == {"app:a": 1}
    assert await store.list_sessions() == []


async def test_concurrent_writes_to_shared_state_all_survive(store):
    await asyncio.gather(
        *[
            say(store, key=KEY._replace(session_id=f"s{n}"), state=dict.fromkeys(names, b"1"))
            for n in range(300)
            for names in [(f"app:{n}", f"user:{n}", "app:all")]
        ]
    )
    assert len(await store.get_shared_state(app_name="app", user_id="ada")) == 601
    assert await store.delete_sessions(app_name="app") == 300


async def test_facts_are_kept_in_order(store):
    facts = [StateChange("given", {"a": [1]}, turn=1), Draft(ODD, turn=2), Ending("failed", turn=2)]
    async with store.lease(KEY) as lease:
        await lease.save([], {}, [], b"", facts=facts[:2])
        await lease.save([], {}, [], b"", facts=facts[2:])
    assert await store.get_facts(**IDS) == facts
    assert await store.get_facts(**IDS, turn=2) == facts[1:]
    await store.delete_session(**IDS)
    assert await store.get_facts(**IDS) == []


async def test_a_save_that_finds_other_values_stores_nothing(store):
    async with store.lease(KEY) as lease:
        await share(store, {"app:a": b"1", "app:other": b"2"})
        save = [UserMessage("paid")], {"own": b"1", "app:a": b"5"}, [record(1)], b"x"
        with pytest.raises(StaleStateError) as raised:
            await lease.save(*save, facts=[Draft("")], expected={"app:a": None, "user:b": None})
        assert raised.value.current == {"app:a": b"1", "user:b": None}
        assert await store.list_sessions() == []
        shared = await lease.save(*save, expected=raised.value.current, refresh=True)
        assert shared == {"app:a": b"5", "app:other": b"2"}
        assert await lease.save([], {}, [], b"") is None
    assert (await texts(store), await store.get_facts(**IDS)) == (["paid"], [])


async def test_saves_that_arrive_together_lose_no_update(store):
    async def add(n):
        async with store.lease(KEY._replace(session_id=str(n))) as lease:
            seen = None
            while True:
                more = {"user:n": b"%d" % (int(seen or 0) + 1)}
                try:
                    return await lease.save([], more, [], b"", expected={"user:n": seen})
                except StaleStateError as error:
                    seen = error.current["user:n"]

    await asyncio.gather(*map(add, range(30)))
    assert await store.get_shared_state(app_name="app", user_id="ada") == {"user:n": 30}


async def test_deleting_a_user_stops_a_turn_that_has_saved_nothing(store):
    await say(store, state={"user:old": b"1"})
    new, bobs = KEY._replace(session_id="new"), KEY._replace(user_id="bob")
    async with store.lease(new) as lease, store.lease(bobs) as other:
        await store.delete_sessions(older_than=timedelta(days=1))
        await store.delete_sessions(user_id="ada")
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save([UserMessage("late")], {"user:old": b"2"}, [], b"")
        await other.save([UserMessage("fine")], {}, [], b"")
    assert await store.get_shared_state(app_name="app", user_id="ada") == {}
    assert [info.user_id for info in await store.list_sessions()] == ["bob"]


async def test_a_lease_that_keeps_no_session_stores_only_shared_state(store):
    await say(store, state={"own": b"1", "user:n": b"1"})
    async with store.lease(KEY), store.lease(KEY, keep=False) as lease:
        assert (list(lease.messages), lease.state) == ([], {"user:n": b"1"})
        save = [UserMessage("gone")], {"own": b"2", "user:n": b"2"}, [record(1)], b"x"
        await lease.save(*save, expected={"user:n": b"1"})
        with pytest.raises(StaleStateError):
            await lease.save(*save, expected={"user:n": b"1"})
        [info] = await store.list_sessions()
        assert (await store.get_session(**info.ids)).state == {"own": 1, "user:n": 2}
        assert (await texts(store), info.calls) == (["Hello", "re: Hello"], 1)
        await store.delete_sessions(user_id="ada")
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save(*save)


async def test_sessions_and_calls_come_in_pages(store, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)  # as a coarse clock would
    for n in range(7):
        await say(store, key=KEY._replace(session_id=str(n)))
        await say(store)
    pages = [await store.list_sessions(limit=3)]
    while pages[-1]:
        pages.append(await store.list_sessions(limit=3, after=pages[-1][-1].cursor))
    assert [len(page) for page in pages] == [3, 3, 2, 0]
    assert [info for page in pages for info in page] == await store.list_sessions()
    assert [call.turn for call in await store.get_calls(**IDS, offset=4, limit=2)] == [5, 6]
    assert await store.get_calls(**IDS, turn=3, offset=1) == []
    with pytest.raises(SessionError, match="not the cursor"):
        await store.list_sessions(after="s1")


async def test_sessions_are_found_by_time_text_and_version(store, monkeypatch):
    monkeypatch.setattr(store, "PAGE", 2)
    for name, text, version in [("a", 'Die "STRASSE"', "v1"), ("b", "x", "v2"), ("c", "y", "v1")]:
        async with store.lease(KEY._replace(session_id=name, user_id=None)) as lease:
            await lease.save([UserMessage(text)], {}, [replace(record(1), version=version)], b"")
        await asyncio.sleep(0.002)
    await say(store)

    async def ids(**filters):
        return "".join(info.id for info in await store.list_sessions(**filters))

    middle = datetime.fromtimestamp((await store.list_sessions())[2].updated_at - 0.001)
    assert (await ids(since=middle), await ids(until=middle)) == ("s1cb", "a")
    assert await ids(text='"straße"') == await ids(version="v1", until=middle) == "a"
    assert await ids(text="role") == await ids(text="%") == await ids(version="v") == ""
    assert (await ids(version="v1"), await ids(text="e", limit=1)) == ("ca", "s1")
    assert (await store.latest_session()).id == "c"
    assert (await store.latest_session(app_name="app", user_id="ada")).id == "s1"
    assert await store.latest_session(app_name="other") is None


async def test_turns_are_summed_up_by_version(store, monkeypatch):
    monkeypatch.setattr(store, "PAGE", 2)

    def call(turn, version, time, error="", model="openai:gpt-4o-mini"):
        usage = Usage() if error else Usage(1000, 100, 400)
        return replace(
            record(turn), version=version, time=time, error=error, usage=usage, model=model
        )

    def ending(turn, status):
        return Ending(status, turn=turn, version="new", time=30.0)

    for name, calls, facts in [
        ("a", [call(1, "old", 10, "retried"), call(1, "old", 11), call(2, "new", 20)], []),
        ("b", [call(1, "new", 21), call(1, "new", 22)], [ending(1, "cancelled")]),
        ("c", [], [ending(1, "failed")]),  # before any call
        ("d", [call(1, "", 1, model="mine"), call(2, "", 2, "down")], []),
    ]:
        async with store.lease(KEY._replace(session_id=name)) as lease:
            await lease.save([], {}, calls, b"", facts=facts)
    new, old, first = await store.summarize_versions()
    assert [(t.version, t.sessions, t.turns, t.errors, t.calls) for t in (new, old, first)] == [
        ("new", 3, 3, 1, 3),
        ("old", 1, 1, 0, 2),
        ("", 1, 2, 1, 2),
    ]
    assert (new.usage, new.first_used, new.last_used) == (Usage(3000, 300, 1200), 20, 30)
    assert new.cost == pytest.approx(3 * cost_of("openai:gpt-4o-mini", Usage(1000, 100, 400)))
    assert first.cost is None
    window = {"since": datetime.fromtimestamp(11), "until": datetime.fromtimestamp(21)}
    assert [t.calls for t in await store.summarize_versions(**window)] == [1, 1]
    assert await store.summarize_versions(user_id="bob") == []


async def test_odd_ids_work_or_are_refused(store):
    longest = "".join(chr(0x20000 + 79 * n) for n in range(512))
    for name in ["'; -- %s ? {} ../ 你好", "S1", "s1", " ", longest]:
        await say(store, name, SessionKey(name, name, name), {name: b"1"})
        [info] = await store.list_sessions(session_id=name)
        assert (info.app_name, info.user_id, info.id) == (name, name, name)
    for name in ["", "a\0", "\ud800", "x" * 513, 7]:
        for field in IDS:
            with pytest.raises(SessionError, match=f"The {field} .* cannot be used"):
                await say(store, key=KEY._replace(**{field: name}))
            with pytest.raises(SessionError, match=f"The {field} .* cannot be used"):
                await store.delete_sessions(**{field: name})


async def test_listing(store):
    for key in [("a", "ada", "1"), ("a", None, "2"), ("b", "ada", "3"), ("a", "ada", "1")]:
        await say(store, key=SessionKey(*key))

    async def ids(**filters):
        return "".join(info.id for info in await store.list_sessions(**filters))

    assert await ids() == "132"
    assert await ids(limit=2) == await ids(user_id="ada") == "13"
    assert await ids(app_name="a") == "12"
    assert await ids(session_id="2") == "2"
    assert await ids(app_name="b", session_id="1") == await ids(limit=0) == ""


async def test_deleting_one_session(store):
    nobodys = KEY._replace(user_id=None)
    await say(store, state={"own": b"1", "user:u": b"2"})
    await say(store, key=nobodys)
    assert await store.delete_session(app_name="app", session_id="s1")
    assert await store.get_calls(**IDS) == [record(1)]
    assert await store.delete_session(**IDS)
    assert await store.get_calls(**IDS) == []
    await say(store, "again")
    assert await texts(store) == ["again", "re: again"]
    assert (await store.get_session(**IDS)).state == {"user:u": 2}
    assert await store.get_calls(**IDS) == [record(1)]


async def test_deleting_by_user_and_age(store):
    for key in [KEY, KEY._replace(app_name="other"), KEY._replace(user_id="bob")]:
        await say(store, key=key, state={"user:u": b"1", "app:a": b"2"})
    with pytest.raises(SessionError, match="which sessions"):
        await store.delete_sessions()
    with pytest.raises(SessionError, match="negative"):
        await store.delete_sessions(older_than=timedelta(days=-1))
    assert await store.delete_sessions(older_than=timedelta(hours=1)) == 0
    assert await store.delete_sessions(app_name="app", user_id="ada") == 1
    assert await store.get_shared_state(app_name="app", user_id="ada") == {"app:a": 2}
    assert await store.delete_sessions(user_id="ada", older_than=timedelta(0)) == 1
    assert "user:u" in await store.get_shared_state(app_name="other", user_id="ada")
    assert await store.delete_sessions(user_id="ada") == 0
    assert await store.get_shared_state(app_name="other", user_id="ada") == {"app:a": 2}
    assert (await store.get_session(**IDS | {"user_id": "bob"})).state["user:u"] == 1


async def test_a_turn_cannot_write_after_a_deletion_or_its_end(store):
    await say(store)
    async with store.lease(KEY) as ended:
        pass
    with pytest.raises(SessionError, match="no longer write"):
        await ended.save([UserMessage("late")], {}, [], b"")
    async with store.lease(KEY) as lease:
        await store.delete_session(**IDS)
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save([UserMessage("late")], {}, [], b"")
    assert await store.list_sessions() == []


async def test_changing_prompts_are_recorded_exactly(store):
    prompt, expected = lines(1500), []
    for turn in range(1, 9):
        prompt[turn * 97 : turn * 100] = lines(turn % 3 * 20, seed=turn)
        expected.append(record(turn, "\n".join(prompt), late="\n".join(prompt[turn:200])))
        await say(store, prompt=expected[-1].prompt.text, late=expected[-1].late)
    assert await store.get_calls(**IDS) == expected


async def test_turns_are_serialised_across_tasks_threads_and_loops(store):
    async def count():
        async with store.lease(KEY) as lease:
            await asyncio.sleep(0.001)
            await lease.save([UserMessage(str(len(lease.messages)))], {}, [], b"")

    async def several():
        await asyncio.gather(*[count() for _ in range(10)])

    await asyncio.gather(several(), *[asyncio.to_thread(asyncio.run, several()) for _ in range(3)])
    assert await texts(store) == [str(n) for n in range(40)]


async def test_saves_of_one_turn_may_overlap(store):
    async with store.lease(KEY) as lease:
        await asyncio.gather(*[lease.save([UserMessage(n)], {}, [], b"") for n in "abcdef"])
    async with store.lease(KEY) as lease:
        assert [m.text for m in lease.messages] == await texts(store) == list("abcdef")


async def test_the_last_save_is_whole_and_the_session_goes_on(store):
    for text in "ab":
        async with store.lease(KEY) as lease:
            with pytest.raises(StaleStateError):
                await lease.save(
                    [UserMessage("no")], {}, [], b"", expected={"app:a": b"7"}, last=True
                )
            await lease.save([UserMessage(text)], {"app:a": b"1"}, [record(1)], b"x", last=True)
    assert await texts(store) == ["a", "b"]
    async with store.lease(KEY) as lease:
        await store.delete_session(**IDS)
        with pytest.raises(SessionError, match="no longer write"):
            await lease.save([UserMessage("late")], {}, [], b"", last=True)
    assert await store.list_sessions() == []


async def test_waiting_is_bounded_and_holds_up_no_other_session(connect, location):
    store = connect(location, wait=0.05)
    async with store.lease(KEY):
        with pytest.raises(SessionError, match="'s1' is still busy"):
            await say(store)
        await say(store, key=KEY._replace(session_id="s2"))
    await say(store)


async def test_a_cancel_at_any_moment_leaves_the_session_free(store):
    for steps in range(12):
        async with store.lease(KEY):
            first, second = [asyncio.create_task(say(store)) for _ in range(2)]
            await asyncio.sleep(0)
        for _ in range(steps):
            await asyncio.sleep(0)
        first.cancel()
        await second
        await asyncio.wait([first])
    assert (await texts(store)).count("re: Hello") >= 12
