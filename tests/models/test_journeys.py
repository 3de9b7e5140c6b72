"""Runs that leave unusual histories, through a real Runner and on every strict server."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from cuecard import Agent, Runner, delegate_to
from tests.models.helpers import MODELS
from tests.models.strict import ANSWER

pytestmark = pytest.mark.parametrize("name", MODELS)
PLAN = "manage_todo_list"
A = ("a", {"key": "k"})
INSTRUCTION = "Help the user.\nThe time is {now}."


def a(key: str) -> str:
    """Look something up."""
    return "found"


def plan(status):
    item = {"id": 1, "title": "Look", "status": status, "evidence": "Seen."}
    return [(PLAN, {"operation": "write", "todoList": [item]})]


async def talk(provider, runner, *script):
    """One turn with these replies. The instruction changes each time."""
    provider.script, state = list(script), {"now": len(provider.seen)}
    events = [event async for event in runner.stream("Hi", session_id="s", state=state)]
    assert not provider.script
    assert "".join([event.content for event in events]).endswith(ANSWER)
    return events


async def test_planning(provider, name):
    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [a], planning=True))
    for _ in range(2):
        await talk(provider, runner, [], plan("in-progress"), [A, A], [], plan("completed"), [])
    assert "\n".join(provider.seen[-1].instructions).count('"Look"') == 1


async def test_a_staged_run(provider, name):
    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [a], staged=True))
    for _ in range(2):
        await talk(provider, runner, plan("in-progress"), [A], [], [], [])
    offered = [[PLAN], ["a", PLAN], ["a", PLAN], [PLAN], []]
    assert [seen.tools for seen in provider.seen] == offered * 2


async def test_transfers(provider, name):
    child = Agent("child", "You are the child. It is {now}.")
    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [a], [child]))
    await talk(provider, runner, [A, ("transfer_to_child", {}), A], [])
    assert "Help the user" not in str(provider.seen[-1].instructions)
    await talk(provider, runner, [("transfer_to_main", {})], [A], [])
    assert "You are the child" not in str(provider.seen[-1].instructions)


async def test_delegation(provider, name):
    helper = delegate_to(Agent("helper", "You help. It is {now}.", tools=[a]))
    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [a, helper]))
    ask = (helper.name, {"request": "Find it."})
    for _ in range(2):
        events = await talk(provider, runner, [A, ask, A, ask], [A], [], [], [])
        assert [e.status for e in events if e.type == "tool_result"] == ["done"] * 5
    assert provider.seen[-1].user_texts == ["Hi", "Hi"]


async def test_compaction_between_turns_and_within_one(provider, name):
    def long(key: str) -> str:
        """Say a lot."""
        return "word " * 400

    async def by_phase(model, request):
        calls = request.tools and steps and steps.pop()
        provider.script = [[("long", {"key": "k"})] if calls else []]
        async for piece in model.stream(request):
            yield piece

    model = provider.model(name, profile=replace(provider.model(name).profile, context_window=2000))
    runner, compactions = Runner(Agent("main", INSTRUCTION, "", model, [long])), []
    for now, count in enumerate([2, 6, 1]):
        steps, options = [True] * count, {"state": {"now": now}, "call_model": by_phase}
        events = [event async for event in runner.stream("Hi", session_id="s", **options)]
        compactions += [e for e in events if e.type == "notice" and e.code == "compacted"]
    assert len(compactions) > 1


async def test_a_cancelled_turn_whose_second_call_finished_first(provider, name):
    finished = asyncio.Event()

    async def slow() -> None:
        """Never end."""
        await asyncio.Event().wait()

    async def quick() -> str:
        """End at once."""
        finished.set()
        return "done"

    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [slow, quick]))
    turn = asyncio.create_task(talk(provider, runner, [("slow", {}), ("quick", {})]))
    await finished.wait()
    await asyncio.sleep(0.01)
    turn.cancel()
    await asyncio.wait([turn])
    await talk(provider, runner, [])
    assert "Interrupted" in json.dumps(provider.seen[-1].body)


async def test_a_turn_cancelled_in_the_middle_of_its_answer(provider, name):
    runner = Runner(Agent("main", INSTRUCTION, "", provider.model(name), [a]))
    await talk(provider, runner, [A], [])
    stream = runner.stream("Stop me", session_id="s")
    while not (await anext(stream)).content:
        pass
    await stream.aclose()
    await talk(provider, runner, [A], [])
    assert "Stop me" in str(provider.seen[-1].user_texts)
