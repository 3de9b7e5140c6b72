import io
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pexpect
import pytest

from tests.loopback import CUECARD, Call, Fail, Stall

EXAMPLES = Path(__file__).parents[2] / "examples"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


@contextmanager
def terminal(server, *words):
    env = os.environ | server.env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    program, *arguments = map(str, [*CUECARD, *words])
    with pexpect.spawn(program, arguments, env=env, encoding="utf-8", timeout=60) as child:
        child.logfile_read = io.StringIO()
        yield child
        child.expect(pexpect.EOF)
    assert "Traceback" not in child.logfile_read.getvalue()


def say(child, text):
    child.expect("›")
    child.send(text + "\r")
    child.expect_exact("\x1b[?2004l")  # the editor has let go of the terminal


def test_piped_lines_and_commands(cli, server, write):
    write("tools.py", "def rename(name: str, ctx):\n    ctx.state['name'] = name")
    agent = write("a.md", "---\ntools: tools.py:rename\nwelcome: Hello!\n---\nFor {name} {temp:x}.")
    server.replies += Call("rename", name="Bob"), "One.", "Two.", "Three."
    lines = "a\n\nb\n/state name=Cy\n/prompt\n/stat\n/etc/hosts?\n/exit\nunsent\n"
    done = cli("chat", "-a", agent, "-s", "name=Ada", "-s", "temp:x=1", input=lines)
    assert (done.exit_code, done.stdout) == (0, "Hello!\nOne.\nTwo.\nThree.\n")
    prompts = ["\n".join(server.said("system", n)) for n in range(4)]
    assert all(
        f"For {n} 1." in p for n, p in zip(["Ada", "Bob", "Bob", "Cy"], prompts, strict=True)
    )
    assert server.said("user") == ["a", "b", "/etc/hosts?"]
    for text in ("For Cy 1.", "mean '/state'", "200 in (40% cached) · 20 out"):
        assert text in done.stderr


def test_a_script_shows_who_answers_and_its_error_message(cli, server):
    server.replies += (
        Call("technical"),
        "Reboot.",
        Fail(400, "Real cause"),
        Call("creative"),
        "Once.",
    )
    done = cli("chat", "-a", EXAMPLES / "personas.agent", input="a\nb\nc\n/prompt technical")
    assert done.exit_code == 1
    assert done.stdout.splitlines()[1:] == [
        "Reboot.", "Sorry, that went wrong on my side. Please try again.", "Once.",
    ]  # fmt: skip
    assert all(text in done.stderr for text in ("[technical]", "[creative]", "Real cause"))
    assert "You are a support engineer." in done.stderr
    assert "→" not in done.stderr
    assert "[router]" not in done.stderr


def test_a_file_is_attached_once(cli, server, write):
    server.replies.append(Fail())
    agent, notes = write("a.yaml", "error_message: Oops."), write("notes.txt", "The code is 4711.")
    cli("chat", "-a", agent, "--file", notes, input="lost\na\nb\n")
    assert ["4711" in str(message) for message in server.said("user")] == [True, False]


def test_attach_model_retry_and_clear(cli, server, write):
    write("my notes.txt", "The code is 4711.")
    server.replies += Fail(), "One.", "Uno.", "Two.", "Three."
    lines = [
        *("/retry", "/attach none.txt", "/attach 'my notes.txt'", "a", "/model nowhere:x"),
        *(
            "/model openai-chat:other",
            "/retry",
            "/retry",
            "/state n=2",
            "b",
            "/clear",
            "/model",
            "c",
        ),
    ]
    done = cli("chat", "-a", write("a.md", "Is {n}."), "-s", "n=1", input="\n".join(lines))
    assert done.stdout == "One.\nUno.\nTwo.\nThree.\n"
    assert [request["model"] for request in server.requests] == ["loopback", *["other"] * 4]
    assert server.requests[2]["messages"] == server.requests[1]["messages"]
    assert server.said("assistant", 3) == ["Uno."]
    assert server.said("user", 0) == server.said("user", 1) and "4711" in server.said("user", 1)[0]
    assert server.said("user") == ["c"] and server.said("system")[0].endswith("Is 1.")
    for text in ("no message to send", "none.txt: cannot be read", "nowhere"):
        assert text in done.stderr
    assert done.stderr.count("openai-chat:other\n") == 2


@posix
def test_a_reason_reaches_the_model_and_always_lasts_until_clear(server, write):
    write("tools.py", "def pay(n: int):\n    return f'paid {n}'")
    agent = write("a.yaml", "tools: [{function: tools.py:pay, confirm: true}]")
    server.replies += *[Call("pay", n=n) for n in (1, 2, 3)], "Paid.", Call("pay", n=4), "No."
    with terminal(server, "chat", "-a", agent) as child:
        say(child, "Go")
        for answer in ("no, pay 2", "a"):
            child.expect_exact("[y/N]")
            child.send(answer + "\r")
            child.expect_exact("\x1b[?2004l")
        child.expect("Paid")
        say(child, "/clear")
        say(child, "Again")
        child.expect_exact("[y/N]")
        child.send("\r")
        child.expect("cached")
        say(child, "/exit")
    refused, *paid = server.said("tool", 3)
    assert "no, pay 2" in refused and paid == ["paid 2", "paid 3"]
    assert "paid" not in server.said("tool")[0]


THINKER = """
from cuecard import Agent
from cuecard.core.events import CitationEvent, ReasoningEvent
from cuecard.core.messages import ToolCall
from cuecard.models import Model, Reply
import asyncio

class Thinker(Model):
    async def stream(self, request):
        if len(request.messages) == 1:
            for piece in ("Let me ", "look.\\nThen ", "answer."):
                yield ReasoningEvent("", piece)
            yield Reply(calls=(ToolCall("1", "look", "{}"),))
        else:
            yield "Found."
            for _ in "12":
                yield CitationEvent("", "https://example.com/a", "A page")
            yield Reply()

async def look(ctx):
    ctx.progress("half way")
    await asyncio.sleep(ctx.deps.pause)

agent = Agent("a", model=Thinker(), tools=[look])
"""


