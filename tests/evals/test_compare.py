import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from cuecard import Agent
from cuecard.core.errors import ConfigError, ContextOverflowError, ModelError, RateLimitError
from cuecard.core.messages import ToolCall, Usage
from cuecard.evals import BudgetError, compare
from cuecard.evals.pages import Heading, SideBySide, Text, to_markdown
from cuecard.models.base import Model, Reply
from tests.loopback import Call, Fail, Loopback

SCENARIO = """\
dataset: rows.csv
turns:
  - user: "{question}"
    expect: {reply: {contains: right}}
"""


class Stub(Model):
    """Right on the questions whose number is below the one that ends the prompt."""

    def __init__(self, name="stub", before=lambda number, request: None):
        self.name, self.before, self.requests = name, before, []

    async def stream(self, request):
        number = int(request.messages[-1].text.split()[-1])
        self.before(number, request)
        self.requests.append(request)
        await asyncio.sleep(0)
        yield "right" if number < int(request.system.split()[-1]) else "wrong <script>"
        yield Reply(usage=Usage(1000, 100))


def answer(body):
    system, *_, user = [message["content"] for message in body["messages"]]
    return "right" if int(user.split()[-1]) < int(system.split()[-1]) else "wrong \x1b[2J"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(cases, old, new):
        rows = "".join([f"question {number}\n" for number in range(cases)])
        Path("rows.csv").write_text(f"question\n{rows}")
        Path("q.scenario.yaml").write_text(SCENARIO)
        Path("old.md").write_text(f"Be kind.\n\nKnow {old}\n")
        Path("new.txt").write_text(f"Be kind.\n\nKnow {new}\n")

    return write


async def test_a_plain_prompt_is_sent_as_it_is_and_changed_cases_are_listed(project):
    project(10, 2, 9)
    found = await compare("old.md", "new.txt", models=(model := Stub()))
    assert {request.system for request in model.requests} == {
        "Be kind.\n\nKnow 2",
        "Be kind.\n\nKnow 9",
    }
    data = found.to_json()
    assert data["verdict"] == "better"
    keys = "name", "model", "passed", "total", "tokens", "cost"
    assert [[variant[key] for key in keys] for variant in data["variants"]] == [
        ["old.md", "stub", 2, 10, 11000, None],
        ["new.txt", "stub", 9, 10, 11000, None],
    ]
    [pair] = found.pairs
    assert (len(pair.fixed), pair.broke, pair.prompt_change) == (7, [], ("- Know 2", "+ Know 9"))
    assert pair.fixed[0].old.transcript == [("question 2", "wrong <script>")]
    assert pair.fixed[0].new.transcript == [("question 2", "right")]
    assert "<script" not in found.to_html()


async def test_braces_are_filled_only_where_a_case_has_a_value(project):
    project(1, 0, 0)
    Path("old.md").write_text("Greet {name}. Reply as {kind}. Know 1")
    Path("q.scenario.yaml").write_text(f"state: {{name: Ada}}\n{SCENARIO}")
    await compare("old.md", "old.md", models=(model := Stub()))
    assert [r.system for r in model.requests] == ["Greet Ada. Reply as {kind}. Know 1"] * 2


async def test_a_files_name_does_not_reach_the_model_as_a_difference(project):
    project(1, 0, 0)
    for name in ("a.yaml", "b.yaml"):
        Path(name).write_text("instruction: Know 1")
    found = await compare("a.yaml", "b.yaml", models=Stub())
    assert found.pairs[0].prompt_change == ()


async def test_a_scenario_that_asks_for_planning_gets_it(project):
    project(1, 0, 0)
    Path("q.scenario.yaml").write_text(f"planning: true\n{SCENARIO}")

    def refuse(number, request):
        offered.update(tool.name for tool in request.tools)
        raise ModelError("Enough.")

    offered = set()
    with pytest.raises(ModelError, match="Enough"):
        await compare("old.md", "new.txt", models=Stub(before=refuse))
    assert offered == {"manage_todo_list"}


async def test_repeats_are_not_cases(project):
    project(2, 0, 2)
    found = await compare("old.md", "new.txt", models=Stub(), repeat=30)
    assert (found.verdict, found.variants[1].passed) == ("undecided", 60)
    assert "about 4 more cases" in found.to_markdown()


async def test_it_stops_early_and_the_files_order_does_not_mislead_it(project):
    project(200, 0, 140)
    found = await compare("old.md", "new.txt", models=(model := Stub()))
    assert (found.verdict, found.finished) == ("better", True)
    assert found.calls == len(model.requests) < 100
    assert found.variants[1].rate < 1
    assert (await compare("old.md", "new.txt", models=Stub(), stop_early=False)).played == 200


