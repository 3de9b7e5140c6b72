import dataclasses
import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from cuecard import Agent, Runner, load_agent
from cuecard.core.errors import ConfigError
from cuecard.core.files import FileError
from cuecard.loaders import agent_schema, check_file
from cuecard.loaders.format import AgentFile
from cuecard.loaders.loading import read_actions
from cuecard.testing import ScriptedModel
from tests.loopback import Call, Loopback

EXAMPLES = Path(__file__).parents[2] / "examples"
CODE = """
    from dataclasses import dataclass
    from cuecard import Agent

    calls = []
    def note(text: str) -> int:
        calls.append(text)
        return len(calls)
    def total() -> int:
        return len(calls)
    def is_staff(ctx):
        return ctx.state.get("staff")
    def greeting(ctx):
        return f"Greet {ctx.state['name']}."
    @dataclass
    class Answer:
        city: str
    helper = Agent("helper", "Help.")
"""


async def instruction(path, **options):
    prompt = await Runner(load_agent(path)).explain(**options)
    return next(s for s in prompt.sections if s.name in ("instruction", "replace"))


def errors(path):
    with pytest.raises(FileError) as caught:
        load_agent(path)
    return [f"{found.file}:{found.line} {found.message}" for found in caught.value.diagnostics]


def test_the_keys_are_the_parameters_of_agent():
    parameters = {field.name for field in dataclasses.fields(Agent)}
    assert set(AgentFile.__struct_fields__) == parameters - {
        "source",
        "branches",
        "fingerprint",
    } | {"template"}


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.yaml", "name: a\ninstruction: Hi {name}.", 2),
        ("a.YML", "# note\nname: a\ninstruction: |\n  Hi {name}.\n", 4),
        ("a.yaml", "instruction:\n  preset: minimal\n  append: Hi {name}.", 3),
        ("a.md", "---\nname: a\n---\n\n\nHi {name}.\n", 6),
        ("a.md", "---\ninstruction: {preset: minimal}\n---\nHi {name}.", 4),
        ("a.md", "---\n---\nHi {name}.", 3),
        ("a.txt", "\nHi {name}.", 2),
        ("my files/a.MD", "Hi {name}.", 1),
    ],
)
@pytest.mark.parametrize("windows", [False, True])
async def test_an_instruction_knows_its_line(write, name, text, line, windows):
    saved = text.replace("\n", "\r\n").encode("utf-8-sig") if windows else text.encode()
    Path(write(name, "")).write_bytes(saved)
    section = await instruction(name, state={"name": "Zoë"})
    assert (section.text, str(section.source)) == ("Hi Zoë.", f"{name}:{line}")
    assert load_agent(name).name == "a"


async def test_replace_is_exact_and_a_function_is_called(write):
    write("code.py", CODE)
    assert (
        await instruction(write("a.yaml", "instruction: {replace: 'Be {x}. '}"))
    ).text == "Be {x}. "
    section = await instruction(
        write("b.yaml", "instruction: code.py:greeting"), state={"name": "Al"}
    )
    assert (section.text, str(section.source)) == ("Greet Al.", "code.py:12")
    prose = "Explain code.py:greeting"
    assert (await instruction(write("c.yaml", f"instruction: {prose}"))).text == prose


async def test_paths_are_relative_to_each_file(write):
    write("team/parts/code.py", CODE)
    write("team/parts/rules/style.md", "Be brief.")
    write("team/parts/clerk.md", "---\ntools: code.py:note\nrules: rules\n---\nFile things.")
    write("team/parts/expert.yaml", "description: Knows things.")
    root = write(
        "team/root.yaml",
        """
        tools: [parts/expert.yaml, {function: parts/code.py:total, when: parts/code.py:is_staff}]
        sub_agents: [parts/clerk.md, parts/code.py:helper, {name: inline}]
        """,
    )
    runner = Runner(load_agent(root))
    assert list(runner.agents) == ["root", "clerk", "helper", "inline", "expert"]
    assert str(runner.agents["inline"].source) == "team/root.yaml:2"
    assert {"ask_expert", "total"} & {*(await runner.explain()).tools} == {"ask_expert"}
    assert "total" in (await runner.explain(state={"staff": True})).tools
    assert "Be brief." in (await runner.explain(agent="clerk")).text


