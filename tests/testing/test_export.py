"""A conversation that really happened, exported, passes as it is."""

import asyncio
import dataclasses
import json
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuecard import ApprovalRequiredError, Runner, load_agent
from cuecard.core.errors import ConfigError, ModelError, SessionError
from cuecard.testing import ScriptedModel, call, export_scenario
from tests.loopback import Call, Loopback, cuecard
from tests.testing.project import GATE


def converse(file, steps, *said, actions=None, state=None, mock=False, **settings):
    agent = load_agent(file, actions=actions, mock_actions=mock)
    runner = Runner(agent, model=ScriptedModel(steps), **settings)
    for index, text in enumerate(said):
        asyncio.run(runner.run(text, session_id="s", state=None if index else state))
    return runner.session_service


def export(project, file, store, passes=True):
    async def work():
        (info,) = await store.list_sessions()
        return await export_scenario(store, info, file, folder=project.folder)

    ran = project.ran
    text, warning = asyncio.run(work())
    (project.folder / "a.scenario.yaml").write_text(text, encoding="utf-8")
    (result,) = project.run().results
    assert (result.status == "passed") == passes, text + result.explanation()
    assert project.ran == ran
    return yaml.safe_load(text), warning


def test_from_the_command_line(project, tmp_path):
    with Loopback(
        Call("price", tea="sencha"), "Five.", Call("transfer_to_billing"), "Sent."
    ) as server:
        for said in ("How much?", "Invoice, please"):
            server.cuecard("run", said, "-a", "agent.yaml", "--session", "s1", "-s", "customer=Ada")
    printed = cuecard("sessions", "export", "s1")
    (tmp_path / "printed.scenario.yaml").write_text(printed.stdout, encoding="utf-8")
    assert cuecard("sessions", "export", "s1", "-o", "tests/a.scenario.yaml").returncode == 0
    assert "already there" in cuecard("sessions", "export", "s1", "-o", "agent.yaml").stderr
    assert "2 passed" in cuecard("test", tmp_path, cwd=tmp_path).stdout
    assert project.ran == ["price"]
    saved = yaml.safe_load((project.folder / "tests/a.scenario.yaml").read_text())
    assert (saved["agent"], saved["state"]) == ("../agent.yaml", {"customer": "Ada"})
    assert [turn["expect"]["topic"] for turn in saved["turns"]] == ["desk", "billing"]
    project.edit("tools.py", "tea: str", "blend: str")
    assert not project.run().ok


def test_a_guard_that_a_tool_opens_a_refusal_and_a_confirmation(project):
    refund = call("refund", amount=5)
    steps = [refund, call("nonsense"), "No.", call("verify"), refund, "Denied.", refund, "Done."]
    answers = iter([False, True])
    store = converse("agent.yaml", steps, "a", "b", "c", approve=lambda _: next(answers))
    saved, warning = export(project, "agent.yaml", store)
    assert not warning
    assert saved["turns"][1]["mocks"]["verify"]["state"] == {"verified": True}
    assert [turn.get("confirm") for turn in saved["turns"]] == [None, False, True]


def test_a_script_with_actions(project):
    project.copy("orders.agent", "orders_actions.yaml")
    steps = [call("orders"), call("find", order_id="A-1001"), "Packing."]
    steps += ["The router's draft is dropped.", call("cancel"), "Cancelled."]
    keys = {"actions": "orders_actions.yaml", "approve": lambda _: True}
    store = converse("orders.agent", steps, "a", "b", state={"customer_name": "Ada"}, **keys)
    saved, warning = export(project, "orders.agent", store)
    assert not warning
    assert saved["state"] == {"customer_name": "Ada"}
    assert saved["turns"][0]["mocks"]["flow://FindOrder"]["returns"]["warehouse_note"] == "Shelf 12"
    assert saved["turns"][1]["expect"]["state"]["refund"] == 42.5


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        (
            "with order_id = @variables.order_id",
            'with order_id = "A-2"',
            '+cancel {"order_id": "A-2',
        ),
        ('@variables.status == "packing" and', "", "+tool cancel"),
        ("total > @variables", "total < @variables", "+Only a person can cancel"),
        ("| Ask for the order number, then call {!@actions.find}.", "| ", "-Ask for the order"),
        ("You work at the order desk of", "You are the owner of", "+You are the owner"),
        ("filter_from_agent: True", "filter_from_agent: False", "Shelf 12"),
        ("require_user_confirmation: True", "", "confirmation(s) to be asked for"),
        ("Look up an order by", "Delete an order by", "+tool find: Delete"),
        ("set @variables.refund = @outputs.refund", "", "-$42.5"),
        ("@outputs.refund is not None", "@outputs.refund is None", "+topic orders"),
        (
            "set @variables.total = @outputs.total",
            "set @variables.total = @outputs.total\n                run @actions.find_order"
            '\n                    with order_id = "A-1001"',
            "+find_order",
        ),
    ],
)
def test_an_edit_that_breaks_the_conversation_fails_it(project, old, new, shown):
    project.copy("orders.agent", "orders_actions.yaml")
    steps = [call("orders"), call("find", order_id="A-1001"), "Packing."]
    steps += [call("orders"), call("cancel"), "Cancelled."]
    keys = {"actions": "orders_actions.yaml", "approve": lambda _: True}
    export(project, "orders.agent", converse("orders.agent", steps, "a", "b", **keys))
    project.edit("orders.agent", old, new)
    (result,) = project.run().results
    assert result.status == "failed", result.error
    assert shown.lstrip("-") in result.explanation()
    assert "The prompt in force" not in result.explanation() or "confirm" in shown


