from contextlib import aclosing, suppress

import pytest

from cuecard import (
    Agent,
    ApprovalRequiredError,
    Retry,
    Runner,
    ToolContext,
    ToolError,
    delegate_to,
    tool,
    transfer_to,
)
from cuecard.core.errors import (
    AnswerError,
    ConfigError,
    ContextOverflowError,
    LimitError,
    ModelError,
    SessionError,
)
from cuecard.core.messages import ToolCall
from cuecard.sessions import SqliteSessionService
from cuecard.testing import call
from tests.runtime.helpers import (
    answer,
    assert_well_formed,
    collect,
    of_type,
    results,
    scripted,
    stored,
    told,
)


def read(): ...
def edit(): ...


READER = Agent("reader", "READ ONLY", "Looks at things.", tools=[read])
EDITOR = Agent("editor", "MAY EDIT", "Changes things.", tools=[edit])
TEAM = Agent("root", "ROOT TEXT", sub_agents=[READER, EDITOR, Agent("plain")])


async def test_a_transfer_leaves_no_trace_and_keeps_the_next_turn():
    steps = [call("transfer_to_reader"), "1", call("transfer_to_editor"), "2", "3"]
    runner, model = scripted(TEAM, *steps, late_system=True)
    for _ in range(3):
        await collect(runner)
    assert [r.agent for r in model.requests] == ["root", "reader", "reader", "editor", "editor"]
    assert model.requests[0].tools[0].description == "Looks at things."
    last = model.requests[-1]
    assert "MAY EDIT" in last.system
    assert "READ ONLY" not in repr(last)
    assert "ROOT TEXT" not in repr(last)
    assert [t.name for t in last.tools] == [
        "edit",
        "transfer_to_root",
        "transfer_to_reader",
        "transfer_to_plain",
    ]
    assert (await runner.explain(session_id="s")).agent == "editor"


async def test_a_sub_agent_without_an_instruction_inherits():
    assert "ROOT TEXT" in (await Runner(TEAM).explain(agent="plain")).text


async def test_only_the_first_transfer_of_a_batch_happens():
    runner, model = scripted(TEAM, [call("transfer_to_reader"), call("transfer_to_editor")], "ok")
    await collect(runner)
    assert model.requests[1].agent == "reader"
    assert [status for _, status in results(model.requests[1].messages)] == ["done", "not_started"]


async def test_a_removed_agent_gives_way_to_the_root():
    runner, _ = scripted(TEAM, call("transfer_to_reader"), "ok")
    await collect(runner)
    edited, model = scripted(Agent("root"), "ok", session_service=runner.session_service)
    [notice] = of_type(await collect(edited), "notice")
    assert (notice.code, model.requests[0].agent) == ("agent_removed", "root")


def test_trees_are_checked():
    with pytest.raises(ConfigError, match="already taken"):
        Runner(Agent("a", sub_agents=[Agent("b"), Agent("b")]))
    with pytest.raises(ConfigError, match="Did you mean 'reader'"):
        Runner(Agent("a", sub_agents=[READER], tools=[delegate_to("raeder")]))
    with pytest.raises(ConfigError, match="two tools named 'read'"):
        Runner(Agent("a", tools=[read, read]))


async def test_names_in_other_scripts_get_distinct_tools():
    names = (await Runner(Agent("a", sub_agents=[Agent("销售"), Agent("客服")])).explain()).tools
    assert len(set(names)) == 2


async def test_a_delegate_sees_the_conversation_and_answers_only_its_caller():
    steps = [
        [call("ask_reader", request="Look"), call("edit")],
        call("read"),
        "Found it",
        "Final",
        "Later",
    ]
    runner, model = scripted(Agent("a", tools=[READER, edit]), *steps)
    assert answer(await collect(runner, "Question")) == "Final"
    assert [m.text for m in model.requests[1].messages] == ["Question", "[request from a]\nLook"]
    assert [m.text for m in model.requests[3].messages] == ["Question", "", "Found it", ""]
    await collect(runner)
    assert model.requests[-1].agent == "a"
    for request in model.requests:
        assert_well_formed(request.messages)


async def test_guards_hide_and_refuse():
    def log_in(ctx: ToolContext):
        ctx.state["in"] = True

    agent = Agent(
        "a", tools=[tool(log_in, sequential=True), tool(edit, when=lambda ctx: ctx.state.get("in"))]
    )
    runner, model = scripted(agent, [call("log_in"), call("edit")], call("edit"), "ok")
    await collect(runner)
    assert [[t.name for t in r.offered] for r in model.requests[:2]] == [
        ["log_in"],
        ["log_in", "edit"],
    ]
    assert results(model.requests[2].messages)[1:] == [("edit", "not_started"), ("edit", "done")]


async def test_hooks_and_a_second_reply_after_a_transfer():
    def before(ctx):
        ctx.state["visits"] = ctx.state.get("visits", 0) + 1

    agent = Agent(
        "a",
        "Visit {visits}.",
        tools=[read],
        sub_agents=[EDITOR],
        before_reasoning=before,
        after_reasoning=lambda ctx: ctx.transfer("editor"),
    )
    runner, model = scripted(agent, call("read"), "One", "Two")
    assert answer(await collect(runner)) == "One\n\nTwo"
    assert "Visit 1." in told(model.requests[1])
    assert model.requests[2].messages[-1].origin == "runtime"


