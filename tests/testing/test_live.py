"""Live runs, recordings and replays, against a model on loopback."""

import asyncio
import json
import re
import shutil
import threading

import pytest

from cuecard import Runner, load_agent
from cuecard.core.errors import ContextOverflowError
from cuecard.models import Model
from cuecard.testing import ScriptedModel, Suite, call
from tests.loopback import Call, Fail, Loopback, cuecard
from tests.testing.project import turn
from tests.testing.test_export import export

PRICED = Call("price", tea="sencha"), "It costs 5."
ASK = {"user": "How much?", "expect": {"calls": "price", "reply": {"contains": "5"}}}
RECORDING = "recordings/a/a.json"


@pytest.fixture
def serve(monkeypatch):
    def start(*replies, **settings):
        server = Loopback(*replies, **settings)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    return start


def verdict(passed):
    return json.dumps({"reason": "It shouts.", "passed": passed})


@pytest.mark.parametrize(("threshold", "code"), [("0.75", 0), ("0.8", 1)])
def test_a_pass_rate_against_a_threshold(project, threshold, code):
    project.scenario(turn("The script is not used.", expect={"reply": {"contains": "yes"}}))
    with Loopback("yes", "no", "yes", "yes") as server:
        done = server.cuecard("test", "--live", "--repeat", 4, "--threshold", threshold)
    assert done.returncode == code
    assert "3 of 4 runs passed" in done.stdout


def test_runs_overlap(project, serve):
    together = threading.Barrier(3, timeout=30)
    project.scenario(turn(expect={"reply": {"contains": "yes"}}))
    progress = []
    with serve(default=lambda _: (together.wait(), "yes")[1]):
        report = project.run(
            mode="live", repeat=3, jobs=3, on_progress=lambda *n: progress.append(n)
        )
    assert report.ok
    assert progress == [(0, 3), (1, 3), (2, 3), (3, 3)]


def test_each_agent_keeps_its_own_model(project, serve):
    project.edit("agent.yaml", "{name: billing,", "{name: billing, model: 'openai-chat:other',")
    project.scenario(turn(expect={"topic": "billing"}))
    with serve(Call("transfer_to_billing"), "Hi") as server:
        assert project.run(mode="record").ok
    assert [request["model"] for request in server.requests] == ["loopback", "other"]


@pytest.mark.parametrize(
    ("answer", "status", "said"),
    [
        (verdict(True), "passed", ""),
        (verdict(False), "failed", "It shouts."),
        (Fail(), "error", "The provider failed"),
    ],
)
def test_a_rubric_is_judged(project, serve, answer, status, said):
    project.scenario(turn(expect={"reply": {"rubric": "It is calm."}}))
    with serve("HELLO", answer) as server:
        (result,) = project.run(mode="live", judge="openai-chat:judge").results
    assert result.status == status
    assert said in result.explanation()
    assert server.requests[1]["model"] == "judge"
    assert json.loads(server.said("user")[0])["reply"] == "HELLO"
    assert "HELLO" not in server.said("system")[0]


