"""Cases played against a given agent: scores, limits, simulated users and what a run reports."""

import asyncio
import itertools
import json

import msgspec
import pytest

from cuecard import Agent, load_agent, tool
from cuecard.core.errors import ConfigError, ModelError, RateLimitError
from cuecard.models import ModelSettings
from cuecard.testing import Outcome, Player, ScriptedModel, call, load_cases
from tests.loopback import Call, Loopback
from tests.testing.project import turn

CHECKS = """\
import json
from cuecard.testing import Score

def short(turn, words=3):
    count = len(turn.reply.split())
    return Score(min(1, words / count), f"{count} words")

async def priced(turn):
    return turn.calls[0].arguments["tea"] == "sencha" and turn.user == "Hi"

def parses(turn):
    return bool(json.loads(turn.reply))

def forgets(turn):
    turn.reply == "a"
"""


def play(project, steps, *turns, agent=None, keys=None, name="scripted", **options):
    project.write("checks.py", CHECKS)
    project.scenario(*turns, **(keys or {}) | {"agent": None})
    model = ScriptedModel(steps)
    model.name = name
    player = Player(agent or load_agent("agent.yaml"), model)
    return asyncio.run(player.play(load_cases()[0], **options))


@pytest.mark.parametrize(
    ("check", "status", "value"),
    [
        ("checks.py:short", "failed", 0.5),
        ({"function": "checks.py:short", "min_score": 0.5}, "passed", 0.5),
        ({"function": "checks.py:short", "with": {"words": 6}}, "passed", 1),
    ],
)
def test_a_function_gives_a_score_and_a_reason(project, check, status, value):
    outcome = play(project, ["a b c d e f"], turn(expect={"checks": check}))
    assert (outcome.status, outcome.scores) == (status, {"short": (value, "6 words")})
    assert ("0.5: 6 words" in outcome.explanation()) == (status == "failed")


def test_a_function_sees_the_turn_and_cannot_pass_by_accident(project):
    steps, keys = [call("price", tea="sencha"), "Five."], {"real": "price"}
    checks = ["checks.py:priced", "checks.py:parses"]
    outcome = play(project, steps, turn(expect={"checks": checks}), keys=keys)
    assert (outcome.status, outcome.scores["priced"].value) == ("failed", 1)
    assert "JSONDecodeError" in outcome.scores["parses"].reason
    assert "checks.py:12" in outcome.scores["parses"].reason
    with pytest.raises(ConfigError, match=r"checks\.py:14: a check must return"):
        play(project, ["a"], turn(expect={"checks": "checks.py:forgets"}))


@pytest.mark.parametrize(
    ("key", "holds", "fails"),
    [("max_tokens", 900, 9), ("max_cost", 1, 1e-7), ("max_seconds", 3, 1)],
)
def test_a_limit_holds_and_fails(project, key, holds, fails):
    def under(limit):
        options = {"name": "openai:gpt-4o", "clock": itertools.count(step=2).__next__}
        return play(project, ["Hello."], turn(expect={key: limit}), **options)

    assert under(holds).status == "passed"
    assert [problem.key for problem in under(fails).failure.problems] == [f"expect.{key}"]


def test_a_cost_that_is_not_known_passes_no_limit(project):
    with pytest.raises(ConfigError, match="no known price"):
        play(project, ["Hello."], turn(expect={"max_cost": 1}))


def test_an_outcome_carries_what_the_agent_alone_spent(project):
    verdict = json.dumps({"reason": "Rude.", "passed": False})
    turns = turn(), turn(user="Bye", expect={"reply": {"rubric": "It is kind."}})
    sent, paid = [], []

    def call_model(model, request):
        paid.append(request.agent)
        return model.stream(request)

    options = {"name": "openai:gpt-4o", "on_call": sent.append, "call_model": call_model}
    outcome = play(project, ["Hello.", "Go.", verdict], *turns, **options)
    assert (outcome.status, outcome.model) == ("failed", "openai:gpt-4o")
    assert (outcome.replies, outcome.model_calls) == (["Hello.", "Go."], 2)
    assert outcome.usage == sent[0].usage + sent[1].usage
    assert min(outcome.cost, outcome.overhead_cost, outcome.seconds) > 0
    assert paid == ["desk", "desk", "judge"]
    assert msgspec.json.decode(msgspec.json.encode(outcome), type=Outcome) == outcome