async def test_tools_share_their_module_and_the_answer_is_typed(write, monkeypatch):
    write("code.py", CODE)
    path = write("a.yaml", "tools: [code.py:note, code.py:total]\noutput_type: code.py:Answer")
    with Loopback(Call("note", text="x"), Call("total"), '{"city": "Oslo"}') as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        answer = await Runner(load_agent(path)).run("Go")
    assert answer.city == "Oslo"
    assert server.said("tool") == ["1", "1"]


def test_an_edit_to_python_is_seen_and_same_names_stay_apart(write):
    agent = "from cuecard import Agent\nagent = Agent({!r})"
    write("one/json.py", agent.format("one"))
    write("two/json.py", agent.format("two"))
    assert [load_agent(f"{folder}/json.py").name for folder in ("one", "two")] == ["one", "two"]
    write("one/json.py", agent.format("new"))
    assert load_agent("one/json.py:agent").name == "new"
    assert __import__("json").dumps(1) == "1"


def test_a_file_imports_those_beside_it_once(write):
    write("app/shared_part.py", "seen = []\ndef count() -> int:\n    return len(seen)")
    write("app/first.py", "import shared_part\nshared_part.seen.append(1)\ndef f(): ...")
    agent = load_agent(write("app/a.yaml", "tools: [first.py:f]\nmemory: shared_part.py:count"))
    assert agent.memory() == 1


def test_mcp_commands_start_beside_the_file(write):
    text = """
        prompt_server: python "my prompts.py"
        mcp_servers:
          docs: {command: node, args: [server.js, 1.10], env: {DEBUG: no}}
    """
    agent, folder = load_agent(write("app/a.yaml", text)), os.path.abspath("app")
    assert agent.prompt_server == {"command": "python", "args": ["my prompts.py"], "cwd": folder}
    assert agent.mcp_servers["docs"] == {
        "command": "node", "args": ["server.js", "1.10"], "env": {"DEBUG": "no"}, "cwd": folder,
    }  # fmt: skip


def test_a_file_cannot_redirect_a_key(write, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    for text in ("base_url: x", "api_key: x", "settings: {base_url: x}", "settings: {headers: {}}"):
        assert "Unknown key" in errors(write("a.yaml", text))[0]
    text = "mcp_servers: {s: {url: 'http://127.0.0.1/mcp', headers: {A: '${OPENAI_API_KEY}'}}}"
    [found] = check_file(write("a.yaml", text)).diagnostics
    assert "only to its own provider" in found.message


def test_all_errors_come_in_one_pass(write):
    write("code.py", CODE)
    write("broken.py", "x = 1\nraise ValueError('no luck')")
    write("child.md", "---\nname: c\nmodle: x\n---\nHi")
    text = """
        tools:
          - code.py:nota
          - broken.py:x
          - code.py:calls
        output_type: {type: nothing}
        sub_agents: [child.md, chlid.md, a.yaml]
    """
    expected = [
        "a.yaml:2 code.py has no 'nota'. Did you mean 'note'?",
        "a.yaml:4 code.py:calls is a list, not a function.",
        "a.yaml:5 Not a JSON Schema",
        "a.yaml:6 chlid.md: there is no such file. Did you mean 'child.md'?",
        "a.yaml:6 Agent files name each other without end: a.yaml -> a.yaml.",
        "broken.py:2 ValueError: no luck",
        "child.md:3 Unknown key 'modle'. Did you mean 'model'?",
    ]
    found = errors(write("a.yaml", text))
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.md", "---\nname: a\nHi", "never closed"),
        ("a.md", "---\ninstruction: One.\n---\nTwo.", "keep one or the other"),
        ("a.yaml", "", "is empty"),
        ("a.yaml", "tools:\n  - function:", "Expected text, not nothing"),
        ("a.yaml", "sub_agents: ''", "Expected a list"),
        ("a.yaml", "settings: {temperature: '0.5'}", "Remove the quotes"),
        ("a.yaml", "Just prose.", "Expected a mapping"),
        ("a.yaml", "instruction: {replace: x}\nplanning: true", "no place for planning"),
        ("a.yaml", "variables: {n: {type: integer, default: many}}", "cannot take 'many'"),
        ("a.rst", "Hi", "is no agent file"),
        ("a.py", "x = 1", "defines no Agent"),
        ("a.py", "def f(:", "a.py:1:1: error: SyntaxError"),
        ("a.py", "raise SystemExit(3)", "SystemExit: 3"),
        ("a.py", "from cuecard import Agent\na = Agent('a')\nb = Agent('b')", "It has a, b"),
    ],
)
def test_what_cannot_load_says_why(write, name, text, expected):
    with pytest.raises(ConfigError, match=expected):
        load_agent(write(name, text))


