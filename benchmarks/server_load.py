"""Loads one `cuecard serve` process with many streaming sessions at once. Linux only.

A turn is that of `compare.py`: a 2,000-token prompt, ten tools, one tool call, and two model calls,
the second streaming 100 chunks. Here each call takes 200 ms, and the turn comes through
`/v1/chat/completions` and is stored. Every answer and every stored history is checked.

    python benchmarks/server_load.py
    python benchmarks/server_load.py --shared
    python benchmarks/server_load.py --store postgresql://USER:PASSWORD@HOST/DATABASE
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import quantiles

import aiohttp
import msgspec
from chat_apis import cpu_seconds
from model_server import reply_text
from workload import CHUNKS, prompt_for, state_at

HERE = Path(__file__).resolve().parent
TOKEN = os.urandom(16).hex()


@contextmanager
def started(*arguments: object, **environment: str) -> Iterator[tuple[int, str]]:
    """A Python program's process id, and the first line that it prints."""
    command = [sys.executable, *map(str, arguments)]
    options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            if not (line := process.stdout.readline().strip()):
                raise SystemExit(f"{' '.join(command[1:4])} did not start.")
            yield process.pid, line
        finally:
            process.terminate()


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


async def take_turn(http: aiohttp.ClientSession, session: str, number: int) -> None:
    body = {
        "messages": [{"role": "user", "content": prompt_for(f"{session}-{number}")}],
        "state": state_at(number),
        "stream": True,
    }
    async with http.post(
        "v1/chat/completions", json=body, headers={"X-Session-Id": session}
    ) as got:
        *chunks, end, _ = (await got.read()).split(b"\n\n")
    if end != b"data: [DONE]":
        raise RuntimeError(f"{session}: the stream ended with {end[:200]!r}")
    choices = [msgspec.json.decode(c[6:])["choices"][0] for c in chunks if c.startswith(b"data:")]
    words = [word for choice in choices if (word := choice["delta"].get("content"))]
    if len(words) != CHUNKS or "".join(words) != reply_text(CHUNKS):
        raise RuntimeError(f"{session}: wrong text in {len(words)} chunks")


async def load(url: str, pid: int, sessions: int, turns: int, shared: bool) -> dict[str, float]:
    run, seconds = os.urandom(4).hex(), []

    async def converse(session: str) -> None:
        for number in range(turns):
            start = time.perf_counter()
            await take_turn(http, session, number)
            seconds.append(time.perf_counter() - start)

    async with aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {TOKEN}"},
        connector=aiohttp.TCPConnector(limit=0),
        raise_for_status=True,
    ) as http:
        await take_turn(http, f"{run}-warm", 0)
        names = [f"{run}-{number}" for number in range(sessions)]
        wall, cpu = time.perf_counter(), cpu_seconds(pid)
        ended = await asyncio.gather(*map(converse, names), return_exceptions=True)
        wall, cpu = time.perf_counter() - wall, cpu_seconds(pid) - cpu
        errors = [repr(error) for error in ended if error]
        for name in names if not errors else ():
            async with http.get(f"sessions/{name}") as got:
                session = await got.json()
            stored, count = session["messages"], session["state"].get(f"app:{run}")
            if shared and count != sessions * turns + 1:
                errors.append(f"{name}: the shared counter is at {count}")
            results = [m for m in stored if m["text"].startswith("find_order: 3 records")]
            if (len(stored), len(results)) != (4 * turns, turns):
                errors.append(f"{name}: {len(stored)} messages are stored")
    if errors:
        raise SystemExit(f"{len(errors)} sessions failed. The first: {errors[0]}")
    percentiles = quantiles(seconds, n=100)
    return {
        "sessions": sessions,
        "turns": len(seconds),
        "turns_per_s": round(len(seconds) / wall, 1),
        "cpu_ms_per_turn": round(1000 * cpu / len(seconds), 2),
        "peak_mib": round(peak_mib(pid)),
        "median_s": round(percentiles[49], 2),
        "p99_s": round(percentiles[98], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=5, help="in each session")
    parser.add_argument("--store", help="default: a new SQLite file")
    parser.add_argument("--chunk-delay", type=float, default=0.0, help="seconds between chunks")
    parser.add_argument("--shared", action="store_true", help="each turn adds 1 to one app: key")
    options = parser.parse_args()
    agent = HERE / ("counting_agent.py" if options.shared else "peers/cuecard_sdk.py")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    pace = "--latency", 0.2, "--chunk-delay", options.chunk_delay
    with (
        tempfile.TemporaryDirectory() as home,
        started(HERE / "model_server.py", "--chunks", CHUNKS, *pace) as (_, port),
        started(
            *("-m", "cuecard", "serve", agent, "--port", 0),
            CUECARD_HOME=home,
            CUECARD_STORE=options.store or "",
            CUECARD_TOKEN=TOKEN,
            OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1",
            OPENAI_API_KEY="unused",
            PYTHONPATH=os.pathsep.join([str(HERE), str(HERE.parent / "src")]),
        ) as (pid, url),
    ):
        print(
            json.dumps(asyncio.run(load(url, pid, options.sessions, options.turns, options.shared)))
        )


if __name__ == "__main__":
    main()
