"""What `make demo` shows. benchmarks/local_routing.py measures how often its routing is right.

The tests on SmolLM2-1.7B take minutes and 3.4 GB, so they run only with CUECARD_TEST_LARGE=1.
"""

import json
import os
import runpy
from dataclasses import replace

import pytest

from cuecard import ModelSettings, Runner
from cuecard.models.local.catalog import DEMO_REPO, FALLBACK_REPO
from cuecard.script import load_script
from tests.script.helpers import EXAMPLES

large = pytest.mark.skipif(not os.environ.get("CUECARD_TEST_LARGE"), reason="needs the 1.7B model")


def runner_for(name, repo, max_tokens, **options):
    settings = ModelSettings(max_tokens=max_tokens, temperature=0)
    agent = replace(load_script(EXAMPLES / name, **options), settings=settings)
    return Runner(agent, model=f"local:{repo}")


def order_desk(repo):
    functions = runpy.run_path(str(EXAMPLES / "orders_actions.py"))
    actions = {name: functions[name] for name in ("find_order", "cancel_order")}
    return runner_for("orders.agent", repo, 48, actions=actions)


async def turn(runner, message):
    """The arguments of each lookup, and the answer."""
    events = [event async for event in runner.stream(message, session_id="s")]
    calls = [json.loads(e.arguments) for e in events if e.type == "tool_call" and e.name == "find"]
    return calls, "".join(event.content for event in events if event.type == "text")


async def test_the_order_desk_answers_on_the_smallest_model():
    _, answer = await turn(order_desk(DEMO_REPO), "Where is my order A-1002?")
    assert answer.strip() and "Topic:" not in answer


@large
async def test_the_order_desk_asks_for_the_number_and_answers_from_the_result():
    runner = order_desk(FALLBACK_REPO)
    question, number = (EXAMPLES / "orders.txt").read_text(encoding="utf-8").splitlines()
    calls, answer = await turn(runner, question)
    assert calls == [] and "order" in answer.lower()
    calls, answer = await turn(runner, number)
    assert calls == [{"order_id": "A-1002"}]
    assert "shipped" in answer or "on its way" in answer


@large
async def test_the_personas_switch_and_hold():
    runner = runner_for("personas.agent", FALLBACK_REPO, 4)
    for message, persona in [
        ("How was your day?", "general"),
        ("My wifi keeps dropping", "technical"),
        ("Go on", "technical"),
        ("Write a poem about the sea", "creative"),
        ("Draft an email to a client", "professional"),
    ]:
        await runner.run(message, session_id="s")
        assert (await runner.status("s")).active_agent == persona, message