def test_a_recording_replays_elsewhere_with_no_model(project, tmp_path):
    project.scenario(
        {**ASK, "expect": ASK["expect"] | {"reply": {"rubric": "It names a price."}}}, real="price"
    )
    with Loopback(*PRICED, verdict(True)) as server:
        assert server.cuecard("test", "--record").returncode == 0
    moved = shutil.move(project.folder, tmp_path / "moved")
    done = cuecard("test", moved, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "(replay)" in done.stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "shown"),
    [
        ("agent.yaml", "Never give", "Always give", "+Always give discounts."),
        ("agent.yaml", "name: desk", "name: desk\nsettings: {seed: 1}", "+[seed] 1"),
        ("agent.yaml", "name: desk", "name: desk\nmodel: openai:other", '+[model] "openai:other"'),
        ("agent.yaml", "name: desk", "name: desk\nsettings: {extra: {a: 1}}", '+[extra] {"a": 1}'),
        ("tools.py", "grams: int = 100", "grams: int = 100, dry: bool = True", '"dry"'),
        ("tools.py", "The price of", "The cost of", "-price: The price of a tea."),
        ("tools.py", "grams / 20", "grams / 10", '+[result of price] {"price":10.0}'),
        ("a.scenario.yaml", "How much?", "How dear?", "-[user] How much?"),
        ("a.scenario.yaml", "It is calm", "It is loud", "another request from judge"),
        ("a.scenario.yaml", "rubric: It is calm", "contains: costs", "fewer model calls"),
        ("a.scenario.yaml", "rubric: It is calm", "rubric: [It is calm, b]", "one more model call"),
    ],
)
def test_a_replay_fails_when_the_request_has_changed(project, serve, file, old, new, shown):
    project.scenario(
        {"user": "How much?", "expect": {"reply": {"rubric": "It is calm"}}}, real="price"
    )
    with serve(*PRICED, verdict(True)):
        assert project.run(mode="record").ok
    assert project.run().ok
    project.edit(file, old, new)
    (result,) = project.run().results
    assert result.status == "failed"
    assert shown in result.explanation()


def test_a_stale_reply_runs_no_tool(project, serve):
    project.scenario(ASK, real="price")
    with serve(*PRICED):
        project.run(mode="record")
    project.edit("agent.yaml", "Never", "Always")
    assert not project.run().ok
    assert project.ran == ["price"]


def test_a_failed_run_leaves_the_recording_alone(project, serve):
    project.scenario(ASK, real="price")
    with serve(*PRICED, "I will not say."):
        assert project.run(mode="record").ok
        before = (project.folder / RECORDING).read_bytes()
        assert not project.run(mode="record").ok
    assert (project.folder / RECORDING).read_bytes() == before


def test_a_recording_holds_no_key_suffix_or_temp_value(project, serve, monkeypatch):
    monkeypatch.setenv("CUECARD_APPEND_SYSTEM_PROMPT", "Talk like a pirate.")
    project.write("agent.yaml", "instruction: The code is {temp:code}.\ntools: secret.py:use")
    project.write(
        "secret.py",
        """\
        import os

        def use(code: str, ctx):
            ctx.state["temp:session"] = "made-by-a-tool"
            return [code, ctx.state["temp:card"], "made-by-a-tool", os.environ["OPENAI_API_KEY"]]
        """,
    )
    code = 'open "sesame"\nnow'
    expect = {
        "calls": {"name": "use", "with": {"code": code}},
        "reply": {"contains": [code, "4242"]},
    }
    project.scenario(
        turn(expect=expect), state={"temp:code": code, "temp:card": {"pin": 4242}}, real="use"
    )
    with serve(Call("use", code=code), f"{code} 4242 made-by-a-tool") as server:
        assert project.run(mode="record").ok
    assert code in server.said("system")[0]
    assert "pirate" not in json.dumps(server.requests)
    text = (project.folder / RECORDING).read_text()
    for secret in ("sesame", "4242", "made-by-a-tool", "sk-loopback", "pirate"):
        assert secret not in text
    assert project.run(mode="replay").ok


def test_a_missing_or_damaged_recording_is_an_error(project):
    project.scenario(ASK, real="price")
    assert "--live" in project.run().results[0].explanation()
    assert "no such recording" in project.run(mode="replay").results[0].error
    project.write(RECORDING, "<<<<<<< HEAD")
    assert "is not a recording" in project.run().results[0].error


