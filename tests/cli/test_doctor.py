"""`cuecard doctor`, against a server that plays a model with chosen faults."""

import json
import re

import pytest

from cuecard.cli import doctor
from tests import loopback
from tests.loopback import Call, Fail

ANSWERS = {"France": "Paris", "banana": "Yellow", "planet": "Earth"}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def playing(*faults):
    def reply(body):
        messages = body["messages"]
        whole, last = " ".join(map(text_of, messages)), messages[-1]
        results = [text_of(message) for message in messages if message["role"] == "tool"]
        if "stream_options" in body and "no usage" in faults:
            return Fail(400, "Unknown field stream_options")
        if "locker" in whole and "no tools" not in faults:
            return results[0] if results else Call("locker_code", order_id="A-17")
        if "kilograms" in whole:
            return '{"city": "Oslo", "kilograms": 7}'
        if not (word := re.search(r"code word (\w+)", whole)):
            return "One two three"
        if last["role"] == "system" and "echoes late" in faults:
            return word[1]
        answer = results[0] if results else next(ANSWERS[key] for key in ANSWERS if key in whole)
        forgets = last["role"] == "system" and results and "forgets late" in faults
        return answer if forgets else f"{answer} {word[1]}"

    return reply


@pytest.fixture
def examine(cli, server, monkeypatch):
    def run(model, *faults, cached=90):
        monkeypatch.setitem(loopback.USAGE, "prompt_tokens_details", {"cached_tokens": cached})
        monkeypatch.setattr(doctor, "CACHE_SECONDS", 0)
        server.default = playing(*faults)
        done = cli("doctor", "-m", f"openai-chat:{model}", "--json")
        report = json.loads(done.stdout)
        others = {c["check"]: c["status"] for c in report["checks"] if c["status"] != "ok"}
        return done.exit_code, others, report["set"]

    return run


def test_a_sound_model_with_a_right_profile(examine, server):
    assert examine("gpt-4.1") == (0, {}, {})
    assert len(server.requests) == 25


def test_the_cost_comes_first_and_the_advice_last(cli, server):
    server.default = playing()
    lines = cli("doctor", "-m", "openai-chat:gpt-6.2-sol").output.splitlines()
    assert re.search(r"about 25 calls.*\$0\.\d\d", lines[0])
    assert "set_profile('openai-chat:gpt-6.2-sol', late_system=True)" in lines[-2]


@pytest.mark.parametrize("fault", ["forgets late", "echoes late"])
def test_a_late_message_that_is_not_obeyed(examine, fault):
    assert examine("gpt-4.1", fault) == (0, {"guidance: late": "note"}, {"late_system": False})


def test_failures_are_named_and_the_checks_go_on(examine):
    code, others, advice = examine("gpt-5.6-sol", "no tools", "no usage", cached=0)
    assert (code, advice) == (1, {"stream_usage": False})
    assert others == dict.fromkeys(
        ["tool round trip", "cache, second call", "cache, second session"], "failed"
    )


def test_a_wrong_key_ends_it_at_once(cli, server):
    server.default = Fail(401, "Bad key")
    done = cli("doctor")
    assert done.exit_code == 1 and "Check the API key" in done.stderr and len(server.requests) == 1


def test_a_model_that_thinks_unasked_is_given_room(cli, server):
    play = playing()
    server.default = lambda body: play(body) if body["max_tokens"] > 256 else "<think>Let me"
    assert cli("doctor").exit_code == 0