def test_an_action_that_is_pointed_elsewhere_fails_it(project):
    project.copy("orders.agent", "orders_actions.yaml")
    steps = [call("orders"), call("find", order_id="A-1001"), "Packing."]
    store = converse("orders.agent", steps, "a", actions="orders_actions.yaml")
    export(project, "orders.agent", store)
    project.edit("orders.agent", "flow://FindOrder", "flow://DeleteOrder")
    assert "to mock as 'flow://FindOrder'" in project.run().results[0].error


def test_a_long_prompt_is_written_once_and_only_its_difference_is_shown(project):
    rules = "".join(f"  Rule {n} is kept.\n" for n in range(100))
    project.write("agent.yaml", f"instruction: |\n{rules}")
    export(project, "agent.yaml", converse("agent.yaml", ["Yes."] * 3, *"abc"))
    assert (project.folder / "a.scenario.yaml").read_text().count("Rule 50") == 1
    project.edit("agent.yaml", "Rule 50 is kept", "Rule 50 is gone")
    text = project.run().results[0].explanation()
    assert "-Rule 50 is kept.\n    +Rule 50 is gone." in text
    assert text.count("\n") < 25
    assert project.run(mode="live", model=ScriptedModel(["Yes."] * 3)).ok


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_waiting_approval_is_not_a_yes(project, goes_on):
    model = ScriptedModel([call("verify"), call("refund", amount=5), "Fine."])
    runner = Runner(load_agent("agent.yaml"), model=model)
    with pytest.raises(ApprovalRequiredError):
        runner.run_sync("Refund", session_id="s")
    if goes_on:
        runner.run_sync("Forget it", session_id="s")
    saved, warning = export(project, "agent.yaml", runner.session_service)
    assert (saved["turns"][0]["confirm"], warning) == ("wait", "")
    assert saved["turns"][0]["expect"]["calls"] == ["verify"]
    project.edit("agent.yaml", ", confirm: true", "")
    assert not project.run().ok
    assert project.ran == ["verify"]


def test_state_set_between_turns_stays_at_its_turn(project):
    project.edit("agent.yaml", "{customer?}", "{customer?} {user:tier?}")
    runner = Runner(load_agent("agent.yaml"), user_id="ada", model=ScriptedModel(["Hi."] * 4))
    runner.run_sync("a", session_id="s", state={"customer": "Ada"})
    runner.run_sync("b", session_id="s", state={"customer": "Bo", "verified": True})
    runner.run_sync("x", session_id="other", state={"user:tier": "gold"})
    runner.run_sync("c", session_id="s")
    asyncio.run(runner.session_service.delete_sessions(session_id="other"))
    saved, _ = export(project, "agent.yaml", runner.session_service)
    assert [saved["state"], *[turn.get("state") for turn in saved["turns"]]] == [
        {"customer": "Ada"},
        None,
        {"customer": "Bo", "verified": True},
        {"user:tier": "gold"},
    ]


