"""A scenario runs once for each row, however the rows were saved."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuecard.core.errors import ConfigError
from cuecard.testing import load_cases

SCENARIO = """\
dataset: {file}
turns:
  - user: {question}
    model: "It is {label}."
    expect: {reply: {matches: "^It is {label}.$"}}
"""
CLEAN = 'question,label\n"Où, svp?",c++\n"Say ""hi""\nnow",{question}\n'
MEANT = [("Où, svp?", "It is c++."), ('Say "hi"\nnow', "It is {question}.")]


def load(project, text, file="rows.csv", scenario=SCENARIO):
    (project.folder / file).write_bytes(text.encode())
    project.write("a.scenario.yaml", "agent: agent.yaml\n" + scenario.replace("{file}", file))
    return load_cases()


def said(cases):
    return [(case.scenario.turns[0].user, case.scenario.turns[0].model) for case in cases]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'sep=;\nquestion;label\nOù, svp?;c++\n"Say ""hi""\nnow";{question}',
        'question\tlabel\nOù, svp?\tc++\n"Say ""hi""\nnow"\t{question}',
        "Questions of May,\n,\n" + CLEAN + ",\n\n",
        CLEAN.replace("question,label", " Question , LABEL,,"),
        CLEAN.replace("c++\n", "c++\nquestion,label\n"),
    ],
)
def test_csv_as_people_save_it(project, text):
    assert said(load(project, text)) == MEANT
    assert project.run().count("passed") == 2


def test_json_lines_keep_their_types_and_csv_loses_nothing(project):
    scenario = """\
dataset: {file}
state: {a: "{a}", b: "{b}", c: "{c}", d: "<{a}>", e: "{{a}}"}
turns: [{user: "{a}", expect: {max_tokens: "{a}"}}]
"""
    row = {"a": 7, "b": "false", "c": [{"x": None}]}
    (case,) = load(project, f"\ufeff{json.dumps(row)}\r\n\r\n", "Rows.JSONL", scenario)
    assert case.scenario.state == row | {"d": "<7>", "e": "{a}"}
    (case,) = load(project, "a,b,c\n7,FALSE,007", scenario=scenario)
    assert case.scenario.state == {"a": 7, "b": False, "c": "007", "d": "<7>", "e": "{a}"}
    (turn,) = case.scenario.turns
    assert (turn.user, turn.expect.max_tokens) == ("7", 7)


@pytest.mark.parametrize(
    ("file", "text", "error"),
    [
        ("rows.csv", "question,lable\na,b", "no column 'label'. Did you mean 'lable'?"),
        ("rows.csv", "question,label\na,b\nc, d,e", "rows.csv:3: this row has 3 cells"),
        ("rows.csv", 'question,label\na,b\n"c,d', "rows.csv:3: this is not valid CSV"),
        ("rows.csv", "question,label\na,b\n,c", "row at rows.csv:3, which has no question"),
        ("rows.csv", "question,label,Label\na,b,c", "2 columns called 'label'"),
        ("rows.csv", "id,question,label\n1,a,b\n1,c,d", "the id '1' is also at rows.csv:2"),
        ("rows.csv", "question,label\n", "has no rows"),
        ("rows.jsonl", '{"question": "a", "label": "b"}\n[1]', "rows.jsonl:2: each line"),
        ("rows.xlsx", "PK", "a dataset is a .csv"),
    ],
)
def test_a_mistake_in_a_dataset(project, file, text, error):
    with pytest.raises(ConfigError) as raised:
        load(project, text, file)
    assert error in str(raised.value)


def test_a_scenario_must_use_its_dataset(project):
    with pytest.raises(ConfigError, match="uses no column"):
        load(project, CLEAN, scenario="dataset: {file}\nturns: [{user: a, expect: {topic: b}}]")


def test_a_row_keeps_its_id_when_others_change(project):
    before = load(project, "question,label\na,x\nb,y\nb,y")
    after = load(project, "label,question\nz,c\ny,b\nx,a")
    assert len({case.id for case in before}) == 3
    assert [case.id for case in before[:2]] == [after[2].id, after[1].id]
    first, second = [load(project, f"id,question,label\n7,a,{label}")[0] for label in "xy"]
    assert first.id == second.id == "a.scenario.yaml::a [7]"
    assert first.digest != second.digest


def test_a_failure_names_its_row(project):
    load(project, "question,label\na,x\nb,y", scenario=SCENARIO.replace("^It is {label}", "x"))
    good, bad = project.run().results
    assert (good.status, bad.name) == ("passed", "a [line 3]")
    assert "a.scenario.yaml:6, with rows.csv:3" in bad.explanation()


CELL = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"), min_size=1)


@settings(max_examples=60, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.tuples(*[CELL.map(str.strip).filter(bool)] * 2), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_cell_arrives_as_it_was_written(project, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("question", "label"), *rows])
    assert said(load(project, text.getvalue())) == [(a, f"It is {b}.") for a, b in rows]
