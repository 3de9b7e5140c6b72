"""`cuecard check .` in an SFDX project."""

import json

import pytest
from click.testing import CliRunner

from cuecard.cli.check import command
from tests.script.helpers import EXAMPLES, agentforce

FLOW = """\
<?xml version="1.0" encoding="UTF-8"?>
<Flow xmlns="http://soap.sforce.com/2006/04/metadata">
  <processType>AutoLaunchedFlow</processType>
  <variables><name>size</name><dataType>Number</dataType><isInput>true</isInput></variables>
  <variables><name>ok</name><dataType>Boolean</dataType><isOutput>true</isOutput></variables>
</Flow>
"""
APEX = """\
public with sharing class Act {
    // @InvocableMethod public static void old(List<String> names) {
    @InvocableMethod(label='Act (now)' description='It\\'s } fine')
    public static List<Reply> run(List<Act.Request> requests) { return null; }
    public class Request {
        @InvocableVariable(required=true)
        public Integer size;
        public String hidden;
    }
}
"""
REPLY = "global class Reply { @invocablevariable global Boolean ok; }"
SCRIPT = agentforce(tools="t: @actions.act")
BUNDLE = "force-app/aiAuthoringBundles/Desk/Desk.agent"
FLOW_FILE, APEX_FILE = "force-app/flows/Act.flow-meta.xml", "force-app/classes/Act.cls"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Writes a project with some files edited, and gives the exit code and the diagnostics."""
    (root := tmp_path / "my project").mkdir()
    monkeypatch.chdir(root)

    def check(*edits, flags=()):
        files = {
            "sfdx-project.json": '{"packageDirectories": [{"path": "force-app"}]}',
            BUNDLE: SCRIPT,
            FLOW_FILE: FLOW,
            APEX_FILE: APEX,
            "force-app/classes/Reply.cls": REPLY,
            "drafts/old.agent": "not deployed, so not checked",
        }
        for name, old, new in edits:
            assert old in files[name]
            files[name] = files[name].replace(old, new)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        result = CliRunner().invoke(command, [".", "--json", *flags], catch_exceptions=False)
        (report,) = json.loads(result.stdout)
        found = [d for d in report["diagnostics"] if d["code"] != "unreachable"]
        return result.exit_code, [f"{d['code']}: {d['message']}" for d in found]

    return check


TO_APEX = BUNDLE, "flow://Act", "apex://Act"


@pytest.mark.parametrize("edits", [[], [TO_APEX], [(BUNDLE, "flow://Act", "flow://pkg__Other")]])
def test_declarations_that_match(check, edits):
    assert check(*edits) == (0, [])


@pytest.mark.parametrize(
    ("edits", "code", "says"),
    [
        ([(BUNDLE, "flow://Act", "flow://Actt")], 0, "no Flow 'Actt'. Did you mean 'Act'?"),
        ([(FLOW_FILE, ">ok<", ">okay<")], 1, "has no output 'ok'. Did you mean 'okay'?"),
        ([(FLOW_FILE, "Number", "String")], 1, "'size' is number here, but string in"),
        ([(FLOW_FILE, "<isInput>true", "<isInput>false")], 1, "has no input 'size'"),
        ([(FLOW_FILE, "AutoLaunchedFlow", "Flow")], 1, "is a screen flow"),
        ([(FLOW_FILE, "</Flow>", "")], 0, "cannot be read, so it was not compared"),
        ([TO_APEX, (APEX_FILE, "Integer size", "List<Integer> size")], 1, "but list[number]"),
        ([TO_APEX, (APEX_FILE, "    @InvocableMethod(", "    @Other(")], 1, "no @InvocableMethod"),
        (
            [
                TO_APEX,
                (APEX_FILE, "public String", "@InvocableVariable(required = TRUE) public Id"),
            ],
            1,
            "requires the input 'hidden'",
        ),
        ([TO_APEX, (BUNDLE, "ok: boolean", "ok: string")], 1, "but boolean in"),
        ([(BUNDLE, "| Help.", "| {!n}")], 1, "bare-name: Salesforce rejects"),
    ],
)
def test_what_would_not_deploy(check, edits, code, says):
    exit_code, (found,) = check(*edits)
    assert exit_code == code
    assert says in found


def test_ignoring_a_code(check):
    edit = BUNDLE, "flow://Act", "flow://InTheOrg"
    assert check(edit, flags=["--strict", "--ignore", "unreachable"])[0] == 1
    assert check(edit, flags=["--strict", "--ignore", "unreachable,missing-implementation"]) == (
        0,
        [],
    )


def test_actions_and_gates(tmp_path):
    (actions := tmp_path / "actions.yaml").write_text("flow://FindOrdr: {total: 1}")
    given = [str(EXAMPLES / "orders.agent"), "--gates", "--actions", str(actions)]
    printed = CliRunner().invoke(command, given).output
    assert "Did you mean 'flow://FindOrder'?" in printed
    assert 'cancel_order runs only when\n    @variables.status == "packing"' in printed
