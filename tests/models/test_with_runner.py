"""The cache layout and the adapters together, judged by what each strict server would show."""

import json
from dataclasses import dataclass

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from cuecard import Agent, Runner, ToolContext
from cuecard.sessions.sqlite import SqliteSessionService
from tests.models.helpers import MODELS, ONE_PER_API, model_at, serving, strict_provider
from tests.models.strict import ANSWER, StrictProvider

FIXED = [f"Standing rule <{number}>: {'be careful, ' * 12}always." for number in range(12)]
SLOTS = (0, 4, 5, 12)  # where changing lines stand among the fixed ones
versions = st.lists(st.integers(0, 3), min_size=len(SLOTS), max_size=len(SLOTS))
suffixes = st.sampled_from([None, None, None, "One-off <first>.", "One-off <second>."])


def lines_for(versions):
    """Version 0 of a line is its absence."""
    lines = FIXED.copy()
    for slot, version in zip(reversed(SLOTS), versions, strict=True):
        lines[slot:slot] = [f"Value <{slot}> is <{version}>."] if version else []
    return lines


def a(key: str, ctx: ToolContext) -> str:
    """Change the instructions in the middle of a turn."""
    ctx.state["versions"] = ctx.state["next"]
    return "done"


def changing_agent(model):
    def guidance(context):
        return "\n".join(line for line in lines_for(context.state["versions"]) if line not in FIXED)

    return Agent("main", "\n".join(FIXED), guidance=guidance, tools=[a], model=model)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(st.lists(st.tuples(versions, st.none() | versions, suffixes), min_size=3, max_size=7))
async def test_each_current_line_is_seen_once_and_no_other(name, turns):
    async with strict_provider() as provider:
        sessions, expected = None, []
        for before, after, suffix in turns:  # a new model and runner each time, as after a restart
            agent = changing_agent(provider.model(name))
            runner = Runner(agent, session_service=sessions, append_system_prompt=suffix)
            sessions, state = runner.session_service, {"versions": before, "next": after}
            await runner.run("CALL a" if after else "Hi", session_id="s", state=state)
            expected += [(lines_for(now), suffix) for now in (before, after) if now]

    for seen, (lines, suffix) in zip(provider.seen, expected, strict=True):
        told = "\n".join(seen.instructions)
        shown = [line.strip() for line in told.splitlines() if "<" in line]
        assert sorted(shown) == sorted(line.strip() for line in [*lines, suffix] if line)
        assert told.endswith(suffix or "")
        assert set(seen.user_texts) <= {"CALL a", "Hi"}
        assert set(filter(None, [suffix])) == {
            s for s in ("One-off <first>.", "One-off <second>.") if s in json.dumps(seen.body)
        }


@pytest.mark.parametrize("name", MODELS)
async def test_the_leading_message_is_kept_where_a_late_one_is_honoured(provider, name):
    model = provider.model(name)
    runner = Runner(changing_agent(model))
    for version in (1, 2, 3, 1, 2):
        await runner.run("Hi", session_id="s", state={"versions": [version, 1, 1, 1]})
    heads = {seen.instructions[0] for seen in provider.seen[1:]}
    assert len(heads) == (1 if await model.takes_late_system() else 3)


async def test_a_session_changes_provider_between_turns(provider, tmp_path):
    for number, name in enumerate(ONE_PER_API * 3):
        sessions = SqliteSessionService(tmp_path / "sessions.db")
        runner = Runner(changing_agent(provider.model(name)), session_service=sessions)
        state = {"versions": [number % 4] * 4, "next": [1] * 4}
        assert ANSWER in await runner.run(f"{number} CALL a a", session_id="s", state=state)
    assert provider.seen[-1].user_texts == [f"{number} CALL a a" for number in range(12)]
    assert provider.seen[-1].reasoning == 5  # Gemini's own, from three turns


async def test_a_suffix_that_is_replayed_in_its_run_reaches_no_file(provider, tmp_path):
    agent = changing_agent(provider.model("anthropic:claude-opus-5-6"))
    sessions = SqliteSessionService(tmp_path / "sessions.db")
    runner = Runner(agent, session_service=sessions, append_system_prompt="SECRET-SUFFIX")
    for version in (1, 2, 3):
        state = {"versions": [version] * 4, "next": [version] * 4}
        await runner.run("CALL a", session_id="s", state=state)
    assert json.dumps(provider.seen[-1].body).count("SECRET-SUFFIX") == 2
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert b"redacted_thinking" in stored and b"SECRET-SUFFIX" not in stored


async def test_a_rejected_layout_is_rewritten_and_not_tried_again():
    strict, refused = StrictProvider(), []

    async def handler(request):
        if (await request.json())["messages"][-1]["role"] != "system":
            return await strict.handle(request)
        refused.append(request)
        return web.json_response({"error": "System message must come first"}, status=400)

    async with serving(handler) as url:
        runner = Runner(changing_agent(model_at(url, ONE_PER_API[0])))
        for version in (1, 2, 3, 1):
            assert (
                await runner.run("Hi", session_id="s", state={"versions": [version] * 4}) == ANSWER
            )
    assert len(refused) == 1


@dataclass
class Verdict:
    grounds: str


async def test_a_schema_that_cannot_be_enforced_is_a_section_of_the_prompt(provider):
    agent = Agent(name="main", output_type=Verdict, tools=[a], model=provider.model("ollama:x"))
    assert "grounds" in (await Runner(agent).explain()).text
