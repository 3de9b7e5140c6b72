import runpy
import sys
from dataclasses import replace
from textwrap import dedent

import pytest

from cuecard import Agent, ApprovalRequiredError, Runner, ToolContext, tool
from cuecard.core.errors import LimitError, StateError
from cuecard.core.files import FileError
from cuecard.core.state import to_json
from cuecard.script import ScriptError, load_script
from cuecard.testing import ScriptedModel, call
from tests.script.helpers import EXAMPLES, offered, state_of

HEAD = """\
system:
    instructions: "Global {text}."
    messages:
        welcome: "Hi {!@variables.user}"
        error: "Oops."
variables:
    user: linked string
    n: mutable number = 0
    text: mutable string
    thing: mutable object
topic other:
    reasoning:
        instructions: |
            Other.
start_agent main:
    actions:
        count:
            target: "flow://Count"
            inputs:
                step: number = 1
            outputs:
                n: number
        erase:
            require_user_confirmation: True
            inputs:
                id: number
"""


@pytest.fixture
def script(tmp_path):
    """Loads HEAD, with `body` as the rest of its start topic and `more` after it."""

    def load(body, more="", head=HEAD, **options):
        rest = "".join(f"    {line}\n" for line in dedent(body).splitlines())
        (path := tmp_path / "my script.agent").write_text(head + rest + dedent(more))
        return load_script(path, **options)

    return load


@pytest.fixture
def shop():
    return runpy.run_path(str(EXAMPLES / "orders_actions.py"))


def start(agent, *steps, **options):
    model = ScriptedModel(steps)
    return Runner(agent, model=model, **options), model


def orders(shop, *steps, **options):
    agent = load_script(EXAMPLES / "orders.agent", actions=shop)
    return start(agent, call("orders"), *steps, **options)


async def test_a_persona_replaces_the_prompt_and_holds_until_another_is_chosen():
    runner, model = start(
        load_script(EXAMPLES / "personas.agent"),
        *(call("technical"), "Restart it."),
        *("Router talk.", "Then update it."),
        *(call("general"), "Fine!"),
    )
    answers = [await runner.run(text, session_id="s") for text in ("Crash", "And?", "How are you")]
    assert answers == ["Restart it.", "Then update it.", "Fine!"]
    _, technical, router, held, _, general = model.requests
    assert held.system == technical.system
    assert held.system == (
        "You are a support engineer. Find the cause, then give numbered steps.\n\n"
        "Help with the user's technical problem."
    )
    assert router.system.endswith("The active topic is 'technical'.")
    assert general.system.startswith("You are a friendly companion.")
    assert "engineer" not in general.system
    assert all(message.text != "Router talk." for message in general.messages)


ROUTER = """
    reasoning:
        actions:
            go: @utils.transition to @topic.other
                available when @variables.n == 0
"""


async def test_the_router_answers_when_it_no_longer_offers_the_active_topic(script):
    runner, _ = start(script(ROUTER), call("go"), "One", "From the router")
    await runner.run("a", session_id="s")
    assert await runner.run("b", session_id="s", state={"n": "1"}) == "From the router"


async def test_config_can_keep_the_turn_in_the_topic(script):
    agent = script(ROUTER, "config:\n  runtime:\n    reset_to_initial_node: False\n")
    runner, model = start(agent, call("go"), "One", "Two")
    await runner.run("a", session_id="s")
    await runner.run("b", session_id="s")
    assert [request.agent for request in model.requests] == ["main", "other", "other"]


async def test_an_override_on_the_start_topic_stays_there(script):
    runner, model = start(
        script(ROUTER + '    system:\n        instructions: "Mine."'), call("go"), "Hi."
    )
    await runner.run("a")
    assert [request.system for request in model.requests] == ["Mine.", "Global {text}.\n\nOther."]


