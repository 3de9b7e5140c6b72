import shutil

import pytest

from cuecard.testing.snapshots import file_name
from tests.testing.project import turn


def files(project):
    return {path.name: path.read_text() for path in (project.folder / "snapshots/a").iterdir()}


def test_snapshots_follow_the_agent(project, monkeypatch):
    project.scenario(snapshots=True, state={"customer": "Ada"})
    assert "--update" in project.run().results[0].explanation()
    assert project.run(update=True).ok
    written = files(project)
    assert written.keys() == {"desk.reason.prompt.txt", "billing.reason.prompt.txt"}
    assert "[instruction]\nYou sell tea to Ada.\n" in written["desk.reason.prompt.txt"]
    assert "refund (withheld)" in written["desk.reason.prompt.txt"]

    monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "Talk like a pirate.")
    monkeypatch.setenv("CUECARD_MODEL", "local")
    project.edit("agent.yaml", "name: desk", "# Every line moves down.\nname: desk")
    assert project.run().ok

    project.edit("agent.yaml", "explain invoices", "chase invoices")
    (problem,) = project.run().results[0].failure.problems
    assert "-You explain invoices.\n+You chase invoices." in problem.diff
    assert files(project) == written


def test_update_removes_only_the_snapshots_of_topics_that_are_gone(project):
    project.scenario(turn("Hi", expect={"topic": "desk"}))
    project.run(update=True)
    project.write("snapshots/a/notes.txt", "Mine.")
    project.edit("agent.yaml", "name: billing", "name: invoices")
    assert "is gone" in project.run().results[1].explanation()
    assert project.run(update=True).ok
    assert files(project).keys() == {
        "desk.reason.prompt.txt",
        "invoices.reason.prompt.txt",
        "notes.txt",
    }


def test_each_phase_has_one_with_no_temp_value_and_no_path_of_this_machine(
    project, tmp_path, monkeypatch
):
    project.write(
        "agent.yaml", "staged: true\nskills: skills\ninstruction: Greet {name} with {temp:pin}."
    )
    project.write("skills/tea/SKILL.md", "---\nname: tea\ndescription: Brew tea.\n---\nBoil water.")
    project.scenario(snapshots=True, state={"temp:pin": "4242"})
    assert project.run(update=True).ok
    written = files(project)
    assert {name.split(".")[1] for name in written} == {
        "reason",
        "task_execution",
        "review",
        "response",
    }
    assert "Greet {name} with [temp:pin, not stored]." in written["agent.reason.prompt.txt"]
    monkeypatch.chdir(tmp_path)
    project.folder = shutil.move(project.folder, tmp_path / "moved")
    assert project.run().ok


def test_names_stay_apart_and_inside_their_folder():
    names = ["a b", "A b", "a-b", "a/b", "../a b", "a b?", "..", "a" * 300, "a" * 301, "日本"]
    made = [file_name(name) for name in names]
    assert len(set(made)) == len(names)
    assert not any("/" in name or "." in name or len(name) > 80 for name in made)


@pytest.mark.parametrize(("old", "new"), [("Only a person", "Only staff"), ('"packing"', '"new"')])
def test_a_line_or_a_guard_that_this_state_does_not_show_is_kept_too(project, old, new):
    project.copy("orders.agent")
    project.scenario(agent="orders.agent", snapshots=True)
    assert project.run(update=True).ok
    project.edit("orders.agent", old, new)
    assert new in project.run().results[0].explanation()


OLD_AGENT = '''\
from cuecard import Agent, tool

@tool(when=lambda ctx: True)
def find(order: int, full: bool = False):
    """Look it up.

    Args:
        full: With its items.

    Returns:
        The order.
    """

says = {"memory": lambda _: "Likes tea.", "guidance": lambda _: "Smile."}
agent = Agent("old", "Serve {name}.", tools=[find], **says)
'''
# As the first release wrote it.
VERSION_1 = """\
[preset]
Agent Name: old

Be accurate and concise. Never invent facts or tool results; say so when you do not know. If a \
request is unclear, ask one short question.

[tools]
Use your tools when they help: find.

[preset]
Extra instructions:

[instruction]
Serve {name}.

[guidance]
Smile.

[preset]
## Memory

[memory]
Likes tea.

[tool]
find: Look it up.
find takes {"type": "object", "properties": {"order": {"type": "integer"}, "full": {"type": "bo\
olean", "default": false, "description": "With its items."}}, "required": ["order"], "additiona\
lProperties": false}
"""


@pytest.mark.parametrize("word", ["Serve", "Smile", "Likes", "Look", "items", "False"])
def test_a_snapshot_of_version_1_passes_until_something_changes(project, word):
    project.write("old.py", OLD_AGENT)
    path = project.write("snapshots/a/old.reason.prompt.txt", VERSION_1)
    project.scenario(agent="old.py", snapshots=True)
    run = project.run()
    assert run.ok and "--update" in run.results[0].notes[0]
    project.edit("old.py", word, "True")
    assert not project.run().ok and path.read_text() == VERSION_1
    assert project.run(update=True).ok and project.run().results[0].notes == []