def test_reasoning_progress_and_citations_stay_out_of_the_answer(cli, write):
    done = cli("run", "Go", "-a", write("a.py", THINKER) + ":agent", "--deps", '{"pause": 0}')
    assert done.stdout == "Found.\n"
    for text in ("┊ Let me look.\n┊ Then answer.\n", "… half way", "A page https://example.com/a"):
        assert done.stderr.count(text) == 1


@posix
def test_a_terminal_shows_progress_while_the_tool_runs(server, write):
    agent = write("a.py", THINKER) + ":agent"
    with terminal(server, "run", "Go", "-a", agent, "--deps", '{"pause": 3600}') as child:
        child.expect("Then answer.*half way")
        child.sendintr()


@posix
def test_ctrl_c_cancels_the_turn_and_not_the_chat(server):
    server.replies += Stall("Half"), "**Whole** \x1b]0;title\x07 [red]x[/red]"
    with terminal(server, "chat") as child:
        say(child, "first")
        child.expect("Half")
        child.sendintr()
        child.expect("Cancelled")
        say(child, "second")
        child.expect_exact("\x1b[1mWhole\x1b[0m ␛]0;title␇ [red]x[/red]")
        say(child, "/exit")
    assert child.exitstatus == 0
    assert server.said("assistant") == ["Half [interrupted]"]


@posix
def test_a_chat_survives_a_burst_of_ctrl_c_and_a_tool_that_blocks(server, write):
    write("tools.py", "import time\nasync def block():\n    print('stuck')\n    time.sleep(3600)")
    server.replies += Stall("Half"), Call("block")
    with terminal(server, "chat", "-a", write("a.yaml", "tools: tools.py:block")) as child:
        say(child, "first")
        child.expect("Half")
        for _ in range(200):
            child.kill(signal.SIGINT)
            time.sleep(0.001)
        say(child, "second")
        child.expect("stuck")
        while child.expect(["Cancelled", pexpect.TIMEOUT], timeout=0.3):
            child.kill(signal.SIGINT)
        say(child, "third")
        child.expect("Fine")
        say(child, "/exit")
    assert (child.exitstatus, server.said("user")) == (0, ["first", "second", "third"])
    assert "may have had effects" in server.said("tool")[0]


@posix
def test_what_was_typed_is_recalled_from_the_sessions_and_goes_with_them(cli, server, write):
    def on_disk():
        files = Path(os.environ["CUECARD_HOME"]).rglob("*")
        return b"".join([file.read_bytes() for file in files if file.is_file()])

    flags = "-a", write("a.md", "Pin {temp:pin?}."), "--append-system-prompt", "Xyzzy."
    with terminal(server, "chat", *flags) as child:
        for line in ("/state temp:pin=Plugh", "/stat temp:pin=Plugh", "my secret", "/exit"):
            say(child, line)
    assert "Pin Plugh." in server.said("system")[0]
    assert [word in on_disk() for word in (b"my secret", b"Plugh", b"Xyzzy")] == [
        True,
        False,
        False,
    ]

    cli("run", "another's", "-a", "a.md", "--user", "bob")
    with terminal(server, "chat", *flags) as child:
        child.expect("›")
        child.send("\x1b[A")
        child.expect("my secret")
        child.send("\r")
        child.expect("cached")
        say(child, "/exit")
    assert server.said("user") == ["my secret"]
    cli("sessions", "delete", "--app", "a")
    assert b"my secret" not in on_disk()


@posix
@pytest.mark.parametrize(
    ("keys", "runs", "code"), [("y\r", True, 0), ("\r", False, 0), ("\x03", False, 130)]
)
def test_approval_is_asked_with_the_preview(server, write, keys, runs, code):
    write(
        "tools.py", "def make():\n    open('made', 'w').close()\ndef show(_):\n    return 'a\\rb'"
    )
    entry = "{function: tools.py:make, confirm: true, preview: tools.py:show}"
    server.replies.append(Call("make"))
    with terminal(server, "run", "Go", "-a", write("a.yaml", f"tools: [{entry}]")) as child:
        child.send("y\r")  # typed ahead, so not an answer
        child.expect("a␍b")
        child.expect_exact("[y/N]")
        child.send(keys)
    assert (Path("made").exists(), child.exitstatus) == (runs, code)


@posix
def test_the_plan_is_a_live_checklist(server):
    todo = [{"id": 1, "title": "Think hard", "status": "in-progress"}]
    server.replies += Call("manage_todo_list", operation="write", todoList=todo), Stall()
    with terminal(server, "run", "Go", "--planning") as child:
        child.expect("◐.*Think hard")
        child.sendintr()
    assert "manage_todo_list" not in child.logfile_read.getvalue()


@posix
def test_a_plan_taller_than_the_terminal_is_printed_whole_only_once(server):
    statuses = ["completed"] * 30 + ["in-progress"] + ["not-started"] * 9
    todo = [
        {"id": n, "title": f"Step {n}.", "status": status, "evidence": "Seen"}
        for n, status in enumerate(statuses, 1)
    ]
    server.replies += Call("manage_todo_list", operation="write", todoList=todo), Stall()
    with terminal(server, "run", "Go", "--planning") as child:
        child.expect("◐.*Step 31.*Working")
        child.sendintr()
    assert child.logfile_read.getvalue().count("Step 1.") == 1
