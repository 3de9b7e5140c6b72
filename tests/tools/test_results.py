import base64
import datetime as dt
import io
import itertools
import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy
import pydantic
import pytest

from cuecard.core.errors import ToolError
from cuecard.core.messages import Image
from cuecard.tools.results import output_of

PNG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(900), b"%PDF-1.7\n\xff"


def rows(sql):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(sql).fetchall()


class Order(pydantic.BaseModel):
    order_id: int = pydantic.Field(alias="orderId")


class Line(msgspec.Struct, rename="camel"):
    unit_price: Decimal


@dataclass
class Page:
    image: bytes
    order: Order


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (False, "false"),
        ("blå".encode(), "blå"),
        ({"out": b"ok", "file": Path("a")}, '{"out":"ok","file":"a"}'),
        (dt.date(2030, 1, 2), "2030-01-02"),
        ({dt.date(2030, 1, 2): {2, 1}}, '{"2030-01-02":[1,2]}'),
        ([float("inf"), Fraction(1, 3)], '[Infinity,"1/3"]'),
        (rows("select 'Ada' as name"), '[{"name":"Ada"}]'),
        (rows("select 1 as id, 2 as id"), '[[["id",1],["id",2]]]'),
        ({"names": (name for name in ["Ada"])}, '{"names":["Ada"]}'),
        ({"a": 1}.keys(), '["a"]'),
        (io.StringIO("all of it"), "all of it"),
        ([Order(orderId=1), Line(Decimal("1.10"))], '[{"orderId":1},{"unitPrice":"1.10"}]'),
        (numpy.arange(2000), str(list(range(2000))).replace(" ", "")),
        (numpy.array(["2030-01-02"], "datetime64[ns]"), '["2030-01-02T00:00:00.000000000"]'),
        ([numpy.float64(0.5), numpy.int32(2)], "[0.5,2]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_arrives_whole(value, text):
    assert output_of(value).text == text


def test_images_and_pdfs_arrive_as_such_wherever_they_are():
    linked = Image("https://example.com/a.png")
    output = output_of([Page(PNG, Order(orderId=1)), io.BytesIO(PDF), linked])
    assert output.text == '[{"image":"[image 1]","order":{"orderId":1}},"[PDF 1]","[image 2]"]'
    assert output.images == (
        Image("data:image/png;base64," + base64.b64encode(PNG).decode()),
        linked,
    )
    assert output.pdfs[0].url == "data:application/pdf;base64," + base64.b64encode(PDF).decode()


def test_what_has_no_whole_form_fails_and_says_that_the_tool_ran():
    circle = []
    circle.append(circle)
    for value in (object(), [print], b"\xff\xfe", circle, itertools.count()):
        with pytest.raises(ToolError, match="The tool ran, but"):
            output_of(value)