async def test_a_confirmed_call_runs_and_its_bare_transition_fires(shop):
    runner, model = orders(shop, call("find", order_id="A-1001"), call("cancel"), "Cancelled.")
    with pytest.raises(ApprovalRequiredError) as paused:
        await runner.run("Cancel A-1001", session_id="s", state={"customer_name": "Ada"})
    asked = paused.value.approval
    assert (asked.name, asked.arguments, asked.approver) == (
        "cancel",
        '{"order_id":"A-1001"}',
        "user",
    )
    assert shop["ORDERS"]["A-1001"]["status"] == "packing"

    assert await runner.run(session_id="s", approvals={asked.call_id: True}) == "Cancelled."
    assert shop["ORDERS"]["A-1001"]["status"] == "cancelled"
    _, before, after, last = model.requests
    assert "The customer is Ada.\nAsk for the order number, then call find." in before.system
    assert (offered(before), offered(after)) == (["find", "person"], ["find", "cancel", "person"])
    assert after.messages[-1].text == '{"order_id":"A-1001","status":"packing","total":42.5}'
    assert last.agent == "cancelled"
    assert "and that\n$42.5 goes back" in last.system


async def test_a_refusal_runs_nothing(shop):
    steps = call("find", order_id="A-1001"), call("cancel"), "Kept."
    runner, model = orders(shop, *steps, approve=lambda _: False)
    await runner.run("Cancel", session_id="s")
    assert model.requests[-1].messages[-1].status == "denied"
    assert shop["ORDERS"]["A-1001"]["status"] == (await state_of(runner))["status"] == "packing"


@pytest.mark.parametrize("order", ["A-1002", "A-1003"])
async def test_every_guard_must_hold_and_a_hidden_tool_is_refused(shop, order):
    steps = call("find", order_id=order), call("cancel"), "No."
    runner, model = orders(shop, *steps, approve=lambda _: True)
    await runner.run("Cancel")
    assert "cancel" not in offered(model.requests[-1])
    assert model.requests[-1].messages[-1].status == "not_started"


async def test_the_model_cannot_replace_a_bound_input(shop):
    steps = call("find", order_id="A-1001"), call("cancel", order_id="A-1003"), "Done."
    runner, model = orders(shop, *steps, approve=lambda _: True)
    await runner.run("Cancel")
    assert shop["ORDERS"]["A-1003"]["status"] == "packing"
    assert "Ignored" in model.requests[-1].messages[-1].text


@pytest.mark.parametrize("arguments", [{}, {"order_id": None}, {"order_id": ""}])
async def test_a_missing_required_input_stops_the_action(shop, arguments):
    runner, model = orders(shop, call("find", **arguments), "Which order?")
    await runner.run("Where is it?")
    result = model.requests[-1].messages[-1]
    assert result.status == "not_started"
    assert "missing: order_id" in result.text


async def test_the_model_is_told_when_its_action_fails(shop):
    runner, model = orders(shop, call("find", order_id="B-1"), "No such order.")
    await runner.run("B-1?", session_id="s")
    assert model.requests[-1].messages[-1].text == "Error: There is no order B-1."
    assert (await state_of(runner))["order_id"] == ""


async def test_escalation_with_nobody_there_ends_the_turn(shop):
    runner, _ = orders(shop, call("person"), call("hand_over"))
    events = [event async for event in runner.stream("A human!")]
    assert (events[-1].type, events[-1].status) == ("handover", "unavailable")


async def test_end_session(script):
    runner, _ = start(script("after_reasoning:\n  run @utils.end_session"), "Bye")
    assert await runner.run("Bye", session_id="s") == "Bye"
    assert (await runner.status("s")).status == "ended"


async def test_instructions_run_again_before_each_call_and_hooks_once(script):
    agent = script("""
        before_reasoning:
            set text = @system_variables.user_input
        reasoning:
            instructions: ->
                set n = n + 1
                | {!text} {!n}
            actions:
                save: @utils.setVariables
                    with text = ...
        after_reasoning:
            set text = text + "!"
            transition to @topic.other
    """)
    runner, model = start(agent, call("save", text=7, n=99), "First.", "Second.")
    assert (await runner.run_turn("{!n}", session_id="s")).text == "First.\n\nSecond."
    assert [r.system.split("\n")[-1] for r in model.requests] == ["{!n} 1", "7 2", "Other."]
    assert (await state_of(runner))["text"] == "7!"


