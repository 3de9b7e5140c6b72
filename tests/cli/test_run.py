import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard.cli.commands import COMMANDS
from cuecard.cli.options import read_value
from tests.faults.helpers import start
from tests.loopback import Call, Fail, Stall, cuecard

EXAMPLES = Path(__file__).parents[2] / "examples"
TOOLS = """
    from pathlib import Path
    print("loading")

    def erase(name: str):
        print("erasing")
        Path(name).unlink()

    def hook(ctx):
        return ctx.state["absent"]
"""


def imported(*words, env=None):
    done = cuecard(*words, env={"PYTHONPROFILEIMPORTTIME": "1", **(env or {})})
    assert done.returncode == 0
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_answer_alone_is_on_standard_output(server, write):
    write("tools.py", TOOLS)
    write("junk", "x")
    server.replies += Fail(503), Call("erase", name="junk"), "Gone, Zoë.\x1b[0m"
    done = server.cuecard("run", "Tidy", "up", "-a", write("a.yaml", "tools: tools.py:erase"))
    assert (done.returncode, done.stdout) == (0, "Gone, Zoë.\x1b[0m\n")
    assert server.said("user") == ["Tidy up"]
    assert all(word in done.stderr for word in ("loading", "erasing", "→ erase"))
    assert done.stderr.count("retry 1") == 1


def test_state_and_the_suffix_reach_the_prompt_and_the_suffix_no_file(server):
    flags = "-a", EXAMPLES / "assistant.yaml", "-s", "user_name=007", "--append-system-prompt"
    server.cuecard("run", "Hi", *flags, "Xyzzy.", env={"CUECARD_APPEND_SYSTEM_PROMPT": "Plugh."})
    [system] = server.said("system")
    assert system.endswith("talking to 007. Greet them by name.\nAnswer in English.\n\nXyzzy.")
    stored = [file for file in Path(os.environ["CUECARD_HOME"]).rglob("*") if file.is_file()]
    assert stored
    assert not any(b"Xyzzy" in file.read_bytes() for file in stored)


@pytest.mark.parametrize("text", ["007", "1.10", "1e3", "+1", "-0", "True", "no", "{x}", " 5", ""])
def test_state_that_only_looks_like_json_stays_text(text):
    assert read_value(text) == text


def test_state_that_is_json():
    texts = ["5", "1.5", "true", "null", '"5"', '[1, {"a": 2}]']
    assert list(map(read_value, texts)) == [5, 1.5, True, None, "5", [1, {"a": 2}]]


@given(st.text("0123456789.-+eE_ ", max_size=30))
def test_a_number_reads_back_as_it_was_typed(text):
    value = read_value(text)
    assert (value if isinstance(value, str) else msgspec.json.encode(value).decode()) == text


def test_piped_input(server):
    server.cuecard("run", "Review:", input="\ufeffa\r\nb\r\n")
    server.cuecard("run", input="Only this")
    assert [server.said("user", n) for n in (0, 1)] == [["Review:\n\na\nb"], ["Only this"]]


def test_an_idle_pipe_does_not_hang(server):
    with start(server, "run", "Hi", stdin=subprocess.PIPE) as process:
        assert (process.wait(60), process.stdout.read()) == (0, "Fine.\n")
        assert "Add - to wait" in process.stderr.read()


def test_json_gives_the_events_then_the_result_or_the_error(cli, server):
    *events, result = map(json.loads, cli("run", "Hi", "--json").stdout.splitlines())
    assert [event["type"] for event in events] == ["text", "usage"]
    assert (result["type"], result["text"], result["usage"]["cache_read"]) == (
        "result",
        "Fine.",
        40,
    )
    server.replies.append(Fail(400, "Too odd"))
    done = cli("run", "Hi", "--json", "--session", result["session_id"])
    assert done.exit_code == 1
    assert "Too odd" in json.loads(done.stdout)["message"]


@pytest.mark.parametrize("yes", [False, True])
def test_without_a_terminal_only_yes_approves(cli, server, write, yes):
    write("tools.py", TOOLS)
    write("junk", "x")
    server.replies.append(Call("erase", name="junk"))
    agent = write("a.yaml", "tools: [{function: tools.py:erase, confirm: true}]")
    done = cli("run", "Tidy", "-a", agent, *["--yes"] * yes)
    assert (Path("junk").exists(), "Use --yes" in done.stderr) == (not yes, not yes)


def test_sessions_are_found_by_id_and_continued_by_agent_and_user(cli, server, write):
    first, second = write("first.md", "One."), write("second.md", "Two.")
    cli("run", "a", "-a", first, "--session", "s1")
    cli("run", "b", "-a", second)
    cli("run", "c", "-a", first, "--user", "ada")
    cli("run", "d", "-a", first, "--continue")
    assert server.said("user") == ["a", "d"]
    cli("run", "e", "-a", second, "--session", "s1")
    assert server.said("user") == ["a", "d", "e"]
    assert "no session" in cli("run", "f", "--continue").stderr