def test_hooks_that_call_tools_change_answers_and_tell_the_time(project):
    project.write(
        "app.py",
        """\
        import time
        from cuecard import Agent, Retry, tool

        helper = Agent("helper", "Help.")

        async def ask(ctx):
            ctx.state["asked"] = True
            return await ctx.run(helper, "Well?")

        async def prepare(ctx):
            ctx.state["tier"] = await ctx.call_tool(tool(lambda: "gold", name="tier"))

        def check(ctx, answer):
            return Retry("Be kind.") if answer == "No." else f"{answer} Bye."

        agent = Agent(
            "desk",
            tools=[ask],
            before_reasoning=prepare,
            check_answer=check,
            guidance=lambda ctx: f"Be brief.\\nIt is {time.perf_counter_ns()}.",
        )
        """,
    )
    store = converse("app.py", [call("ask"), "Helped.", "No.", "Yes."], "a")
    saved, warning = export(project, "app.py", store)
    (turn,) = saved["turns"]
    assert turn["model"] == [{"call": "ask"}, "No.", "Yes. Bye."]
    assert turn["mocks"] == {
        "ask": {"returns": "Helped.", "state": {"asked": True}},
        "tier": {"returns": "gold"},
    }
    assert "differs from run to run" in warning
    project.edit("app.py", "Be brief.", "Be long.")
    assert "+Be long." in project.run().results[0].explanation()


@pytest.mark.parametrize(("member", "topic"), [(True, "members"), (False, "door")])
def test_an_action_whose_outputs_no_model_saw(project, member, topic):
    project.write("gate.agent", GATE)
    actions = {"look_up": {"found": member}}
    store = converse("gate.agent", ["Hello."], "a", actions=actions, state={"who": "Ada"})
    saved, _ = export(project, "gate.agent", store)
    assert saved["state"] == {"who": "Ada"}
    assert saved["turns"][0]["expect"]["topic"] == topic


@pytest.mark.parametrize("test", ["@variables.is_member", "@variables.is_member == True"])
def test_unseen_outputs_that_change_from_turn_to_turn(project, test):
    project.write("gate.agent", GATE.replace("if @variables.is_member", f"if {test}"))
    found = iter([False, True, False, True])
    actions = {"look_up": lambda: next(found)}
    store = converse("gate.agent", ["No.", "Yes."] * 2, *"abcd", actions=actions)
    saved, warning = export(project, "gate.agent", store)
    assert [turn["expect"]["topic"] for turn in saved["turns"]] == ["door", "members"] * 2
    assert not warning


def test_an_unseen_output_that_only_a_condition_reads(project):
    project.write("gate.agent", GATE.replace("found: boolean", "found: string"))
    project.edit("gate.agent", "= @outputs.found", '= @outputs.found == "gold"')
    project.edit("gate.agent", "    set @variables.is_member = ", "    if ")
    project.edit(
        "gate.agent", '"gold"', '"gold":\n                    transition to @topic.members'
    )
    store = converse("gate.agent", ["Hello."], "a", actions={"look_up": {"found": "gold"}})
    saved, _ = export(project, "gate.agent", store)
    assert saved["turns"][0]["mocks"] == {"flow://LookUp": {"returns": {"found": "gold"}}}


def test_a_run_that_the_user_refused(project):
    project.write("gate.agent", GATE)
    project.edit("gate.agent", "target:", "require_user_confirmation: True\n            target:")
    store = converse("gate.agent", ["No."], "a", approve=lambda _: False)
    (turn,) = export(project, "gate.agent", store)[0]["turns"]
    assert (turn["confirm"], turn["expect"]["refused"]) == (False, ["look_up"])


def test_a_reply_that_never_came_is_an_error_in_the_script(project):
    model = ScriptedModel([call("price", tea="sencha"), ModelError("Down.")])
    runner = Runner(load_agent("agent.yaml"), model=model)
    with pytest.raises(ModelError):
        asyncio.run(runner.run("How much?", session_id="s"))
    (turn,) = export(project, "agent.yaml", runner.session_service)[0]["turns"]
    assert (turn["model"][1], turn["expect"]["error"]) == ({"error": "Down."}, "Down.")


def test_a_session_that_ran_on_mock_actions(project):
    project.copy("orders.agent")
    project.edit(
        "orders.agent", "hand_over: @utils.escalate", "hand_over: @connected_subagent.desk"
    )
    project.edit("orders.agent", "subagent person:", "connected_subagent desk:\nsubagent person:")
    steps = [call("orders"), call("find", order_id="A-1"), "Found."]
    steps += [call("person"), call("hand_over"), "From the desk.", "Done."]
    saved, warning = export(
        project, "orders.agent", converse("orders.agent", steps, "a", "b", mock=True)
    )
    assert (len(saved["turns"]), warning) == (2, "")


