"""Ctrl-C, closed and full streams, and bytes that are not text."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.faults.helpers import continues, failed, start
from tests.loopback import Call, Stall

BAD = os.fsdecode(b"caf\xe9")
# Python runs this before the command. It presses Ctrl-C as one module is being imported.
PRESS = """
    import os, signal, sys
    name = os.environ["PRESS_AT"]
    sys.addaudithook(
        lambda event, args: event == "import" and args[0] == name and signal.raise_signal(2)
    )
"""
WAIT = """
    import time

    def wait():
        print("waiting", flush=True)
        time.sleep(3600)
"""


@pytest.mark.parametrize("module", ["click", "cuecard.cli.options", "yaml", "sqlite3", "aiohttp"])
def test_ctrl_c_during_start_up(server, write, module):
    write("site/sitecustomize.py", PRESS)
    env = {"PYTHONPATH": os.path.abspath("site"), "PRESS_AT": module}
    failed(server.cuecard("run", "Hi", "-a", write("a.md", "Hi."), env=env), code=130)


def test_ctrl_c_in_a_tool_and_while_waiting_for_its_session(server, write):
    write("tools.py", WAIT)
    words = "-a", write("a.yaml", "tools: tools.py:wait"), "--session", "s", "--json"
    server.replies.append(Call("wait"))
    with start(server, "run", "Go", *words) as first:
        assert first.stderr.readline() == "waiting\n"
        with start(server, "run", "Queued", *words) as second:
            holders = Path(os.environ["CUECARD_HOME"], "sessions.db-holders")
            while len(os.listdir(holders)) < 2:
                with pytest.raises(subprocess.TimeoutExpired):
                    second.wait(0.02)
            for process in (second, first):
                process.send_signal(signal.SIGINT)
                out, err = process.communicate(timeout=60)
                assert (process.returncode, err) == (130, "Interrupted.\n")
                assert json.loads(out.splitlines()[-1])["message"] == "Interrupted."
    assert continues(server) == ["Go", "Next"]
    assert "may have had effects" in server.said("tool")[0]


def test_a_pipe_that_closes_during_the_answer(server):
    server.replies.append(Stall("word " * 20_000))  # more than a pipe holds
    with start(server, "run", "Go", "--session", "s") as process:
        os.read(process.stdout.fileno(), 1)
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (1, "")
    assert continues(server) == ["Go", "Next"]
    assert server.said("assistant")[0].endswith("[interrupted]")


@pytest.mark.parametrize(("closed", "printed"), [(0, "Fine.\n"), (1, ""), (2, "Fine.\n")])
def test_a_stream_that_is_closed_from_the_start(server, closed, printed):
    done = server.cuecard("run", "Hi", preexec_fn=partial(os.close, closed))
    assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("words", [["run", "Hi"], ["--help"]])
def test_output_to_a_full_disk(server, words):
    with open("/dev/full", "w") as full, start(server, *words, stdout=full) as process:
        assert process.stderr.read() == "error: The output cannot be written: the disk is full.\n"
    assert process.returncode == 1


@pytest.mark.parametrize("words", [[BAD], ["Hi", "-s", f"temp:a={BAD}"], ["Hi", "--model", BAD]])
def test_an_argument_that_is_not_text(server, words):
    failed(server.cuecard("run", *words), f"Argument {len(words) + 1} is not UTF-8", code=2)


def test_a_variable_that_is_not_text(server):
    done = server.cuecard("run", "Hi", env={"CUECARD_APPEND_SYSTEM_PROMPT": BAD})
    failed(done, "is not UTF-8")


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"caf\xe9\n", "not UTF-8"), (b"x" * 17 * 2**20, "16 MiB")],
    ids=["bad", "big"],
)
def test_standard_input_that_cannot_be_used(cli, server, command, data, cause):
    done = cli(command, input=data)
    assert (done.exit_code, cause in done.stderr, server.requests) == (1, True, [])
