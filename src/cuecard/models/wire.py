"""Pieces of a request that several APIs share."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from cuecard.core.messages import AssistantMessage, Message, ToolSpec

Json = dict[str, Any]
NOTHING = "(empty)"  # stands in where an API refuses blank text
OPENING = "(The conversation begins.)"  # for an API that wants the user to speak first


def raw(value: Any) -> Raw:
    try:
        return Raw(msgspec.json.encode(value))
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return Raw(text.encode(errors="replace"))


def encode_tools(
    tools: Iterable[ToolSpec], api: str, form: Callable[[ToolSpec], Json]
) -> list[Raw]:
    """Each tool is encoded once in its life."""
    return [t.__dict__.get(api) or t.__dict__.setdefault(api, raw(form(t))) for t in tools]


def present(**fields: Any) -> Json:
    """The fields that have a value: to an API, a null is not the same as saying nothing."""
    return {name: value for name, value in fields.items() if value is not None}


def merged(body: Json, extra: Json) -> Json:
    """`extra` over `body`, object by object. A `None` takes a field away."""
    result = dict(body)
    for name, value in extra.items():
        old = result.get(name)
        both = isinstance(old, dict) and isinstance(value, dict)
        result[name] = merged(result[name], value) if both else value
    return present(**result)


def call_id(given: str) -> str:
    """An id that every API takes, whichever one made it."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", given):
        return given
    from hashlib import sha256

    return "call_" + sha256(given.encode(errors="replace")).hexdigest()[:32]


def tool_name(given: str) -> str:
    """A model can call a name that no API would take back."""
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", given)[:64]


def arguments(written: str) -> str:
    """A call's arguments as a JSON object, even if the model wrote something else."""
    try:
        msgspec.json.decode(written, type=dict)
    except (ValueError, RecursionError):
        return json.dumps({"invalid_arguments": written} if written.strip() else {})
    return written


def inline_image(url: str) -> tuple[str, str] | None:
    """The media type and base64 data of a `data:` address."""
    head, _, data = url.partition(",")
    return (head[5:].partition(";")[0], data) if head.startswith("data:") else None


def lasting_ends(messages: Sequence[Message]) -> list[int]:
    """Where to put cache marks: at the end of this request's history, and of the last one's."""
    ends = [len(messages) - 1]
    for at in range(len(messages) - 2, 0, -1):
        if type(messages[at]) is AssistantMessage is not type(messages[at - 1]):
            return [at - 1, *ends]
    return ends


def is_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes a schema: closed objects, with every key required."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    properties = schema.get("properties", {})
    if schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != properties.keys()
    ):
        return False
    inner = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    if schema.get("type") == "array":
        inner.append(schema.get("items"))
    typed = "type" in schema or "anyOf" in schema or schema.keys() == {"$ref"}
    return typed and all(map(is_strict, inner))


_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "items"),
    *("properties", "required", "additionalProperties", "minItems", "maxItems", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def answer_format(schema: Json) -> Json:
    strict = schema.get("type") == "object" and is_strict(schema)
    return {"name": "answer", "schema": schema, "strict": strict}
