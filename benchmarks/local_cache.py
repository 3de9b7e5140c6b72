"""How many prompt tokens the embedded engine evaluates, by where a changing line stands.

Run: python benchmarks/local_cache.py [MODEL_SPEC]
"""

import asyncio
import itertools
import sys

from cuecard import Agent, ModelSettings, Runner
from cuecard.models.local import engine
from cuecard.models.local.catalog import DEMO_REPO

TURNS = 8
SETTINGS = ModelSettings(temperature=0, max_tokens=32)
GOODS = ["lamps", "chairs", "rugs", "kettles", "mirrors", "shelves", "clocks", "vases"]
MATTERS = ["delivery", "returns", "repairs", "assembly", "cleaning", "discounts", "gift wrap"]
RULES = "\n".join(
    f"If a customer asks about {matter} for {goods}, give the policy in one sentence."
    for matter, goods in itertools.product(MATTERS, GOODS)
)
LINE = "The time is {time}."
PLACES = {"First in the instruction": {"instruction": f"{LINE}\n{RULES}"}} | {
    f"Guidance, `{placement}`": {"instruction": RULES, "guidance": LINE, "placement": placement}
    for placement in ("leading", "late", "user")
}


async def evaluated(model, prompt):
    """Prompt tokens of the first call, and those that the engine evaluated over all calls."""
    engine.stop_all()  # an empty cache
    runner, used = Runner(Agent(name="shop", settings=SETTINGS, **prompt), model=model), []
    for turn in range(TURNS):
        question = f"What about {MATTERS[turn % 7]} for {GOODS[turn % 8]}?"
        result = await runner.run_turn(question, session_id="s", state={"time": f"10:{turn:02}"})
        used.append(result.usage)
    return used[0].input, sum(usage.input - usage.cache_read for usage in used)


async def main(spec=DEMO_REPO):
    print("| The line is | First prompt | Evaluated in all |\n|---|---|---|")
    for name, prompt in PLACES.items():
        first, total = await evaluated(f"local:{spec}", prompt)
        print(f"| {name} | {first:,} | {total:,} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
