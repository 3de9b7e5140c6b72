"""Starts each framework's own HTTP server, and takes streamed turns through its own API.

All three run on uvicorn with its default loop and parser, with no access log and no sign-in
beyond the token that Cuecard always asks for.
"""

import asyncio
import json
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from workload import CHUNKS, REPLY, State, keys_of, prompt_for, require, state_at

Json = dict[str, Any]
TOKEN = os.urandom(16).hex()
UVICORN = ["uvicorn", "--factory", "--log-level=warning", "--timeout-keep-alive=75"]


@dataclass
class Api:
    command: list[str]  # follows `python -m`
    request: Callable[[str, str, State], Json]  # from the session, the text and the state
    delta: Callable[[Json], str | None]  # the piece of the answer in one event


APIS = {
    "stored_cuecard": Api(
        [
            "cuecard",
            "serve",
            f"{Path(__file__).resolve().parent}/peers/cuecard_sdk.py",
            "--store=memory",
        ],
        lambda session, text, state: {
            "url": "/v1/chat/completions",
            "headers": {"X-Session-Id": session, "Authorization": f"Bearer {TOKEN}"},
            "json": {
                "messages": [{"role": "user", "content": text}],
                "state": state,
                "stream": True,
            },
        },
        lambda event: event["choices"][0]["delta"].get("content"),
    ),
    "stored_agno": Api(
        [*UVICORN, "peers.stored_agno:app"],
        lambda session, text, state: {
            "url": "/agents/support/runs",
            "data": {
                "message": text,
                "session_id": session,
                "session_state": json.dumps(state),
                "stream": "true",
            },
        },
        lambda event: event["event"] == "RunContent" and event.get("content"),
    ),
    "stored_adk": Api(
        [*UVICORN, "peers.stored_adk:app"],
        lambda session, text, state: {
            "url": "/run_sse",
            "json": {
                "app_name": "bench",
                "user_id": "user",
                "session_id": session,
                "new_message": {"role": "user", "parts": [{"text": text}]},
                "state_delta": state,
                "streaming": True,
            },
        },
        lambda event: event.get("partial") and event["content"]["parts"][0].get("text"),
    ),
}


@dataclass
class Served:
    api: Api
    http: aiohttp.ClientSession
    pid: int

    async def converse(self, session: int, turns: int) -> None:
        for number, key in enumerate(keys_of(session, turns)):
            request = self.api.request(f"s{session}", prompt_for(key), state_at(number))
            async with self.http.post(**request) as response:
                body = await response.read()
            require(response.ok, f"{key}: {response.status} {body[:200]!r}")
            events = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
            words = list(filter(None, map(self.api.delta, map(msgspec.json.decode, events))))
            whole = len(words) == CHUNKS and "".join(words) == REPLY
            require(whole, f"{key}: wrong text in {len(words)} chunks: {body[-300:]!r}")

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.pid)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@asynccontextmanager
async def served(name: str, python: Path, env: dict[str, str]) -> AsyncIterator[Served]:
    """The server of `name` on the last core, while this process keeps to the others."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    *others, last = cores = sorted(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(last), python, "-m", *APIS[name].command, f"--port={port}"]
    env = env | {"CUECARD_TOKEN": TOKEN}
    log = Path(env["HOME"], "log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=log.parent, env=env, stdout=file, stderr=file) as server,
    ):
        try:
            os.sched_setaffinity(0, others or cores)
            async with asyncio.timeout(60):
                while not listening(port):
                    require(server.poll() is None, log.read_text()[-1500:])
                    await asyncio.sleep(0.1)
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
                yield Served(APIS[name], http, server.pid)
        finally:
            server.kill()
            os.sched_setaffinity(0, cores)


def listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