async def test_a_cycle_is_shown():
    ping = Agent("ping", before_reasoning=lambda ctx: ctx.transfer("pong"))
    pong = Agent("pong", before_reasoning=lambda ctx: ctx.transfer("ping"))
    with pytest.raises(LimitError, match="pong -> ping -> pong"):
        await scripted(Agent("a", sub_agents=[ping, pong], entry="ping"))[0].run("Hi")


async def test_check_answer_can_retry_replace_and_give_up():
    def check(ctx, text):
        return Retry("No prices.") if "$" in text else text.upper()

    runner, model = scripted(Agent("a", check_answer=check), "$5", "free", *["$"] * 3)
    assert answer(await collect(runner)) == "FREE"
    assert told(model.requests[1]).endswith("No prices.")
    assert [m.text for m in (await stored(runner)).messages] == ["Hi", "FREE"]
    with pytest.raises(AnswerError):
        await collect(runner)
    assert "No prices." not in told(model.requests[2])


class TestConfirmation:
    @pytest.fixture
    def paid(self):
        return []

    @pytest.fixture
    def pay(self, paid):
        @tool(confirm=True, preview=lambda arguments: f"Pay {arguments['amount']}")
        def pay(amount: int):
            paid.append(amount)
            return "paid"

        return pay

    @pytest.mark.parametrize(
        ("yes", "status"), [(True, "done"), (False, "denied"), ("no", "denied")]
    )
    async def test_a_callback_decides(self, pay, paid, yes, status):
        asked = []
        runner, model = scripted(
            Agent("a", tools=[pay]),
            call("pay", amount=5),
            "ok",
            approve=lambda e: asked.append(e) or yes,
        )
        await runner.run("Hi")
        assert [(e.preview, e.approver) for e in asked] == [("Pay 5", "operator")]
        assert results(model.requests[1].messages) == [("pay", status)]
        assert paid == ([5] if status == "done" else [])

    async def test_a_pause_inside_a_delegate_survives_a_restart(self, pay, paid, tmp_path):
        def start(*steps):
            agent = Agent("a", tools=[Agent("b", tools=[read, pay])])
            return scripted(agent, *steps, session_service=SqliteSessionService(tmp_path / "s.db"))

        runner, _ = start(call("ask_b", request="x"), [call("read"), call("pay", amount=5)])
        with pytest.raises(ApprovalRequiredError) as caught:
            await runner.run("Hi", session_id="s")
        runner, model = start("Inner", "Outer")
        assert (await runner.status("s")).approval == caught.value.approval
        approvals = {caught.value.approval.call_id: True}
        assert await runner.run(session_id="s", approvals=approvals) == "Outer"
        assert results(model.requests[0].messages) == [("read", "done"), ("pay", "done")]
        with pytest.raises(SessionError, match="no call is waiting"):
            await runner.run(session_id="s", approvals=approvals)
        assert paid == [5]

    async def test_a_new_message_denies(self, pay, paid):
        runner, model = scripted(
            Agent("a", tools=[pay, read]), [call("pay", amount=5), call("read")], "ok"
        )
        assert (await collect(runner))[-1].type == "approval"
        await collect(runner, "Never mind")
        assert results(model.requests[1].messages) == [("pay", "denied"), ("read", "not_started")]
        assert paid == []

    async def test_a_paused_hook_repeats_no_effect(self, pay, paid):
        async def before(ctx):
            ctx.state["runs"] += 1
            ctx.state["first"] = await ctx.call_tool(pay, {"amount": 1})
            await ctx.call_tool(pay, {"amount": 2})

        runner, _ = scripted(Agent("a", before_reasoning=before), "ok")
        await runner.explain(state={"runs": 0})
        events = await collect(runner, state={"runs": 0})
        for _ in range(2):
            events = await collect(runner, None, approvals={events[-1].call_id: True})
        assert (answer(events), paid) == ("ok", [1, 2])
        assert (await stored(runner)).state == {"runs": 1, "first": "paid"}


def get_help(ctx: ToolContext):
    ctx.escalate("angry")


async def test_a_human_takes_over_and_hands_back():
    reasons = []
    runner, model = scripted(
        Agent("a", tools=[get_help]),
        call("get_help"),
        "Back",
        on_escalate=lambda ctx, why: reasons.append(why),
    )
    assert (await collect(runner))[-1].status == "accepted"
    assert [e.status for e in await collect(runner, "Anyone?")] == ["waiting"]
    await runner.reply_as_human("Refund sent.", session_id="s")
    await runner.hand_back(session_id="s")
    assert answer(await collect(runner, "Thanks")) == "Back"
    assert [m.text for m in model.requests[1].messages[-3:]] == [
        "Anyone?",
        "Refund sent.",
        "Thanks",
    ]
    assert reasons == ["angry"]


