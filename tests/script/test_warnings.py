"""Scripts that load, with a warning at the place that Salesforce treats otherwise or rejects."""

import re
from pathlib import Path

import pytest

from cuecard import Runner, load_agent
from cuecard.script import check, differences
from cuecard.script.source import CODES
from cuecard.testing import ScriptedModel
from tests.script.helpers import agentforce


def found(text):
    return [d for d in check(text).diagnostics if d.code not in ("unused", "unreachable")]


def tool(*lines, target="@actions.act"):
    return agentforce(tools="\n    ".join([f"t: {target}", *lines]))


def guard(condition):
    return tool(f"available when {condition}")


def say(*lines):
    return agentforce(instructions="\n".join(lines))


def edited(old, new):
    assert old in agentforce()
    return agentforce().replace(old, new, 1)


A, B, N = "@variables.a", "@variables.b", "@variables.n"
GO = "transition to @subagent.other"
# "§" marks where the only diagnostic stands.
CASES = [
    (tool(f"available when §{A}", f"available when {B}"), "org-last-guard"),
    (tool(f"§{GO}"), "org-drops"),
    (say("run @actions.act", "    §if @outputs.ok:", f"        {GO}"), "org-drops"),
    (say("run @actions.act", f"    §{GO}"), "org-drops"),
    (say("run @actions.act", "    §run @actions.act"), "org-drops"),
    (say("run @actions.act", "    §| Done."), "org-drops"),
    (tool(f"§set {N} = 1", target="@utils.transition to @subagent.other"), "org-drops"),
    (tool(f"§set {N} = 1", target="@utils.escalate"), "org-drops"),
    (tool(f"§set {N} = 1", target="@utils.end_session"), "org-drops"),
    (tool("§run @actions.act", target="@subagent.other"), "org-drops"),
    (tool(f"§if {A}:", f"    set {N} = 1", target="@utils.setVariables"), "org-drops"),
    (edited("size: number", "size: number = §3"), "org-drops"),
    (tool("run @actions.act", f"    with size = {N}", f"§set {N} = 1"), "org-reorders"),
    (tool(f"if {A}:", f"    {GO}", f"§set {N} = 1"), "org-reorders"),
    (tool(f"if {A}:", f"    {GO}", f"§if {B}:", "    run @actions.act"), "org-reorders"),
    (guard(f"§not ({A} or {B})"), "org-brackets"),
    (guard(f"(§{A} or {B}) and ({B} or {N} > 1)"), "org-brackets"),
    (guard(f"(§{N} + 1) > 2"), "org-brackets"),
    (say(f"set {N} = §-({N} + 1)"), "org-brackets"),
    (edited('"Help."', f'"Say \\"hi\\" §{{!{N}}}"'), "org-literal"),
    (say("| Dear §{{name}},"), "org-literal"),
    (
        say('§set @variables.who = "Ada"').replace(
            "variables:\n", "variables:\n    who: linked string\n        source: @VoiceCall.Id\n"
        ),
        "org-drops",
    ),
    (agentforce(tools="§escalate: @actions.act"), "org-name"),
    (agentforce(tools='§t: @actions.act\n    label: "Do it"'), "org-name"),
    (agentforce("| Call {!§@actions.act}.", "t: @actions.act"), "org-name"),
    (
        agentforce(other=f'§ask for {N}\n    instructions: "How many?"'),
        "org-ask",
    ),
    # What Salesforce rejects.
    (say("if §a:", "    | Yes."), "bare-name"),
    (say(f"if {A}:", f"    §if {B}:", "        | Yes."), "unsupported"),
    (say(f"set {N} = {N} §* 2"), "unsupported"),
    (say("run §@utils.escalate"), "unsupported"),
    (tool(f"§{GO}", target="@utils.setVariables"), "unsupported"),
    (edited('"Help."', '"In C:§\\docs"'), "unsupported"),
    (edited("n: mutable number", "n: §mutable integer"), "unsupported"),
    (edited('"flow://Act"', '§"flw://Act"'), "invalid-target"),
    (edited('"flow://Act"', '§"Act"'), "invalid-target"),
    (edited("        act:", "        §act:").replace('target: "flow://Act"', ""), "missing-key"),
    (edited('subagent other:\n    description: "Other"', "§subagent other:"), "missing-key"),
    (edited("variables:\n", "variables:\n    §who: linked string\n"), "missing-key"),
    (edited('"Desk"', '§"My desk"'), "invalid-name"),
    (edited('"Desk"', '"Desk"\n    agent_type: §"ServiceAgent"'), "invalid-value"),
    (edited('"Desk"', '"Desk"\n    agent_label: §Desk'), "invalid-value"),
    (agentforce() + 'language:\n    default_locale: §"en-US"\n', "invalid-value"),
    (agentforce() + 'access:\n    §default_agent_usr: "a@b.c"\n', "unknown-key"),
    (
        agentforce() + "connection slack:  # cuecard: ignore[needs-org]\n"
        "    additional_system_instructions: | Be {!§@variables.m}.",
        "undefined",
    ),
    (edited("ok: boolean", "§ok: object"), "object-type"),
    # What Salesforce accepts, though it is probably a mistake.
    (say("| {!§@variables. n}"), "syntax"),
    (say("set §@n = 1"), "syntax"),
    (say(f"set {N} = §..."), "no-value"),
    (tool(f"set {N} = §@inputs.size"), "no-value"),
    (say(f"set {A} = §@outputs.ok"), "no-value"),
    (edited("a: mutable boolean = True", "a: mutable boolean = §true"), "no-value"),
    (edited("number = 0", 'list[object] = §""'), "type-mismatch"),
    (say(f'set {A} = §"yes"'), "type-mismatch"),
    (tool(f"set {N} = §@outputs.ok"), "type-mismatch"),
    (tool(f"with size = §{A}"), "type-mismatch"),
    (say(f'if {N} §!= "x":', "    | Yes."), "type-mismatch"),
    (guard(f"§{N}"), "type-mismatch"),
    (tool(target="§@actions.act").replace("required: False", "required: True"), "missing-input"),
    (say("run @actions.act", "    with §sise = 1"), "undefined"),
    (say(f"| It is §{N} today."), "literal-text"),
    (say(f'| {{!§"Turn {{!{N}}}"}}'), "literal-text"),
    (edited("ok: boolean", "ok: boolean\n                §filter_from_agent: True"), "indentation"),
    (say(f"§available when {A}"), "no-effect"),
    (agentforce() + f"    §{GO}\n", "no-effect"),
    (agentforce(tools="t: @utils.escalate\n§t: @utils.end_session"), "duplicate"),
    (say(f"set §{N} = 1").replace("n: mutable", "n:"), "read-only"),
]


