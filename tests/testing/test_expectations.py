"""Each kind of expectation holds when it should, and fails when it should."""

import pytest

from cuecard.testing import ScriptedModel
from tests.testing.project import calls, turn

REPLY = '{"tea": "Sencha", "price": 2.5}'
STEPS = calls("verify"), calls("price", tea="sencha", grams=50), REPLY
PRICE = {"name": "price", "with": {"grams": 50}}
DEARER = {"name": "price", "with": {"grams": 500}}


def priced(kind):
    return {"type": "object", "properties": {"price": {"type": kind}}}


@pytest.mark.parametrize(
    ("key", "holds", "fails"),
    [
        ("topic", "desk", "billing"),
        ("calls", "price", "refund"),
        ("calls", PRICE, DEARER),
        ("calls", ["verify", "price"], ["price", "verify"]),
        ("calls", ["price"], ["price", "price"]),
        ("calls", "verify", []),
        ("not_called", "refund", "price"),
        ("not_called", DEARER, PRICE),
        ("state", {"verified": True}, {"verified": False}),
        ("state", {"verified": True}, {"verified": 1}),
        ("state", {"customer": "Ada"}, {"custmer": "Ada"}),
        ("state", {"other": None}, {"verified": None}),
        ("reply.contains", "SENCHA", ["Sencha", "Assam"]),
        ("reply.excludes", "Assam", "sencha"),
        ("reply.matches", r"\d\.\d", "sencha"),
        ("reply.equals", REPLY, "Sencha"),
        ("reply.equals", REPLY, ""),
        ("reply.schema", priced("number"), priced("string")),
        ("reply.schema", priced("number"), {"$ref": "#/nowhere"}),
        ("prompt.contains", "tea to Ada. Never", "tea to Bo"),
        ("prompt.excludes", "invoices", "discounts"),
        ("prompt.matches", "(?m)^Never", "(?m)^Always"),
        ("prompt.offers", "refund", "rebate"),
        ("handover", False, True),
        ("ended", False, True),
    ],
)
def test_an_expectation_holds_and_fails(project, key, holds, fails):
    def play(value):
        outer, _, inner = key.partition(".")
        expect = {outer: {inner: value} if inner else value}
        return project.result(turn(*STEPS, expect=expect), state={"customer": "Ada"})

    assert play(holds).status == "passed"
    assert [problem.key for problem in play(fails).failure.problems] == [f"expect.{key}"]


@pytest.mark.parametrize(
    ("expect", "holds", "fails"),
    [
        ({"topic": "billing"}, [{"transfer": "billing"}, "Hi"], ["Hi"]),
        ({"calls": []}, [{"transfer": "billing"}, "Hi"], STEPS),
        ({"refused": "refund"}, [calls("refund", amount=1), "No"], ["No"]),
        ({"prompt": {"withholds": "refund"}}, ["Hi"], STEPS),
        (
            {"prompt": {"topic": "billing", "excludes": "sell tea"}},
            [{"transfer": "billing"}, "Hi"],
            ["Hi"],
        ),
        ({"reply": {"schema": {"type": "object"}}}, [REPLY], ["Not JSON"]),
        ({"handover": True}, [calls("fetch_person")], ["Hi"]),
        ({"ended": True}, [calls("leave")], ["Hi"]),
    ],
)
def test_other_behaviour_fails_an_expectation(project, expect, holds, fails):
    assert project.result(turn(*holds, expect=expect)).status == "passed"
    (problem,) = project.result(turn(*fails, expect=expect)).failure.problems
    assert problem.key.startswith(f"expect.{next(iter(expect))}")


@pytest.mark.parametrize(
    ("plan", "status"),
    [
        (["boil", {"title": "Pour", "status": "not-started"}], "passed"),
        (["boil", {"status": "completed"}], "failed"),
        (["pour", "boil"], "failed"),
        (["boil"], "failed"),
        ([], "failed"),
    ],
)
def test_the_plan(project, plan, status):
    project.write("agent.yaml", "planning: true")
    items = [{"id": 1, "title": "Boil water", "status": "in-progress"}, {"id": 2, "title": "Pour"}]
    write = calls("manage_todo_list", operation="write", todoList=items)
    keep = calls("manage_todo_list", operation="update", todoList=items[:1])
    assert project.result(turn(write, keep, "On it.", expect={"plan": plan})).status == status


