"""No write that a tool was told had worked is lost, whoever else writes at the same time."""

import asyncio
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import Agent, Runner, ToolError, Variable, tool
from cuecard.core.errors import SessionError, StateConflictError
from cuecard.core.facts import StateChange
from cuecard.runtime.merging import merge
from cuecard.sessions import open_store
from cuecard.testing import call
from tests.runtime.helpers import Puppet, collect, facts, of_type, scripted, stored
from tests.sessions.conftest import connect, postgres, url  # noqa: F401
from tests.sessions.helpers import share


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def stores(request, tmp_path, connect):  # noqa: F811
    """Two handles on one store, as two servers have."""
    if request.param == "memory":
        return [open_store("memory")] * 2
    place = request.getfixturevalue("url") if request.param == "postgres" else tmp_path / "s.db"
    return [connect(place), connect(place)]


async def race(stores, change, start, count=10):
    """Each of `count` sessions reads the state, waits for all the others, and then writes it."""
    barrier = asyncio.Barrier(count)

    async def act(n: int, ctx):
        dict(ctx.state)
        await barrier.wait()
        return change(ctx.state, n) or "done"

    runners = [
        Runner(Agent("a", tools=[act]), user_id="u", model=Puppet(), session_service=store)
        for store in stores
    ]
    await runners[0].run("Hi", state=start)
    said = await asyncio.gather(*[runners[n % 2].run(f'/act {{"n": {n}}}') for n in range(count)])
    return said, await stores[0].get_shared_state(app_name="a", user_id="u")


@pytest.mark.parametrize(
    ("change", "start", "kept"),
    [
        (lambda s, n: s["user:x"].append(n), {"user:x": []}, list),
        (lambda s, n: s.setdefault("app:x", []).append(n), {}, list),
        (lambda s, n: s.update({"user:x": [*s.get("user:x", []), n]}), {}, list),
        (lambda s, n: s["user:x"]["a"].append(n), {"user:x": {"a": []}}, lambda x: x["a"]),
        (lambda s, n: s["user:x"].update({f"k{n}": n}), {"user:x": {}}, dict.values),
    ],
)
async def test_additions_from_ten_sessions_are_all_kept(stores, change, start, kept):
    said, state = await race(stores, change, start)
    assert said == ["done"] * 10
    assert sorted(kept(*state.values())) == list(range(10))


def redeem(state, _):
    if "SAVE10" in state["user:x"]:
        return "refused"
    return state["user:x"].append("SAVE10")


@pytest.mark.parametrize(
    ("change", "start", "end"),
    [
        (lambda s, n: s.update({"user:x": s["user:x"] - 100}), 100, 0),
        (lambda s, n: s["user:x"].update(c=s["user:x"]["c"] - 100), {"c": 100}, {"c": 0}),
        (lambda s, n: s["user:x"].remove("coupon"), ["coupon"], []),
        (lambda s, n: s.update({"user:x": s["user:x"] + "!"}), "", "!"),
        (lambda s, n: s.update({"user:x": not s["user:x"]}), False, True),
        (redeem, [], ["SAVE10"]),
    ],
)
async def test_of_writes_that_cannot_all_stand_only_one_is_done(stores, change, start, end):
    said, state = await race(stores, change, {"user:x": start})
    assert (said.count("done"), state) == (1, {"user:x": end})
    assert sum("'user:x' was changed by someone else" in text for text in said) == 9


async def test_a_call_that_loses_keeps_none_of_its_writes_and_asks_for_nothing(stores):
    async def spend(ctx):
        ctx.state["user:credit"] -= 100
        ctx.state["paid"] = True
        ctx.end_session()
        await stores[1].create_session(app_name="a", user_id="u", state={"user:credit": 0})

    agent = Agent("a", tools=[spend])
    runner, _ = scripted(agent, call("spend"), "ok", user_id="u", session_service=stores[0])
    events = await collect(runner, state={"user:credit": 100})
    assert [event.status for event in of_type(events, "tool_result")] == ["failed"]
    assert (await stored(runner)).state == {"user:credit": 0}
    assert (await runner.status("s")).status == "open"
    assert [fact.cause for fact in await facts(runner, StateChange)].count("written") == 0


