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
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median

import aiohttp
from chat_apis import cpu_seconds
from compare import children_cpu, postgres_server
from evals_cpu import SCENARIO, write_project
from server_load import TOKEN, started
from workload import DYNAMIC, INSTRUCTION, MODEL, REPLY, TOOLS, past_turn, prompt_for, state_at

from cuecard import Agent, PromptEngine, Runner, load_agent, tool
from cuecard.models import set_profile
from cuecard.sessions import open_store
from cuecard.sessions.tables import key_of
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


def command(*arguments: object, runs: int = 3, folder: Path | None = None, exit: int = 0) -> str:
    costs = []
    for _ in range(runs):
        start = children_cpu()
        words = [CUECARD, *map(str, arguments)]
        done = subprocess.run(words, input=b"", capture_output=True, cwd=folder, check=False)
        assert done.returncode == exit, done.stderr.decode()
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
    path, count = folder / "sessions.db", 200
    agent = Agent("support", "Help.", model=ScriptedModel(["Hello."] * count))
    runner = Runner(agent, session_service=open_store(str(path)))
    await asyncio.gather(*(runner.run(f"Hi {n}", session_id=f"s{n}") for n in range(count)))
    await runner.session_service.close()
    add_copies(path, 11_000 * scale // count - 1)
    state = "-s", "user_name=A", "-s", "ticket=1"
    resume = "run", "Hello", "--continue", "-a", AGENT_FILE, *state, "--store", path
    yield "11,000 sessions: `cuecard run --continue`", command(*resume)
    for words in ("list -n 20", "list", "list --text nowhere", "summary"):
        cost = command("sessions", *words.split(), "--store", path, runs=1)
        yield f"… `cuecard sessions {words}`", cost


def add_copies(path: Path, count: int) -> None:
    """Older copies of every stored session. To take their turns would take minutes."""
    changed = {
        "key": "key_of(app_name, session_id || '-' || n)",
        "id": "id + n * 1000003",
        "session": "session + n * 1000003",
        "session_id": "session_id || '-' || n",
        "updated_at": "updated_at - n * 60",
    }
    copies = f"WITH copies(n) AS (SELECT 1 UNION SELECT n + 1 FROM copies WHERE n < {count})"
    with closing(sqlite3.connect(path)) as database, database:
        database.create_function("key_of", 2, lambda app, name: key_of((app, None, name)))
        for kind in ("sessions", "messages", "calls", "facts", "uses"):
            names = [row[1] for row in database.execute(f"PRAGMA table_info(cuecard_{kind})")]
            values = ", ".join(changed.get(name, name) for name in names)
            database.execute(
                f"{copies} INSERT INTO cuecard_{kind} SELECT {values} FROM cuecard_{kind}, copies"
            )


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


async def datasets(scale: int, folder: Path) -> Rows:
    write_project(folder, 200 * scale)
    turn = {"user": "{question}", "model": "{word}", "expect": {"reply": {"equals": "{word}"}}}
    scenario = {"agent": "../old.txt", "dataset": "../rows.csv", "turns": [turn]}
    (own := folder / "scripted").mkdir()
    (own / "a.scenario.yaml").write_text(json.dumps(scenario))
    yield "Dataset of 200 rows: `cuecard test`, scripted", command("test", own, runs=1)
    words = "compare old.txt new.txt --all --on rows.scenario.yaml --html report.html"
    yield "… `cuecard compare --all --html`", command(*words.split(), runs=1, folder=folder)


async def trim(scale: int, folder: Path) -> Rows:
    rules = [f"- Rule {n}: answer questions of kind {n} kindly." for n in range(100 * scale)]
    (folder / "prompt.md").write_text("\n".join(rules))
    (folder / "rows.csv").write_text("question,word\n" + "".join(f"{n}?,w003\n" for n in range(30)))
    (folder / "rows.scenario.yaml").write_text(SCENARIO)
    cost = command("trim", "prompt.md", "-o", "short.md", runs=1, folder=folder)
    yield "100 parts and 30 cases: `cuecard trim`", cost


async def mcp(scale: int, folder: Path) -> Rows:
    server = {"command": sys.executable, "args": [str(HERE / "many_tools.py"), str(50 * scale)]}
    runner = Runner(Agent("shop", INSTRUCTION, tools=TOOLS, mcp_servers={"tables": server}))
    import_module("mcp")  # or only the first size would pay for it
    first = await ms(runner.explain(state=state_at(0)))
    yield "MCP server with 50 tools: the first prompt", show([first])
    yield "… a turn", await turn_cost(runner)
    asks = f'CALL table_7 {{"records": {2000 * scale}}}'
    costs = [await ms(runner.run(asks, state=state_at(0))) for _ in range(5)]
    yield "… with a result of 100 kB", show(costs)


async def code(scale: int, folder: Path) -> Rows:
    (folder / ".git").mkdir()
    ignored = [f"*.out{n}\nbuild{n}/\n/cache/{n}" for n in range(50)]
    (folder / ".gitignore").write_text("\n".join(ignored))
    for n in range(200 * scale):
        (package := folder / f"part{n % 20}" / f"package{n}").mkdir(parents=True)
        for module in range(10):
            (package / f"module{module}.py").write_text(f"size = {module} * {n}\n" * 200)
    for label, asks in (
        ("Repository of 2,000 files: `cuecard code`", 'read_file {"path": ".gitignore"}'),
        ("… that lists by a pattern", 'list_files {"pattern": "*.md"}'),
        ("… that searches all of it", 'search {"regex": "def \\\\w+"}'),
    ):
        yield label, command("code", f"CALL {asks}", runs=1, folder=folder)


async def engine(scale: int, folder: Path) -> Rows:
    chat = [message for n in range(200 * scale) for message in past_turn(f"k{n}")]
    plain = [message for message in chat if message["content"] and message["role"] != "tool"]
    for label, model, history in (
        ("`PromptEngine`, 200 turns: a request", f"openai-chat:{MODEL}", chat),
        ("… for Anthropic, with no tool calls", "anthropic:claude-sonnet-5-6", plain),
    ):
        prompts, memo = PromptEngine(Agent("shop", INSTRUCTION, tools=TOOLS), model), {}
        costs = []
        for n in range(7):
            history = [*history, *past_turn(f"new{n}")[::3]]
            costs.append(await ms(prompts.request(history[:-1], memo, state=state_at(n))))
        yield label, show(costs)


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
    # The stub fails its checks.
    yield "`cuecard doctor`", command("doctor", runs=1, exit=1) if scale == 1 else ""


CASES = [starts, memory, sqlite, postgres, stateless, sessions, state, attachments, tools, calls]
CASES += [answers, topics, prompts, scripts, context, mcp, code, engine, scenarios, datasets, trim]
CASES += [chat]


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
