"""Times each feature at its usual size and at ten times that, and prints a Markdown table.

    python benchmarks/scaling.py [NAME...]

Model calls go over HTTP to `model_server.py` in another process, except where a case needs a
scripted reply. A turn is one tool call and a reply of 100 chunks. Figures are medians of CPU time:
of this process for the SDK, of the whole command, or of the server. Linux only.
"""

import asyncio
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp
from chat_apis import cpu_seconds
from compare import children_cpu, postgres_server
from server_load import TOKEN, started
from workload import DYNAMIC, INSTRUCTION, MODEL, REPLY, TOOLS, past_turn, prompt_for, state_at

from cuecard import Agent, Runner, load_agent, tool
from cuecard.models import set_profile
from cuecard.sessions import open_store
from cuecard.testing import ScriptedModel, call

HERE = Path(__file__).resolve().parent
AGENT_FILE = HERE / "peers" / "cuecard_sdk.py"
Rows = AsyncIterator[tuple[str, str]]  # what was measured, and the figure
CUECARD = str(Path(sys.executable).with_name("cuecard"))


@contextmanager
def model_server(chunks: int = 100) -> Iterator[str]:
    command = [sys.executable, HERE / "model_server.py", f"--chunks={chunks}", "--lifetime=1800"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
        finally:
            server.kill()


async def ms(work: Awaitable[object]) -> float:
    start = time.process_time()
    await work
    return (time.process_time() - start) * 1000


def show(costs: list[float]) -> str:
    cost = median(costs)
    return f"{cost:,.1f} ms" if cost < 20 else f"{cost:,.0f} ms"


async def turn_cost(runner: Runner, turns: int = 21) -> str:
    """The last 15 turns of a session whose state changes on each. Early ones are scripted."""
    for n in range(early := max(0, turns - 21)):
        model = ScriptedModel([call("find_order", key=f"k{n}", limit=3), REPLY])
        await runner.run(prompt_for(f"k{n}"), session_id="s", state=state_at(n), model=model)
    costs = [
        await ms(runner.run(prompt_for(f"k{n}"), session_id="s", state=state_at(n)))
        for n in range(early, turns)
    ]
    return show(costs[-15:])


def command(*arguments: object, runs: int = 3) -> str:
    costs = []
    for _ in range(runs):
        start = children_cpu()
        words = [CUECARD, *map(str, arguments)]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL)
        costs.append((children_cpu() - start) * 1000)
    return show(costs)


async def request_costs(store: object, requests: dict[str, tuple[str, str, object]]) -> Rows:
    """The CPU of `cuecard serve` for each method, path and body, when repeated for a while."""
    serve = "-m", "cuecard", "serve", AGENT_FILE, "--port", 0, "--store", store
    with started(*serve, CUECARD_TOKEN=TOKEN) as (pid, url):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as http:

            async def send(method: str, path: str, body: object) -> None:
                async with http.request(method, path, json=body) as response:
                    await response.read()

            for label, request in requests.items():
                await send(*request)  # the first imports and loads
                start, count = cpu_seconds(pid), 0
                while (used := cpu_seconds(pid) - start) < 0.2:  # that clock ticks each 10 ms
                    await send(*request)
                    count += 1
                yield label, show([used * 1000 / count])


async def stored(name: str, location: str, turns: int, size: Callable[[], int]) -> Rows:
    store = open_store(location)
    await store.create_session(app_name="support", session_id="s")
    await store.close()
    empty = size()
    store = open_store(location)
    runner = Runner(Agent("support", INSTRUCTION, tools=TOOLS), session_service=store)
    yield f"{name}, 200 turns: a turn", await turn_cost(runner, turns)
    await store.close()
    yield "… disk for each turn", f"{(size() - empty) / turns / 1000:.1f} kB"
    store = open_store(location)
    resume = store.get_session(app_name="support", session_id="s")
    yield "… connecting and loading it", show([await ms(resume)])
    await store.close()


