"""Times each feature at its usual size and at ten times that, and prints a Markdown table.

    python benchmarks/scaling.py [NAME...]

Model calls go over HTTP to `model_server.py` in another process. A turn is one tool call and a
reply of 100 chunks. Figures are medians.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from workload import DYNAMIC, INSTRUCTION, MODEL, TOOLS, prompt_for, state_at

from cuecard import Agent, Runner, load_agent, tool
from cuecard.models import set_profile
from cuecard.sessions import SessionService, open_store

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # for the tests' private PostgreSQL cluster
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


async def ms(work: Awaitable[object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    await work
    return (clock() - start) * 1000


async def turn_cost(runner: Runner, turns: int = 21) -> str:
    """The median CPU of the last 15 turns of a session whose state changes on each."""
    costs = [
        await ms(runner.run(prompt_for(f"k{n}"), session_id="s", state=state_at(n)))
        for n in range(turns)
    ]
    return f"{median(costs[-15:]):.1f} ms"


def command(*arguments: object, runs: int = 5) -> str:
    """Wall time from spawn to exit, after one run that fills the file cache."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        words = [CUECARD, *map(str, arguments)]
        subprocess.run(words, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        times.append((time.perf_counter() - start) * 1000)
    return f"{median(times[1:]):,.0f} ms"


async def stored(name: str, location: str, turns: int, size: Callable[[], int]) -> Rows:
    agent = Agent("shop", INSTRUCTION, tools=TOOLS)

    def runner_on(store: SessionService) -> Runner:
        return Runner(agent, session_service=store)

    store = open_store(location)
    await store.create_session(app_name="shop", session_id="s")
    await store.close()
    empty = size()
    store = open_store(location)
    yield f"{name}, 200 turns: CPU of a turn", await turn_cost(runner_on(store), turns)
    await store.close()
    yield "… disk for each turn", f"{(size() - empty) / turns / 1000:.1f} kB"
    store = open_store(location)
    resume = store.get_session(app_name="shop", session_id="s")
    yield "… connecting and loading it", f"{await ms(resume, time.perf_counter):.0f} ms"
    await store.close()


async def sqlite(scale: int, folder: Path) -> Rows:
    path = folder / "sessions.db"
    async for row in stored("SQLite", str(path), 200 * scale, lambda: path.stat().st_size):
        yield row


async def postgres(scale: int, folder: Path) -> Rows:
    import psycopg

    from tests.sessions.postgres import Cluster, find_programs

    if not (programs := find_programs()):
        yield "PostgreSQL", "not installed"
        return
    cluster = Cluster(programs)

    def size() -> int:
        with psycopg.connect(url) as connection:
            return connection.execute("SELECT pg_database_size(current_database())").fetchall()[0][
                0
            ]

    try:
        url = cluster.database()
        async for row in stored("PostgreSQL", url, 200 * scale, size):
            yield row
    finally:
        cluster.remove()


async def tools(scale: int, folder: Path) -> Rows:
    start = time.process_time()
    many = [tool(TOOLS[1], name=f"find_{n}") for n in range(50 * scale - 1)]
    runner = Runner(Agent("shop", INSTRUCTION, tools=[TOOLS[0], *many]))
    yield "50 tools: making the runner", f"{(time.process_time() - start) * 1000:.0f} ms"
    yield "… CPU of a turn", await turn_cost(runner)


async def prompts(scale: int, folder: Path) -> Rows:
    part = "".join(f"- Point {n} holds in every case, whatever else is said.\n" for n in range(18))
    parts = [f"## Part {n}\n{part}" for n in range(100 * scale)]
    for at in (0, len(parts) // 2, -1):
        parts[at] += DYNAMIC + "\n"
    agent = Agent("shop", "\n".join(parts), tools=TOOLS)
    yield "100 kB prompt, three changing lines: CPU of a turn", await turn_cost(Runner(agent))
    on_disk = Runner(agent, session_service=open_store(str(folder / "sessions.db")))
    yield "… on SQLite", await turn_cost(on_disk)
    (file := folder / "agent.md").write_text("\n".join(parts), encoding="utf-8")
    yield "… `cuecard explain`", command("explain", file, "-s", "user_name=A", "-s", "ticket=1")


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
    yield "… CPU of a turn", await turn_cost(Runner(load_agent(file)))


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
    yield "200 rules and 200 skills: CPU of the first prompt", f"{first:.0f} ms"
    yield "… of a later one", f"{median(later):.1f} ms"
    yield "… of a turn", await turn_cost(runner)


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
    yield "1,000 scripted turns: `cuecard test`", command("test", folder, runs=3)


async def chat(scale: int, folder: Path) -> Rows:
    import pexpect

    with model_server(chunks=10_000 * scale) as url:
        start = time.perf_counter()
        env = os.environ | {"OPENAI_BASE_URL": url, "TERM": "xterm"}
        terminal = pexpect.spawn(CUECARD, ["chat"], env=env, timeout=120, searchwindowsize=4000)
        terminal.expect("leaves")
        terminal.sendline("Hello")
        terminal.expect(r"\d out")
        elapsed = time.perf_counter() - start
        terminal.close(force=True)
    yield "Answer of 10,000 chunks: `cuecard chat` on a terminal", f"{elapsed * 1000:,.0f} ms"


async def starts(scale: int, folder: Path) -> Rows:
    examples = HERE.parent / "examples"
    for arguments in (
        ["--help"],
        ["check", examples / "orders.agent"],
        ["explain", examples / "team.yaml"],
        ["run", "Hello"],
    ):
        yield f"`cuecard {arguments[0]}`", command(*arguments) if scale == 1 else ""


CASES = [starts, sqlite, postgres, tools, prompts, scripts, context, scenarios, chat]


async def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would time the compiler
    print("| Work | This size | Ten times that |\n|---|---:|---:|")
    with model_server() as url, tempfile.TemporaryDirectory() as home:
        os.environ.update(
            OPENAI_BASE_URL=url,
            OPENAI_API_KEY="unused",
            CUECARD_MODEL=f"openai-chat:{MODEL}",
            CUECARD_HOME=home,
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
