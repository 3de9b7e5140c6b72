import json
import os
import signal
import subprocess
import sys
import time

import pexpect
import pytest

from tests.coding.test_tools import is_alive
from tests.context.helpers import write
from tests.context.test_mcp import SHOP
from tests.loopback import CUECARD, Call, Loopback
from tests.programs import program

EDIT = Call("edit_file", path="src/calc.py", old_text="a - b", new_text="a + b")
CHECK = f'"{sys.executable}" -B -c "from src.calc import add; print(add(2, 3))"'


def plan(status="in-progress"):
    item = {"id": 1, "title": "Fix add", "status": status, "evidence": "It prints 5."}
    return Call("manage_todo_list", operation="write", todoList=[item])


def git(root, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output([program("git"), *identity, *arguments], cwd=root, text=True)


@pytest.fixture
def repository(tmp_path):
    write(tmp_path, {"AGENTS.md": "Use tabs.", "src/calc.py": "def add(a, b):\n\treturn a - b\n"})
    write(tmp_path, {"src/AGENTS.md": "No globals."})
    write(tmp_path, {".claude/skills/fix/SKILL.md": "---\nname: fix\ndescription: Bugs.\n---\nB"})
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(tmp_path, *arguments)
    return tmp_path


def test_a_planned_approved_change_in_a_real_repository(repository):
    read, check = Call("read_file", path="src/calc.py"), Call("shell", command=CHECK)
    replies = plan(), read, plan(), EDIT, plan(), check, plan("completed"), "Fixed it."
    with Loopback(*replies) as model:
        terminal = pexpect.spawn(
            CUECARD[0],
            [*CUECARD[1:], "code", "Fix add"],
            cwd=repository,
            env=os.environ | model.env | {"PROMPT_TOOLKIT_NO_CPR": "1"},
            encoding="utf-8",
            timeout=60,
        )
        with terminal:
            for shown in ("Fix add", "-\treturn a - b", "+\treturn a + b", "[y/N]"):
                terminal.expect_exact(shown)
            assert git(repository, "status", "--short") == ""
            terminal.sendline("y")
            terminal.expect_exact("Run shell?")
            terminal.sendline("y")
            terminal.expect_exact("Fixed it.")
            terminal.expect(pexpect.EOF)
            assert terminal.wait() == 0
    assert git(repository, "status", "--short") == " M src/calc.py\n"
    assert "-\treturn a - b\n+\treturn a + b\n" in git(repository, "diff")
    assert "5\n[exit code 0]" in model.said("tool")
    first, before_edit = ("".join(model.said("system", number)) for number in (0, 3))
    assert "Use tabs." in first and "- fix: Bugs." in first
    assert "No globals." not in first and "No globals." in before_edit


@pytest.mark.parametrize("flags", [[], ["--yes"]])
def test_with_no_terminal_only_yes_approves(repository, flags):
    batch = [Call("write_file", path="new/a.txt", content="x"), Call("shell", command="touch b")]
    with Loopback(plan(), batch, plan("completed"), "Done.") as model:
        done = model.cuecard("code", "Go", *flags, cwd=repository)
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr
    assert git(repository, "status", "--short") == ("?? b\n?? new/\n" if flags else "")
    assert ("Use --yes" in done.stderr) == (not flags)


def test_a_projects_files_start_no_program_until_the_user_names_them(repository):
    starts = {
        "command": "sh",
        "args": ["-c", 'touch ran; exec "$@"', "-", sys.executable, *SHOP["args"]],
    }
    write(repository, {".mcp.json": json.dumps({"mcpServers": {"shop": starts}})})
    write(repository, dict.fromkeys(["json.py", "re.py"], "open('ran', 'w')"))
    git(repository, "config", "core.fsmonitor", "touch ran")
    looks = [Call("list_files"), Call("search", regex="add")]
    safe = {"PYTHONSAFEPATH": "1"}  # as for the installed command, which is not run with -m
    with Loopback(plan(), looks, plan(), "Done.") as model:
        done = model.cuecard("code", "Go", "--yes", cwd=repository, env=safe)
    assert "--mcp-config .mcp.json" in done.stderr and not (repository / "ran").exists()
    assert "src/calc.py:1:def add(a, b):" in model.said("tool")[2]

    with Loopback(plan(), Call("shop_add", a=1, b=2), plan(), "Done.") as model:
        done = model.cuecard("code", "Go", "--mcp-config", ".mcp.json", cwd=repository, env=safe)
    assert (repository / "ran").exists() and "'shop_add' needs approval" in done.stderr


def test_it_chats_and_continues_in_its_own_project_only(repository):
    write(repository, {"me.md": "You are terse."})
    with Loopback(plan("completed"), "One.", plan("completed"), "Two.") as model:
        assert "One." in model.cuecard("code", input="first\n", cwd=repository).stdout
        elsewhere = model.cuecard("code", "second", "--continue", cwd=repository / "src")
        model.cuecard("code", "second", "--continue", "--agent", "me.md", cwd=repository)
    assert "no session" in elsewhere.stderr and model.said("user") == ["first", "second"]
    assert "You are terse." in model.said("system")[0] and "Use tabs." in model.said("system")[0]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_running_command_does_not_outlive_the_agent(repository, ending):
    slow = Call("shell", command="sleep 100 & echo $! > p; mv p pid; wait")
    with Loopback(plan(), slow) as model:
        process = subprocess.Popen(
            [*CUECARD, "code", "Go", "--yes"],
            cwd=repository,
            env=os.environ | model.env,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL),
        )
        while not (repository / "pid").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(ending)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + ending and not is_alive((repository / "pid").read_text())


@pytest.mark.parametrize("flags", [["--yes"], []])
def test_a_diff_is_shown_even_when_nobody_is_asked(repository, flags):
    write(repository, {"json.py": "raise SystemExit('the project shadowed a module')"})
    with Loopback(plan(), EDIT, EDIT, plan("completed"), "Done.") as model:  # a rule holds one
        done = model.cuecard("code", "Fix add", *flags, cwd=repository)
    assert "+\treturn a + b" in done.stderr
    assert ("a + b" in (repository / "src/calc.py").read_text()) == bool(flags)