async def memory(scale: int, folder: Path) -> Rows:
    runner = Runner(Agent("support", INSTRUCTION, tools=TOOLS))
    yield "In memory, 200 turns: a turn", await turn_cost(runner, 200 * scale)


async def sqlite(scale: int, folder: Path) -> Rows:
    path = folder / "sessions.db"
    async for row in stored("SQLite", str(path), 200 * scale, lambda: path.stat().st_size):
        yield row
    for words in (
        ["run", "Hello", "--session", "s", "-a", AGENT_FILE],
        ["explain", "--session", "s"],
        ["sessions show", "s"],
        ["sessions export", "s", "-a", AGENT_FILE],
    ):
        cost = command(*words[0].split(), *words[1:], "--store", path, runs=1)
        yield f"… `cuecard {words[0]}{' --session' * ('--session' in words)}`", cost
    requests = {
        "… `GET /sessions/ID`": ("GET", "sessions/s", None),
        "… `GET /sessions/ID/calls`": ("GET", "sessions/s/calls", None),
    }
    async for row in request_costs(path, requests):
        yield row


async def postgres(scale: int, folder: Path) -> Rows:
    import psycopg

    def size() -> int:
        with psycopg.connect(url) as connection:
            [(used,)] = connection.execute("SELECT pg_database_size(current_database())")
            return used

    with postgres_server() as (url, _):
        async for row in stored("PostgreSQL", url, 200 * scale, size):
            yield row


async def stateless(scale: int, folder: Path) -> Rows:
    past = [message for n in range(200 * scale) for message in past_turn(f"k{n}")]
    body = {"messages": [*past, past_turn("last")[0]], "state": state_at(0)}
    label = "A request to the server that carries 200 turns"
    async for row in request_costs("memory", {label: ("POST", "v1/chat/completions", body)}):
        yield row


async def sessions(scale: int, folder: Path) -> Rows:
    path, count = folder / "sessions.db", 500 * scale
    agent = Agent("support", "Help.", model=ScriptedModel(["Hello."] * count))
    runner = Runner(agent, session_service=open_store(str(path)))
    await asyncio.gather(*(runner.run(f"Hi {n}", session_id=f"s{n}") for n in range(count)))
    await runner.session_service.close()
    state = "-s", "user_name=A", "-s", "ticket=1"
    resume = "run", "Hello", "--continue", "-a", AGENT_FILE, *state, "--store", path
    yield "500 sessions: `cuecard run --continue`", command(*resume)
    for name in ("list", "summary"):
        yield f"… `cuecard sessions {name}`", command("sessions", name, "--store", path)


async def state(scale: int, folder: Path) -> Rows:
    cart = [
        {"sku": f"A-{n}", "name": "A lamp with a green shade", "n": n} for n in range(1000 * scale)
    ]
    for label, values in (
        ("State with a list of 1,000 records", {"cart": cart}),
        ("State with 1,000 keys", {item["sku"]: item for item in cart}),
    ):
        store = open_store(str(folder / f"{len(values)}.db"))
        await store.create_session(app_name="shop", session_id="s", state=values)
        runner = Runner(Agent("shop", INSTRUCTION, tools=TOOLS), session_service=store)
        yield f"{label}, on SQLite: a turn", await turn_cost(runner)


async def attachments(scale: int, folder: Path) -> Rows:
    (file := folder / "scan.pdf").write_bytes(b"%PDF-1.7\n" + os.urandom(500_000 * scale))
    store = open_store(str(folder / "sessions.db"))
    runner = Runner(Agent("shop", INSTRUCTION, tools=TOOLS), session_service=store)
    await runner.run("Read this.", session_id="s", state=state_at(0), files=[file])
    yield "PDF of 500 kB in the history, on SQLite: a turn", await turn_cost(runner, 5)


async def scripted(agent: Agent, steps: list[object]) -> str:
    """A streamed turn, on a model in this process."""

    async def turn() -> None:
        async for _ in runner.stream("Go.", model=ScriptedModel(steps)):
            pass

    runner = Runner(agent, max_steps=len(steps))
    return show([await ms(turn()) for _ in range(3)])


