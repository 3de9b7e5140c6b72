"""An SFDX project's own tests, requirements on all conversations, and coverage of actions."""

import shutil

import pytest

from cuecard.testing import ScriptedModel, Suite, call
from tests.script.helpers import EXAMPLES

SPEC = """\
name: Orders
subjectType: AGENT
subjectName: order_desk
testCases:
  - utterance: It is A-1001
    contextVariables:
      - {name: $Context.customer_name, value: Ada}
      - {name: CaseId, value: "500"}
    conversationHistory:
      - {role: user, message: Where is my order?}
      - {role: agent, message: Which one?, topic: orders}
    expectedTopic: orders
    expectedActions: [find_order, orders]
    metrics: [coherence]
    customEvaluations:
      - name: string_comparison
        parameters:
          - {name: operator, value: startswith, isReference: false}
          - name: actual
            value: $.generatedData.invokedActions[0][0].function.input.order_id
            isReference: true
          - {name: expected, value: A-1, isReference: false}
"""
STUDIO = """\
subjectName: Orders
testCases:
  - inputs:
      - utterance: Where is A-1001?
      - utterance: A-1001?
    scorers:
      - {name: topic_sequence_match, expected: orders}
      - {name: action_sequence_match, expected: "['orders','find']"}
"""
XML = """\
<?xml version="1.0" encoding="UTF-8"?>
<{root} xmlns="http://soap.sforce.com/2006/04/metadata">
  <subjectName>Orders</subjectName>
  <testCase>
    <inputs>
      <utterance>It&apos;s A-1001</utterance>
      <conversationHistory><role>agent</role><message>Which?</message><index>1</index></conversationHistory>
      <conversationHistory><role>user</role><message>Where?</message><index>0</index></conversationHistory>
    </inputs>
    <{check}><name>topic_sequence_match</name><expectedValue>orders</expectedValue></{check}>
    <{check}><name>action_sequence_match</name><expectedValue>[&apos;find&apos;]
    </expectedValue></{check}>
    <{check}><name>conciseness</name></{check}>
  </testCase>
</{root}>
"""
FILES = {
    "specs/orders-testSpec.yaml": SPEC,
    "specs/studio.yaml": STUDIO,
    "force-app/A.aiEvaluationDefinition-meta.xml": XML.format(
        root="AiEvaluationDefinition", check="expectation"
    ),
    "force-app/A.aiTestingDefinition-meta.xml": XML.format(
        root="AiTestingDefinition", check="scorer"
    ),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    write("sfdx-project.json", '{"packageDirectories": [{"path": "force-app"}]}')
    write("force-app/bundles/Orders/Orders.agent", (EXAMPLES / "orders.agent").read_text())
    write("config/other.yaml", "name: not a test")
    return write


def model(route="orders", order_id="A-1001"):
    def step(request):
        if request.agent == "router":
            return call(route)
        asked = request.messages[-1].name == "orders"
        return call("find", order_id=order_id) if asked else "It is on its way."

    return ScriptedModel([step] * 30)


@pytest.mark.parametrize("name", FILES)
async def test_each_format_passes_and_can_fail(write, name):
    write(name, FILES[name])
    report = await Suite(mode="live", model=model(), jobs=1).run(".")
    assert report.ok, report.results[0].explanation()
    assert len(report.results) == FILES[name].count("utterance:") + name.endswith("xml")
    wrong = (await Suite(mode="live", model=model("person"), jobs=1).run(".")).results[0]
    assert {problem.key for problem in wrong.failure.problems} == {"expect.topic", "expect.checks"}
    assert wrong.failure.problems[0].where.startswith(name)


async def test_context_history_and_what_needs_an_org(write):
    write("specs/a.yaml", SPEC)
    (result,) = (await Suite(mode="live", model=(played := model())).run()).results
    last = played.requests[-1]
    assert "The customer is Ada" in last.system + last.late
    assert [m.text for m in last.messages[:3]] == [
        "Where is my order?",
        "Which one?",
        "It is A-1001",
    ]
    assert result.notes == [
        "not checked without an org: coherence",
        "the script has no variable for CaseId",
    ]
    (result,) = (await Suite(mode="live", model=model(order_id="B-2")).run()).results
    assert "'B-2' startswith 'A-1' is false" in result.explanation()


async def test_recordings_are_kept_out_of_the_package_and_replayed(write, tmp_path):
    write(name := "force-app/A.aiTestingDefinition-meta.xml", FILES[name])
    shutil.copy(EXAMPLES / "orders_actions.py", "cuecard-actions.py")
    assert "--live" in (await Suite().run()).results[0].explanation()
    assert (await Suite(mode="record", model=(played := model())).run()).ok
    assert "packing" in played.requests[-1].messages[-1].text
    assert len(list((tmp_path / "recordings").rglob("*.json"))) == 1
    report = await Suite().run()
    assert report.ok
    assert report.coverage[0].counts()["action"] == (1, 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "says"),
    [
        ("specs/studio.yaml", "'find'", "'fnd'", "no tool or action 'fnd'. Did you mean 'find'?"),
        ("specs/studio.yaml", "Name: Orders", "Name: Order", "Did you mean 'Orders'?"),
        ("specs/orders-testSpec.yaml", "expectedTopic", "expectedTopik", "'expectedTopic'?"),
        ("force-app/A.aiTestingDefinition-meta.xml", ">orders<", ">order<", "no topic 'order'"),
        (
            "force-app/A.aiTestingDefinition-meta.xml",
            "</inputs>",
            "",
            "xml:14:5: error: This is not",
        ),
        ("force-app/A.aiTestingDefinition-meta.xml", "?>", "?><!DOCTYPE a>", "DOCTYPE"),
    ],
)
async def test_mistakes_are_found_with_no_model(write, name, old, new, says):
    write(name, FILES[name].replace(old, new, 1))
    result = (await Suite().run()).results[0]
    assert result.status != "passed"
    assert says in " ".join([result.error, *result.notes])


async def test_a_requirement_covers_the_org_too(write):
    script = (EXAMPLES / "orders.agent").read_text()
    require = """require: [{never: cancel_order, unless: '@variables.status == "packing"'}]"""
    write("a.scenario.yaml", f"agent: a.agent\n{require}")
    write("a.agent", script)
    (result,) = (await Suite().run()).results
    assert (result.status, result.mode, result.notes) == ("passed", "proof", [])

    write("a.agent", script.replace('"packing" and', '"packing"\n                available when'))
    (result,) = (await Suite().run()).results
    assert result.status == "failed"
    assert "It can be reached in the org" in result.explanation()
    assert result.explanation().endswith("the model calls 'cancel'")
    assert "an org would run a.agent differently" in result.notes[0]

    write("a.scenario.yaml", f"agent: a.agent\n{require}".replace("status", "staus"))
    (result,) = (await Suite().run()).results
    assert result.error.startswith("a.scenario.yaml:2: The script has no variable")


async def test_offline_and_unrecorded_it_asks_for_a_model(write):
    write("specs/a.yaml", SPEC)
    (result,) = (await Suite().run()).results
    assert "this test needs a model" in result.error and "--record" in result.error
