import json
import subprocess

import pytest

from cuecard.core.errors import ConfigError
from cuecard.testing.diff import diff_agents
from tests.loopback import cuecard
from tests.programs import program
from tests.testing.project import AGENT


def git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    command = [program("git"), *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def commit():
    git("init")
    git("add", ".")
    git("commit", "-m", "First")


def lines(topic):
    return [(change.kind, change.section, change.text) for change in topic.changes]


def test_two_files(project):
    project.write(
        "old.yaml", 'instruction: {replace: "Be kind.\\nBe brief."}\nsub_agents: [{name: a}]'
    )
    project.write(
        "new.yaml", 'instruction: {replace: "Be kind.\\nBe thorough."}\nsub_agents: [{name: b}]'
    )
    done = cuecard("diff", "old.yaml", "new.yaml", "--exit-code")
    assert done.returncode == 1
    for part in (
        "new  changed",
        "- Be brief.",
        "+ Be thorough.",
        "b  added",
        "a  removed",
        "lost entirely",
    ):
        assert part in done.stdout


WHOLE = """\
name: a
model: openai:one
instruction: Help.
guidance: Serve {customer}.
settings: {max_tokens: 2000}
tools: tools.py:find
skills: skills
rules: rules
output_type: {type: object, properties: {reply: {type: string, description: Never refund}}}
"""
FILES = {
    "agent.yaml": WHOLE,
    "tools.py": 'def find(order: int):\n    """Look.\n\n    Args:\n        order: Its id.\n    """',
    "skills/tea/SKILL.md": "---\nname: tea\ndescription: Brew tea.\n---\nBoil water.",
    "rules/py.md": "---\nglobs: '*.py'\n---\nUse tabs.",
}
EDITS = [
    ("agent.yaml", "Never refund", "Always refund", "output_schema"),
    ("agent.yaml", "2000", "5", "settings"),
    ("agent.yaml", "openai:one", "openai:two", "model"),
    ("agent.yaml", "{customer}", "{buyer}", "guidance"),
    ("agent.yaml", "Help.", "Help.\nfallback_model: openai:three", "fallback_model"),
    ("agent.yaml", "Help.", "Help.\nplacement: leading", "placement"),
    ("tools.py", "Its id", "Its number", "tool"),
    ("skills/tea/SKILL.md", "Boil", "Warm", "skill_when_loaded"),
    ("rules/py.md", "tabs", "spaces", "rule_when_loaded"),
]


def test_every_kind_of_edit_shows_in_the_diff(project):
    for name, text in FILES.items():
        project.write(name, text)
    commit()
    for name, old, new, _ in EDITS:
        project.edit(name, old, new)
    (topic,) = diff_agents("HEAD", "agent.yaml")
    assert {change.section for change in topic.changes} == {edit[-1] for edit in EDITS}


@pytest.mark.parametrize(("name", "old", "new", "section"), EDITS)
def test_every_kind_of_edit_fails_the_snapshot(project, name, old, new, section):
    for file, text in FILES.items():
        project.write(file, text)
    project.scenario(snapshots=True)
    assert project.run(update=True).ok and project.run().ok
    project.edit(name, old, new)
    assert not project.run().ok


def test_a_long_line_shows_its_changed_words_and_its_own_place(project):
    long = "Be kind. " * 30 + "Refund up to {} EUR. " + "Be brief. " * 30
    for name, limit in ("old.md", 50), ("new.md", 500):
        project.write(name, f"---\nname: a\n---\nFirst.\n\n{long.format(limit)}")
    _, _, removed, added, *_ = cuecard("diff", "old.md", "new.md").stdout.split("\n")
    assert "up to [-50-] EUR" in removed and removed.endswith("old.md:6")
    assert "up to {+500+} EUR" in added and added.endswith("new.md:6") and len(added) < 200


def test_each_revision_is_given_deps(project):
    agent = "from cuecard import Agent\nagent = Agent('a', lambda c: f'{} {{c.deps.name}}')"
    project.write("bank.py", agent.format("Serve"))
    commit()
    project.write("bank.py", agent.format("Help"))
    project.write("deps.yaml", "name: John")
    done = cuecard("diff", "bank.py", "--deps", "deps.yaml")
    assert "- Serve John" in done.stdout and "+ Help John" in done.stdout


def test_a_revision_has_its_own_neighbours_and_the_repository_is_left_alone(project, monkeypatch):
    project.write("bots/shop.yaml", "instruction: words.py:say\nrules: ../rules.md")
    project.write(
        "bots/words.py", "import tone\nprint('noise')\n\ndef say(ctx):\n    return tone.TONE"
    )
    project.write("bots/tone.py", "TONE = 'Be warm.'")
    project.write("rules.md", "Never swear.")
    commit()
    project.write("bots/tone.py", "TONE = 'Be very cold.'")
    project.write("rules.md", "Never shout.")
    git("add", "rules.md")
    before = git("status", "--porcelain")
    monkeypatch.chdir("bots")
    monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "Talk like a pirate.")
    (topic,) = json.loads(cuecard("diff", "shop.yaml", "--json").stdout)
    changed = {change["text"] for change in topic["changes"]}
    assert changed == {"Be warm.", "Be very cold.", "Never swear.", "Never shout."}
    assert topic["cache_lost"]
    assert 0 < topic["tokens_cached"] < topic["tokens_before"] < topic["tokens_after"]
    assert git("status", "--porcelain") == before
    assert [t.status for t in diff_agents("HEAD:shop.yaml", "HEAD:shop.yaml")] == ["same"]


