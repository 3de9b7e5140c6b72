"""The public corpus, against what Salesforce's own tools say of it."""

import json

import pytest

from cuecard import Runner
from cuecard.script import check, load_script
from cuecard.testing import ScriptedModel
from tests.script.helpers import call_with_samples

# The official errors that stop a script from running. The others concern deployment, or forbid
# what the specification allows.
REAL_ERRORS = {
    "fixtures/byon_node_accesstoken.agent": {88},
}

REJECTED = {"bare-name", "unsupported", "unknown-key", "invalid-name", "invalid-value"}


@pytest.fixture(scope="module")
def corpus(conformance):
    folder = conformance / "agent-script" / "corpus"
    records = map(json.loads, (folder / "expected.jsonl").read_text().splitlines())
    return {folder / record["file"]: record for record in records}


def test_verdicts_and_facts(corpus):
    assert len(corpus) == 305
    for path, expected in corpus.items():
        script = check(path.read_text(encoding="utf-8"))
        lines = {found.line for found in script.diagnostics if found.severity == "error"}
        assert lines == REAL_ERRORS.get(expected["file"], set()), path
        rejected = {found.code for found in script.diagnostics} & REJECTED
        assert not (expected["valid"] and rejected), path
        assert lines <= {error["line"] for error in expected["errors"]}, path
        if lines:
            continue
        topics = script.topics.values()
        keywords = {topic.keyword for topic in topics} - {"start_agent"}
        assert expected["facts"] == {
            "start_topic": script.start,
            "keyword": "both" if len(keywords) == 2 else next(iter(keywords), "none"),
            "topics": list(script.topics),
            "system_overrides": [topic.name for topic in topics if topic.system],
            "variables": list(script.variables),
            "reasoning_actions": {topic.name: list(topic.tools) for topic in topics},
        }, path


def answer_at_once():
    return lambda request: "Hello."


def try_everything():
    """Takes one route, and calls every other tool that it meets once."""
    used = set()

    def step(request):
        for tool in request.offered:
            key = "route" if tool.routes else (request.agent, tool.name)
            if key not in used:
                used.add(key)
                return call_with_samples(tool)
        return "Hello."

    return step


@pytest.mark.parametrize("behaviour", [answer_at_once, try_everything])
async def test_every_valid_file_takes_a_turn_on_mocks(corpus, behaviour):
    for path in [path for path, record in corpus.items() if record["valid"]]:
        model = ScriptedModel([behaviour()] * 50)
        runner = Runner(load_script(path, mock_actions=True), model=model, approve=lambda _: True)
        events = [event async for event in runner.stream("Hi", trace=True)]
        assert any(e.content.endswith("Hello.") or e.type in ("handover", "end") for e in events), (
            path
        )
        assert {e.branch for e in events if e.type == "branch"} <= set(runner.branches), path