async def calls(scale: int, folder: Path) -> Rows:
    many = [call("find_order", key=f"k{n}", limit=3) for n in range(50 * scale)]
    agent = Agent("shop", "Help.", tools=TOOLS)
    yield "Scripted turn with 50 tool calls in one reply", await scripted(agent, [many, "Done."])
    yield "… one after another", await scripted(agent, [*many, "Done."])


@dataclass
class Item:
    name: str
    price: float


@dataclass
class Order:
    items: list[Item]


async def answers(scale: int, folder: Path) -> Rows:
    items = [{"name": f"A lamp with shade {n}", "price": n + 0.5} for n in range(200 * scale)]
    answer = json.dumps({"items": items})
    agent = Agent("shop", "Help.", output_type=Order)
    yield "Scripted typed answer of 200 records, streamed", await scripted(agent, [answer])


async def topics(scale: int, folder: Path) -> Rows:
    start = time.process_time()
    team = [Agent(f"t{n}", INSTRUCTION, description=f"Topic {n}.") for n in range(20 * scale)]
    runner = Runner(Agent("shop", INSTRUCTION, tools=TOOLS, sub_agents=team))
    yield "20 sub-agents: making the runner", show([(time.process_time() - start) * 1000])
    yield "… a turn", await turn_cost(runner)


async def tools(scale: int, folder: Path) -> Rows:
    start = time.process_time()
    many = [tool(TOOLS[1], name=f"find_{n}") for n in range(50 * scale - 1)]
    runner = Runner(Agent("shop", INSTRUCTION, tools=[TOOLS[0], *many]))
    yield "50 tools: making the runner", f"{(time.process_time() - start) * 1000:.0f} ms"
    yield "… a turn", await turn_cost(runner)


async def prompts(scale: int, folder: Path) -> Rows:
    part = "".join(f"- Point {n} holds in every case, whatever else is said.\n" for n in range(18))
    parts = [f"## Part {n}\n{part}" for n in range(100 * scale)]
    text = "\n".join(parts)
    for label, agent in (
        (
            "100 kB prompt with changing guidance",
            Agent("shop", text, guidance=DYNAMIC, tools=TOOLS),
        ),
        ("… with the change in the instruction", Agent("shop", text + DYNAMIC, tools=TOOLS)),
    ):
        yield f"{label}: a turn", await turn_cost(Runner(agent))
        store = open_store(str(folder / f"{label}.db"))
        yield "… on SQLite", await turn_cost(Runner(agent, session_service=store))
    (old := folder / "old.md").write_text(text)
    (new := folder / "new.md").write_text(text.replace("Point 7 holds", "Point 7 fails"))
    yield "… `cuecard explain`", command("explain", old)
    yield "… `cuecard diff`, with one line in 20 changed", command("diff", old, new)


async def scripts(scale: int, folder: Path) -> Rows:
    lines = ['system:\n  instructions: "Help."\nvariables:\n  seen: mutable number = 0']
    count = 250 * scale
    for n in range(count):
        lines.append(
            f"{'topic' if n else 'start_agent'} t{n}:\n"
            f'  description: "Topic {n}"\n'
            "  reasoning:\n    instructions: ->\n"
            "      set @variables.seen = @variables.seen + 1\n"
            "      if @variables.seen > 2:\n"
            "        | You have spoken {!@variables.seen} times.\n"
            "      | Answer briefly.\n"
            f"    actions:\n      go: @utils.transition to @topic.t{(n + 1) % count}"
        )
    (file := folder / "large.agent").write_text("\n".join(lines) + "\n", encoding="utf-8")
    yield "Script of 2,500 lines: `cuecard check`", command("check", file)
    yield "… `cuecard explain`", command("explain", file)
    yield "… a turn", await turn_cost(Runner(load_agent(file)))