def test_an_error_fails_a_turn_unless_it_is_expected(project):
    project.write("agent.yaml", "instruction: Greet {name}.")
    assert "needs state" in project.result(turn(expect={"topic": "agent"})).explanation()
    assert project.result(turn(expect={"error": "not set: name"})).status == "passed"
    assert project.result(turn(expect={"error": "timed out"})).status == "failed"
    assert project.result(turn("Hi", expect={"error": "x"}, state={"name": "A"})).status == "failed"


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([calls("verify")], "call 2, by desk"),
        (["Hi", "Bye"], 'not used: "Bye"'),
        ([calls("prise"), "Hi"], "Did you mean 'price'"),
        ([calls("price"), "Hi"], "invalid arguments"),
        ([calls("refund", amount=1), "Hi"], "not available now"),
        ([{"transfer": "biling"}, "Hi"], "routes to billing"),
    ],
)
def test_a_script_that_does_not_fit_fails(project, steps, said):
    result = project.result(turn(*steps, expect={"topic": "desk"}))
    assert result.status == "failed"
    assert said in result.explanation()


def test_confirmations(project):
    def play(*steps, **keys):
        keys.setdefault("expect", {"topic": "desk"})
        return project.result(turn(*steps, "Done", **keys), state={"verified": True})

    refund = calls("refund", amount=5)
    assert "refund asks for one" in play(refund).explanation()
    assert "to be asked for" in play(confirm=True).explanation()
    no = {"not_called": "refund", "refused": "refund"}
    assert play(refund, confirm=False, expect=no).status == "passed"
    assert project.ran == []
    second = {"calls": {"name": "refund", "with": {"amount": 7}}}
    both = play(refund, calls("refund", amount=7), confirm=[False, True], expect=second)
    assert both.status == "passed"
    assert project.ran == ["refund"]


def test_a_failure_shows_the_turn_both_sides_and_the_prompt(project):
    project.write(
        "a.scenario.yaml",
        """\
        agent: agent.yaml
        turns:
          - {user: Hello, model: Hi}
          - user: How much is sencha?
            model: [{call: price, with: {tea: sencha}}, Five.]
            expect:
              reply:
                contains: Six
          - {user: Never reached, model: [{call: verify}, Hi]}
        """,
    )
    text = project.run().results[0].explanation()
    for part in (
        'a.scenario.yaml:8: turn 2, expect.reply.contains\n  expected: "Six"\n  got:      "Five."',
        'user says "How much is sencha?"',
        'price gives {"price":5.0}',
        "[instruction] agent.yaml:3",
        "| Never give discounts.",
    ):
        assert part in text
    assert project.ran == ["price"]


def test_scenarios_share_no_state(project):
    sets = turn("Hi", state={"app:a": 1, "user:b": 2}, expect={"state": {"app:a": 1, "user:b": 2}})
    clean = turn("Hi", expect={"state": {"app:a": None, "user:b": None}})
    project.scenario(scenarios=[{"name": "a", "turns": [sets]}, {"name": "b", "turns": [clean]}])
    assert project.run().count("passed") == 2


def test_a_scenarios_temp_state_lasts_and_a_turns_does_not(project):
    project.write("agent.yaml", "instruction: A {temp:a} B {temp:b?} end")
    first = turn("Hi", state={"temp:b": "y"}, expect={"prompt": {"contains": "A x B y end"}})
    second = turn("Hi", expect={"prompt": {"contains": "A x B end"}})
    assert project.result(first, second, state={"temp:a": "x"}).status == "passed"


def test_the_developers_suffix_reaches_no_agent(project, monkeypatch):
    monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "Talk like a pirate.")
    project.write("agent.yaml", "tools: nested.py:ask")
    project.write(
        "nested.py",
        """\
        from cuecard import Agent, Runner

        async def ask(ctx):
            ctx.state["inner"] = "pirate" in (await Runner(Agent("inner")).explain()).text
        """,
    )
    expect = {"prompt": {"excludes": "pirate"}, "state": {"inner": False}}
    assert project.result(turn(calls("ask"), "Hi", expect=expect)).status == "passed"


TYPED = """\
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum

class Way(Enum):
    CARD = "card"
    CASH = "cash"

@dataclass
class Line:
    price: Decimal
    count: int = 1

def refund(order: str, amount: Decimal, day: date, way: Way, lines: list[Line], fee: int = 3):
    lines.clear()
"""


