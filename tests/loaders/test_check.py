import json
from pathlib import Path

import pytest

from cuecard import Runner, load_agent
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
    write("code.py", "def g(x): ...")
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


def test_checking_runs_no_program_and_imports_nothing(write):
    write(
        "code.py",
        """
        open("ran", "w")
        from cuecard import Agent, tool
        @tool(name="other")
        def f(): ...
        class Answer: ...
        helper = Agent("aide")
        """,
    )
    write("more.py", "open('ran', 'w')\ndef f(x: open): ...")
    text = """
        tools: [code.py:f, more.py:f, code.py:g]
        model: code.py:helper
        output_type: code.py:Answer
        extensions: code.py:Answer
        guidance: code.py:f
        sub_agents: [code.py:helper]
        entry: aide
        mcp_servers: {s: touch ran}
    """
    report = check_file(write("a.yaml", text))
    assert [each.message for each in report.diagnostics] == ["code.py has no 'g'."]
    assert report.topics == ["a", "aide"]
    assert not Path("ran").exists()
    deeper = check_file(write("b.yaml", "tools: more.py:f"), run_python=True)
    assert "cannot be a tool" in deeper.diagnostics[0].message


async def test_checking_works_inside_a_running_loop(write):
    write("rules/a.md", "Be brief.")
    assert check_file(write("a.yaml", "instruction: Help.\nrules: rules")).ok


@pytest.mark.parametrize(
    "sample",
    [
        "```jsx\n<main>{children}</main>\n```",
        "\nWrite `{children}` there.",
        "\n<Card body={children} />",
        "\nimport {children} from 'x'",
        "\nGET /users/{children}",
        "A long pasted prompt. " * 200 + "\nLike {children}.\nEnd.",
    ],
    ids=range(6),
)
async def test_braces_in_a_sample_are_found_and_a_file_can_be_no_template(write, sample):
    [warning] = check_file(write("a.md", f"Intro.\n{sample}")).diagnostics
    assert (warning.line, warning.code) == (3, "braces")
    assert found(write("a.md", f"---\ntemplate: false\n---\n{sample}")) == []
    assert sample.strip() in (await Runner(load_agent("a.md")).explain()).text


def test_a_value_that_is_only_set_apart_is_no_sample(write):
    assert found(write("a.md", "Read:\n```\n{page}\n```\n<notes>{notes}</notes>")) == []


def test_a_placeholder_that_spoils_the_cache_gets_advice(write):
    policy = "  Be kind to everyone.\n" * 100
    text = f"instruction: |\n  Hello.\n  It is {{now}}.\n{policy}"
    [advice] = check_file(write("a.yaml", text)).diagnostics
    assert (advice.line, advice.code, "`guidance`" in advice.message) == (3, "cache", True)
    assert found(write("a.yaml", f"guidance: It is {{now}}.\ninstruction: |\n{policy}")) == []


def test_an_mcp_entry_has_the_same_keys_in_yaml_and_in_json(write):
    entry = '{"shop": {"command": "x", "enabled": false, "description": "d", "args": [1]}}'
    assert found(write("a.yaml", f"mcp_servers: {entry}")) == []
    assert found(write("b.yaml", f"mcp_servers: {write('m.json', entry)}")) == []
