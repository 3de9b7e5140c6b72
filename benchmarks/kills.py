"""Kills `cuecard run` at random moments, several at once on one store, and checks the promises.

    python -m benchmarks.kills --kills 500 --processes 4 --seed 1

Most of a process's life is start-up. So a kill is timed from a random step of the turn, which the
process announces, and comes up to 30 ms after it.
"""

import argparse
import asyncio
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from cuecard.core.messages import AssistantMessage, ToolResult, UserMessage
from cuecard.core.prompts import NOT_STORED
from cuecard.sessions import SqliteSessionService
from tests.loopback import CUECARD, Call, Loopback

SUFFIX, PIN = "Suffix-xyzzy.", "pin-plugh"
AGENT = '''
import os, time
from cuecard import Agent

def log(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\\n")

def pay(ticket: str, ctx):
    """Pay one ticket."""
    log(f"began {ticket}")
    os.write(1, b"paying\\n")
    time.sleep(0.01)
    log(f"ended {ticket}")
    ctx.state[ticket] = "paid"
    ctx.state.setdefault("app:paid", []).append(ticket)  # as do other calls and processes
    return f"Paid {ticket}."

def rendering(ctx):
    os.write(1, b"rendering\\n")

agent = Agent(
    "till", "Order: {order}\\nPin: {temp:pin}", tools=[pay], guidance=rendering, skills=["skills"]
)
os.write(1, b"loaded\\n")
'''
# A step begins when the process writes this sign, after those of the steps before it.
STEPS = {
    "starting up": "",
    "opening the store, waiting for the session": "loaded",
    "first model call": "rendering",
    "saving the calls": '"tool_call"',
    "running the tools": "paying",
    "after the tools": '"tool_result"',
    "second model call": "rendering",
    "streaming, saving the answer": '"text"',
    "saved, not yet acknowledged": '"usage"',
    "acknowledged, exiting": '"result"',
}


@dataclass
class Turn:
    name: str
    session: str
    step: str = ""  # the last that it reached
    code: int = 0
    output: str = ""

    @property
    def acknowledged(self) -> bool:
        return '"type":"result"' in self.output


@dataclass
class Outcome:
    turns: list[Turn] = field(default_factory=list)
    results: Counter[str] = field(default_factory=Counter)
    broken: list[str] = field(default_factory=list)

    @property
    def landed(self) -> Counter[str]:
        return Counter([turn.step for turn in self.turns if turn.code < 0])


def reply(body):
    """Two payments side by side, then an answer."""
    asked = [m for m in body["messages"] if m["role"] != "system"]
    name = order_in(body)
    time.sleep(0.01)
    if asked[-1]["role"] == "user":
        return [Call("pay", ticket=f"{name}-a"), Call("pay", ticket=f"{name}-b")]
    return f"Answer {name} " + "a " * 1500  # long enough for kills to land in it


def said(body, *roles):
    return [m["content"] or "" for m in body["messages"] if m["role"] in roles]


def order_in(body):
    return said(body, "user")[-1].split()[-2]


def take(turn: Turn, folder: Path, env: dict[str, str], kill: tuple[str, float] | None) -> Turn:
    command = [*CUECARD, "run", f"Please {turn.name} {{order}}", "--json", "-a", "till.py"]
    command += "--session", turn.session, "--append-system-prompt", SUFFIX
    command += "-s", f"order={turn.name} {{temp:pin}}", "-s", f"temp:pin={PIN}"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as process:
        timer = threading.Timer(kill[1] if kill else 0, process.kill)
        for step, sign in STEPS.items():
            line = ""
            while sign not in line and (line := process.stdout.readline()):
                turn.output += line
            if sign not in line:
                break
            turn.step = step
            if kill and step == kill[0]:
                timer.start()
        turn.output += process.stdout.read()
        turn.code = process.wait()
        timer.cancel()
    return turn


def storm(folder: Path, *, kills: int, processes: int, sessions: int, seed: int) -> Outcome:
    (folder / "till.py").write_text(AGENT)
    (folder / "skills/broken").mkdir(parents=True)
    (folder / "skills/broken/SKILL.md").write_text("It has no front matter.")
    (folder / "ledger").touch()
    outcome, home = Outcome(), folder / "home"

    def work(number: int) -> None:
        chance, share = random.Random(f"{seed} {number}"), len(range(number, kills, processes))
        while share:
            session, step = f"s{chance.randrange(sessions)}", chance.choice(list(STEPS))
            delay = chance.uniform(0, 0.3) if not STEPS[step] else 0.03 * chance.random() ** 3
            turn = Turn(f"{session}-{chance.getrandbits(32):08x}", session)
            outcome.turns.append(take(turn, folder, env, (step, delay)))
            share -= turn.code < 0
            outcome.broken += leaks(home)  # now, while the write-ahead log is still there

    with Loopback(default=reply) as server, ThreadPoolExecutor(processes) as pool:
        env = os.environ | server.env | {"CUECARD_HOME": str(home)}
        list(pool.map(work, range(processes)))
        last = [Turn(f"s{number}-last", f"s{number}") for number in range(sessions)]
        outcome.turns += pool.map(lambda turn: take(turn, folder, env, None), last)
    outcome.broken += [*leaks(home), *check_requests(server.requests)]
    outcome.broken += check_store(folder, outcome, server.requests)
    return outcome


