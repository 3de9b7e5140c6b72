"""CPU time to compare two prompts on 1,000 cases, beside promptfoo and pydantic-evals.

Each tool reads the same CSV file, sends both prompts for each row to a stub server on loopback,
four at a time, checks that the reply contains a word, and prints its report. The time is that of
its whole process tree, start included. The stub's is left out.

    python benchmarks/evals_cpu.py --python VENV/bin/python --promptfoo node_modules/.bin/promptfoo

VENV has pydantic-evals and pydantic-ai-slim[openai], and promptfoo needs Node 22 on the PATH.
Telemetry, sharing and update checks are switched off. promptfoo still posts one event to say so,
so run this where only loopback can be reached, such as a network namespace of its own.
"""

import argparse
import compileall
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cuecard

POLICY = "".join(
    f"- Rule {n}: answer questions of kind {n} briefly and kindly.\n" for n in range(100)
)
QUIET = ("TELEMETRY", "UPDATE", "SHARING", "REMOTE_GENERATION", "DEBUG_LOG")
SCENARIO = """\
dataset: rows.csv
turns: [{user: "{question}", expect: {reply: {contains: "{word}"}}}]
"""
PYDANTIC_EVALS = """\
import csv
from dataclasses import dataclass
from pathlib import Path

from pydantic_ai import Agent
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator


@dataclass
class HasWord(Evaluator):
    def evaluate(self, ctx):
        return ctx.expected_output in ctx.output


rows = csv.DictReader(open("rows.csv"))
cases = [Case(inputs=row["question"], expected_output=row["word"]) for row in rows]
dataset, reports = Dataset(name="rows", cases=cases, evaluators=[HasWord()]), []
for file in ("old.txt", "new.txt"):
    agent = Agent("openai-chat:stub", instructions=Path(file).read_text())

    async def task(question):
        return (await agent.run(question)).output

    reports.append(dataset.evaluate_sync(task, name=file, max_concurrency=4, progress=False))
reports[1].print(baseline=reports[0])
print("passed", sum(case.assertions["HasWord"].value for r in reports for case in r.cases))
"""


def write_project(folder, cases):
    rows = "".join(f"What about order {n}?,{'w003' if n % 4 else 'nope'}\n" for n in range(cases))
    files = {
        "rows.csv": f"question,word\n{rows}",
        "rows.scenario.yaml": SCENARIO,
        "peer.py": PYDANTIC_EVALS,
        "promptfooconfig.json": json.dumps(
            {
                "prompts": ["file://old.json", "file://new.json"],
                "providers": ["openai:chat:stub"],
                "tests": "file://rows.csv",
                "defaultTest": {"assert": [{"type": "contains", "value": "{{word}}"}]},
            }
        ),
    }
    for name, prompt in (("old", POLICY), ("new", f"{POLICY}Be brief.\n")):
        messages = [("system", prompt), ("user", "{{question}}")]
        files[f"{name}.txt"] = prompt
        files[f"{name}.json"] = json.dumps([{"role": r, "content": c} for r, c in messages])
    for name, text in files.items():
        Path(folder, name).write_text(text)


def measure(command, folder, env):
    """CPU seconds, and what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, done.stdout + done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="with pydantic-evals")
    parser.add_argument("--promptfoo")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    compileall.compile_dir(Path(cuecard.__file__).parent, quiet=1)  # as pip did for the peer
    ours = [sys.executable, "-m", "cuecard", "compare", "old.txt", "new.txt", "--all"]
    tools = {"cuecard": ([*ours, "-m", "openai-chat:stub"], r"\.txt +([\d,]+)/")}
    if given.python:
        tools["pydantic-evals"] = [given.python, "peer.py"], r"passed (\d+)"
    if given.promptfoo:
        flags = ["--no-cache", "--no-share", "--no-progress-bar", "--no-table", "--no-write"]
        tools["promptfoo"] = [given.promptfoo, "eval", "-j", "4", *flags], r"([\d,]+) passed"
    expected = 2 * sum(n % 4 > 0 for n in range(given.cases))
    stub = [sys.executable, Path(__file__).with_name("model_server.py"), "--chunks", "20"]
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen([*stub, "--lifetime", "3600"], stdout=subprocess.PIPE) as server,
    ):
        try:
            write_project(folder, given.cases)
            env = os.environ | {f"PROMPTFOO_DISABLE_{name}": "1" for name in QUIET}
            env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            env |= {
                "OPENAI_API_KEY": "none",
                "CUECARD_HOME": folder,
                "PROMPTFOO_CONFIG_DIR": folder,
            }
            times = {name: [] for name in tools}
            for _ in range(given.runs):
                for name, (command, pattern) in tools.items():
                    seconds, said = measure(command, folder, env)
                    passed = sum(int(n.replace(",", "")) for n in re.findall(pattern, said))
                    assert passed == expected, f"{name} passed {passed}:\n{said[-2000:]}"
                    times[name].append(seconds)
        finally:
            server.terminate()
    for name, seconds in times.items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        ratio = median(seconds) / median(times["cuecard"])
        print(f"{name:15} {median(seconds):6.2f} s ({spread}) {ratio:5.1f}x")


if __name__ == "__main__":
    main()