async def test_with_nobody_to_take_over_the_turn_ends_with_an_event():
    runner, _ = scripted(Agent("a", tools=[get_help]), call("get_help"), "Still here")
    assert (await collect(runner))[-1].status == "unavailable"
    assert answer(await collect(runner)) == "Still here"


async def test_an_ended_session_takes_no_more_turns():
    runner, _ = scripted(Agent("a", after_reasoning=lambda ctx: ctx.end_session()), "Bye")
    assert (await collect(runner))[-1].type == "end"
    with pytest.raises(SessionError, match="has ended"):
        await collect(runner)


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda ctx: ctx.transfer("editor"), ("editor", "open")),
        (lambda ctx: ctx.end_session(), (None, "ended")),
        (lambda ctx: ctx.escalate(), (None, "human")),
    ],
)
async def test_what_a_result_calls_done_happens_though_the_turn_stops_there(act, expected):
    agent = Agent("a", tools=[tool(act, name="act")], sub_agents=[EDITOR])
    runner, _ = scripted(agent, call("act"), "ok", on_escalate=lambda ctx, why: True)
    async with aclosing(runner.stream("Hi", session_id="s")) as events:
        while (await anext(events)).type != "tool_result":
            pass
    with suppress(SessionError):
        await collect(runner)
    status = await runner.status("s")
    assert (status.active_agent, status.status) == expected


async def test_a_failure_after_an_abandoned_pause_leaves_no_call_without_a_result():
    agent = Agent("a", tools=[tool(edit, confirm=True)])
    runner, model = scripted(agent, call("edit"), ModelError("401"), "ok")
    await collect(runner)
    with pytest.raises(ModelError):
        await collect(runner)
    await collect(runner)
    assert results(model.requests[-1].messages) == [("edit", "denied")]


async def test_a_paused_tool_changes_the_state_once_and_spares_its_neighbour():
    async def spend(ctx):
        ctx.state["credit"] -= 10
        await ctx.call_tool(tool(edit, confirm=True))

    async def count(ctx):
        ctx.state["count"] = 1

    runner, _ = scripted(Agent("a", tools=[spend, count]), [call("spend"), call("count")], "ok")
    paused = (await collect(runner, state={"credit": 100}))[-1]
    await collect(runner, None, approvals={paused.call_id: True})
    assert (await stored(runner)).state == {"credit": 90, "count": 1}


async def test_a_delegates_call_ids_do_not_answer_its_callers():
    outer = [ToolCall("0", "ask_reader", "{}"), ToolCall("1", "edit", "{}")]
    runner, model = scripted(
        Agent("a", tools=[READER, edit]), outer, ToolCall("1", "read", "{}"), "x", "ok"
    )
    await collect(runner)
    assert results(model.requests[-1].messages) == [("ask_reader", "done"), ("edit", "done")]


async def test_a_delegate_that_overflows_returns_to_its_caller():
    runner, model = scripted(
        Agent("a", tools=[READER]), call("ask_reader"), ContextOverflowError("Full."), "ok"
    )
    assert await runner.run("Hi") == "ok"
    assert results(model.requests[-1].messages) == [("ask_reader", "interrupted")]


async def test_feedback_stays_until_the_next_answer():
    agent = Agent(
        "a", tools=[read], check_answer=lambda ctx, text: Retry("CITE") if text == "bad" else None
    )
    runner, model = scripted(agent, "bad", call("read"), "good")
    await collect(runner)
    assert ["CITE" in told(request) for request in model.requests] == [False, True, True]


async def test_a_delegates_result_is_stored_before_it_is_shown():
    runner, _ = scripted(Agent("a", tools=[READER]), call("ask_reader"), "Found it", "ok")
    async with aclosing(runner.stream("Hi", session_id="s")) as events:
        while (await anext(events)).type != "tool_result":
            pass
        assert results((await stored(runner)).messages) == [("ask_reader", "done")]


async def test_on_transfer_can_send_the_conversation_elsewhere():
    route = transfer_to("billing", on_transfer=lambda ctx: ctx.transfer("fraud"))
    desk = Agent("desk", sub_agents=[Agent("billing"), Agent("fraud")], tools=[route])
    runner, _ = scripted(desk, call("transfer_to_billing"), "Hm.")
    assert [event.to for event in of_type(await collect(runner), "transfer")] == ["fraud"]


async def test_on_transfer_runs_for_the_transfer_that_is_made_and_can_stop_it():
    def count(ctx):
        if not ctx.state["open"]:
            raise ToolError("Closed.")
        ctx.state["n"] += 1

    billing, sales = Agent("billing", guidance="Visit {n}."), Agent("sales")
    routes = [transfer_to(each, on_transfer=count) for each in (billing, sales)]
    both = [call("transfer_to_billing"), call("transfer_to_sales")]
    desk = Agent("desk", sub_agents=[billing, sales], tools=routes)
    runner, model = scripted(desk, both[0], "Sorry.", both, "Yes?", "And?")
    assert not of_type(await collect(runner, state={"open": False, "n": 0}), "transfer")
    await collect(runner, state={"open": True})
    await collect(runner)
    assert [r.system.endswith("Visit 1.") for r in model.requests] == [False] * 3 + [True] * 2