CONFIRMED_RUNS = """
    reasoning:
        instructions: ->
            set n = n + 1
            run @actions.erase
                with id = 1
                set text = "first"
            run @actions.count
            run @actions.erase
                with id = 2
                set text = "second"
        actions:
            noop: @utils.setVariables
"""


async def test_confirmation_under_run_survives_a_restart_and_repeats_nothing(script):
    log = []
    actions = {"erase": lambda id: log.append(id), "Count": lambda: log.append("count")}
    store, given = None, {"messages": "Go"}
    for decision in (False, True):
        runner, _ = start(script(CONFIRMED_RUNS, actions=actions), session_service=store)
        with pytest.raises(ApprovalRequiredError) as paused:
            await runner.run(session_id="s", **given)
        store = runner.session_service
        given = {"approvals": {paused.value.approval.call_id: decision}}
    runner, model = start(script(CONFIRMED_RUNS, actions=actions), "Done", session_service=store)
    await runner.run(session_id="s", **given)
    assert log == ["count", 2]
    assert (await state_of(runner)).items() >= {"n": 1, "text": "second"}.items()
    assert "not run: erase" in model.requests[0].system


async def test_a_refused_run_is_not_asked_about_again_until_the_next_turn(script):
    asked = []
    agent = script(CONFIRMED_RUNS, mock_actions=True)
    runner, _ = start(agent, call("noop"), "a", "b", approve=asked.append)
    await runner.run("Go", session_id="s")
    assert len(asked) == 2
    await runner.run("Go", session_id="s")
    assert len(asked) == 4


RUN = """
    before_reasoning:
        run @actions.count
            set n = @outputs.n
"""


async def count_async(step: int, ctx: ToolContext):
    return {"n": str(step + 6), "undeclared": ctx.agent_name}


@pytest.mark.parametrize(
    "actions",
    [
        {"flow://Count": {"n": 7}, "count": {"n": 0}},
        {"Count": lambda **inputs: inputs["step"] + 6},
        {"count": count_async},
        {"count": tool(lambda step: f'{{"n": {step + 6}}}', name="remote")},
    ],
)
async def test_ways_to_bind_an_action(script, actions):
    runner, _ = start(script(RUN, actions=actions), "ok")
    await runner.run("a", session_id="s")
    assert (await state_of(runner))["n"] == 7


def test_a_function_that_cannot_fit_is_an_error_at_load(script):
    with pytest.raises(FileError, match=r":17:9: .*'stepp'.*Did you mean 'step'"):
        script(RUN, actions={"count": lambda stepp: 1})


@pytest.mark.parametrize(
    ("body", "actions", "error", "cause"),
    [
        (RUN, {}, ScriptError, r":17: nothing is bound .*flow://Count.*--mock-actions"),
        (RUN, {"count": lambda: 1 / 0}, ScriptError, ":29: .*ZeroDivisionError"),
        (RUN, {"count": {"n": "many"}}, ScriptError, "output 'n' is wrong"),
        ("before_reasoning:\n  set n = thing.size", {}, ScriptError, ":28: cannot take 'size'"),
        ('before_reasoning:\n  set n = "a"', {}, ScriptError, ":28: .*not of type number"),
        ("before_reasoning:\n  transition to @topic.main", {}, LimitError, "main -> main"),
        (
            "before_reasoning:\n" + "  set thing = [thing, thing]\n" * 99,
            {},
            ScriptError,
            "built over",
        ),
        (
            "before_reasoning:\n" + '  set text = "a" + text + text\n' * 99,
            {},
            ScriptError,
            "built over",
        ),
    ],
    ids=range(8),
)
async def test_a_failure_shows_the_error_message_and_raises_the_cause(
    script, body, actions, error, cause
):
    runner, _ = start(script(body, actions=actions))
    shown = ""
    with pytest.raises(error, match=cause):
        async for event in runner.stream("a"):
            shown += event.content
    assert shown == "Oops."


