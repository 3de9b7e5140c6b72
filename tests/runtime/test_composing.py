"""What a run gives and takes, child turns, and the checks around a turn."""

import asyncio
import logging
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from cuecard import (
    Agent,
    ApprovalRequiredError,
    Model,
    ModelSettings,
    Retry,
    Runner,
    ToolContext,
    ToolError,
    tool,
)
from cuecard.core import errors
from cuecard.core.facts import Draft, Ending, InnerCall, Routing
from cuecard.core.messages import Attachment, ToolCall, Usage
from cuecard.models import Reply
from cuecard.sessions import open_store
from cuecard.testing import ScriptedModel, call
from tests.runtime.helpers import (
    Puppet,
    answer,
    assert_well_formed,
    collect,
    facts,
    of_type,
    results,
    scripted,
    stored,
    told,
)


@dataclass
class Grade:
    passed: bool
    why: str = ""


def ping():
    return "pong"


async def test_run_gives_the_last_agents_answer_and_run_turn_the_rest():
    writer = Agent("writer")
    judge = Agent(
        "judge",
        output_type=Grade,
        sub_agents=[writer],
        after_reasoning=lambda c: c.transfer("writer"),
    )
    runner, _ = scripted(judge, '{"passed": true}', ["One moment.", call("x")], "The report")
    turn = await runner.run_turn("Go")
    assert (turn.output, turn.agent) == ("The report", "writer")
    assert turn.text == '{"passed": true}\n\nOne moment.\n\nThe report'
    assert list(turn.messages) == list((await stored(runner, turn.session_id)).messages)
    assert turn.usage == (await runner.status(turn.session_id)).usage != Usage()
    assert turn.cost is None


async def test_a_turn_knows_its_cost():
    model = Puppet()
    model.name = "openai:gpt-4o"
    turn = await Runner(Agent("a", tools=[ping]), model=model).run_turn("/ping")
    assert turn.cost == pytest.approx(2 * (10 * 2.5 + 10) / 1e6)


async def test_a_typed_answer_that_never_came_is_an_error():
    agent = Agent("a", output_type=Grade, tools=[tool(lambda ctx: ctx.escalate(), name="help")])
    turn = await scripted(agent, call("help"))[0].run_turn("Hi")
    with pytest.raises(errors.AnswerError, match="ended before 'a'"):
        turn.output  # noqa: B018


async def test_a_run_can_change_the_model_and_some_settings():
    other = ScriptedModel(["Other"])
    runner, _ = scripted(Agent("a", settings=ModelSettings(seed=1, max_tokens=9)))
    assert await runner.run("Hi", model=other, settings=ModelSettings(max_tokens=5)) == "Other"
    assert other.requests[0].settings == ModelSettings(seed=1, max_tokens=5)


CALLED = {"id": "c1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Up?"},
    {"role": "assistant", "content": None, "tool_calls": [CALLED]},
    {"role": "tool", "tool_call_id": "c1", "content": "pong"},
]


@pytest.mark.parametrize(
    "more", [[], [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Now?"}]]
)
async def test_a_run_starts_from_a_chat_completions_history(more):
    runner, model = scripted(Agent("a", tools=[ping]), "Up.")
    turn = await runner.run_turn([*HISTORY, *more])
    assert (turn.output, turn.text) == ("Up.", "Up.")
    assert results(model.requests[0].messages) == [("ping", "done")]
    assert_well_formed(model.requests[0].messages)


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        (HISTORY[:2], "'c1' to ping is not followed by its result"),
        ([*HISTORY[:2], HISTORY[0]], "'c1' to ping is not followed by its result"),
        ([HISTORY[0], HISTORY[2]], r"messages\[1\] answers no call"),
        (HISTORY[1:], "must end with a user message"),
    ],
)
async def test_a_history_with_a_gap_is_refused(messages, said):
    with pytest.raises(errors.ConfigError, match=said):
        await scripted(Agent("a"))[0].run(messages)