def test_a_providers_failure_is_no_failed_case(project):
    agent = Agent("desk", settings=ModelSettings(retries=0), error_message="Sorry.")
    outcome = play(project, [RateLimitError("Slow.", 7)], turn(expect={"ended": True}), agent=agent)
    assert (outcome.status, outcome.retry_after, outcome.failure) == ("unavailable", 7, None)


@pytest.mark.parametrize(("threshold", "status"), [(0.3, "passed"), (0.6, "error"), (1, "failed")])
def test_a_providers_failure_decides_no_pass_rate(project, threshold, status):
    project.scenario(turn(expect={"reply": {"equals": "yes"}}))
    model = ScriptedModel(["yes", "no", ModelError("Down.")])
    (result,) = project.run(mode="live", model=model, repeat=3, threshold=threshold).results
    assert result.status == status


@pytest.mark.parametrize(
    ("keys", "read_only", "ran", "status"),
    [
        ({}, False, [], "failed"),
        ({"mocks": {"wipe": {"returns": 1}}}, False, [], "passed"),
        ({"real": "wipe"}, False, [1], "passed"),
        ({}, True, [1], "passed"),
    ],
)
@pytest.mark.parametrize("by_hook", [False, True])
def test_a_live_model_changes_nothing_unasked(project, keys, read_only, ran, status, by_hook):
    done = []
    wipe = tool(lambda: done.append(1), name="wipe", read_only=read_only)
    hook = (lambda ctx: ctx.call_tool(wipe)) if by_hook else None
    agent = Agent("desk", tools=[wipe], before_reasoning=hook)
    steps = ["Done."] if by_hook else [call("wipe"), "Done."]
    outcome = play(project, steps, turn(expect={"calls": "wipe"}), agent=agent, keys=keys)
    assert (outcome.status, done) == (status, ran)


def user_says(message):
    return json.dumps({"done": not message, "message": message})


@pytest.mark.parametrize(
    ("max_turns", "excluded", "status", "replies"),
    [
        (8, "free", "passed", ["Which tea?", "Five."]),
        (8, "which", "failed", ["Which tea?", "Five."]),
        (1, "free", "failed", ["Which tea?"]),
    ],
)
def test_a_simulated_user_talks_until_the_goal_is_met(
    project, max_turns, excluded, status, replies
):
    user = {"goal": "Learn the price of sencha.", "max_turns": max_turns}
    expect = {"calls": "price", "reply": {"contains": "five", "excludes": excluded}}
    project.scenario({"user": user, "expect": expect}, mocks={"price": {"returns": 5}})
    model = ScriptedModel(["Which tea?", call("price", tea="sencha"), "Five."])
    person = ScriptedModel(map(user_says, ["How much?", "Sencha.", ""]))
    (result,) = project.run(mode="record", model=model, user_model=person).results
    assert (result.status, result.outcomes[0].replies) == (status, replies)
    assert "Learn the price" not in str(model.requests)
    if status == "passed":
        asked = json.loads(person.requests[1].messages[-1].text)
        assert asked["conversation"] == [{"user": "How much?", "assistant": "Which tea?"}]
        assert project.run().results[0].outcomes[0].replies == replies
    else:
        assert "needs a model" in project.run().results[0].error


def test_each_model_named_is_run_and_reported(project):
    project.scenario(turn(expect={"calls": "price"}), real="price")
    with Loopback(Call("price", tea="sencha"), "Five.", "No idea.") as server:
        models = "-m", "openai-chat:a", "-m", "openai-chat:b"
        done = server.cuecard("test", *models, "--jobs", 1, "--json")
    results = json.loads(done.stdout)["results"]
    assert [(r["model"], r["status"]) for r in results] == [
        ("openai-chat:a", "passed"),
        ("openai-chat:b", "failed"),
    ]
    assert results[0]["outcomes"][0]["transcript"] == [{"user": "Hi", "reply": "Five."}]
    assert results[0]["usage"]["input"] > 0