@pytest.mark.parametrize(("marked", "code"), CASES, ids=[code for _, code in CASES])
def test_one_warning_at_its_place(marked, code):
    before = marked[: marked.index("§")].split("\n")
    assert [(d.severity, d.code, d.line, d.column) for d in found(marked.replace("§", ""))] == [
        ("warning", code, len(before), len(before[-1]) + 1)
    ]


@pytest.mark.parametrize(
    "text",
    [
        agentforce(),
        guard(f"{A} and ({B} or {N} > 1)"),
        guard(f"({A} or {B}) and {N} > 1"),
        guard(f"({N} > 1) and ({N} < 5) and not ({N} == 3)"),
        guard(f"0 < {N} < 5"),
        tool(f"set {N} = 1", "if @outputs.ok:", f"    {GO}"),
        tool("run @actions.act", f"set {N} = 1"),
        tool("if @outputs.ok:", f"    {GO}", "if not @outputs.ok:", "    run @actions.act"),
        tool(GO, target="@utils.transition"),
        say('| {!@system_variables["user_input"]}'),
    ],
)
def test_what_the_org_runs_as_written_is_clean(text):
    assert found(text) == []


def test_the_deployed_script_has_the_compilers_reading():
    deployed, warnings = differences(check(guard(f"not ({A} or {B})")))
    (kept,) = deployed.topics["main"].tools["t"].guards
    assert str(kept.test) == f"or(not({A}), {B})"
    assert f"`not {A} or {B}`" in warnings[0].message


def test_nothing_that_agentforce_needs_is_called_unused():
    more = (
        "    EndUserId: linked string\n        source: @MessagingSession.MessagingEndUserId\n"
        "    VerifiedCustomerId: mutable string\n"
        "    tone: mutable string\n    spare: mutable string\n"
    )
    text = edited("variables:\n", "variables:\n" + more) + (
        "connection messaging:\n    additional_system_instructions: | Be {!@variables.tone}.\n"
    )
    unused = [d.message for d in check(text).diagnostics if "never used" in d.message]
    assert unused == ["'spare' is never used in this script."]


def test_dead_code_and_an_action_that_nothing_calls():
    messages = [d.message for d in check(say(GO, "| Never.")).diagnostics]
    assert [message.split()[:3] for message in messages] == [
        ["Nothing", "calls", "'act'."],
        ["This", "never", "runs,"],
    ]


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        (["set n = 1  # cuecard: ignore[bare-name]", "set n = 2"], ["bare-name"]),
        (["# cuecard: ignore[literal-text, bare-name]", "| Say", f"  {N} {{!n}}"], []),
        (["set n = 1", "set n = 2", "# cuecard: ignore-file[bare-name]"], []),
        (["set n = 1  # cuecard: ignore[bare-nam]"], ["bare-name", "undefined"]),
        ([f"set {N}x = 1  # cuecard: ignore[undefined]"], ["undefined"]),
    ],
)
def test_a_comment_silences_warnings_but_no_error(lines, left):
    assert [d.code for d in found(say(*lines))] == left


def test_a_value_in_a_long_system_text_is_said_to_end_the_cache():
    text = say(f"set {N} = 1").replace(
        '"Help."', f"|\n        Count: {{!{N}}}. " + "Be kind. " * 300
    )
    assert [(d.code, d.line, d.column) for d in found(text)] == [("cache", 3, 16)]


def test_the_docs_explain_every_code():
    docs = (Path(__file__).parents[2] / "docs" / "agent-script.md").read_text()
    assert set(CODES) <= set(re.findall(r"`([a-z-]+)`", docs))


@pytest.mark.parametrize(
    ("comments", "placement", "codes"),
    [
        ("", None, []),
        ("# cuecard: placement[late]\n", "late", []),
        ("#cuecard: placement [ leading ] \r\n", "leading", []),
        ("# Cuecard: Placement[Late]  # for the cache\n", "late", []),
        ("  # cuecard: placement[late]\n", None, ["invalid-value"]),
        ("# cuecard: placement[user]\n", None, ["invalid-value"]),
        ("# cuecard: placement: late\n", None, ["invalid-value"]),
        ("# cuecard: placement[late]\n# cuecard: placement[auto]\n", "late", ["invalid-value"]),
    ],
)
async def test_a_comment_gives_the_placement(tmp_path, comments, placement, codes):
    text = comments + agentforce()
    assert [d.code for d in found(text)] == codes
    (file := tmp_path / "a.agent").write_text(text)
    agent, model = load_agent(file, mock_actions=True), ScriptedModel(["Hi."], late_system=True)
    await Runner(agent, model=model).run("Hello")
    assert agent.placement == placement
    assert model.requests[0].late == "Help." * (placement == "late")