async def test_a_child_sees_only_its_input_and_shares_the_rest():
    def note(ctx):
        ctx.state["notes"].append(ctx.deps)

    judge = Agent("judge", "JUDGE", tools=[note], output_type=Grade)

    async def review(ctx):
        notes = ctx.state["notes"]
        grade = await ctx.run(judge, "The draft")
        notes.append(grade.why)

    steps = call("review"), call("note"), '{"passed": false, "why": "long"}', "Done"
    runner, model = scripted(Agent("a", tools=[review]), *steps)
    seen = []

    def watch(tool, arguments, ctx):
        seen.append(tool.name)
        return tool.run(arguments, ctx)

    events = await collect(runner, state={"notes": []}, deps="db", trace=True, call_tool=watch)
    assert answer(events) == "Done"
    assert [m.text for m in model.requests[1].messages] == ["The draft"]
    assert [m.text for m in model.requests[3].messages] == ["Hi", "", ""]
    assert [e.agent for e in of_type(events, "call")] == ["a", "judge", "judge", "a"]
    assert seen == ["review", "note"]
    assert (await stored(runner)).state == {"notes": ["db", "long"]}
    assert (await runner.status("s")).usage == sum(
        [e.usage for e in of_type(events, "usage")], Usage()
    )


@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"token_budget": 30}])
async def test_children_count_against_the_turns_limits(limit):
    async def for_ever(ctx):
        while True:
            await ctx.run(Agent("child"), "More")

    with pytest.raises(errors.LimitError):
        await Runner(Agent("a", before_reasoning=for_ever, model=Puppet()), **limit).run("Hi")


async def test_cancelling_a_turn_cancels_its_children():
    began = asyncio.Barrier(3)

    async def hang():
        await began.wait()
        await asyncio.Event().wait()

    async def fan_out(ctx):
        await asyncio.gather(*[ctx.run(Agent("child", tools=[hang]), "/hang") for _ in "ab"])

    runner = Runner(Agent("a", tools=[fan_out]), model=Puppet())
    before = asyncio.all_tasks()
    task = asyncio.create_task(runner.run("/fan_out", session_id="s"))
    await began.wait()
    task.cancel()
    await asyncio.wait([task])
    assert asyncio.all_tasks() == before
    assert [status for _, status in results((await stored(runner)).messages)] == ["interrupted"] * 3
    assert [fact.status for fact in await facts(runner, Ending)] == ["cancelled"]


async def test_delegates_of_one_reply_run_side_by_side_and_do_not_see_each_other():
    barrier = asyncio.Barrier(5)

    class Meeting(Model):
        async def stream(self, request):
            await barrier.wait()
            yield " ".join(message.text[-1] for message in request.messages)
            yield Reply()

    lead = ScriptedModel([[call("ask_b", request=str(n)) for n in range(5)], "ok"])
    await Runner(Agent("a", tools=[Agent("b", model=Meeting())], model=lead)).run("Q")
    assert [m.text for m in lead.requests[1].messages[2:]] == [f"Q {n}" for n in range(5)]


async def test_a_delegate_can_end_the_turn_for_its_caller():
    helper = Agent("b", tools=[tool(lambda ctx: ctx.escalate("stuck"), name="help")])
    runner, _ = scripted(
        Agent("a", tools=[helper]), call("ask_b"), call("help"), on_escalate=lambda *_: True
    )
    assert (await collect(runner))[-1].reason == "stuck"
    assert (await runner.status("s")).status == "human"
    assert [(f.agent, f.kind) for f in await facts(runner, Routing)] == [
        ("a", "delegate"),
        ("b", "escalate"),
    ]


async def test_delegation_has_a_depth():
    async def again(ctx):
        await ctx.run(agent, "Again")

    agent = Agent("a", before_reasoning=again)
    with pytest.raises(errors.LimitError, match="more than 8 deep"):
        await scripted(agent)[0].run("Hi")


@pytest.mark.parametrize("is_async", [True, False])
async def test_progress_reaches_the_caller_while_the_tool_runs(is_async):
    heard = threading.Event()

    def work(ctx):
        ctx.progress("half")
        return heard.wait(20)

    async def work_async(ctx):
        return await asyncio.to_thread(work, ctx)

    runner, model = scripted(
        Agent("a", tools=[tool(work_async if is_async else work, name="w")]), call("w"), "ok"
    )
    async for event in runner.stream("Hi"):
        if event.type == "progress":
            assert (event.text, event.call_id) == ("half", "call_1_0")
            heard.set()
    assert model.requests[1].messages[-1].text == "true"


