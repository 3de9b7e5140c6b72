"""What the cache layout saves on the embedded engine, and whether a late value is used as well.

Run: python benchmarks/local_cache.py [MODEL_SPEC]
"""

import asyncio
import itertools
import random
import sys

from cuecard import Agent, ModelSettings, Runner
from cuecard.models.local import engine
from cuecard.models.local.catalog import DEMO_REPO

TURNS = 20
TRIALS = 48
SETTINGS = ModelSettings(temperature=0, max_tokens=32)
GOODS = ["lamps", "chairs", "rugs", "kettles", "mirrors", "shelves", "clocks", "vases"]
MATTERS = ["delivery", "returns", "repairs", "assembly", "cleaning", "discounts", "gift wrap"]
RULES = [
    f"If a customer asks about {matter} for {goods}, give the policy in one sentence."
    for matter, goods in itertools.product(MATTERS, GOODS)
]
FACTS = [
    ("city", ["Lisbon", "Oslo", "Nairobi", "Denver", "Kyoto", "Quito"]),
    ("favourite colour", ["purple", "orange", "green", "yellow", "brown", "pink"]),
    ("name", ["Marta", "Kofi", "Ingrid", "Pablo", "Yuki", "Samir"]),
    ("order number", ["4821", "7350", "1964", "2087", "6613", "9402"]),
]


def shop(model, rules, line, place, cache_layout):
    instruction = "\n".join([*rules[:place], line, *rules[place:]])
    agent = Agent(name="shop", instruction=instruction, settings=SETTINGS)
    return Runner(agent, model=model, cache_layout=cache_layout)


async def call(runner, message, value):
    """The answer, and the record of the call that gave it."""
    stream = runner.stream(message, session_id="s", state={"value": value}, trace=True)
    events = [event async for event in stream]
    [record] = [event.record for event in events if event.type == "call"]
    return "".join(event.content for event in events), record


async def evaluated(model, rules, place, cache_layout):
    """Prompt tokens of the first call, and those that the engine evaluated over all calls."""
    engine.stop_all()  # an empty cache
    runner = shop(model, rules, "The time is {value}.", place, cache_layout)
    used = []
    for turn in range(TURNS):
        question = f"What about {MATTERS[turn % 7]} for {GOODS[turn % 8]}?"
        used.append((await call(runner, question, f"10:{turn:02}"))[1].usage)
    return used[0].input, sum(usage.input - usage.cache_read for usage in used)


async def uses_value(model, trial, cache_layout):
    """Whether the answer holds the current value alone: asked once, and again after a change."""
    fact, values = FACTS[trial % len(FACTS)]
    values = random.Random(trial).sample(values, 4)
    place = trial // len(FACTS) % 3 * 5
    runner = shop(model, RULES[:10], f"The customer's {fact} is {{value}}.", place, cache_layout)
    for message, value in zip(["Hello.", "Do you sell lamps?"], values, strict=False):
        await call(runner, message, value)
    results = []
    for value in values[2:]:
        answer, record = await call(runner, f"What is the customer's {fact}?", value)
        assert (value in record.late) == cache_layout
        results.append([v for v in values if v.lower() in answer.lower()] == [value])
    return results


async def main(model):
    rules = RULES[:52]
    print("| Changing line | First prompt | Layout off | Layout on | Saving |\n" + "|---" * 5 + "|")
    for name, place in [("first", 0), ("middle", len(rules) // 2), ("last", len(rules))]:
        (size, off), (_, on) = [await evaluated(model, rules, place, x) for x in (False, True)]
        print(f"| {name} | {size:,} | {off:,} | {on:,} | {off / on:.1f}x |", flush=True)

    print("\n| Value is in | Asked once | Asked again after a change |\n|---|---|---|")
    for name, cache_layout in [("the leading message", False), ("the late message", True)]:
        results = [await uses_value(model, trial, cache_layout) for trial in range(TRIALS)]
        once, again = map(sum, zip(*results, strict=True))
        print(f"| {name} | {once}/{TRIALS} | {again}/{TRIALS} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(f"local:{sys.argv[1] if len(sys.argv) > 1 else DEMO_REPO}"))
