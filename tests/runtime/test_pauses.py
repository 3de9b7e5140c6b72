"""Pausing for an approval and going on elsewhere gives what the `approve=` callback gives."""

import asyncio
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import msgspec
import pytest

from cuecard import (
    Agent,
    ApprovalRequiredError,
    Denial,
    Extension,
    Model,
    ModelSettings,
    Retry,
    Runner,
    ToolError,
    tool,
)
from cuecard.core.errors import ConflictError, CuecardError, ModelUnavailableError
from cuecard.core.facts import Decision
from cuecard.core.messages import ToolCall, Usage
from cuecard.models import Reply
from cuecard.sessions import open_store
from cuecard.testing import call
from tests.runtime.helpers import Puppet, collect, facts, results, scripted, stored


@dataclass
class Receipt:
    amount: int


class Dice(Model):
    """Its reply follows from the seed and all that it is sent, so any difference shows."""

    def __init__(self, seed, log, name="dice"):
        self.seed, self.log, self.name = seed, log, name

    async def stream(self, request):
        said = [(m.text, getattr(m, "calls", ())) for m in request.messages]
        sent = repr((self.name, request.agent, request.system, request.late, said))
        self.log(f"model {crc32(sent.encode())}")
        dice = random.Random(f"{self.seed} {sent}")
        if self.name == "dice" and dice.random() < 0.05:
            raise ModelUnavailableError("down")
        names = [tool.name for tool in request.offered]
        count = dice.choice([0, 0, 1, 1, 2, 3]) if names else 0
        calls = [
            ToolCall(f"c{dice.getrandbits(40)}", name, "{}")
            for name in dice.sample(names, min(count, len(names)))
        ]
        # One delegate at a time: those side by side would see each other's writes in any order.
        calls = next(([c] for c in calls if c.name in ("ask_clerk", "consult")), calls)
        yield "" if calls else dice.choice(["good", "good", "bad"])
        yield Reply(calls=tuple(calls), usage=Usage(3, 1))


def build(seed, log):
    @tool(confirm=True)
    async def pay(ctx):
        log(f"pay {ctx.call_id}")
        ctx.state["paid"] += 1
        return "paid"

    @tool
    async def quote(ctx) -> Receipt:
        log(f"quote {ctx.call_id}")
        ctx.state["quotes"].append(ctx.call_id)
        return Receipt(5)

    async def try_to_pay(ctx):
        try:
            return await ctx.call_tool(pay)
        except ToolError:
            return "unpaid"

    async def checkout(ctx):
        quotes, cart = ctx.state["quotes"], ctx.state["cart"]
        ctx.state["user:spent"] += (await ctx.call_tool(quote)).amount
        first = await try_to_pay(ctx)
        quotes.append(f"after {ctx.call_id}")
        return first, await try_to_pay(ctx), len(quotes), len(cart)

    async def add_item(ctx):
        log(f"add {ctx.call_id}")
        ctx.state["cart"] = [*ctx.state["cart"], ctx.call_id]

    async def consult(ctx):
        count = await ctx.update("app:consulted", lambda n: n + 1, 0)
        expert = Agent("expert", tools=[pay], settings=ModelSettings(retries=0))
        return await ctx.run(expert, ctx.call_id), ctx.state["paid"], count

    async def hook(ctx):
        ctx.state["hooks"] += 1
        if random.Random(f"{seed} {ctx.call_id}").random() < 0.3:
            await try_to_pay(ctx)

    async def check(ctx, text):
        await hook(ctx)
        return Retry("Do better.") if text == "bad" else None

    async def guidance(ctx):
        await hook(ctx)
        return f"{ctx.previous_agent} {sorted(ctx.state.items())}"

    clerk = Agent("clerk", tools=[pay, checkout], guidance=guidance)
    hooks = {"check_answer": check, "guidance": guidance, "after_reasoning": hook}
    return Agent(
        "desk",
        tools=[pay, checkout, add_item, consult, clerk],
        sub_agents=[Agent("billing", tools=[pay], before_reasoning=hook, **hooks)],
        check_input=lambda ctx, text: hook(ctx),
        model=Dice(seed, log),
        fallback_model=Dice(seed, log, "spare"),
        settings=ModelSettings(retries=0),
        **hooks,
    )