async def test_versions_on_several_models_and_models_alone(project):
    project(12, 12, 0)
    models = [Stub("a"), Stub("b")]
    found = await compare("old.md", "new.txt", Agent("third", "Know 12"), models=models)
    assert found.verdict == "worse"
    assert [(p.old, p.new, p.difference.verdict) for p in found.pairs] == [
        (0, 1, "worse"),
        (0, 2, "undecided"),
        (3, 4, "worse"),
        (3, 5, "undecided"),
    ]
    assert "old.md on b against old.md on a" in (await compare("old.md", models=models)).to_html()


async def test_one_judge_judges_every_model(project):
    class Judging(Stub):
        async def stream(self, request):
            self.requests.append(request.agent)
            yield '{"reason": "", "passed": true}' if request.agent == "judge" else "Hello."
            yield Reply()

    project(2, 0, 0)
    Path("q.scenario.yaml").write_text(SCENARIO.replace("contains", "rubric"))
    found = await compare("old.md", models=(models := [Judging("a"), Judging("b")]))
    assert [model.requests.count("judge") for model in models] == [4, 0]
    assert found.calls == 8


async def test_a_providers_failure_is_no_failed_case_and_only_it_is_tried_again(project):
    def outage(number, request):
        if number < 8 and request.system.endswith("21"):
            raise ModelError("Down.")

    project(20, 20, 21)
    found = await compare("old.md", "new.txt", models=Stub(before=outage))
    new = found.variants[1]
    assert (found.verdict, new.passed, new.total, new.unavailable) == ("undecided", 12, 12, 8)
    assert not found.pairs[0].broke
    again = await compare("old.md", "new.txt", models=Stub())
    assert (again.calls, again.reused, again.variants[1].total) == (8, 32, 20)


async def test_a_provider_that_never_answers_ends_the_run_soon(project):
    tried = []

    def refuse(number, request):
        tried.append(number)
        raise ModelError("Bad key.")

    project(500, 1, 2)
    with pytest.raises(ModelError, match="Bad key"):
        await compare("old.md", "new.txt", models=Stub(before=refuse))
    assert len(tried) < 40


async def test_a_rate_limit_holds_back_every_call_and_is_not_latency(project):
    times = []

    def limit(number, request):
        times.append(time.monotonic())
        if len(times) == 1:
            raise RateLimitError("Slow down.", retry_after=0.3)

    project(4, 4, 4)
    found = await compare("old.md", "new.txt", models=Stub(before=limit), rpm=3000)
    assert times[1] - times[0] >= 0.3
    assert times[-1] - times[1] >= 7 * 0.019
    assert [variant.passed for variant in found.variants] == [4, 4]


async def test_a_budget_is_kept_and_the_next_run_goes_on(project):
    project(20, 20, 20)
    estimates, priced = [], "openai:gpt-4o"  # $0.0035 a call
    found = await compare(
        "old.md", "new.txt", models=Stub(priced), budget=0.05, on_estimate=estimates.append
    )
    assert (found.finished, found.calls) == (False, 14)
    assert found.spent == pytest.approx(0.049)
    assert (estimates[0].calls, estimates[0].cost > 0) == (40, True)
    rest = await compare("old.md", "new.txt", models=Stub(priced))
    assert (rest.finished, rest.calls, rest.spent) == (True, 26, pytest.approx(26 * 0.0035))
    assert (await compare("old.md", "new.txt", models=Stub(priced))).calls == 40
    with pytest.raises(ConfigError, match="no known price"):
        await compare("old.md", "new.txt", models=Stub(), budget=1)
    with pytest.raises(BudgetError):
        await compare("old.md", "new.txt", models=Stub(), max_calls=1)


@pytest.mark.parametrize(
    ("file", "before", "after", "calls"),
    [
        ("a.yaml", "Know", "Know", 0),
        ("a.yaml", "Know", "You know", 3),
        ("a.yaml", "0.5", "0.7", 3),
        ("look.py", "Looks", "Finds", 3),
        ("rows.csv", "question 1", "query 1", 2),
        ("q.scenario.yaml", "right", "wrong", 6),
        (None, "", "", 6),
    ],
)
async def test_no_saved_reply_outlives_a_change(project, file, before, after, calls):
    project(3, 3, 3)
    Path("look.py").write_text('def look() -> str:\n    """Looks."""\n    return ""\n')
    Path("a.yaml").write_text("instruction: Know 3\ntools: [look.py:look]\nsettings: {top_p: 0.5}")
    await compare("old.md", "a.yaml", models=Stub(), cache="keep")
    if file:
        Path(file).write_text(Path(file).read_text().replace(before, after))
    model = Stub("stub" if file else "another")
    assert (await compare("old.md", "a.yaml", models=model)).calls == calls


