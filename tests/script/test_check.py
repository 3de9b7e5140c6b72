import subprocess
import sys

import pytest

from cuecard.script import check, parse
from tests.script.helpers import EXAMPLES

ORDERS = (EXAMPLES / "orders.agent").read_text()
HEAD = """\
variables:
    count: mutable number = 0
    user: linked string
    limit: number = 3
start_agent main:
    actions:
        find:
            inputs:
                query: string
            outputs:
                total: number
"""


def hook(*lines):
    return HEAD + "    before_reasoning:\n" + "".join(f"        {line}\n" for line in lines)


def tool(*lines):
    body = "".join(f"            {line}\n" for line in lines)
    return HEAD + "    reasoning:\n        actions:\n" + body


def errors(text):
    return [d for d in check(text, "a.agent").diagnostics if d.severity == "error"]


@pytest.mark.parametrize("name", ["personas", "orders"])
def test_the_examples_are_clean(name):
    assert check((EXAMPLES / f"{name}.agent").read_text()).diagnostics == []


@pytest.mark.parametrize(
    ("text", "at", "says"),
    [
        (hook("set @variables.cuont = 1"), "@variables.cuont", "Did you mean 'count'?"),
        (hook("set @system_variables.user_input = 1"), "@system", "cannot be set"),
        (hook("set count = true"), "true", "capital letter"),
        (hook("set count = @variable.count"), "@variable.", "Did you mean 'variables'?"),
        (hook("set count = 'a'"), "'a'", "double quotes"),
        (hook('set count = "a'), '"a', "closing quote"),
        (hook("set count = lenn([])"), "lenn", "Did you mean 'len'?"),
        (hook("set count = [1, (2]"), "]", "Expected ')'"),
        (hook("if count = 1:", "  set count = 2"), "= 1:", "'=='"),
        (hook("if count && count:", "  set count = 2"), "&&", "'and'"),
        (hook("if count:"), "if", "empty"),
        (hook("else:", "  set count = 2"), "else", "no 'if'"),
        (hook("if count:", "  set count = 2", "elif count:"), "elif", "'else if'"),
        (hook("sett count = 1"), "sett", "Did you mean 'set'?"),
        (hook("set count = 1", "  set count = 2"), "set count = 2", "indented"),
        (hook("| Hello"), "|", "reasoning.instructions"),
        (hook("transition to @topic.mian"), "@topic", "Did you mean 'main'?"),
        (hook("run @topic.main"), "@topic", "transition to"),
        (hook("run @actions.fnd"), "@actions", "Did you mean 'find'?"),
        (tool("f: @actions.find", "  with qeury = 1"), "qeury", "Did you mean 'query'?"),
        (hook("run @actions.find", "  set count = @outputs.totl"), "@outputs", "'total'?"),
        (tool("go: @utils.transition"), "@utils", "needs a target"),
        (tool("go: @utils.escalte"), "@utils", "Did you mean 'escalate'?"),
        (tool("go: @utils.setVariables", "  with user = ..."), "user =", "is linked"),
        (tool("x" * 65 + ": @utils.escalate"), "x" * 65, "64"),
        (HEAD + "    reasonning:\n", "reasonning", "Did you mean 'reasoning'?"),
        (HEAD + "            require_user_confirmaton: True\n", "require", "Did you mean"),
        (HEAD + '            require_user_confirmation: "no"\n', '"no"', "True or False"),
        (HEAD + "topic main:\n", "topic", "already on line 5"),
        (HEAD + "start_agent other:\n", "start_agent other", "already"),
        (HEAD + "topik other:\n", "topik", "Did you mean 'topic'?"),
        (HEAD + "system:\n  instructions: |\n    Hi {!count\n    Bye", "{!", "not closed"),
        (HEAD + 'system:\n  instructions: "Hi {!@variables.x}"', "@variables.x", "not defined"),
        (HEAD.replace("mutable number", "mutable numbr"), "numbr", "Did you mean 'number'?"),
        ("variables:\n", "variables", "no 'start_agent'"),
    ],
    ids=lambda value: value[-30:],
)
def test_one_mistake_gives_one_error_at_its_place(text, at, says):
    (error,) = errors(text)
    before = text[: text.rindex(at)]
    assert (error.line, error.column) == (before.count("\n") + 1, len(before.split("\n")[-1]) + 1)
    assert says in error.message


def test_all_errors_come_in_one_pass_and_in_order():
    text = hook("set nope = 1", "if count ==:", "  set nobody = 1", "run @actions.nope", "set = ")
    assert [error.line for error in errors(text + "topic b\n")] == [13, 14, 15, 16, 17, 18]


