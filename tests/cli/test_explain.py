import json
import sys
from pathlib import Path

import click
import pytest
from rich.cells import cell_len

from tests.cli.test_chat import terminal

EXAMPLES = Path(__file__).parents[2] / "examples"
ASSISTANT, TEAM, ORDERS = (EXAMPLES / n for n in ("assistant.yaml", "team.yaml", "orders.agent"))


def test_it_shows_what_a_run_sends(cli, server):
    flags = "-a", ASSISTANT, "-s", "user_name=[red]Ada", "--append-system-prompt", "Rhyme."
    shown = json.loads(cli("explain", *flags, "--json").stdout)
    assert server.requests == []
    assert cli("sessions", "list", "--json").stdout.strip() == "[]"
    cli("run", "Hi", *flags)
    assert server.said("system") == [shown["text"]] == [cli("explain", *flags, "--raw").stdout[:-1]]
    drawn = cli("explain", *flags).stdout
    for section in shown["sections"]:
        for text, source in zip(section["text"].split("\n"), section["lines"], strict=True):
            number = "" if section["name"] == "suffix" else source.rpartition(":")[2] + "  "
            assert f"{number}{text}\n" in drawn
        assert f"{section['name']}  {section['source']} " in drawn
    assert shown["sections"][-2]["source"].endswith("assistant.yaml:6")


TYPED = """
    model: openai-chat:loopback
    settings: {max_tokens: 2000}
    instruction: Help.
    guidance: It is late.
    placement: user
    tools: tools.py:find
    output_type: {type: object, properties: {reply: {type: string, description: Never refund}}}
"""
FIND = '''def find(order: int):
    """Look an order up.

    Args:
        order: From the receipt.
    """
'''


def test_it_shows_tools_schema_model_settings_and_messages_as_they_are_sent(cli, server, write):
    write("tools.py", FIND)
    server.default = '{"reply": "Fine."}'
    flags = "-a", write("a.yaml", TYPED), "--session", "s"
    cli("run", "First", *flags)
    flags += "--file", write("notes.txt", "4711")
    shown = json.loads(cli("explain", *flags, "--message", "Second", "--json").stdout)
    drawn = cli("explain", *flags, "--message", "Second").stdout
    cli("run", "Second", *flags)
    sent = server.requests[-1]
    assert [m["text"] for m in shown["messages"]] == [m["content"] for m in sent["messages"][1:]]
    assert shown["specs"][0]["description"] == sent["tools"][0]["function"]["description"]
    for text in (
        "2  find: Look an order up.",
        "find.order (integer, required): From the receipt.",
        "answer.reply (string): Never refund",
        "openai-chat:loopback",
        "max_tokens=2000",
        sent["messages"][-1]["content"],
    ):
        assert text in drawn
    assert "Never refund" in cli("explain", "--session", "s", "--turn", 1).stdout


def test_a_long_section_gives_the_size_of_each_heading(cli, write):
    filler = "word " * 160
    parts = "# One", filler, "## Two", "```\n# code\n```", filler, "<rules>", filler, "</rules>"
    path = write("a.md", "\n".join([*parts, "# Three", "NEVER DO THESE:", filler]))
    found = json.loads(cli("explain", path, "--json").stdout)["headings"]
    assert [(h["text"], h["source"], h["depth"], round(h["tokens"], -2)) for h in found] == [
        ("# One", "a.md:1", 0, 600),
        ("## Two", "a.md:3", 1, 400),
        ("<rules>", "a.md:8", 2, 200),
        ("# Three", "a.md:11", 0, 200),
        ("NEVER DO THESE:", "a.md:12", 1, 200),
    ]
    assert "50%    ## Two  a.md:3\n" in cli("explain", path).stdout


BANK = """
    from dataclasses import dataclass
    from cuecard import Agent

    @dataclass
    class Deps:
        name: str

    john = Deps("John")

    async def connect():
        return john

    agent = Agent("s", lambda ctx: f"The customer is {ctx.deps.name}", deps_type=Deps)
"""


@pytest.mark.parametrize(
    "deps", ['{"name": "John"}', "d.JSON", "my deps.yaml", "bank.py:john", "bank.py:connect"]
)
def test_deps_in_each_form(cli, server, write, deps):
    write("d.JSON", '\ufeff{\r\n\t"name": "John"}')
    write("my deps.yaml", "name: John")
    flags = "-a", write("bank.py", BANK), "--deps", deps
    assert "The customer is John" in cli("explain", *flags).stdout
    assert cli("run", "Hi", *flags).exit_code == cli("chat", *flags, input="Hi").exit_code == 0
    assert [server.said("system", n)[0][-4:] for n in (0, 1)] == ["John"] * 2


@pytest.mark.parametrize(
    ("deps", "said"),
    [
        ("{name: hunter2}", "is not a JSON object"),
        ("name=hunter2", "file.py:name"),
        ('{"nom": "J"}', "make no Deps"),
        ("none.yaml", "none.yaml: cannot be read"),
        ("bank.py:jon", "Did you mean 'john'"),
        ("bank.py:Deps", "no arguments"),
    ],
)
def test_deps_that_cannot_be_used(cli, write, deps, said):
    done = cli("explain", write("bank.py", BANK), "--deps", deps)
    assert done.exit_code == 1 and said in done.stderr
    assert "hunter2" not in done.stderr and "--debug" not in done.stderr