@pytest.mark.parametrize("is_async", [True, False])
async def test_an_atomic_update_counts_every_session_and_holds_a_limit(stores, is_async):
    def take(seats):
        if len(seats) == 3:
            raise ValueError
        return [*seats, len(seats)]

    async def book(ctx):
        await ctx.update("app:tries", lambda tries: tries + 1, 0)
        return f"seat {(await ctx.update('app:seats', take, []))[-1]}"

    def book_sync(ctx):
        ctx.update_sync("app:tries", lambda tries: tries + 1, 0)
        return f"seat {ctx.update_sync('app:seats', take, [])[-1]}"

    agent = Agent("a", tools=[tool(book if is_async else book_sync, name="book")])
    runners = [Runner(agent, model=Puppet(), session_service=store) for store in stores]
    said = await asyncio.gather(*[runners[n % 2].run("/book") for n in range(10)])
    assert sorted(text for text in said if text.startswith("seat")) == [
        "seat 0",
        "seat 1",
        "seat 2",
    ]
    assert await stores[0].get_shared_state(app_name="a") == {
        "app:tries": 10,
        "app:seats": [0, 1, 2],
    }


async def test_a_hook_that_loses_runs_again(stores):
    async def count(ctx):
        visits = ctx.state.get("app:visits", 0)
        await asyncio.sleep(0)
        ctx.state["app:visits"] = visits + 1

    agent = Agent("a", before_reasoning=count, after_reasoning=count)
    runners = [Runner(agent, model=Puppet(), session_service=store) for store in stores]
    await asyncio.gather(*[runners[n % 2].run("Hi") for n in range(10)])
    assert await stores[0].get_shared_state(app_name="a") == {"app:visits": 20}


async def test_processes_keep_each_others_facts(tmp_path):
    program = f"""
import sys, cuecard, cuecard.sessions, cuecard.testing as t
def note(n: int, ctx): ctx.state.setdefault("app:facts", []).append(n)
mine = range(int(sys.argv[1]), 40, 2)
model = t.ScriptedModel([step for n in mine for step in (t.call("note", n=n), "ok")])
store = cuecard.sessions.open_store({str(tmp_path / "s.db")!r})
runner = cuecard.Runner(cuecard.Agent("a", tools=[note]), model=model, session_service=store)
[runner.run_sync("Hi") for _ in mine]
"""
    processes = [subprocess.Popen([sys.executable, "-c", program, first]) for first in "01"]
    assert [process.wait() for process in processes] == [0, 0]
    state = await open_store(str(tmp_path / "s.db")).get_shared_state(app_name="a")
    assert sorted(state["app:facts"]) == list(range(40))


@pytest.mark.parametrize("key", ["cart", "user:cart", "temp:cart"])
async def test_sync_calls_of_one_reply_keep_each_others_items(key):
    barrier = threading.Barrier(5, timeout=20)

    def add(item: str, ctx):
        cart = ctx.state.get(key, [])
        barrier.wait()
        ctx.state[key] = [*cart, item]

    agent = Agent("a", guidance=lambda ctx: "".join(sorted(ctx.state.get(key, []))), tools=[add])
    runner, model = scripted(agent, [call("add", item=i) for i in "abcde"], "ok", user_id="u")
    await runner.run("Hi")
    assert model.requests[1].system.endswith("abcde")


@pytest.mark.parametrize("key", ["n", "user:n"])
async def test_calls_of_one_reply_see_each_others_writes_at_once(stores, key):
    barrier = asyncio.Barrier(5)

    async def search(ctx):
        ctx.state[key] += 1
        ctx.state[f"{key}s"].append("same")
        await barrier.wait()

    agent = Agent("a", tools=[search])
    runner, _ = scripted(agent, [call("search")] * 5, "ok", user_id="u", session_service=stores[0])
    await collect(runner, state={key: 0, f"{key}s": []})
    assert (await stored(runner)).state == {key: 5, f"{key}s": ["same"] * 5}


async def test_a_calls_writes_are_stored_with_its_result_and_not_before():
    seen = []

    async def quick(ctx):
        ctx.state["quick"] = True

    async def slow(ctx):
        ctx.state["slow"] = True
        while len((session := await stored(runner)).messages) < 3:
            await asyncio.sleep(0)
        seen.append(dict(session.state))

    runner, _ = scripted(Agent("a", tools=[quick, slow]), [call("quick"), call("slow")], "ok")
    await collect(runner)
    assert seen == [{"quick": True}]
    assert (await stored(runner)).state == {"quick": True, "slow": True}


