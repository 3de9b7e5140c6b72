"""Trying an edit through the API, and carrying it back to each kind of file."""

import random
import subprocess

import pytest

from cuecard import Agent, Retry, Runner, load_agent
from cuecard.core.errors import ConfigError, ModelError
from cuecard.core.prompts import Section
from cuecard.server import Server
from cuecard.server.inspector.markdown import tree_of
from cuecard.server.inspector.patches import diff_of
from cuecard.testing import ScriptedModel
from tests.server.helpers import TOKEN, remember, serving

VARIABLE = 'variables:\n    name: mutable string = ""\n'
TOPIC = 'start_agent t:\n    description: "T"\n    reasoning:\n        instructions: ->\n'
YAML, PYTHON = "name: a\ninstruction: ", "from cuecard import Agent\nagent = Agent(\n    'a',\n"
FILES = {
    "block.yaml": YAML + "|\n  Be kind.\n\n  Greet {name} first.\n  Rules:\n    - Never guess.\n",
    "folded.yaml": YAML + ">\n  Be brief and kind. Greet\n  {name} first.\n\n  Never guess.\n",
    "plain.yaml": YAML + "Be brief, and greet {name} first.  # a remark\n",
    "double.yaml": YAML + r'"Be \"brief\" now.\nGreet {name} first.\nNever guess."',
    "single.yaml": YAML + "'Don''t write {{x}}, and greet {name} first.'\n",
    "my agent.md": "\ufeff---\r\nname: a\r\n---\r\n# Rules\r\n\r\n- Be kind.\r\n- Greet {name}\r\n",
    "triple.py": PYTHON + '    """Be brief and kind.\n\nGreet {name} first.\nNever guess.""")\n',
    "joined.py": PYTHON + '    "Be kind. "\n    "Greet {name} first.\\n"\n    "Never guess.",\n)\n',
    "topic.agent": f"{VARIABLE}{TOPIC}"
    "            | Be brief and kind.\n              Never guess.\n"
    "            | Greet {!@variables.name} first.\n            | Say bye.\n",
    "system.agent": 'system:\n    instructions: "Be brief, and greet {!@variables.name} first."\n'
    f"{VARIABLE}{TOPIC}            | Go.\n",
}
WORDS = ["Always", "don't", '"yes"', "a\\b", "x: y", "#1", "שלום", "😀"]


async def greeting(file, name):
    prompt = await Runner(load_agent(file)).explain(state={"name": name})
    return next(section for section in prompt.sections if name in section.text)


def edited(text, rng):
    """One to three lines are reworded, added or removed. The value stays."""
    lines = text.split("\n")
    for _ in range(rng.randint(1, 3)):
        row, how = rng.randrange(len(lines)), rng.choice(["word", "word", "add", "remove"])
        words = lines[row].split(" ")
        if how == "add":
            lines.insert(row + rng.randint(0, 1), f"Say {rng.choice(WORDS)} too.")
        elif how == "remove" and lines[row] and "Ada" not in lines[row] and row:
            del lines[row]
        elif (at := rng.randrange(len(words))) and words[at] not in ("Ada", "", "-"):
            words[at : at + rng.randint(0, 1)] = [rng.choice(WORDS)]
            lines[row] = " ".join(words)
    return "\n".join(lines).strip()