async def test_a_failed_callback_admits_the_effect_and_leaks_no_value(script):
    body = "reasoning:\n  actions:\n    go: @actions.count\n      set n = user"
    runner, model = start(script(body, actions={"count": {"n": 1}}), call("go"), "ok")
    with pytest.raises(ScriptError, match="secret"):
        await runner.run("a", session_id="s", state={"user": "secret"})
    await runner.run("b", session_id="s")
    result = model.requests[-1].messages[2]
    assert "may have had effects" in result.text
    assert "secret" not in result.text


async def test_a_confirmation_that_is_left_unanswered_counts_as_denied(shop):
    runner, model = orders(
        shop, call("find", order_id="A-1001"), call("cancel"), call("orders"), "Fine."
    )
    with pytest.raises(ApprovalRequiredError):
        await runner.run("Cancel", session_id="s")
    await runner.run("Wait", session_id="s")
    assert model.requests[-2].messages[-2].status == "denied"


async def test_mocks_are_typed_and_marked():
    agent = load_script(EXAMPLES / "orders.agent", mock_actions=True)
    runner, _ = start(agent, call("orders"), call("find", order_id="1"), "ok")
    events = [event async for event in runner.stream("a", session_id="s")]
    assert [event.code for event in events if event.type == "notice"] == ["mock_action"]
    assert [e.result for e in events if e.type == "tool_result"][-1].startswith('{"mock":true,')
    assert (await state_of(runner)).items() >= {"status": "[mock status]", "total": 1}.items()


async def test_explain_runs_no_action_and_names_the_sources(script):
    ran = []
    body = (
        RUN
        + "    reasoning:\n        instructions: ->\n            | A {!n}\n            | {!thing.a}"
    )
    runner, _ = start(script(body, actions={"count": lambda: ran.append(1)}))
    prompt = await runner.explain(state={"n": "2.50"})
    assert ran == []
    assert [(str(s.source).rpartition("my ")[2], s.text) for s in prompt.sections] == [
        ("script.agent:2", "Global {text}."),
        ("script.agent:33", "A 2.5\n[needs an action's outputs]"),
    ]


async def test_welcome_language_and_given_state(script):
    agent = script("", 'language:\n  default_locale: "fr"\n  additional_locales: "de, it"\n')
    runner, _ = start(agent)
    assert await runner.welcome(state={"user": 7}) == "Hi 7"
    assert (
        "de, it, and otherwise in the language of the locale fr"
        in (await runner.explain(agent="other")).text
    )
    with pytest.raises(StateError, match="'n' cannot be set"):
        await runner.run("a", state={"n": "many"})


async def test_delegation_returns_and_then_runs_its_callback(script):
    agent = script("""
        reasoning:
            instructions: |
                Asked {!n} times.
            actions:
                ask: @topic.other
                    set n = n + 1
    """)
    runner, model = start(agent, call("ask"), "Findings", "Summary")
    assert await runner.run("a") == "Summary"
    assert [r.system.split("\n")[-1] for r in model.requests] == [
        "Asked 0 times.",
        "Other.",
        "Asked 1 times.",
    ]
    assert model.requests[-1].messages[-1].text == "Findings"


ASK = "reasoning:\n  actions:\n    ask: @connected_subagent.billing\n      with topic = ..."
BILLING = """
    connected_subagent billing:
        description: "Bills"
        inputs:
            customer: string = @variables.user
            topic: string
"""


async def test_a_connected_agent_gets_its_inputs_and_nothing_else_of_the_script(script):
    guest = Agent("accounts", sub_agents=[Agent("refunds")])
    agent = script(ASK, BILLING, connected={"billing": guest})
    runner, model = start(agent, call("ask", topic="tax"), "Paid", "It is paid")
    assert await runner.run("a", state={"user": "Ada"}) == "It is paid"
    asked = model.requests[1]
    assert asked.messages[-1].text.endswith('{"customer":"Ada","topic":"tax"}')
    assert offered(asked) == ["transfer_to_refunds"]
    assert "Global" not in asked.system