def says_yes(approval):
    return crc32(approval.call_id.encode()) % 4 > 0


async def take(seed, store, log, **options):
    """One run by a runner of its own: its result, or the approval that it waits for."""
    runner = Runner(build(seed, log), user_id="u", session_service=store, max_steps=9)
    try:
        turn = await runner.run_turn(session_id="s", **options)
    except ApprovalRequiredError as paused:
        return {"approvals": {paused.approval.call_id: says_yes(paused.approval)}}
    except CuecardError as error:
        return type(error).__name__
    return repr((turn.output, turn.text, turn.agent, turn.usage, turn.messages))


async def converse(run, store, **options):
    start = {"paid": 0, "hooks": 0, "cart": [], "quotes": [], "user:spent": 0}
    outcomes, pauses = [], 0
    for number in range(3):
        outcome = await run(messages=f"Hi {number}", state={} if number else start, **options)
        while isinstance(outcome, dict):
            outcome, pauses = await run(**outcome), pauses + 1
        outcomes.append(outcome)
    session = await store.get_session(app_name="desk", user_id="u", session_id="s")
    return (outcomes, dict(session.state), list(session.messages)), pauses


async def by_callback(seed):
    store, log = open_store("memory"), []
    ending, pauses = await converse(
        lambda **o: take(seed, store, log.append, **o), store, approve=says_yes
    )
    assert not pauses
    return ending, sorted(log)


async def test_a_pause_changes_nothing():
    total = 0
    for seed in range(40):
        store, log = open_store("memory"), []
        ending, pauses = await converse(lambda **o: take(seed, store, log.append, **o), store)  # noqa: B023
        assert (ending, sorted(log)) == await by_callback(seed), seed
        total += pauses
    assert total > 200


async def test_nor_does_going_on_in_another_process(tmp_path):
    program = """
import asyncio, json, sys
from tests.runtime.test_pauses import open_store, take
log = lambda line: print(line, file=open(sys.argv[2], "a"))
print(json.dumps(asyncio.run(take(3, open_store(sys.argv[1]), log, **json.loads(sys.argv[3])))))
"""
    database, log = str(tmp_path / "s.db"), tmp_path / "log"

    async def run(**options):
        command = [sys.executable, "-c", program, database, log, msgspec.json.encode(options)]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, check=True
        )
        return msgspec.json.decode(done.stdout)

    ending, pauses = await converse(run, open_store(database))
    assert pauses
    assert (ending, sorted(log.read_text().splitlines())) == await by_callback(3)


@tool(confirm=True)
def pay(amount: int = 0):
    return f"paid {amount}"


async def approve_all(runner, first="Hi"):
    options, asked = {"messages": first}, []
    while True:
        try:
            return await runner.run(session_id="s", **options), asked
        except ApprovalRequiredError as paused:
            asked.append(paused.approval)
            options = {"approvals": {paused.approval.call_id: True}}


@pytest.mark.parametrize("how", ["gather", "lenient gather", "task group"])
async def test_children_side_by_side_pause_and_repeat_nothing(how):
    ran = []

    class Worker(Model):
        async def stream(self, request):
            text = request.messages[-1].text
            await asyncio.sleep(0.002 * (text == "slow"))
            ran.append(text)
            yield "" if text == "slow!" else f"{text}!"
            yield Reply(calls=(ToolCall("", "pay", "{}"),) * (text == "slow!"))

    worker = Agent("worker", tools=[pay], model=Worker())

    async def research(ctx):
        async def twice(text):
            return await ctx.run(worker, await ctx.run(worker, text))

        if how != "task group":
            return await asyncio.gather(
                twice("slow"), twice("fast"), return_exceptions=how != "gather"
            )
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(twice(text)) for text in ("slow", "fast")]
        return [task.result() for task in tasks]

    lead = Agent(
        "a",
        tools=[research],
        model=scripted(worker, call("research"), lambda r: r.messages[-1].text)[1],
    )
    answer, asked = await approve_all(Runner(lead))
    assert (answer, len(asked)) == ('["paid 0!","fast!!"]', 1)
    assert sorted(ran) == ["fast", "fast!", "paid 0", "slow", "slow!"]


