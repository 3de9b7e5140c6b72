"""The agent files of Claude Code, ADK and PraisonAI."""

import json

import pytest

from cuecard import Runner, load_agent
from cuecard.loaders import check_file
from cuecard.testing import ScriptedModel, call

BODY = "Write <main>{children}</main> and {{this}}."


def said(path, severity):
    found = check_file(path).diagnostics
    return [f"{each.line}: {each.message}" for each in found if each.severity == severity]


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("a.md", "description: Reviews.\nmodel: inherit"),
        ("a.md", "description: Reviews.\ntools: Read, Grep"),
        ("a.md", "description: Reviews.\ncolor: blue"),
        ("a.md", "description: Reviews. Use it when: code changed"),
        ("a.md", 'description: Reviews.\n\n<example>\nuser: "Hi"\nuser: "So"\n</example>'),
        (".claude/agents/a.md", "description: Reviews."),
    ],
)
async def test_a_claude_sub_agent_loads_with_its_body_as_it_is(write, name, head):
    agent = load_agent(write(name, f"---\nname: reviewer\n{head}\n---\n{BODY}\n"))
    assert (agent.name, agent.description[:8]) == ("reviewer", "Reviews.")
    [section] = [s for s in (await Runner(agent).explain()).sections if s.name == "instruction"]
    assert (section.text, section.source.line) == (BODY, head.count("\n") + 5)


def test_its_models_and_tools_are_mapped_and_the_rest_reported(write):
    write(".claude/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: PDFs.\n---\nRead.")
    path = write(
        ".claude/agents/a.md",
        """
        ---
        description: Use when: ever
        model: sonnet
        tools: Read, Edit, Write, Bash(git:*), Task(a, b)
        disallowedTools: [Write]
        skills: pdf, gone
        hooks:
          PreToolUse: []
        ---
        Review.
        """,
    )
    agent = load_agent(path)
    assert agent.model.startswith("anthropic:claude-sonnet")
    assert [each.name for each in agent.tools] == ["read_file", "edit_file"]
    assert agent.tools[1].confirm
    assert len(agent.skills) == 1
    warnings = "\n".join(said(path, "warning"))
    for left_out in ("4: These tools", "Task(a, b)", "Bash(git:*)", "'gone'", "7: Claude Code's"):
        assert left_out in warnings


async def test_a_file_of_our_own_stays_a_template_and_keeps_its_errors(write):
    head = "---\nname: a\ndescription: Helps.\n"
    prompt = await Runner(load_agent(write("a.md", head + "---\nHi {x}"))).explain(state={"x": 1})
    assert "Hi 1" in prompt.text
    assert "Unknown key 'modle'" in said(write("a.md", head + "modle: x\n---\nHi"), "error")[0]


async def test_an_adk_tree_runs(write):
    write("dice/__init__.py", "")
    write("dice/sides.py", "SIDES = 6")
    write(
        "dice/tools.py",
        "from .sides import SIDES\ndef roll(tool_context):\n"
        "    tool_context.state['rolled'] = SIDES\n    return SIDES",
    )
    write(
        "dice/parts/roller.yaml",
        "name: roller\ndescription: Rolls.\nmodel: gemini-2.5-pro\ninstruction: Roll.\n"
        "tools:\n  - name: dice.tools.roll",
    )
    root = write(
        "dice/root_agent.yaml",
        """
        name: root
        model: gemini-2.5-flash
        static_instruction: Keep {braces}.
        instruction: Help {name?}.
        generate_content_config: {maxOutputTokens: 50}
        sub_agents:
          - config_path: parts/roller.yaml
        """,
    )
    agent = load_agent(root)
    assert (agent.model, agent.settings.max_tokens) == ("gemini:gemini-2.5-flash", 50)
    assert agent.sub_agents[0].model == "gemini:gemini-2.5-pro"
    model = ScriptedModel([call("transfer_to_roller"), call("roll"), "Six."])
    assert await Runner(agent, model=model).run("Go", state={"name": "Al"}) == "Six."
    assert "Keep {braces}." in model.requests[0].system
    assert "Help Al." in model.requests[0].system
    assert model.requests[2].messages[-1].text == "6"