def test_only_the_topics_that_inherit_a_change_show_it(project):
    project.copy("personas.agent")
    commit()
    project.edit("personas.agent", "friendly companion", "grumpy companion")
    changed = [t.topic for t in diff_agents("HEAD", "personas.agent") if t.status != "same"]
    assert changed == ["router", "general"]


def test_a_line_under_a_false_condition_is_shown_and_keeps_the_cache(project):
    project.copy("orders.agent")
    commit()
    project.edit("orders.agent", "Only a person", "Only staff")
    (topic,) = [t for t in diff_agents("HEAD", "orders.agent") if t.status != "same"]
    assert "Only staff" in topic.changes[1].text
    assert not topic.cache_lost
    state = {"order_id": "A", "total": 999}
    assert any(t.cache_lost for t in diff_agents("HEAD", "orders.agent", state))


def test_a_tool_or_a_model_loses_the_whole_cache(project):
    commit()
    project.edit("tools.py", "The price of", "The cost of")
    project.edit("agent.yaml", "{name: billing,", "{name: billing, model: 'openai:other',")
    desk, billing = diff_agents("HEAD", "agent.yaml")
    assert ("added", "tool", "price: The cost of a tea.") in lines(desk)
    assert lines(billing) == [("added", "model", "openai:other")]
    assert [(t.cache_lost, t.tokens_cached) for t in (desk, billing)] == [(True, 0)] * 2


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("nowhere", "agent.yaml", "git cannot read it"),
        ("--empty", "agent.yaml", "git cannot read it"),
        ("agnet.yaml", "agent.yaml", "Did you mean 'agent.yaml'"),
        ("HEAD", "new.yaml", "not in the revision 'HEAD'"),
        ("HEAD:bad.yaml", "agent.yaml", "In the revision 'HEAD': bad.yaml:1"),
    ],
)
def test_what_cannot_be_read(project, old, new, said):
    project.write("bad.yaml", "nmae: x")
    commit()
    project.write("new.yaml", "name: x")
    with pytest.raises(ConfigError, match=said):
        diff_agents(old, new)


UNSEEN = """\
variables:
    a: mutable string
    b: mutable string
start_agent main:
    actions:
        look:
            target: "flow://Look"
    reasoning:
        instructions: ->
            | Hello {!@variables.a}.
            run @actions.look
                | Looked.
            if @variables.b:
                | Count {!len(@variables.b) + 1}.
        actions:
            look: @actions.look
                available when @variables.b == "x"
"""


def test_an_edit_that_this_state_does_not_show(project):
    project.write("old.agent", UNSEEN)
    project.write("new.agent", UNSEEN)
    for old, new in [
        ("!@variables.a", "!@variables.b"),
        ("Looked", "Seen"),
        ("+ 1", "+ 2"),
        ('"x"', '"y"'),
    ]:
        project.edit("new.agent", old, new)
    (topic,) = diff_agents("old.agent", "new.agent")
    added = [section for kind, section, _ in lines(topic) if kind == "added"]
    assert added == ["conditional", "conditional", "guard", "placeholder"]
    assert not topic.cache_lost
    project.write("new.yaml", AGENT.replace("{customer?}", "{buyer?}"))
    assert ("added", "placeholder", "{buyer?}") in lines(diff_agents("agent.yaml", "new.yaml")[0])