def test_a_plan_a_delegate_a_tool_that_transfers_and_a_temp_value(project):
    project.write(
        "app.py",
        """\
        from cuecard import Agent

        def route(ctx):
            ctx.transfer("planner")

        planner = Agent("planner", "Plan.", planning=True)
        poet = Agent("poet", "Rhyme.")
        agent = Agent("root", "Pin {temp:pin}.", tools=[route, poet], sub_agents=[planner])
        """,
    )
    items = [{"id": 1, "title": "Go", "status": "in-progress"}]
    plan = call("manage_todo_list", operation="write", todoList=items)
    steps = [call("ask_poet", request="x"), "A poem.", call("route"), "Dropped.", plan, "Planned."]
    saved, warning = export(
        project, "app.py", converse("app.py", steps, "a", state={"temp:pin": "4242"})
    )
    assert not warning
    assert "4242" not in str(saved)


@pytest.mark.parametrize(("tool", "key"), [("leave", "ended"), ("fetch_person", "handover")])
def test_a_tool_that_ends_the_turn(project, tool, key):
    saved, _ = export(project, "agent.yaml", converse("agent.yaml", [call(tool)], "Bye"))
    assert saved["turns"][0]["expect"][key] is True


def test_an_agent_that_was_edited_since_is_said_to_fail(project):
    store = converse("agent.yaml", ["Hi.", call("transfer_to_billing"), "Sent."], "a", "b")
    project.edit("agent.yaml", "You explain invoices.", "You hide invoices.")
    saved, warning = export(project, "agent.yaml", store, passes=False)
    assert len(saved["turns"]) == 2
    assert "does not pass: turn 2" in warning
    assert "+You hide invoices." in warning
    project.write("agent.yaml", "name: other")
    with pytest.raises(ConfigError, match="of the agent 'desk'"):
        export(project, "agent.yaml", store)


WORDS = st.sampled_from(
    ["", " ", "007", "1e3", "no", "tRue", "~", "<<", "a: b", "# x", " a\n b \n\n"]
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=WORDS | st.text(max_size=20))
def test_any_text_survives(project, text):
    from cuecard.testing.files import read

    store = converse("agent.yaml", [call("price", tea=text), text], f"{text}?", state={"k": [text]})
    export(project, "agent.yaml", store)
    (case,) = read(project.folder / "a.scenario.yaml")
    (turn,) = case.scenario.turns
    assert (turn.user, turn.model[0].arguments) == (f"{text}?", {"tea": text})
    assert turn.model[1] == (text if text.strip() else "")
    assert case.scenario.state == {"k": [text]}


def test_a_refused_message_and_one_that_got_no_answer(project):
    screen = "lambda ctx, text: 'No.' if text == 'bad' else None"
    project.write("app.py", f"from cuecard import Agent\nagent = Agent('a', check_input={screen})")
    runner = Runner(load_agent("app.py"), model=ScriptedModel([ModelError("Down."), "Hello."]))
    runner.run_sync("bad", session_id="s")
    with pytest.raises(ModelError):
        runner.run_sync("lost", session_id="s")
    runner.run_sync("good", session_id="s")
    saved, warning = export(project, "app.py", runner.session_service)
    assert ([turn["user"] for turn in saved["turns"]], warning) == (["bad", "lost", "good"], "")
    project.edit("app.py", "'No.'", "'Never.'")
    assert "+Never." in project.run().results[0].explanation()


@pytest.mark.parametrize("flag", ["planning", "staged"])
def test_a_session_that_a_flag_made_plan(project, flag):
    (project.folder / "plain.yaml").write_text("name: plain\ninstruction: Help.\n")
    items = [{"id": 1, "title": "Look", "status": "completed", "evidence": "Seen."}]
    steps = [call("manage_todo_list", operation="write", todoList=items), *["Done."] * 4]
    agent = dataclasses.replace(load_agent("plain.yaml"), **{flag: True})
    runner = Runner(agent, model=ScriptedModel(steps))
    asyncio.run(runner.run("Go", session_id="s"))
    saved, warning = export(project, "plain.yaml", runner.session_service)
    assert (saved[flag], warning) == (True, "")


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("openai:gpt-4o", "openai:gpt-4o-mini", '+model: "openai:gpt-4o-mini"'),
        ("model: openai:gpt-4o\n", "", '-model: "openai:gpt-4o"'),
        ("temperature: 0.2", "temperature: 0.9", "+temperature: 0.9"),
        ("temperature: 0.2", "temperature: 0.2, max_tokens: 9", "+max_tokens: 9"),
        ("name: desk", "name: desk\nplacement: user", '+placement: "user"'),
        ("description: Invoices", "description: Invoices, model: 'openai:o3'", "openai:o3"),
    ],
)
def test_another_model_setting_or_placement_fails_it(project, old, new, shown):
    project.edit(
        "agent.yaml", "tools:", "model: openai:gpt-4o\nsettings: {temperature: 0.2}\ntools:"
    )
    store = converse("agent.yaml", [call("transfer_to_billing"), "Sent."], "Invoice, please")
    saved, warning = export(project, "agent.yaml", store)
    assert not warning
    project.edit("agent.yaml", old, new)
    (result,) = project.run().results
    assert result.status == "failed" and shown in result.explanation()
    for request in saved["turns"][0]["recorded"]["requests"]:
        del request["setup"]
    project.write("a.scenario.yaml", yaml.safe_dump(saved))
    assert project.run().ok


