"""The README's demo on the embedded model. benchmarks/local_routing.py measures its accuracy."""

from dataclasses import replace

from cuecard import ModelSettings, Runner
from cuecard.models.local.catalog import DEMO_REPO
from cuecard.script import load_script
from tests.script.helpers import EXAMPLES


async def test_the_personas_switch_and_hold():
    agent = replace(load_script(EXAMPLES / "personas.agent"), settings=ModelSettings(max_tokens=4))
    runner = Runner(agent, model=f"local:{DEMO_REPO}")
    for message, persona in [
        ("How was your day?", "general"),
        ("My wifi keeps dropping", "technical"),
        ("Go on", "technical"),
        ("Write a poem about the sea", "creative"),
        ("Draft an email to a client", "professional"),
    ]:
        await runner.run(message, session_id="s")
        assert (await runner.status("s")).active_agent == persona, message
