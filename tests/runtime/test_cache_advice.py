"""The advice names what missed the cache, where it was written, and the edit that saves it."""

import pytest
from msgspec.structs import replace

from cuecard import Agent, Runner, load_agent
from cuecard.core.files import Location
from cuecard.core.messages import ToolSpec, Usage
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.prompt.template import Template
from cuecard.runtime.cache_advice import advise, advise_stored, advise_template
from cuecard.sessions.base import SessionKey
from cuecard.testing import ScriptedModel

POLICY = "".join(f"Rule {number}: be kind to customer {number}.\n" for number in range(400))
CLAUDE = "anthropic:claude-sonnet-4-6"


class Program:
    def __init__(self, agent, late_system=False):
        model = ScriptedModel(["ok"] * 20, late_system=late_system)
        model.name = "anthropic:claude-sonnet-5-6" if late_system else CLAUDE
        self.runner, self.notices = Runner(agent, model=model), []

    async def run(self, session="s", suffix=None, **state):
        async for event in self.runner.stream("Hi", session_id=session, state=state, suffix=suffix):
            if event.type == "notice":
                self.notices.append(event.message)

    async def advice(self, session="s"):
        store, key = self.runner.session_service, SessionKey("a", None, session)
        return await advise_stored(store, key, await store.get_calls(**key._asdict()))


async def test_a_placeholder_that_changes_is_named_with_its_line_and_cost(tmp_path):
    (path := tmp_path / "a.md").write_text(
        f"---\nname: a\n---\nFor {{who}}.\nAt {{now}}.\n{POLICY}"
    )
    program = Program(load_agent(path))
    for minute in range(12):
        await program.run(now=minute, who="Ada")
    (advice,) = await program.advice()
    assert (advice.cause, advice.name, advice.source.line) == ("changed", "{now}", 5)
    assert advice.calls == tuple(range(2, 13))
    assert advice.tokens == pytest.approx(11 * len(POLICY) / 4, rel=0.05)
    assert advice.cost == pytest.approx(advice.tokens * (3 - 0.3) / 1e6)
    assert "`guidance`" in advice.edit and 'placement="user"' in advice.edit
    (notice,) = program.notices
    assert "a.md:5: {now} changed" in notice and "$" in notice and advice.edit in notice


async def test_a_little_waste_gets_no_notice():
    program = Program(Agent("a", "It is {now}.\n" + POLICY))
    for minute in (1, 1, 2, 2, 2, 2):
        await program.run(now=minute)
    assert not program.notices and (await program.advice())[0].calls == (3,)


async def test_the_edit_that_it_gives_ends_the_waste():
    for late_system, placement in [(True, "auto"), (False, "user")]:
        program = Program(Agent("a", POLICY, guidance="{now}", placement=placement), late_system)
        for minute in range(12):
            await program.run(now=minute)
        assert not program.notices and not any(advice.edit for advice in await program.advice())


async def test_a_function_is_named():
    def prompt(ctx):
        return f"{POLICY}{ctx.state['now']}"

    program = Program(Agent("a", prompt))
    for minute in range(2):
        await program.run(now=minute)
    (advice,) = await program.advice()
    assert "prompt()" in advice.name and advice.source.file.endswith("test_cache_advice.py")


async def test_one_off_text_is_named_but_not_shown():
    program = Program(Agent("a", POLICY + "PIN {temp:pin}"))
    for pin in ("SECRET-1", "SECRET-1", "SECRET-2"):
        await program.run(**{"temp:pin": pin})
    await program.run(suffix="SECRET-3", **{"temp:pin": "SECRET-2"})
    advice = await program.advice()
    assert {(a.name, a.calls) for a in advice} == {("{temp:pin}", (3,)), ("suffix", (4,))}
    assert "SECRET" not in str([a.to_json() for a in advice])


@pytest.mark.parametrize("first", [True, False])
async def test_a_value_for_each_session_matters_only_ahead_of_shared_text(first):
    program = Program(Agent("a", "For {who}.\n" + POLICY if first else POLICY + "For {who}."))
    for who in "abcdef":
        await program.run(who, who=who)
    advice = await program.advice("f")
    assert [(a.cause, a.name) for a in advice] == [("differs", "{who}")] * first
    assert all(a.tokens == pytest.approx(len(POLICY) / 4, rel=0.02) for a in advice)
    assert len(program.notices) == first


TOOL = ToolSpec("refund", "Refund.", {}, source=Location("tools.py", 7))
FIRST = CallRecord(1, Prompt((Section("instruction", "", POLICY),)), CLAUDE, 0, usage=Usage(9000))
FIRST = replace(FIRST, version="1")
MISSED = replace(FIRST, head="kept", time=10, usage=Usage(9100, cache_write=9100))
WITH_TOOL = replace(FIRST.prompt, tools=("refund",), specs=(TOOL,))


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"model": "openai:gpt-6.1-sol"}, "model", f"from {CLAUDE} to openai:gpt-6.1-sol"),
        ({"prompt": WITH_TOOL}, "tools", "tools.py:7: The tools on offer changed (refund)"),
        ({"time": 600}, "pause", 'set cache="long"'),
        ({"time": 7200}, "pause", "longer than the 5 minutes"),
        ({"head": "first"}, "history", "summarised"),
    ],
)
def test_other_causes(change, cause, words):
    (advice,) = advise([FIRST, replace(MISSED, **change)])
    assert (advice.cause, advice.tokens, advice.calls) == (cause, 9000, (2,))
    assert words in str(advice)