async def test_a_guard_is_asked_again_with_what_others_have_stored():
    spent = []

    async def meanwhile(_):
        store = runner.session_service
        await store.create_session(app_name="a", user_id="u", state={"user:credit": 0})
        return True

    spend = tool(
        lambda: spent.append(1), name="spend", confirm=True, when=lambda c: c.state["user:credit"]
    )
    runner, _ = scripted(Agent("a", tools=[spend]), "Hi", call("spend"), "ok", user_id="u")
    await collect(runner, state={"user:credit": 100})
    events = await collect(runner, approve=meanwhile)
    assert (of_type(events, "tool_result")[0].status, spent) == ("not_started", [])


async def test_a_thread_that_outlives_its_call_cannot_write():
    late, failed = threading.Event(), threading.Event()

    def hang(ctx):
        late.wait(20)
        with pytest.raises(Exception, match="after its call had ended"):
            ctx.state["x"] = 1
        failed.set()

    runner, _ = scripted(Agent("a", tools=[tool(hang, timeout=0.01)]), call("hang"), "ok")
    await collect(runner)
    late.set()
    assert failed.wait(20)


async def test_a_user_who_is_deleted_in_mid_turn_stays_deleted(stores):
    async def remember(ctx):
        ctx.state["user:facts"].append("new")
        await stores[1].delete_sessions(user_id="u")

    agent = Agent("a", tools=[remember])
    runner = Runner(agent, user_id="u", model=Puppet(), session_service=stores[0])
    await runner.run("Hi", state={"user:facts": ["old"]})
    with pytest.raises(SessionError):
        await runner.run("/remember")
    assert await stores[0].get_shared_state(app_name="a", user_id="u") == {}
    assert await stores[0].list_sessions() == []


async def test_grants_hold_for_one_run_and_hide_what_is_stored():
    def promote(ctx):
        ctx.state["role"] = "owner"

    runner, model = scripted(
        Agent("a", "Role: {role}", tools=[promote]), "1", call("promote"), "2", "3"
    )
    await collect(runner, state={"role": "guest"})
    await collect(runner, grants={"role": "admin"})
    await collect(runner)
    assert [r.system.split()[-1] for r in model.requests] == ["guest", "admin", "owner", "guest"]


async def test_who_changed_what_is_recorded_turn_by_turn():
    def buy(ctx):
        ctx.state["cart"].append(ctx.state["user:likes"])
        del ctx.state["old"]

    runner, _ = scripted(Agent("a", tools=[buy]), "Hi", call("buy"), "ok", user_id="u")
    start = {"cart": [], "user:likes": "tea"}
    await runner.session_service.create_session(
        app_name="a", user_id="u", session_id="s", state=start
    )
    await collect(runner)
    await collect(runner, state={"old": 1, "temp:pin": 1234})
    changes = [
        (f.turn, f.cause, f.call_id, f.changed, f.removed) for f in await facts(runner, StateChange)
    ]
    assert sorted(changes, key=lambda change: change[:2]) == [
        (1, "found", "", {"cart": []}, ()),
        (2, "found", "", {"user:likes": "tea"}, ()),
        (2, "given", "", {"old": 1}, ()),
        (2, "written", "call_2_0", {"cart": ["tea"]}, ("old",)),
    ]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


def holds(merged, base, side):
    """Whether all that `side` changed of `base` is in `merged`."""
    if repr(side) == repr(base):
        return True
    if isinstance(side, dict) and isinstance(merged, dict):
        old = base if isinstance(base, dict) else {}
        return all(holds(merged.get(k, ...), old.get(k, ...), side.get(k, ...)) for k in side | old)
    if isinstance(side, list) and isinstance(merged, list):
        remaining = iter(merged)
        return all(item in remaining for item in side)
    return repr(merged) == repr(side)


@given(JSON, JSON, JSON)
def test_a_merge_keeps_both_changes_or_fails(base, mine, theirs):
    try:
        merged = merge("key", base, mine, theirs)
    except StateConflictError:
        return
    assert holds(merged, base, mine)
    assert holds(merged, base, theirs)


