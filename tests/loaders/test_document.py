import json
from contextlib import suppress
from typing import Annotated, Any, Literal

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Meta, Struct

from cuecard.core import yaml_reader
from cuecard.core.files import FileError
from cuecard.core.yaml_reader import Document
from cuecard.loaders.format import AgentFile


class Order(Struct):
    name: str
    count: Annotated[int, Meta(ge=1)] = 1
    share: float = 0.0
    urgent: bool = False
    size: Literal["small", "large"] = "small"
    tags: list[str] = []
    extra: Any = None


@pytest.fixture(params=["fast", "pure"])
def either_parser(request, monkeypatch):
    if request.param == "pure":
        monkeypatch.setattr(yaml_reader, "_Parser", yaml.BaseLoader)


def problems(text, kind=Order):
    with pytest.raises(FileError) as caught:
        Document(text, "f.yaml").read(kind)
    return [(found.line, found.column, found.message) for found in caught.value.diagnostics]


@pytest.mark.parametrize("word", ["no", "on", "true", "007", "1.10", "2024-01-02", "12:30", "1e3"])
def test_text_stays_as_written(word, either_parser):
    order = Document(f"name: {word}\ntags: [{word!s}]", "f").read(Order)
    assert (order.name, order.tags) == (word, [word])


def test_untyped_values_follow_json():
    text = "name: x\nextra: [no, on, 007, 2024-01-02, 12:30, '5', 5, -1.5, true, null]"
    expected = ["no", "on", "007", "2024-01-02", "12:30", "5", 5, -1.5, True, None]
    assert Document(text, "f").read(Order).extra == expected


def test_typed_values_take_their_usual_spellings():
    order = Document("name: x\nurgent: Yes\nshare: .5\ntags:\n", "f").read(Order)
    assert (order.urgent, order.share, order.tags) == (True, 0.5, [])


def test_every_mistake_is_reported_at_its_place(either_parser):
    found = problems("nmae: x\ncount: 0\nsize: lage\ntags: [a, {b: c}]\ncount: 2\n")
    assert [(line, column) for line, column, _ in found] == [
        (1, 1), (1, 1), (2, 8), (3, 7), (4, 11), (5, 1),
    ]  # fmt: skip
    text = "\n".join(message for *_, message in found)
    for expected in ("mean 'name'", "'name' is missing", ">= 1", "mean 'large'", "given twice"):
        assert expected in text


def test_aliases_and_merges():
    text = "base: &b {name: a, count: 2}\nnext: {<<: *b, name: b}"
    assert Document(text, "f").read(dict[str, Order])["next"] == Order("b", 2)


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("name: x\ntags:\n\t- a", 3, "not tabs"),
        ("name:\xa0x\nextra: y", 2, "no-break space"),
        ("```yaml\nname: x\n```", 1, "Remove the ```"),
        ("name: x\nextra: Note: this", 2, "in quotes"),
        ("name: x\nextra: 'open\n\n\n", 2, "not valid YAML"),
        ("name: x\n---\nname: y", 3, "one YAML document"),
        ("name: !!python/object/apply:os.getcwd x", 1, "not supported"),
        ("name: x\nextra: &a [*a]", 2, "no anchor"),
        ("name: é\nextra: \x07", 2, "control character"),
        ("name: x\nextra: " + "[" * 100_000, 2, "nested over 64"),
    ],
    ids=range(10),
)
def test_broken_files(text, line, expected, either_parser):
    [(found_line, _, message)] = problems(text)
    assert found_line == line
    assert expected in message


def test_aliases_cannot_multiply_a_file():
    rows = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 20)]
    assert "aliases expanded" in problems("\n".join(["a0: &a0 x", *rows]), Any)[0][2]
    chain = [f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 100)]
    assert "nested over" in problems("\n".join(["a0: &a0 x", *chain]), Any)[0][2]


def test_errors_are_bounded():
    assert len(problems("\n".join(f"key{n}: 1" for n in range(5000)))) < 300


words = st.text(st.characters(min_codepoint=32, max_codepoint=0x7E))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | words,
    lambda inner: st.lists(inner) | st.dictionaries(words, inner),
    max_leaves=12,
)


@given(st.lists(values, max_size=4))
def test_json_reads_back_the_same(value):
    assert Document(json.dumps(value), "f").read(Any) == value


PIECES = ["name", "tools", "sub_agents", "settings", "variables", "instruction", "mcp_servers"]
PIECES += [": ", "\n", "\n  ", "- ", "[", "]", "{", "}", ",", "&a ", "*a", "<<", "|", "'", "~", "1"]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_gives_an_agent_file_or_diagnostics(text):
    with suppress(FileError):
        assert isinstance(Document(text, "f").read(AgentFile), AgentFile)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from(["é", "it's", '"q"', "a\\b", "😀", "\t", "x" * 30]), max_size=5)
    ),
    st.sampled_from(["|", ">", "'", '"', None]),
    st.sampled_from([20, 200]),
    st.booleans(),
)
def test_each_line_of_a_text_knows_the_line_that_it_begins_on(rows, style, width, unicode):
    text = "\n".join([" ".join([f"w{n}w", *row]) if row else "" for n, row in enumerate(rows)])
    written = yaml.dump(
        {"a": "æ😀", "b": text}, default_style=style, width=width, allow_unicode=unicode
    )
    node, lines = Document(written, "f").root["b"], written.split("\n")
    for row, line in zip(text.split("\n"), node.lines, strict=True):
        assert row.partition(" ")[0] in lines[line - 1]