@pytest.mark.parametrize("change", [{"time": 600}, {"prompt": WITH_TOOL}, {"error": "down"}])
def test_what_the_provider_read_back_is_no_miss(change):
    assert advise([FIRST, replace(MISSED, usage=Usage(9100, cache_read=9000), **change)]) == []


@pytest.mark.parametrize(("long", "price"), [(0, 3.75), (9100, 6)])
def test_a_write_that_was_wasted_counts_at_its_price(long, price):
    usage = replace(MISSED.usage, cache_write_long=long)
    (advice,) = advise([FIRST, replace(MISSED, time=7200, usage=usage)])
    assert advice.cost == pytest.approx(9000 * (price - 0.3) / 1e6)


def test_a_session_that_the_first_release_began():
    old = Prompt((Section("instruction", "a.md:1", f"Hi 1.\n{POLICY}"),))
    new = Prompt((Template(f"Hi {{n}}.\n{POLICY}", Location("a.md", 4)).render({"n": 2}),))
    calls = replace(FIRST, prompt=old, version=""), replace(MISSED, prompt=new, head="first")
    (advice,) = advise(calls)
    assert (advice.cause, advice.source) == ("changed", Location("a.md", 4))


def test_a_request_below_the_minimum():
    short = replace(FIRST, prompt=Prompt((Section("instruction", "", "Hi."),)), usage=Usage(500))
    (advice,) = advise([short, replace(short, head="kept")])
    assert (advice.cause, advice.calls) == ("minimum", (1, 2)) and "1,024 tokens" in advice.problem


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("For {who} of {app:shop}.\n" + POLICY, [("differs", "{who}", 1)]),
        (POLICY + "For {who}, who is {known}.", []),
        (POLICY + "At {now}.\n{temp:x}", [("changed", "{now}", 401), ("changed", "{temp:x}", 402)]),
        ("At {now}, for {who}.", []),
    ],
)
def test_advice_from_a_template_alone(text, expected):
    template = Template(text, Location("a.md", 1), lines=tuple(range(1, text.count("\n") + 2)))
    assert [
        (a.cause, a.name, a.source.line) for a in advise_template(template.unfilled)
    ] == expected


def test_advice_on_a_clock_does_not_promise_that_guidance_is_enough():
    (advice,) = advise_template(Template(POLICY + "At {now}.").unfilled)
    assert "`guidance`" in advice.edit and 'placement="user"' in advice.edit


async def test_a_function_that_joins_a_customer_to_fixed_text_is_named():
    def prompt(ctx):
        return f"{POLICY}For {ctx.state['who']}."

    program = Program(Agent("a", prompt))
    for who in "abcdef":
        await program.run(who, who=who)
    (advice,) = await program.advice("f")
    assert (advice.cause, advice.name) == ("differs", "prompt()") and len(program.notices) == 1
    assert advice.tokens == pytest.approx(len(POLICY) / 4, rel=0.02)


async def test_sessions_that_are_far_apart_lose_nothing_to_each_other(monkeypatch):
    program = Program(Agent("a", "For {who}.\n" + POLICY))
    for hour, who in enumerate("abcdef"):
        monkeypatch.setattr("time.time", lambda now=1e9 + 3600 * hour: now)
        await program.run(who, who=who)
    (advice,) = await program.advice("f")
    assert (advice.cause, advice.tokens, program.notices) == ("differs", 0, [])


async def test_fixed_text_is_not_sent_after_the_conversation():
    program = Program(Agent("a", guidance=POLICY + "At {now}."))
    for minute in range(2):
        await program.run(now=minute)
    (advice,) = await program.advice()
    assert advice.edit.startswith("Move the fixed text of this guidance to the instruction.")


@pytest.mark.parametrize(("period", "pays"), [(1, True), (4, False)])
async def test_no_edit_is_given_that_would_cost_more_than_it_saves(period, pays):
    program = Program(Agent("a", POLICY, guidance="{document}"))
    for number in range(20):
        await program.run(document=str(number // period) * 8000)
    (advice,) = await program.advice()
    assert advice.tokens > 20_000 and bool(advice.edit) == bool(program.notices) == pays


async def test_a_model_that_obeys_a_late_message_is_not_sent_to_the_user_s():
    program = Program(Agent("a", POLICY, guidance="{now}", placement="leading"), late_system=True)
    for minute in range(2):
        await program.run(now=minute)
    assert 'placement="late"' in (await program.advice())[0].edit


async def test_one_off_text_is_not_blamed_alone_where_other_such_text_may_have_changed():
    program = Program(Agent("a", POLICY + "PIN {temp:pin}"))
    for suffix in ("One.", "Two."):
        await program.run(suffix=suffix, **{"temp:pin": "1"})
    assert (await program.advice())[0].problem.startswith("{temp:pin} or the suffix changed")


def test_a_cache_that_is_off_is_not_missed():
    off = replace(FIRST.prompt, settings={"cache": "off"})
    assert advise([replace(FIRST, prompt=off), replace(MISSED, prompt=off, time=600)]) == []


@pytest.mark.parametrize("items", [["{now}", "{who}"], ["{who}", "{now}"]])
async def test_an_item_that_moves_is_not_taken_for_its_neighbour(items):
    program = Program(Agent("a", POLICY, guidance=items), late_system=True)
    for minute in range(3):
        await program.run(now=minute, who="Ada")
    assert [(a.cause, a.calls, a.edit) for a in await program.advice()] == [("moved", (2,), "")]