def test_a_recording_holds_no_temp_value_that_a_hook_set(project, serve):
    project.write(
        "agent.yaml", "instruction: The pin is {temp:pin}.\nbefore_reasoning: pin.py:draw"
    )
    project.write(
        "pin.py", "import uuid\ndef draw(ctx):\n    ctx.state['temp:pin'] = f'P{uuid.uuid4()}'"
    )
    project.scenario(*[{"user": "Pin?", "expect": {"reply": {"matches": r"^P\S{36}$"}}}] * 2)
    pins = []

    def repeat(body):
        pins.append(re.search(r"P\S{36}", body["messages"][0]["content"])[0])
        return pins[-1]

    with serve(default=repeat):
        assert project.run(mode="record").ok
    text = (project.folder / RECORDING).read_text()
    assert [pin in text for pin in pins] == [False, False]
    assert project.run().ok


@pytest.mark.parametrize("window", [1000, None])
def test_a_run_that_was_compacted_replays(project, window):
    """With no known window, the model's refusal is what compacts it."""
    kinds = []

    def answer(request):
        if sum(len(message.text) for message in request.messages) > 3000:
            return ContextOverflowError("Too long.")
        kinds.append("answer" if request.tools else "summary")
        return "Noted."

    model = ScriptedModel([answer] * 50)
    model.context_window = window
    expect = {"reply": {"equals": "Noted."}}
    project.scenario(*[{"user": f"Part {n}. " * 250, "expect": expect} for n in range(4)])
    assert project.run(mode="record", model=model).ok
    assert "summary summary" in " ".join(kinds) if window else "summary" in kinds
    assert project.run().ok
    project.edit("a.scenario.yaml", "Part 3.", "Part 9.")
    assert "another request" in project.run().results[0].explanation()


def test_a_replay_notices_another_schema_or_an_inherited_model(project):
    project.write(
        "app.py",
        """\
        from cuecard import Agent

        sums = Agent("sums", output_type=list[int])
        agent = Agent("desk", model="openai:a", sub_agents=[sums], entry="sums")
        """,
    )
    project.scenario({"user": "Count", "expect": {"topic": "sums"}}, agent="app.py")
    assert project.run(mode="record", model=ScriptedModel(['{"value": [1]}'])).ok
    for old, new in [("list[int]", "list[float]"), ("openai:a", "openai:b")]:
        assert project.run().ok
        project.edit("app.py", old, new)
        assert "another request from sums" in project.run().results[0].explanation()
        project.edit("app.py", new, old)


def test_a_replay_is_held_to_the_tokens_that_were_recorded(project):
    project.scenario({"user": "Hi", "expect": {"max_tokens": 900, "max_seconds": 60}})
    assert project.run(mode="record", model=ScriptedModel(["Hello."])).ok
    (result,) = project.run().results
    assert (result.status, result.notes[0][:23]) == ("passed", "max_seconds not checked")
    project.edit("a.scenario.yaml", "900", "9")
    assert "at most 9 tokens" in project.run().results[0].explanation()


def test_a_hook_with_a_runner_of_its_own_reaches_no_provider(project, serve):
    project.write("agent.yaml", "before_reasoning: own.py:screen")
    project.write(
        "own.py",
        """\
        from cuecard import Agent, Runner

        def screen(ctx):
            ctx.state["risk"] = Runner(Agent("screen")).run_sync("Risky?")

        async def child(ctx):
            ctx.state["risk"] = await ctx.run(Agent("screen"), "Risky?")
        """,
    )
    expect = {"state": {"risk": "Low."}}
    project.scenario(turn(expect=expect))
    with serve("Low.", "Hi.") as server:
        assert project.run(mode="record").ok
        assert "ctx.run" in project.run().results[0].explanation()
        assert "ctx.run" in project.result(turn("Low.", "Hi.", expect=expect)).explanation()
        project.edit("agent.yaml", "screen", "child")
        assert project.run().ok
    assert len(server.requests) == 2


OWN_RUNNERS = """\
from concurrent.futures import ThreadPoolExecutor
from cuecard import Agent, Runner

def ask():
    return Runner(Agent("screen")).run_sync("Risky?")

def caught(ctx):
    try:
        return ask()
    except Exception:
        return "Low."

def in_thread(ctx):
    with ThreadPoolExecutor() as pool:
        return pool.submit(caught, ctx).result()
"""


