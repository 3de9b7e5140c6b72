"""Starts llama.cpp once per model, in a child process, and stops it at exit.

In this process it would hold the interpreter's lock while it loads, freezing the event loop and
Ctrl-C, and a processor that it cannot run on would kill the program without a word.
"""

import asyncio
import atexit
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

import msgspec

from cuecard.core.errors import ConfigError, CuecardError, ModelError

ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)  # as exit codes: POSIX, Windows


class Serving(msgspec.Struct, frozen=True, tag=True):
    address: str
    key: str
    context_window: int
    takes_tools: bool
    repo: str  # empty for a file that the user named
    is_tiny: bool  # it needs a short leash

    def __repr__(self) -> str:
        return f"Serving({self.address})"  # without the key


class Failed(msgspec.Struct, frozen=True, tag=True):
    message: str
    is_config: bool


class Engine:
    """A child process. No event loop owns it, so it serves any number of them."""

    def __init__(self, spec: str) -> None:
        self.waiting = 0
        self.stopped = False
        self.ready: Future[Serving | CuecardError] = Future()
        self.ready.set_running_or_notify_cancel()  # so that no one caller can cancel it
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cuecard.models.local.serve", spec],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env={
                "HF_HUB_VERBOSITY": "error",
                **os.environ,
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            },
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self.stopped = True
        self.process.terminate()
        if self.process.stdin:
            self.process.stdin.close()

    def _watch(self) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe:
            line = pipe.readline()
        answer = msgspec.json.decode(line, type=Serving | Failed) if line else None
        if isinstance(answer, Serving):
            self.ready.set_result(answer)
        code = self.process.wait()
        self.stop()
        if not self.ready.done():
            self.ready.set_result(_error(answer, code))


def _error(answer: Serving | Failed | None, code: int) -> CuecardError:
    if isinstance(answer, Failed):
        return (ConfigError if answer.is_config else ModelError)(answer.message)
    if code in ILLEGAL_INSTRUCTION:
        return ConfigError(
            "The local engine cannot run on this processor: on x86 it needs AVX2. "
            "Use a model server instead, such as --model ollama:NAME."
        )
    return ModelError(
        f"The local engine stopped while starting (exit code {code}). The model may be damaged "
        "or too large for this machine's memory: try a smaller one or CUECARD_LOCAL_CONTEXT=4096."
    )


_engines: dict[str, Engine] = {}
_lock = threading.Lock()


async def start(spec: str) -> Serving:
    """The model's engine, started if need be. The last caller to give up on a start stops it."""
    with _lock:
        engine = _engines.get(spec)
        if engine is None or engine.stopped:
            engine = _engines[spec] = Engine(spec)
        engine.waiting += 1
    try:
        outcome = await asyncio.wrap_future(engine.ready)
    finally:
        with _lock:
            engine.waiting -= 1
            if not engine.waiting and not engine.ready.done():
                engine.stop()
    if isinstance(outcome, CuecardError):
        raise outcome
    return outcome


@atexit.register
def stop_all() -> None:
    while _engines:
        _, engine = _engines.popitem()
        engine.stop()
        engine.process.wait()
