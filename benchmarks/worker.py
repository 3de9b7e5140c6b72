"""Runs one workload on one adapter, in that adapter's environment. See compare.py.

Usage: worker.py PEER WORKLOAD [INTEGER...]. The result is the last line, as JSON.
"""

import asyncio
import importlib
import json
import sys
import time
from contextlib import suppress
from typing import Any

from workload import CHUNKS, REPLY, Chat, keys_of, prompt_for, state_at, tool_log

Result = dict[str, Any]

WARM_UP = 3


async def checked_turn(chat: Chat, key: str, version: int) -> float:
    """CPU milliseconds (all threads) of a turn that is checked to have done its work."""
    deltas: list[str] = []
    start = time.process_time()
    await chat.turn(prompt_for(key), state_at(version), deltas.append)
    elapsed = time.process_time() - start
    if tool_log.count(key) != 1:
        raise RuntimeError(f"{key}: the tool ran {tool_log.count(key)} times")
    tool_log.remove(key)
    if "".join(deltas) != REPLY:
        raise RuntimeError(f"{key}: wrong text {''.join(deltas)[:200]!r}")
    if sum(map(bool, deltas)) != CHUNKS:
        raise RuntimeError(f"{key}: not streamed chunk by chunk ({len(deltas)} deltas)")
    return elapsed * 1000


async def warm_up(peer: Any) -> None:
    chat = peer.Chat("warm")
    for i in range(WARM_UP):
        await checked_turn(chat, f"warm-{i}", i)


async def cold(peer: Any) -> Result:
    """Print one streamed text reply; the parent holds the clock and checks the text."""
    await peer.Chat("cold").turn("Hello.", state_at(0), lambda s: print(s, end="", flush=True))
    print(flush=True)
    return {}


async def conversations(peer: Any, sessions: int, turns: int) -> Result:
    """Sessions one after another. `cpu_ms[s][t]` is a turn with `t` turns of history."""
    await warm_up(peer)
    cpu_ms = []
    for s in range(sessions):
        chat = peer.Chat(f"s{s}")
        keys = keys_of(s, turns)
        cpu_ms.append([await checked_turn(chat, key, t) for t, key in enumerate(keys)])
    return {"cpu_ms": cpu_ms}


def database_ms(pid: int) -> float:
    """CPU milliseconds that the living processes of this PostgreSQL server have used."""
    if not pid:
        return 0
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        family = [pid, *children.read().split()]
    nanoseconds = 0
    for member in family:
        with suppress(OSError), open(f"/proc/{member}/schedstat") as counters:
            nanoseconds += int(counters.read().split()[0])
    return nanoseconds / 1e6


async def stored(peer: Any, database: int, *lengths: int) -> Result:
    """For each length, a session that is filled to just short of it, then takes nine turns."""
    await warm_up(peer)
    result = {}
    for length in lengths:
        chat, keys, samples = peer.Chat(f"s{length}"), keys_of(length, length + 4), []
        await chat.fill(keys[:-9])
        for t in range(length - 5, length + 4):
            server, start = database_ms(database), time.perf_counter()
            cpu = await checked_turn(chat, keys[t], t)
            wall = (time.perf_counter() - start) * 1000
            samples.append({"cpu": cpu + database_ms(database) - server, "wall": wall})
        result[str(length)] = samples[2:]  # the first turns load what was filled in
    return result


async def resume(peer: Any, session: int, turns: int) -> Result:
    """One more turn in a session that another process stored."""
    await checked_turn(peer.Chat(f"s{session}"), keys_of(session, turns + 1)[-1], turns)
    return {}


async def concurrent(peer: Any, sessions: int, turns: int) -> Result:
    async def session(s: int) -> None:
        chat = peer.Chat(f"s{s}")
        for t in range(turns):
            await checked_turn(chat, f"s{s}-t{t:03}", t)

    await warm_up(peer)
    wall, cpu = time.perf_counter(), time.process_time()
    await asyncio.gather(*map(session, range(sessions)))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    total = sessions * turns
    return {"turns_per_s": total / wall, "cpu_ms_per_turn": cpu * 1000 / total, "busy": cpu / wall}


def peak_rss_mib() -> float:
    # Linux only. ru_maxrss will not do: it carries the parent's peak across exec.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


async def main(name: str, workload: str, *numbers: str) -> None:
    peer = importlib.import_module(f"peers.{name}")
    if start := getattr(peer, "start", None):
        await start()
    workloads = {f.__name__: f for f in (cold, conversations, stored, resume, concurrent)}
    try:
        result = await workloads[workload](peer, *map(int, numbers))
    finally:
        if close := getattr(peer, "close", None):
            await close()
    print(json.dumps({**result, "rss_mib": peak_rss_mib()}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