async def test_a_temp_value_is_not_saved(project):
    project(2, 2, 2)
    Path("q.scenario.yaml").write_text(f"state: {{'temp:pin': 1234}}\n{SCENARIO}")
    await compare("old.md", "new.txt", models=Stub(), cache="keep")
    assert not list(Path(os.environ["CUECARD_HOME"]).rglob("*.jsonl"))


async def test_other_agents_scenarios_are_left_out_and_a_misspelling_costs_nothing(project):
    project(2, 2, 2)
    Path("q.scenario.yaml").write_text(f"agent: new.txt\n{SCENARIO}")
    Path("other.scenario.yaml").write_text(f"agent: other.yaml\n{SCENARIO}")
    assert (await compare("old.md", "new.txt", models=Stub())).cases == 2
    Path("q.scenario.yaml").write_text(SCENARIO.replace("{reply:", "{not_called: nope, reply:"))
    with pytest.raises(ConfigError, match="no tool 'nope'"):
        await compare("old.md", "new.txt", models=(model := Stub()))
    assert not model.requests


def test_markdown_keeps_text_as_text():
    hostile = "``` <img src=x> [a](http://b) **c** @team\n# d\n</details>"
    blocks = [
        Heading(hostile, 1),
        Text(hostile),
        SideBySide(hostile, "", [(hostile, "bad", hostile)]),
    ]
    page = MarkdownIt("commonmark").render(to_markdown(blocks))
    assert not any(tag in page for tag in ("<img", "<a ", "<strong", "<h1"))
    assert page.count("</details>") == 1


def test_the_command_line(project):
    project(8, 8, 1)
    with Loopback(default=answer) as model:
        dry = model.cuecard("compare", "old.md", "new.txt", "--dry-run")
        assert "16 model calls" in dry.stdout
        assert model.cuecard("compare", "old.md").returncode == 2
        assert model.cuecard("compare", "old.md", "new.txt", "--html", "old.md").returncode == 2
        assert not model.requests
        done = model.cuecard("compare", "old.md", "new.txt", "--html", "r.html")
    assert done.returncode == 1
    assert done.stdout.startswith("Worse: new.txt against old.md")
    assert "Broke: 7 cases" in done.stdout
    assert "\x1b" not in done.stdout
    assert "16 model calls" in done.stderr
    assert "<svg" in Path("r.html").read_text(encoding="utf-8")


