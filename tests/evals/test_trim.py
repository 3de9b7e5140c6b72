import json
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from cuecard import Agent, load_agent
from cuecard.cli.trim import command
from cuecard.core.errors import ConfigError
from cuecard.core.messages import Usage
from cuecard.evals import BudgetError, trim
from cuecard.models.base import Model, Reply
from tests.loopback import Loopback

SCENARIO = """\
dataset: rows.csv
turns:
  - user: "{word}"
    expect: {reply: {equals: known}}
"""


def answer(system, word):
    return "known" if word in system else "unknown"


class Stub(Model):
    """Knows a word if the prompt has it."""

    name = "openai:gpt-4o"

    def __init__(self):
        self.prompts = []

    async def stream(self, request):
        self.prompts.append(prompt := request.system + request.late)
        yield answer(prompt, request.messages[-1].text)
        yield Reply(usage=Usage(len(prompt) // 4, 1))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("q.scenario.yaml").write_text(SCENARIO)
    Path("rows.csv").write_text("word\napple\npear\n")


def verdicts(found):
    return {part.text: part.verdict for part in found.parts}


async def test_a_planted_prompt_of_forty_parts():
    parts = [f"Filler number {number}." for number in range(40)]
    parts[3], parts[17], parts[30], parts[38] = "An apple.", "A pear.", "A pear too.", "A plum."
    Path("p.txt").write_text(text := "\n\n".join(parts) + "\n")
    Path("rows.csv").write_text("word\napple\npear\nplum\n")
    found = await trim("p.txt", model=(model := Stub()))
    assert [p.source for p in found.parts if p.verdict != "no effect seen"] == [
        "p.txt:7",
        "p.txt:35",
        "p.txt:77",
    ]
    assert found.files == {"p.txt": "An apple.\n\nA pear.\n\nA plum.\n"}
    assert found.files["p.txt"].strip() in model.prompts[-6:]
    assert found.calls == len(model.prompts) <= 41 * 3 / 2
    assert (found.confirmed, found.confirmation[1].passed) == (True, 3)
    saved = found.tokens_before - found.tokens_after
    assert found.saved_per_1000_calls == pytest.approx(saved * 2.5 / 1000)
    assert Path("p.txt").read_text() == text


async def test_marks_headings_and_untested_rules():
    Path("p.md").write_text(
        "# Fruit\n\n- apple\n- pear\n- fig\n\n# Other\n\nNever give legal advice.\n\n"
        "Be brief. <!-- keep -->\n\nBe warm.\n\nBe quick.\n\n# Gone\n\nAll of it.\n"
    )
    found = await trim("p.md", model=Stub(), keep=["be WARM", "p.md:15"])
    assert list(verdicts(found).values()) == [
        *["kept", "needed", "needed", "no effect seen"],
        *["kept", "no effect seen", "kept", "kept", "kept", "no effect seen", "no effect seen"],
    ]
    assert "look at them first: p.md:9." in found.to_markdown()
    with pytest.raises(ConfigError, match="matches 'be cold'"):
        await trim("p.md", model=Stub(), keep="be cold")


async def test_an_agent_file_with_guidance_and_rule_files():
    Path("a.yaml").write_text(
        "name: a\ninstruction: |\n  Hello {name}.\n\n  An apple for {name}.\n"
        "guidance: Be warm.\nrules: [one.md, two.md]\n"
    )
    Path("one.md").write_text("Use tabs.\n\nA pear.\n")
    Path("two.md").write_text("Use spaces.\n")
    Path("q.scenario.yaml").write_text(f"state: {{name: Ada}}\n{SCENARIO}")
    found = await trim("a.yaml", model=(model := Stub()))
    assert {part.source: part.verdict for part in found.parts} == {
        "a.yaml:3": "no effect seen",
        "a.yaml:5": "needed",
        "a.yaml:6": "no effect seen",
        "one.md:1": "no effect seen",
        "one.md:3": "needed",
        "two.md:1": "no effect seen",
    }
    tested = min(model.prompts[-4:], key=len)
    subprocess.run(["git", "apply"], input=found.diff.encode(), check=True)
    again = await trim(load_agent("a.yaml"), model=(model := Stub()))
    assert (model.prompts[0], again.diff) == (tested, "")


SCRIPT = """\
language:
    default_locale: "en_US"

variables:
    vip: mutable boolean = True

start_agent desk:
    description: "Fruit"
    reasoning:
        instructions: ->
            | An apple.
            if @variables.vip:
                | A fig, as {!@variables.vip}.
            if not @variables.vip:
                | A plum.
            | A pear.
"""
FOLDED = "instruction: >\n  An\n  apple.\n\n  A\n  fig.\n\n  A pear.\n"


@pytest.mark.parametrize(("file", "text"), [("a.agent", SCRIPT), ("a.yaml", FOLDED)])
async def test_the_proposed_file_loads_and_says_the_rest(file, text):
    Path(file).write_text(text)
    found = await trim(file, model=Stub())
    assert list(verdicts(found).values()) == ["needed", "no effect seen", "needed"]
    assert ("plum" in found.files[file]) == ("plum" in text)
    Path(file).write_text(found.files[file])
    assert list(verdicts(await trim(file, model=Stub()))) == ["An apple.", "A pear."]


GUIDANCE = """\
guidance:
  - Use tabs. # Use tabs.
  - 'Don''t run.'
  - A pear.
  - "Say \\"{{hi}}\\"."
  - Be long
    and slow.
  - >
    Folded
    text.

"""


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
@pytest.mark.parametrize(
    ("file", "form"),
    [("a.yaml", "{}instruction: An apple.\n"), ("a.md", "---\n{}---\nAn apple.\n")],
)
async def test_a_list_item_goes_whole_however_it_is_written(file, form, mark, end):
    def saved(guidance):
        return (mark + form.format(guidance).replace("\n", end)).encode()

    Path(file).write_bytes(saved(GUIDANCE))
    found = await trim(file, model=Stub())
    subprocess.run(["git", "apply"], input=found.diff.encode(), check=True)
    assert Path(file).read_bytes() == saved("guidance:\n  - A pear.\n\n")


@pytest.mark.parametrize("value", [" Be warm.", " |\n  Be warm.", "\n  - Be warm.\n  - Be slow."])
@pytest.mark.parametrize(
    ("file", "form"),
    [
        ("a.yaml", "\ufeff{}instruction: An apple, a pear.\n"),
        ("a.md", "---\nname: a\n{}---\nAn apple, a pear.\n"),
        ("a.md", "---\n{}---\nAn apple, a pear.\n"),
    ],
)
async def test_guidance_that_all_goes_takes_its_key_along(file, form, value):
    Path(file).write_text(form.format(f"guidance:{value}\n"), encoding="utf-8")
    assert (await trim(file, model=Stub())).files[file] == form.format("")


async def test_a_cut_that_would_break_the_yaml_is_left_to_the_author():
    Path("a.yaml").write_text(
        "instruction: |\n  A fig.\n\n      An apple.\n\n  A pear.\nguidance:\n  - Be warm.\n"
    )
    found = await trim("a.yaml", model=Stub())
    subprocess.run(["git", "apply"], input=found.diff.encode(), check=True)
    assert "-A fig." in found.by_hand
    assert list(verdicts(await trim("a.yaml", model=Stub()))) == [
        "A fig.",
        "    An apple.",
        "A pear.",
    ]


@pytest.mark.parametrize(
    "flags", ["-o rows.csv", "--html q.scenario.yaml", "--patch p.txt", "-o x --patch ./x"]
)
def test_no_input_is_written_over(flags):
    Path("p.txt").write_text("An apple, a pear.")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert CliRunner().invoke(command, ["p.txt", *flags.split()]).exit_code == 2
    assert {path: path.read_bytes() for path in before} == before


async def test_an_agent_made_in_python():
    found = await trim(Agent("a", "An apple.\n\nA fig.\n\nA pear."), model=Stub())
    assert list(verdicts(found).values()) == ["needed", "no effect seen", "needed"]
    assert ("-A fig." in found.by_hand, found.diff, found.files) == (True, "", {})


async def test_cases_that_never_pass_give_no_proposal():
    Path("p.md").write_text("A fig.\n\nA plum.\n")
    with pytest.raises(ConfigError, match="No case passes"):
        await trim("p.md", model=Stub())


async def test_a_search_goes_on_where_its_budget_ended():
    Path("p.md").write_text("\n\n".join(["apple", *"abcdefgh", "pear"]))
    whole = await trim("p.md", model=Stub())
    with pytest.raises(BudgetError):
        await trim("p.md", model=Stub(), max_calls=12)
    rest = await trim("p.md", model=Stub())
    assert (rest.reused, rest.calls, rest.diff) == (12, whole.calls - 12, whole.diff)


def test_the_command_line():
    Path("a.md").write_text(
        text := "---\nrules: [r.md]\n---\nAn apple.\n\n<b>Fig</b>.\n\nA pear.\n"
    )
    Path("r.md").write_text("Use tabs.\n")

    def reply(body):
        return answer(body["messages"][0]["content"], body["messages"][-1]["content"])

    with Loopback(default=reply) as model:
        assert model.cuecard("trim", "a.md", "-o", "./a.md").returncode == 2
        assert model.cuecard("trim", "a.md", "-o", "r.md", "--cache", "fresh").returncode == 2
        model.requests.clear()
        flags = "-o", "b.md", "--html", "r.html", "--json", "--cache", "fresh"
        done = model.cuecard("trim", "a.md", *flags)
    found = json.loads(done.stdout)
    assert (done.returncode, found["calls"]) == (0, len(model.requests))
    assert [found["parts"][1][key] for key in ("source", "text", "tokens", "verdict")] == [
        "a.md:6",
        "<b>Fig</b>.",
        3,
        "no effect seen",
    ]
    assert Path("b.md").read_text() == text.replace("<b>Fig</b>.\n\n", "")
    assert (Path("a.md").read_text(), Path("r.md").read_text()) == (text, "Use tabs.\n")
    assert "--patch" in done.stderr
    assert "&lt;b&gt;Fig" in Path("r.html").read_text(encoding="utf-8")