@pytest.mark.parametrize("actions", ["orders_actions.py", "orders_actions.yaml"])
async def test_a_script_takes_its_actions_from_a_file(actions, monkeypatch):
    agent = load_agent(EXAMPLES / "orders.agent", actions=EXAMPLES / actions)
    with Loopback(Call("orders"), Call("find", order_id="A-1001"), "Packing.") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        await Runner(agent).run("Where is A-1001?")
    assert '"total":42.5' in server.said("tool")[-1]


def test_actions_are_a_files_own_functions_and_need_a_script(write):
    write("do.py", "from os import remove\ndef _f(): ...\ndef g(): ...\nACTIONS = {'flow://H': _f}")
    assert list(read_actions("do.py")) == ["g", "flow://H"]
    with pytest.raises(ConfigError, match="has no script"):
        load_agent(write("a.yaml", "name: a"), actions="do.py")


def test_the_schema_agrees_with_the_loader():
    validator = jsonschema.Draft202012Validator(agent_schema())
    for name in ("assistant.yaml", "team.yaml"):
        validator.validate(yaml.safe_load((EXAMPLES / name).read_text()))
    assert not validator.is_valid({"sub_agents": [{"nmae": "x"}]})


def test_a_setting_that_is_ignored_is_logged(write, caplog):
    load_agent(write("a.yaml", "instruction: {replace: One., append: Two.}"))
    assert "a.yaml:1: 'replace' is the whole prompt" in caplog.text


def test_actions_that_are_no_mapping(write):
    with pytest.raises(ConfigError, match="ACTIONS must map"):
        load_agent(write("a.agent", "start_agent a:"), actions=write("acts.py", "ACTIONS = 3"))


async def test_guidance_is_text_a_file_or_a_function_and_each_line_knows_its_place(write):
    write("code.py", CODE)
    write("texts/tone.md", "Be warm,\n{name}.\n")
    text = """
        instruction: "@texts/tone.md"
        placement: leading
        guidance:
          - >
            One that is
            folded.

            For {name}.
          - code.py:greeting
    """
    agent = load_agent(write("a.yaml", text))
    prompt = await Runner(agent).explain(state={"name": "Al"})
    lines = [
        (line, str(section.source_at(index)))
        for section in prompt.sections
        if section.name in ("instruction", "guidance")
        for index, line in enumerate(section.text.split("\n"))
    ]
    assert lines == [
        ("Be warm,", "texts/tone.md:1"),
        ("Al.", "texts/tone.md:2"),
        ("One that is folded.", "a.yaml:5"),
        ("For Al.", "a.yaml:8"),
        ("Greet Al.", "code.py:12"),
    ]
    assert agent.placement == "leading"


def test_a_file_of_credentials_is_no_instruction(write):
    write("secrets.txt", "hunter2")
    assert "credentials" in errors(write("a.yaml", "instruction: '@secrets.txt'"))[0]


async def test_extensions_an_input_check_and_deps(write):
    code = """
        from dataclasses import dataclass
        from cuecard.extensions.base import Extension

        @dataclass
        class Shop:
            name: str
        class Sign(Extension):
            async def contribute(self, ctx, parts):
                parts.add("sign", f"Sign as {ctx.deps.name}.")
        def screen(ctx, text):
            return "Not that." if "secret" in text else None
    """
    write("code.py", code)
    text = "extensions: code.py:Sign\ndeps_type: code.py:Shop\ncheck_input: code.py:screen"
    runner = Runner(load_agent(write("a.yaml", text)), model=ScriptedModel([]))
    deps = runner.deps_from({"name": "Fernleaf"})
    assert "Sign as Fernleaf." in (await runner.explain(deps=deps)).text
    assert await runner.run("A secret?", deps=deps) == "Not that."


async def test_a_state_type_gives_a_file_its_keys(write):
    write("trip.py", "import dataclasses\n@dataclasses.dataclass\nclass Trip:\n    bags: int = 2")
    agent = load_agent(write("a.yaml", "state_type: trip.py:Trip\nguidance: '{bags} bags'"))
    assert (await Runner(agent).explain()).text.endswith("2 bags")