async def test_a_typed_answer_comes_in_parts_while_it_streams():
    events = await collect(
        scripted(Agent("a", output_type=Grade), '{"why": "too long by far", "passed": false}')[0]
    )
    values = [event.value for event in of_type(events, "partial")]
    assert values[:2] == [{"why": "too"}, {"why": "too long"}]
    assert values[-1] == {"why": "too long by far", "passed": False}
    events = await collect(scripted(Agent("a", output_type=list[int]), '{"value": [1, 2, 3]}')[0])
    assert [event.value for event in of_type(events, "partial")] == [[1], [1, 2], [1, 2, 3]]


async def test_check_answer_gets_the_value_and_the_model_sees_what_to_mend():
    def check(ctx, grade):
        return Grade(True, grade.why.upper()) if grade.why else Retry("Say why.")

    steps = '{"passed": true}', '{"passed": true, "why": "fine"}', '{"passed": true, "why": "x"}'
    runner, model = scripted(Agent("a", output_type=Grade, check_answer=check), *steps)
    events = await collect(runner)
    assert (of_type(events, "output")[0].value, of_type(events, "partial")) == (
        Grade(True, "FINE"),
        [],
    )
    assert model.requests[1].messages[1].text == steps[0]
    assert told(model.requests[1]).endswith("Say why.")
    await collect(runner)
    assert [m.text for m in model.requests[2].messages] == [
        "Hi",
        '{"passed":true,"why":"FINE"}',
        "Hi",
    ]
    assert [fact.text for fact in await facts(runner, Draft)] == [steps[0]]


async def test_check_input_runs_once_a_turn_whoever_is_active_and_the_model_never_sees_a_refusal():
    checked = []

    async def on_topic(ctx, text):
        checked.append(text)
        return (
            None if (await ctx.run(Agent("guard", output_type=Grade), text)).passed else "No poems."
        )

    yes, no = '{"passed": true}', '{"passed": false}'
    desk = Agent("desk", sub_agents=[Agent("billing")], check_input=on_topic)
    runner, model = scripted(desk, yes, call("transfer_to_billing"), "Paid.", no, yes, "Welcome.")
    assert await runner.run("Bill?", session_id="s") == "Paid."
    refused = await runner.run_turn("A poem", session_id="s")
    assert (refused.output, refused.refused) == ("No poems.", True)
    assert await runner.run("Thanks", session_id="s") == "Welcome."
    assert checked == ["Bill?", "A poem", "Thanks"]
    assert "poem" not in repr(model.requests[-1].messages)


async def test_a_refusal_is_no_typed_answer_and_false_is_no_refusal():
    with pytest.raises(errors.InputRefusedError, match="Not that"):
        await scripted(Agent("a", output_type=Grade, check_input=lambda c, t: "Not that."))[0].run(
            "Hi"
        )
    with pytest.raises(errors.ConfigError, match="check_input returned False"):
        await scripted(Agent("a", check_input=lambda c, t: False))[0].run("Hi")


async def test_calls_that_code_makes_are_recorded_with_their_parent():
    inner = tool(lambda n, ctx: ctx.state.update(seen=n) or ctx.parent_call_id, name="inner")
    runner, _ = scripted(
        Agent("a", before_reasoning=lambda ctx: ctx.call_tool(inner, {"n": 1})), "ok"
    )
    [event] = of_type(await collect(runner), "tool_result")
    [fact] = await facts(runner, InnerCall)
    assert fact.parent_call_id == event.parent_call_id == fact.result != ""
    assert (fact.name, fact.arguments, fact.changed) == ("inner", '{"n":1}', {"seen": 1})


async def test_an_exceptions_text_goes_to_the_log_and_not_to_the_model(caplog):
    def connect():
        raise OSError("postgres://app:hunter2@db")

    async def outer(ctx):
        await ctx.call_tool(tool(connect))

    def explain():
        raise ToolError("Try later.")

    runner, model = scripted(
        Agent("a", tools=[outer, explain]), [call("outer"), call("explain")], "ok"
    )
    events = await collect(runner)
    assert [m.text for m in model.requests[1].messages[2:]] == [
        "Error: the tool failed with OSError.",
        "Error: Try later.",
    ]
    assert "hunter2" not in repr((events, await facts(runner)))
    [logged] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "hunter2" in str(logged.exc_info[1])


class Sequence(Model):
    def __init__(self, *replies):
        self.replies = list(replies)

    async def stream(self, request):
        self.request = request
        for piece in self.replies.pop(0):
            yield piece


