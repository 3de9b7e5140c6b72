"""A session goes on when its history outgrows the model, or holds what the provider refuses."""

import pytest

from cuecard import Agent, Runner
from cuecard.core.errors import ContentRefusedError, ContextOverflowError
from cuecard.testing import call
from tests.runtime.helpers import Puppet, assert_well_formed, collect, of_type, scripted, stored


def step():
    return "data " * 1200


def working(steps):
    """A model that calls `step` so often, in a window that holds four of the results."""
    done = []

    def reply(request):
        if "Write a summary" in request.system:
            return "Some steps are done."
        if request.agent == "lead":
            return call("ask_a", request="KEEP the index") if len(request.messages) == 1 else "ok"
        done.append(1)
        return call("step") if len(done) < steps else "done"

    return [reply] * 99


@pytest.mark.parametrize("delegated", [False, True])
async def test_the_request_is_kept_word_for_word_in_a_long_turn(delegated):
    agent = Agent("a", tools=[step])
    runner, model = scripted(Agent("lead", tools=[agent]) if delegated else agent, *working(12))
    model.context_window = 8000
    await collect(runner, "Migrate all, but NEVER touch invoices")
    assert len([r for r in model.requests if "Write a summary" in r.system]) > 1
    for request in [r for r in model.requests if r.agent == "a" and r.tools]:
        texts = [message.text for message in request.messages]
        assert texts.count("Migrate all, but NEVER touch invoices") == 1
        assert texts.count("[request from lead]\nKEEP the index") == delegated
        assert sum(map(len, texts)) < 8000 * 3.5
        assert_well_formed(request.messages)
    if delegated:
        assert [m.text for m in model.requests[-1].messages[1:]] == ["", "done"]


async def test_a_prompt_that_fills_the_window_is_no_reason_to_summarise():
    runner, model = scripted(Agent("a", "word " * 900), "1", "2", "3")
    model.context_window = 1000
    for _ in range(3):
        await collect(runner)
    assert len(model.requests[-1].messages) == 5


async def test_a_summary_that_did_not_help_is_not_kept():
    full = ContextOverflowError("full")
    runner, model = scripted(Agent("a"), "one", full, "Summary", full, "two")
    await collect(runner, "First")
    with pytest.raises(ContextOverflowError):
        await collect(runner, "Huge")
    await collect(runner, "Second")
    assert [m.text for m in model.requests[-1].messages] == ["First", "one", "Second"]


class Filtered(Puppet):
    banned, calls = "BAD", 0

    async def stream(self, request):
        self.calls, self.request = self.calls + 1, request
        if any(self.banned in message.text for message in request.messages):
            raise ContentRefusedError("filtered")
        async for piece in super().stream(request):
            yield piece


def page():
    return "a BAD page"


async def test_a_refused_result_is_withheld_with_a_notice_and_stays_stored():
    runner = Runner(Agent("a", tools=[page]), model=(model := Filtered()))
    [notice] = of_type(await collect(runner, "/page"), "notice")
    assert (notice.code, "'page'" in notice.message, model.calls) == ("withheld", True, 3)
    assert await runner.run("Hello", session_id="s") == "Hello"
    assert_well_formed(model.request.messages)
    assert (await stored(runner)).messages[2].text == "a BAD page"


@pytest.mark.parametrize("bad", range(0, 12, 3))
async def test_only_what_is_refused_is_withheld_from_an_old_history(bad):
    runner = Runner(Agent("a"), model=(model := Filtered()))
    for number in range(12):
        await collect(runner, f"<{number}>")
    model.banned = f"<{bad}>"
    assert await runner.run("Hello", session_id="s") == "Hello"
    withheld = [i for i, m in enumerate(model.request.messages) if m.text.startswith("[withheld")]
    assert withheld == [2 * bad, 2 * bad + 1]


async def test_a_refused_request_fails_and_costs_the_history_nothing():
    runner = Runner(Agent("a"), model=(model := Filtered()))
    await collect(runner, "One")
    with pytest.raises(ContentRefusedError):
        await collect(runner, "BAD")
    await collect(runner, "Two")
    assert [m.text for m in model.request.messages] == ["One", "One", "Two"]


async def test_every_past_call_is_recalled_as_it_was_sent():
    async def consult(ctx):
        await ctx.run(Agent("child"), "Well?")

    def lead(request):
        done = len(request.messages)
        return [call("ask_a", request="KEEP it"), call("consult")] if done % 4 == 1 else "ok"

    agent = Agent("lead", guidance="Turn {n}", tools=[Agent("a", tools=[step]), consult])
    work = working(9)[0]
    reply = lambda r: lead(r) if r.agent == "lead" else "Yes" if r.agent == "child" else work(r)  # noqa: E731
    runner, model = scripted(agent, *[reply] * 99, late_system=True)
    model.context_window = 8000
    for n in range(3):
        await collect(runner, f"Go {n}", state={"n": n})
    before, sent = await stored(runner), list(model.requests)
    assert any("[Summary" in m.text for r in sent for m in r.messages) and sent[-1].late
    for index, request in enumerate(sent):
        if "Write a summary" not in request.system:
            await runner.ask(await runner.recall("s", index))
            again = model.requests[-1]
            assert (again.system, again.late) == (request.system, request.late)
            assert (again.messages, again.offered) == (request.messages, request.offered)
    assert await stored(runner) == before


async def test_many_refused_results_are_all_withheld():
    def reply(request):
        if any("BAD" in message.text for message in request.messages):
            return ContentRefusedError("filtered")
        return [call("page")] * 9 if len(request.messages) == 1 else "ok"

    assert await scripted(Agent("a", tools=[page]), *[reply] * 99)[0].run("Hi") == "ok"


@pytest.mark.parametrize("refused", ["word7", "Summary"])
async def test_a_summary_leaves_out_what_is_refused_or_is_itself_withheld(refused):
    banned = "nothing yet"

    def reply(request):
        if any(banned in message.text.removeprefix("[Summary") for message in request.messages):
            return ContentRefusedError("filtered")
        return "Summary" if "Write a summary" in request.system else "ok"

    runner, model = scripted(Agent("a"), *[reply] * 999)
    for number in range(20):
        if number == 10:
            banned, model.context_window = refused, 2000
        assert await runner.run(f"word{number} " * 100, session_id="s") == "ok"
    assert model.requests[-1].messages[0].text.startswith("[Summary")