async def context(scale: int, folder: Path) -> Rows:
    (folder / "rules").mkdir()
    for n in range(200 * scale):
        scope = f"globs: src/part{n}/**" if n % 2 else "alwaysApply: true"
        (folder / "rules" / f"r{n}.mdc").write_text(f"---\n{scope}\n---\n" + f"Rule {n}.\n" * 5)
        (skill := folder / "skills" / f"s{n}").mkdir(parents=True)
        head = f"---\nname: s{n}\ndescription: Use this for task {n} and its like.\n---\n"
        (skill / "SKILL.md").write_text(head + "A step.\n" * 50)
    runner = Runner(
        Agent("shop", tools=TOOLS, rules=[folder / "rules"], skills=[folder / "skills"])
    )
    first, *later = [await ms(runner.explain()) for _ in range(10)]
    yield "200 rules and 200 skills: the first prompt", show([first])
    yield "… a later one", show(later)
    yield "… a turn", await turn_cost(runner)


async def scenarios(scale: int, folder: Path) -> Rows:
    (folder / "agent.yaml").write_text("instruction: The ticket is {ticket}.\n")
    turns = [
        {
            "user": "Hi",
            "state": {"ticket": n},
            "model": "Ok",
            "expect": {"prompt": {"contains": f"is {n}"}},
        }
        for n in range(10)
    ]
    indented = "".join(f"      - {json.dumps(turn)}\n" for turn in turns)
    cases = "".join(f"  - name: case {n}\n    turns:\n{indented}" for n in range(100 * scale))
    (folder / "a.scenario.yaml").write_text(f"agent: agent.yaml\nscenarios:\n{cases}")
    yield "1,000 scripted turns: `cuecard test`", command("test", folder)


async def chat(scale: int, folder: Path) -> Rows:
    import pexpect

    with model_server(chunks=10_000 * scale) as url:
        start = children_cpu()
        env = os.environ | {"OPENAI_BASE_URL": url, "TERM": "xterm"}
        terminal = pexpect.spawn(CUECARD, ["chat"], env=env, timeout=120, searchwindowsize=4000)
        terminal.expect("leaves")
        terminal.sendline("Hello")
        terminal.expect(r"\d out")
        terminal.close(force=True)
        cost = show([(children_cpu() - start) * 1000])
    yield "Answer of 10,000 chunks: `cuecard chat` on a terminal", cost


async def starts(scale: int, folder: Path) -> Rows:
    examples = HERE.parent / "examples"
    for arguments in (
        ["--help"],
        ["check", examples / "orders.agent"],
        ["explain", examples / "team.yaml"],
        ["run", "Hello"],
    ):
        yield f"`cuecard {arguments[0]}`", command(*arguments) if scale == 1 else ""


CASES = [starts, memory, sqlite, postgres, stateless, sessions, state, attachments, tools, calls]
CASES += [answers, topics, prompts, scripts, context, scenarios, chat]


async def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would time the compiler
    logging.getLogger("cuecard").setLevel(logging.ERROR)  # advice on the cache
    print("| Work | This size | Ten times that |\n|---|---:|---:|")
    with model_server() as url, tempfile.TemporaryDirectory() as home:
        os.environ.update(
            OPENAI_BASE_URL=url,
            OPENAI_API_KEY="unused",
            CUECARD_MODEL=f"openai-chat:{MODEL}",
            CUECARD_HOME=home,
            PYTHONPATH=os.pathsep.join([str(HERE), str(HERE.parent / "src")]),
        )
        set_profile("*", context_window=10**9)  # the stub cannot summarise
        for case in [case for case in CASES if case.__name__ in sys.argv[1:]] or CASES:
            columns = []
            for scale in (1, 10):
                with tempfile.TemporaryDirectory() as folder:
                    columns.append([row async for row in case(scale, Path(folder))])
            for (label, usual), (_, large) in zip(*columns, strict=True):
                print(f"| {label} | {usual} | {large} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
