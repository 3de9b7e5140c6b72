import datetime
import itertools
import json
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Literal, TypedDict, TypeVar, Unpack

import pydantic
import pytest

from cuecard import ReadonlyContext, ToolContext, tool
from cuecard.core.errors import ConfigError
from cuecard.core.functions import settle
from cuecard.tools.shapes import as_object, shape_of
from tests.tools import checked_only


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
        "import sys, cuecard, dataclasses, datetime, pathlib, typing\n"
        "@dataclasses.dataclass\nclass Slot: at: datetime.datetime\n"
        "def f(a: typing.Annotated[int, 'Count'], b: list[Slot], c: pathlib.Path | None): ...\n"
        "cuecard.Runner(cuecard.Agent('a', tools=[f]))\n"
        "print(list({'pydantic', 'yaml', 'mcp', 'rich', 'sqlite3', 'wcmatch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


async def use(made, **arguments):
    return await made.run(made.parse(json.dumps(arguments)), ToolContext(call_id="c"))


class Shop: ...


class OwnContext(ToolContext[Shop]): ...


@pytest.mark.parametrize(
    "kind",
    [
        ToolContext[Shop],
        ReadonlyContext[Shop],
        ToolContext[Shop] | None,
        Annotated[ToolContext, "the run"],
        OwnContext,
        "OwnContext | None",
        "cuecard.ToolContext[NotDefined]",
        TypeVar("Context", bound=ToolContext),
    ],
)
async def test_a_context_is_never_offered(kind):
    def who(run: kind, /, **more: str):
        return run.call_id

    assert tool(who).parameters["properties"] == {}
    assert await use(tool(who)) == "c"
    with pytest.raises(ValueError, match="unknown field `run`"):
        await use(tool(who), run="forged")


async def test_names_that_only_a_checker_sees():
    made = tool(checked_only.pay)
    assert await use(made, line={"price": 1.1}, tip="0.2") == Decimal("1.3")
    assert made.parameters["$defs"]["Line"]["properties"]["price"]["description"] == "Before tax."
    assert "Local" in checked_only.with_a_local_type(tool).parameters["$defs"]
    with pytest.raises(ConfigError, match=r"checked_only.py:\d+: .*'Receipt' cannot be imported"):
        tool(checked_only.file)


@pytest.mark.parametrize("engine", [int, pydantic.PositiveInt])
async def test_every_kind_and_name_of_parameter(engine):
    def odd(self: engine, /, _id=1, *rest: int, model_config: str = "", json: Path = Path(".")):
        return self, _id, rest, model_config, json

    assert await use(tool(odd), self=1, rest=[2, 3], json="a") == (1, 1, (2, 3), "", Path("a"))
    assert tool(odd).parameters["properties"]["json"]["default"] == "."
    assert tool(odd).parameters["required"] == ["self"]


async def test_keyword_arguments_that_are_typed_are_offered():
    class Filters(TypedDict, total=False):
        city: str

    def known(**filters: Unpack[Filters]):
        return filters

    def free(tenant, **filters: int):
        return tenant, filters

    assert await use(tool(known), city="Oslo") == {"city": "Oslo"}
    fixed = tool(partial(free, tenant="mine"))
    assert await use(fixed, age="3") == ("mine", {"age": 3})
    for bad in ({"age": "old"}, {"tenant": 1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            await use(fixed, **bad)


async def test_an_alias_and_a_field_as_the_default():
    def send(from_: str = pydantic.Field(alias="from"), copies: int = pydantic.Field(1, le=3)):
        """Args:
        from_: The sender.
        """
        return from_, copies

    assert tool(send).parameters["properties"]["from"]["description"] == "The sender."
    assert await use(tool(send), **{"from": "Ada"}) == ("Ada", 1)


def logged(function):
    @wraps(function)
    def wrapper(*arguments, **named):
        return function(*arguments, **named)

    return wrapper


class Till:
    price = 7

    @tool(confirm=True)
    def plain(self, count: int):
        return self.price * count

    @tool(confirm=True)
    @logged
    async def inner(self, count: int):
        return self.price * count

    @logged
    @tool(confirm=True)
    def outer(self, count: int):
        return self.price * count

    @tool(confirm=True)
    @classmethod
    def of_class(cls, count: int):
        return cls.price * count

    @classmethod
    @tool(confirm=True)
    def class_outside(cls, count: int):
        return cls.price * count

    @tool(confirm=True)
    @staticmethod
    def static(count: int):
        return 7 * count

    def undecorated(self): ...


@pytest.mark.parametrize("name", ["plain", "inner", "outer", "of_class", "class_outside", "static"])
async def test_decorators_in_any_order(name):
    made = tool(getattr(Till(), name))
    assert (made.spec.name, made.confirm) == (name, True)
    assert list(made.parameters["properties"]) == ["count"]
    assert await use(made, count=2) == 14
    assert await settle(made(3)) == 21


def test_what_hides_its_parameters_is_refused():
    def careless(function):
        def wrapper(*arguments, **named):
            return function(*arguments, **named)

        return wrapper

    with pytest.raises(ConfigError, match=r"functools\.wraps"):
        tool(careless(order))
    with pytest.raises(ConfigError, match="Take it from an object"):
        tool(Till.undecorated)
    with pytest.raises(ConfigError, match="Take it from an object"):
        Till.plain.spec  # noqa: B018
    with pytest.raises(ConfigError, match="Did you mean 'confirm'"):
        tool(order, confrim=True)


async def test_what_is_lazy_is_read_on_the_tools_own_thread():
    def rows():
        return sqlite3.connect(":memory:").execute("select 'Ada'")

    async def pages():
        yield 1

    assert await use(tool(rows)) == [("Ada",)]
    assert await use(tool(pages)) == [1]


ENTRIES = {
    "google": "Args:\n    sql (str): The statement,\n        in full.\n    ctx: The run.",
    "bullets": "Parameters:\n- `sql`: The statement,\n  in full.",
    "numpy": "Parameters\n----------\nsql : str\n    The statement,\n    in full.",
    "sphinx": ":param str sql: The statement,\n    in full.",
    "epydoc": "@param sql: The statement,\n    in full.",
}
OTHER_PARTS = [
    "Returns:\n    sql: Prices in cents.",
    "Only SELECT.",
    "Notes\n-----\nVerified only.",
]


@pytest.mark.parametrize("style", ENTRIES)
def test_no_word_of_a_docstring_is_lost_in_any_order(style):
    def query(sql: Annotated[str, "SQLite."], ctx): ...

    for parts in itertools.permutations([ENTRIES[style], *OTHER_PARTS]):
        query.__doc__ = "\n\n".join(["Run a query.", *parts])
        made = tool(query)
        said = made.parameters["properties"]["sql"]["description"]
        assert said == "SQLite. The statement,\nin full."
        rest = [part for part in parts if part != ENTRIES[style]]
        assert made.description == "\n\n".join(["Run a query.", *rest])


def test_an_entry_for_no_parameter_stays_in_the_description():
    def query(sql: str):
        """Run it.

        Args:
            sql: The statement.
            statement: Never DROP.
        """

    assert tool(query).description == "Run it.\n\nArgs:\n    statement: Never DROP."