@pytest.mark.parametrize("name", FILES)
async def test_a_diff_gives_the_file_the_edited_text_and_keeps_its_placeholder(
    name, tmp_path, monkeypatch
):
    for seed in range(12):
        (folder := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(folder)
        (folder / name).write_bytes(FILES[name].encode())
        section = await greeting(name, "Ada")
        text = edited(section.text, random.Random(seed))
        if diff := diff_of({section: text}):
            subprocess.run(["git", "apply"], input=diff.encode(), check=True, capture_output=True)
        assert (await greeting(name, "Bo")).text == text.replace("Ada", "Bo"), diff


async def test_an_edit_that_no_file_can_take_says_why(tmp_path):
    (file := tmp_path / "a.md").write_text("Greet {name} first.\n")
    section = await greeting(file, "Ada")
    with pytest.raises(ConfigError, match=r"what \{name\} gave"):
        diff_of({section: "Greet Bo first."})
    with pytest.raises(ConfigError, match="no file of yours"):
        diff_of({Section("tools", "the agent's tools", "Use them."): "Do not."})
    file.write_text("Welcome {name} first.\n")
    with pytest.raises(ConfigError, match=r"a\.md:1: this text is not written there"):
        diff_of({section: "Greet Ada last."})


async def test_only_the_owner_uses_the_inspectors_endpoints(owner, ada, model):
    await ada.turn("s", "Hello")
    paths = (await owner.get("/openapi.json"))["paths"]
    own = [(method, path) for path in paths if "/inspector/" in path for method in paths[path]]
    assert len(own) == 8
    for method, path in own:
        assert (await ada.send(method, f"{path}?session_id=s", {"call": 1}))[0] == 403
    assert len(model.requests) == 1


async def test_a_past_call_has_the_state_of_its_moment(owner, model, effects):
    await owner.turn("s", remember("cart", "tea"), state={"name": "Ada"})
    await owner.turn("s", "Later", state={"name": "Bo"})

    async def post(what, **edit):
        return await owner.send("POST", f"/inspector/{what}?session_id=s", edit)

    states = [(await post("moment", call=number))[1]["state"] for number in (1, 2)]
    assert states == [{"name": "Ada"}, {"name": "Ada", "cart": "tea"}]
    _, tried = await post("try", call=1, state={"name": "Cy"}, repeat=2)
    assert "Name: Cy. Cart: ." in model.requests[-1].system
    assert [reply["calls"][0]["name"] for reply in tried["replies"]] == ["remember"] * 2
    assert effects == ["cart"]

    sections = (await post("moment", call=1))[1]["sections"]
    [index] = [i for i, section in enumerate(sections) if section["name"] == "instruction"]
    for wrong, status, words in (
        ({"call": 9}, 404, "no call 9"),
        ({"call": 1, "repeat": 11}, 400, "repeat"),
        ({"call": 1, "sections": {99: "x"}}, 400, "index 99"),
        ({"call": 1, "model": "gtp"}, 422, "Unknown model"),
        ({"call": 1, "sections": {index: "x"}, "state": {"name": "Cy"}}, 422, "edited too"),
    ):
        got, answer = await post("try", **wrong)
        assert (got, words in answer["error"]["message"]) == (status, True), answer


async def test_each_call_has_its_own_reply_and_a_failed_try_spares_the_others():
    model = ScriptedModel(["Rude.", "Kind.", ModelError("No credit."), "Fine."])
    agent = Agent("a", model=model, check_answer=lambda _, a: Retry("No") if "Rude" in a else None)
    async with serving(Server(agent, token=TOKEN)) as owner:
        await owner.turn("s", "Hi")
        for number, text in enumerate(["Rude.", "Kind."], 1):
            _, moment = await owner.send("POST", "/inspector/moment?session_id=s", {"call": number})
            assert moment["reply"]["text"] == text
        _, tried = await owner.send("POST", "/inspector/try?session_id=s", {"call": 1, "repeat": 2})
    assert [r.get("error", r["text"]) for r in tried["replies"]] == ["No credit.", "Fine."]


@pytest.mark.parametrize("text", [">" * 5000 + " deep", "*" * 3000 + "deep" + "*" * 3000, "[a]: b"])
def test_markdown_loses_no_text(text):
    assert tree_of(text) == [["p", {}, text]]


async def test_the_page_can_tell_that_a_call_used_the_agent_as_it_is(owner):
    await owner.turn("s", "Hello")
    [call] = await owner.get("/sessions/s/calls")
    assert call["version"] == (await owner.get("/agent"))["prompt_version"] != ""