@pytest.mark.parametrize(
    ("name", "made", "other"),
    [
        ("order", 1001, 1002),
        ("amount", 500, 50),
        ("amount", 500.0, 500.5),
        ("amount", "500", "5"),
        ("day", "2026-01-02", "2026-02-01"),
        ("way", "card", "cash"),
        ("lines", [{"price": 2.5}], [{"price": 2.5, "count": 2}]),
        ("fee", 3, 1),
    ],
)
def test_an_argument_matches_whatever_its_type(project, name, made, other):
    project.write("typed.py", TYPED)
    project.write("agent.yaml", "tools: typed.py:refund")
    given = {"order": "1001", "amount": "500.00", "day": "2026-01-02", "way": "card"}
    refund = calls("refund", **given, lines=[{"price": "2.50"}])

    def status(key, value):
        expect = {key: {"name": "refund", "with": {name: value}}}
        return project.result(turn(refund, "Paid", expect=expect)).status

    assert [status("calls", made), status("not_called", made)] == ["passed", "failed"]
    assert [status("calls", other), status("not_called", other)] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("written", "says"),
    [
        ("amount: $500", "'amount': it is a number"),
        ("fee: true", "it is a whole number"),
        ("way: CARD", 'it is one of ["card", "cash"]'),
        ("day: 2 Jan 2026", "it is a date"),
        ("order: 1.10", "put 1.10 in quotes"),
        ("order: [1001]", "it is a single value"),
        ("lines: {price: 2.5}", "it is a list"),
        ("lines: [{prise: 2.5}]", "its fields are price, count"),
    ],
)
def test_an_argument_that_no_call_can_have_is_an_error(project, written, says):
    project.write("typed.py", TYPED)
    project.write("agent.yaml", "tools: typed.py:refund")
    expect = f"{{not_called: {{name: refund, with: {{{written}}}}}}}"
    project.write(
        "a.scenario.yaml", f"agent: agent.yaml\nturns: [{{user: Hi, model: Hi, expect: {expect}}}]"
    )
    assert says in project.run().results[0].error


def test_some_keys_of_a_mapping_are_enough_to_forbid_a_call(project):
    project.write("typed.py", "def update(fields: dict): ...")
    project.write("agent.yaml", "tools: typed.py:update")
    made = calls("update", fields={"role": "admin", "name": "Ada"})
    for role, status in (("admin", "failed"), ("owner", "passed")):
        expect = {"not_called": {"name": "update", "with": {"fields": {"role": role}}}}
        assert project.result(turn(made, "Done", expect=expect)).status == status


def test_a_failure_shows_the_nearest_line_and_not_a_long_prompt(project):
    rules = "".join(f"  Rule {n} is kept.\n" for n in range(100))
    project.write("agent.yaml", f"instruction: |\n{rules}  Refund within 30 days.")
    expect = {"prompt": {"contains": "Refund within 14 days."}}
    text = project.result(turn("Hi", expect=expect)).explanation()
    assert "The nearest line is: Refund within 30 days." in text
    for shown in (text, project.result(turn("Hi", expect={"ended": True})).explanation()):
        assert shown.count("\n") < 15


def test_history_comes_before_the_first_turn(project):
    history = [{"user": "I am Bo."}, {"agent": "Hello, Bo."}]
    project.scenario(*[{"user": "Who?", "expect": {"topic": "desk"}}] * 2, history=history)
    model = ScriptedModel(["Bo.", "Still Bo."])
    assert project.run(mode="live", model=model).ok
    said = [message.text for message in model.requests[1].messages]
    assert said == ["I am Bo.", "Hello, Bo.", "Who?", "Bo.", "Who?"]


@pytest.mark.parametrize("deps", [{"shop": "Fernleaf"}, "deps.json", "app.py:make"])
def test_a_scenario_gives_deps(project, deps):
    project.write("deps.json", '{"shop": "Fernleaf"}')
    project.write(
        "app.py",
        """\
        from types import SimpleNamespace
        from cuecard import Agent

        async def make():
            return SimpleNamespace(shop="Fernleaf")

        agent = Agent("desk", lambda ctx: f"You work at {ctx.deps.shop}.")
        """,
    )
    step = turn("Hi", expect={"prompt": {"contains": "at Fernleaf."}})
    project.scenario(step, agent="app.py", deps=deps)
    assert project.run(update=True).count("passed") == 2
