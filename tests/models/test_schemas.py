"""Schemas reach each provider in a form that it takes, and keep their meaning."""

import json
from enum import Enum
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from cuecard.core.messages import ToolSpec
from cuecard.models import resolve_model, schemas
from cuecard.tools.shapes import shape_of
from tests.models.helpers import ONE_PER_API, ask

TEXT = {"type": "string"}


class Colour(Enum):
    RED = "red"


class Order(BaseModel):
    title: str
    kind: Literal["order"]
    colour: Colour = Field(description="As on the label.")
    note: str | None = None


ORDER = shape_of(Order).schema
ORDER["properties"] |= {"size": {"enum": [1, 2]}, "mixed": {"enum": ["big", 3, None]}}


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_awkward_tools_are_accepted(provider, name):
    either = {"oneOf": [{"required": ["path"]}, {"properties": {"url": TEXT}, "required": ["url"]}]}
    given = [{}, {"type": "object"}, {"properties": {"path": TEXT}, **either}, ORDER]
    await ask(provider.model(name), tools=[ToolSpec(f"t{i}", "", s) for i, s in enumerate(given)])
    sent = json.dumps(provider.seen[0].body)
    assert json.dumps({"url": TEXT, "path": TEXT}) in sent and "must also fit" in sent


@pytest.mark.parametrize("name", ONE_PER_API)
async def test_an_enforced_answer_keeps_its_descriptions(provider, name):
    model = provider.model(name)
    await ask(model, output_schema=ORDER)
    sent = json.dumps(provider.seen[0].body)
    assert "As on the label." in sent and '"strict": false' not in sent
    assert not model.describe_tools((), ORDER)


@pytest.mark.parametrize(
    "change",
    [{}, {"title": 1}, {"kind": "x"}, {"colour": "x"}, {"size": 3}, {"mixed": 3}, {"mixed": 4}],
)
def test_each_dialect_gives_the_same_verdict(change):
    answer = {
        "title": "t",
        "kind": "order",
        "colour": "red",
        "note": None,
        "size": 1,
        "mixed": None,
    }
    closed = schemas.for_openai(ORDER, True)["schema"], schemas.for_claude(ORDER)["schema"]
    dialects = [ORDER, schemas.for_gemini(ORDER), *closed]
    verdicts = {jsonschema.Draft202012Validator(s).is_valid(answer | change) for s in dialects}
    assert verdicts == {change in ({}, {"mixed": 3})}


@pytest.mark.parametrize(("member", "limit"), [(TEXT, 24), ({"type": ["string", "null"]}, 16)])
def test_a_schema_past_claude_s_limits_is_described_instead(member, limit):
    model = resolve_model("anthropic:claude-opus-4-8")
    for count in (limit, limit + 1):
        schema = {"type": "object", "properties": {f"p{n}": member for n in range(count)}}
        assert bool(model.describe_tools((), schema)) == (count > limit)


def test_every_array_says_what_its_items_are():
    pair = {"type": "array", "prefixItems": [{"type": "array"}], "items": False}
    given = {"type": "object", "properties": {"a": {"type": ["array", "null"]}, "b": pair}}
    for sent in (schemas.for_tool(given), schemas.for_openai(given, True)["schema"]):
        a, b = sent["properties"].values()
        assert a["items"] == b["items"] == b["prefixItems"][0]["items"] == {}
        assert b["maxItems"] == 1
