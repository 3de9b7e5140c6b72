"""`cuecard test`, `init` and `schema`, and the pytest plugin, as users run them."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml

from tests.loopback import cuecard
from tests.testing.project import EXAMPLES, turn

GOOD = {"name": "good", "turns": [turn("Hi", expect={"topic": "desk"})]}
BAD = {"name": "bad <&>", "turns": [turn("Hi", expect={"topic": "\x1b[2Jbilling"})]}


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_examples_pass_offline_and_reach_every_persona():
    done = cuecard("test", EXAMPLES, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0, done.stdout
    assert sum("personas" in result["file"] for result in report["results"]) == 5
    (personas,) = [coverage for coverage in report["coverage"] if "personas" in coverage["agent"]]
    assert personas["counts"]["topic"] == {"reached": 5, "total": 5}
    assert personas["unreached"] == []


def test_the_persona_example_notices_a_lost_override(project):
    project.copy("personas.agent", "personas.scenario.yaml")
    assert project.run(update=True).ok
    text = (project.folder / "personas.agent").read_text().split("\n")
    at = next(i for i, line in enumerate(text) if "executive assistant" in line)
    project.write("personas.agent", "\n".join(text[: at - 1] + text[at + 1 :]))
    statuses = [result.status for result in project.run().results]
    assert statuses == ["passed", "failed", "failed", "passed", "failed"]


def test_coverage_names_what_no_scenario_reached(project):
    project.copy("orders.agent")
    project.scenario(
        turn({"transfer": "orders"}, "Hi", expect={"topic": "orders"}), agent="orders.agent"
    )
    shown = cuecard("test", "--coverage").stdout
    for missed in (
        "topic cancelled",
        "transition router -> person",
        "guard orders: cancel",
        "condition orders: else",
    ):
        assert f"not reached: {missed}" in shown
    for reached in ("topic orders", "router -> orders", "not @variables.order_id"):
        assert reached not in shown


def test_junit_json_and_exit_codes(project):
    project.edit("tools.py", "def ran", "print('noise')\n\ndef ran")
    project.scenario(scenarios=[GOOD, BAD])
    project.write("b.scenario.yaml", "agnet: x")
    done = cuecard("test", "--json", "--junit", "out/junit.xml")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["failed"], report["error"]) == (1, 1, 1, 1)
    (failure,) = [result["failure"] for result in report["results"] if result["failure"]]
    assert (failure["turn"], failure["problems"][0]["got"]) == (1, "desk")
    assert "Never give discounts." in failure["prompt"]["text"]
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert suite.find("testcase[failure]").get("name") == "bad <&>"
    assert "␛[2Jbilling" in cuecard("test", "a.scenario.yaml").stdout
    assert cuecard("test", "a.scenario.yaml", "-k", "good").returncode == 0


@pytest.mark.parametrize("flags", [["--repeat", "3"], ["--live", "--replay"], ["missing.yaml"]])
def test_wrong_usage(project, flags):
    assert cuecard("test", *flags).returncode == 2


def test_init_passes_checks_its_prompt_and_overwrites_nothing(tmp_path):
    assert cuecard("init", cwd=tmp_path).returncode == 0
    assert cuecard("test", cwd=tmp_path).returncode == 0
    agent = tmp_path / "agent.yaml"
    agent.write_text(edited := agent.read_text().replace("three", "ten"))
    assert cuecard("test", cwd=tmp_path).returncode == 1
    assert cuecard("init", cwd=tmp_path).returncode == 1
    assert agent.read_text() == edited


@pytest.mark.parametrize("kind", ["agent", "scenario"])
def test_the_published_schemas_are_current(kind):
    published = EXAMPLES.parent / "schemas" / f"{kind}.schema.json"
    current = json.loads(cuecard("schema", kind).stdout)
    assert json.loads(published.read_text(encoding="utf-8")) == current, (
        f"Run: cuecard schema {kind} > {published}"
    )


def test_the_scenario_schema_takes_the_examples_and_refuses_a_misspelt_key():
    schema = json.loads(
        (EXAMPLES.parent / "schemas/scenario.schema.json").read_text(encoding="utf-8")
    )
    for name in ("orders", "personas"):
        text = (EXAMPLES / f"{name}.scenario.yaml").read_text(encoding="utf-8")
        jsonschema.validate(yaml.safe_load(text), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(text.replace("contains:", "contain:")), schema)


def test_pytest_collects_scenarios(project):
    project.scenario(scenarios=[GOOD, BAD])
    shown = run_pytest().stdout
    assert "1 failed, 1 passed" in shown
    assert "The prompt in force" in shown
    project.write("b.scenario.yaml", "agnet: x")
    assert "Did you mean 'agent'?" in run_pytest().stdout


def test_the_plugin_costs_other_runs_no_import(project):
    project.write(
        "test_other.py",
        """\
        import sys

        def test_it():
            loaded = {m for m in sys.modules if m.startswith(("cuecard", "msgspec", "yaml"))}
            lazy = {"cuecard", "cuecard.core", "cuecard.core.lazy", "cuecard.testing"}
            assert loaded == {*lazy, "cuecard.testing.plugin"}
        """,
    )
    assert "1 passed" in run_pytest().stdout
