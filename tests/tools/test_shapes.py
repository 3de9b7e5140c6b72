"""Types as schemas and back: every limit is shown and enforced, in any mix of libraries."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import itertools
import json
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import annotated_types
import jsonschema
import msgspec
import pydantic
import pytest
import typing_extensions
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import Doc, TypeAliasType

from cuecard import tool
from cuecard.tools.shapes import answer_shape, shape_of

LIMITS = {
    "pydantic": Annotated[int, pydantic.Field(le=100, description="In cents")],
    "msgspec": Annotated[int, msgspec.Meta(le=100, description="In cents")],
    "annotated-types": Annotated[int, "In cents", annotated_types.Le(100)],
    "both": Annotated[int | None, msgspec.Meta(le=100), Doc("In cents")],
}
LOOSE = {"arbitrary_types_allowed": True}
HOLDERS = {
    "dataclass": lambda name, kind: dataclasses.make_dataclass(name, [("it", kind)]),
    "TypedDict": lambda name, kind: TypedDict(name, {"it": kind}),
    "Struct": lambda name, kind: msgspec.defstruct(name, [("it", kind)]),
    "model": lambda name, kind: pydantic.create_model(name, __config__=LOOSE, it=kind),
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(HOLDERS, repeat=2)))
def test_a_limit_holds_in_any_mix(outer, inner, limit):
    held = HOLDERS[inner]("Inner", LIMITS[limit])
    if (outer, inner) == ("model", "TypedDict"):  # the only kind that a model can hold on 3.11
        held = typing_extensions.TypedDict("Inner", {"it": LIMITS[limit]})  # noqa: UP013
    kind = HOLDERS[outer]("Outer", list[held] | None)

    def refund(order: kind): ...

    made, answer = tool(refund), answer_shape(kind)
    for schema in (made.parameters, answer.schema):
        assert '"maximum": 100' in json.dumps(schema)
        assert "In cents" in json.dumps(schema)
    good, bad = '{"it":[{"it":100}]}', '{"it":[{"it":101}]}'
    value = answer.parse(good)
    assert type(value) is (dict if outer == "TypedDict" else kind)
    assert made.parse(f'{{"order":{good}}}') == {"order": value}
    assert answer.dump(value) == good
    with pytest.raises(ValueError, match="100"):
        answer.parse(bad)
    with pytest.raises(ValueError, match="100"):
        made.parse(f'{{"order":{bad}}}')


T = TypeVar("T")
Small = Annotated[int, pydantic.Field(le=5)]


@dataclass
class Box(Generic[T]):
    it: T


@dataclass
class SmallBox(Box[Small]): ...


@dataclass
class ByDefault:
    it: int = pydantic.Field(le=5)


@dataclass
class ByMetadata:
    it: int = dataclasses.field(metadata={"le": 5})


@pydantic.dataclasses.dataclass
class Checked:
    it: Annotated[int, msgspec.Meta(le=5)]


class Partly(TypedDict):
    it: "NotRequired[Small]"
    other: "NotRequired[int]"


@dataclass
class Tree:
    it: Small
    children: "list[Tree]" = dataclasses.field(default_factory=list)


class ModelTree(pydantic.BaseModel):
    it: Annotated[int, msgspec.Meta(le=5)]
    children: "list[ModelTree]" = pydantic.Field(default_factory=list)


class Pair(NamedTuple):
    it: Small
    label: str = ""


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *[(k, '{"it":%d}') for k in (Box[Small], SmallBox, ByDefault, ByMetadata, Checked, Partly)],
        *[(k, '{"it":1,"children":[{"it":%d}]}') for k in (Tree, ModelTree)],
        (Pair, "[%d]"),
        (NewType("Count", Small), "%d"),
        (TypeAliasType("Boxes", list[Box[Small]]), '[{"it":%d}]'),
        (Iterable[Small], "[%d]"),
        (dict[str, tuple[Box[Small], ...]], '{"a":[{"it":%d}]}'),
        (Annotated[list[Box[int]], pydantic.Field(max_length=5)], None),
    ],
)
def test_a_limit_holds_however_it_is_declared(kind, form):
    good, bad = [form % n if form else json.dumps([{"it": 1}] * n) for n in (5, 6)]
    shape = shape_of(kind)
    assert shape.parse(shape.dump(shape.parse(good))) == shape.parse(good)
    jsonschema.validate(json.loads(good), shape.schema)
    with pytest.raises(ValueError, match="5"):
        shape.parse(bad)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(bad), shape.schema)


@pytest.mark.parametrize(
    ("kind", "limit", "words", "bad"),
    [
        (dt.date, pydantic.Field(gt=dt.date(2030, 1, 1)), "After 2030-01-01", '"2030-01-01"'),
        (Decimal, pydantic.Field(decimal_places=2), "2 decimal places", "0.001"),
        (dt.datetime, annotated_types.Timezone(...), "With a time zone", '"2030-01-01T10:00"'),
    ],
)
def test_a_limit_that_a_schema_cannot_hold_is_said_in_words(kind, limit, words, bad):
    shape = shape_of(Annotated[kind, limit])
    assert words in shape.schema["description"]
    with pytest.raises(ValueError, match=r"."):
        shape.parse(bad)


@pytest.mark.parametrize("limit", [pydantic.Field(le=100), msgspec.Meta(le=100)])
@pytest.mark.parametrize("text", ['"nan"', "NaN", '"inf"', "1e999", '"1e3"'])
def test_no_odd_number_passes_a_limit(limit, text):
    with pytest.raises(ValueError, match=r"."):
        shape_of(Annotated[float, limit]).parse(text)


class Flight(pydantic.BaseModel):
    price: int


class NoFlight(pydantic.BaseModel): ...


class Search(pydantic.BaseModel):
    found: Flight | NoFlight = pydantic.Field(alias="result", description="What was found")
    note: str | None = None


@dataclass
class Cat:
    lives: int


@dataclass
class Stray:
    name: str = ""


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Flight | NoFlight, '{"price":"$350"}'),
        (NoFlight | Flight, '{"value":{"price":"$350"}}'),
        (Flight | NoFlight, '{"cost":350}'),
        (list[Flight] | list[NoFlight], '[{"price":"$350"}]'),
        (Search, '{"result":{"price":"$350"}}'),
        (Cat | Stray, '{"lives":"many"}'),
        (Cat | NoFlight | None, '{"lives":"many"}'),
        (Annotated[int, pydantic.Field(ge=1)] | bool, "0"),
        (Small | str, "6"),
        (Small | dt.date, "86400"),
    ],
)
def test_a_bad_value_does_not_pass_as_another_member(kind, text):
    with pytest.raises(ValueError, match=r"."):
        answer_shape(kind).parse(text)


class Size(enum.Enum):
    SMALL = "small"


class OrderId(str): ...


class Left(pydantic.BaseModel):
    side: Literal["left"]


class Right(pydantic.BaseModel):
    side: Literal["right"]


class Renamed(msgspec.Struct, rename="camel", tag=True):
    order_id: Small


class WriteAlias(pydantic.BaseModel):
    name: str = pydantic.Field("", serialization_alias="Name")


@dataclass
class Derived:
    side: InitVar[int]
    area: int = dataclasses.field(init=False)

    def __post_init__(self, side):
        self.area = side * side


ROUND_TRIPS = [
    (Flight | NoFlight, Flight(price=3)),
    (Flight | NoFlight, NoFlight()),
    (Search, Search(result=Flight(price=3))),
    (Cat | Stray, Stray("Tom")),
    (pydantic.RootModel[list[int]] | Flight, Flight(price=3)),
    (Annotated[Left | Right, pydantic.Field(discriminator="side")], Right(side="right")),
    (Renamed | Cat, Renamed(1)),
    (WriteAlias, WriteAlias(name="Ada")),
    (list[str] | list[int], [1]),
    (dt.date | str, "today"),
    (Size | None, Size.SMALL),
    (Path, Path("a b/c")),
    (Decimal, Decimal("0.10")),
    (bytes, "æ".encode()),
    (uuid.UUID, uuid.UUID(int=1)),
    (ipaddress.IPv4Address, ipaddress.IPv4Address("192.0.2.1")),
    (dt.timedelta, dt.timedelta(minutes=90)),
    (dt.datetime, dt.datetime(2030, 1, 2, 3, 4, tzinfo=dt.UTC)),
    (deque[int], deque([1])),
    (Sequence[Cat], [Cat(9)]),
    (frozenset[int], frozenset([1, 2])),
    (dict[int, Size], {1: Size.SMALL}),
    (OrderId, OrderId("A1")),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/")),
    (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
    ({"type": "array", "items": {"type": "integer"}}, [1]),
]


@pytest.mark.parametrize(("kind", "value"), ROUND_TRIPS)
def test_a_value_reads_back_and_fits_its_schema(kind, value):
    shape = answer_shape(kind)
    back = shape.parse(text := shape.dump(value))
    assert (back, type(back)) == (value, type(value))
    jsonschema.validate(json.loads(text), shape.schema)


def test_a_dataclass_is_built_by_its_own_constructor():
    shape = shape_of(Derived)
    assert list(shape.schema["properties"]) == ["side"]
    assert shape.parse('{"side":3}').area == 9


@dataclass
class Slot:
    start: dt.datetime | None
    days: dict[str, list[dt.time]]
    label: str


def test_times_have_their_format_at_any_depth():
    properties = shape_of(list[Slot]).schema["$defs"]["Slot"]["properties"]
    assert {"type": "string", "format": "date-time"} in properties["start"]["anyOf"]
    assert properties["days"]["additionalProperties"]["items"]["format"] == "time"
    assert properties["label"] == {"type": "string"}


@dataclass
class Page:
    size: int = 10
    after: str | None = "start"


@pytest.mark.parametrize("engine", [int, Small])
@pytest.mark.parametrize(
    ("kind", "sent", "meant"),
    [
        (Page, {"size": None, "after": None}, Page(10, None)),
        (list[Page], '[{"size": "3"}]', [Page(3)]),
        (list[Page], ['{"size": 3.0}'], [Page(3)]),
        (list[str] | str, '["a"]', '["a"]'),
        (str, 1042, "1042"),
        (bool, "True", True),
        (int | None, "null", None),
        (Literal[1, 2], "2", 2),
        (Size, "Small", Size.SMALL),
        (dt.datetime, "2030-01-02T10:00", dt.datetime(2030, 1, 2, 10)),
    ],
)
def test_what_was_plainly_meant_is_accepted(engine, kind, sent, meant):
    def take(it: kind, other: engine = 1): ...

    text = json.dumps({"it": sent, "other": None})
    for form in (text, json.dumps(text), f"```json\n{text}"):
        assert tool(take).parse(form) == {"it": meant, "other": 1}


@pytest.mark.parametrize(
    ("kind", "text"), [(int, "1.5"), (dt.datetime, "2030"), (list[str], '"a, b"'), (int, "null")]
)
def test_what_is_in_doubt_is_refused(kind, text):
    with pytest.raises(ValueError, match=r"."):
        shape_of(kind).parse(text)


@pytest.mark.parametrize(
    "form",
    [
        "```json\n%s",
        "```JSON %s```",
        "```\r\n%s\r\n```",
        "Here {it} is [1]:\n```json\n%s\n```\nDone.",
        "The answer is %s.",
        'Like {"lives": 1}, so:\n```json\n%s\n```',
        "%s\n```",
    ],
)
def test_an_answer_is_found_among_words(form):
    assert answer_shape(Cat).parse(form % '{"lives": 9, "x": "```"}') == Cat(9)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Cat, '{"cats": [{"lives": 9}, {"li'),
        (Cat, '{cats: [{"lives": 9}]}'),
        (Cat, 'Either {"lives": 9} or {"lives": 8}'),
        (list[int], "I found none, but see [1]."),
        (list[int], "[" * 100_000),
    ],
    ids=range(5),
)
def test_a_part_of_an_answer_is_not_taken_for_it(kind, text):
    with pytest.raises(ValueError, match="JSON"):
        answer_shape(kind).parse(text)


def test_a_choice_needs_no_quotes():
    assert answer_shape(Literal["spam", "ham"]).parse("Spam\n") == "spam"


@pytest.mark.parametrize("engine", [int, Small])
def test_a_validators_exception_is_a_bad_value(engine):
    @dataclass
    class Code:
        it: engine

        def __post_init__(self):
            raise KeyError("no such code")

    with pytest.raises(ValueError, match="no such code"):
        answer_shape(Code).parse('{"it":1}')


SHAPES = [answer_shape(kind) for kind, _ in ROUND_TRIPS]
PIECES = [
    *'{}[]:,"\n',
    "```",
    "json",
    '"value"',
    '"price"',
    "1e9999",
    "1",
    "null",
    '"\\ud800"',
    "é",
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_parsing_raises_only_value_errors(text):
    for shape in SHAPES:
        try:
            value = shape.parse(text)
        except ValueError:
            continue
        assert shape.parse(shape.dump(value)) == value