ADK_SEQUENCE = {
    "root_agent.yaml": "agent_class: SequentialAgent\nname: line\nsub_agents:\n"
    "  - config_path: writer.yaml\n  - config_path: editor.yaml",
    "writer.yaml": "name: writer\ninstruction: Write on Tea.\noutput_key: draft",
    "editor.yaml": "name: editor\ninstruction: Edit {draft}",
}
PRAISON_ROLES = {
    "agents.yaml": """
        framework: praisonai
        topic: Tea
        roles:
          writer:
            role: Writer
            backstory: Keeps {braces}.
            tools: ['']
            tasks:
              write: {description: 'Write on {topic}.', expected_output: A page.}
          editor:
            role: Editor
            llm: {model: openai/gpt-4o}
            tasks:
              edit: {description: 'Edit {{previous_output}}'}
    """
}
PRAISON_STEPS = {
    "agents.yaml": """
        variables: {drink: Tea}
        agents:
          - {name: writer, instructions: Be brief.}
        steps:
          - {agent: writer, action: 'Write on {{drink}}.'}
          - {agent: writer, action: 'Edit {{previous_output}}'}
    """
}


@pytest.mark.parametrize("files", [ADK_SEQUENCE, PRAISON_ROLES, PRAISON_STEPS])
async def test_each_turn_passes_through_a_sequence(write, files):
    first, *_ = [write(name, text) for name, text in files.items()]
    assert check_file(first).diagnostics == []
    model = ScriptedModel(["Draft 1.", "Final 1.", "Draft 2.", "Final 2."])
    runner = Runner(load_agent(first), model=model)
    for n in (1, 2):
        assert await runner.run("Go", session_id="s") == f"Final {n}."
        writer, editor = [f"{r.system}{r.late}" for r in model.requests[-2:]]
        assert "Write on Tea." in writer
        assert f"Edit Draft {n}." in editor


@pytest.mark.parametrize(
    ("text", "product", "obstacle"),
    [
        ("agent_class: LoopAgent\nname: a\nmax_iterations: 3", "ADK", "LoopAgent"),
        ("name: a\nbefore_tool_callbacks: [{name: x.guard}]", "ADK", "before_tool_callbacks"),
        ("name: a\ntools: [{name: load_memory}]", "ADK", "load_memory"),
        (
            "tools: [{name: McpToolset, args: {stdio_server_params: {}, tool_filter: []}}]",
            "ADK",
            "McpToolset",
        ),
        ("roles: {a: {role: A, tools: [InternetSearchTool]}}", "PraisonAI", "tools.py"),
        ("agents: {a: {role: A}}\nsteps: [{parallel: []}]", "PraisonAI", "parallel"),
        ("agents: {a: {role: A}}\nprocess: hierarchical", "PraisonAI", "hierarchical"),
        ("agents: nobody", "PraisonAI", "mapping"),
    ],
)
def test_what_cannot_run_names_the_format_and_the_obstacle(write, text, product, obstacle):
    [error] = said(write("a.yaml", text), "error")
    assert product in error
    assert obstacle in error


def test_a_plugins_agent_and_other_spellings(write):
    write("kit/.claude-plugin/plugin.json", "{}")
    assert not said(write("kit/agents/a.md", f"---\ndescription: A.\n---\n`{BODY}`"), "warning")
    agent = load_agent(
        write("b.md", "---\ndescription: B.\ntools: Read Grep\nmodel: opus[1m]\n---")
    )
    assert [each.name for each in agent.tools] == ["read_file", "search"]
    assert agent.model.startswith("anthropic:claude-opus")


def test_a_json_schema_under_adks_key_is_a_misspelt_key(write):
    [error] = said(write("a.yaml", "instruction: Hi\noutput_schema: {type: object}"), "error")
    assert "Did you mean 'output_type'" in error and "ADK" not in error


def misshapen(value):
    """Copies of it, each with one part in another shape."""
    yield from ("x", [["x"]], {"x": {"y": []}})
    if isinstance(value, dict):
        yield from (value | {key: new} for key in value for new in misshapen(value[key]))
    elif isinstance(value, list):
        yield from ([new] for new in misshapen(value[0]))


@pytest.mark.parametrize(
    "whole",
    [
        {
            "agent_class": "LlmAgent",
            "static_instruction": "Hi",
            "output_schema": {"name": "tools.Out"},
            "generate_content_config": {"temperature": 1},
            "disallow_transfer_to_peers": False,
            "sub_agents": [{"config_path": "b.yaml"}],
            "tools": [{"name": "McpToolset", "args": {"stdio_server_params": {"command": "x"}}}],
        },
        {
            "variables": {"a": "b"},
            "roles": {"r": {"role": "R", "llm": {"model": "gpt-4o"}, "tools": ["find"]}},
            "steps": [{"name": "s", "agent": "r", "action": "Go"}],
        },
    ],
)
def test_a_value_of_the_wrong_shape_gets_a_plain_message(write, whole):
    write("tools.py", "class Out: ...\ndef find(): ...")
    for each in misshapen(whole):
        found = check_file(write("a.yaml", json.dumps(each))).diagnostics
        assert not [d for d in found if "Node(" in d.message or len(d.message) > 700], each