async def test_a_call_that_was_cut_off_never_runs():
    calls = ToolCall("1", "ping", "{}"), ToolCall("2", "ping", "")
    model = Sequence([Reply(calls=calls, truncated=True)], ["ok", Reply()])
    await Runner(Agent("a", tools=[ping]), model=model).run("Hi")
    assert results(model.request.messages) == [("ping", "done"), ("ping", "not_started")]


async def test_an_empty_reply_gets_one_more_try():
    runner = Runner(Agent("a"), model=Sequence([Reply()], ["ok", Reply()], [Reply()], [Reply()]))
    assert await runner.run("Hi") == "ok"
    with pytest.raises(errors.ModelError, match="empty reply twice"):
        await runner.run("Hi")


async def test_a_turn_can_be_taken_again_unless_it_changed_something():
    runner, model = scripted(Agent("a", tools=[ping]), "Poor", call("ping"), "Better", "Best")
    for redo in (False, True, True):
        await collect(runner, redo=redo)
    assert [len(request.messages) for request in model.requests] == [1, 1, 3, 5]


async def test_a_run_that_nobody_can_go_on_with_leaves_nothing_in_the_runners_own_store():
    agent = Agent("a", tools=[tool(ping, confirm=True)])
    runner = Runner(agent, model=Puppet())
    await runner.run("Hi", state={"app:n": 1})
    assert [event async for event in runner.stream("Hi")]
    assert await runner.session_service.list_sessions() == []
    assert await runner.session_service.get_shared_state(app_name="a") == {"app:n": 1}
    with pytest.raises(ApprovalRequiredError) as paused:
        await runner.run("/ping")
    approvals = {paused.value.approval.call_id: True}
    assert await runner.run(session_id=paused.value.session_id, approvals=approvals) == "pong"
    given = Runner(agent, model=Puppet(), session_service=open_store("memory"))
    await given.run("Hi")
    assert len(await given.session_service.list_sessions()) == 1


def test_run_sync_stays_on_its_thread_and_keeps_its_loop():
    loops = set()

    async def balance(ctx: ToolContext):
        loops.add(asyncio.get_running_loop())
        return ctx.deps.execute("select 12.5").fetchone()[0]

    runner = Runner(Agent("a", tools=[balance]), model=Puppet())

    def twice():
        return [runner.run_sync("/balance", deps=sqlite3.connect(":memory:")) for _ in "ab"]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(twice).result() == twice() == ["12.5"] * 2
    assert sorted(loop.is_closed() for loop in loops) == [False, True]


@pytest.mark.parametrize("where", ["instruction", "before_reasoning"])
@pytest.mark.parametrize("in_loop", [False, True])
def test_one_callers_exit_breaks_no_other(where, in_loop):
    def both():
        with pytest.raises(SystemExit):
            Runner(Agent("a", **{where: lambda ctx: sys.exit(2)}), model=Puppet()).run_sync("Hi")
        return Runner(Agent("b"), model=Puppet()).run_sync("Hello")

    async def as_in_a_notebook():
        return both()

    assert (asyncio.run(as_in_a_notebook()) if in_loop else both()) == "Hello"


async def test_deps_are_required_where_typed_and_can_come_from_json():
    runner, _ = scripted(Agent("a", deps_type=Grade))
    with pytest.raises(errors.ConfigError, match="needs deps of type Grade"):
        await runner.run("Hi")
    assert runner.deps_from({"passed": True}) == Grade(True)
    with pytest.raises(errors.ConfigError, match="passed"):
        runner.deps_from({})
    loose = Runner(Agent("a")).deps_from({"items": 2})
    assert loose.items == loose["items"] == 2


async def test_the_version_follows_what_was_written_and_not_the_values():
    def version(instruction="Help {name}.", **more):
        return Runner(Agent("a", instruction, **more)).version

    versions = [
        version(),
        version("Help {name}!"),
        version(lambda ctx: "One"),
        version(lambda ctx: "Two"),
        version(guidance="Now"),
        version(tools=[ping]),
        version(tools=[tool(ping, description="Ask.")]),
        version(settings=ModelSettings(seed=1)),
        version(output_type=Grade),
        version(planning=True),
        version(sub_agents=[Agent("b", "B")]),
        version(sub_agents=[Agent("b", "C")]),
    ]
    assert len(set(versions)) == len(versions)
    runner, _ = scripted(Agent("a", "Help {name}."), "1", "2")
    for name in ("Ada", "Bo"):
        [made] = of_type(await collect(runner, state={"name": name}, trace=True), "call")
        assert made.record.version == versions[0]