async def test_a_connected_agent_that_was_not_given(script):
    runner, _ = start(script(ASK, BILLING), call("ask"))
    with pytest.raises(ScriptError, match="connected="):
        await runner.run("a")
    runner, model = start(script(ASK, BILLING, mock_actions=True), call("ask"), "Paid", "ok")
    await runner.run("a")
    assert model.requests[-1].messages[-1].text == "[mock billing] Paid"


INTAKE = """
    topic intake:
        reasoning:
            instructions: ->
                collect @variables.text
                    message: "Your name?"
                collect @variables.thing
                    message: "Your address?"
"""
TO_INTAKE = "reasoning:\n  actions:\n    go: @utils.transition to @topic.intake"


async def test_collect_holds_the_conversation_until_it_is_filled(script):
    runner, model = start(
        script(TO_INTAKE, INTAKE),
        *(call("go"), "Name?"),
        *(call("save_answers", text="Ada"), "Address?"),
        *(call("save_answers", thing={"city": "Oslo"}), "Thanks"),
        *(call("go"), "Bye"),
    )
    for text in "abcd":
        await runner.run(text, session_id="s")
    steps = [(r.agent, "name?" in r.system, "address?" in r.system) for r in model.requests[1:7]]
    assert steps == [
        *[("intake", True, False)] * 2,
        *[("intake", False, True)] * 2,
        ("intake", False, False),
        ("main", False, False),
    ]


async def test_collect_can_be_cancelled(script):
    steps = call("go"), "Name?", call("stop_collecting"), "What else?", "Hello"
    runner, model = start(script(TO_INTAKE, INTAKE), *steps)
    answers = [await runner.run(text, session_id="s") for text in "abc"]
    assert answers == ["Name?", "What else?", "Hello"]
    assert model.requests[-1].agent == "main"


async def test_branches_are_declared_and_reported(shop):
    steps = call("find", order_id="A-1001"), call("cancel"), "Done."
    runner, _ = orders(shop, *steps, approve=lambda _: True)
    reached = {e.branch async for e in runner.stream("a", trace=True) if e.type == "branch"}
    assert reached < set(runner.branches)
    assert {(b.agent, b.label) for b in set(runner.branches) - reached} == {
        ("router", "person"),
        ("orders", "person"),
        ("orders", "@variables.customer_name"),
        ("orders", "@variables.total > @variables.cancel_limit"),
    }


async def test_an_input_whose_name_no_provider_accepts(script):
    head = HEAD.replace("step: number = 1", '"Input:step": number')
    body = 'reasoning:\n  actions:\n    go: @actions.count\n      with "Input:step" = ...'
    agent = script(body, head=head, actions={"count": lambda Input_step: Input_step + 1})
    runner, model = start(agent, call("go", Input_step=2), "ok")
    await runner.run("a")
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["Input_step"]
    assert model.requests[1].messages[-1].text == '{"n":3}'


async def test_an_unbound_target_is_served_by_an_mcp_tool_of_its_name(script, tmp_path):
    (server := tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('counter')\n"
        "@server.tool()\n"
        "def Count(step: int) -> dict[str, int]:\n"
        "    return {'n': step + 6}\n"
        "server.run()\n"
    )
    servers = {"counter": {"command": sys.executable, "args": [str(server)]}}
    runner, model = start(replace(script(RUN), mcp_servers=servers), "ok")
    await runner.run("a", session_id="s")
    assert (await state_of(runner))["n"] == 7
    assert offered(model.requests[0]) == []


def reported(events):
    return [
        (e.name, e.arguments) if e.type == "tool_call" else (e.name, e.status)
        for e in events
        if e.type in ("tool_call", "tool_result")
    ]


