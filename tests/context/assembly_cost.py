"""Prints the CPU time of an agent's first prompt and of later ones, with N rules and N skills.

python -m tests.context.assembly_cost 200
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from cuecard import Agent, Runner
from tests.context.helpers import write


def files(count):
    for n in range(count):
        front = [f"globs: src/m{n}/**/*.ts, *.x{n}", "alwaysApply: true", f"description: On {n}"]
        yield f"rules/r{n}.mdc", f"---\n{front[n % 3]}\n---\n" + f"Rule {n}: keep it tidy.\n" * 10
        head = f"---\nname: s{n}\ndescription: {'Does a thing. ' * 15}\n---\n"
        yield f"skills/s{n}/SKILL.md", head + f"Step {n}.\n" * 100


async def measure(root, count, repeats):
    write(root, dict(files(count)))
    runner, times = Runner(Agent("a", rules=root / "rules", skills=root / "skills")), []
    for _ in range(repeats):
        start = time.process_time()
        await runner.explain()
        times.append((time.process_time() - start) * 1000)
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder, "warm"), 1, 1))  # keeps imports out of the first prompt
        first, *later = asyncio.run(measure(Path(folder, "real"), int(sys.argv[1]), 51))
    print(f"first {first:.0f} ms, later {statistics.median(later):.1f} ms")
