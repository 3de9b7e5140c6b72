"""Both type checkers accept a right program, and mark each line that ends in `# wrong`."""

import json
import re
import subprocess
import sys

PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from cuecard import Agent, ReadonlyContext, Retry, Runner, ToolContext, tool


@dataclass
class Bank:
    customer: str


@dataclass
class Advice:
    risk: int


@dataclass
class Visit:
    asked: int = 0


def count(ctx: ToolContext[Bank], seen: ReadonlyContext) -> None:
    assert_type(seen.state_as(Visit), Visit)
    ctx.state_as(Visit).asked += 1
    ctx.state_as(Visit).asked = "twice"  # wrong
    ctx.state_as(Visit).askd = 2  # wrong


def greeting(ctx: ReadonlyContext[Bank]) -> str:
    return f"The customer is {ctx.deps.customer}."


def check(ctx: ToolContext[Bank], advice: Advice) -> Retry | None:
    return Retry("Too risky.") if advice.risk > 5 else None


def check_text(ctx: ToolContext[Bank], advice: str) -> None: ...
def other_deps(ctx: ReadonlyContext[int]) -> str: return ""


@tool
async def balance(ctx: ToolContext[Bank]) -> str:
    assert_type(await ctx.run(Agent("judge", output_type=Advice), "Well?"), Advice)
    assert_type(await ctx.run(Agent("writer"), "Well?"), str)
    return ctx.deps.custmer  # wrong


agent = Agent(
    "bank", greeting, tools=[balance], deps_type=Bank, output_type=Advice, check_answer=check
)
assert_type(agent, Agent[Bank, Advice])
runner = Runner(agent)
plain = Agent("assistant", "Be brief.", state_type=Visit)
Agent("bank", other_deps, deps_type=Bank)  # wrong
Agent("bank", deps_type=Bank, output_type=Advice, check_answer=check_text)  # wrong


async def main() -> None:
    advice = await runner.run("Hi", deps=Bank("Ada"), session_id="s")
    assert_type(advice, Advice)
    assert_type((await runner.run_turn("Hi", deps=Bank("Ada"))).output, Advice)
    assert_type(Runner(Agent("plain", "Help.", sub_agents=[agent])).run_sync("Hi"), str)
    assert_type(Runner(Agent("untyped")).run_sync("Hi", deps={"db": 1}), str)
    assert_type(Runner(Agent("many", output_type=list[int])).run_sync("Hi"), list[int])
    assert_type(Runner(Agent("either", output_type=Advice | Bank)).run_sync("Hi"), Advice | Bank)
    await runner.run("Hi", deps="Ada")  # wrong
    await runner.run("Hi")  # wrong
    runner.run_sync("Hi")  # wrong
    runner.stream("Hi")  # wrong
    print(advice.risc)  # wrong
    text: str = await runner.run("Hi", deps=Bank("Ada"))  # wrong
"""
WRONG = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}


def check(tmp_path, *command):
    (tmp_path / "program.py").write_text(PROGRAM)
    arguments = [sys.executable, "-m", *command, "program.py"]
    return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout


def test_mypy(tmp_path):
    said = check(tmp_path, "mypy", "--follow-imports=silent", "--check-untyped-defs")
    assert {int(n) for n in re.findall(r"^program.py:(\d+): error", said, re.M)} == WRONG, said


def test_pyright(tmp_path):
    said = check(tmp_path, "pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [d for d in json.loads(said)["generalDiagnostics"] if d["severity"] == "error"]
    assert {error["range"]["start"]["line"] + 1 for error in errors} == WRONG, said