def test_a_refused_key_is_an_error_and_no_verdict(project):
    project(3, 1, 2)
    with Loopback(default=Fail(401, "No such key.")) as model:
        done = model.cuecard("compare", "old.md", "new.txt", "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert "No such key" in done.stderr


def test_a_revision_runs_its_own_python(project):
    project(6, 0, 0)
    Path("agent.yaml").write_text("instruction: Look it up.\ntools: [tools.py:look]")
    Path("tools.py").write_text(
        "from cuecard import tool\n\n@tool(read_only=True)\ndef look() -> str:\n"
        "    import facts\n    print('noise')\n    return facts.FACT\n"
    )
    Path("facts.py").write_text("FACT = 'wrong'")
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)
    Path("facts.py").write_text("FACT = 'right'")

    def repeat_the_tool(body):
        last = body["messages"][-1]
        return last["content"] if last["role"] == "tool" else Call("look")

    with Loopback(default=repeat_the_tool) as model:
        done = model.cuecard("compare", "HEAD", "agent.yaml", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"]) == (0, "better")
    assert [variant["passed"] for variant in found["variants"]] == [0, 6]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_after_ctrl_c_no_call_is_paid_for_twice(project):
    project(20, 20, 20)
    reached, release = threading.Event(), threading.Event()

    def slow(body):
        if len(model.requests) >= 10:
            reached.set()
            release.wait(60)
        return answer(body)

    command = [sys.executable, "-m", "cuecard", "compare", "old.md", "new.txt"]
    with Loopback(default=slow) as model:
        env = os.environ | model.env
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
            assert reached.wait(60)
            first.send_signal(signal.SIGINT)
            assert any("under way" in line for line in first.stderr)
            release.set()
            assert "saved" in first.stderr.read()
        assert first.returncode == 130
        found = json.loads(model.cuecard(*command[3:], "--json").stdout)
    assert len(model.requests) == 40 == found["calls"] + found["reused"]
    assert found["reused"] >= 10


async def test_a_plain_prompt_keeps_every_brace_that_no_case_fills(project):
    project(1, 1, 1)
    text = '{{n}} {{{x}}} {x?} {user:tier} {temp:t} {a.b} ${n} {"k": {x}} {{"k": 1}} {n} 1'
    Path("old.md").write_text(text)
    Path("q.scenario.yaml").write_text(f"state: {{n: Ada}}\n{SCENARIO}")
    await compare("old.md", "old.md", models=(model := Stub()))
    assert {request.system for request in model.requests} == {text.replace(" {n} ", " Ada ")}


async def test_a_prompt_that_overflows_the_context_fails_its_cases(project):
    def overflow(number, request):
        if request.system.endswith("99") and number > 1:
            raise ContextOverflowError("Too long.")

    project(10, 10, 99)
    found = await compare("old.md", "new.txt", models=Stub(before=overflow), stop_early=False)
    assert (found.verdict, found.variants[1].passed, found.variants[1].total) == ("worse", 2, 10)


@pytest.mark.parametrize("limit", [{"max_calls": 20}, {"budget": 20.5 * 0.0035}])
async def test_runs_that_take_more_calls_than_the_first_do_not_pass_a_limit(project, limit):
    class Looping(Stub):
        async def stream(self, request):
            self.requests.append(request)
            await asyncio.sleep(0)
            steps, usage = len(request.messages), Usage(1000, 100)
            if request.messages[0].text != self.requests[0].messages[0].text and steps < 16:
                yield Reply(
                    calls=(ToolCall(f"c{steps}", "look", f'{{"n": {steps}}}'),), usage=usage
                )
            else:
                yield "right"
                yield Reply(usage=usage)

    def look(n: int) -> int:
        """Looks."""
        return n

    project(4, 1, 1)
    Path("q.scenario.yaml").write_text(f"real: [look]\n{SCENARIO}")
    agent, model = Agent("a", "Look.", tools=[look]), Looping("openai:gpt-4o")
    found = await compare(agent, agent, models=model, **limit)
    assert 10 < found.calls == len(model.requests) <= 20
    assert not found.finished
    assert all(variant.passed == variant.total for variant in found.variants)
    found = await compare(agent, agent, models=model, max_calls=100)
    assert (found.finished, len(model.requests)) == (True, 2 + 6 * 9)


def test_a_revision_imports_its_own_copy_of_an_installed_project(project):
    project(6, 1, 1)
    Path("src").mkdir()
    Path("src/words.py").write_text('TEXT = "Know 9"')
    Path("a.py").write_text("import cuecard, words\nagent = cuecard.Agent('a', words.TEXT)")
    git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    for command in ("init -q", "add .", "commit -qm first"):
        subprocess.run(f"{git} {command}".split(), check=True)
    Path("src/words.py").write_text('TEXT = "Know 0"')
    path = os.pathsep.join([os.path.abspath("src"), *sys.path])
    with Loopback(default=answer) as model:
        done = model.cuecard("compare", "HEAD", "a.py", "--json", env={"PYTHONPATH": path})
    assert [variant["passed"] for variant in json.loads(done.stdout)["variants"]] == [6, 0]


async def test_scenarios_of_another_agent_in_the_same_file_are_left_out(project):
    project(2, 1, 1)
    Path("a.py").write_text(
        "from cuecard import Agent\nold, new, other = [Agent('a', 'Know 1') for _ in range(3)]"
    )
    for name in ("new", "other"):
        Path(f"{name}.scenario.yaml").write_text(f"agent: a.py:{name}\n{SCENARIO}")
    Path("q.scenario.yaml").unlink()
    found = await compare("a.py:old", "a.py:new", models=Stub())
    assert found.cases == 2


async def test_versions_in_two_processes_are_not_judged_by_two_models(project):
    project(2, 1, 1)
    Path("q.scenario.yaml").write_text(SCENARIO.replace("contains", "rubric"))
    for name in ("old", "new"):
        Path(name).mkdir()
        Path(name, "a.py").write_text(
            "from cuecard import Agent\nfrom cuecard.models import Model\n"
            f"class Own(Model):\n    name, stream = '{name}', None\n"
            "agent = Agent('a', 'Hi.', model=Own())"
        )
    with pytest.raises(ConfigError, match="--judge"):
        await compare("old/a.py", "new/a.py")
