import os
import subprocess

from tests.loopback import CUECARD


def start(server, *words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [*CUECARD, *words], env=os.environ | server.env, text=True, **pipes | options
    )


def failed(done, *causes, code=1):
    """It failed on purpose, and said why."""
    said = done.stdout + done.stderr
    assert done.returncode == code, said
    assert all(cause in said for cause in causes), said
    assert not any(sign in said for sign in ("Traceback", "--debug", "\x1b")), said


def continues(server, *words):
    """Session `s` takes another turn. Gives what the user has said in it."""
    server.replies.clear()
    done = server.cuecard("run", "Next", "--session", "s", *words)
    assert (done.returncode, done.stdout) == (0, "Fine.\n"), done.stderr
    return server.said("user")
