"""A file that could pass without checking what its author meant is an error."""

import pytest

from cuecard.core.errors import ConfigError
from cuecard.testing.files import find
from tests.testing.project import turn


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("expcet: {topic: desk}", "5:5: error: Unknown key 'expcet'. Did you mean 'expect'?"),
        ("expect: {reply: {contain: Hi}}", "Did you mean 'contains'?"),
        ("state: {a: 1}", "expects nothing"),
        ("expect: {}", "'expect' is empty"),
        ("expect: {topic: desk, reply: {}}", "'reply' is empty"),
        ("expect: {topic: desk, reply: {contains: }}", "'contains' is empty"),
        ("expect: {topic: null, ended: false}", "'topic' is empty"),
        ("expect: {reply: {contains: ' '}}", "'contains' is empty"),
        ("expect: {reply: {excludes: []}}", "'excludes' is empty"),
        ("expect: {reply: {schema: {}}}", "'schema' is empty"),
        ("expect: {prompt: {topic: desk}}", "only chooses a prompt"),
        ("expect: {reply: {matches: '('}}", "not a regular expression"),
        ("expect: {reply: {schema: {type: text}}}", "not a JSON Schema"),
        ("expect: {reply: {rubric: It is polite.}}", "only a rubric"),
        ("expect: {max_tokens: 5}", "only a rubric or a limit"),
        ("expect: {reply: {matches: 'yes|'}}", "matches any text"),
        ("expect: {reply: {schema: {requierd: [a]}}}", "Did you mean 'required'?"),
        ("expect: {checks: tools.py}", "file.py:function"),
        ("expect: {checks: 'tools.py:prise'}", "Did you mean 'price'?"),
        ("expect: {checks: {function: 'tools.py:price', with: {kilos: 1}}}", "'kilos'"),
        ("expect: {state: {'temp:a': null}}", "gone once its turn is over"),
        ("expect: {not_called: refnud}", "Did you mean 'refund'?"),
        ("expect: {not_called: {name: refund, with: {amonut: 5}}}", "Did you mean 'amount'?"),
        ("expect: {prompt: {withholds: refnud}}", "Did you mean 'refund'?"),
        ("mocks: {prise: {returns: 1}}\n    expect: {topic: desk}", "Did you mean 'price'?"),
        ("mocks: {price: {price: 1}}\n    expect: {topic: desk}", "Unknown key 'price'"),
        ("expect: {topic: desk, topic: billing}", "given twice"),
    ],
)
def test_a_mistake_in_a_turn(project, text, said):
    project.write(
        "a.scenario.yaml", f"agent: agent.yaml\nturns:\n  - user: Hi\n    model: Hi\n    {text}"
    )
    report = project.run()
    assert not report.ok
    assert report.results[0].error.startswith("a.scenario.yaml:")
    assert said in report.results[0].error


ONE = [turn("Hi", expect={"topic": "desk"})]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "checks nothing"),
        ({"agent": "agnet.yaml", "turns": ONE}, "Did you mean 'agent.yaml'?"),
        ({"turns": ONE, "scenarios": [{"name": "a", "turns": ONE}]}, "not both"),
        ({"scenarios": [{"name": "a", "turns": ONE}] * 2}, "of its own"),
        ({"scenarios": [{"name": "a"}]}, "expects nothing"),
        ({"turns": [turn({"with": {"a": 1}}, expect={"topic": "desk"})]}, "either 'call'"),
        ({"turns": ONE, "real": "prise"}, "Did you mean 'price'?"),
        ({"turns": ONE, "agent": None}, "say which agent"),
        ({"turns": ONE, "history": [{}]}, "either 'user' or 'agent'"),
        ({"scenarios": ["a"]}, "Expected a mapping"),
        ({"scenarios": "a"}, "Expected a list"),
        ({"turns": ONE, "threshold": 80}, "does not fit"),
    ],
)
def test_a_mistake_in_a_file(project, keys, said):
    assert said in project.result(**keys).error


def test_a_broken_file_does_not_stop_the_others(project):
    project.scenario(*ONE)
    project.write("b.scenario.yaml", "turns: [")
    assert sorted(result.status for result in project.run().results) == ["error", "passed"]


def test_a_file_as_windows_saves_it(project):
    text = "agent: agent.yaml\nturns:\n- user: 你好\n  model: |\n    a\n    b\n"
    text += '  expect:\n    reply: {equals: "a\\nb"}\n'
    (project.folder / "A.Scenario.YML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert project.run().count("passed") == 1


def test_finding_skips_other_peoples_folders_and_needs_a_file(project):
    for name in (".git/a", "env/lib/a", "node_modules/a", "lib/vendor/a", "out/a", "tests/old"):
        project.write(f"{name}.scenario.yaml", "")
    project.write("env/pyvenv.cfg", "")
    project.write(".gitignore", "out/\nold.*\n")
    with pytest.raises(ConfigError, match="cuecard init"):
        find([])
    wanted = project.write("tests/deep/a.scenario.yaml", "")
    assert [path.resolve() for path in find([".", wanted])] == [wanted.resolve()]
    assert [path.name for path in find(["out", "lib/vendor"])] == ["a.scenario.yaml"] * 2


@pytest.mark.parametrize(
    ("keys", "in_turn"),
    [
        ({"state": {"stauts": "lost"}}, {}),
        ({}, {"state": {"stauts": "lost"}}),
        ({}, {"expect": {"state": {"stauts": None}}}),
        ({"mocks": {"find_order": {"state": {"stauts": "lost"}}}}, {}),
    ],
)
def test_a_misspelt_variable_of_a_script(project, keys, in_turn):
    project.copy("orders.agent")
    step = turn("Hi", expect={"topic": "router"}) | in_turn
    error = project.result(step, agent="orders.agent", **keys).error
    assert "no variable 'stauts'. Did you mean 'status'?" in error


def test_a_filter_that_matches_nothing_is_an_error(project):
    project.scenario(scenarios=[{"name": name, "turns": ONE} for name in ("One", "Two")])
    assert [result.name for result in project.run(only="two").results] == ["Two"]
    with pytest.raises(ConfigError, match="three"):
        project.run(only="three")


def test_a_misspelt_variable_that_is_expected_to_be_unset(project):
    project.write("agent.yaml", "variables: {verified: {type: boolean}}")
    error = project.result(turn("Hi", expect={"state": {"verifed": None}})).error
    assert "Did you mean 'verified'?" in error
    assert project.result(turn("Hi", expect={"state": {"other": None}})).status == "passed"


def test_only_what_can_be_offered_can_be_withheld(project):
    project.copy("orders.agent")
    expect = {"prompt": {"withholds": "cancel_order"}}  # the action behind the tool `cancel`
    result = project.result(turn("Hi", expect=expect), agent="orders.agent")
    assert "no tool to offer as 'cancel_order'. Did you mean 'cancel'?" in result.error
