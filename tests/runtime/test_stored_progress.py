"""A turn that the first release paused goes on. Never regenerate `paused_session.json`."""

import asyncio
import json
from pathlib import Path

import msgspec
import pytest

from cuecard import Agent, tool
from cuecard.core.messages import AssistantMessage, Message, ToolCall, UserMessage
from cuecard.sessions import SessionKey
from cuecard.testing import call
from tests.runtime.helpers import results, scripted, stored, told


@tool(confirm=True)
def pay(amount: int):
    return f"paid {amount}"


async def settle(ctx):
    ctx.state["credit"] -= 10
    return await ctx.call_tool(pay, {"amount": 10})


CLERK = Agent("clerk", "Credit: {credit}", planning=True, tools=[Agent("bank", tools=[settle])])
AGENT = Agent("desk", sub_agents=[CLERK])


async def test_a_paused_delegate_with_a_plan_goes_on():
    saved = json.loads(Path(__file__).with_name("paused_session.json").read_bytes())
    done = [{"id": 1, "status": "completed", "evidence": "Paid."}]
    steps = ["Settled", call("manage_todo_list", operation="update", todoList=done), "Done"]
    runner, model = scripted(AGENT, *steps)
    async with runner.session_service.lease(SessionKey("desk", None, "s")) as lease:
        state = {key: msgspec.json.encode(value) for key, value in saved["state"].items()}
        messages = msgspec.convert(saved["messages"], list[Message])
        await lease.save(messages, state, [], msgspec.json.encode(saved["progress"]))

    status = await runner.status("s")
    assert (status.active_agent, status.approval.name) == ("clerk", "pay")
    assert await runner.run(session_id="s", approvals={status.approval.call_id: True}) == "Done"
    assert results(model.requests[0].messages)[-1] == ("settle", "done")
    assert '"title":"Pay"' in told(model.requests[1])
    assert (await stored(runner)).state == {"credit": 90}


async def test_calls_that_ran_side_by_side_before_the_pause_do_not_run_again():
    @tool
    def note(what: str):
        pytest.fail(f"{what} was noted twice")

    async def fan(ctx):
        noted = await asyncio.gather(*[ctx.call_tool(note, {"what": what}) for what in "xy"])
        return [*noted, await ctx.call_tool(pay, {"amount": 1})]

    progress = {
        "turn": 1,
        "unfinished": True,
        "frames": [{"agent": "a", "stage": "tools", "asked_at": 1}],
        "running": ["c"],
        "approval": {"type": "approval", "agent": "a", "call_id": "c.3", "name": "pay"}
        | {"arguments": '{"amount":1}', "approver": "operator", "preview": ""},
        "replay": {"results": {"c.2 note": ["done", "Y"], "c.1 note": ["done", "X"]}},
    }
    messages = [UserMessage("Go", turn=1), AssistantMessage(calls=(ToolCall("c", "fan", "{}"),))]
    runner, model = scripted(Agent("a", tools=[fan]), "Done")
    async with runner.session_service.lease(SessionKey("a", None, "s")) as lease:
        await lease.save(messages, {}, [], msgspec.json.encode(progress))
    await runner.run(session_id="s", approvals={"c.3": True})
    assert model.requests[0].messages[-1].text == '["X","Y","paid 1"]'
