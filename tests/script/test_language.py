"""The newer parts of the language, and what a run records of a script."""

import logging

import pytest

from cuecard import Runner
from cuecard.core.files import Location
from cuecard.script import ScriptError, load_script
from cuecard.testing import ScriptedModel, call
from tests.script.helpers import EXAMPLES, agentforce, state_of

ROWS = 'rows: mutable list[object] = [{"data": {"Name": "Acme"}}, {"data": {"Name": "Zed"}}]'


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (path := tmp_path / "a.agent").write_text(text)
        return load_script(path, **options)

    return load


async def topic_text(agent, **options):
    model = ScriptedModel(["Hi."])
    events = [e async for e in Runner(agent, model=model).stream("Hello", trace=True, **options)]
    (prompt,) = [event.record.prompt for event in events if event.type == "call"]
    return next(section for section in prompt.sections if section.name == "topic")


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("rows.length", "2"),
        ("to_json(rows[1])", '{"data":{"Name":"Zed"}}'),
        ('to_json("a")', '"a"'),
        ('json_path(rows, "$[0].data.Name")', '["Acme"]'),
        ('json_path(to_json(rows), "$..Name")', '["Acme","Zed"]'),
        ('json_path(rows, "$[5]")', "[]"),
        ("len(rows[1:]) + len(rows[:5])", "3"),
        ("len(@system_variables.uploaded_files[0:5])", "0"),
        ("0 < rows.length < 2", "False"),
        ("@ variables . n", "0"),
    ],
)
async def test_expressions(load, expression, shown):
    agent = load(agentforce(f"| ={{!{expression}}}", variables=ROWS))
    assert (await topic_text(agent)).text == f"={shown}"


async def test_a_bad_json_path_names_its_line(load):
    with pytest.raises(ScriptError, match=r"a.agent:26: '\$\[' is not a JSONPath"):
        await topic_text(load(agentforce('| {!json_path(rows, "$[")}', variables=ROWS)))


async def test_lines_that_salesforce_lets_through_change_nothing(load):
    lines = "set n = 4\nset n = ...\nrun @actions.act\n    with sise = 1\n    set b = @inputs.size"
    text = agentforce(lines + "\n| {!n} {!b}{!rows}.", variables='rows: mutable list[object] = ""')
    assert (await topic_text(load(text, mock_actions=True))).text == "4 ."


async def test_the_host_gives_the_channel(load):
    lines = (
        'if @system_variables.current_modality == "voice":\n    | Be brief.\nelse:\n    | Lists.'
    )
    agent = load(agentforce(lines))
    assert (await topic_text(agent)).text == "Lists."
    voice = {"system_variables.current_modality": "voice"}
    assert (await topic_text(agent, state=voice)).text == "Be brief."


async def test_uploaded_files_are_those_attached(load, tmp_path):
    (file := tmp_path / "notes.txt").write_text("Hello")
    first = "@system_variables.uploaded_files[0]"
    agent = load(agentforce(f"| {{!{first}.name}} {{!{first}.mime_type}}"))
    assert (await topic_text(agent, files=[file])).text == "notes.txt text/plain"


async def test_ask_for(load):
    ask = "ask for @variables.city\n    instructions: | Ask where they live.\n| City: {!city}"
    text = agentforce("transition to @subagent.other", other=ask, variables="city: mutable string")
    model = ScriptedModel(["Where?", call("save_answers", city="Oslo"), "Thanks."])
    runner = Runner(load(text), model=model)
    await runner.run("Hi", session_id="s")
    await runner.run("Oslo", session_id="s")
    asked = ["Ask where they live." in request.system + request.late for request in model.requests]
    assert asked == [True, True, False]
    assert (await state_of(runner))["city"] == "Oslo"


async def test_a_mock_record_has_the_fields_that_the_script_reads(load):
    lines = (
        "run @actions.act\n    set rows = @outputs.ok\nset row = rows[0]\n"
        "if row.data.Amount > 0:\n    | {!rows[0].data.Name}"
    )
    text = agentforce(lines, variables="rows: mutable list[object]\nrow: mutable object")
    agent = load(text.replace("ok: boolean", "ok: list[object]"), mock_actions=True)
    assert (await topic_text(agent)).text == "[mock Name]"


async def test_each_line_and_value_knows_its_place(load):
    lines = "| One {!note}\n  two\n# a comment\nif a:\n    | Three {!n + 1}\n|\n| Four"
    section = await topic_text(load(agentforce(lines, variables='note: mutable string = "x\\ny"')))
    assert section.text == "One x\ny\ntwo\nThree 1\n\nFour"
    assert isinstance(section.source, Location)
    assert section.lines == (26, 26, 27, 30, 31, 32)
    assert section.moves == "late"
    assert [(i.name, section.text[i.start : i.end], i.source.line) for i in section.inserts] == [
        ("{!note}", "x\ny", 26),
        ("if a", "", 29),
        ("{!n + 1}", "1", 30),
    ]


@pytest.mark.parametrize("callback", ["", "    run @actions.act"])
async def test_an_exceptions_text_never_reaches_the_model(load, callback):
    calls = []

    def act():
        calls.append(1)
        if len(calls) > bool(callback):
            raise RuntimeError("password=hunter2")

    text = agentforce(tools=f"t: @actions.act\n{callback}")
    model = ScriptedModel([call("t"), "Sorry.", "Hello."])
    runner = Runner(load(text, actions={"act": act}), model=model)
    if callback:
        with pytest.raises(ScriptError, match="hunter2"):  # the developer is told
            await runner.run("Go", session_id="s")
    await runner.run("Go", session_id="s")
    assert len(model.requests) == 2
    assert "hunter2" not in repr(model.requests)


def test_a_misspelt_action_or_output_is_reported(caplog):
    given = {"find_ordr": {}, "flow://CancelOrder": {"refnd": 1}, "helper": print}
    with caplog.at_level(logging.WARNING, "cuecard"):
        load_script(EXAMPLES / "orders.agent", actions=given, mock_actions=True)
    assert [message.rpartition(". ")[2] for message in caplog.messages] == [
        "Did you mean 'find_order'?",
        "Did you mean 'refund'?",
    ]
