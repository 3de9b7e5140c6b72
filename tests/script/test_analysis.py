"""What holds in all conversations, checked against hand-made cases and against the runtime."""

import random
from contextlib import suppress
from textwrap import indent

import pytest

from cuecard import CuecardError, Runner
from cuecard.core.errors import ConfigError
from cuecard.script import check, gates, prove
from cuecard.script.compiler import compile_script
from cuecard.testing import ScriptedModel, call
from tests.script.helpers import EXAMPLES, agentforce

VERIFIED = "@variables.verified == True"
VERIFY = "verify: @actions.verify\n    set @variables.verified = @outputs.ok"
ONCE = VERIFY + "\n    available when not @variables.verified"
GO = "go: @utils.transition to @subagent.money"
REFUND = "refund: @actions.refund"


def bank(main, money=REFUND, before="", config="", money_before=""):
    def topic(head, tools, hook):
        return f"""\
{head}:
    description: "A topic"
    actions:
        verify:
            outputs:
                ok: boolean
        refund:
            target: "flow://Refund"
    before_reasoning:
{indent(hook, " " * 8)}
    reasoning:
        actions:
{indent(tools, " " * 12)}
"""

    return (
        "variables:\n    verified: mutable boolean = False\n    open: mutable boolean = True\n"
        f'    tries: mutable number = 0\n    level: mutable string = ""\n{config}'
        + topic("start_agent main", main, before)
        + topic("subagent money", money, money_before)
    )


def when(tool, *conditions):
    return "\n    available when ".join([tool, *conditions])


@pytest.mark.parametrize(
    ("text", "verdict", "says"),
    [
        (bank(f"{VERIFY}\n{GO}", when(REFUND, VERIFIED)), "holds", ""),
        (bank(f"{ONCE}\n{when(GO, VERIFIED)}"), "holds", ""),
        (bank(f"{VERIFY}\n{GO}"), "fails", "the model calls 'go'"),
        # The transition waits for the reply's other calls, and one of them takes the right away.
        (bank(f"{VERIFY}\n{when(GO, VERIFIED)}"), "fails", "in the same reply"),
        (bank(f"{VERIFY}\n{GO}", when(REFUND, VERIFIED, "@variables.open")), "fails", "in the org"),
        (
            bank(f"{VERIFY}\n{GO}", when(REFUND, "not (@variables.tries > 2 or not verified)")),
            "fails",
            "in the org",
        ),
        (
            bank(
                GO,
                money_before="if not @variables.verified:\n    transition to @subagent.main",
                before="run @actions.verify\n    set @variables.verified = @outputs.ok",
            ),
            "holds",
            "",
        ),
        # The gate is another variable, which is only ever set together with this one.
        (
            bank(
                f'{ONCE}\n    if @outputs.ok:\n        set @variables.level = "gold"\n{GO}',
                when(REFUND, '@variables.level == "gold"'),
            ),
            "holds",
            "",
        ),
        (
            bank(
                f"say: @utils.setVariables\n    with level = ...\n{VERIFY}\n{GO}",
                when(REFUND, f'{VERIFIED} or @variables.level == "gold"'),
            ),
            "fails",
            'level = "gold"',
        ),
        (bank(f"{VERIFY}\nask: @subagent.money"), "fails", "the model calls 'ask'"),
        (
            bank(
                "set: @utils.setVariables\n    with verified = True\n" + GO,
                when(REFUND, VERIFIED) + "\n    set @variables.verified = False",
            ),
            "holds",
            "",
        ),
        (bank(VERIFY), "holds", "No conversation reaches"),
        (
            bank(
                f"{VERIFY}\n{GO}",
                when(REFUND, f"{VERIFIED} or @variables.tries > 1000"),
                before="set @variables.tries = @variables.tries + 1",
            ),
            "unknown",
            "could not be ruled out",
        ),
    ],
)
def test_never_reachable_unless(text, verdict, says):
    script = check(text)
    assert script.ok
    proof = prove(script, "flow://Refund", VERIFIED)
    assert proof.verdict == verdict
    assert says in " ".join([proof.reason, *map(str, proof.path)])
    assert bool(proof.path) == (verdict == "fails")


@pytest.mark.parametrize(
    ("name", "condition", "says"),
    [
        ("refnd", VERIFIED, "Did you mean 'refund'"),
        ("refund", "@variables.verifed", "Did you mean 'verified'"),
        ("refund", "True", "checks nothing"),
        ("refund", "verified = True", "not a condition"),
    ],
)
def test_a_requirement_that_could_not_fail_is_refused(name, condition, says):
    with pytest.raises(ConfigError, match=says):
        prove(check(bank(GO)), name, condition)


