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
        assert f"{section['tokens']} tokens\n{section['text']}\n" in drawn
        assert f"{section['name']}  {section['source']} " in drawn
    assert shown["sections"][-2]["source"].endswith("assistant.yaml:6")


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
    assert "- Serve Ada.  a.md:1\n  + Serve Bob.  a.md:1\n  cache broken:" in drawn
    calls = json.loads(cli("explain", "--continue", "--json").stdout)["calls"]
    assert [call["broke"] and call["broke"]["line"]["text"] for call in calls] == [
        None,
        None,
        "Serve Bob.",
    ]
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