def leaks(home: Path) -> Iterator[str]:
    for file in home.glob("sessions.db*"):
        try:
            content = file.read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            continue
        if SUFFIX.encode() in content or PIN.encode() in content:
            yield f"5: {file.name} holds one-off text"


def check_requests(requests) -> Iterator[str]:
    for body in requests:
        name, system = order_in(body), "\n".join(said(body, "system"))
        history = "\n".join(said(body, "user", "assistant", "tool"))
        orders = [line for line in system.split("\n") if line.startswith("Order: ")]
        if [line.split()[1] for line in orders] != [name] or "Order: " in history:
            yield f"1: {name} was sent {orders}"
        if f"Order: {name} {{temp:pin}}" not in system or "Please" in system or PIN in history:
            yield f"3: {name} had data and instructions mixed"
        if {text.split()[1].split("-")[0] for text in said(body, "user")} != {name.split("-")[0]}:
            yield f"6: {name} saw another session"
        calls = [call["id"] for m in body["messages"] for call in m.get("tool_calls", ())]
        if calls != [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]:
            yield f"7: {name} was sent a call without its one result"


def check_store(folder: Path, outcome: Outcome, requests) -> Iterator[str]:
    file = folder / "home/sessions.db"
    with closing(sqlite3.connect(file)) as db:
        if (verdict := db.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
            yield f"7: SQLite says {verdict}"
    ledger = Counter((folder / "ledger").read_text().splitlines())
    store, tickets, stored, prompts = SqliteSessionService(file), set(), Counter(), set()
    paid = []
    for name in {turn.session for turn in outcome.turns}:
        session = asyncio.run(store.get_session(app_name="till", session_id=name))
        for call in asyncio.run(store.get_calls(app_name="till", session_id=name)):
            prompts.add(frozenset(call.prompt.text.split("\n")) - {""})
        if not any("SKILL.md:1" in turn.output for turn in outcome.turns if turn.session == name):
            yield f"4: session {name} was not told of the broken skill"
        asked = {}
        for message in session.messages:
            if isinstance(message, AssistantMessage):
                asked |= {call.id: json.loads(call.arguments)["ticket"] for call in message.calls}
            if not isinstance(message, ToolResult):
                stored[type(message), *message.text.split()[1:2]] += 1
                continue
            tickets.add(ticket := asked.pop(message.call_id))
            effect = ledger[f"began {ticket}"], ledger[f"ended {ticket}"]
            truthful = {"done": [(1, 1)], "not_started": [(0, 0)]}
            truthful["interrupted"] = [(0, 0), (1, 0), (1, 1)]
            how = "never began" if not effect[0] else "ran to its end" if effect[1] else "was cut"
            outcome.results[f"{message.status}, and {how}"] += 1
            if effect not in truthful.get(message.status, ()):
                yield f"7: {ticket} is {message.status}, but its effects are {effect}"
            paid += [ticket] * (message.status == "done")
            if (ticket in session.state) != (message.status == "done"):
                yield f"7: {ticket} is {message.status}, which its state contradicts"
        yield from [f"7: {ticket} has no result" for ticket in asked.values()]
    shared = asyncio.run(store.get_shared_state(app_name="till")).get("app:paid", [])
    if sorted(shared) != sorted(paid):
        yield f"7: {len(paid)} tickets are done, but the shared list has {len(shared)}"
    asyncio.run(store.close())
    yield from [f"7: '{line}' has no stored call" for line in ledger if line[6:] not in tickets]
    for turn in outcome.turns:
        copies = stored[UserMessage, turn.name], stored[AssistantMessage, turn.name]
        if max(copies) > 1 or (turn.acknowledged and copies != (1, 1)):
            yield f"7: {turn.name} is stored {copies} times"
        if turn.code >= 0 and (turn.code or not turn.acknowledged):
            yield f"7: {turn.name} failed: {turn.output[-300:]}"
    acknowledged = {turn.name for turn in outcome.turns if turn.acknowledged}
    for body in requests:
        sent = "\n".join(said(body, "system")).replace(SUFFIX, NOT_STORED)
        sent = sent.replace(PIN, "[temp:pin, not stored]")
        if order_in(body) in acknowledged and frozenset(sent.split("\n")) - {""} not in prompts:
            yield f"2: no stored prompt is the one that {order_in(body)} was sent"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    for name, default in {"kills": 500, "processes": 4, "sessions": 8, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        outcome = storm(Path(folder), **vars(parser.parse_args()))
    acknowledged = sum(turn.acknowledged for turn in outcome.turns)
    print(
        f"{len(outcome.turns)} runs, {outcome.landed.total()} killed, {acknowledged} acknowledged"
    )
    print("\nKilled while", *[f"{outcome.landed[step]:5}  {step}" for step in STEPS], sep="\n")
    print("\nTool results", *[f"{n:5}  {k}" for k, n in sorted(outcome.results.items())], sep="\n")
    print(f"\n{len(outcome.broken)} broken promises", *outcome.broken[:50], sep="\n")
    sys.exit(bool(outcome.broken))


if __name__ == "__main__":
    main()
