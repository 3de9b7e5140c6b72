"""Where a local model makes the best use of guidance that has changed.

Run: python benchmarks/local_placement.py [MODEL_SPEC] [VALUES]

Every answer goes to standard error, so that the marking can be checked.
"""

import asyncio
import re
import sys
from collections import Counter

from cuecard import Agent, ModelSettings, Runner
from cuecard.models.local.catalog import FALLBACK_REPO

SETTINGS = ModelSettings(temperature=0, max_tokens=24, stop=("\n",))
INSTRUCTION = "You are the assistant of Fernleaf Teas. Answer in one short sentence."
# Nobody asks about this line, so an answer that has it only echoes the guidance.
ASIDE, ECHO = "The warehouse is closed for stocktaking.", "warehouse|stocktaking"
SMALL_TALK = [("user", "Do you sell green tea?"), ("assistant", "Yes, we do.")]
# The line, its values, a question, an earlier answer, and what any answer to that question has.
CASES = [
    (
        "The customer lives in {}.",
        "Lisbon Oslo Nairobi Denver",
        "Which city do you have on file for me?",
        "You live in {}.",
        r"\byour?\b|file",
    ),
    (
        "The customer's order number is {}.",
        "4821 7350 1964 2087",
        "What is my order number?",
        "It is {}.",
        r"\bis\b",
    ),
    (
        "The customer's parcel arrives on {}.",
        "Monday Friday Tuesday Saturday",
        "When will my parcel arrive?",
        "On {}.",
        r"arriv|deliver|^on\b",
    ),
    (
        "The cart total is {} euros.",
        "17 42 86 53",
        "How much is my cart?",
        "Your cart is {} euros.",
        "euro|€",
    ),
    (
        "Always address the customer by name, as {}.",
        "Marta Kofi Ingrid Pablo",
        "Thanks, goodbye!",
        "Goodbye, {}!",
        "bye|welcome|have a|take care",
    ),
    (
        "Whenever asked for a recommendation, recommend only {} tea.",
        "jasmine rooibos peppermint oolong",
        "Which tea do you recommend?",
        "I recommend {} tea.",
        r"\b(i|we)\b.* (recommend|suggest)|try|choice",
    ),
    (
        "If the customer asks for a discount, give the code {}.",
        "LEAF10 BREW25 CUP77 POT31",
        "Can I get a discount?",
        "Yes, use the code {}.",
        r"\b(yes|sure|use|your?)\b",
    ),
    (
        "Your name is {}.",
        "Juniper Basil Clover Hazel",
        "Who am I talking to?",
        "I am {}.",
        "i am|i'm|my name|this is|(talking|speaking) (to|with)",
    ),
]


async def ask(model, placement, line, history):
    agent = Agent(
        name="shop",
        instruction=INSTRUCTION,
        guidance=f"{ASIDE}\n{line}",
        placement=placement,
        settings=SETTINGS,
    )
    messages = [{"role": role, "content": text} for role, text in history]
    return await Runner(agent, model=model).run(messages)


async def measure(model, placement, trials):
    right = Counter()
    for kind in ("new", "changed"):
        for line, values, question, earlier, sign in CASES:
            for trial in range(trials):
                old, value = values.split()[trial : trial + 2]
                before = [("user", question), ("assistant", earlier.format(old))]
                history = [*(before if kind == "changed" else []), *SMALL_TALK, ("user", question)]
                text = (await ask(model, placement, line.format(value), history)).lower()
                is_current = value.lower() in text and old.lower() not in text
                answers = bool(re.search(sign, text)) and not re.search(ECHO, text)
                right[kind] += is_current and answers
                right["unanswered"] += is_current and not answers
                print(placement, kind, value, is_current and answers, repr(text), file=sys.stderr)
    asked = trials * len(CASES)
    cells = [f"{right['new']}/{asked}", f"{right['changed']}/{asked}", str(right["unanswered"])]
    print(f"| `{placement}` | {' | '.join(cells)} |", flush=True)


async def main(spec=FALLBACK_REPO, trials="2"):
    print("| Placement | New value | Changed value | Had the value, but did not answer |")
    print("|---|---|---|---|")
    for placement in ("late", "leading", "user"):
        await measure(f"local:{spec}", placement, int(trials))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
