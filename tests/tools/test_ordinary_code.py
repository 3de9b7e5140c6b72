"""Values that a library would quietly change, and code that it would show only in part."""

import asyncio
from dataclasses import dataclass, field
from decimal import Decimal
from email.message import EmailMessage
from enum import Enum, auto
from functools import singledispatch, wraps
from typing import Annotated
from xml.etree import ElementTree

import msgspec
import pydantic
import pytest

from cuecard import ToolContext, tool
from cuecard.core.errors import ConfigError, ToolError
from cuecard.tools.results import output_of
from cuecard.tools.shapes import answer_shape, shape_of


def called(function, arguments):
    made = tool(function)
    return asyncio.run(made.run(made.parse(arguments), ToolContext(agent_name="a")))


@pytest.mark.parametrize("kind", [float, Decimal, pydantic.PositiveInt, pydantic.PositiveFloat])
@pytest.mark.parametrize("written", ["true", '"inf"', '"NaN"', "1e999"])
def test_what_is_no_number_is_refused_with_its_place(kind, written):
    with pytest.raises(ValueError, match=r"number, got .* at `\$.amounts\[0\]`"):
        shape_of(dict[str, list[kind]]).parse(f'{{"amounts": [{written}]}}')


def test_money_keeps_its_digits_and_its_limits():
    parse = shape_of(Annotated[Decimal, pydantic.Field(le=10**17)]).parse
    assert str(parse("12345678901234567.80")) == "12345678901234567.80"
    with pytest.raises(ValueError, match="less than"):
        parse("100000000000000000.01")
    parse = shape_of(Annotated[float, msgspec.Meta(multiple_of=0.01)]).parse
    assert parse("19.99") == 19.99
    with pytest.raises(ValueError, match="multiple"):
        parse("19.995")


def test_a_default_tells_the_type_of_a_parameter_that_has_none():
    def purge(really=False, limit=10, label=0):
        return really, limit, label

    assert called(purge, '{"really": "false", "limit": "5", "label": "[x]"}') == (False, 5, "[x]")


def test_a_record_under_a_wrapper_is_not_read_as_its_defaults():
    @dataclass
    class Review:
        faults: int = 0

    assert answer_shape(Review).parse('{"Review": {"faults": 3}}') == Review(3)
    assert answer_shape(bool).parse("True") is True


def test_a_key_in_another_spelling_is_not_dropped():
    @dataclass
    class Filter:
        max_price: int | None = None

    assert shape_of(list[Filter]).parse('[{"maxPrice": 5}]') == [Filter(5)]
    assert shape_of(Filter).parse('{"maxPrice": 5, "max_price": 6}') == Filter(6)


class Priority(Enum):
    LOW = auto()
    HIGH = auto()
    """Wakes somebody up."""


class Colour(Enum):
    DARK_RED = "dark-red"


@pytest.mark.parametrize("other", [int, pydantic.PositiveInt])
def test_the_model_is_told_what_an_enums_values_mean(other):
    def page(priority: Priority, colour: Colour, count: other): ...

    shown = tool(page).parameters["$defs"]
    assert shown["Priority"]["description"] == "1: LOW\n2: HIGH, Wakes somebody up."
    assert "description" not in shown["Colour"]


@pytest.mark.parametrize("default", [field(default=3), msgspec.field(default=3)])
def test_a_fields_declaration_is_no_default(default):
    def repeat(times: int = default): ...

    with pytest.raises(ConfigError, match="'times' a plain default"):
        tool(repeat)


def test_any_json():
    def keep(value: pydantic.JsonValue):
        return value

    assert called(keep, '{"value": {"a": [true, 1]}}') == {"a": [True, 1]}


def memoized(function):
    @wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


@pytest.mark.parametrize("decorator", [singledispatch, memoized])
def test_a_decorator_that_takes_no_keywords(decorator):
    def power(base: int, exponent: int = 2):
        return base**exponent

    assert called(decorator(power), '{"base": 3}') == 9


def test_a_document_arrives_with_its_body():
    mail = EmailMessage()
    mail["To"] = "ada@example.com"
    mail.set_content("See you at noon.")
    assert "ada@example.com" in output_of(mail).text and "noon" in output_of(mail).text
    xml = '<order id="1"><item>tea</item></order>'
    assert output_of(ElementTree.fromstring(xml)).text == xml


def test_a_repr_behind_str_is_no_result():
    class Report:
        def __str__(self):
            return repr(self)

    with pytest.raises(ToolError, match="no form as text"):
        output_of(Report())


def test_a_tool_written_for_adk_gets_the_context():
    theirs = type("ToolContext", (), {"__module__": "google.adk.tools.tool_context"})

    def roll(sides: int, context: theirs):
        return context.agent_name

    assert called(roll, '{"sides": 6}') == "a"
