import json
import sys

import pytest

from tests.testing.project import GATE, calls, turn

SENCHA = calls("price", tea="sencha")
FIND = {"transfer": "orders"}, calls("find", order_id="A-1001"), "Found."


def results(result):
    return [step.partition(" gives ")[2] for step in result.failure.steps if " gives " in step]


def test_mocks_answer_in_order_and_the_real_tool_never_runs(project):
    mocks = {"price": [{"error": "Closed."}, {"returns": {"price": 1}}]}
    result = project.result(turn(*[SENCHA] * 3, "Hi", expect={"ended": True}), mocks=mocks)
    assert results(result) == ["Error: Closed.", '{"price":1}', '{"price":1}']
    assert project.ran == []


def test_a_mock_can_set_state_and_transfer(project):
    mocks = {"verify": {"state": {"tier": "gold"}, "transfer": "billing"}}
    expect = {"topic": "billing", "state": {"tier": "gold", "verified": None}}
    assert (
        project.result(turn(calls("verify"), "Hi", expect=expect), mocks=mocks).status == "passed"
    )


def test_a_python_agents_tool_is_mocked(project):
    project.write(
        "app.py",
        "from cuecard import Agent\n\ndef wipe():\n    1 / 0\n\nshop = Agent('shop', tools=[wipe])",
    )
    step = turn(calls("wipe"), "Hi", mocks={"wipe": {"returns": "ok"}}, expect={"ended": True})
    assert results(project.result(step, agent="app.py:shop")) == ["ok"]


def test_a_tool_that_a_later_turn_mocks_does_not_run_before(project):
    later = turn("Hi", mocks={"price": {"returns": 1}}, expect={"topic": "desk"})
    assert "only a later turn" in project.result(turn(SENCHA, "Hi"), later).explanation()
    assert project.ran == []


@pytest.mark.parametrize("name", ["find_order", "flow://FindOrder", "FindOrder", "find"])
def test_a_mock_replaces_a_bound_action_and_the_script_goes_on(project, name):
    project.copy("orders.agent", "orders_actions.yaml")
    mocks = {name: {"returns": {"order_id": "A-1001", "status": "lost", "total": "7"}}}
    expect = {"state": {"status": "lost", "total": 7}, "prompt": {"contains": "A-1001 is lost"}}
    keys = {"agent": "orders.agent", "actions": "orders_actions.yaml"}
    assert project.result(turn(*FIND, expect=expect), mocks=mocks, **keys).status == "passed"
    assert "packing" in project.result(turn(*FIND, expect=expect), **keys).explanation()


def test_an_action_that_the_script_runs_itself_is_mocked_and_seen(project):
    project.write("gate.agent", GATE)
    expect = {"topic": "members", "calls": {"name": "look_up", "with": {"who": "Ada"}}}
    keys = {"agent": "gate.agent", "state": {"who": "Ada"}}
    for member, status in ((True, "passed"), (False, "failed")):
        mocks = {"look_up": {"returns": member}}
        assert project.result(turn("Hi", expect=expect), mocks=mocks, **keys).status == status


@pytest.mark.parametrize("name", ["find_order", "find"])
def test_a_misspelt_output_is_an_error(project, name):
    project.copy("orders.agent")
    mocks = {name: {"returns": {"stauts": "lost"}}}
    result = project.result(
        turn(*FIND, expect={"topic": "orders"}), agent="orders.agent", mocks=mocks
    )
    assert "Did you mean 'status'?" in result.error


def test_an_mcp_tool_is_mocked_beside_a_real_one(project):
    project.write(
        "server.py",
        """\
        from mcp.server import MCPServer

        server = MCPServer("shop")

        @server.tool()
        def stock() -> str:
            return "real stock"

        @server.tool()
        def order() -> str:
            return "real order"

        server.run()
        """,
    )
    entry = {"command": sys.executable, "args": [str(project.folder / "server.py")]}
    project.write("agent.yaml", json.dumps({"mcp_servers": {"shop": entry}}))
    step = turn(calls("stock"), calls("order"), "Hi", expect={"ended": True})
    result = project.result(step, mocks={"order": {"returns": "mock order"}})
    assert not result.error
    assert "real stock" in results(result)[0]
    assert results(result)[1] == "mock order"


HOOKED = """\
import shelf
from cuecard import Agent, tool

price = tool(shelf.price)

async def prepare(ctx):
    ctx.state["quote"] = await ctx.call_tool(price, {"tea": "sencha"})

agent = Agent("shop", before_reasoning=prepare)
"""


def test_a_tool_that_only_a_hook_calls_is_mocked_and_seen(project):
    project.write("app.py", HOOKED)
    project.write("shelf.py", "def price(tea: str):\n    1 / 0")
    expect = {"calls": {"name": "price", "with": {"tea": "sencha"}}, "state": {"quote": 7}}
    step, mock = turn("Hi", expect=expect), {"returns": 7}
    assert project.result(step, agent="app.py", mocks={"price": mock}).status == "passed"
    assert (
        "Did you mean 'price'?" in project.result(step, agent="app.py", mocks={"prise": mock}).error
    )
    step = turn("Hi", expect={"not_called": "price"})
    assert results(project.result(step, agent="app.py", mocks={"price": mock})) == ["7"]


TWICE = """\
variables:
    n: mutable number = 0
start_agent main:
    actions:
        pay:
            require_user_confirmation: True
            inputs:
                amount: number
    reasoning:
        actions:
            pay: @actions.pay
                with amount = 1
                set @variables.n = 1
                run @actions.pay
                    with amount = 2
"""


def test_an_action_that_its_own_callback_runs_is_a_second_call(project):
    project.write("twice.agent", TWICE)
    first, second = [{"name": "pay", "with": {"amount": amount}} for amount in (1, 2)]
    for confirm, expect, status in [
        (True, {"calls": [first, second]}, "passed"),
        (True, {"not_called": first}, "failed"),
        ([True, False], {"calls": first, "not_called": second, "refused": "pay"}, "passed"),
    ]:
        step = turn(calls("pay"), "Paid", confirm=confirm, expect=expect)
        assert project.result(step, agent="twice.agent", mock_actions=True).status == status


def test_the_state_after_a_failed_turn_is_what_was_stored(project):
    project.write("twice.agent", TWICE + "                set @variables.n = 1 / 0\n")
    for n, status in ((1, "passed"), (0, "failed")):
        step = turn(calls("pay"), confirm=True, expect={"error": "zero", "state": {"n": n}})
        assert project.result(step, agent="twice.agent", mock_actions=True).status == status


def test_a_turns_mock_wins_whichever_name_it_uses(project):
    project.copy("orders.agent")
    old, new = [{"returns": {"status": status}} for status in ("old", "new")]
    step = turn(*FIND, mocks={"find_order": new}, expect={"state": {"status": "new"}})
    mocks = {"find_order": old, "FindOrder": old}
    assert project.result(step, agent="orders.agent", mocks=mocks).status == "passed"


def test_a_hook_cannot_swallow_a_confirmation_that_has_no_answer(project):
    project.write(
        "app.py",
        """\
        from contextlib import suppress
        from cuecard import Agent, tool

        async def prepare(ctx):
            with suppress(Exception):
                await ctx.call_tool(tool(lambda: 1, name="wipe", confirm=True))

        agent = Agent("shop", before_reasoning=prepare)
        """,
    )
    result = project.result(turn("Hi", expect={"topic": "shop"}), agent="app.py")
    assert "wipe asks for one" in result.explanation()
