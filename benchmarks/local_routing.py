"""How often a local model picks the right one of four personas.

Run: python benchmarks/local_routing.py [MODEL_SPEC]

Each miss goes to standard error.
"""

import asyncio
import sys
import tempfile
from collections import Counter
from pathlib import Path

from local_routing_cases import CASTS, EXAMPLE_CAST, FOLLOW_UPS

from cuecard import Agent, Runner, load_agent
from cuecard.models.base import Reply
from cuecard.models.local.catalog import FALLBACK_REPO
from cuecard.models.local.client import EngineClient

EXAMPLE = Path(__file__).parents[1] / "examples" / "personas.agent"


def save_time():
    """Where tools are chosen from a list, the choice is repeatable and reads no answer."""
    weigh, stream, weighed = EngineClient.weigh, EngineClient.stream, {}

    async def weigh_once(client, request, prompt, labels):
        key = (prompt, *sorted(labels))
        if key not in weighed:
            weighed[key] = await weigh(client, request, prompt, labels)
        chances, usage = weighed[key]
        return dict(chances), usage

    async def okay():
        yield "Okay."
        yield Reply()

    def answer(client, request):
        return stream(client, request) if client.serving.takes_tools else okay()

    EngineClient.weigh, EngineClient.stream = weigh_once, answer


def as_script(cast):
    lines = ["start_agent router:", '  description: "Routes"', "  reasoning:", "    actions:"]
    lines += [f"      go_to_{name}: @utils.transition to @topic.{name}" for name in cast]
    for name, (description, _) in cast.items():
        lines += [f"topic {name}:", f'  description: "{description}"', "  reasoning:"]
        lines += ["    instructions: ->", f"      | You are the {name}."]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cast.agent")
        path.write_text("\n".join(lines), encoding="utf-8")
        return load_agent(path)


def as_sub_agents(cast):
    personas = [Agent(name=name, description=text) for name, (text, _) in cast.items()]
    return Agent(name="reception", description="The front desk", sub_agents=personas)


async def speaker(runner, session, message):
    events = runner.stream(message, session_id=session)
    answers = [event.agent async for event in events if event.type == "usage"]
    return answers[-1]


async def measure(title, agent, cast, model):
    """Each case is a new session: a persona's description, to make it active, then the message."""
    runner, names = Runner(agent, model=model), list(cast)
    cases = [("follow-up", name, text, name) for name in names for text in FOLLOW_UPS]
    for name, (_, messages) in cast.items():
        others = [other for other in names if other != name]
        for number, text in enumerate(messages):
            cases += [("switch", others[number % 3], text, name), ("same topic", name, text, name)]
    right, total = Counter(), Counter()
    for number, (kind, active, text, wanted) in enumerate(cases):
        opened = await speaker(runner, str(number), cast[active][0])
        total[kind] += 1
        chosen = await speaker(runner, str(number), text)
        right[kind] += (is_right := (opened, chosen) == (active, wanted))
        if not is_right:
            print(f"{title}, {kind}: {opened} to {chosen}, not {wanted}: {text}", file=sys.stderr)
    cells = [f"{right[k]}/{total[k]} ({right[k] / total[k]:.0%})" for k in sorted(total)[::-1]]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


async def main(spec):
    model = f"local:{spec}"
    save_time()
    print("| Agent | Switches | Stays on topic | Stays on a follow-up |\n|---|---|---|---|")
    await measure("examples/personas.agent", load_agent(EXAMPLE), EXAMPLE_CAST, model)
    for name, cast in CASTS.items():
        await measure(f"{name}, Agent Script", as_script(cast), cast, model)
        await measure(f"{name}, sub-agents", as_sub_agents(cast), cast, model)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else FALLBACK_REPO))