async def test_an_open_session_sees_a_constants_new_default_and_keeps_a_variables():
    store = open_store("memory")
    for value in (1, 2):
        variables = {"fee": Variable(int, value, constant=True), "n": Variable(int, value)}
        agent = Agent("a", "{fee} {n}", variables=variables)
        runner, model = scripted(agent, "ok", session_service=store)
        await collect(runner)
    assert model.requests[0].system.endswith("2 1")


async def test_a_sibling_cannot_file_a_result_whose_write_is_yet_to_be_refused(stores):
    barrier = asyncio.Barrier(10)

    async def spend(ctx):
        ctx.state["app:credit"] = ctx.session.state["app:credit"] - 100
        await barrier.wait()

    async def look():
        await barrier.wait()

    await share(stores[0], {"app:credit": b"100"}, "a")
    agent, steps = Agent("a", tools=[spend, look]), ([call("spend"), call("look")], "ok")
    runners = [scripted(agent, *steps, session_service=stores[n % 2])[0] for n in range(5)]
    turns = await asyncio.gather(*[runner.run_turn("Hi") for runner in runners])
    assert sorted(turn.messages[2].status for turn in turns) == ["done", *["failed"] * 4]


async def test_an_update_that_refuses_changes_nothing_and_sees_the_latest_value(stores):
    def take(seats):
        seats.append("me")
        if len(seats) > 1:
            raise ToolError("Full.")
        return seats

    async def book(ctx):
        with pytest.raises(ToolError):
            await ctx.update("app:seats", take)
        assert ctx.state["app:seats"] == ["you"]
        await share(stores[1], {"app:seats": b"[]"}, "a")
        return await ctx.update("app:seats", take)

    runner = Runner(Agent("a", tools=[book]), model=Puppet(), session_service=stores[0])
    assert await runner.run("/book", state={"app:seats": ["you"]}) == '["me"]'


async def test_calls_that_one_tool_makes_side_by_side_conflict_too():
    barrier = asyncio.Barrier(3)

    async def spend(ctx):
        credit = ctx.state["credit"]
        await barrier.wait()
        ctx.state["credit"] = credit - 100
        return "paid"

    async def job(ctx):
        calls = [ctx.call_tool(tool(spend)) for _ in range(3)]
        return (await asyncio.gather(*calls, return_exceptions=True)).count("paid")

    assert (
        await Runner(Agent("a", tools=[job]), model=Puppet()).run("/job", state={"credit": 100})
        == "1"
    )


async def test_appends_that_alternate_are_all_kept():
    async def log(who: str, ctx):
        for n in range(3):
            ctx.state["log"] = [*ctx.state.get("log", []), f"{who}{n}"]
            await asyncio.sleep(0)

    runner, _ = scripted(Agent("a", tools=[log]), [call("log", who=who) for who in "ab"], "ok")
    await collect(runner)
    assert (await stored(runner)).state == {"log": ["a0", "b0", "a1", "b1", "a2", "b2"]}


async def test_a_call_that_loses_takes_back_what_a_sibling_has_stored_for_it(stores):
    async def buy(ctx):
        ctx.state["app:credit"] -= 100
        ctx.state["cart"].append("paid item")
        while "free item" not in (await stored(runner)).state["cart"]:
            await asyncio.sleep(0)
        await share(stores[1], {"app:credit": b"0"}, "a")

    async def gift(ctx):
        ctx.state["cart"].append("free item")

    agent = Agent("a", tools=[buy, gift])
    runner, _ = scripted(agent, [call("buy"), call("gift")], "ok", session_service=stores[0])
    await collect(runner, state={"app:credit": 100, "cart": []})
    assert (await stored(runner)).state == {"app:credit": 0, "cart": ["free item"]}


async def test_many_updates_of_one_key_do_not_race(tmp_path):
    seen = []

    async def count(ctx):
        await ctx.update("app:n", lambda n: seen.append(n) or n + 1, default=0)

    agent, store = Agent("a", before_reasoning=count), open_store(tmp_path / "s.db")
    runner, _ = scripted(agent, *["ok"] * 50, session_service=store)
    await asyncio.gather(*[runner.run("Hi", session_id=str(n)) for n in range(50)])
    assert seen == list(range(50))
