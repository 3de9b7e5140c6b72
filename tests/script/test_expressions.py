import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard.script import ScriptError
from cuecard.script.evaluator import Evaluator
from cuecard.script.expressions import Tokens
from cuecard.script.source import Source
from cuecard.script.values import convert, show

VARIABLES = {"n": 5, "nothing": None, "order": {"items": [{"id": "a"}]}, "big": "x" * 2**20}


def evaluate(text):
    tokens = Tokens(text, 0, len(text))
    node = tokens.expression()
    tokens.finish()
    return Evaluator(Source(text, "a.agent"), lambda ref: VARIABLES[ref.name]).value(node)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("@variables.n-1 * 2", 3),
        ("6 / 3", 2),
        ('"a\\n\\"" + n', 'a\n"5'),
        ("[1] + [2]", [1, 2]),
        ('{a: 1, "b c": [n,]}', {"a": 1, "b c": [5]}),
        ("@variables.order.items[0].id", "a"),
        ('order["items"][-1].missing', None),
        ("order.__class__", None),
        ("nothing is not None and nothing.x", False),
        ('nothing or "else"', "else"),
        ("1 is True", False),
        ('"5" == n', True),
        ('"10" > n', True),
        ("nothing > 0 or nothing <= 0", False),
        ('2025-01-31 < "2025-02-01"', True),
        ('len(nothing) + len("ab") + max([1, 7]) + min(n, 9)', 14),
        (" or ".join(["False"] * 500), False),
    ],
)
def test_values(text, value):
    result = evaluate(text)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("nothing.x", "cannot take 'x' from None"),
        ('"a".__class__', "cannot take '__class__'"),
        ("n.real", "cannot take 'real'"),
        ("[1][3]", "no item 3"),
        ("1 / 0", "division by zero"),
        ("nothing + 1", "None is not a number"),
        ('"a" * 1000000000000', "not a number"),
        ("[1] * 1000000000000", "not a number"),
        ("max([])", "empty list"),
        (" * ".join(["9" * 90] * 5), "beyond"),
        ("[" + "big + big," * 10_000 + "]", "has built over"),
        ("[" + "big," * 10_000 + "]", "has built over"),
    ],
    ids=lambda value: value[:30],
)
def test_failures_name_the_place(text, says):
    with pytest.raises(ScriptError, match=r"^a\.agent:1: ") as raised:
        evaluate(text)
    assert says in str(raised.value)


numbers = st.recursive(
    st.integers(0, 9).map(str),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from([" + ", " - ", " * ", " and ", " or "]), inner).map(
            "".join
        ),
        st.tuples(inner, st.sampled_from(["<", ">=", "==", "!="]), inner).map(
            lambda parts: "(({}) {} ({}))".format(*parts)
        ),
        st.tuples(inner, inner, inner).map(lambda parts: "({} if {} else {})".format(*parts)),
        inner.map("(not {})".format),
        inner.map("-{}".format),
    ),
)


@given(numbers)
def test_precedence_is_pythons(text):
    assert evaluate(text) == eval(text)


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        ("number", "5", 5),
        ("currency", " 2.50 ", 2.5),
        ("string", 42, "42"),
        ("string", "007", "007"),
        ("boolean", "FALSE", False),
        ("list[number]", '[1, "2"]', [1, 2]),
        ("object", '{"a": 1}', {"a": 1}),
        ("integer", None, None),
    ],
)
def test_conversion(kind, given, value):
    result = convert(kind, given)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "given"),
    [("number", "nan"), ("number", True), ("integer", 1.5), ("boolean", "maybe"), ("list", "a")],
)
def test_a_value_of_another_type_is_refused(kind, given):
    with pytest.raises(ValueError, match="is not of type"):
        convert(kind, given)


def test_printing():
    values = [None, True, 0.1 + 0.2, 3.0, ["é", 1]]
    assert [show(value) for value in values] == ["", "True", "0.3", "3", '["é",1]']