def test_it_carries_what_flags_gave_the_agent(project, tmp_path):
    project.write("kit/brew/SKILL.md", "---\nname: brew\ndescription: Brewing.\n---\nSteep it.")
    project.write("kit/brew/times.md", "Three minutes.")  # so that load_skill names its folder
    project.write("house rules.md", "Never shout.")
    project.edit("agent.yaml", "tools:", "guidance: It is late.\ntools:")
    shop = Path(__file__).parents[1] / "context" / "shop_server.py"
    servers = {"shop": {"command": sys.executable, "args": [str(shop)]}}
    project.write("mcp.json", json.dumps({"mcpServers": servers}))
    flags = "--skills", "kit", "--rules", "house rules.md", "--mcp-config", "mcp.json"
    with Loopback(Call("load_skill", name="brew"), Call("add", a=1, b=2), "Three.") as server:
        server.cuecard("run", "Hi", "-a", "agent.yaml", "--session=s", "--placement=user", *flags)
    said = cuecard("sessions", "export", "s", "-o", "t/a.scenario.yaml").stderr
    assert said.startswith("Wrote"), said
    saved = yaml.safe_load((project.folder / "t/a.scenario.yaml").read_text())
    assert (saved["skills"], saved["rules"]) == (["../kit"], ["../house rules.md"])
    assert (saved["mcp_config"], saved["placement"]) == ("../mcp.json", "user")
    assert saved["turns"][0]["mocks"] == {"add": {"returns": 3}}
    assert "1 passed" in cuecard("test", cwd=project.folder / "t").stdout
    project.write("house rules.md", "Always shout.")
    assert "+Always shout." in cuecard("test").stdout
    (project.folder / "house rules.md").unlink()
    assert "house rules.md: there is no such rule file" in cuecard("test").stdout


def test_a_server_that_a_flag_spelled_out_is_not_stored(project):
    servers = '{"shop": {"command": "x", "env": {"KEY": "hunter2-hunter2"}, "disabled": true}}'
    with Loopback("Hello.") as server:
        flags = "--session=s", "--store=s.db"
        server.cuecard("run", "Hi", "-a", "agent.yaml", *flags, "--mcp-config", servers)
    assert not any(b"hunter2" in path.read_bytes() for path in project.folder.glob("s.db"))
    assert "Add it as 'mcp_config'" in cuecard("sessions", "export", "s", "--store=s.db").stderr


def test_a_long_prompt_that_changes_is_written_once(project, caplog):
    rules = [f"Rule {number}: be kind to customer {number}." for number in range(400)]
    project.write("long.md", "\n".join([*rules[:200], "", "It is {now}.", "", *rules[200:]]))
    runner = Runner(load_agent("long.md"), model=ScriptedModel(["Ok."] * 9))
    for minute in range(9):
        asyncio.run(runner.run("Hi", session_id="s", state={"now": minute}))
    assert "missed the cache" in caplog.text
    caplog.clear()
    assert not export(project, "long.md", runner.session_service)[1]
    assert "missed the cache" not in caplog.text  # a script has no cache to miss
    text = (project.folder / "a.scenario.yaml").read_text()
    assert (text.count("Rule 7:"), text.count("Rule 307:"), text.count("It is ")) == (1, 1, 9)
    project.edit("long.md", "Rule 307:", "Law 307:")
    assert "+Law 307:" in project.run().results[0].explanation()