async def test_delegates_that_both_need_a_yes_ask_one_after_the_other():
    def reply(request):
        last = request.messages[-1].text
        if request.agent == "a":
            return [call("ask_b", request=n) for n in "12"] if last == "Hi" else "Both"
        return last if last.startswith("paid") else call("pay", amount=int(last[-1]))

    runner, model = scripted(Agent("a", tools=[Agent("b", tools=[pay])]), *[reply] * 6)
    answer, asked = await approve_all(runner)
    assert (answer, [a.arguments for a in asked]) == ("Both", ['{"amount":1}', '{"amount":2}'])
    assert [m.text for m in model.requests[-1].messages[2:]] == ["paid 1", "paid 2"]


async def test_an_approved_call_runs_to_its_end_though_its_caller_leaves():
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool(confirm=True)
    async def cancel_order(ctx):
        began.set()
        await may_end.wait()
        ctx.state["order"] = "cancelled"

    runner, _ = scripted(Agent("a", tools=[cancel_order]), call("cancel_order"))
    approvals = {(await collect(runner))[-1].call_id: True}
    task = asyncio.create_task(runner.run(session_id="s", approvals=approvals))
    await began.wait()
    task.cancel()
    await asyncio.sleep(0.01)
    may_end.set()
    await asyncio.wait([task])
    session = await stored(runner)
    assert task.cancelled()
    assert (session.state, results(session.messages)) == (
        {"order": "cancelled"},
        [("cancel_order", "done")],
    )


async def test_a_message_can_be_kept_from_denying_and_a_no_can_give_its_reason():
    runner, model = scripted(Agent("a", tools=[pay]), call("pay"), "ok")
    approval = (await collect(runner))[-1]
    with pytest.raises(ConflictError, match="operator"):
        await collect(runner, "Any news?", keep_approval=True)
    assert await facts(runner, Decision) == []
    await collect(runner, None, approvals={approval.call_id: Denial("Too much.")})
    assert model.requests[1].messages[-1].text.endswith("The reason given: Too much.")
    assert [fact.approved for fact in await facts(runner, Decision)] == [False]


async def test_a_callback_is_asked_only_once_the_call_has_been_shown():
    seen = []
    runner, _ = scripted(
        Agent("a", tools=[Agent("b", tools=[pay])]), call("ask_b"), call("pay"), "x", "ok"
    )
    events = runner.stream("Hi", approve=lambda _: not seen.append("asked"))
    async for event in events:
        await asyncio.sleep(0)
        seen += [event.name] if event.type == "tool_call" else []
    assert seen == ["ask_b", "pay", "asked"]


async def test_one_off_feedback_and_arguments_reach_no_store(tmp_path):
    async def check(ctx, text):
        await ctx.call_tool(tool(lambda pin: pin, name="verify"), {"pin": ctx.state["temp:pin"]})
        return Retry(f"The PIN is {ctx.state['temp:pin']}") if text == "bad" else None

    store = open_store(str(tmp_path / "s.db"))
    agent = Agent("a", tools=[pay], check_answer=check)
    runner, model = scripted(agent, "bad", call("pay"), session_service=store)
    await collect(runner, state={"temp:pin": "PIN-4711"})
    assert "PIN-4711" in model.requests[1].system
    assert not [f for f in tmp_path.iterdir() if f.is_file() and b"PIN-4711" in f.read_bytes()]


@tool
async def note(text: str, ctx):
    ctx.deps.append(text)
    await asyncio.sleep(0.002 * (text == "slow") + 60 * (text == "stuck"))
    return [text]


@tool(confirm=True)
async def charge(ctx, what=""):
    ctx.deps.append(f"charge {what}")


async def changes_a_result(ctx):
    (items := await ctx.call_tool(note, {"text": "tea"})).append("postage")
    await ctx.call_tool(charge, {"what": items})