async def test_each_action_is_reported_once_whoever_runs_it(script):
    body = """
        before_reasoning:
            run @actions.count
        reasoning:
            actions:
                count: @actions.count
                    with step = 2
                    run @actions.count
                        with step = 3
    """

    @tool
    def served(step: int):
        return step

    runner, _ = start(script(body, actions={"count": served}), call("count"), "ok")
    assert reported([event async for event in runner.stream("a")]) == [
        *[("count", '{"step":1}'), ("count", "done")],
        *[("count", "{}"), ("count", '{"step":3}'), ("count", "done"), ("count", "done")],
    ]


@pytest.mark.parametrize(("yes", "status"), [(True, "done"), (False, "denied")])
async def test_a_pause_repeats_no_report(script, yes, status):
    body = "before_reasoning:\n  run @actions.count\n  run @actions.erase"
    runner, _ = start(script(body, actions={"count": {"n": 1}, "erase": {}}), "ok")
    events = [event async for event in runner.stream("a", session_id="s")]
    answer = {events[-1].call_id: yes}
    events += [event async for event in runner.stream(session_id="s", approvals=answer)]
    assert reported(events)[1:] == [("count", "done"), ("erase", "{}"), ("erase", status)]


async def test_a_run_that_fails_the_turn_is_reported(script):
    agent = script("before_reasoning:\n  run @actions.count", actions={"count": lambda: 1 / 0})
    events = []
    with pytest.raises(ScriptError):
        async for event in Runner(agent, model=ScriptedModel()).stream("a"):
            events.append(event)
    assert reported(events)[1:] == [("count", "failed")]


async def test_a_hook_can_call_a_tool_whose_values_are_not_json():
    @tool
    def echo(value):
        return value

    async def hook(ctx):
        for value in ("\udc80", ["\udc80"], object()):
            assert await ctx.call_tool(echo, {"value": value}) is value

    runner, _ = start(Agent("a", before_reasoning=hook), "ok")
    events = [event async for event in runner.stream("a")]
    assert len(reported(events)) == 6
    assert to_json(events)


async def test_the_callback_of_a_transition_goes_on_after_a_run(script):
    body = """
        reasoning:
            actions:
                go: @utils.transition to @topic.other
                    run @actions.count
                    set @variables.text = "after"
    """
    runner, model = start(script(body, actions={"count": {"n": 1}}), call("go"), "ok")
    await runner.run("a", session_id="s")
    assert ((await state_of(runner))["text"], model.requests[1].agent) == ("after", "other")


@pytest.mark.parametrize("second", ["ask", "go"])
async def test_no_call_overtakes_the_callback_of_a_delegation(script, second):
    body = """
        reasoning:
            actions:
                ask: @topic.other
                    set @variables.n = @variables.n + 1
                go: @utils.transition to @topic.other
    """
    runner, model = start(script(body), [call("ask"), call(second)], "Asked", "ok")
    assert await runner.run("a", session_id="s") == "ok"
    assert (await state_of(runner))["n"] == 1
    assert "Read the result of 'ask' first" in model.requests[-1].messages[-1].text


async def test_a_declared_default_fills_what_the_model_leaves_out(script):
    body = "reasoning:\n  actions:\n    go: @actions.count\n      with step = ..."
    agent = script(body, actions={"count": lambda step: step})
    runner, model = start(agent, call("go"), call("go", step=5), "ok")
    await runner.run("a")
    assert [r.messages[-1].text for r in model.requests[1:]] == ['{"n":1}', '{"n":5}']


async def test_text_that_looks_like_json_can_be_the_only_output(script):
    head = HEAD.replace("n: number\n", "n: string\n")
    body = "before_reasoning:\n  run @actions.count\n    set @variables.text = @outputs.n"
    runner, _ = start(script(body, head=head, actions={"count": lambda: '{"a": 1}'}), "ok")
    await runner.run("a", session_id="s")
    assert (await state_of(runner))["text"] == '{"a": 1}'