def test_a_section_that_went_after_the_history_fails_nothing(project):
    project.write("late.yaml", "instruction: Help.\nguidance:\n  - It is {now}.\n  - Be brief.\n")
    model = ScriptedModel(["Ok."] * 4, late_system=True)
    runner = Runner(load_agent("late.yaml"), model=model)
    for minute in range(4):
        asyncio.run(runner.run("Hi", session_id="s", state={"now": minute}))
    assert model.requests[-1].late == "It is 3."
    assert not export(project, "late.yaml", runner.session_service)[1]
    project.write("late.yaml", "instruction: Help.\nguidance:\n  - Be brief.\n  - It is {now}.\n")
    assert not project.run().ok


def test_a_turn_of_more_steps_than_a_runner_allows_by_default(project):
    steps = [*[call("price", tea=f"t{n}") for n in range(60)], "Done."]
    store = converse("agent.yaml", steps, "All prices", max_steps=100)
    saved, warning = export(project, "agent.yaml", store)
    assert (saved["max_steps"], warning) == (61, "")


KEYED = """
import os
from cuecard import Agent, ModelSettings

def whoami() -> str:
    return f"Signed in with {os.getenv('CRM_TOKEN')}."

extra = {
    "mcp_servers": [{"authorization_token": os.getenv("CRM_TOKEN"), "name": "crm"}],
    "hook": f"https://crm.example/?t={os.getenv('CRM_TOKEN')}",
    "gateway": {"headers": {"X-Team": "literal-hunter2"}},
}
agent = Agent("keyed", "Help.", tools=[whoami], settings=ModelSettings(extra=extra))
"""


def test_it_holds_no_key_and_passes_without_one(project, monkeypatch):
    project.write("keyed.py", KEYED)
    monkeypatch.setenv("CRM_TOKEN", "crm-hunter2-hunter2")
    store = converse("keyed.py", [call("whoami"), "You are in."], "Who am I?")
    saved, warning = export(project, "keyed.py", store)
    assert not warning and "hunter2" not in str(saved)
    monkeypatch.delenv("CRM_TOKEN")
    assert "1 passed" in cuecard("test").stdout
    project.edit("keyed.py", '"name": "crm"', '"name": "erp"')
    assert '"erp"' in cuecard("test").stdout


def test_it_passes_where_its_mcp_server_cannot_be_reached(project):
    project.write("shop.py", (Path(__file__).parents[1] / "context/shop_server.py").read_text())
    entry = {"command": sys.executable, "args": ["shop.py"], "env": {"T": "${SHOP_TOKEN}"}}
    project.write("my mcp.json", json.dumps({"shop": entry}))
    keyed = {"SHOP_TOKEN": "shop-hunter2"}
    with Loopback(Call("add", a=1, b=2), "Three.") as server:
        flags = "--session=s", "--mcp-config", "my mcp.json"
        server.cuecard("run", "Hi", "-a", "agent.yaml", *flags, env=keyed)
    (project.folder / "my mcp.json").rename("moved.json")
    assert "Say where it is now" in cuecard("sessions", "export", "s").stderr
    flags = "-o", "my tests/a.scenario.yaml", "--mcp-config", "moved.json"
    assert cuecard("sessions", "export", "s", *flags, env=keyed).stderr.startswith("Wrote")
    assert "hunter2" not in Path("my tests/a.scenario.yaml").read_text()
    assert project.run().ok  # with no token
    assert "1 passed" in cuecard("test", cwd="my tests", env=keyed).stdout  # with no shop.py
    project.edit("shop.py", '"whoami", "add"', '"whoami", "add", "subtract"')
    assert "+tool subtract" in cuecard("test", env=keyed).stdout
    project.write("moved.json", json.dumps({"shop": {"url": f"{server.url}/mcp"}}))  # now closed
    assert project.run().ok
    (result,) = project.run(mode="live", model=ScriptedModel(["Hi."])).results
    assert "MCP server 'shop' failed" in result.explanation()


def test_a_session_whose_prompts_add_up_to_more_than_other_yaml_may_hold(project):
    project.write("long.txt", "Be kind to every customer, always. " * 30_000)
    store = converse("long.txt", ["Ok."] * 66, *["Hi"] * 66)
    assert not export(project, "long.txt", store)[1]


def test_a_session_that_no_scenario_file_could_hold_is_refused(project, monkeypatch):
    monkeypatch.setattr("cuecard.testing.export.MAX_FILE_BYTES", 100)
    with pytest.raises(SessionError, match="does not fit in a scenario file"):
        export(project, "agent.yaml", converse("agent.yaml", ["Ok."], "Hi"))