async def catches_everything(ctx):
    failed = await asyncio.gather(ctx.call_tool(charge), return_exceptions=True)
    ctx.state["n"] += 1
    await ctx.call_tool(note, {"text": f"{failed}"})


async def unlocks_finally(ctx):
    try:
        await ctx.call_tool(charge)
    finally:
        await ctx.call_tool(note, {"text": "unlock"})


async def has_workers(ctx):
    waiting, done = ["slow", "b", "c", "d"], {}

    async def work():
        while waiting:
            done[text] = await ctx.call_tool(note, {"text": (text := waiting.pop(0))})

    await asyncio.gather(work(), work())
    await ctx.call_tool(charge)
    return sorted(done.items())


async def has_a_task_group(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(ctx.call_tool(note, {"text": "slow"}))
        group.create_task(ctx.call_tool(charge))


async def gives_up_on_a_step(ctx):
    with suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await ctx.call_tool(note, {"text": "stuck"})
    await ctx.call_tool(charge)


async def confirms_twice(ctx):
    await ctx.call_tool(tool(changes_a_result, confirm=True))


class Counting(Extension):
    async def wrap_tool(self, ctx, tool, arguments, proceed):
        (seen := ctx.stored("seen", list[str])).append(tool.name)
        result = await proceed(tool, arguments, ctx)
        seen.append("over")
        return result if ctx.parent_call_id else [result, sorted(seen)]


@pytest.mark.parametrize(
    "job",
    [
        changes_a_result,
        catches_everything,
        unlocks_finally,
        has_workers,
        has_a_task_group,
        gives_up_on_a_step,
        confirms_twice,
    ],
)
async def test_ordinary_python_around_a_pause(job):
    async def outcome(by_callback):
        effects, asked = [], []
        approve = (lambda event: not asked.append(event.name)) if by_callback else None
        agent = Agent("a", tools=[tool(job, name="job")], extensions=[Counting()])
        runner = Runner(agent, model=Puppet(), approve=approve)
        options = {"messages": "/job", "state": {"n": 0}}
        while True:
            try:
                said = await runner.run(session_id="s", deps=effects, **options)
                return said, sorted(effects), asked, (await stored(runner)).state
            except ApprovalRequiredError as paused:
                asked.append(paused.approval.name)
                options = {"approvals": {paused.approval.call_id: True}}

    expected = await outcome(by_callback=True)
    assert "Error" not in expected[0] and expected[2]
    assert await outcome(by_callback=False) == expected


async def test_a_paused_hook_stores_no_one_off_value_and_gets_it_back(tmp_path):
    async def before(ctx):
        [text] = await ctx.call_tool(note, {"text": f"key {ctx.state['temp:key']}"})
        await ctx.call_tool(charge, {"what": text})

    store, effects = open_store(str(tmp_path / "s.db")), []
    runner, _ = scripted(Agent("a", before_reasoning=before), "ok", session_service=store)
    given = {"state": {"temp:key": "KEY-4711"}, "deps": effects}
    approvals = {(await collect(runner, **given))[-1].call_id: True}
    await collect(runner, None, approvals=approvals, **given)
    assert effects == ["key KEY-4711", "charge key KEY-4711"]
    assert not [f for f in tmp_path.iterdir() if f.is_file() and b"KEY-4711" in f.read_bytes()]


async def test_a_persons_time_does_not_count_against_the_tool_that_waits():
    def slowly(_):
        clock = asyncio.get_running_loop()
        clock.time = lambda real=clock.time: real() + 3600
        return asyncio.sleep(0.001, True)

    agent = Agent("a", tools=[tool(unlocks_finally, name="job")])
    turn = await Runner(agent, model=Puppet(), approve=slowly).run_turn("/job", deps=[])
    assert results(turn.messages) == [("job", "done")]


async def test_a_system_message_holds_after_a_pause():
    runner, model = scripted(Agent("a", "Own.", tools=[pay]), call("pay"), "ok")
    await approve_all(
        runner, [{"role": "system", "content": "Given."}, {"role": "user", "content": "Hi"}]
    )
    assert [request.system for request in model.requests] == ["Given."] * 2