def test_an_exception_in_a_tool_names_its_line(cli, server, write):
    write("tools.py", "def look():\n    return {}['absent']\n")
    agent = write("a.yaml", "tools: tools.py:look")
    server.replies += Call("look"), "Sorry.", Call("look")
    said = cli("run", "Hi", "-a", agent).stderr
    assert "tools.py:2: KeyError: 'absent'" in said
    assert "Traceback" not in said
    assert "Traceback" in cli("run", "Hi", "-a", agent, "--debug").stderr


def test_an_exception_in_a_hook_names_its_line(cli, write):
    write("tools.py", TOOLS)
    agent = write("a.yaml", "instruction: tools.py:hook")
    done = cli("run", "Hi", "-a", agent)
    assert done.exit_code == 1
    assert "error: tools.py:9: KeyError: 'absent'" in done.stderr
    assert "while computing the instruction at tools.py:8" in done.stderr
    assert "Traceback" not in done.stderr
    assert "Traceback" in cli("run", "Hi", "-a", agent, "--debug").stderr


def test_debug_logs_the_prompt_and_no_key(cli):
    stderr = cli("--debug", "run", "Hi").stderr
    assert "[PHASE:NODE_REASON] llm_input" in stderr
    assert "sk-loopback" not in stderr


@pytest.mark.parametrize(
    ("words", "code", "expected"),
    [
        (["run"], 2, "Give a prompt"),
        (["run", "x", "--state", "novalue"], 2, "KEY=VALUE"),
        (["run", "x", "--session", "a", "--continue"], 2, "not both"),
        (["run", "x", "-a", EXAMPLES / "orders.agent", "--planning"], 2, "calls no model"),
        (["run", "x", "-a", EXAMPLES / "assistant.yaml"], 1, "--state user_name=VALUE"),
        (["run", "x", "-a", EXAMPLES / "asistant.yaml"], 1, "mean 'assistant.yaml'"),
        (["run", "x", "--model", "gpt-4o"], 1, "Unknown model"),
        (["run", "x", "--session", ""], 2, "is empty"),
        (["rnu"], 2, "No such command"),
    ],
)
def test_mistakes_get_one_message_and_an_exit_code(cli, server, words, code, expected):
    done = cli(*words)
    assert (done.exit_code, done.stdout, server.requests) == (code, "", [])
    assert expected in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_keeps_the_session(server):
    server.replies.append(Stall("Half"))
    with start(server, "run", "First", "--session", "s") as process:
        assert process.stdout.read(4) == "Half"
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "Interrupted.\n")
    server.cuecard("run", "Second", "--session", "s")
    assert server.said("assistant") == ["Half [interrupted]"]


def test_a_closed_pipe_ends_quietly(server):
    with start(server, "run", "Hi") as process:
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (1, "")


def test_commands_import_only_what_they_need(server):
    heavy = {"rich", "prompt_toolkit"}
    assert not imported("--help") & {*heavy, "asyncio", "msgspec", "yaml"}
    checked = imported("check", EXAMPLES / "orders.agent")
    assert "cuecard.script.checker" in checked
    assert not checked & {*heavy, "asyncio", "yaml", "cuecard.runtime"}
    assert not imported("explain", EXAMPLES / "team.yaml") & {*heavy, "aiohttp"}
    assert not imported("run", "Hi", env=server.env) & {*heavy, "yaml", "genai_prices"}


@pytest.mark.parametrize("name", [*COMMANDS, "sessions export"])
def test_every_command_has_help(cli, name):
    assert cli(*name.split(), "--help").stdout.startswith(f"Usage: cuecard {name} ")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ex", "plain,explain"),
        ("explain --to", "plain,--topic"),
        ("run --agent a", "file,a"),
        ("diff a", "file,a"),
    ],
)
def test_shell_completion(typed, offered):
    words = {"COMP_WORDS": f"cuecard {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert cuecard(env={"_CUECARD_COMPLETE": "bash_complete", **words}).stdout.split() == [offered]


def test_an_agent_files_mcp_server_starts_beside_it(server, write):
    write("app/prompts/pirate.md", "Talk like a pirate.")
    command = json.dumps({"command": sys.executable, "args": ["-m", "cuecard", "mcp", "prompts"]})
    agent = write("app/a.yaml", f"instruction: {{preset: pirate}}\nprompt_server: {command}")
    assert server.cuecard("run", "Hi", "-a", agent).stdout == "Fine.\n"
    assert "Talk like a pirate." in server.said("system")[0]