def test_missing_deps_name_the_flag(cli, write):
    assert "give --deps" in cli("explain", write("bank.py", BANK)).stderr


@pytest.mark.parametrize("command", ["run", "chat", "code", "explain", "serve"])
def test_a_second_model_is_refused(cli, command):
    done = cli(command, "-m", "openai:a", "-m", "openai:b")
    assert done.exit_code == 2 and "more than once" in done.stderr


def test_topics_phases_and_flags(cli, write):
    def prompt(*words):
        return json.loads(cli("explain", *words, "--json").stdout)

    billing = prompt(TEAM, "--topic", "billing")
    assert "amounts in EUR" in billing["text"]
    assert "right colleague" not in billing["text"]
    assert prompt(ORDERS, "--topic", "orders")["tools"] == ["find", "person"]
    assert "review.md" in prompt("--staged", "--phase", "review")["sections"][0]["source"]
    assert "No emoji." in prompt("--rules", write("style.md", "No emoji."))["text"]
    assert "manage_todo_list" in prompt("--planning")["tools"]
    late = cli("explain", ORDERS, "--topic", "orders", "--placement", "late").stdout
    assert "System message after the messages" in late
    assert "mean 'billing'" in cli("explain", TEAM, "--topic", "biling").stderr


def test_the_graph(cli, write):
    write("guards.py", "def f(ctx): ...\nfrom cuecard import Agent\nvault = Agent('vault')")
    text = """
        name: end
        sub_agents: [{name: 'say "hi"'}]
        tools: [{function: guards.py:vault, when: guards.py:f}]
    """
    assert cli("explain", write("a.yaml", text), "--graph").stdout.splitlines() == [
        "flowchart LR",
        '    a0(["end"])',
        '    a1["say #34;hi#34;"]',
        '    a2["vault"]',
        "    a0 -.->|asks if available| a2",
        "    a0 --> a1",
        "    a1 --> a0",
    ]
    edges = json.loads(cli("explain", ORDERS, "--graph", "--json").stdout)["edges"]
    routes = {(edge["agent"], edge["to"], edge["kind"]) for edge in edges}
    assert {("order_desk", "router", "entry"), ("orders", "cancelled", "transition")} < routes


def test_a_past_turn_needs_no_agent_file(cli, server, write):
    path = write("a.md", "Fixed line.\nServe {name}.")
    for name in ("Ada", "Ada", "Bob"):
        cli("run", "Hi", "-a", path, "-s", f"name={name}", "--session", "s", "--no-cache-layout")
    assert "Serve Cy." in cli("explain", path, "--session", "s", "-s", "name=Cy").stdout
    Path(path).unlink()
    assert [cli("explain", "--session", "s", "--turn", 1, "--raw").stdout[:-1]] == server.said(
        "system", 0
    )
    drawn = cli("explain", "--session", "s").stdout
    assert "cache kept: the same prompt as call 1" in drawn
    assert "- Serve Ada.  a.md:2\n  + Serve Bob.  a.md:2\n  cache missed: see [1]" in drawn
    assert "{name}" in drawn.partition("\nCache\n  [1] a.md:2: ")[2]
    shown = json.loads(cli("explain", "--continue", "--json").stdout)
    assert [len(call["changes"]) for call in shown["calls"]] == [0, 0, 2]
    assert [advice["calls"] for advice in shown["advice"]] == [[3]]
    assert "last was in turn 3" in cli("explain", "--session", "s", "--turn", 9).stderr
    assert "no session 'x'" in cli("explain", "--session", "x").stderr
    assert cli("explain", "--turn", 1).exit_code == 2


def test_check_shows_each_line_and_sets_the_exit_code(cli, write):
    bad, odd = write("bad.yaml", "name: 日本\ntools: [日本, x]"), write("odd.md", "Hi { name }")
    done = cli("check", bad, odd, ORDERS)
    assert done.exit_code == 1
    assert "    2 | tools: [日本, x]\n      |               ^\n" in done.stdout
    assert done.stdout.endswith("3 files checked: 2 errors, 1 warning.\n")
    assert [cli("check", odd, *flag).exit_code for flag in ([], ["--strict"])] == [0, 1]
    [report] = json.loads(cli("check", odd, "--json").stdout)
    assert (report["file"], report["ok"], report["topics"]) == (odd, True, ["odd"])
    assert report["diagnostics"][0].items() >= {"line": 1, "severity": "warning"}.items()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_narrow_window_keeps_its_frame(server, write, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    text = "日本語のテキスト" * 8 + " and more " * 8
    with terminal(server, "explain", write("a.md", text)) as child:
        pass
    rows = click.unstyle(child.logfile_read.getvalue()).splitlines()
    assert max(map(cell_len, rows)) == 40
    assert text.replace(" ", "") in "".join(rows).replace("│", "").replace(" ", "")