def test_warnings_do_not_stop_a_file():
    script = check(
        "variables:\n  spare: mutable string\n  name: mutable string\n"
        "connection messaging:\n  anything: at all\n"
        "start_agent main:\n  reasoning:\n    instructions: |\n"
        "      Hi {name}, {@variables.name}, {{name}} and {other}\n"
        "topic island:\n  description: |\n    Far away\n"
    )
    assert script.ok
    assert [(d.line, d.message.split(".")[0]) for d in script.diagnostics] == [
        (2, "'spare' is never used in this script"),
        (4, "'connection' needs Salesforce, and is ignored"),
        (5, "Salesforce has no 'anything' in 'connection'"),
        (9, "'{name}' is sent as it is written"),
        (9, "'{@variables"),
        (9, "'{{name}}' is sent as it is written"),
        (9, "The org takes '{{name}}' for a placeholder of its own"),
        (10, "Nothing leads to 'island'"),
    ]


PLACES = ("at", "end", "rows", "target_at", "source")


def shape(value):
    """A tree without its places."""
    if hasattr(value, "__struct_fields__"):
        names = [name for name in value.__struct_fields__ if name not in PLACES]
        return [shape(getattr(value, name)) for name in names]
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("    ", "   "),
        lambda text: text.replace("    ", " "),
        lambda text: text.replace("\n", "  \n").rstrip(),
        lambda text: text.replace("\n", "\n# a comment\n"),
        lambda text: text.replace(": ->", ":"),
        lambda text: text.replace('description: "', "description:\n" + " " * 30 + '"'),
    ],
)
def test_layout_does_not_change_the_meaning(change):
    text = ORDERS.replace(" that\n              $", " that $")
    script = check(change(text))
    assert script.diagnostics == []
    assert shape(script) == shape(check(text))


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("    ", "\xa0\xa0", "indentation"),
        ("else:", "else", "syntax"),
        ("confirmation: True", 'confirmation: "true"', "syntax"),
    ],
)
def test_a_slip_with_one_reading_gets_one_warning(old, new, code):
    text = ORDERS.replace(" that\n              $", " that $")
    script = check(text.replace(old, new))
    assert [(found.severity, found.code) for found in script.diagnostics] == [("warning", code)]
    assert shape(script) == shape(check(text))


def test_a_target_with_a_space():
    (found,) = check(ORDERS.replace("//FindOrder", "//Find Order")).diagnostics
    assert found.code == "invalid-target"


def test_a_template_keeps_its_inner_layout():
    script = parse(
        "start_agent a:\n  reasoning:\n    instructions: ->\n"
        "      | Steps:\n          1. Ask\n\n        # Rules\n# a comment\n        if unsure: ask\n"
        '      |\n      | "a # b"\n'
    )
    assert [text.parts for text in script.topics["a"].instructions] == [
        ("Steps:\n  1. Ask\n\n# Rules\nif unsure: ask",),
        (),
        ('"a # b"',),
    ]


def test_brackets_and_backslashes_continue_a_line():
    text = hook("if (count > 1 and  # why", "    count < 5):", "  set count = 1 + \\", "    2")
    assert errors(text) == []
    assert errors(HEAD.replace("number = 0", 'object = {\n      "a": [1,\n      2]\n    }')) == []


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (hook(*[" " * depth + "if count:" for depth in range(2000)]), "more than 50 deep"),
        (hook("set count = " + "(" * 50_000), "more than 100 deep"),
        (hook("set count = " + "not " * 50_000), "more than 100 deep"),
        (hook("set count = 1" + " + 1" * 50_000), "more than 100 deep"),
        (hook("set count = " + "9" * 5000), "100 digits"),
        (hook(*["set nope = 1"] * 5000), "more than 1000 errors"),
        ("\n" * 500_001, "500,000 lines"),
    ],
    ids=lambda value: value[-20:],
)
def test_limits(text, says):
    assert any(says in error.message for error in errors(text))


def test_checking_loads_nothing_heavy():
    code = "import sys, cuecard.script as s; s.check('x'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "cuecard.script.checker" in loaded
    assert not {"asyncio", "yaml", "cuecard.runtime", "cuecard.tools"} & set(loaded)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["instructions: |", "  Hi.", "  if @variables.n > 1:"], "line it up"),
        (["instructions: ->", "  | Hi.", "    set @variables.n = 1"], "line it up"),
        (["instructions: ->", "  | Hi.", "    transition to @topic.main"], "line it up"),
        (["actions:", "  ask: @topic.main", "    set @variables.n = @outputs.n"], "always None"),
    ],
)
def test_a_statement_that_would_do_nothing_gets_a_warning(lines, said):
    head = "variables:\n  n: mutable number\nstart_agent main:\n  reasoning:\n"
    script = check(head + "".join(f"    {line}\n" for line in lines))
    assert [(d.line, d.severity) for d in script.diagnostics if said in d.message] == [
        (7, "warning")
    ]
