import datetime
import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest

from cuecard import ToolContext, tool
from cuecard.core.errors import ConfigError
from cuecard.tools.shapes import as_object, shape_of


class Size(Enum):
    SMALL = "s"


@dataclass
class Address:
    city: str


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0)


@dataclass
class Node:
    children: "list[Node]"


def order(
    item: str,
    to: Address,
    ctx: ToolContext,
    size: Size = Size.SMALL,
    on: datetime.date | None = None,
):
    """Place an order.

    Args:
        item: What to buy.
    """
    return item, to, size, on, ctx.call_id


def test_the_schema_comes_from_types_and_the_docstring():
    made = tool(order)
    assert (made.name, made.description) == ("order", "Place an order.")
    assert list(made.parameters["properties"]) == ["item", "to", "size", "on"]
    assert made.parameters["properties"]["item"] == {
        "type": "string",
        "description": "What to buy.",
    }
    assert made.parameters["required"] == ["item", "to"]
    assert made.parameters["$defs"]["Address"]["required"] == ["city"]


async def test_arguments_arrive_as_their_types():
    made = tool(order)
    arguments = made.parse('{"item": "tea", "to": {"city": "Oslo"}, "on": "2027-01-02"}')
    assert await made.run(arguments, ToolContext(call_id="c")) == (
        "tea",
        Address("Oslo"),
        Size.SMALL,
        datetime.date(2027, 1, 2),
        "c",
    )


def test_pydantic_constraints_hold():
    def greet(who: list[Person], times: Annotated[int, pydantic.Field(le=3)] = 1): ...

    made = tool(greet)
    assert made.parse('{"who": [{"age": 3}]}') == {"who": [Person(age=3)], "times": 1}
    for bad in ('{"who": [{"age": -1}]}', '{"who": [], "times": 4}', '{"who": [], "x": 1}'):
        with pytest.raises(ValueError, match=r"at `\$\."):
            made.parse(bad)


async def test_methods_partials_and_callables():
    class Shop:
        async def price(self, item: str, currency: str) -> str:
            return f"{item} in {currency}"

        def __call__(self, mode: Literal["a", "b"]):
            return mode

    priced = tool(partial(Shop().price, currency="NOK"))
    assert list(priced.parameters["properties"]) == ["item"]
    assert await priced.run({"item": "tea"}, ToolContext()) == "tea in NOK"
    assert await tool(Shop()).run({"mode": "a"}, ToolContext()) == "a"


def test_what_cannot_be_a_tool_is_reported_with_its_place():
    class Odd: ...

    def odd(value: Odd): ...

    with pytest.raises(ConfigError, match=r"test_function.py:\d+: 'odd' cannot be a tool"):
        tool(odd)
    with pytest.raises(ConfigError, match="name="):
        tool(lambda: 1)


def test_shapes_have_an_object_at_the_root():
    numbers = as_object(shape_of(list[int]))
    assert numbers.schema["type"] == "object"
    assert numbers.parse('{"value": [1, 2]}') == [1, 2]
    tree = shape_of(Node)
    assert tree.schema["type"] == "object"
    assert "Node" in tree.schema["$defs"]


def test_pydantic_is_not_imported_unless_a_type_needs_it():
    program = (
        "import sys, cuecard\ndef f(a: int): ...\n"
        "cuecard.Runner(cuecard.Agent('a', tools=[f]))\n"
        "print(list({'pydantic', 'yaml', 'mcp', 'rich', 'sqlite3', 'wcmatch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