def no_poems(ctx, text):
    return "No poems." if "poem" in text else None


@pytest.mark.parametrize("entry", [None, "b"])
async def test_a_sub_agents_check_runs_before_the_turn_reaches_it(entry):
    agent = Agent("a", sub_agents=[Agent("b", check_input=no_poems)], entry=entry)
    assert await scripted(agent, call("transfer_to_b"))[0].run("A poem") == "No poems."


async def test_nothing_gets_past_a_check_beside_the_message_or_in_its_files():
    runner, model = scripted(Agent("a", check_input=no_poems), "ok")
    messages = [{"role": "user", "content": text} for text in ("A poem", "See above")]
    assert answer(await collect(runner, messages, files=[Attachment("ode", "O!")])) == "No poems."
    await collect(runner)
    assert "ode" not in told(model.requests[0]).replace("code", "")


async def test_a_message_whose_check_was_cancelled_is_never_seen():
    async def check(ctx, text):
        await asyncio.sleep(60 * (text == "Unchecked"))

    runner, model = scripted(Agent("a", check_input=check), "ok")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runner.run("Unchecked", session_id="s"), 0.01)
    await collect(runner)
    assert [message.text for message in model.requests[0].messages] == ["Hi"]


@pytest.mark.parametrize(("key", "charges"), [("k", 1), (None, 2)])
async def test_a_request_that_is_sent_again_after_its_hook_ran_is_seen_once(key, charges):
    charged = []
    charge = tool(lambda: charged.append(1), name="charge")
    agent = Agent("a", before_reasoning=lambda ctx: ctx.call_tool(charge))
    runner, model = scripted(agent, errors.ModelError("down"), "ok")
    with pytest.raises(errors.ModelError):
        await collect(runner, idempotency_key=key)
    await collect(runner, idempotency_key=key)
    assert ([m.text for m in model.requests[1].messages], len(charged)) == (["Hi"], charges)


async def test_explain_goes_on_past_a_hook_that_needs_a_childs_answer():
    async def research(ctx):
        ctx.state["why"] = (await ctx.run(Agent("judge", output_type=Grade), "Well?")).why

    prompt = await Runner(Agent("a", "Write.", before_reasoning=research)).explain()
    assert (prompt.text.endswith("Write."), prompt.skipped) == (True, ("judge",))


@pytest.mark.parametrize("way", ["ask_b", "fan_out"])
async def test_a_sequential_tool_runs_alone_among_agents_side_by_side(way):
    log = []

    @tool(sequential=True)
    async def edit():
        log.append("in")
        await asyncio.sleep(0.002)
        log.append("out")

    @tool(sequential=True)
    async def fan_out(ctx):
        await asyncio.gather(*[ctx.run(worker, "Go") for _ in "ab"])

    def work(request):
        return "ok" if results(request.messages) else call("edit")

    worker = Agent("b", tools=[edit], model=ScriptedModel([work] * 4))
    lead = ScriptedModel([[call(way)] * (2 if way == "ask_b" else 1), "ok"])
    await Runner(Agent("a", tools=[worker, fan_out], model=lead)).run("Hi")
    assert log == ["in", "out"] * 2


async def test_a_delegates_or_a_childs_error_does_not_carry_the_suffix_away(caplog):
    async def consult(ctx):
        await ctx.run(Agent("child"), "Well?")

    error = errors.ContextOverflowError("Too long: SUFFIXTEXT")
    agent = Agent("a", tools=[Agent("b"), consult])
    runner, _ = scripted(agent, call("ask_b"), error, call("consult"), error, "ok")
    await collect(runner, suffix="SUFFIXTEXT")
    assert "ContextOverflowError" in caplog.text
    assert "SUFFIXTEXT" not in repr(((await stored(runner)).messages, caplog.text))


