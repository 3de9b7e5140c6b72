import json
from pathlib import Path

import pytest

from cuecard.loaders import check_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def found(path):
    return [(d.file, d.line, d.severity, d.message) for d in check_file(path).diagnostics]


@pytest.mark.parametrize("name", ["assistant.yaml", "support.md", "team.yaml", "orders.agent"])
def test_the_examples_are_clean(name):
    report = check_file(EXAMPLES / name)
    assert (report.ok, report.diagnostics) == (True, [])
    assert report.topics


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{ name }", "{name}"),
        ("{{ name }}", "{name}"),
        ("{first-name}", "{first_name}"),
        ("{first name?}", "{first_name?}"),
        ("{usr:name}", "{user:name}"),
        ("{User:name}", "{user:name}"),
        ("{user: name}", "{user:name}"),
        ("{!@variables.name}", "{name}"),
        ("{langauge}", "'language'"),
    ],
)
def test_a_mistyped_placeholder_is_a_warning(write, written, meant):
    path = write("a.md", f"---\nvariables: {{language: {{}}}}\n---\nFirst.\nUse {written} here.")
    [(file, line, severity, message)] = found(path)
    assert (file, line, severity) == ("a.md", 5, "warning")
    assert message.endswith(f"Did you mean {meant}?")


def test_other_braces_are_left_alone(write):
    text = '{"a": 1} {} ${HOME} {{name}} {name} {user:name?} p {color: red} `{ x }` {a1} {a1} {a2}'
    assert found(write("a.md", text + " {item_1} {item_1} {item_2} {order.total}")) == []


def test_a_placeholder_under_replace_is_a_warning(write):
    [(_, line, _, message)] = found(write("a.yaml", "instruction:\n  replace: Hi {name}"))
    assert (line, "is not filled in" in message) == (2, True)


def test_errors_do_not_hide_what_else_is_unusable(write):
    write("skills/pdf/SKILL.md", "---\nname: pdf\n---\nRead PDFs.")
    write("rules/style.md", "---\nglobs: '*.py'\n")
    write("code.py", "def f(x, /): ...")
    path = write("a.yaml", "nmae: a\nmodel: gpt-4o\ntools: code.py:f\nrules: rules\nskills: skills")
    assert [row[:3] for row in found(path)] == [
        ("a.yaml", 1, "error"),
        ("a.yaml", 2, "error"),
        ("a.yaml", 3, "error"),
        ("rules/style.md", 1, "warning"),
        ("skills/pdf/SKILL.md", 1, "warning"),
    ]
    assert not check_file(path).ok


def test_the_tree_is_checked(write):
    text = "name: a\nsub_agents:\n  - {name: b, description: x}\n  - {name: b, description: y}"
    [(_, line, severity, message)] = found(write("a.yaml", text))
    assert (line, severity, "already taken" in message) == (4, "error", True)


def test_a_python_agent_is_checked(write):
    text = "from cuecard import Agent\nTEXT = 'Hi { name }'\nagent = Agent('a', TEXT)"
    write("mine.py", text)
    assert [row[:3] for row in found("mine.py:agent")] == [("mine.py", 2, "warning")]


@pytest.mark.parametrize("name", ["a.agent", "a.yaml", "a.md", "a.py"])
def test_a_file_that_cannot_be_read_is_a_diagnostic(write, name):
    assert [row[:3] for row in found(name)] == [(name, 1, "error")]
    Path(name).write_bytes(b"\xff\xfe\x00")
    assert "UTF-8" in found(name)[0][3]


def test_the_topics_of_public_scripts(conformance):
    corpus = conformance / "agent-script" / "corpus"
    rows = map(json.loads, (corpus / "expected.jsonl").read_text().splitlines())
    valid = [row for row in rows if row["valid"] and row["file"].startswith("recipes/")]
    assert valid
    for row in valid:
        assert check_file(corpus / row["file"]).topics == row["facts"]["topics"]