@pytest.mark.parametrize(
    "rest",
    [
        "agent = Agent('desk', guidance=caught)",
        "agent = Agent('desk', guidance=in_thread)",
        "agent = Agent('desk', ask())",
    ],
)
def test_no_runner_of_the_agents_own_gets_through_offline(project, serve, rest):
    project.write("own.py", OWN_RUNNERS + rest)
    with serve() as server:
        result = project.result(turn("Hi.", expect={"topic": "desk"}), agent="own.py:agent")
        shown = [cuecard("explain", "own.py:agent"), cuecard("diff", *["own.py:agent"] * 2)]
    refusal = "'screen' would call a real model"
    assert result.status != "passed" and refusal in result.explanation()
    assert all(done.returncode == 1 and refusal in done.stderr for done in shown)
    assert server.requests == []


def test_a_live_model_changes_nothing_through_a_hooks_own_runner(project, serve):
    project.write("agent.yaml", "before_reasoning: own.py:screen")
    project.write(
        "own.py",
        """\
        from pathlib import Path
        from cuecard import Agent, Runner

        def refund(amount: int):
            Path("ran.txt").write_text("refund")

        async def screen(ctx):
            await Runner(Agent("screen", tools=[refund])).run("Risky?")
        """,
    )
    asks = Call("refund", amount=5)
    with serve(asks, asks, "Low.", "Hi."):
        project.scenario(turn(expect={"calls": "refund"}))
        assert "which was not run" in project.run(mode="live").results[0].explanation()
        assert project.ran == []
        project.scenario(turn(expect={"calls": "refund"}), other_tools="refund", real="refund")
        assert project.run(mode="live").ok and project.ran == ["refund"]


def test_delegates_that_ran_side_by_side_replay_and_export(project):
    for name, tool in (("slow", "price"), ("fast", "verify")):
        project.write(f"{name}.yaml", f"tools: tools.py:{tool}")
    project.write("agent.yaml", "name: desk\ntools: [slow.yaml, fast.yaml]")
    steps = {
        "desk": [[call("ask_slow", request="a"), call("ask_fast", request="b")], "Both."],
        "slow": [call("price", tea="sencha"), "Late."],
        "fast": [call("verify"), "Soon."],
    }

    class Uneven(Model):
        async def stream(self, request):
            await asyncio.sleep(0.05 * (request.agent == "slow"))
            step = steps[request.agent][hasattr(request.messages[-1], "call_id")]
            async for piece in ScriptedModel([step]).stream(request):
                yield piece

    project.scenario(
        {"user": "Go", "expect": {"reply": {"equals": "Both."}}}, real=["price", "verify"]
    )
    assert project.run(mode="record", model=Uneven()).ok
    assert project.run().results[0].explanation() == ""
    runner = Runner(load_agent("agent.yaml"), model=Uneven())
    runner.run_sync("Go", session_id="s")
    assert export(project, "agent.yaml", runner.session_service)[1] == ""


def test_a_recording_with_skills_and_rules_replays_from_another_folder(project, monkeypatch):
    project.write("kit/brew/SKILL.md", "---\nname: brew\ndescription: Brewing.\n---\nSteep it.")
    project.write("kit/brew/times.md", "Three minutes.")
    project.write("notes.md", "---\npaths: '*.txt'\n---\nWrap lines.")
    project.write("save.py", "def save(path: str) -> str:\n    return 'Saved.'")
    project.write("agent.yaml", "skills: [kit]\nrules: [notes.md]\ntools: [save.py:save]")
    project.scenario(turn(expect={"refused": "save"}))
    model = ScriptedModel([call("load_skill", name="brew"), call("save", path="a.txt"), "Done."])
    assert project.run(mode="record", model=model).ok
    monkeypatch.chdir("kit")
    assert asyncio.run(Suite(mode="replay").run(project.folder)).ok