async def test_a_delegates_transfer_does_not_change_who_keeps_the_session():
    helper = Agent("b", sub_agents=[Agent("c")])
    steps = call("ask_b"), call("transfer_to_c"), errors.ModelError("down")
    runner, _ = scripted(Agent("a", tools=[helper]), *steps)
    with pytest.raises(errors.ModelError):
        await collect(runner)
    assert (await runner.status("s")).active_agent is None


@pytest.mark.parametrize("key", ["note", "temp:note"])
async def test_feedback_does_not_follow_a_transfer(key):
    def check(ctx, text):
        return Retry(ctx.state[key])

    agent = Agent("a", sub_agents=[Agent("b", "B")], check_answer=check)
    runner, model = scripted(agent, "bad", call("transfer_to_b"), "ok")
    await collect(runner, state={key: "FEEDBACK"})
    assert ["FEEDBACK" in told(request) for request in model.requests] == [False, True, False]


async def test_explain_takes_files_without_a_message():
    prompt = await Runner(Agent("a")).explain(files=[Attachment("notes", "Hello")])
    assert '["notes"]' in prompt.text


@pytest.mark.parametrize(
    ("leave", "asked", "shown"),
    [
        (lambda ctx: ctx.transfer("b"), None, "B"),
        (lambda ctx: ctx.transfer("b"), "a", "A"),
        (lambda ctx: ctx.escalate("why"), None, "A"),
        (lambda ctx: ctx.end_session(), None, "A"),
    ],
)
async def test_explain_follows_a_hooks_transfer_unless_an_agent_is_named(leave, asked, shown):
    agent = Agent("a", "A", before_reasoning=leave, sub_agents=[Agent("b", "B")])
    sections = (await Runner(agent).explain(agent=asked)).sections
    assert [s.text for s in sections if s.name == "instruction"] == [shown]


@pytest.mark.parametrize("value", [7, {"a": 1}, ["text"]])
async def test_an_instruction_function_that_gives_no_text_is_named(value):
    runner, _ = scripted(Agent("a", lambda ctx: value), "unused")
    with pytest.raises(errors.ConfigError, match=r"test_composing.py:\d+: .* must return text"):
        await runner.run("Hi")


async def test_a_check_can_be_given_the_conversation():
    async def screen(ctx, text):
        verdict = await ctx.run(Agent("screener"), ctx.session.conversation)
        return None if verdict == "fine" else "No."

    def look(ctx) -> str:
        return ctx.session.conversation[-1]["content"]

    agent = Agent("desk", tools=[look], check_input=screen)
    runner, model = scripted(agent, "fine", ["Hm.", call("look")], "Red?", "bad", "fine", "Red.")
    for text in ("A bike", "A poem", "The first"):
        await runner.run(text, session_id="s")
    assert [m.text for m in model.requests[-2].messages] == ["A bike", "Hm.", "Red?", "The first"]
    assert model.requests[2].messages[-1].text == "A bike"
    shown = [m.text for m in (await stored(runner)).messages if getattr(m, "shown", False)]
    assert shown == ["Hm.", "Red?", "No.", "Red."]


async def test_the_conversation_lacks_what_a_provider_refuses_and_ends_with_the_latest_message():
    class Prudish(Puppet):
        async def stream(self, request):
            if len(request.messages) > 1 and request.messages[0].text == "Rude":
                raise errors.ContentRefusedError("No.")
            yield "Fine."
            yield Reply()

    seen = []
    agent = Agent("desk", check_input=lambda ctx, text: seen.append(ctx.session.conversation))
    runner = Runner(agent, model=Prudish())
    picture = [{"type": "image_url", "image_url": "https://example.com/a.png"}]
    for message in ("Rude", "Polite", [{"role": "user", "content": picture}]):
        await runner.run(message, session_id="s")
    assert [each["content"] for each in seen[-1]] == ["Fine.", "Polite", "Fine.", "[no text]"]


async def test_one_error_names_the_missing_keys_of_the_instruction_and_all_guidance():
    agent = Agent("desk", "{a} {b} {c}", guidance=["{c}", "{d} {e?}"])
    with pytest.raises(errors.MissingStateError, match=r"not set: c, a, d\."):
        await Runner(agent).explain(state={"b": 1})


async def test_runners_of_one_agent_share_its_converted_tools():
    def look() -> str:
        return "Nothing."

    agent = Agent("desk", tools=[look])
    [first], [second] = await Runner(agent).tools(), await Runner(agent).tools()
    assert first is second