def test_gates():
    script = check((EXAMPLES / "orders.agent").read_text())
    assert {gate.action: gate.conditions for gate in gates(script)} == {
        "find_order": [],
        "cancel_order": [
            '@variables.status == "packing"',
            "@variables.total <= 200",
        ],
    }
    two = check(bank(f"{ONCE}\n{when(GO, VERIFIED)}", when(REFUND, "@variables.open")))
    found = {(gate.topic, gate.action): gate.conditions for gate in gates(two)}
    assert VERIFIED in found["money", "refund"]
    assert found["money", "verify"] is None


def findings(text, code):
    return [d.message for d in check(text).diagnostics if d.code == code]


@pytest.mark.parametrize(
    ("condition", "says"),
    [
        ('@variables.verified == "True"', "No values make it true"),
        ("@variables.tries > 3 and @variables.tries <= 3", "No values make it true"),
        ('@variables.level == "gold"', "Nothing sets @variables.level"),
        ("not @variables.verified", "such as main -> money, @variables.verified is True"),
    ],
)
def test_a_guard_that_never_holds(condition, says):
    (message,) = findings(
        bank(f"{ONCE}\n{when(GO, VERIFIED)}", when(REFUND, condition)), "never-holds"
    )
    assert says in message


def test_what_the_host_sets_can_hold():
    assert not findings(agentforce(tools=when("t: @actions.act", "@variables.b")), "never-holds")


def test_loops():
    def leave(condition, to, more=""):
        return f"if {condition}:\n{more}    transition to @subagent.{to}"

    def loops(before, money_before):
        return findings(bank(VERIFY, before=before, money_before=money_before), "certain-loop")

    (message,) = loops(leave(VERIFIED, "money"), leave("@variables.verified", "main"))
    assert "main -> money -> main" in message
    assert "ok = True" in message
    assert not loops(leave(VERIFIED, "money"), leave("not @variables.verified", "main"))
    assert not loops(
        leave(VERIFIED, "money"), leave(VERIFIED, "main", "    set verified = False\n")
    )
    assert not loops(leave("tries < 50", "main", "    set tries = tries + 1\n"), "")


CONDITIONS = [VERIFIED, "not verified", "open", 'level == "gold"', "tries < 2", "open and verified"]
SETS = ["verified = True", "verified = False", "open = not open", "open = verified", "tries = 2"]
SETS += ['level = "gold"', 'level = ""', "tries = tries + 1", 'verified = level == "gold"']


def random_bank(chance):
    def statements(depth, outputs):
        lines = []
        for _ in range(chance.randrange(3)):
            kind = chance.choice(["set", "set", "if", "if", "run", "go"][: 6 if depth else 5])
            if kind == "if" and depth < 2:
                test = chance.choice(CONDITIONS + ["@outputs.ok"] * 3 * outputs)
                lines += [
                    f"if {test}:",
                    indent(statements(depth + 1, outputs) or "set open = open", "  "),
                ]
            elif kind == "run" and depth < 2:
                lines += ["run @actions.verify", indent(statements(depth + 1, True), "  ")]
            elif kind == "go":
                lines.append(f"transition to @subagent.{chance.choice(['main', 'money'])}")
            else:
                lines.append(
                    "set " + chance.choice(SETS + ["verified = @outputs.ok"] * 4 * outputs)
                )
        return "\n".join(lines)

    def tools(*names):
        guarded = [when(name, *chance.sample(CONDITIONS, chance.randrange(2))) for name in names]
        return "\n".join([f"{t}\n{indent(statements(0, 'verify' in t), '    ')}" for t in guarded])

    verify, back = "verify: @actions.verify", "back: @utils.transition to @subagent.main"
    main = tools(verify, chance.choice([GO, GO, "ask: @subagent.money"]))
    resets = f"config:\n    runtime:\n        reset_to_initial_node: {chance.random() < 0.7}\n"
    return bank(
        main, tools(REFUND, verify, back), statements(0, False), resets, statements(0, False)
    )


@pytest.mark.parametrize("seed", range(2))
async def test_no_conversation_breaks_what_was_proved(seed):
    chance, proved, runs = random.Random(seed), 0, 0
    states = []

    def refund(ctx):
        states.append(dict(ctx.state))

    for _ in range(25):
        script = check(text := random_bank(chance))
        assert script.ok, text
        held = [c for c in CONDITIONS if prove(script, "refund", c).verdict == "holds"]
        states.clear()

        def step(request):
            names = [tool.name for tool in request.offered]
            calls = [call(name) for name in chance.sample(names, chance.randint(0, len(names)))]
            return calls or "Done."

        actions = {"refund": refund, "verify": lambda: {"ok": chance.choice([True, False, None])}}
        agent = compile_script(script, actions, False, {})
        for session in "ab" if held else "":
            runner = Runner(agent, model=ScriptedModel([step] * 500))
            for _ in range(3):
                with suppress(CuecardError):
                    await runner.run("Hello", session_id=session)
        for condition in held:
            python = condition.replace("@variables.", "")
            assert all(eval(python, {}, state) for state in states), (condition, text)
        proved, runs = proved + len(held), runs + len(states)
    assert proved and runs
